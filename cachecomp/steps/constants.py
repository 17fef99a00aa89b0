"""The arguments of a traced operation as JSON data, and back. Nothing that the data names is imported or evaluated."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from cachecomp.store.leaf import DTYPES

_MOST_NUMBERS = 256
_TENSOR_TYPES = ("BoolTensor", "ByteTensor", "DoubleTensor", "FloatTensor", "HalfTensor", "IntTensor", "LongTensor")
_NAMED: dict[str, Any] = {"...": ..., "bool": bool, "int": int, "float": float, "inf": math.inf, "-inf": -math.inf}
_NAMED |= {f"torch.{name}": getattr(torch, name) for name in (*sorted(DTYPES), *_TENSOR_TYPES, "contiguous_format")}
_NAMED |= {f"np.{name}": getattr(np, name) for name in sorted(DTYPES - {"bfloat16"})}
_NAMES = {id(value): name for name, value in _NAMED.items()}


def as_data(value: Any, input_number: Callable[[Any], int | None]) -> Any:
    """Encode an argument. `input_number` tells the operation's inputs from constants. Raises TypeError if it cannot."""
    if (number := input_number(value)) is not None:
        return {"input": number}
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    if type(value) is float and math.isinf(value):
        return {"name": repr(value)}
    if isinstance(value, torch.device) and value.type == "cpu":
        return "cpu"
    if isinstance(value, np.dtype):
        value = value.type
    if id(value) in _NAMES:
        return {"name": _NAMES[id(value)]}
    if isinstance(value, tuple | list):
        return {"list" if isinstance(value, list) else "tuple": [as_data(item, input_number) for item in value]}
    if isinstance(value, slice):
        return {"slice": [as_data(part, input_number) for part in (value.start, value.stop, value.step)]}
    is_tensor = type(value) is torch.Tensor and value.is_cpu and not value.requires_grad
    if (is_tensor or type(value) is np.ndarray or isinstance(value, np.generic)) and _is_small(value):
        kind = "tensor" if is_tensor else "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: [as_data(part, input_number) for part in (value.tolist(), value.dtype)]}
    raise TypeError(type(value).__name__)


def from_data(data: Any, inputs: Sequence[Any]) -> Any:
    """The inverse of `as_data`."""
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind == "input":
        return inputs[content]
    if kind == "name":
        return _NAMED[content]
    parts = [from_data(part, inputs) for part in content]
    match kind:
        case "list":
            return parts
        case "tuple":
            return tuple(parts)
        case "slice":
            return slice(*parts)
        case "tensor":
            return torch.tensor(parts[0], dtype=parts[1], device="cpu")
        case "array":
            return np.array(*parts)
        case "scalar":
            return np.array(*parts)[()]
    raise KeyError(kind)


def is_constant(value: Any) -> bool:
    """Tell whether a value is a number, a text, a dtype or the like, which cannot change."""
    return isinstance(value, int | float | str | slice | np.dtype | np.generic | None) or (
        id(value) in _NAMES and not _is_tensor_type(value)
    )


def _is_tensor_type(value: Any) -> bool:
    return any(value is getattr(torch, name) for name in _TENSOR_TYPES)


def has_inputs(data: Any) -> bool:
    """Tell whether an encoded argument is or holds an input."""
    if not isinstance(data, dict):
        return False
    return "input" in data or any(map(has_inputs, data.get("list") or data.get("tuple") or ()))


def _is_small(array: Any) -> bool:
    return 0 < math.prod(array.shape) <= _MOST_NUMBERS
