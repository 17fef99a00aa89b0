"""The adapters for `torchvision.transforms` ("v1") and `torchvision.transforms.v2` ("v2"), and their steps."""

import dataclasses
import enum
import functools
import importlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from cachecomp.errors import CacheError, suggest
from cachecomp.steps.adapter import Adapter, adapter_of, register_adapter
from cachecomp.steps.registry import Args, StepSpec, register_step
from cachecomp.steps.step import Step

V1, V2 = "v1", "v2"
_PIL_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
_MOST_NUMBERS = 64  # A larger array among the arguments, such as a whitening matrix, does not go into a manifest.


class TorchvisionAdapter(Adapter):
    """Describes a transform by its constructor's arguments, which torchvision keeps as attributes."""

    def __init__(self, library: str) -> None:
        self.library = library
        self.steps_take_annotations = library == V2

    def owns(self, value: Any) -> bool:
        module = str(type(value).__module__)
        return module.startswith("torchvision.") and module.startswith("torchvision.transforms.v2") == (
            self.library == V2
        )

    def parts_of(self, transform: Any) -> list[Any] | None:
        kind = type(transform)
        if kind is torchvision_classes(self.library)["Compose"]:
            return list(transform.transforms)
        if (kind.__module__, kind.__name__) == ("torchvision.transforms._presets", "ImageClassification"):
            return _parts_of_preset(transform)
        return None

    def describe(self, transform: Any) -> Step | None:
        if _library_of(transform) != self.library:
            return None
        try:
            step = _as_step(transform)
            is_faithful = _state(self.restore(step)) == _state(transform)
        except (AttributeError, TypeError, ValueError):
            return None
        return step if is_faithful else None

    def restore(self, step: Step) -> Callable[..., Any]:
        classes = torchvision_classes(self.library)
        if step.name not in classes:
            raise CacheError(f"{step.name!r} is not a torchvision transform. {suggest(step.name, classes)}")
        arguments = {name: _restored_argument(name, value) for name, value in step.args.items()}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The transform `ToTensor")
            transform: Callable[..., Any] = classes[step.name](**arguments)
        return transform

    def takes_annotations(self, call: Any) -> bool:
        if not self.steps_take_annotations:
            return False
        return any(kind.__module__.startswith("torchvision.transforms.v2") for kind in type(call).__mro__)

    def same_result(self, stored: Step, step: Step, on_pil: bool) -> bool:
        """v1 and v2 agree on PIL images, which are always antialiased. On tensors the arithmetic of some differs."""
        if step.api not in (V1, V2) or step.name != stored.name:
            return False
        stored_args, args = _with_size_as_list(stored.args), _with_size_as_list(step.args)
        if stored.spec.differs_by_backend and not on_pil:
            return stored.api == step.api and stored_args == args
        return stored_args | {"antialias": None} == args | {"antialias": None}


@functools.cache
def torchvision_classes(library: str) -> dict[str, type]:
    """Return the transforms of "v1" or "v2" by name. They are the only code that a manifest can call for."""
    members = vars(importlib.import_module("torchvision.transforms" if library == V1 else "torchvision.transforms.v2"))
    classes = {name: value for name, value in members.items() if isinstance(value, type) and name != "Transform"}
    return {name: cls for name, cls in classes.items() if any("__call__" in vars(base) for base in cls.__mro__)}


def compose(parts: list[Any]) -> Any:
    """Return a v2 Compose of any transforms."""
    return torchvision_classes(V2)["Compose"](parts)


def _with_size_as_list(args: Args) -> Args:
    if isinstance(args.get("size"), int):
        return args | {"size": [args["size"]]}
    return args


# From a transform to a Step.


def _parts_of_preset(preset: Any) -> list[Any]:
    """Spell out what `weights.transforms()` does for a classifier."""
    import torch
    from torchvision import transforms
    from torchvision.transforms import v2

    return [
        transforms.Resize(preset.resize_size, preset.interpolation, antialias=preset.antialias),
        transforms.CenterCrop(preset.crop_size),
        v2.ToImage(),  # Unlike PILToTensor, this lets a tensor through as the preset does.
        v2.ToPureTensor(),
        transforms.ConvertImageDtype(torch.float32),
        transforms.Normalize(preset.mean, preset.std),
    ]


def _library_of(transform: Any) -> str | None:
    """Tell which API has exactly the transform's class. A subclass may behave otherwise."""
    for library in (V1, V2):
        if torchvision_classes(library).get(type(transform).__name__) is type(transform):
            return library
    return None


def _as_step(transform: Any) -> Step:
    """Read a transform's arguments from its attributes. Raises TypeError if it holds anything but plain data."""
    library = _library_of(transform)
    if library is None:
        raise TypeError("not torchvision's")
    names = [
        parameter.name
        for parameter in inspect.signature(type(transform)).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    attributes = {name: _attribute(transform, name) for name in names if name != "transforms"}
    if "transforms" in names:
        attributes["transforms"] = [_as_step(part) for part in transform.transforms]
    step = Step(type(transform).__name__, library)
    return dataclasses.replace(step, args=step.spec.to_arguments(attributes))


def _attribute(transform: Any, name: str) -> Any:
    value = _as_json(getattr(transform, name))
    if name == "interpolation":
        return _PIL_FILTERS.get(value, value)
    return value


def _as_json(value: Any) -> Any:
    import torch

    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and np.prod(value.shape) <= _MOST_NUMBERS:
        return value.tolist()
    if isinstance(value, list | tuple | set):
        return [_as_json(item) for item in value]
    if isinstance(value, dict):
        return {getattr(key, "__name__", key): _as_json(item) for key, item in value.items()}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError("not plain data")


def _state(transform: Any) -> dict[str, Any]:
    """Return all that a transform holds, hooks and patched methods included, as data that can be compared."""
    names = vars(transform).keys() - {"training", "_modules", "transforms"}
    state = {name: _attribute(transform, name) for name in names}
    state["transforms"] = [_state(part) for part in getattr(transform, "transforms", ())]
    return state


# From a Step to a transform.


def _restored_argument(name: str, value: Any) -> Any:
    """Turn an argument's JSON data into what the constructor takes."""
    import torch
    from torchvision import transforms, tv_tensors

    if name == "transforms":
        return [adapter_of(step).restore(step) for step in value]
    if isinstance(value, dict):  # A value for each kind of input.
        kinds: dict[str, Any] = {"others": "others"}
        kinds |= {key: member for key, member in vars(tv_tensors).items() if isinstance(member, type)}
        return {_choose("input kind", kind, kinds): _restored_argument(name, item) for kind, item in value.items()}
    if isinstance(value, list):
        return value if name == "p" else tuple(value)
    if isinstance(value, str) and name == "dtype":
        dtypes = {key: member for key, member in vars(torch).items() if isinstance(member, torch.dtype)}
        return _choose(name, value.removeprefix("torch."), dtypes)
    if isinstance(value, str) and name in ("interpolation", "policy"):
        members = transforms.InterpolationMode if name == "interpolation" else transforms.AutoAugmentPolicy
        return _choose(name, value.lower().replace("_", "-"), {member.value: member for member in members})
    return value


def _choose(what: str, name: str, choices: dict[str, Any]) -> Any:
    if name not in choices:
        raise ValueError(f"unknown {what} {name!r}. {suggest(name, choices)}")
    return choices[name]


# The steps.


def _jitter_arguments(attributes: Args) -> Args:
    """ColorJitter holds None for an adjustment that it was given 0 for."""
    return {name: value or 0 for name, value in attributes.items()}


def _v2_crop_arguments(attributes: Args) -> Args:
    """v2's RandomCrop holds its padding as left, right, top, bottom, but takes left, top, right, bottom."""
    if not attributes["padding"]:
        return attributes
    left, right, top, bottom = attributes["padding"]
    return attributes | {"padding": [left, top, right, bottom]}


def _v2_erasing_arguments(attributes: Args) -> Args:
    """v2's RandomErasing holds None for "random"."""
    if attributes["value"] is None:
        return attributes | {"value": "random"}
    return attributes


def _pads_in_pillow(args: Args) -> bool:
    """Any padding but a constant goes through numpy, which loses `info`."""
    return not args.get("padding") or args.get("padding_mode") == "constant"


def _only_saturates(args: Args) -> bool:
    return not (args["brightness"] or args["contrast"] or args["hue"])


def _step(batched: str, **facts: Any) -> StepSpec:
    """Describe a step whose BatchedTransform is at this place in `cachecomp.steps.batched`."""
    return StepSpec(batched=f"cachecomp.steps.batched.{batched}", **facts)


def _conversion(batched: str, **facts: Any) -> StepSpec:
    return _step(batched, deterministic=True, conversion=True, **facts)


_STEPS = {
    "ToTensor": _conversion("conversions:ToTensor", scales=True, makes_tensor=True, takes_arrays=True),
    "ToImage": _conversion("conversions:ToImage", makes_tensor=True, takes_arrays=True),
    "PILToTensor": _conversion("conversions:PILToTensor", makes_tensor=True),
    "ToPureTensor": _conversion("conversions:ToPureTensor"),
    "ToDtype": _conversion("conversions:ToDtype", scales=True),
    "ConvertImageDtype": _conversion("conversions:ToDtype", scales=True, differs_by_backend=True),
    "Normalize": _conversion("conversions:Normalize", equivalent="normalize"),
    "ToPILImage": _step("conversions:ToPILImage", deterministic=True, makes_pil=True, takes_arrays=True),
    "Identity": _step("conversions:Identity", deterministic=True),
    # Geometry.
    "Resize": _step("resizes:Resize", deterministic=True, equivalent="resize", sets_size=True, differs_by_backend=True),
    "CenterCrop": _step("crops:CenterCrop", deterministic=True, equivalent="center crop", sets_size=True),
    "Pad": _step("crops:Pad", deterministic=True, keeps_info=_pads_in_pillow),
    "RandomCrop": _step("crops:RandomCrop", sets_size=True, keeps_info=_pads_in_pillow),
    "RandomResizedCrop": _step("resizes:RandomResizedCrop", sets_size=True),
    "RandomHorizontalFlip": _step("crops:RandomHorizontalFlip"),
    "RandomVerticalFlip": _step("crops:RandomVerticalFlip"),
    "RandomRotation": _step("warps:RandomRotation"),
    "RandomAffine": _step("warps:RandomAffine"),
    "FiveCrop": StepSpec(multiplies=True, sets_size=True),
    "TenCrop": StepSpec(multiplies=True, sets_size=True),
    # Colours.
    "Grayscale": _step(
        "colours:Grayscale",
        deterministic=True,
        differs_by_backend=True,
        keeps_info=lambda args: args["num_output_channels"] == 1,
    ),
    "RGB": StepSpec(deterministic=True),
    "ColorJitter": _step("colours:ColorJitter", keeps_info=_only_saturates, to_arguments=_jitter_arguments),
    "RandomGrayscale": _step("colours:RandomGrayscale"),
    "RandomInvert": _step("colours:RandomInvert"),
    "RandomAutocontrast": _step("colours:RandomAutocontrast"),
    "RandomEqualize": _step("colours:RandomEqualize"),
    "RandomPosterize": _step("colours:RandomPosterize"),
    "RandomSolarize": _step("colours:RandomSolarize"),
    "RandomAdjustSharpness": _step("colours:RandomAdjustSharpness"),
    "GaussianBlur": _step("colours:GaussianBlur", keeps_info=lambda args: False),
    "RandomErasing": _step("erasing:RandomErasing"),
    # Steps that choose among others.
    "TrivialAugmentWide": _step("policies:TrivialAugmentWide"),
    "RandAugment": _step("policies:RandAugment"),
    "AutoAugment": _step("policies:AutoAugment"),
    "Compose": _step("containers:Compose"),
    "RandomApply": _step("containers:RandomApply"),
    "RandomChoice": _step("containers:RandomChoice"),
    # Boxes, key points and videos.
    "ClampBoundingBoxes": StepSpec(deterministic=True),
    "ClampKeyPoints": StepSpec(deterministic=True),
    "ConvertBoundingBoxFormat": StepSpec(deterministic=True),
    "UniformTemporalSubsample": StepSpec(deterministic=True),
}
_V2_STEPS = _STEPS | {
    "RandomCrop": dataclasses.replace(_STEPS["RandomCrop"], to_arguments=_v2_crop_arguments),
    "RandomErasing": dataclasses.replace(_STEPS["RandomErasing"], to_arguments=_v2_erasing_arguments),
}

for _library, _steps in ((V1, _STEPS), (V2, _V2_STEPS)):
    register_adapter(TorchvisionAdapter(_library))
    for _name, _spec in _steps.items():
        register_step(_library, _name, _spec)
