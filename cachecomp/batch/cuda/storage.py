"""Where a GPU finds the shards of a field: copied into its own memory, or pinned where they lie."""

import mmap
import os
import threading
import weakref
from typing import Any

import numpy as np
import torch

from cachecomp import tuning
from cachecomp.kernels.cuda.runtime import Cuda
from cachecomp.store.generation import Generation
from cachecomp.store.providers import Lease

_ALIGN = 256


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class DeviceStorage:
    """All shards of one field, in memory that a GPU can read. Only rows that are stored raw can be placed so."""

    def __init__(self, cuda: Cuda, generation: Generation, name: str) -> None:
        self.cuda = cuda
        self.size = generation.fields[name].size
        self.addresses: dict[int, int] = {}  # The GPU's address of each shard, by its number.


class GpuCopy(DeviceStorage):
    """A copy of the shards in the GPU's own memory."""

    def __init__(self, cuda: Cuda, generation: Generation, name: str) -> None:
        super().__init__(cuda, generation, name)
        (lease,) = generation.fields[name].lease_all()
        total = sum(_round_up(shard.nbytes, _ALIGN) for shard in lease.shards.values())
        start = 0
        with cuda.side_stream():
            self.memory = cuda.empty((total + _ALIGN,), torch.uint8)
            for number, shard in lease.shards.items():
                self.addresses[number] = self.memory.data_ptr() + start
                data = shard.reshape(-1).view(np.uint8)
                for offset in range(0, len(data), tuning.GPU_COPY_CHUNK_BYTES):
                    chunk = cuda.pin(data[offset : offset + tuning.GPU_COPY_CHUNK_BYTES])
                    cuda.drain()  # The previous chunk's copy, so that two pinned buffers are enough.
                    cuda.copy(self.memory[start + offset : start + offset + len(chunk)], chunk)
                start += _round_up(len(data), _ALIGN)


class PinnedMmap(DeviceStorage):
    """The shards' pages in the page cache, pinned so that the GPU can read them over PCIe.

    It maps the files anew, so that no reader or forked child shares the pinned map.
    """

    def __init__(self, cuda: Cuda, generation: Generation, name: str) -> None:
        super().__init__(cuda, generation, name)
        (lease,) = generation.reader(generation.manifest.fields[name]).lease_all()
        pinned: list[int] = []
        release = weakref.finalize(self, _unpin, cuda, pinned, lease, os.getpid())
        release.atexit = False
        try:
            for number, shard in lease.shards.items():
                if shard.size:
                    header = shard.ctypes.data % mmap.PAGESIZE
                    start = shard.ctypes.data - header
                    size = _round_up(header + shard.nbytes, mmap.PAGESIZE)
                    self.addresses[number] = cuda.register(start, size) + header
                    pinned.append(start)
        except BaseException:
            release()
            raise


def _unpin(cuda: Cuda, pinned: list[int], lease: Lease, owner_pid: int) -> None:
    """Unpin memory once no kernel reads it. `lease` is passed only to keep it mapped until then."""
    if os.getpid() == owner_pid:
        cuda.drain()
        for address in pinned:
            cuda.unregister(address)


_storages: weakref.WeakValueDictionary[tuple[Any, ...], DeviceStorage] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def existing(kind: type[DeviceStorage], cuda: Cuda, generation: Generation, name: str) -> DeviceStorage | None:
    """The storage that this process already has for a field, if any."""
    return _storages.get((kind, cuda, generation.folder, name))


def place(kind: type[DeviceStorage], cuda: Cuda, generation: Generation, name: str) -> DeviceStorage:
    """Find or make a field's storage. All loaders of a cache share it, and it lasts as long as one of them."""
    with _lock:
        found = existing(kind, cuda, generation, name) or kind(cuda, generation, name)
        _storages[kind, cuda, generation.folder, name] = found
        return found


def held(kind: type[DeviceStorage], cuda: Cuda) -> int:
    """The bytes that this process has in storages of one kind."""
    with _lock:
        return sum(storage.size for storage in _storages.values() if type(storage) is kind and storage.cuda is cuda)
