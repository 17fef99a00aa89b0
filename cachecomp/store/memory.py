"""Read-only memory maps that hold no file descriptor, so that thousands of shards can be open at once."""

import ctypes
import mmap
import os
import sys
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

if sys.platform == "win32":

    def map_file(descriptor: int, size: int) -> NDArray[np.uint8]:
        """Map the first `size` bytes of a file."""
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)

else:
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

    class _Map:
        """Owns a map, which is unmapped once no array refers to it."""

        def __init__(self, descriptor: int, size: int) -> None:
            address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
            if address == ctypes.c_void_p(-1).value:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, True)}
            # Not at exit: a prefetch thread may still be reading.
            weakref.finalize(self, _libc.munmap, address, size).atexit = False

    def map_file(descriptor: int, size: int) -> NDArray[np.uint8]:
        """Map the first `size` bytes of a file. The descriptor may be closed afterwards."""
        return np.asarray(_Map(descriptor, size))

    def advise_random_access(mapped: NDArray[Any]) -> None:
        """Have a page fault in this part of a map read that page alone."""
        slack = mapped.ctypes.data % mmap.PAGESIZE
        _libc.madvise(mapped.ctypes.data - slack, mapped.nbytes + slack, mmap.MADV_RANDOM)
