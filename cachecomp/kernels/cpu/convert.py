"""Writes runs of levels to the output as a Conversion says.

Computing a value is faster than looking it up, so a formula is used wherever it gives the table's values exactly.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target
from numpy.typing import NDArray

from cachecomp.kernels.cpu import simd
from cachecomp.kernels.cpu.jit import no_alloc_kernel
from cachecomp.kernels.cpu.simd import I8, I16, I32, I64, LINE, instructions, load, offset, store, typed, vector
from cachecomp.kernels.ops import Conversion

# A formula is (method, is it bfloat16?), its terms and its table. The methods, from the slowest:
_LOOK_UP = 0
_STEPWISE = 1  # (x * scale - mean) * (1 / std), each factor as the sum of two floats, so that it rounds as a division.
_AFFINE = 2  # x * a + b
Formula = tuple[int, bool, NDArray[np.float32], NDArray[Any]]

LEVELS_PER_PREFETCH = 16  # Levels that are written for each prefetch.
_GROUP = 8  # Levels in a vector of floats.
_FLOATS = vector(ir.FloatType(), _GROUP)
_TERMS = 5
_PATTERN = 32  # Each term is laid out for this many successive levels: three groups, starting at any channel.
_BITS = {"float16": np.uint16, "bfloat16": np.uint16, "float32": np.float32, "float64": np.float64}
_COPY: Formula = (
    _AFFINE,
    False,
    np.zeros((4, _TERMS, _PATTERN), np.float32),
    np.tile(np.arange(256, dtype="u1"), (4, 1)),
)


def _has_half_floats() -> bool:
    """Tell whether the CPU converts to float16. If not, LLVM would call a function that may not be there."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return "+f16c" in features or triple.startswith(("aarch64", "arm64"))


def _compute(builder: Any, levels: Any, terms: list[Any], affine: bool) -> Any:
    """Emit the formula for one group of levels."""

    def multiply_add(*operands: Any) -> Any:
        return simd.call(builder, f"llvm.fmuladd.v{_GROUP}f32", _FLOATS, *operands)

    x = builder.sitofp(builder.zext(levels, vector(I32, _GROUP)), _FLOATS)
    scale, scale_rest, shift, factor, factor_rest = terms
    if affine:
        return multiply_add(x, factor, shift)
    x = builder.fadd(multiply_add(x, scale, builder.fmul(x, scale_rest)), shift)
    return multiply_add(x, factor, builder.fmul(x, factor_rest))


def _narrow(builder: Any, values: Any, element: Any, bfloat16: bool) -> Any:
    """Emit the cast from float32 to the output's dtype."""
    kind = vector(element, values.type.count)
    if element != I16:
        return builder.fpext(values, kind) if element == ir.DoubleType() else values
    if bfloat16 or not _has_half_floats():
        bits = builder.bitcast(values, vector(I32, kind.count))
        rounded = builder.add(bits, simd.constant(bits.type, 0x8000))
        return builder.trunc(builder.lshr(rounded, simd.constant(bits.type, 16)), kind)
    return builder.bitcast(builder.fptrunc(values, vector(ir.HalfType(), kind.count)), kind)


def _write_blocks(builder: Any, run: Sequence[Any], period: int, element: Any, *choices: bool) -> None:
    """Emit the loop that converts whole blocks of LINE * period levels. The terms repeat every `period` groups."""
    target, source, blocks, terms, ahead, pace = run
    stream, affine, bfloat16 = choices
    size = {I8: 1, I16: 2, ir.FloatType(): 4, ir.DoubleType(): 8}[element]
    # The two terms of the scale are the same for all channels, which spares registers.
    places = [[4 * (term * _PATTERN + (term > 1) * g * _GROUP) for term in range(_TERMS)] for g in range(period)]
    loaded = [[load(builder, offset(builder, terms, place), _FLOATS) for place in group] for group in places]
    step = 2 * _GROUP * period if size > 1 else LINE
    with cgutils.for_range(builder, builder.mul(blocks, blocks.type(LINE * period // step))) as loop:
        read, written = offset(builder, source, loop.index, step), offset(builder, target, loop.index, step * size)
        for part in range(step // LEVELS_PER_PREFETCH):
            simd.prefetch(
                builder,
                offset(builder, ahead, offset(builder, I64(part), loop.index, step // LEVELS_PER_PREFETCH), pace),
            )
        if size == 1:
            store(builder, written, load(builder, read, vector(I8, LINE)), stream)
            return
        levels = [load(builder, offset(builder, read, g * _GROUP), vector(I8, _GROUP)) for g in range(2 * period)]
        values = [_compute(builder, group, loaded[g % period], affine) for g, group in enumerate(levels)]
        for g in range(0, 2 * period, 2):
            pair = _narrow(builder, simd.join(builder, values[g], values[g + 1]), element, bfloat16)
            store(builder, offset(builder, written, g * _GROUP * size), pair, stream)


def _blocks_writer(period: int) -> Any:
    """Make a function for kernels that holds `_write_blocks` once for each combination of its choices."""

    def write(builder: Any, run: Any, example: Any, *flags: Any) -> None:
        element, run = example.type, cgutils.unpack_tuple(builder, run)
        for stream in simd.both_ways(builder, flags[0]):
            affine_cases = simd.both_ways(builder, flags[1]) if element != I8 else [True]
            for affine in affine_cases:
                bfloat16_cases = simd.both_ways(builder, flags[2]) if element == I16 else [False]
                for bfloat16 in bfloat16_cases:
                    _write_blocks(builder, run, period, element, stream, affine, bfloat16)

    return instructions(write)


_write_planar, _write_interleaved = _blocks_writer(1), _blocks_writer(3)


@no_alloc_kernel
def write_run(
    target: int,
    source: int,
    count: int,
    channel: int,
    interleaved: int | None,
    formula: Formula,
    stream: bool,
    ahead: int,
    pace: int,
) -> None:
    """Convert `count` levels: all of one `channel`, or else (with channel 0) of `interleaved` channels in turn.

    Writing leaves the way from memory idle, so it also prefetches from `ahead` on, `pace` bytes at a time.
    """
    method, bfloat16, terms, table = formula
    size, period, block = table.itemsize, 1, LINE
    if interleaved is not None:
        period, block = interleaved, 3 * LINE
    stream = stream and target % size == 0
    start = min(count, (-target & (LINE - 1)) // size) if stream else 0
    blocks = 0 if method == _LOOK_UP else (count - start) // block
    pattern = simd.signed(terms.ctypes.data) + 4 * (channel * _TERMS * _PATTERN + start % period)
    run = (target + start * size, source + start, blocks, pattern, ahead, pace)
    if interleaved is None:
        _write_planar(run, table[0, 0], stream, method == _AFFINE, bfloat16)
    else:
        _write_interleaved(run, table[0, 0], stream, method == _AFFINE, bfloat16)
    written, levels = typed(target, table.dtype), typed(source, np.uint8)
    for begin, end in ((0, start), (start + blocks * block, count)):
        for turn in range(begin, min(begin + period, end)):
            row = np.uint64(channel + turn % period)
            for at in range(turn, end, period):
                written[at] = table[row, levels[at]]


@functools.lru_cache(maxsize=64)
def formula_for(conversion: Conversion | None, channels_last: bool) -> Formula:
    """Find the fastest way to compute `conversion` that gives its table, on this CPU, for every level."""
    if conversion is None:
        return _COPY
    table = np.array(conversion.table, order="C")
    if table.dtype != _BITS[conversion.dtype] or table.ndim != 2 or table.shape[1] != 256 or not 0 < len(table) <= 4:
        raise ValueError(f"A table of {table.dtype} with the shape {table.shape} is none for {conversion.dtype}.")
    channels, bfloat16 = len(table), conversion.dtype == "bfloat16"
    with np.errstate(all="ignore"):
        for method, candidates in ((_AFFINE, _affine_terms(conversion)), (_STEPWISE, _stepwise_terms(conversion))):
            found, missing = np.zeros((channels, _TERMS), np.float32), np.ones(channels, bool)
            for terms in candidates:
                for term, value in enumerate(terms):
                    np.copyto(found[:, term], value, where=missing)
                formula = (method, bfloat16, _lay_out(found, channels_last), table)
                missing = _wrong_channels(formula, channels_last)
                if not missing.any():
                    return formula
    return (_LOOK_UP, bfloat16, _COPY[2], table)


def _factors(conversion: Conversion) -> tuple[Any, Any, Any]:
    """Return the scale, the mean and the reciprocal of the standard deviation, in float64."""
    scale = 1 / 255 if conversion.divide else float(np.float32(conversion.scale))
    return np.float64(scale), conversion.mean.astype(np.float64), 1 / conversion.std.astype(np.float64)


def _affine_terms(conversion: Conversion) -> Iterator[tuple[Any, ...]]:
    """Yield the sets of terms to try for `x * a + b`."""
    scale, mean, factor = _factors(conversion)
    # Where a narrow dtype rounds one level the other way, a neighbouring float often mends it.
    nudges = (1, 1 + 2**-23, 1 - 2**-23) if conversion.table.itemsize == 2 else (1,)
    for first, second in itertools.product(nudges, repeat=2):
        yield 0, 0, (0 - mean) * factor * first, scale * factor * second, 0


def _stepwise_terms(conversion: Conversion) -> Iterator[tuple[Any, ...]]:
    """Yield the sets of terms to try for `(x * scale - mean) * (1 / std)`."""
    scale, mean, factor = _factors(conversion)
    for nudge in (1, 1 + 2**-22, 1 - 2**-22):
        yield scale, scale - np.float32(scale), -mean, factor, (factor - factor.astype(np.float32)) * nudge


def _lay_out(terms: NDArray[np.float32], channels_last: bool) -> NDArray[np.float32]:
    """Repeat each channel's terms in the order in which the output holds the channels."""
    if channels_last:
        return terms[np.arange(_PATTERN) % len(terms)].T[None].copy()
    return np.repeat(terms[:, :, None], _PATTERN, axis=2)


def _wrong_channels(formula: Formula, channels_last: bool) -> NDArray[np.bool_]:
    """Run a formula on every level, and tell for each channel whether any result differs from the table."""
    table = formula[3]
    levels = np.tile(_COPY[3][: len(table)], 3)  # Whole blocks, so that nothing is looked up.
    if channels_last:
        levels = levels.T.copy()
        result = np.empty(levels.shape, table.dtype)
        write_run(result.ctypes.data, levels.ctypes.data, levels.size, 0, len(table), formula, False, 0, 0)
        result = result.T
    else:
        result = np.empty(levels.shape, table.dtype)
        for channel, row in enumerate(result):
            write_run(row.ctypes.data, levels.ctypes.data, row.size, channel, None, formula, False, 0, 0)
    bits = f"u{table.itemsize}"
    return np.asarray((result.view(bits) != np.tile(table.view(bits), 3)).any(axis=1))
