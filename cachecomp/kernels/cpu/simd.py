"""Vector code for the loops that LLVM does not vectorise well, as generic IR that any CPU can run.

Kernels pass addresses around as plain integers. Nothing here checks bounds.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
LANES = 32  # Bytes in a vector. LLVM splits it where registers are narrower.
LINE = 64  # Bytes in a cache line.


def instructions(generate: Callable[..., None]) -> Any:
    """Make `generate(builder, *values)`, which writes IR, callable from kernels as `generate(*values)`."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        generate(builder, *cgutils.unpack_tuple(builder, arguments[0]))
        return context.get_dummy_value()

    def declare(context: Any, *arguments: Any) -> Any:
        return types.void(types.StarArgTuple([types.unliteral(argument) for argument in arguments])), lower

    declare.__name__, declare.__module__ = generate.__name__, generate.__module__
    return intrinsic(declare)


def vector(element: Any, lanes: int) -> Any:
    """Return the IR type of a vector."""
    return ir.VectorType(element, lanes)


def constant(kind: Any, value: float) -> Any:
    """Return a constant vector that holds one value in every lane."""
    return ir.Constant(kind, [value] * kind.count)


def offset(builder: Any, address: Any, count: Any, step: Any = 1) -> Any:
    """Emit `address + count * step`, for IR values or Python's integers."""
    count, step = (I64(value) if isinstance(value, int) else value for value in (count, step))
    return builder.add(address, builder.mul(count, step))


def load(builder: Any, address: Any, kind: Any) -> Any:
    """Emit a load from an address of any alignment."""
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def store(builder: Any, address: Any, value: Any, stream: bool = False) -> None:
    """Emit a store. With `stream` it bypasses the CPU's caches, and its address must be a multiple of LANES."""
    written = builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=LANES if stream else 1)
    if stream:
        written.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


def shuffle(builder: Any, first: Any, second: Any, order: Sequence[int]) -> Any:
    """Emit a vector of lanes picked from two others. The second's lanes are numbered after the first's."""
    return builder.shuffle_vector(first, second, ir.Constant(vector(I32, len(order)), list(order)))


def join(builder: Any, first: Any, second: Any) -> Any:
    """Emit the concatenation of two vectors."""
    return shuffle(builder, first, second, range(2 * first.type.count))


def splat(builder: Any, value: Any, lanes: int) -> Any:
    """Emit a vector that holds one value in every lane."""
    single = builder.insert_element(ir.Constant(vector(value.type, 1), None), value, I32(0))
    return shuffle(builder, single, single, [0] * lanes)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call to an LLVM intrinsic or a C function."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def both_ways(builder: Any, flag: Any) -> Iterator[bool]:
    """Write the body of a `for` twice, once for each value that `flag` may have when the kernel runs."""
    with builder.if_else(flag) as branches:
        for value, branch in zip((True, False), branches, strict=True):
            with branch:
                yield value


def prefetch(builder: Any, address: Any) -> None:
    """Start loading a cache line. This is no read: any address will do."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.inttoptr(address, I8.as_pointer()), I32(0), I32(2), I32(1))


@instructions
def finish_streaming(builder: Any) -> None:
    """Make streamed stores visible to other threads."""
    builder.fence("seq_cst")


@instructions
def release(builder: Any, address: Any) -> None:
    """Free memory that `allocate` gave."""
    call(builder, "free", ir.VoidType(), builder.inttoptr(address, I8.as_pointer()))


def _allocate(context: Any, size: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(call(builder, "malloc", I8.as_pointer(), arguments[0]), I64)

    return types.int64(types.int64), lower


def _signed(context: Any, number: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.cast(builder, arguments[0], number, types.int64)

    return types.int64(number), lower


def _typed(context: Any, address: Any, dtype: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.dtype)(types.int64, dtype), lower


# Scratch, or 0 if there is no memory. An array would not do: numba frees it while its address is still in use.
allocate = intrinsic(_allocate)
# An address as int64: mixed with that, a uint64 could turn into a float.
signed = intrinsic(_signed)
# `typed(address, np.int32)[i]` is an element in memory, with no test for a negative index.
typed = intrinsic(_typed)
