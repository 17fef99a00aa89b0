"""Moving bytes about: copying, mirroring, transposing and interleaving. Each touches only the bytes named."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from cachecomp.kernels.cpu import simd
from cachecomp.kernels.cpu.jit import helper, subroutine
from cachecomp.kernels.cpu.simd import I8, I64, LANES, instructions, load, offset, shuffle, store, typed, vector

_HALF = LANES // 2


@instructions
def fill_bytes(builder: Any, target: Any, count: Any, level: Any) -> None:
    """Set `count` bytes to one level."""
    cgutils.memset(builder, builder.inttoptr(target, I8.as_pointer()), count, builder.trunc(level, I8))


@instructions
def _copy_rows(builder: Any, target: Any, target_stride: Any, source: Any, stride: Any, *shape: Any) -> None:
    """Emit the copy, with the widest vector that fits. The last one in a row overlaps its neighbour."""
    height, width, mirror = shape
    done = builder.append_basic_block()
    for mirrored in simd.both_ways(builder, mirror):
        for lanes in (LANES, _HALF, 4, 1):
            with builder.if_then(builder.icmp_signed(">=", width, I64(lanes))):
                last = builder.sub(width, I64(lanes))
                with cgutils.for_range(builder, height) as row:
                    written = offset(builder, target, row.index, target_stride)
                    read = offset(builder, source, row.index, stride)
                    _copy_vector(builder, written, read, I64(0), last, lanes, mirrored)
                    if lanes != _HALF:
                        with cgutils.for_range_slice(builder, I64(lanes), last, I64(lanes)) as (at, _):
                            _copy_vector(builder, written, read, at, last, lanes, mirrored)
                    _copy_vector(builder, written, read, last, last, lanes, mirrored)
                builder.branch(done)
    builder.branch(done)
    builder.position_at_end(done)


def _copy_vector(builder: Any, target: Any, source: Any, at: Any, last: Any, lanes: int, mirrored: bool) -> None:
    value = load(builder, builder.add(source, builder.sub(last, at) if mirrored else at), vector(I8, lanes))
    store(builder, builder.add(target, at), shuffle(builder, value, value, range(lanes)[::-1]) if mirrored else value)
    # Keeps LLVM from unrolling and vectorising these short loops all over again.
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)


@subroutine
def copy_rows(target: int, target_stride: int, source: int, stride: int, height: int, width: int, mirror: bool) -> None:
    """Copy a rectangle of bytes, reversing each row if `mirror` is set."""
    _copy_rows(target, target_stride, source, stride, height, width, mirror)


@instructions
def _transpose_block(builder: Any, target: Any, target_stride: Any, source: Any, stride: Any) -> None:
    """Turn 32 rows of 16 bytes into 16 rows of 32: two squares, side by side, through four perfect shuffles."""
    halves = [load(builder, offset(builder, source, row, stride), vector(I8, _HALF)) for row in range(LANES)]
    rows = [simd.join(builder, halves[row], halves[row + _HALF]) for row in range(_HALF)]
    low = [square + lane + side for square in (0, _HALF) for lane in range(8) for side in (0, LANES)]
    high = [lane + 8 for lane in low]
    for _ in range(4):
        rows = [shuffle(builder, rows[row], rows[row + 8], order) for row in range(8) for order in (low, high)]
    for row, value in enumerate(rows):
        store(builder, offset(builder, target, row, target_stride), value)


@subroutine
def transpose(target: int, target_stride: int, source: int, stride: int, height: int, width: int) -> None:
    """Transpose a rectangle of bytes, which must have at least LANES rows and columns."""
    for top in range(0, height, LANES):
        y = min(top, height - LANES)
        for left in range(0, width, _HALF):
            x = min(left, width - _HALF)
            _transpose_block(target + x * target_stride + y, target_stride, source + y * stride + x, stride)


@instructions
def _interleave_three(builder: Any, target: Any, source: Any, plane: Any) -> None:
    """Interleave LANES pixels of three planes."""
    red, green, blue = (load(builder, offset(builder, source, c, plane), vector(I8, LANES)) for c in range(3))
    order = [channel * LANES + pixel for pixel in range(LANES) for channel in range(3)]
    store(builder, target, shuffle(builder, simd.join(builder, red, green), simd.join(builder, blue, blue), order))


@helper
def interleave(target: int, source: int, plane: int, channels: int, count: int) -> None:
    """Turn `count` pixels of planes that lie `plane` bytes apart into channels-last order."""
    done = count - count % LANES if channels == 3 else 0
    for pixel in range(0, done, LANES):
        _interleave_three(target + 3 * pixel, source + pixel, plane)
    written, read = typed(target, np.uint8), typed(source, np.uint8)
    for channel in range(channels):
        for pixel in range(done, count):
            written[pixel * channels + channel] = read[channel * plane + pixel]
