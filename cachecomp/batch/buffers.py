"""Output memory that is used again once nothing refers to it: fresh pages cost more than filling them."""

import collections
import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cachecomp import tuning

Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]
Split = Callable[[torch.Tensor, list[int]], list[torch.Tensor]]
_split_copy: Any = torch.split_with_sizes_copy  # torch's stub says that it returns None.
_PAGE = 4096


class _Loan(weakref.ref[NDArray[np.uint8]]):
    """A weak reference to the lent part of some memory, hashed by its own identity as arrays have no hash."""

    __slots__ = ("memory",)
    __hash__ = object.__hash__
    memory: NDArray[np.uint8]


class BufferPool:
    """A pool of memory for batches.

    Buffers come back from any thread, at any moment, and in forked children too, so it takes no lock. They come back
    through built-in methods alone: a Ctrl-C that met Python code in a finalizer would be printed and lost.
    """

    def __init__(self, max_free: int) -> None:
        """It keeps up to `max_free` unused buffers of each size."""
        self.max_free = max_free
        self._free: dict[int, collections.deque[_Loan]] = {}
        self._lent: dict[_Loan, _Loan] = {}

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return BufferPool, (self.max_free,)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """An uninitialised tensor, whose memory returns to the pool once no view of it is left."""
        size = math.prod(shape) * dtype.itemsize
        if size < tuning.SMALL_BUFFER_BYTES:
            return torch.empty(shape, dtype=dtype, device="cpu")
        capacity = 1 << (size - 1).bit_length()  # Few classes of size; pages that are never touched cost nothing.
        free = self._free.setdefault(capacity, collections.deque(maxlen=self.max_free))
        try:
            memory = free.pop().memory
        except IndexError:
            memory = np.empty(capacity + _PAGE, np.uint8)
        start = -memory.ctypes.data % _PAGE
        # The tensor's storage holds this very array for as long as any view of it lives.
        lent = memory[start : start + size]
        loan = _Loan(lent, free.append)
        loan.memory = memory
        self._lent[_Loan(lent, self._lent.pop)] = loan  # A callback fires only while its reference is alive.
        return torch.from_numpy(lent).view(dtype).view(shape).detach()


def pinned(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Allocates pinned memory. torch recycles it, and only after the copies that read it have finished."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def split(column: torch.Tensor, sizes: list[int]) -> list[torch.Tensor]:
    """Splits rows into batches with a storage each, so that resizing, sharing or saving one touches no other."""
    if len(sizes) == 1 and fills_its_storage(column):
        return [column]
    if torch.is_inference_mode_enabled():  # Later batches may be taken for training.
        with torch.inference_mode(False):
            return split(column, sizes)
    if column.nbytes >= tuning.SMALL_BUFFER_BYTES * len(sizes):
        return _in_own_storages(column, sizes)
    if column.is_contiguous():
        return list(_split_copy(column, sizes))
    return [part.clone() for part in column.unsafe_split_with_sizes(sizes)]


def unbind(column: torch.Tensor) -> list[torch.Tensor]:
    """Splits rows into samples with a storage each."""
    if len(column) == 1:
        return [split(column, [1])[0][0]]
    if column.dtype == torch.bfloat16:  # numpy has none.
        return [row.view(torch.bfloat16) for row in unbind(column.view(torch.uint16))]
    rows = column.numpy()
    if rows.ndim > 1:
        return list(map(torch.from_numpy, rows))
    return [torch.from_numpy(rows[position, ...]) for position in range(len(rows))]


def fills_its_storage(tensor: torch.Tensor) -> bool:
    """Whether a tensor's storage holds nothing but the tensor."""
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _in_own_storages(column: torch.Tensor, sizes: list[int]) -> list[torch.Tensor]:
    """Split without a copy: `from_numpy` gives each part a storage that spans nothing else."""
    if column.dtype == torch.bfloat16:
        return [part.view(torch.bfloat16) for part in _in_own_storages(column.view(torch.uint16), sizes)]
    rows, ends = column.numpy(), itertools.accumulate(sizes)
    return [torch.from_numpy(rows[end - size : end]) for size, end in zip(sizes, ends, strict=True)]
