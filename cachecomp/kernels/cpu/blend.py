"""The one sum behind all resizing: each row of the result is a weighted sum of neighbouring source rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numba.core import cgutils

from cachecomp.kernels.cpu import simd
from cachecomp.kernels.cpu.jit import helper, subroutine
from cachecomp.kernels.cpu.simd import I16, I32, I64, LANES, constant, instructions, load, offset, store, typed, vector
from cachecomp.kernels.cpu.taps import BICUBIC, PRECISION, Taps

_SHORTS, _INTS = vector(I16, LANES // 2), vector(I32, LANES // 4)
# How sums are taken: as Pillow does, or in 16 bits, which is half the work and at most a level off in each pass.
EXACT, _UNSIGNED, _SIGNED = range(3)
_ROWS_AHEAD = 16  # The rows of a box are too short for the CPU to foresee them.
_prefetch = instructions(simd.prefetch)
_MOST_NARROW_TAPS = 24  # Each adds a little error.


def _taps(builder: Any, run: Any, kind: Any) -> Iterator[tuple[Any, Any]]:
    """Emit a loop over the taps. The body of a `for` over this gets a vector of levels, and their weight."""
    source, stride, weights, step, taps = run
    with cgutils.for_range(builder, taps) as loop:
        weight = simd.splat(builder, load(builder, offset(builder, weights, loop.index, step), I32), _INTS.count)
        yield load(builder, offset(builder, source, loop.index, stride), kind), builder.bitcast(weight, kind)


def _clamp_and_store(builder: Any, target: Any, *halves: Any) -> None:
    """Clamp 16-bit sums to levels and store them. The halves are the even bytes and the odd ones."""
    for name, bound in (("smax", 0), ("smin", 255)):
        function = f"llvm.{name}.v{_SHORTS.count}i16"
        halves = tuple(simd.call(builder, function, _SHORTS, half, constant(_SHORTS, bound)) for half in halves)
    store(builder, target, builder.or_(halves[0], builder.shl(halves[1], constant(_SHORTS, 8))))


@instructions
def _sum_exactly(builder: Any, target: Any, *run: Any) -> None:
    """Blend one vector in 32 bits, as Pillow does. Sum `b` takes byte `b` of each lane, so nothing crosses lanes."""
    sums = [cgutils.alloca_once_value(builder, constant(_INTS, 1 << (PRECISION - 1))) for _ in range(4)]
    for levels, weight in _taps(builder, run, _INTS):
        for byte, total in enumerate(sums):
            level = builder.and_(builder.lshr(levels, constant(_INTS, 8 * byte)), constant(_INTS, 255))
            builder.store(builder.add(builder.load(total), builder.mul(level, weight)), total)
    # Shift the first two results into the low halves of their lanes, and the other two into the high halves.
    shifted = [builder.ashr(builder.load(sums[b]), constant(_INTS, PRECISION - 16 * (b // 2))) for b in range(4)]
    shorts = [builder.bitcast(value, _SHORTS) for value in shifted]
    order = [lane + lane % 2 * _SHORTS.count for lane in range(_SHORTS.count)]
    _clamp_and_store(builder, target, *(simd.shuffle(builder, shorts[b], shorts[b + 2], order) for b in range(2)))


def _short_sums(builder: Any, run: Any, start: int, signed: bool) -> list[Any]:
    """Emit the 16-bit sums of the even bytes and of the odd: each adds the high halves of (level << 8) * weight."""
    wide, extend = vector(I32, _SHORTS.count), builder.sext if signed else builder.zext
    dropped = builder.trunc(builder.lshr(run[-1], I64(1)), I16)  # Each product loses half a bit, on average.
    first = simd.splat(builder, builder.add(dropped, I16(start)), _SHORTS.count)
    sums = [cgutils.alloca_once_value(builder, first) for _ in range(2)]
    for levels, weight in _taps(builder, run, _SHORTS):
        if signed:
            levels = builder.xor(levels, constant(_SHORTS, 0x8080))  # Less 128.
        halves = builder.shl(levels, constant(_SHORTS, 8)), builder.and_(levels, constant(_SHORTS, 0xFF00))
        for total, half in zip(sums, halves, strict=True):
            product = builder.lshr(builder.mul(extend(half, wide), extend(weight, wide)), constant(wide, 16))
            builder.store(builder.add(builder.load(total), builder.trunc(product, _SHORTS)), total)
    return [builder.load(total) for total in sums]


@instructions
def _sum_unsigned(builder: Any, target: Any, *run: Any) -> None:
    """Blend one vector in 16 bits, with 8 after the point. Each sum starts at a half, to round."""
    even, odd = _short_sums(builder, run, 128, signed=False)
    even, odd = builder.lshr(even, constant(_SHORTS, 8)), builder.and_(odd, constant(_SHORTS, 0xFF00))
    store(builder, target, builder.or_(even, odd))


@instructions
def _sum_signed(builder: Any, target: Any, *run: Any) -> None:
    """Blend one vector in 16 bits, with 6 after the point, leaving room for the overshoot of negative weights."""
    sums = _short_sums(builder, run, (128 << 6) + 32, signed=True)
    _clamp_and_store(builder, target, *(builder.ashr(total, constant(_SHORTS, 6)) for total in sums))


@subroutine
def narrow_weights(taps: Taps, filter: int) -> int:
    """Turn the weights into 16-bit ones, each stored twice, unless there are too many. Return how to sum."""
    if taps.taps > _MOST_NARROW_TAPS:
        return EXACT
    if filter == BICUBIC:  # It has negative weights.
        sums, dropped, most = _SIGNED, PRECISION - 14, 0x7FFF
    else:
        sums, dropped, most = _UNSIGNED, PRECISION - 16, 0xFFFF
    weights = typed(taps.weights, np.int32)
    for i in range(taps.taps * taps.wanted):
        weights[i] = (min((weights[i] + (1 << (dropped - 1))) >> dropped, most) & 0xFFFF) * 0x10001
    return sums


@helper
def _blend_rows(rows: tuple[int, int, int, int, int], taps: Taps, count: int, sums: int) -> None:
    """Run the loop of `blend`. It is inlined, so a constant `count` or `sums` gives a loop of its own."""
    target, target_stride, source, stride, width = rows
    starts, last, step = typed(taps.starts, np.int32), width - LANES, 4 * taps.wanted
    for row in range(taps.wanted):
        written, read, weights = target + row * target_stride, source + starts[row] * stride, taps.weights + 4 * row
        x = 0
        while True:
            _prefetch(read + x + _ROWS_AHEAD * stride)
            if count > 2:  # Shrinking: the source advances by more than a row.
                _prefetch(read + x + (_ROWS_AHEAD + 1) * stride)
            if sums == _UNSIGNED:
                _sum_unsigned(written + x, read + x, stride, weights, step, count)
            elif sums == _SIGNED:
                _sum_signed(written + x, read + x, stride, weights, step, count)
            else:
                _sum_exactly(written + x, read + x, stride, weights, step, count)
            if x == last:
                break
            x = min(x + LANES, last)


@subroutine
def blend(target: int, target_stride: int, source: int, stride: int, width: int, taps: Taps, sums: int) -> None:
    """Write `taps.wanted` rows of `width` bytes, at least LANES. The usual numbers of taps get unrolled loops."""
    rows, count = (target, target_stride, source, stride, width), taps.taps
    if sums == _UNSIGNED:
        if count == 2:
            _blend_rows(rows, taps, 2, _UNSIGNED)
        elif count == 3:
            _blend_rows(rows, taps, 3, _UNSIGNED)
        elif count == 4:
            _blend_rows(rows, taps, 4, _UNSIGNED)
        else:
            _blend_rows(rows, taps, count, _UNSIGNED)
    elif sums == _SIGNED:
        if count == 4:
            _blend_rows(rows, taps, 4, _SIGNED)
        else:
            _blend_rows(rows, taps, count, _SIGNED)
    elif count == 3:
        _blend_rows(rows, taps, 3, EXACT)
    elif count == 4:
        _blend_rows(rows, taps, 4, EXACT)
    else:
        _blend_rows(rows, taps, count, EXACT)
