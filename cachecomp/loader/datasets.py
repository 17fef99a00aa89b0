"""Seeing through Subset and ConcatDataset to the rows of the caches under them."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import ConcatDataset, Subset

from cachecomp.batch.buffers import Allocate
from cachecomp.batch.fields import Column, partition, values
from cachecomp.batch.indices import as_indices, in_range
from cachecomp.batch.inputs import image_keys
from cachecomp.batch.reader import BatchReader, Columns, numbered
from cachecomp.cache import Cache
from cachecomp.kernels.ops import Ints
from cachecomp.loader.casting import Cast
from cachecomp.steps.counter_rng import CounterRng
from cachecomp.steps.fingerprint import held_generators
from cachecomp.store.structure import Key, field_names

Mapping = Callable[[Ints], Ints]
_converted: weakref.WeakKeyDictionary[Any, tuple[list[int], Ints]] = weakref.WeakKeyDictionary()


def _behaves_as(dataset: Any, kind: type) -> bool:
    """A subclass that reads samples its own way is the user's dataset, not ours."""
    methods = ("__getitem__", "__getitems__", "__len__")
    return isinstance(dataset, kind) and all(getattr(type(dataset), m, None) is getattr(kind, m, None) for m in methods)


def caches_under(dataset: Any) -> list[Cache]:
    """None at all if any part of the dataset is something else."""
    if _behaves_as(dataset, Subset):
        return caches_under(dataset.dataset)
    if _behaves_as(dataset, ConcatDataset):
        parts = [caches_under(part) for part in dataset.datasets]
        return [cache for part in parts for cache in part] if all(parts) else []
    return [dataset] if _behaves_as(dataset, Cache) else []


def indices_of(holder: Any) -> Ints:
    """The `indices` of a Subset or sampler. Users may change them, but seeing that is quicker than converting."""
    if not isinstance(holder.indices, list):
        return as_indices(holder.indices)
    if holder not in _converted or _converted[holder][0] != holder.indices:
        _converted[holder] = list(holder.indices), as_indices(holder.indices)
    return _converted[holder][1]


def images_under(dataset: Any) -> tuple[Key | None, ...]:
    """The keys of the input images, if the dataset is made of caches that agree on them."""
    found = {image_keys(cache._manifest, cache._pipelines) for cache in caches_under(dataset)}
    return found.pop() if len(found) == 1 else ()


def subsets_digest(dataset: Any) -> str:
    """A digest of the indices of all Subsets in the dataset, by which a change to them shows."""
    if isinstance(dataset, Subset):
        return xxhash.xxh3_64_hexdigest(indices_of(dataset).tobytes()) + subsets_digest(dataset.dataset)
    return ",".join(map(subsets_digest, dataset.datasets)) if isinstance(dataset, ConcatDataset) else ""


class IndexMap:
    """From a dataset's indices to rows in the concatenation of its caches. A class, so that workers can get it."""

    def __init__(self, dataset: Any, starts: dict[int, int]) -> None:
        self._length = len(dataset)
        self._start = starts.get(id(dataset), 0)
        self._chosen = indices_of(dataset) if isinstance(dataset, Subset) else None
        inner: list[Any] = [dataset.dataset] if isinstance(dataset, Subset) else getattr(dataset, "datasets", [])
        self._parts = [IndexMap(part, starts) for part in inner]
        self._ends = np.cumsum([len(part) for part in inner]) if len(inner) > 1 else None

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


def _kind(cache: Cache) -> Any:
    """Caches of one kind can be read by one kernel call."""
    manifest = cache._manifest
    fields = [(manifest.fields[name].leaf, manifest.fields[name].shape) for name in field_names(manifest.sample)]
    steps = [(p.members, p.keywords, p.live, [id(step.call) for step in p.live]) for p in cache._pipelines if p.live]
    return numbered(manifest.sample), fields, steps


class DatasetView:
    """The caches under a dataset, in groups that are alike."""

    def __init__(self, caches: Sequence[Cache], cast: Cast) -> None:
        self._caches, self.cast = list(caches), cast
        self._generators: tuple[Any, list[Any]] | None = None
        self._pipelines = [cache._pipelines for cache in caches]
        unique = list({id(cache): cache for cache in caches}.values())
        kinds = [_kind(cache) for cache in unique]
        firsts = sorted({kinds.index(kind) for kind in kinds})
        groups = [[cache for cache, kind in zip(unique, kinds, strict=True) if kind == kinds[i]] for i in firsts]
        ordered = [cache for group in groups for cache in group]
        ends = np.cumsum([len(cache) for cache in ordered]).tolist()
        self._starts = {id(cache): end - len(cache) for cache, end in zip(ordered, ends, strict=True)}
        self.ends = np.cumsum([sum(map(len, group)) for group in groups])
        fused = cast.fused_dtypes(), cast.fused_channels_last()
        self.readers = [
            BatchReader([cache._generation for cache in group], group[0]._pipelines, *fused) for group in groups
        ]
        self.reader = self.readers[0]  # Turns the columns of all into samples and batches.

    def __reduce__(self) -> tuple[Any, ...]:
        return DatasetView, (self._caches, self.cast)

    @property
    def can_mix(self) -> bool:
        """Whether samples of different groups can share columns."""
        first, others = self.reader, self.readers[1:]
        alike = all((each.sample, each.leaves) == (first.sample, first.leaves) for each in others)
        return not others or (alike and not any(each.per_sample for each in self.readers))

    def is_current(self, caches: Sequence[Cache]) -> bool:
        """False once a cache was swapped, or its transform was replaced or edited."""
        pairs = zip(caches, self._caches, self._pipelines, strict=False)
        return len(caches) == len(self._caches) and all(a is b and a._pipelines is steps for a, b, steps in pairs)

    @property
    def own_steps(self) -> list[Any]:
        """The live steps that are called as the user's own objects."""
        return [step.call for pipeline, _ in self.reader.per_sample for step in pipeline.live if step.call is not None]

    def generators(self, collate_fn: Callable[[Any], Any]) -> list[Any]:
        """Those that the user's code holds. Left alone, each forked worker would repeat the others' numbers."""
        if self._generators is None or self._generators[0] is not collate_fn:
            self._generators = collate_fn, held_generators([self.own_steps, collate_fn])
        return self._generators[1]

    def refreshed(self, caches: Sequence[Cache]) -> "DatasetView":
        return self if self.is_current(caches) else DatasetView(caches, self.cast)

    def rows_of(self, dataset: Any) -> Mapping:
        return IndexMap(dataset, self._starts)

    def gather(self, rows: Ints, draws: CounterRng, allocate: Allocate) -> Columns:
        if len(self.readers) == 1:
            return self.reader.gather(rows, draws, allocate)
        parts = [
            (places, self.readers[owner].gather(own, CounterRng(draws.seed, draws.positions[places]), allocate))
            for owner, places, own in partition(rows, self.ends)
        ]
        places = [each for each, _ in parts]
        return {name: self._merge(name, places, [part[name] for _, part in parts], allocate) for name in parts[0][1]}

    def _merge(self, name: str, places: list[Ints], parts: list[Column], allocate: Allocate) -> Column:
        tensors = [part for part in parts if isinstance(part, torch.Tensor)]
        if len(tensors) == len(parts) and len({part.shape[1:] for part in tensors}) == 1:
            merged = allocate((sum(map(len, places)), *tensors[0].shape[1:]), tensors[0].dtype)
            for where, part in zip(places, tensors, strict=True):
                if merged.is_cpu and merged.dtype != torch.bfloat16:  # numpy starts no threads of its own.
                    merged.numpy()[where] = part.numpy()
                else:
                    merged[where] = part
            return merged
        listed = [value for part in parts for value in values(part, self.reader.leaves[name])]
        return [listed[place] for place in np.argsort(np.concatenate(places)).tolist()]
