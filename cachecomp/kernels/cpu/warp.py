"""Affine warps, in place on planar uint8 images.

Each image is first packed, one uint32 a pixel, inside a border. One load then fetches every channel of a tap, and
coordinates that are clamped to the border need no branch.
"""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from cachecomp.kernels.cpu.jit import helper, kernel, pointer
from cachecomp.kernels.cpu.scratch import thread_scratch
from cachecomp.kernels.ops import Bools, Floats, Ints, Rows, Warp

Addresses = NDArray[np.uint64]
Bytes = NDArray[np.uint8]
Words = NDArray[np.uint32]
Singles = NDArray[np.float32]
f32, i32, u32, u64 = np.float32, np.int32, np.uint32, np.uint64
_BORDER = 3
_BAND = 512  # Pixels of the result that are worked on at a time, at least.


def warp(images: Rows, stage: Warp) -> None:
    """Warp each chosen image in place. It must have room for its result."""
    _, height, width = images.shapes.max(axis=0).tolist()
    packed = thread_scratch("stage", 4 * (height + 2 * _BORDER) * (width + 2 * _BORDER))
    length = _BAND + int(stage.size[:, 1].max())
    common = images.addresses, images.shapes, stage.chosen, stage.matrix, stage.size, packed.ctypes.data
    fill = int.from_bytes(bytes(stage.fill), "little")
    if stage.filter == "nearest":
        _nearest(*common, fill, stage.edge == "sharp", np.empty(length, u32))
    else:
        taps, shares = np.empty((5, length), u32), np.empty((7, length), f32)
        _smooth(*common, fill, stage.filter == "bicubic", stage.edge == "sharp", stage.edge == "mask", taps, shares)


@helper
def _pack(address: Any, shape: Ints, memory: int, border: int, repeat_edge: bool) -> Words:
    """Copy an image to `memory` as one uint32 a pixel, inside a border of the value `border` or of its own edge."""
    channels, height, width = shape[0], shape[1], shape[2]
    stride, pixels = width + 2 * _BORDER, height * width
    image = numba.carray(pointer(address), channels * pixels, np.uint8)
    packed: Words = numba.carray(pointer(memory), (height + 2 * _BORDER) * stride, u32)
    # A channel that is not there repeats the last one, and is never unpacked.
    second, third, fourth = min(1, channels - 1) * pixels, min(2, channels - 1) * pixels, (channels - 1) * pixels
    for y in range(height):
        start = (y + _BORDER) * stride + _BORDER
        for x in range(width):
            at = y * width + x
            low = u32(image[u64(at)]) | u32(image[u64(at + second)]) << 8
            packed[u64(start + x)] = low | u32(image[u64(at + third)]) << 16 | u32(image[u64(at + fourth)]) << 24
        for x in range(1, _BORDER + 1):
            packed[u64(start - x)] = packed[u64(start)] if repeat_edge else u32(border)
            packed[u64(start + width - 1 + x)] = packed[u64(start + width - 1)] if repeat_edge else u32(border)
    for y in range(_BORDER):
        for row, edge in ((y, _BORDER), (height + _BORDER + y, height + _BORDER - 1)):
            for x in range(stride):
                packed[u64(row * stride + x)] = packed[u64(edge * stride + x)] if repeat_edge else u32(border)
    return packed


@helper
def _byte(word: Any, channel: int) -> Any:
    """Take one channel from a packed pixel."""
    return np.uint8(u32(word) >> u32(8 * channel & 31))


@helper
def _level(word: Any, channel: int) -> Any:
    """Take one channel from a packed pixel, as a float."""
    return f32(i32(i32(u32(word) >> u32(8 * channel & 31)) & i32(255)))


@helper
def _fixed(row: Floats, bits: int) -> tuple[int, int, int]:
    """Express one coordinate in fixed point: its steps across and down, and its value at the first pixel."""
    one, first = float(1 << bits), row[2] + row[0] * 0.5 + row[1] * 0.5
    return int(np.floor(row[0] * one + 0.5)), int(np.floor(row[1] * one + 0.5)), int(np.floor(first * one + 0.5))


@kernel
def _nearest(
    addresses: Addresses,
    shapes: Ints,
    chosen: Bools,
    maps: Floats,
    sizes: Ints,
    memory: int,
    fill: int,
    pillow: bool,
    taps: Words,
) -> None:
    """Warp with the nearest pixel."""
    for i in range(len(addresses)):
        if not chosen[i]:
            continue
        channels, height, width = shapes[i, 0], shapes[i, 1], shapes[i, 2]
        tall, wide, m = sizes[i, 0], sizes[i, 1], maps[i]
        packed = _pack(addresses[i], shapes[i], memory, fill, False)
        out = numba.carray(pointer(addresses[i]), channels * tall * wide, np.uint8)
        stride, band = width + 2 * _BORDER, _BAND // wide + 1
        # Pillow turns and shears with only 16 fractional bits, which moves some pixels of a large image.
        bits = 16 if pillow and (m[1] or m[3]) else 32
        (x_across, x_down, x_first), (y_across, y_down, y_first) = _fixed(m, bits), _fixed(m[3:], bits)
        for top in range(0, tall, band):
            rows = min(band, tall - top)
            for row in range(rows):
                fine_x, fine_y = x_first + (top + row) * x_down, y_first + (top + row) * y_down
                for column in range(wide):
                    x, y = fine_x >> bits, fine_y >> bits
                    inside = (u64(x) < u64(width)) & (u64(y) < u64(height))
                    taps[u64(row * wide + column)] = packed[u64((y + _BORDER) * stride + x + _BORDER if inside else 0)]
                    fine_x, fine_y = fine_x + x_across, fine_y + y_across
            for c in range(channels):
                start = (c * tall + top) * wide
                for j in range(rows * wide):
                    out[u64(start + j)] = _byte(taps[j], c)


@kernel
def _smooth(
    addresses: Addresses,
    shapes: Ints,
    chosen: Bools,
    maps: Floats,
    sizes: Ints,
    memory: int,
    fill: int,
    cubic: bool,
    sharp: bool,
    mask: bool,
    taps: Words,
    shares: Singles,
) -> None:
    """Warp with a bilinear or bicubic filter. `sharp` and `mask` are the kinds of edge that `Warp` describes."""
    bias = f32(1e-3 if sharp else 0.5)  # With none, rounding errors would truncate flat areas to the level below.
    places, right, lower, kept, sums = taps[4], shares[0], shares[1], shares[2], shares[3:]
    for i in range(len(addresses)):
        if not chosen[i]:
            continue
        channels, height, width = shapes[i, 0], shapes[i, 1], shapes[i, 2]
        tall, wide, m = sizes[i, 0], sizes[i, 1], maps[i]
        packed = _pack(addresses[i], shapes[i], memory, 0, sharp)
        out = numba.carray(pointer(addresses[i]), channels * tall * wide, np.uint8)
        stride, band, x_across, y_across = width + 2 * _BORDER, _BAND // wide + 1, m[0], m[3]
        for top in range(0, tall, band):
            rows = min(band, tall - top)
            for row in range(rows):
                x_down, y_down, x_first, y_first = m[1] * (top + row + 0.5), m[4] * (top + row + 0.5), m[2], m[5]
                for column in range(wide):
                    centre = np.float64(i32(column)) + 0.5
                    x, y = x_across * centre + x_down + x_first, y_across * centre + y_down + y_first
                    j = u64(row * wide + column)
                    left, right[j], x_kept = _locate(x, width, sharp)
                    upper, lower[j], y_kept = _locate(y, height, sharp)
                    places[j] = i32(upper * i32(stride)) + left
                    kept[j] = x_kept * y_kept if sharp or mask else f32(1)
            count = rows * wide
            if cubic:
                _bicubic(packed, stride, places[:count], right, lower, taps, sums[:channels])
            else:
                _bilinear(packed, stride, places[:count], right, lower, taps, sums[:channels])
            for c in range(channels):
                start, outside = (c * tall + top) * wide, _level(fill, c)
                for k in range(count):
                    level = _between(outside, sums[c, k], kept[k]) + bias
                    out[u64(start + k)] = i32(min(max(level, f32(0)), f32(255)))


@helper
def _fetch(packed: Words, places: Words, offsets: tuple[int, int, int, int], taps: Words) -> None:
    """Load four packed pixels for each place, at the given offsets from it."""
    for k in range(len(places)):
        at = np.int64(places[k])
        taps[0, k], taps[1, k] = packed[u64(at + offsets[0])], packed[u64(at + offsets[1])]
        taps[2, k], taps[3, k] = packed[u64(at + offsets[2])], packed[u64(at + offsets[3])]


@helper
def _bilinear(
    packed: Words, stride: int, places: Words, right: Singles, lower: Singles, taps: Words, sums: Singles
) -> None:
    """Interpolate each place from 2x2 pixels. `right` and `lower` are its fractional coordinates."""
    _fetch(packed, places, (0, 1, stride, stride + 1), taps)
    for c in range(len(sums)):
        for k in range(len(places)):
            above = _between(_level(taps[0, k], c), _level(taps[1, k], c), right[k])
            below = _between(_level(taps[2, k], c), _level(taps[3, k], c), right[k])
            sums[c, k] = _between(above, below, lower[k])


@helper
def _bicubic(
    packed: Words, stride: int, places: Words, right: Singles, lower: Singles, taps: Words, sums: Singles
) -> None:
    """Interpolate each place from 4x4 pixels."""
    for row in range(4):
        start = (row - 1) * stride
        _fetch(packed, places, (start - 1, start, start + 1, start + 2), taps)
        for c in range(len(sums)):
            for k in range(len(places)):
                x0, x1, x2, x3 = _cubic(right[k])
                y0, y1, y2, y3 = _cubic(lower[k])
                line = x0 * _level(taps[0, k], c) + x1 * _level(taps[1, k], c)
                line += x2 * _level(taps[2, k], c) + x3 * _level(taps[3, k], c)
                weight = y0 if row == 0 else y1 if row == 1 else y2 if row == 2 else y3
                sums[c, k] = weight * line + (sums[c, k] if row else f32(0))


@helper
def _locate(at: float, side: int, sharp: bool) -> tuple[Any, Any, Any]:
    """Return the first tap's index in the packed image, the second tap's share, and how much lies inside the image."""
    near = min(max(f32(_BORDER - 1), f32(at + (_BORDER - 0.5))), f32(side + _BORDER))
    overlap = min(near - f32(_BORDER - 1), f32(side + _BORDER) - near)
    inside = f32(1) if (at >= 0) & (at < side) else f32(0)
    return i32(near), near - f32(i32(near)), inside if sharp else min(max(overlap, f32(0)), f32(1))


@helper
def _between(first: Any, second: Any, share: Any) -> Any:
    return first + (second - first) * share


@helper
def _cubic(t: Any) -> tuple[Any, Any, Any, Any]:
    """Return the weights of four taps, by the cubic convolution kernel with a = -1."""
    s = f32(1) - t
    return -t * s * s, s + s * t * s, t + t * s * t, -s * t * t
