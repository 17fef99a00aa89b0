"""The reader of rows that are stored as they are read, so that kernels can use them where they lie."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecomp.errors import CacheError
from cachecomp.kernels.ops import Ints, Rows
from cachecomp.store.block import Block
from cachecomp.store.field_reader import FieldReader, row_kernels
from cachecomp.store.manifest import FieldRecord
from cachecomp.store.mapped import damage
from cachecomp.store.packing import decoder
from cachecomp.store.providers import Lease, ShardProvider


class RawField(FieldReader):
    """Reads uncompressed rows from the shards of a provider. `row` and `whole` work without numba."""

    def __init__(
        self, record: FieldRecord, rows: int, provider: ShardProvider, index: FieldReader | None, folder: Path
    ) -> None:
        """`index` reads the offset and shape of each row, if the rows are unequal. `folder` is named in errors."""
        sizes = [shard.size for shard in record.shards]
        super().__init__(record.leaf, record.shape, rows, sum(sizes), equal_rows=index is None)
        self._provider = provider
        self._index = index
        self._place = folder / Path(record.shards[0].path).parts[0]
        self._shard_rows = record.shard_rows
        self._shard_sizes = np.array(sizes, np.int64)
        self._expected = np.array([-1 if side is None else side for side in record.shape], np.int64)
        self._latest_shapes = np.empty((0, len(record.shape)), np.int64)

    def check_index(self) -> None:
        """Raise CacheError if the last row of any shard lies outside it. That reads one index entry for each shard."""
        if self._index:
            for start in range(0, self.rows, self._shard_rows):
                self._span(self._index, min(start + self._shard_rows, self.rows) - 1)

    def shapes(self, indices: Ints) -> Ints:
        if self._index:
            return np.ascontiguousarray(self._index.read(indices).data[:, 1:])
        shapes = self._latest_shapes
        if len(shapes) != len(indices):  # Filling the table anew would cost as much as copying small rows.
            shapes = self._latest_shapes = self._expected[None].repeat(len(indices), axis=0)
        return shapes

    def fetch(self, indices: Ints) -> Rows:
        lease = self._provider.acquire(indices)
        if self._index is None:
            addresses = np.empty(len(indices), np.uint64)
            row_kernels().find(indices, lease.addresses, self._shard_rows, self.row_bytes, addresses)
            return Rows(addresses, self.shapes(indices), lease)
        entries = self._index.fetch(indices)
        addresses = entries.addresses  # Each is replaced by that of its row.
        shapes = np.empty((len(indices), len(self.shape)), np.int64)
        layout = self._shard_sizes, self._shard_rows, self.dtype.itemsize, self._expected
        stray = row_kernels().follow(indices, lease.addresses, *layout, addresses, shapes)
        if stray >= 0:
            raise self._stray(stray)
        return Rows(addresses, shapes, lease)

    def prefetch(self, indices: Ints, random_access: bool) -> None:
        rows = self.fetch(indices)
        if random_access:
            rows.owner.advise_random_access()
        row_kernels().will_need(rows.addresses, self.sizes(rows.shapes))

    def lease_all(self) -> list[Lease]:
        return [self._provider.acquire(range(0, self.rows, self._shard_rows))]

    def whole(self) -> Block:
        (lease,) = self.lease_all()
        data = np.concatenate([lease.shards[number] for number in range(len(self._shard_sizes))])
        return Block(data, self._index.whole().data[:, 1:] if self._index else None)

    def row(self, index: int) -> NDArray[Any]:
        lease = self._provider.acquire((index,))
        shard = lease.shards[index // self._shard_rows]
        if self._index is None:
            return shard[index % self._shard_rows, ...].copy()
        start, end, shape = self._span(self._index, index)
        return shard[start:end].reshape(shape).copy()

    def value_reader(self) -> Callable[[int], Any]:
        if self._index or self.info:
            return super().value_reader()
        # `row`, written out: each further call would add a tenth to the time of a small sample.
        acquire, shard_rows, decode = self._provider.acquire, self._shard_rows, decoder(self.leaf)

        def number(index: int) -> Any:
            lease = acquire((index,))
            return lease.shards[index // shard_rows].item(index % shard_rows)

        def value(index: int) -> Any:
            lease = acquire((index,))
            return decode(lease.shards[index // shard_rows][index % shard_rows, ...].copy())

        return number if self.leaf.kind == "number" else value

    def _span(self, entries: FieldReader, index: int) -> tuple[int, int, list[int]]:
        """Where an unequal row starts and ends in its shard, counted in items, and its shape."""
        start, *shape = entries.row(index).tolist()
        end = start + math.prod(shape)
        if min(start, *shape) < 0 or end * self.dtype.itemsize > self._shard_sizes.item(index // self._shard_rows):
            raise self._stray(index)
        return start, end, shape

    def _stray(self, index: int) -> CacheError:
        return damage(self._place, f"has an index entry for row {index} that points outside the data")
