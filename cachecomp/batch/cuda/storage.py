"""Where a GPU finds the shards of a field: copied into its own memory, or pinned where they lie."""

import mmap
import os
import threading
import weakref
from typing import Any

import numpy as np
import torch

from cachecomp.kernels.cuda.runtime import Cuda
from cachecomp.store.generation import Generation
from cachecomp.store.mapped import MappedField

_CHUNK = 32 << 20
_ALIGN = 256


class DeviceStorage:
    """`bases` has the device's address of each shard."""

    bases: list[int]

    def __init__(self, cuda: Cuda, generation: Generation, name: str) -> None:
        self.cuda, self.size = cuda, generation.fields[name].size


class GpuCopy(DeviceStorage):
    def __init__(self, cuda: Cuda, generation: Generation, name: str) -> None:
        super().__init__(cuda, generation, name)
        shards = [shard.reshape(-1).view(np.uint8) for shard in generation.fields[name].shards]
        starts = np.cumsum([0, *(-(-len(shard) // _ALIGN) * _ALIGN for shard in shards)]).tolist()
        with cuda.side_stream():
            self.memory = cuda.empty((starts.pop() + _ALIGN,), torch.uint8)
            for start, shard in zip(starts, shards, strict=True):
                for at in range(0, len(shard), _CHUNK):
                    chunk = cuda.pin(shard[at : at + _CHUNK])
                    cuda.drain()  # The previous chunk's copy, so that two pinned buffers are enough.
                    cuda.copy(self.memory[start + at : start + at + len(chunk)], chunk)
        self.bases = [self.memory.data_ptr() + start for start in starts]


class PinnedMmap(DeviceStorage):
    """Pins a map of its own. The pages are the page cache's all the same, but no reader or forked child shares it."""

    def __init__(self, cuda: Cuda, generation: Generation, name: str) -> None:
        super().__init__(cuda, generation, name)
        field = generation.map(generation.manifest.fields[name])
        pinned: list[int] = []
        release = weakref.finalize(self, _release, cuda, pinned, field, os.getpid())
        release.atexit = False
        self.bases = []
        try:
            for shard in field.shards:
                header = shard.ctypes.data % mmap.PAGESIZE
                start, size = shard.ctypes.data - header, -(-(header + shard.nbytes) // mmap.PAGESIZE) * mmap.PAGESIZE
                self.bases.append(cuda.register(start, size) + header if shard.size else 0)
                pinned += [start] if shard.size else []
        except BaseException:
            release()
            raise


def _release(cuda: Cuda, pinned: list[int], field: MappedField, owner: int) -> None:
    """`field` keeps the memory mapped until no kernel reads it and it is unregistered."""
    if os.getpid() == owner:
        cuda.drain()
        for address in pinned:
            cuda.unregister(address)


_storages: weakref.WeakValueDictionary[tuple[Any, ...], DeviceStorage] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def existing(kind: type[DeviceStorage], cuda: Cuda, generation: Generation, name: str) -> DeviceStorage | None:
    return _storages.get((kind, cuda, generation.folder, name))


def place(kind: type[DeviceStorage], cuda: Cuda, generation: Generation, name: str) -> DeviceStorage:
    """All loaders of a cache share it, and it lasts as long as one of them."""
    with _lock:
        found = existing(kind, cuda, generation, name) or kind(cuda, generation, name)
        _storages[kind, cuda, generation.folder, name] = found
        return found


def held(kind: type[DeviceStorage], cuda: Cuda) -> int:
    """The bytes that this process has in such homes."""
    with _lock:
        return sum(each.size for each in _storages.values() if type(each) is kind and each.cuda is cuda)
