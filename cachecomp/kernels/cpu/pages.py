"""Mapping a file's pages before they are prefetched.

A prefetch of a page that this process has not mapped yet loads nothing, and walks the page tables each time: a row's
worth of them takes many times as long as the row. That is the state of every row after `open`, after a fork and after
an eviction. Reading one byte maps the page, and costs next to nothing where it is mapped, so no state need be kept.
"""

import mmap
import sys
from typing import Any

from cachecomp.kernels.cpu.jit import helper
from cachecomp.kernels.cpu.simd import I8, instructions

# What one page fault maps. Linux also maps the neighbours that are in its page cache ("fault-around").
_FAULT_BYTES = max(64 << 10, mmap.PAGESIZE) if sys.platform == "linux" else mmap.PAGESIZE


@instructions
def _read(builder: Any, address: Any) -> None:
    """Load one byte. The load is atomic only so that LLVM keeps it, although its value is not used."""
    builder.load_atomic(builder.inttoptr(address, I8.as_pointer()), "monotonic", 1)


@helper
def fault_in(address: int, size: int) -> None:
    """Map the pages of `size` bytes, reading none outside them."""
    end = address + size
    while address < end:
        _read(address)
        address = (address | (_FAULT_BYTES - 1)) + 1
