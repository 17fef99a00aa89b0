"""Who provides the shards of a field: the `ShardProvider` interface, and the `Lease` that a provider hands out."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from cachecomp.kernels.ops import Ints
from cachecomp.store import memory
from cachecomp.store.manifest import FieldRecord


class Lease:
    """Some shards of one field, which stay in memory for as long as anything refers to this object.

    There is nothing to release, since rows are handed between threads and dropped on errors. A provider that evicts
    shards learns through `weakref.finalize` that a lease has ended.
    """

    def __init__(self, record: FieldRecord, contents: Mapping[int, NDArray[np.uint8]]) -> None:
        """`contents` has each shard's bytes, without the file's header, under the shard's number."""
        self.shards = {number: _as_items(data, record) for number, data in contents.items()}
        self.addresses = np.zeros(len(record.shards), np.uint64)  # Zero for the shards that are not leased.
        for number, shard in self.shards.items():
            self.addresses[number] = shard.ctypes.data
        self._random_access = False

    def advise_random_access(self) -> None:
        """Have a page fault in these shards read that page alone from the disk."""
        if not self._random_access:
            self._random_access = True
            for shard in self.shards.values():
                if shard.size:
                    memory.advise_random_access(shard)


class ShardProvider(Protocol):
    """Brings the shards of one field into memory. Any thread may call it."""

    def acquire(self, indices: Ints | Sequence[int]) -> Lease:
        """A lease on at least the shards that hold these rows. Raises CacheError if one of them is damaged.

        Leases that are alive together must give a shard the same address. Rows are asked for, not shards, so that a
        provider which has every shard at hand computes nothing for a batch.
        """


def _as_items(data: NDArray[np.uint8], record: FieldRecord) -> NDArray[Any]:
    """A shard's bytes in the field's dtype: of shape (rows, ...) if the rows are equal, and else flat."""
    items = data[: len(data) - len(data) % record.itemsize].view(record.leaf.stored)
    if record.index:
        return items
    return items.reshape(-1, *(side or 0 for side in record.shape))
