"""Operations that give each level of a plane a new level, in place."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecomp.kernels.cpu.jit import helper

Bytes = NDArray[np.uint8]


@helper
def posterize(plane: Bytes, bits: int) -> None:
    """Keep the highest `bits` of each level."""
    mask = np.uint8(0xFF00 >> bits)
    for j in range(len(plane)):
        plane[j] &= mask


@helper
def solarize(plane: Bytes, lowest: int) -> None:
    """Invert the levels from `lowest` up."""
    if lowest < 256:
        level = np.uint8(lowest)
        for j in range(len(plane)):
            plane[j] ^= np.uint8(255 if plane[j] >= level else 0)


@helper
def autocontrast(plane: Bytes, bias: Any) -> None:
    """Stretch the plane's levels to the whole range. `bias` is 0.5 to round, or 0 to truncate."""
    low, high = np.uint8(255), np.uint8(0)
    for j in range(len(plane)):
        low, high = min(low, plane[j]), max(high, plane[j])
    if high > low:
        scale, offset = np.float32(255 / (high - low)), np.float32(low)
        for j in range(len(plane)):
            # The small excess keeps whole results, such as the top level, from being truncated to the one below.
            plane[j] = np.int32((np.float32(plane[j]) - offset) * scale + bias + np.float32(1e-4))


@helper
def equalize(plane: Bytes) -> None:
    """Flatten the plane's histogram, as Pillow does."""
    # Neighbours often share a level, and one count would have to wait for itself, so four are kept.
    counts = np.zeros(1024, np.int32)
    for j in range(len(plane)):
        counts[np.uint64(plane[j]) + np.uint64((j & 3) << 8)] += 1
    top = 0
    for level in range(256):
        counts[level] += counts[level + 256] + counts[level + 512] + counts[level + 768]
        if counts[level]:
            top = counts[level]
    step = (len(plane) - top) // 255
    if step:
        below, share = step // 2 + 0.5, 1 / step  # The half keeps whole quotients from being rounded down.
        for level in range(256):
            below, counts[level] = below + counts[level], int(min(below * share, 255.0))
        for j in range(len(plane)):
            plane[j] = counts[plane[j]]
