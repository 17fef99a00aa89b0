"""A built cache, as a torch Dataset."""

import copy
import dataclasses
import functools
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from cachecomp.batch.buffers import BufferPool
from cachecomp.batch.indices import as_indices, in_range, out_of_range
from cachecomp.batch.reader import BatchReader, Columns
from cachecomp.errors import CacheError, suggest
from cachecomp.kernels.ops import Ints
from cachecomp.steps.counter_rng import CounterRng
from cachecomp.steps.pipeline import Origin, Pipeline
from cachecomp.steps.snapshot import AttributeSnapshot
from cachecomp.steps.tracking import TrackedPipeline, check_order
from cachecomp.store.generation import Generation
from cachecomp.store.location import Location, location
from cachecomp.store.pull import open_generation
from cachecomp.store.readonly import ReadOnlyList
from cachecomp.store.structure import Group, builder, field_names, member_node

if TYPE_CHECKING:  # With a default, a plain `Cache` means `Cache[Any]` to strict type checkers.
    import typing_extensions

    Sample = typing_extensions.TypeVar("Sample", default=Any)
else:
    Sample = TypeVar("Sample")

_NAMES_OF_CLASSES = ("classes", "class_to_idx")  # As for torchvision's datasets, they decide no sample.
_ASSIGNABLE = ("transform", "target_transform", *_NAMES_OF_CLASSES)
# Other private names are left to frameworks, which mark the objects that they are given.
_PRIVATE_DATA = ("_labels", "_targets", "_samples", "_data", "_images", "_image_files", "_transform", "_transforms")


class Cache(Dataset[Sample]):
    """One split of a cache. Get one from `cachecomp.build` or `cachecomp.open`.

    `cache[i]` is what the original dataset gave; a slice or an array of indices gives a batch.
    """

    def __init__(self, generation: Generation, pipelines: Sequence[Pipeline] | None = None) -> None:
        self._generation, self._manifest = generation, generation.manifest
        self._fields, self._extras = generation.fields, generation.extras  # A damaged cache is refused here.
        self._buffers = BufferPool(max_free=2)
        self._fitted_snapshot: AttributeSnapshot | None = None
        self._latest_reader: BatchReader | None = None
        if pipelines is None:
            pipelines = list(map(Pipeline.of, self._manifest.pipelines))
        self._track([self._tracked_pipeline(each) for each in pipelines])

    def __len__(self) -> int:
        return self._manifest.rows

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int:
            if isinstance(index, slice):
                return self._batch(np.arange(*index.indices(len(self))))
            if np.ndim(index):
                return self._batch(self._indices(index))
            index = operator.index(index)
        rows = self._manifest.rows
        if not -rows <= index < rows:
            raise out_of_range(index, rows)
        reader = self._reader
        if reader.programs:
            return reader.samples(self._gather(reader, np.array([index % rows])))[0]
        sample = self._stored_sample(index % rows)
        return reader.finish(sample) if reader.per_sample else sample

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """The samples of one batch, as torch's DataLoader asks for them."""
        if len(indices) == 1 and type(indices[0]) is int:
            return [self[indices[0]]]
        reader = self._reader
        return reader.samples(self._gather(reader, self._indices(indices)))

    def _batch(self, indices: Ints) -> Any:
        reader = self._reader
        return reader.batch(self._gather(reader, indices))

    def _indices(self, given: Any) -> Ints:
        if getattr(given, "dtype", None) in (torch.bool, np.dtype(bool)) and tuple(given.shape) == (len(self),):
            given = np.flatnonzero(np.asarray(given))
        return in_range(as_indices(given), len(self))

    def _gather(self, reader: BatchReader, indices: Ints) -> Columns:
        # Outside our loader, randomness comes from torch's global generator, as it did for the original dataset.
        seed = int(torch.randint(2**63 - 1, (), device="cpu")) if reader.random else 0
        return reader.gather(indices, CounterRng(seed, np.arange(len(indices))), self._buffers.allocate)

    @property
    def _reader(self) -> BatchReader:
        """A reader for the transforms as they are now."""
        if self._editable or self._fitted_snapshot:
            self._update()
        if self._latest_reader is None:
            self._latest_reader = BatchReader([self._generation], self._latest_pipelines)
        return self._latest_reader

    @property
    def _pipelines(self) -> tuple[Pipeline, ...]:
        """The pipelines as they are now. It is the same tuple for as long as nothing is edited."""
        self._update(thorough=True)
        return self._latest_pipelines

    def _update(self, thorough: bool = False) -> None:
        if self._fitted_snapshot and self._fitted_snapshot.differs(thorough):
            raise CacheError("`fitted` was edited, which cannot change the stored rows. Edit a deep copy of it.")
        for tracked in self._editable:
            if tracked.update(thorough):
                self._edited = True
        if self._edited:
            self._track(self._tracked)

    def _track(self, tracked: list[TrackedPipeline]) -> None:
        pipelines = tuple(each.pipeline for each in tracked)
        check_order(pipelines)
        self._tracked, self._editable = tracked, [each for each in tracked if each.can_change]
        self._latest_pipelines = pipelines
        self._latest_reader = None
        self._edited = False

    def _tracked_pipeline(self, pipeline: Pipeline) -> TrackedPipeline:
        sample = self._manifest.sample
        names = field_names(member_node(sample, pipeline.members[0] if pipeline.members else None) or sample)
        return TrackedPipeline(pipeline, on_pil=all(self._fields[name].leaf.kind == "pil" for name in names))

    @functools.cached_property
    def _stored_sample(self) -> Callable[[int], Any]:
        return builder(self._manifest.sample, lambda name: self._fields[name].value_reader())

    def with_transform(self, transform: Any) -> "Cache[Any]":
        """The same stored rows under another whole pipeline, which must begin with the cached steps."""
        other = copy.copy(self)
        other.transform = transform
        return other

    @property
    def transform(self) -> Any:
        """The whole pipeline, cached steps included. Edits to its live steps take effect, as does assigning it."""
        return self._whole([each for each in self._tracked if each.pipeline.primary])

    @transform.setter
    def transform(self, transform: Any) -> None:
        sample, tracked = self._manifest.sample, list(self._tracked)
        if not isinstance(transform, Mapping):
            self._track([each.replaced(transform) if each.pipeline.primary else each for each in tracked])
            return
        for key, given in transform.items():
            if member_node(sample, key) is None:
                keys = sample.member_keys if isinstance(sample, Group) else ()
                raise CacheError(f"The samples have no member {key!r} to transform. {suggest(key, keys)}")
            if all(each.pipeline.members != (key,) for each in tracked):
                tracked.append(self._tracked_pipeline(Pipeline((key,))))
            tracked = [each.replaced(given) if each.pipeline.members == (key,) else each for each in tracked]
        self._track(tracked)

    @property
    def target_transform(self) -> Any:
        """The whole pipeline of each sample's second member."""
        return self._whole([e for e in self._tracked if e.pipeline.members == (1,) and not e.pipeline.primary])

    @target_transform.setter
    def target_transform(self, transform: Any) -> None:
        self.transform = {1: transform}

    def _whole(self, chosen: list[TrackedPipeline]) -> Any:
        """One transform through which the chosen pipelines, which are alike, can be edited."""
        if not chosen or len(chosen[0].origin.transforms) == 1:
            return chosen[0].whole() if chosen else None
        self._update()
        if (whole := chosen[0].whole()) is not None:
            steps = chosen[0].pipeline.cached, chosen[0].pipeline.live
            alike = [each for each in chosen if (each.pipeline.cached, each.pipeline.live) == steps]
            self._tracked = [each.through(whole) if each in alike else each for each in self._tracked]
            self._editable = [each for each in self._tracked if each.can_change]
        return whole

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses attributes that the original dataset may have made its samples from."""
        if name not in _ASSIGNABLE and (not name.startswith("_") or name in _PRIVATE_DATA):
            raise _no_effect("Assigning", name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if not name.startswith("_"):
            raise _no_effect("Deleting", name)
        super().__delattr__(name)

    @property
    def path(self) -> Location:
        """The cache's folder, or its URL."""
        return self._generation.location

    @functools.cached_property
    def classes(self) -> list[Any] | None:
        return copy.copy(self._manifest.classes)

    @functools.cached_property
    def class_to_idx(self) -> dict[Any, int] | None:
        return None if self._manifest.class_to_idx is None else dict(self._manifest.class_to_idx)

    @functools.cached_property
    def targets(self) -> list[Any] | None:
        """The label of each sample."""
        name = self._manifest.targets
        return ReadOnlyList(self._fields[name].whole().data.tolist()) if name else None

    @functools.cached_property
    def paths(self) -> list[str] | None:
        """The file that each sample came from."""
        return ReadOnlyList(self._extras["paths"].whole().texts()) if "paths" in self._extras else None

    @functools.cached_property
    def source_indices(self) -> NDArray[np.int64]:
        """Each sample's index in the source. They differ from 0, 1, 2, ... where samples were left out."""
        if "source_indices" in self._extras:
            indices = np.array(self._extras["source_indices"].whole().data, np.int64)
        else:
            skipped = [each.index for each in self._manifest.skipped]
            indices = np.delete(np.arange(len(self) + len(skipped)), skipped)
        indices.flags.writeable = False
        return indices

    @functools.cached_property
    def fitted(self) -> dict[str, dict[str, Any]]:
        """For each field of a table, its statistics and vocabularies."""
        # Plain data, because it is saved in checkpoints that `torch.load` must accept. An edit shows on the next read.
        fitted = copy.deepcopy(self._manifest.fitted)
        self._fitted_snapshot = AttributeSnapshot([fitted], enters=lambda value: False, quick_containers=16)
        return fitted

    def __copy__(self) -> "Cache[Sample]":
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other._tracked = list(map(copy.copy, self._tracked))  # Each cache must notice an edit for itself.
        other._editable = [each for each in other._tracked if each.can_change]
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        pipelines = [pipeline.without_cached_code() for pipeline in self._pipelines]
        origins = [each.portable_origin() for each in self._tracked]
        names = {name: value for name, value in vars(self).items() if name in _NAMES_OF_CLASSES}
        return _reopen, (os.fspath(self.path), self._manifest.generation, pipelines), (origins, names)

    def __setstate__(self, state: tuple[list[Origin], dict[str, Any]]) -> None:
        origins, names = state
        pairs = zip(self._latest_pipelines, origins, strict=True)
        self._track([self._tracked_pipeline(dataclasses.replace(each, origin=origin)) for each, origin in pairs])
        vars(self).update(names)

    def __repr__(self) -> str:
        return f"Cache({os.fspath(self.path)!r}, {len(self)} samples)"


def _no_effect(action: str, name: str) -> AttributeError:
    return AttributeError(
        f"{action} `{name}` would not change what a Cache gives. Change the dataset and build again, "
        "which decodes nothing anew, or use `with_transform` or a Subset."
    )


def _reopen(path: str, generation: str, pipelines: Sequence[Pipeline]) -> Cache:
    return Cache(open_generation(location(path), generation), pipelines)


def open(path: str | os.PathLike[str], *, transform: Any = None) -> Cache:
    """Open one split as it was built, without looking at its sources. `path` may be an fsspec URL.

    `transform` gives the whole pipeline again. That is needed where it had live steps of your own.
    """
    cache = Cache(open_generation(location(path)))
    return cache if transform is None else cache.with_transform(transform)
