"""Finding rows in shards and copying them, whatever they hold."""

import mmap
import os
from typing import Any

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numpy.typing import NDArray

from cachecomp.kernels.cpu.jit import helper, kernel, pointer
from cachecomp.kernels.cpu.simd import instructions, prefetch
from cachecomp.kernels.ops import Ints

Addresses = NDArray[np.uint64]

if hasattr(os, "register_at_fork"):
    # A worker forked while a prefetch thread compiles would wait for this lock for ever.
    _release = global_compiler_lock.release
    os.register_at_fork(before=global_compiler_lock.acquire, after_in_parent=_release, after_in_child=_release)

_madvise = numba.types.ExternalFunction("madvise", numba.int32(numba.uint64, numba.uint64, numba.int32))
_WILL_NEED = getattr(mmap, "MADV_WILLNEED", 0)
_ROWS_AHEAD, _PREFETCHED = 4, 1024
_PAGE = mmap.PAGESIZE
_MOST_ADVICE = 128 << 10  # Linux reads no more than the device's window for one call, and this is the usual least.


@kernel
def find(indices: Ints, bases: Addresses, shard_rows: int, row_size: int, out: Addresses) -> None:
    """Compute the addresses of rows of equal size, given those of their shards. The indices must be in range."""
    rows, size = np.uint64(shard_rows), np.uint64(row_size)
    if len(bases) == 1:
        for i in range(len(indices)):
            out[i] = bases[0] + np.uint64(indices[i]) * size
    else:
        for i in range(len(indices)):
            shard = np.uint64(indices[i]) // rows
            out[i] = bases[shard] + (np.uint64(indices[i]) - shard * rows) * size


@kernel
def follow(
    indices: Ints, bases: Addresses, sizes: Ints, shard_rows: int, itemsize: int, expected: Ints,
    entries: Addresses, shapes: Ints,
) -> int:  # fmt: skip
    """Turn the addresses of ragged rows' index entries into those of the rows, and read their shapes.

    Return the index of a row whose entry is damaged, or -1.
    """
    for i in range(len(indices)):
        entry = numba.carray(pointer(entries[i]), 1 + len(expected), np.int64)
        shard = indices[i] // shard_rows
        items = 1.0  # A float cannot wrap round.
        for axis in range(len(expected)):
            shapes[i, axis] = entry[1 + axis]
            items *= entry[1 + axis]
            if entry[1 + axis] < 0 or (expected[axis] >= 0 and entry[1 + axis] != expected[axis]):
                return int(indices[i])
        if entry[0] < 0 or (entry[0] + items) * itemsize > sizes[shard]:
            return int(indices[i])
        entries[i] = bases[shard] + np.uint64(entry[0] * itemsize)
    return -1


@instructions
def _prefetch(builder: Any, address: Any) -> None:
    prefetch(builder, address)


@helper
def _copy(source: Any, target: Any, count: int, word: Any) -> None:
    rows, out = numba.carray(pointer(source), count, word), numba.carray(pointer(target), count, word)
    for k in range(np.uint64(count)):
        out[k] = rows[k]


@kernel
def copy_equal(addresses: Addresses, size: int, target: int) -> None:
    """Copy rows of `size` bytes to `target`, one after another."""
    count = len(addresses)
    words = numba.carray(pointer(target), count * size // 8, np.uint64)
    if size == 8:  # Labels and pairs: a loop for each row would cost more than the row.
        for i in range(np.uint64(count)):
            words[i] = numba.carray(pointer(addresses[i]), 1, np.uint64)[0]
    elif size == 16:
        for i in range(count):
            row = numba.carray(pointer(addresses[i]), 2, np.uint64)
            words[np.uint64(2 * i)], words[np.uint64(2 * i + 1)] = row[0], row[1]
    else:
        for i in range(count):
            coming = np.int64(addresses[min(i + _ROWS_AHEAD, count - 1)])
            for line in range(0, min(size, _PREFETCHED), 64):  # The CPU cannot guess where a shuffle goes next.
                _prefetch(coming + line)
            if size % 4 == 0:
                _copy(addresses[i], target + i * size, size // 4, np.uint32)
            else:
                _copy(addresses[i], target + i * size, size, np.uint8)


@kernel
def copy_unequal(addresses: Addresses, sizes: Ints, target: int) -> None:
    """Copy rows of different sizes to `target`, one after another."""
    for i in range(len(addresses)):
        _copy(addresses[i], target, sizes[i], np.uint8)
        target += sizes[i]


@kernel
def will_need(addresses: Addresses, sizes: Ints) -> None:
    """Ask the operating system to start reading exactly these rows from the disk, all at once."""
    asked = end = np.int64(0)
    for i in range(len(addresses)):
        start, stop = np.int64(addresses[i]) // _PAGE * _PAGE, np.int64(addresses[i]) + sizes[i]
        if not asked <= start <= end:  # Not the next row of a run.
            if asked < end:
                _madvise(asked, end - asked, _WILL_NEED)
            asked = end = start
        end = max(end, stop)
        while end - asked >= _MOST_ADVICE:
            _madvise(asked, _MOST_ADVICE, _WILL_NEED)
            asked += _MOST_ADVICE
    if asked < end:
        _madvise(asked, end - asked, _WILL_NEED)
