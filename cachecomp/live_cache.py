"""The cache of a dataset with `@cached` methods. The dataset's own code runs on top of the stored results."""

import contextlib
import copy
import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from cachecomp.cache import Cache, Sample, generation_of, pipelines_of
from cachecomp.errors import CacheError
from cachecomp.steps.cached_snapshot import CachedStepSnapshot
from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.serving import NOT_STORED, StoredMethods, call_served

_OWN = ("_stored", "_dataset", "_parts", "_servers", "_snapshots", "_generation", "_manifest")


def _forwarded(name: str) -> Any:
    """A property in place of a Cache's own, which gives the dataset's attribute, or None."""
    return property(lambda self: getattr(self._dataset, name, None))


class LiveCache(Cache[Sample]):
    """Stands in for a dataset, and answers the calls of its `@cached` methods from the shards.

    Attributes and methods are the dataset's, and assigning one assigns the dataset's.
    """

    classes = _forwarded("classes")
    class_to_idx = _forwarded("class_to_idx")
    targets = _forwarded("targets")
    paths = _forwarded("paths")
    transform = _forwarded("transform")
    target_transform = _forwarded("target_transform")

    def __init__(self, stored: Cache, dataset: Any, parts: Sequence[StoredMethods]) -> None:
        """`stored` has the results of the parts' methods, one part after another."""
        self._stored, self._dataset, self._parts = stored, dataset, parts
        self._generation = generation_of(stored)
        self._manifest = self._generation.manifest
        self._snapshots = [(method, CachedStepSnapshot(method)) for part in parts for method in part.bound()]
        rows = np.full(sum(part.count for part in parts), -1)
        rows[stored.source_indices] = np.arange(len(stored))
        self._servers: dict[tuple[int, str], Callable[[Any], Any]] = {}
        for part in parts:
            own, rows = rows[: part.count], rows[part.count :]
            for place, name in enumerate(part.names):
                member = place if len(part.names) > 1 else None
                self._servers[id(part.dataset), name] = functools.partial(_serve, stored, own, part.counts_back, member)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return default_collate(self.__getitems__(range(*index.indices(len(self)))))
        if isinstance(index, list | np.ndarray | torch.Tensor) and np.ndim(index):
            return default_collate(self.__getitems__(self._indices(index).tolist()))
        return self._call(operator.getitem, self._dataset, index)

    def __getitems__(self, indices: Sequence[int]) -> Any:
        if together := getattr(self._dataset, "__getitems__", None):
            return self._call(together, indices)
        return self._call(list, map(self._dataset.__getitem__, indices))

    def _call(self, function: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
        self._check(thorough=False)
        return call_served(self._servers, function, *args, **named)

    def _check(self, thorough: bool) -> None:
        for method, snapshot in self._snapshots:
            if snapshot.differs(thorough):
                raise CacheError(
                    f"A value that the cached method {method.__name__} reads was edited. Its results are stored, so "
                    "undo the edit or build the cache again."
                )

    @property
    def _pipelines(self) -> tuple[Pipeline, ...]:
        self._check(thorough=True)
        return pipelines_of(self._stored)

    @property
    def source_indices(self) -> Any:
        """Each sample's index in the dataset. A skipped one is loaded as it was without a cache."""
        return np.arange(len(self))

    def with_transform(self, transform: Any) -> "Cache[Any]":
        """Gives the same stored results under a copy of the dataset that has another `transform`."""
        if not hasattr(self._dataset, "transform"):
            raise CacheError(f"A {type(self._dataset).__name__} has no `transform` to replace.")
        return super().with_transform(transform)

    def __getattr__(self, name: str) -> Any:
        if name in _OWN or name.startswith("__"):
            raise AttributeError(name)
        value = call_served(self._servers, getattr, self._dataset, name)
        if isinstance(value, types.MethodType) and value.__self__ is self._dataset:
            return functools.wraps(value)(functools.partial(self._call, value))
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN:
            object.__setattr__(self, name, value)
            return
        before = getattr(self._dataset, name, NOT_STORED)
        setattr(self._dataset, name, value)
        try:
            self._check(thorough=True)
        except CacheError:
            with contextlib.suppress(AttributeError):
                delattr(self._dataset, name)
            if before is not NOT_STORED:
                setattr(self._dataset, name, before)
            raise AttributeError(
                f"Assigning `{name}` would not change the stored results of the cached method that reads it. "
                "Change the dataset and build again."
            ) from None

    def __delattr__(self, name: str) -> None:
        delattr(self._dataset, name)

    def __copy__(self) -> "LiveCache[Sample]":
        self._check(thorough=True)
        dataset = copy.copy(self._dataset)
        parts = [
            dataclasses.replace(part, dataset=dataset) if part.dataset is self._dataset else part
            for part in self._parts
        ]
        return LiveCache(self._stored, dataset, parts)

    def __reduce__(self) -> tuple[Any, ...]:
        self._check(thorough=True)
        return LiveCache, (self._stored, self._dataset, self._parts)


def _serve(stored: Cache, rows: Any, counts_back: bool, member: int | None, index: Any) -> Any:
    """Give one method's stored result. `rows` has the row of each index, or -1 where it was skipped."""
    try:
        index = operator.index(index)
    except TypeError:
        return NOT_STORED
    if not (-len(rows) if counts_back else 0) <= index < len(rows) or (row := rows.item(index)) < 0:
        return NOT_STORED
    return stored[row] if member is None else stored[row][member]
