"""Where a pipeline is cut into the steps that are stored and the steps that stay live."""

from collections.abc import Sequence
from typing import Literal

from cachecomp.steps.step import Step

# What is known of a pipeline's input: an 8-bit PIL image or tensor, wider values, or nothing.
Input = Literal["8-bit", "wide", "unknown"]

_SCALING = {"ToTensor", "ToDtype", "ConvertImageDtype"}
_OPENS_CONVERSION = _SCALING | {"PILToTensor", "ToImage"}
_CONVERSIONS = _OPENS_CONVERSION | {"Normalize", "ToPureTensor"}
_DETERMINISTIC = _CONVERSIONS | {"Resize", "CenterCrop", "Pad", "Grayscale", "RGB", "ToPILImage", "Identity"}
_DETERMINISTIC |= {"ClampBoundingBoxes", "ClampKeyPoints", "ConvertBoundingBoxFormat", "UniformTemporalSubsample"}


def is_storable(step: Step) -> bool:
    return bool(step.args.get("cached")) if step.api == "user" else step.name in _DETERMINISTIC


def _storable_length(steps: Sequence[Step]) -> int:
    return next((place for place, step in enumerate(steps) if not is_storable(step)), len(steps))


def cut(steps: Sequence[Step], given: Input) -> tuple[list[Step], list[Step]]:
    """Cut at the first random or unknown step, but leave a closing conversion live: pixels then stay uint8."""
    start = end = _storable_length(steps)
    while start and (_is(steps[start - 1], _CONVERSIONS) or _is(steps[start - 1], {"CenterCrop"})):
        start -= 1
    while start < end and not _is(steps[start], _OPENS_CONVERSION):
        start += 1
    if given == "wide" or any(_is(step, _SCALING) for step in steps[:start]):
        start = end  # No longer 8-bit, so there is nothing to save.
    cached, live = list(steps[:start]), list(steps[start:])
    # Only ToTensor and ToImage take numpy arrays, so an unknown input must not be cropped first.
    if (cached[-1].api != "user") if cached else given == "8-bit":
        while place := _movable_crop(live[: end - len(cached)]):
            cached.append(live.pop(place))
    return cached, live


def _movable_crop(steps: Sequence[Step]) -> int | None:
    """A crop that gives the same before the conversion. Not so after Normalize, which changes what it pads with."""
    for place, step in enumerate(steps):
        if step.name in ("CenterCrop", "Normalize"):
            return place if step.name == "CenterCrop" else None
    return None


def _is(step: Step, names: set[str]) -> bool:
    return step.api != "user" and step.name in names


def why_live(live: Sequence[Step]) -> list[str]:
    """The reason for each live step."""
    end = _storable_length(live)
    reasons = ["left to loading, so that pixels stay uint8"] * end
    for step in live[end : end + 1]:
        if step.api == "user":
            more = len(cut([Step("", "user", {"cached": True}), *live[end + 1 :]], "8-bit")[0]) - 1
            gain = f"it and the {more} after it" if more else "it"
            reasons.append(f"unknown; if it is deterministic, cached() would store {gain}")
        else:
            reasons.append("would multiply the size" if step.name in ("FiveCrop", "TenCrop") else "random")
    for step in live[end + 1 :]:
        reasons.append("random" if step.api != "user" and not is_storable(step) else f"after {live[end].name}")
    return reasons
