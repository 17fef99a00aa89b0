"""torchvision's arithmetic for Resize and CenterCrop, on one size or on arrays of them."""

from typing import Any

import numpy as np


def resized(size: tuple[Any, Any], shortest: int | None, longest: int | None) -> tuple[Any, Any]:
    """Return the height and width after `Resize(shortest, max_size=longest)`."""
    height, width = size
    short, long = np.minimum(height, width), np.maximum(height, width)
    if shortest:
        short, long = shortest, shortest * long // short
    if longest:
        shrink = long > longest if shortest else True
        short, long = np.where(shrink, longest * short // long, short), np.where(shrink, longest, long)
    target = np.where(width <= height, long, short), np.where(width <= height, short, long)
    return target if target[0].ndim else (int(target[0]), int(target[1]))


def centred(slack: Any) -> Any:
    """Return where a centre crop starts: half the slack, rounded to even as Python rounds."""
    return (slack + (slack // 2) % 2) // 2
