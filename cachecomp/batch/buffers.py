"""Output memory that is used again once nothing refers to it: fresh pages cost more than filling them."""

import collections
import math
import weakref
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import dlpack

Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]
Split = Callable[[torch.Tensor, list[int]], list[torch.Tensor]]
_PAGE = 4096
_SMALL = 64 << 10  # Below this, malloc recycles by itself, and a copy costs about as much as a view.


class _Loan(weakref.ref[NDArray[np.uint8]]):
    """A weak reference to the lent part of some memory, hashed by its own identity as arrays have no hash."""

    __slots__ = ("memory",)
    __hash__ = object.__hash__
    memory: NDArray[np.uint8]


class Buffers:
    """A pool of memory for batches.

    Buffers come back from any thread, at any moment, and in forked children too, so it takes no lock. They come back
    through built-in methods alone: a Ctrl-C that met Python code in a finalizer would be printed and lost.
    """

    def __init__(self, spare: int) -> None:
        self.spare = spare
        self._free: dict[int, collections.deque[_Loan]] = {}
        self._lent: dict[_Loan, _Loan] = {}

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Buffers, (self.spare,)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALL:
            return torch.empty(shape, dtype=dtype, device="cpu")
        capacity = 1 << (size - 1).bit_length()  # Few classes of size; pages that are never touched cost nothing.
        free = self._free.setdefault(capacity, collections.deque(maxlen=self.spare))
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
    with torch.inference_mode(False):  # Later batches may be taken for training.
        if column.nbytes >= _SMALL * len(sizes):
            return list(map(_in_own_storage, column.unsafe_split_with_sizes(sizes)))
        if column.is_contiguous():
            return list(torch.split_with_sizes_copy(column, sizes))
        return [part.clone() for part in column.unsafe_split_with_sizes(sizes)]


def unbind(column: torch.Tensor) -> list[torch.Tensor]:
    """Splits rows into samples with a storage each."""
    if len(column) == 1 and fills_its_storage(column):
        return [column[0]]
    if column.nbytes >= _SMALL * len(column):
        return list(map(_in_own_storage, column.unbind()))
    return list(torch.unbind_copy(column))


def fills_its_storage(tensor: torch.Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _in_own_storage(view: torch.Tensor) -> torch.Tensor:
    """The same memory, uncopied, under a storage that spans nothing else."""
    return dlpack.from_dlpack(dlpack.to_dlpack(view))
