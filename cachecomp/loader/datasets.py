"""Seeing through Subset and ConcatDataset to the rows of the caches under them."""

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from torch.utils.data import ConcatDataset, Subset

from cachecomp.batch.indices import as_indices, in_range
from cachecomp.cache import Cache
from cachecomp.kernels.ops import Ints
from cachecomp.store.concat import partition

_converted: weakref.WeakKeyDictionary[Any, tuple[list[int], Ints]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class DatasetTree:
    """A dataset, and the datasets that it wraps if it is a Subset or a ConcatDataset."""

    dataset: Any
    parts: tuple["DatasetTree", ...]

    @classmethod
    def of(cls, dataset: Any) -> "DatasetTree":
        """Walks the dataset as it is now."""
        if isinstance(dataset, Subset):
            return cls(dataset, (cls.of(dataset.dataset),))
        if isinstance(dataset, ConcatDataset):
            return cls(dataset, tuple(map(cls.of, dataset.datasets)))
        return cls(dataset, ())

    def __iter__(self) -> Iterator["DatasetTree"]:
        """Yields this node and all under it, parents first."""
        yield self
        for part in self.parts:
            yield from part

    @property
    def foreign(self) -> list[Any]:
        """The datasets in it that are no plain Cache, Subset or ConcatDataset, and so must be asked for each sample."""
        kinds = (Cache, Subset, ConcatDataset)
        return [node.dataset for node in self if not any(_behaves_as(node.dataset, kind) for kind in kinds)]

    @property
    def caches(self) -> list[Cache]:
        """The caches that it is made of, in order. Empty if any part is something else."""
        return [] if self.foreign else [node.dataset for node in self if not node.parts]

    def subsets_digest(self) -> str:
        """Hashes the indices of all Subsets, so that a change to them shows."""
        subsets = [node.dataset for node in self if isinstance(node.dataset, Subset)]
        return ",".join(xxhash.xxh3_64_hexdigest(indices_of(subset).tobytes()) for subset in subsets)


def _behaves_as(dataset: Any, kind: type) -> bool:
    """Tells whether it is such a dataset, and no subclass that reads samples its own way."""
    methods = ("__getitem__", "__getitems__", "__len__")
    return isinstance(dataset, kind) and all(getattr(type(dataset), m, None) is getattr(kind, m, None) for m in methods)


def indices_of(holder: Any) -> Ints:
    """Gives the `indices` of a Subset or sampler as an array. Comparing a list is quicker than converting it again."""
    if not isinstance(holder.indices, list):
        return as_indices(holder.indices)
    if holder not in _converted or _converted[holder][0] != holder.indices:
        _converted[holder] = list(holder.indices), as_indices(holder.indices)
    return _converted[holder][1]


class IndexMap:
    """Maps a dataset's indices to rows in the concatenation of its caches."""

    def __init__(self, tree: DatasetTree, starts: Mapping[int, int]) -> None:
        """`starts` has the first row of each cache, by its `id`."""
        self._length = len(tree.dataset)
        self._start = starts.get(id(tree.dataset), 0)
        self._chosen = indices_of(tree.dataset) if isinstance(tree.dataset, Subset) else None
        self._parts = [IndexMap(part, starts) for part in tree.parts]
        self._ends = np.cumsum([len(part.dataset) for part in tree.parts]) if len(tree.parts) > 1 else None

    def __call__(self, indices: Ints) -> Ints:
        indices = in_range(indices, self._length)
        if not self._parts:
            return indices + self._start if self._start else indices
        if self._ends is None:
            return self._parts[0](indices if self._chosen is None else self._chosen[indices])
        rows = np.empty_like(indices)
        for owner, places, own in partition(indices, self._ends):
            rows[places] = self._parts[owner](own)
        return rows
