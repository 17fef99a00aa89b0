"""Colour operations, in place on planar uint8 images."""

import functools
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from cachecomp.kernels.cpu.hue import shift_hue, shift_hue_as_pillow
from cachecomp.kernels.cpu.jit import helper, kernel, pointer
from cachecomp.kernels.cpu.scratch import thread_scratch
from cachecomp.kernels.cpu.tones import autocontrast, equalize, posterize, solarize
from cachecomp.kernels.ops import Arithmetic, Channels, Colour, Floats, Ints, Op, Rows

Bytes = NDArray[np.uint8]
f32, i32, u64 = np.float32, np.int32, np.uint64


def recolour(images: Rows, stage: Colour) -> None:
    """Apply each image's colour operations in place."""
    memory = thread_scratch("stage", int((images.shapes[:, 1] * images.shapes[:, 2]).max()))
    if stage.arithmetic == Arithmetic.PILLOW:
        rounds = _pillow_rounds_blends()
    else:
        rounds = stage.arithmetic == Arithmetic.FLOAT
    _recolour(images.addresses, images.shapes, stage.ops, stage.amounts, int(stage.arithmetic), rounds, memory)


@functools.cache
def _pillow_rounds_blends() -> bool:
    """Find out whether the installed Pillow rounds a blend to the nearest level. Some releases truncate it."""
    from PIL import Image

    blended = Image.blend(Image.new("L", (1, 1), 100), Image.new("L", (1, 1), 101), 0.75)
    return blended.getpixel((0, 0)) == 101


def repeat_channel(images: Rows, stage: Channels) -> None:
    """Copy each image's first channel over the following ones, for which it must have room."""
    if stage.count > 1:
        _repeat_channel(images.addresses, images.shapes, stage.count)


@kernel
def _repeat_channel(addresses: NDArray[np.uint64], shapes: Ints, count: int) -> None:
    for i in range(len(addresses)):
        image = numba.carray(pointer(addresses[i]), (count, shapes[i, 1] * shapes[i, 2]), np.uint8)
        for c in range(1, count):
            _copy(image[0], image[c])


@kernel
def _recolour(
    addresses: NDArray[np.uint64],
    shapes: Ints,
    ops: Ints,
    amounts: Floats,
    arithmetic: int,
    rounds: bool,
    memory: Bytes,
) -> None:
    """Run the operations on one image after another. `rounds` says whether blends go to the nearest level."""
    bias = f32(0.5 if rounds else 0.0)
    stretch_bias = f32(0.5 if arithmetic == Arithmetic.FLOAT.value else 0.0)
    for i in range(len(addresses)):
        channels, width, pixels = shapes[i, 0], shapes[i, 2], shapes[i, 1] * shapes[i, 2]
        image = numba.carray(pointer(addresses[i]), (channels, pixels), np.uint8)
        flat = numba.carray(pointer(addresses[i]), channels * pixels, np.uint8)
        other = numba.carray(pointer(memory.ctypes.data), pixels, np.uint8)
        for k in range(ops.shape[1]):
            op, amount = ops[i, k], amounts[i, k]
            if channels == 3 and (op == Op.CONTRAST.value or op == Op.SATURATION.value or op == Op.GREY.value):
                _luminance(image[0], image[1], image[2], arithmetic, other)
            if op == Op.BRIGHTNESS.value or op == Op.CONTRAST.value:
                mean = _mean(other if channels == 3 else flat) if op == Op.CONTRAST.value else 0.0
                if arithmetic == Arithmetic.PILLOW.value:
                    mean = np.floor(mean + 0.5)
                _blend_with_level(flat, f32(mean), f32(amount), bias)
            elif op == Op.HUE.value and channels == 3:
                if arithmetic == Arithmetic.PILLOW.value:
                    shift_hue_as_pillow(image[0], image[1], image[2], amount)
                else:
                    shift_hue(image[0], image[1], image[2], amount)
            elif op == Op.POSTERIZE.value:
                posterize(flat, int(amount))
            elif op == Op.SOLARIZE.value:
                solarize(flat, int(amount))
            else:
                for c in range(channels):
                    if op == Op.SATURATION.value and channels == 3:
                        _blend(image[c], other, f32(amount), bias)
                    elif op == Op.GREY.value and channels == 3:
                        _copy(other, image[c])
                    elif op == Op.SHARPNESS.value and width > 2 and pixels > 2 * width:
                        _smooth(image[c], width, other)
                        _blend(image[c], other, f32(amount), bias)
                    elif op == Op.AUTOCONTRAST.value:
                        autocontrast(image[c], stretch_bias)
                    elif op == Op.EQUALIZE.value:
                        equalize(image[c])


@helper
def _copy(source: Bytes, out: Bytes) -> None:
    for j in range(len(source)):
        out[j] = source[j]


@helper
def _luminance(red: Bytes, green: Bytes, blue: Bytes, arithmetic: int, out: Bytes) -> None:
    """Compute the grey plane, with the weights and the rounding of the given back end."""
    weight = i32(19595 if arithmetic == Arithmetic.PILLOW.value else 19589)  # 0.299 or 0.2989, in 16 bits.
    half = i32(0 if arithmetic == Arithmetic.UINT8.value else 1 << 15)
    for j in range(len(out)):
        out[j] = i32(i32(red[j] * weight) + i32(green[j] * i32(38470)) + i32(blue[j] * i32(7471)) + half) >> 16


@helper
def _mean(plane: Bytes) -> float:
    total = 0
    for j in range(len(plane)):
        total += plane[j]
    return total / len(plane)


@helper
def _mix(level: Any, base: Any, factor: Any, bias: Any) -> Any:
    """Move a level away from `base` by a factor, and clamp it. Brightness, contrast, saturation and sharpness do so."""
    return i32(min(max(base + factor * (f32(level) - base) + bias, f32(0)), f32(255)))


@helper
def _blend_with_level(plane: Bytes, base: Any, factor: Any, bias: Any) -> None:
    for j in range(len(plane)):
        plane[j] = _mix(plane[j], base, factor, bias)


@helper
def _blend(plane: Bytes, base: Bytes, factor: Any, bias: Any) -> None:
    for j in range(len(plane)):
        plane[j] = _mix(plane[j], f32(base[j]), factor, bias)


@helper
def _smooth(plane: Bytes, width: int, out: Bytes) -> None:
    """Apply Pillow's SMOOTH filter: a 3x3 mean that counts its centre five times, and leaves the border alone."""
    above, level, below, inner = plane, plane[width:], plane[2 * width :], out[width + 1 :]
    for j in range(len(plane) - 2 * width - 2):
        x, y, z = u64(j), u64(j + 1), u64(j + 2)
        total = above[x] + above[y] + above[z] + level[x] + level[z] + below[x] + below[y] + below[z]
        inner[x] = np.uint16(total + u64(5) * level[y] + u64(6)) // np.uint16(13)
    _copy(plane[:width], out)
    _copy(plane[-width:], out[-width:])
    for start in range(0, len(plane), width):
        out[start], out[start + width - 1] = plane[start], plane[start + width - 1]
