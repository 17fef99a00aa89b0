"""The one reader of both formats: a field's shards, mapped into memory."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecomp.errors import CacheError
from cachecomp.kernels.ops import Ints, Rows
from cachecomp.store.block import Block
from cachecomp.store.image_info import unpack_info
from cachecomp.store.leaf import decoder
from cachecomp.store.manifest import FieldRecord, Shard
from cachecomp.store.memory import map_file

_OPEN = os.O_RDONLY | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


def damage(place: object, what: str) -> CacheError:
    return CacheError(f"The cache is damaged: {place} {what}. Build it again: only what is damaged is redone.")


def open_shard(folder: Path, shard: Shard, offset: int) -> int:
    """A descriptor for a shard that is long enough and lies within the generation's (resolved) folder."""
    path = os.path.join(folder, shard.path)
    if os.path.islink(path) or any((folder / part).is_symlink() for part in Path(shard.path).parents):
        raise damage(path, "is reached through a symbolic link, and a cache reads nothing outside itself")
    try:
        descriptor = os.open(path, _OPEN)
    except (FileNotFoundError, NotADirectoryError):
        raise damage(path, "is missing") from None
    if (size := os.fstat(descriptor).st_size) < offset + shard.size:
        os.close(descriptor)
        raise damage(path, f"has {size} bytes instead of {offset + shard.size}")
    return descriptor


class MappedField:
    """Indices given to it must be in range."""

    def __init__(self, folder: Path, field: FieldRecord, offset: int, rows: int) -> None:
        self.leaf, self.shape, self.rows, self.shard_rows = field.leaf, field.shape, rows, field.shard_rows
        self.dtype = np.dtype(field.leaf.stored)
        self.row_size = field.row_size
        self.size = sum(shard.size for shard in field.shards)
        self.index = MappedField(folder, field.index, offset, rows) if field.index else None
        self.info: MappedField | None = None  # For PIL images, the field of their `info`, unless all are empty.
        self.shards = [self._map(folder, shard, offset) for shard in field.shards]
        self.bases = np.array([shard.ctypes.data for shard in self.shards], np.uint64)
        self._sizes = np.array([shard.size for shard in field.shards], np.int64)
        self._expected = np.array([-1 if each is None else each for each in self.shape], np.int64)
        self._place = folder / Path(field.shards[0].path).parts[0]
        for number in range(len(self.shards) if self.index else 0):
            self.row(min((number + 1) * self.shard_rows, rows) - 1)

    def _map(self, folder: Path, shard: Shard, offset: int) -> NDArray[Any]:
        descriptor = open_shard(folder, shard, offset)
        try:
            data = map_file(descriptor, offset + shard.size)[offset:] if shard.size else np.empty(0, np.uint8)
        finally:
            os.close(descriptor)
        items = data[: shard.size - shard.size % self.dtype.itemsize].view(self.dtype)
        return items if self.index else items.reshape(-1, *(each or 0 for each in self.shape))

    def row(self, index: int) -> NDArray[Any]:
        """A read-only view."""
        shard = self.shards[index // self.shard_rows]
        if self.index is None:
            return shard[index % self.shard_rows, ...]
        start, *shape = self.index.row(index).tolist()
        end = start + math.prod(shape)
        if min(start, *shape) < 0 or end > len(shard):
            raise self._stray(index)
        return shard[start:end].reshape(shape)

    def value_reader(self) -> Callable[[int], Any]:
        """A function from a row's number to its value, which shares no memory with the cache."""
        shards, size, row, decode = self.shards, self.shard_rows, self.row, decoder(self.leaf)
        if self.info:
            return lambda index: self.with_info(decode(row(index).copy()), index)
        if self.index:
            return lambda index: decode(row(index).copy())
        if self.leaf.kind == "number":
            return lambda index: shards[index // size].item(index % size)
        return lambda index: decode(shards[index // size][index % size, ...].copy())

    def with_info(self, image: Any, index: int) -> Any:
        """Give a PIL image the `info` that was stored with a row."""
        if self.info:
            image.info = unpack_info(self.info.row(index).data)
        return image

    def addresses(self, indices: Ints) -> NDArray[np.uint64]:
        """Of equal rows."""
        from cachecomp.kernels.cpu.rows import find

        found = np.empty(len(indices), np.uint64)
        find(indices, self.bases, self.shard_rows, self.row_size, found)
        return found

    def locate(self, indices: Ints) -> Rows:
        shapes = np.empty((len(indices), len(self.shape)), np.int64)
        if self.index is None:
            shapes[:] = self._expected
            return Rows(self.addresses(indices), shapes, self)
        from cachecomp.kernels.cpu.rows import follow

        found = self.index.addresses(indices)
        itemsize = self.dtype.itemsize
        stray = follow(indices, self.bases, self._sizes, self.shard_rows, itemsize, self._expected, found, shapes)
        if stray >= 0:
            raise self._stray(stray)
        return Rows(found, shapes, self)

    def whole(self) -> Block:
        """A copy of all rows."""
        shapes = self.index.whole().data[:, 1:] if self.index else None
        return Block(np.concatenate(self.shards), shapes)

    def _stray(self, index: int) -> CacheError:
        return damage(self._place, f"has an index entry for row {index} that points outside the data")
