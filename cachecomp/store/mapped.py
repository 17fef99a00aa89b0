"""The provider of local shards, which maps their files into memory. It serves both the npy and the Zarr format."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cachecomp.errors import CacheError
from cachecomp.kernels.ops import Ints
from cachecomp.store.manifest import FieldRecord, Shard
from cachecomp.store.memory import map_file
from cachecomp.store.providers import Lease

_OPEN = os.O_RDONLY | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


def damage(place: object, what: str) -> CacheError:
    """The error for a damaged part of a cache, with the remedy."""
    return CacheError(f"The cache is damaged: {place} {what}. Build it again: only what is damaged is redone.")


def open_shard(folder: Path, shard: Shard, header: int) -> int:
    """Open a shard's file and return its descriptor. Raises CacheError if it is missing, short or behind a link.

    `folder` is the generation's, resolved. `header` is the number of bytes before the rows.
    """
    path = os.path.join(folder, shard.path)
    if os.path.islink(path) or any((folder / part).is_symlink() for part in Path(shard.path).parents):
        raise damage(path, "is reached through a symbolic link, and a cache reads nothing outside itself")
    try:
        descriptor = os.open(path, _OPEN)
    except (FileNotFoundError, NotADirectoryError):
        raise damage(path, "is missing") from None
    if (size := os.fstat(descriptor).st_size) < header + shard.size:
        os.close(descriptor)
        raise damage(path, f"has {size} bytes instead of {header + shard.size}")
    return descriptor


class MappedShards:
    """A `ShardProvider` that maps all of a field's files at once, so that a missing or short one is refused at once."""

    def __init__(self, folder: Path, record: FieldRecord, header: int) -> None:
        contents = {number: _map_shard(folder, shard, header) for number, shard in enumerate(record.shards)}
        self._lease = Lease(record, contents)

    def acquire(self, indices: Ints | Sequence[int]) -> Lease:
        """The one lease on all shards."""
        return self._lease


def _map_shard(folder: Path, shard: Shard, header: int) -> NDArray[np.uint8]:
    descriptor = open_shard(folder, shard, header)
    try:
        if not shard.size:
            return np.empty(0, np.uint8)
        return map_file(descriptor, header + shard.size)[header:]
    finally:
        os.close(descriptor)
