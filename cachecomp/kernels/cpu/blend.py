"""The one sum behind all resizing: each row of the result is a weighted sum of neighbouring source rows."""

from typing import Any

import numpy as np
from numba.core import cgutils

from cachecomp.kernels.cpu import simd
from cachecomp.kernels.cpu.jit import helper, subroutine
from cachecomp.kernels.cpu.simd import I8, I16, I32, LANES, constant, instructions, load, offset, store, typed, vector
from cachecomp.kernels.cpu.taps import PRECISION, Taps

_SHORTS, _INTS = vector(I16, LANES // 2), vector(I32, LANES // 4)
_MOST_ROUGH_TAPS = 24  # Each may be off by 1/128 of a level; more would add up to a visible error.


@instructions
def _blend_exactly(builder: Any, target: Any, source: Any, stride: Any, weights: Any, step: Any, taps: Any) -> None:
    """Pillow's 32-bit sums. Sum `b` takes byte `b` of each 32-bit lane, so that nothing crosses lanes."""
    sums = [cgutils.alloca_once_value(builder, constant(_INTS, 1 << (PRECISION - 1))) for _ in range(4)]
    with cgutils.for_range(builder, taps) as loop:
        levels = load(builder, offset(builder, source, loop.index, stride), _INTS)
        weight = simd.splat(builder, load(builder, offset(builder, weights, loop.index, step), I32), _INTS.count)
        for byte, total in enumerate(sums):
            level = builder.and_(builder.lshr(levels, constant(_INTS, 8 * byte)), constant(_INTS, 255))
            builder.store(builder.add(builder.load(total), builder.mul(level, weight)), total)
    result = constant(_INTS, 0)
    for byte, total in enumerate(sums):
        level = builder.ashr(builder.load(total), constant(_INTS, PRECISION))
        for name, bound in (("smax", 0), ("smin", 255)):
            level = simd.call(builder, f"llvm.{name}.v{_INTS.count}i32", _INTS, level, constant(_INTS, bound))
        result = builder.or_(result, builder.shl(level, constant(_INTS, 8 * byte)))
    store(builder, target, result)


@instructions
def _blend_roughly(builder: Any, target: Any, source: Any, stride: Any, weights: Any, step: Any, taps: Any) -> None:
    """16-bit sums with 8 bits after the point, for weights that are not negative: a third of the work."""
    wide, high_byte = vector(I32, _SHORTS.count), constant(_SHORTS, 0xFF00)
    even, odd = (cgutils.alloca_once_value(builder, constant(_SHORTS, 129)) for _ in range(2))
    with cgutils.for_range(builder, taps) as loop:
        levels = load(builder, offset(builder, source, loop.index, stride), _SHORTS)
        twice = simd.splat(builder, load(builder, offset(builder, weights, loop.index, step), I32), _INTS.count)
        weight = builder.zext(builder.bitcast(twice, _SHORTS), wide)
        for total, level in ((even, builder.shl(levels, constant(_SHORTS, 8))), (odd, builder.and_(levels, high_byte))):
            product = builder.lshr(builder.mul(builder.zext(level, wide), weight), constant(wide, 16))
            builder.store(builder.add(builder.load(total), builder.trunc(product, _SHORTS)), total)
    result = builder.or_(
        builder.lshr(builder.load(even), constant(_SHORTS, 8)), builder.and_(builder.load(odd), high_byte)
    )
    store(builder, target, builder.bitcast(result, vector(I8, LANES)))


@helper
def roughen(taps: Taps) -> bool:
    """Turn non-negative weights into those of a rough blend (16 bits, twice), unless there are too many."""
    if taps.taps > _MOST_ROUGH_TAPS:
        return False
    weights = typed(taps.weights, np.int32)
    for i in range(taps.taps * taps.wanted):
        weights[i] = min((weights[i] + (1 << (PRECISION - 17))) >> (PRECISION - 16), 0xFFFF) * 0x10001
    return True


@helper
def _blend_rows(
    target: int, target_stride: int, source: int, stride: int, width: int, taps: Taps, count: int, rough: bool
) -> None:
    starts, last = typed(taps.starts, np.int32), width - LANES
    for row in range(taps.wanted):
        written, read, weights = target + row * target_stride, source + starts[row] * stride, taps.weights + 4 * row
        x = 0
        while True:
            if rough:
                _blend_roughly(written + x, read + x, stride, weights, 4 * taps.wanted, count)
            else:
                _blend_exactly(written + x, read + x, stride, weights, 4 * taps.wanted, count)
            if x == last:
                break
            x = min(x + LANES, last)


@subroutine
def blend(target: int, target_stride: int, source: int, stride: int, width: int, taps: Taps, rough: bool) -> None:
    """Write `taps.wanted` rows of `width` bytes, at least LANES. The usual numbers of taps get unrolled loops."""
    if rough and taps.taps == 2:
        _blend_rows(target, target_stride, source, stride, width, taps, 2, True)
    elif rough and taps.taps == 3:
        _blend_rows(target, target_stride, source, stride, width, taps, 3, True)
    elif rough and taps.taps == 4:
        _blend_rows(target, target_stride, source, stride, width, taps, 4, True)
    elif rough:
        _blend_rows(target, target_stride, source, stride, width, taps, taps.taps, True)
    elif taps.taps == 3:
        _blend_rows(target, target_stride, source, stride, width, taps, 3, False)
    elif taps.taps == 4:
        _blend_rows(target, target_stride, source, stride, width, taps, 4, False)
    else:
        _blend_rows(target, target_stride, source, stride, width, taps, taps.taps, False)
