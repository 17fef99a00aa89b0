"""The taps of a resize: which source pixels make each resized pixel along one axis, and with what weights.

They are Pillow's, bit for bit.
"""

import functools
from typing import NamedTuple

import numpy as np

from cachecomp.kernels.cpu.jit import helper, subroutine
from cachecomp.kernels.cpu.simd import signed, typed
from cachecomp.kernels.ops import Filter

# A filter's number is also how far it reaches, in pixels.
FILTERS = {"nearest": 0, "bilinear": 1, "bicubic": 2}
NEAREST, BILINEAR, BICUBIC = FILTERS.values()
PRECISION = 22  # Bits after the point in a weight.
LONGEST_SIDE = 1 << 24  # Pillow holds sides in float32.

# Pillow rounds between its two passes, so their order shows. When it resizes the height first:
NEVER, IF_VERY_TALL, IF_HEIGHT_SHRINKS_MOST = range(3)
CHEAPEST = 3  # Whichever is less work. Not for bicubic, which also clips between the passes.


class Resizing(NamedTuple):
    """How to resize: the filter's number, the rule for which side comes first, and whether to match Pillow exactly."""

    filter: int
    order: int
    exact: bool


class Axis(NamedTuple):
    """One side of a resize, and the part of its result that is needed."""

    length: int  # Of the source.
    size: int  # What that is resized to.
    first: int  # The first resized pixel that is wanted,
    wanted: int  # and how many.


class Taps(NamedTuple):
    """The source pixels and weights of each wanted pixel along one axis."""

    wanted: int
    taps: int  # Source pixels for each resized one.
    starts: int  # The address of int32[wanted]: the first tap, counted from `origin`.
    weights: int  # The address of int32[taps, wanted].
    origin: int  # The first source pixel in use,
    span: int  # and how many are.


@functools.cache
def resizing(filter: Filter, exact: bool) -> Resizing:
    """Choose how to resize with a filter."""
    in_order = filter == "bicubic" or (exact and filter == "bilinear")
    return Resizing(FILTERS[filter], _pillows_order() if in_order else CHEAPEST, exact and filter != "nearest")


def _pillows_order() -> int:
    """Find out by which rule the installed Pillow orders its two passes. Releases differ."""
    from PIL import Image

    for rule, shape in ((IF_HEIGHT_SHRINKS_MOST, (64, 8)), (IF_VERY_TALL, (1024, 8))):
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
        height_first = image.resize((8, 50)).resize((7, 50))
        if image.resize((7, 50)).tobytes() == height_first.tobytes():
            return rule
    return NEVER


@helper
def height_first(rows: Axis, columns: Axis, order: int) -> bool:
    """Tell whether the rule `order` resizes the height before the width."""
    shrinkage = rows.length - rows.size
    if order == IF_VERY_TALL:
        return shrinkage > 0 and rows.length > 100 * columns.length
    if order == IF_HEIGHT_SHRINKS_MOST:
        return shrinkage > 0 and shrinkage > 2 * (columns.length - columns.size)
    return order == CHEAPEST and shrinkage > 0


@helper
def most_taps(axis: Axis, filter: int) -> int:
    """Return an upper bound on the source pixels of one resized pixel."""
    return min(axis.length, 2 * filter * max(axis.length, axis.size) // axis.size + 2)


@helper
def most_span(axis: Axis, filter: int) -> int:
    """Return an upper bound on the source pixels of all the wanted pixels."""
    return min(axis.length, axis.wanted * axis.length // axis.size + 2 * most_taps(axis, filter))


@helper
def taps_bytes(axis: Axis, filter: int) -> int:
    """Compute how much memory `make_taps` needs."""
    return axis.wanted * (24 + 4 * most_taps(axis, filter))


@helper
def _weight(filter: int, distance: float) -> float:
    """Evaluate the bilinear or bicubic filter at a distance from its centre."""
    x = abs(distance)
    if filter == BILINEAR:
        return 1.0 - x if x < 1.0 else 0.0
    near, far = (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
    return near if x < 1.0 else far if x < 2.0 else 0.0


@subroutine
def make_taps(axis: Axis, filter: int, memory: int) -> Taps:
    """Compute an axis's taps in `taps_bytes` of memory.

    All pixels get as many taps as the one that needs most, so that the loops vectorise.
    """
    length, size, first, wanted = axis
    totals = typed(memory, np.float64)
    lows, highs = typed(memory + 8 * wanted, np.int32), typed(memory + 12 * wanted, np.int32)
    starts, weights = typed(memory + 16 * wanted, np.int32), typed(memory + 20 * wanted, np.int32)
    scale, taps = length / size, 1
    if filter == NEAREST or length == size:
        position = scale * 0.5
        for i in range(-first, wanted):
            if i >= 0:
                starts[i], weights[i] = min(int(position), length - 1), 1 << PRECISION
            position += scale  # Pillow adds up its steps, rounding errors included.
    else:
        stretch = scale if scale > 1.0 else 1.0
        reach, shrink = filter * stretch, 1.0 / stretch
        for i in range(wanted):
            centre = (np.int32(first + i) + 0.5) * scale
            lows[i], highs[i] = max(np.int32(centre - reach + 0.5), 0), min(np.int32(centre + reach + 0.5), length)
            totals[i], taps = 0.0, max(taps, highs[i] - lows[i])
        for i in range(wanted):
            starts[i] = min(lows[i], length - taps)
        for step in range(2 * taps):  # First add up each pixel's weights, then divide by the sum.
            tap = step % taps
            for i in range(wanted):
                at, centre = np.int32(starts[i] + tap), (np.int32(first + i) + 0.5) * scale
                weight = _weight(filter, (at - centre + 0.5) * shrink)
                weight = weight if (lows[i] <= at) & (at < highs[i]) else 0.0
                if step < taps:
                    totals[i] += weight
                else:
                    weight = weight / totals[i] * (1 << PRECISION)
                    weights[tap * wanted + i] = np.int32(weight + (0.5 if weight >= 0 else -0.5))
    origin = signed(starts[0])
    for i in range(wanted):
        starts[i] -= origin
    return Taps(wanted, taps, memory + 16 * wanted, memory + 20 * wanted, origin, starts[wanted - 1] + taps)
