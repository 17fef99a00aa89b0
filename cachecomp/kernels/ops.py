"""What a kernel is asked to do, as plain arrays with one entry for each sample. CPU and GPU share it.

Images are planar uint8, (channels, height, width), wherever they are stored or passed between kernels. A *level* is one
of the 256 values of a uint8. A *stage* is one of the instructions here: one pass of a kernel over the images.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Filter = Literal["nearest", "bilinear", "bicubic"]
PadMode = Literal["constant", "edge", "reflect", "symmetric"]


@dataclass(slots=True)
class Rows:
    """The addresses and shapes of some samples of one field. Each sample is C-contiguous."""

    addresses: NDArray[np.uint64]  # (n,)
    shapes: Ints  # (n, ndim), C-contiguous
    owner: Any = None  # Keeps the memory alive.


@dataclass(slots=True)
class CropResize:
    """Cut a box from each image, resize it as Pillow does, cut a window from the result, and flip that."""

    box: Ints  # (n, 4): top, left, height, width. Inside the image; pixels outside it are never sampled.
    size: Ints  # (n, 2): what the box is resized to. Where it equals the box's own, pixels are copied.
    window: Ints  # (n, 4): top, left, height, width in the resized box. What lies outside that is padding.
    flip: NDArray[np.bool_]  # (n, 2): top to bottom, left to right.
    filter: Filter = "bilinear"
    exact: bool = False  # Match Pillow bit for bit. Otherwise resizing may be off by two levels.
    pad_mode: PadMode = "constant"
    fill: tuple[int, ...] = (0, 0, 0, 0)  # A level for each channel.


@dataclass(frozen=True, slots=True, eq=False)
class Conversion:
    """A table of the value that each level of each channel becomes. It stands for scaling, Normalize and the dtype."""

    table: NDArray[Any]  # (channels, 256) in the output's dtype; float16 and bfloat16 as their bits, in uint16.
    dtype: Literal["float16", "bfloat16", "float32", "float64"]
    wide: NDArray[np.float32]  # The table before it was narrowed or widened to `dtype`.
    # The formula that usually gives `wide`: ((x / 255 if divide else x * scale) - mean) / std, in float32. A kernel may
    # compute instead of looking up only once it has checked that this gives the table's bits for every level.
    divide: bool
    scale: float
    mean: NDArray[np.float32]  # (channels,)
    std: NDArray[np.float32]


class Arithmetic(IntEnum):
    """Which of torchvision's back ends a stage follows. They round, and weigh colours, differently."""

    PILLOW = 0
    UINT8 = 1  # Tensors of levels: results are truncated.
    FLOAT = 2  # Tensors of floats: results go to the nearest level.


class Op(IntEnum):
    """The colour operations, named after torchvision's functions."""

    NONE = 0
    BRIGHTNESS = 1  # The amount is the function's factor, for this and the next four.
    CONTRAST = 2
    SATURATION = 3
    HUE = 4
    SHARPNESS = 5
    GREY = 6  # Every channel becomes the luminance.
    POSTERIZE = 7  # The amount is how many bits to keep.
    SOLARIZE = 8  # The amount is the lowest level to invert; 0 inverts them all.
    AUTOCONTRAST = 9
    EQUALIZE = 10


@dataclass(slots=True)
class Colour:
    """Apply some colour operations, in order, to each image of one or three channels."""

    ops: Ints  # (n, k) of Op.
    amounts: Floats  # (n, k)
    arithmetic: Arithmetic


@dataclass(slots=True)
class Channels:
    """Keep only the first channel, `count` times over."""

    count: int


@dataclass(slots=True)
class Warp:
    """Resample each chosen image, of up to four channels, through an affine map."""

    chosen: Bools  # (n,)
    # (n, 6): the result at (x, y) is the image at (m0 x + m1 y + m2, m3 x + m4 y + m5). Pixel centres are at halves.
    matrix: Floats
    size: Ints  # (n, 2): of the result.
    filter: Filter
    fill: tuple[int, ...]  # A level for each channel.
    # How a smooth filter meets the image's edge. "sharp" is Pillow's: fill outside, the edge repeated inside,
    # results truncated. The others round. "fade" samples black outside. "mask" does so too, and then blends the
    # result with the fill by the share of the taps that lay inside.
    edge: Literal["sharp", "fade", "mask"]


@dataclass(slots=True)
class Blur:
    """Apply a Gaussian blur that reflects at the edges. Each radius is less than the image's side."""

    sigma: Floats  # (n,); 0 leaves the image as it is.
    radius: tuple[int, int]  # Vertical, horizontal.


@dataclass(slots=True)
class Erase:
    """Overwrite a box of each finished image."""

    box: Ints  # (n, 4): top, left, height, width. Inside the image, or empty.
    # (channels, 1 or NOISE_VALUES), typed as Conversion.table is, or uint8. Of many, number i in the box (in planar
    # order) takes the one at: bits 16 * (i % 4) and up of cpu.random.bits(key, i // 4), modulo NOISE_VALUES.
    values: NDArray[Any]
    keys: Ints  # (n,)


NOISE_VALUES = 4096
Stage = CropResize | Colour | Channels | Warp | Blur
