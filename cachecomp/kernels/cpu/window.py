"""Cuts a window from an image, pads and flips it, and hands it on for conversion, a band of rows at a time."""

from typing import NamedTuple

import numpy as np

from cachecomp.kernels.cpu.convert import Formula, write_run
from cachecomp.kernels.cpu.jit import helper, subroutine
from cachecomp.kernels.cpu.moves import copy_bytes, fill_bytes, interleave
from cachecomp.kernels.cpu.resample import Pixels
from cachecomp.kernels.cpu.simd import LINE, typed

PAD_MODES = {"constant": 0, "edge": 1, "reflect": 2, "symmetric": 3}
_CONSTANT, _EDGE, _REFLECT = PAD_MODES["constant"], PAD_MODES["edge"], PAD_MODES["reflect"]
_BAND = 4096  # Pixels that are arranged at a time: with all channels, they stay in the nearest cache.
MIXING_BYTES = 4 * _BAND


class Cut(NamedTuple):
    """A window along one axis."""

    size: int  # Of the image.
    first: int  # Below zero, or with `wanted` beyond `size`, there is padding.
    wanted: int
    flip: bool


@helper
def _shown(position: int, size: int, mode: int) -> int:
    """The pixel that appears at a position, or -1 for the fill."""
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
def shown_range(cut: Cut, mode: int) -> tuple[int, int]:
    """The first pixel that the window shows and the number from there to the last; at least one."""
    low, high = min(max(cut.first, 0), cut.size - 1), min(max(cut.first + cut.wanted - 1, 0), cut.size - 1)
    if mode >= _REFLECT and (cut.first < 0 or cut.first + cut.wanted > cut.size):
        for position in range(cut.first, cut.first + cut.wanted):
            pixel = _shown(position, cut.size, mode)
            low, high = min(low, pixel), max(high, pixel)
    return low, high - low + 1


@helper
def _band_rows(width: int) -> int:
    """Bands that are whole cache lines need no slow ends."""
    whole = LINE // min(width & -width, LINE)
    rows = max(1, _BAND // width)
    return rows - rows % whole if rows >= whole else rows


@helper
def window_bytes(width: int) -> int:
    return MIXING_BYTES + 4 * max(_BAND, width) + 8 * width


@subroutine
def write_planes(
    target: int,
    source: Pixels,
    done: int,
    count: int,
    total: int,
    mixed: bool | None,
    how: Formula,
    stream: bool,
    scratch: int,
) -> None:
    """Convert `count` pixels that follow each other in each plane, to follow the `done` of a sample's `total`."""
    size, channels = how[3].itemsize, source.channels
    if mixed is None:
        for channel in range(channels):
            written = target + (channel * total + done) * size
            write_run(written, source.address + channel * source.plane, count, channel, mixed, how, stream)
    else:
        for first in range(0, count, _BAND):
            pixels = min(_BAND, count - first)
            interleave(scratch, source.address + first, source.plane, channels, pixels)
            written = target + (done + first) * channels * size
            write_run(written, scratch, pixels * channels, np.int64(0), channels, how, stream)


@subroutine
def _arrange(
    band: Pixels, source: Pixels, top: int, count: int, rows: Cut, columns: Cut, mode: int, fill: int, pads: int
) -> None:
    """Write `count` rows of the window, from row `top` on, to `band`."""
    width = columns.wanted
    left = max(columns.first, 0)
    inside = max(min(columns.first + width, columns.size) - left, 0)
    before = min(left - columns.first, width)
    before = width - inside - before if columns.flip else before
    shown = typed(pads, np.int64)
    if mode != _CONSTANT:
        for pad in range(width - inside):
            x = pad if pad < before else pad + inside
            shown[pad] = _shown(columns.first + (width - 1 - x if columns.flip else x), columns.size, mode)
    elif inside < width or rows.first < 0 or rows.first + rows.wanted > rows.size:
        for channel in range(source.channels):
            fill_bytes(band.address + channel * band.plane, count * width, fill >> (8 * channel))
    for row in range(count):
        y = _shown(rows.first + (rows.wanted - 1 - top - row if rows.flip else top + row), rows.size, mode)
        if y < 0:
            continue
        for channel in range(source.channels):
            written = band.address + channel * band.plane + row * width
            read = source.address + channel * source.plane + y * source.stride
            copy_bytes(written + before, read + left, inside, columns.flip)
            if mode != _CONSTANT:
                for pad in range(width - inside):
                    typed(written, np.uint8)[pad if pad < before else pad + inside] = typed(read, np.uint8)[shown[pad]]


@helper
def write_window(
    target: int,
    source: Pixels,
    rows: Cut,
    columns: Cut,
    mode: int,
    fill: int,
    mixed: bool | None,
    how: Formula,
    stream: bool,
    scratch: int,
) -> None:
    """`fill` has a byte for each channel; `scratch` has `window_bytes`."""
    width, total = columns.wanted, rows.wanted * columns.wanted
    unpadded = 0 <= rows.first <= rows.size - rows.wanted and 0 <= columns.first <= columns.size - width
    if unpadded and width == source.stride and not (rows.flip or columns.flip):
        start = source.address + rows.first * width + columns.first
        whole = Pixels(start, source.channels, source.plane, width, 1)
        write_planes(target, whole, np.int64(0), total, total, mixed, how, stream, scratch)
        return
    band, step = Pixels(scratch + MIXING_BYTES, source.channels, max(_BAND, width), width, 1), _band_rows(width)
    for top in range(0, rows.wanted, step):
        count = min(step, rows.wanted - top)
        _arrange(band, source, top, count, rows, columns, mode, fill, band.address + 4 * band.plane)
        write_planes(target, band, top * width, count * width, total, mixed, how, stream, scratch)
