"""Cuts a window from an image, pads and flips it, and hands it on for conversion, a band of rows at a time."""

from typing import NamedTuple

import numpy as np

from cachecomp.kernels.cpu.convert import LEVELS_PER_PREFETCH, Formula, write_run
from cachecomp.kernels.cpu.jit import helper, subroutine
from cachecomp.kernels.cpu.moves import copy_rows, fill_bytes, interleave
from cachecomp.kernels.cpu.resample import Pixels
from cachecomp.kernels.cpu.simd import LINE, typed

PAD_MODES = {"constant": 0, "edge": 1, "reflect": 2, "symmetric": 3}
_CONSTANT, _EDGE, _REFLECT = PAD_MODES["constant"], PAD_MODES["edge"], PAD_MODES["reflect"]
_BAND = 4096  # Pixels that are arranged at a time: with all channels, they stay in the nearest cache.
INTERLEAVING_BYTES = 4 * _BAND


class OutputPlanes(NamedTuple):
    """Where a sample goes, and what to prefetch meanwhile."""

    address: int
    pixels: int
    stream: bool
    ahead: int  # The first byte that the next sample needs,
    ahead_plane: int  # the bytes from one of its channels to the next,
    ahead_bytes: int  # and how many it needs of each.


class WindowAxis(NamedTuple):
    """A window along one axis."""

    size: int  # Of the image.
    first: int  # Below zero, or with `wanted` beyond `size`, there is padding.
    wanted: int
    flip: bool


@helper
def _shown(position: int, size: int, mode: int) -> int:
    """Return the pixel that appears at a position which may lie in the padding, or -1 for the fill."""
    if 0 <= position < size:
        return position
    if mode == _CONSTANT:
        return -1
    if mode == _EDGE or size == 1:
        return min(max(position, 0), size - 1)
    mirror = 2 * size - 2 if mode == _REFLECT else 2 * size - 1
    position %= mirror if mode == _REFLECT else mirror + 1
    return position if position < size else mirror - position


@subroutine
def shown_range(axis: WindowAxis, mode: int) -> tuple[int, int]:
    """Return the first pixel that the window shows, and the number from there to the last: at least one."""
    low, high = min(max(axis.first, 0), axis.size - 1), min(max(axis.first + axis.wanted - 1, 0), axis.size - 1)
    if mode >= _REFLECT and (axis.first < 0 or axis.first + axis.wanted > axis.size):
        for position in range(axis.first, axis.first + axis.wanted):
            pixel = _shown(position, axis.size, mode)
            low, high = min(low, pixel), max(high, pixel)
    return low, high - low + 1


@helper
def _band_rows(width: int) -> int:
    """Choose how many rows a band has. Whole cache lines are preferred, since partial ones are written slowly."""
    whole = LINE // min(width & -width, LINE)
    rows = max(1, _BAND // width)
    return rows - rows % whole if rows >= whole else rows


@helper
def window_bytes(width: int) -> int:
    """Compute how much scratch memory `write_window` needs."""
    return INTERLEAVING_BYTES + 4 * max(_BAND, width)


@subroutine
def write_planes(
    out: OutputPlanes, source: Pixels, done: int, count: int, channels_last: bool | None, formula: Formula, scratch: int
) -> None:
    """Convert `count` pixels that follow each other in each plane, to follow the `done` that are written."""
    size, channels = formula[3].itemsize, source.channels
    pace = min(-(-out.ahead_bytes * LEVELS_PER_PREFETCH // out.pixels), LINE)
    if channels_last is None:
        for channel in range(channels):
            written, read = out.address + (channel * out.pixels + done) * size, source.address + channel * source.plane
            ahead = out.ahead + channel * out.ahead_plane + done * pace // LEVELS_PER_PREFETCH
            write_run(written, read, count, channel, channels_last, formula, out.stream, ahead, pace)
    else:
        for first in range(0, count, _BAND):
            pixels, level = min(_BAND, count - first), (done + first) * channels
            interleave(scratch, source.address + first, source.plane, channels, pixels)
            ahead = out.ahead + level // out.pixels * out.ahead_plane + level % out.pixels * pace // LEVELS_PER_PREFETCH
            write_run(
                out.address + level * size, scratch, pixels * channels, 0, channels, formula, out.stream, ahead, pace
            )


@helper
def _inside(axis: WindowAxis, start: int, count: int) -> tuple[int, int, int]:
    """Split `count` window pixels from `start` on into padding and image.

    Return how many are padding before the image, how many are the image's, and the lowest of those.
    """
    first = axis.first + (axis.wanted - start - count if axis.flip else start)
    least = max(first, 0)
    inside, before = max(min(first + count, axis.size) - least, 0), min(least - first, count)
    return count - inside - before if axis.flip else before, inside, least


@helper
def _shown_at(axis: WindowAxis, place: int, mode: int) -> int:
    """Return the pixel that appears at a place in the window, flip included."""
    return _shown(axis.first + (axis.wanted - 1 - place if axis.flip else place), axis.size, mode)


@subroutine
def _arrange(
    band: Pixels, source: Pixels, top: int, count: int, rows: WindowAxis, columns: WindowAxis, mode: int, fill: int
) -> None:
    """Write `count` rows of the window, from row `top` on, to `band`."""
    width = columns.wanted
    above, tall, y = _inside(rows, top, count)
    before, wide, x = _inside(columns, 0, width)
    y, stride = (y + tall - 1, -source.stride) if rows.flip else (y, source.stride)
    for channel in range(source.channels):
        written, read = band.address + channel * band.plane, source.address + channel * source.plane
        if mode == _CONSTANT and tall * wide < count * width:
            fill_bytes(written, count * width, fill >> (8 * channel))
        copy_rows(
            written + above * width + before, width, read + y * source.stride + x, stride, tall, wide, columns.flip
        )
        if mode == _CONSTANT:
            continue
        for pad in range(width - wide):
            place = pad if pad < before else pad + wide
            column = read + y * source.stride + _shown_at(columns, place, mode)
            for row in range(tall):
                typed(written + place, np.uint8)[(above + row) * width] = typed(column, np.uint8)[row * stride]
        for pad in range(count - tall):
            row = pad if pad < above else pad + tall
            line = read + _shown_at(rows, top + row, mode) * source.stride
            copy_rows(written + row * width + before, 0, line + x, 0, 1, wide, columns.flip)
            for corner in range(width - wide):
                place = corner if corner < before else corner + wide
                typed(written, np.uint8)[row * width + place] = typed(line, np.uint8)[_shown_at(columns, place, mode)]


@helper
def write_window(
    out: OutputPlanes,
    source: Pixels,
    rows: WindowAxis,
    columns: WindowAxis,
    mode: int,
    fill: int,
    channels_last: bool | None,
    formula: Formula,
    scratch: int,
) -> None:
    """Write a window of an image to the output. `fill` has a byte for each channel."""
    width = columns.wanted
    unpadded = 0 <= rows.first <= rows.size - rows.wanted and 0 <= columns.first <= columns.size - width
    if unpadded and width == source.stride and not (rows.flip or columns.flip):
        whole = Pixels(source.address + rows.first * width + columns.first, source.channels, source.plane, width, 1)
        write_planes(out, whole, 0, out.pixels, channels_last, formula, scratch)
        return
    band, step = Pixels(scratch + INTERLEAVING_BYTES, source.channels, max(_BAND, width), width, 1), _band_rows(width)
    for top in range(0, rows.wanted, step):
        count = min(step, rows.wanted - top)
        _arrange(band, source, top, count, rows, columns, mode, fill)
        write_planes(out, band, top * width, count * width, channels_last, formula, scratch)
