"""What a kernel is asked to do, as plain arrays with one entry for each sample. CPU and GPU share it.

Images are planar uint8, (channels, height, width), wherever they are stored or passed between kernels.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Filter = Literal["nearest", "bilinear", "bicubic"]
PadMode = Literal["constant", "edge", "reflect", "symmetric"]


@dataclass(slots=True)
class Rows:
    """Where some samples of one field lie in memory. Each is C-contiguous."""

    addresses: NDArray[np.uint64]  # (n,)
    shapes: Ints  # (n, ndim), C-contiguous
    owner: Any = None  # Keeps the memory alive.


@dataclass(slots=True)
class View:
    """Cut a box from each image, resize it as Pillow does, cut a window from the result, and flip that."""

    box: Ints  # (n, 4): top, left, height, width. Inside the image; pixels outside it are never sampled.
    size: Ints  # (n, 2): what the box is resized to. Where it equals the box's own, pixels are copied.
    window: Ints  # (n, 4): top, left, height, width in the resized box. What lies outside that is padding.
    flip: NDArray[np.bool_]  # (n, 2): top to bottom, left to right.
    filter: Filter = "bilinear"
    exact: bool = False  # Give Pillow's very pixels. Otherwise resizing may be off by two levels.
    pad_mode: PadMode = "constant"
    fill: tuple[int, ...] = (0, 0, 0, 0)  # A level for each channel.


@dataclass(frozen=True, slots=True, eq=False)
class Conversion:
    """The value that each level of each channel becomes: scaling, Normalize and the dtype in one table."""

    table: NDArray[Any]  # (channels, 256) in the output's dtype; float16 and bfloat16 as their bits, in uint16.
    dtype: Literal["float16", "bfloat16", "float32", "float64"]
    wide: NDArray[np.float32]  # The table before it was narrowed or widened to `dtype`.
    # The usual origin of `wide`: ((x / 255 if divide else x * scale) - mean) / std, in float32. A kernel may
    # compute instead of looking up only once it has checked that this gives the table's bits for every level.
    divide: bool
    scale: float
    mean: NDArray[np.float32]  # (channels,)
    std: NDArray[np.float32]
