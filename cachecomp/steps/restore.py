"""From a Step back to something that can be called."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from cachecomp.errors import CacheError, suggest
from cachecomp.steps.step import Api, Step


@functools.cache
def torchvision_classes(api: Api) -> dict[str, type]:
    """torchvision's transforms by name: the only code that a manifest can call for."""
    from torchvision import transforms
    from torchvision.transforms import v2

    members = vars(transforms if api == "v1" else v2)
    classes = {name: value for name, value in members.items() if isinstance(value, type) and name != "Transform"}
    return {name: cls for name, cls in classes.items() if any("__call__" in vars(base) for base in cls.__mro__)}


def restore(step: Step) -> Callable[..., Any]:
    if step.call is not None:
        return step.call
    classes = torchvision_classes(step.api)
    if step.api == "user" or step.name not in classes:
        raise CacheError(f"{step.name!r} is not a torchvision transform. {suggest(step.name, classes)}")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The transform `ToTensor")
        transform: Callable[..., Any] = classes[step.name](**{k: _argument(k, v) for k, v in step.args.items()})
    return transform


def _argument(name: str, value: Any) -> Any:
    import torch
    from torchvision import transforms, tv_tensors

    if name == "transforms":
        return [restore(step) for step in value]
    if isinstance(value, dict):  # A value for each kind of input.
        kinds = {"others": "others"} | {key: each for key, each in vars(tv_tensors).items() if isinstance(each, type)}
        return {_pick("input kind", kind, kinds): _argument(name, each) for kind, each in value.items()}
    if isinstance(value, list):
        return value if name == "p" else tuple(value)
    if isinstance(value, str) and name == "dtype":
        dtypes = {key: each for key, each in vars(torch).items() if isinstance(each, torch.dtype)}
        return _pick(name, value.removeprefix("torch."), dtypes)
    if isinstance(value, str) and name in ("interpolation", "policy"):
        enum = transforms.InterpolationMode if name == "interpolation" else transforms.AutoAugmentPolicy
        return _pick(name, value.lower().replace("_", "-"), {member.value: member for member in enum})
    return value


def _pick(what: str, name: str, choices: dict[str, Any]) -> Any:
    if name not in choices:
        raise ValueError(f"unknown {what} {name!r}. {suggest(name, choices)}")
    return choices[name]
