"""The reader of one field of several caches, so that one kernel call can serve them all."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cachecomp.kernels.ops import Ints, Rows
from cachecomp.store.field_reader import FieldReader
from cachecomp.store.providers import Lease


def partition(indices: Ints, ends: Ints) -> Iterator[tuple[int, Ints, Ints]]:
    """Split indices among concatenated parts, which end at `ends`.

    For each part that is asked for, it yields the part's number, the positions in `indices`, and its own indices.
    """
    parts = np.searchsorted(ends, indices, side="right")
    for part in np.flatnonzero(np.bincount(parts)).tolist():
        positions = np.flatnonzero(parts == part)
        yield part, positions, indices[positions] - (ends[part - 1] if part else 0)


class ConcatField(FieldReader):
    """Reads the same field of several caches, one after the other."""

    def __init__(self, parts: Sequence[FieldReader]) -> None:
        rows, size = sum(part.rows for part in parts), sum(part.size for part in parts)
        super().__init__(parts[0].leaf, parts[0].shape, rows, size, all(part.equal_rows for part in parts))
        self._parts = parts
        self._ends = np.cumsum([part.rows for part in parts])

    def shapes(self, indices: Ints) -> Ints:
        shapes = np.empty((len(indices), len(self.shape)), np.int64)
        for part, positions, own in partition(indices, self._ends):
            shapes[positions] = self._parts[part].shapes(own)
        return shapes

    def fetch(self, indices: Ints) -> Rows:
        rows = Rows(np.empty(len(indices), np.uint64), np.empty((len(indices), len(self.shape)), np.int64), [])
        for part, positions, own in partition(indices, self._ends):
            fetched = self._parts[part].fetch(own)
            rows.addresses[positions] = fetched.addresses
            rows.shapes[positions] = fetched.shapes
            rows.owner.append(fetched.owner)
        return rows

    def prefetch(self, indices: Ints, random_access: bool) -> None:
        for part, _, own in partition(indices, self._ends):
            self._parts[part].prefetch(own, random_access)

    def lease_all(self) -> list[Lease]:
        return [lease for part in self._parts for lease in part.lease_all()]

    @property
    def has_info(self) -> bool:
        return any(part.has_info for part in self._parts)

    def attach_info(self, images: list[Any], indices: Ints, transformed: bool = False) -> None:
        if self.has_info:
            for part, positions, own in partition(indices, self._ends):
                self._parts[part].attach_info([images[position] for position in positions.tolist()], own, transformed)
