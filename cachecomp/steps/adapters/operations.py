"""The adapter for plain operations on a transform's result, such as `.long()`, which tracing turns into steps."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from cachecomp.errors import CacheError
from cachecomp.steps.adapter import Adapter, register_adapter
from cachecomp.steps.registry import OPERATION, StepSpec, register_step
from cachecomp.steps.step import Step


def _names(module: str, words: str) -> set[str]:
    return {f"{module}.{word}" if module else word for word in words.split()}


# A name with a dot is a function of that module. Any other is a method of the first argument.
ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
IN_PLACE = _names("", "add_ sub_ mul_ div_ clamp_ clip_ squeeze_ unsqueeze_") | {f"operator.i{op}" for op in ARITHMETIC}
IN_PLACE |= {"operator.setitem"}
# These work on each number by itself, with the same bits wherever in a batch it is.
ELEMENTWISE = _names("", "float double half bfloat16 long int short byte bool to type clone contiguous detach")
ELEMENTWISE |= _names("", "add sub mul div abs clamp clip round add_ sub_ mul_ div_ clamp_ clip_")
ELEMENTWISE |= _names("torch", "as_tensor tensor abs clamp clip round")
ELEMENTWISE |= _names("operator", "add sub mul truediv iadd isub imul itruediv neg invert " + " ".join(COMPARISONS))
# These only move numbers about.
REARRANGING = _names("", "permute transpose movedim moveaxis swapaxes t T squeeze unsqueeze flatten reshape view ravel")
REARRANGING |= _names("", "expand repeat flip") | {"operator.getitem"}
REARRANGING |= _names("torch", "permute transpose movedim moveaxis swapaxes squeeze unsqueeze flatten reshape flip")
OPERATIONS = ELEMENTWISE | REARRANGING | IN_PLACE | {"identity", "unpack"} | {f"operator.{op}" for op in ARITHMETIC}
OPERATIONS |= _names("", "astype numpy cpu copy tolist item convert mean sum argmax")
OPERATIONS |= _names("torch", "from_numpy Tensor FloatTensor LongTensor stack cat concat where mean sum argmax")
OPERATIONS |= _names("numpy", "array asarray ascontiguousarray copy transpose moveaxis swapaxes rollaxis expand_dims")
OPERATIONS |= _names("numpy", "squeeze reshape ravel flip repeat stack concatenate clip where mean sum argmax")
OPERATIONS |= _names("numpy", "add subtract multiply divide float32 float64 int64 uint8")
OPERATIONS |= _names("torchvision.transforms.functional", "to_tensor pil_to_tensor to_pil_image normalize")
OPERATIONS |= {"PIL.Image.fromarray", "torch.nn.functional.one_hot"}


class Operation:
    """Runs one operation on the values of a sample. With several inputs, it gives its result in a tuple of one."""

    def __init__(self, step: Step) -> None:
        from cachecomp.steps import constants  # Imports torch.

        def prepared(data: Any) -> Callable[[Any], Any]:
            if constants.has_inputs(data):
                return functools.partial(constants.from_data, data)
            value = constants.from_data(data, ())
            return lambda inputs: value

        self.step = step
        self._function = _function(step.name)
        self._args = [prepared(data) for data in step.args["args"]]
        self._named = {name: prepared(data) for name, data in step.args["kwargs"].items()}

    def __call__(self, *inputs: Any) -> Any:
        args = [argument(inputs) for argument in self._args]
        result = self._function(*args, **{name: argument(inputs) for name, argument in self._named.items()})
        return result if len(inputs) == 1 else (result,)

    def __reduce__(self) -> tuple[Any, ...]:
        return Operation, (self.step,)


def _set_item(container: Any, key: Any, value: Any) -> Any:
    container[key] = value
    return container


def _unpack(values: Any, count: int) -> tuple[Any, ...]:
    unpacked = tuple(values)
    if len(unpacked) != count:
        raise ValueError(f"The dataset unpacks {count} values, but its transform gave {len(unpacked)}.")
    return unpacked


_OWN: dict[str, Callable[..., Any]] = {
    "identity": lambda value: value,
    "T": lambda value: value.T,
    "operator.setitem": _set_item,
    "unpack": _unpack,
}


def _function(name: str) -> Callable[..., Any]:
    if name not in OPERATIONS:
        raise KeyError(name)
    if name in _OWN:
        return _OWN[name]
    module, _, attribute = name.rpartition(".")
    if module:
        function: Callable[..., Any] = getattr(importlib.import_module(module), attribute)
        return function
    return lambda value, *args, **named: getattr(value, name)(*args, **named)


class OperationAdapter(Adapter):
    """Restores the operations of a fixed list, so that a manifest can name no other code."""

    library = OPERATION

    def owns(self, value: Any) -> bool:
        return type(value) is Operation

    def describe(self, transform: Any) -> Step:
        step: Step = transform.step
        return step

    def restore(self, step: Step) -> Operation:
        try:
            return Operation(step)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise CacheError(f"The operation {step} is unknown or malformed ({error!r}). Build again.") from None


register_adapter(OperationAdapter())
for _name in OPERATIONS:
    register_step(OPERATION, _name, StepSpec(deterministic=True))
