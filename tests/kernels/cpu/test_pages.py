import mmap
import sys

import numba
import numpy as np
import pytest

from cachecomp.kernels.cpu.pages import fault_in


def mapped_pages(address, size):
    """Whether each page of a range is in this process's page tables."""
    first, last = address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE
    with open("/proc/self/pagemap", "rb", buffering=0) as file:
        file.seek(8 * first)
        return np.frombuffer(file.read(8 * (last - first + 1)), np.uint64) >> 63 == 1


@numba.njit
def compiled(address, size):
    fault_in(address, size)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's page tables")
@pytest.mark.parametrize(("start", "size"), [(0, 1), (65_535, 2), (70_001, 150_528), (2_000_000, 3_000_000)])
def test_every_page_of_a_row_is_mapped_and_distant_ones_are_not(tmp_path, start, size):
    (tmp_path / "shard").write_bytes(bytes(12 << 20))
    shard = np.memmap(tmp_path / "shard", np.uint8, "r")
    assert not mapped_pages(shard.ctypes.data, len(shard)).any()

    compiled(shard.ctypes.data + start, size)

    assert mapped_pages(shard.ctypes.data + start, size).all()
    assert not mapped_pages(shard.ctypes.data + (10 << 20), 2 << 20).any()
