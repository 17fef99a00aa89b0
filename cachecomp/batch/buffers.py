"""Output memory that is used again once nothing refers to it: fresh pages cost more than filling them."""

import collections
import math
import weakref
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]
_PAGE = 4096
_SMALL = 64 << 10  # Below this, malloc recycles by itself.


class Buffers:
    """Takes no lock, since buffers come back from any thread, at any moment, and in forked children too."""

    def __init__(self, spare: int) -> None:
        self._spare = spare
        self._free: dict[int, collections.deque[NDArray[np.uint8]]] = {}

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Buffers, (self._spare,)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALL:
            return torch.empty(shape, dtype=dtype, device="cpu")
        capacity = 1 << (size - 1).bit_length()  # Few classes of size; pages that are never touched cost nothing.
        free = self._free.setdefault(capacity, collections.deque(maxlen=self._spare))
        try:
            memory = free.pop()
        except IndexError:
            memory = np.empty(capacity + _PAGE, np.uint8)
        start = -memory.ctypes.data % _PAGE
        lent = memory[start : start + size]
        # The tensor's storage holds this very array for as long as any view of it lives.
        weakref.finalize(lent, _give_back, weakref.ref(free), memory).atexit = False
        return torch.from_numpy(lent).view(dtype).view(shape).detach()


def _give_back(free: weakref.ref[collections.deque[NDArray[np.uint8]]], memory: NDArray[np.uint8]) -> None:
    if (pool := free()) is not None:
        pool.append(memory)


def pinned(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """torch's own allocator recycles these, and only after the copies that read them have finished."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
