"""What is known of Albumentations' transforms, which run as steps of the user's own. It is never imported here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

_CONTAINERS = {"Compose", "Sequential"}
# Those that give one result for an image whenever they apply.
_DETERMINISTIC = {"CenterCrop", "Crop", "FromFloat", "HorizontalFlip", "InvertImg", "LongestMaxSize", "NoOp"}
_DETERMINISTIC |= {"Normalize", "Pad", "PadIfNeeded", "Resize", "SmallestMaxSize", "ToFloat", "ToGray", "ToRGB"}
_DETERMINISTIC |= {"ToTensorV2", "Transpose", "VerticalFlip"}


def is_transform(value: Any) -> bool:
    """Tell whether a value is one of the library's transforms or containers, or of a subclass."""
    return callable(value) and any(map(_is_its_class, type(value).__mro__))


def is_deterministic(value: Any) -> bool:
    """Tell whether a value is a transform of the library's whose result depends on no random number.

    Such a one draws all the same, to compare the number with a probability of 1.
    """
    if not _is_its_class(type(value)) or not callable(value):
        return False
    name = type(value).__name__
    if value.p < 1:
        return bool(value.p == 0)
    if name in _CONTAINERS:
        return all(map(is_deterministic, value.transforms))
    max_size, position = getattr(value, "max_size", None), getattr(value, "position", None)
    chooses_size = isinstance(max_size, list | tuple) and len(set(max_size)) > 1
    return name in _DETERMINISTIC and not chooses_size and position != "random"


@dataclass(frozen=True)
class AcceptingPositional:
    """Lets one of the library's transforms be called with an image alone, as torchvision's are."""

    transform: Callable[..., Any]

    def __call__(self, *args: Any, **named: Any) -> Any:
        if len(args) == 1 and not named:
            image = args[0] if isinstance(args[0], np.ndarray) else np.array(args[0])
            return self.transform(image=image)["image"]
        return self.transform(*args, **named)


def _is_its_class(kind: type) -> bool:
    return str(kind.__module__).startswith("albumentations.")
