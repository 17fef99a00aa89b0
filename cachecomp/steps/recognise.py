"""From the user's transform objects to a flat list of Steps."""

import enum
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cachecomp.errors import CacheError
from cachecomp.steps.fingerprint import fingerprint
from cachecomp.steps.restore import restore, torchvision_classes
from cachecomp.steps.step import Api, Step

_APIS: tuple[Api, Api] = ("v1", "v2")
_PIL_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
_MOST_NUMBERS = 64  # A larger array among the arguments, such as a whitening matrix, does not go into a manifest.


@dataclass(frozen=True)
class cached:
    """Declares a step of your own deterministic, so that its result may be stored."""

    step: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.step):
            raise TypeError(f"cached() takes a function or a transform, not {self.step!r}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.step(*args, **kwargs)


@dataclass(frozen=True)
class Placeholder:
    """Stands in `cache.transform` for a step of the user's own whose code the cache does not have."""

    step: Step

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise CacheError(f"A cache holds no code, so {self.step} cannot be called. Open it with `transform=`.")


def parts_of(transform: Any) -> list[Any] | None:
    """The transforms that a Compose or Sequential runs in turn. None for anything else."""
    if type(transform) is torch.nn.Sequential:
        return list(transform)
    if is_torchvisions(transform) and type(transform) in [torchvision_classes(api)["Compose"] for api in _APIS]:
        return list(transform.transforms)
    return None


def is_torchvisions(value: Any) -> bool:
    return str(type(value).__module__).startswith("torchvision.")


def flatten(transform: Any) -> list[Step]:
    """The steps of a pipeline. Only exact types are known: a subclass may behave otherwise."""
    if transform is None:
        return []
    if isinstance(transform, cached):
        code = fingerprint(transform.step)
        return [Step(_name(transform.step), "user", {"cached": True, "code": code}, transform.step)]
    if isinstance(transform, Placeholder):
        return [transform.step]
    if (parts := parts_of(transform)) is not None:
        return [step for part in parts for step in flatten(part)]
    if is_torchvisions(transform) and (steps := _preset(transform) or _described(transform)):
        return steps
    if not callable(transform):
        raise TypeError(f"A transform must be callable, but {transform!r} is not. Put a list of steps in Compose.")
    return [Step(_name(transform), "user", call=transform)]


def _name(step: Any) -> str:
    if isinstance(step, functools.partial):
        return _name(step.func)
    return str(getattr(step, "__name__", type(step).__name__))


def _preset(preset: Any) -> list[Step]:
    """What `weights.transforms()` does for a classifier."""
    from torchvision import transforms

    if (type(preset).__module__, type(preset).__name__) != ("torchvision.transforms._presets", "ImageClassification"):
        return []
    parts = [
        transforms.Resize(preset.resize_size, preset.interpolation, antialias=preset.antialias),
        transforms.CenterCrop(preset.crop_size),
        torchvision_classes("v2")["ToImage"](),  # Unlike PILToTensor, this lets a tensor through as the preset does.
        torchvision_classes("v2")["ToPureTensor"](),
        transforms.ConvertImageDtype(torch.float32),
        transforms.Normalize(preset.mean, preset.std),
    ]
    return flatten(transforms.Compose(parts))


def _described(transform: Any) -> list[Step]:
    """The transform as one Step, provided that restoring the Step gives an equal transform."""
    try:
        step = _describe(transform)
        return [step] if _state(restore(step)) == _state(transform) else []
    except (AttributeError, TypeError, ValueError):
        return []


def _describe(transform: Any) -> Step:
    name = type(transform).__name__
    api = next((api for api in _APIS if torchvision_classes(api).get(name) is type(transform)), None)
    if api is None:
        raise TypeError("not torchvision's")
    parameters = inspect.signature(type(transform)).parameters.values()
    names = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    args = {key: _attribute(transform, key) for key in names if key != "transforms"}
    if "transforms" in names:
        args["transforms"] = [_describe(part) for part in transform.transforms]
    # Where an attribute holds its argument in another form than the constructor takes:
    if name == "ColorJitter":
        args = {key: value or 0 for key, value in args.items()}
    elif (api, name) == ("v2", "RandomCrop") and args["padding"]:
        args["padding"] = [args["padding"][side] for side in (0, 2, 1, 3)]
    elif (api, name) == ("v2", "RandomErasing") and args["value"] is None:
        args["value"] = "random"
    return Step(name, api, args)


def _attribute(transform: Any, name: str) -> Any:
    value = _plain(getattr(transform, name))
    return _PIL_FILTERS.get(value, value) if name == "interpolation" else value


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and np.prod(value.shape) <= _MOST_NUMBERS:
        return value.tolist()
    if isinstance(value, list | tuple | set):
        return [_plain(each) for each in value]
    if isinstance(value, dict):
        return {getattr(key, "__name__", key): _plain(each) for key, each in value.items()}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError("not plain data")


def _state(transform: Any) -> dict[str, Any]:
    """All that a transform holds, hooks and patched methods included, in a form that can be compared."""
    state = {key: _attribute(transform, key) for key in vars(transform).keys() - {"training", "_modules", "transforms"}}
    return state | {"transforms": [_state(part) for part in getattr(transform, "transforms", ())]}
