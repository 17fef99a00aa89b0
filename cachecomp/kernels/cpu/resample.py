"""Pillow's resizing, for the pixels in a window only.

The height is resized by blending rows. So is the width, on strips that are transposed there and back: that runs on
whole vectors at any scale, and parts the channels of a decoded image on the way.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cachecomp.kernels.cpu.blend import EXACT, blend, narrow_weights
from cachecomp.kernels.cpu.jit import helper, no_alloc_kernel, subroutine
from cachecomp.kernels.cpu.moves import copy_rows, transpose
from cachecomp.kernels.cpu.simd import LANES, LINE, allocate, release, signed
from cachecomp.kernels.cpu.taps import (
    LONGEST_SIDE,
    Axis,
    Resizing,
    Taps,
    height_first,
    make_taps,
    most_span,
    resizing,
    taps_bytes,
)
from cachecomp.kernels.ops import Filter

_STRIP = 64  # Rows that are transposed at a time.


class Pixels(NamedTuple):
    """An image in memory. Its channels are planes, or else (`step` > 1) follow each other in each pixel."""

    address: int
    channels: int
    plane: int  # Bytes from channel to channel,
    stride: int  # from row to row,
    step: int  # and from pixel to pixel.


@helper
def _whole_lines(size: int) -> int:
    """Round up to whole cache lines."""
    return (size + LINE - 1) & -LINE


@subroutine
def _scratch_layout(channels: int, step: int, rows: Axis, columns: Axis, method: Resizing) -> tuple[int, ...]:
    """Compute where each part of the scratch begins, after the rows' taps, and where the last ends."""
    height, width = max(rows.wanted, LANES), max(columns.wanted, LANES)
    tall, wide = max(most_span(rows, method.filter), LANES), _whole_lines(most_span(columns, method.filter) * step)
    between = height * wide if height_first(rows, columns, method.order) else step * tall * _whole_lines(width)
    column_taps = _whole_lines(taps_bytes(rows, method.filter))
    strip = column_taps + _whole_lines(taps_bytes(columns, method.filter))
    halfway = strip + (wide + width) * _STRIP
    result = halfway + between
    enlarged = result + _whole_lines(channels * height * width)
    return column_taps, strip, halfway, result, enlarged, enlarged + LANES * max(tall, wide)


@helper
def scratch_bytes(channels: int, step: int, rows: Axis, columns: Axis, method: Resizing) -> int:
    """Compute how much scratch memory `resize` needs."""
    return _scratch_layout(channels, step, rows, columns, method)[5] + LINE


@subroutine
def _resize_width(target: Pixels, source: Pixels, height: int, taps: Taps, sums: int, strip: int) -> None:
    """Resize the width, a strip of rows at a time: transpose it, blend its rows, and transpose it back."""
    width, wide = max(taps.wanted, LANES), max(taps.span * source.step, LANES)
    blended = strip + wide * _STRIP
    for top in range(0, height, _STRIP):
        y = min(top, height - LANES)
        rows = min(height - y, _STRIP)
        transpose(strip, _STRIP, source.address + y * source.stride, source.stride, rows, wide)
        for channel in range(source.step):
            blend(blended, _STRIP, strip + channel * _STRIP, source.step * _STRIP, rows, taps, sums)
            written = target.address + channel * target.plane + y * target.stride
            transpose(written, target.stride, blended, _STRIP, width, rows)


@subroutine
def resize(source: Pixels, rows: Axis, columns: Axis, method: Resizing, scratch: int) -> Pixels:
    """Compute the wanted pixels of the resized image, and return them as planes in `scratch`."""
    _, channels, _, _, step = source
    scratch = _whole_lines(scratch)
    column_taps, strip, halfway, result, enlarged, _ = _scratch_layout(channels, step, rows, columns, method)
    strip, halfway, result, enlarged = scratch + strip, scratch + halfway, scratch + result, scratch + enlarged
    down, across = make_taps(rows, method.filter, scratch), make_taps(columns, method.filter, scratch + column_taps)
    sums_down = EXACT if method.exact else narrow_weights(down, method.filter)
    sums_across = EXACT if method.exact else narrow_weights(across, method.filter)
    # Vectors need LANES rows and columns. What they compute beyond the real ones is never used.
    height, width = max(rows.wanted, LANES), max(columns.wanted, LANES)
    tall, wide = max(down.span, LANES), max(across.span * step, LANES)
    for channel in range(0, channels, step):
        read = source.address + channel * source.plane + down.origin * source.stride + across.origin * step
        stride = source.stride
        if down.span < LANES or across.span * step < LANES:
            copy_rows(enlarged, wide, read, stride, down.span, across.span * step, False)
            read, stride = enlarged, wide
        target = Pixels(result + channel * height * width, step, height * width, width, 1)
        if height_first(rows, columns, method.order):
            between = Pixels(halfway, step, 1, _whole_lines(wide), step)
            blend(halfway, between.stride, read, stride, wide, down, sums_down)
            _resize_width(target, between, height, across, sums_across, strip)
        else:
            between = Pixels(halfway, step, tall * _whole_lines(width), _whole_lines(width), 1)
            _resize_width(between, Pixels(read, step, 1, stride, step), tall, across, sums_across, strip)
            for c in range(step):
                written = target.address + c * target.plane
                blend(written, width, halfway + c * between.plane, between.stride, width, down, sums_down)
    return Pixels(result, channels, height * width, width, 1)


@no_alloc_kernel
def _resize_window(
    pixels: NDArray[np.uint8],
    out: NDArray[np.uint8],
    height: int,
    width: int,
    top: int,
    left: int,
    method: Resizing,
) -> bool:
    """Do the work of `resize_window`. Return False if there is no memory for it."""
    channels = pixels.shape[2]
    rows, columns = Axis(pixels.shape[0], height, top, out.shape[1]), Axis(pixels.shape[1], width, left, out.shape[2])
    scratch = allocate(scratch_bytes(channels, channels, rows, columns, method))
    if not scratch:
        return False
    source = Pixels(signed(pixels.ctypes.data), channels, 1, columns.length * channels, channels)
    result = resize(source, rows, columns, method, scratch)
    for channel in range(channels):
        written = signed(out.ctypes.data) + channel * rows.wanted * columns.wanted
        read = result.address + channel * result.plane
        copy_rows(written, columns.wanted, read, result.stride, rows.wanted, columns.wanted, False)
    release(scratch)
    return True


def resize_window(
    pixels: NDArray[np.uint8], size: tuple[int, int], window: tuple[int, int, int, int], filter: Filter
) -> NDArray[np.uint8]:
    """Resize (H, W, C) pixels to `size` and cut (top, left, height, width) from that, as (C, height, width)."""
    top, left, height, width = map(int, window)
    rows, columns = map(int, size)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or not pixels.size or max(*pixels.shape, *size) > LONGEST_SIDE:
        raise ValueError(f"Cannot resize {pixels.dtype} pixels of the shape {pixels.shape} to {size}.")
    if not (0 <= top < top + height <= rows and 0 <= left < left + width <= columns):
        raise ValueError(f"The window {window} is not inside an image of the size {size}.")
    out = np.empty((pixels.shape[2], height, width), np.uint8)
    source = np.ascontiguousarray(pixels).view()
    source.flags.writeable = False  # Pillow's arrays are read-only, and numba would compile for both kinds.
    if not _resize_window(source, out, rows, columns, top, left, resizing(filter, True)):
        raise MemoryError(f"No memory to resize an image of the shape {pixels.shape} to {size}.")
    return out
