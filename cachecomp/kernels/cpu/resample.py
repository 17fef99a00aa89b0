"""Pillow's resizing, for the pixels in a window only."""

import numpy as np
from numpy.typing import NDArray

from cachecomp.kernels.ops import Filter


def resize_window(
    pixels: NDArray[np.uint8], size: tuple[int, int], window: tuple[int, int, int, int], filter: Filter
) -> NDArray[np.uint8]:
    """Resize (H, W, C) pixels to `size` and cut (top, left, height, width) from that, as (C, height, width)."""
    from PIL import Image

    top, left, height, width = window
    planes = [Image.fromarray(pixels[..., c]) for c in range(pixels.shape[2])]
    resized = np.stack([np.asarray(p.resize(size[::-1], Image.Resampling[filter.upper()])) for p in planes])
    return resized[:, top : top + height, left : left + width].copy()
