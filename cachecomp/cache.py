"""A built cache, as a torch Dataset."""

import copy
import functools
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from cachecomp.batch.buffers import Buffers
from cachecomp.batch.indices import as_indices, in_range, out_of_range
from cachecomp.batch.reader import Columns, Reader
from cachecomp.errors import CacheError, suggest
from cachecomp.kernels.ops import Ints
from cachecomp.steps.draws import Draws
from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.restore import restore
from cachecomp.store.generation import Generation
from cachecomp.store.location import Location, location
from cachecomp.store.pull import open_generation
from cachecomp.store.structure import Group, builder, field_names, member_node


class Cache(Dataset[Any]):
    """One split of a cache. Get one from `cachecomp.build` or `cachecomp.open`.

    `cache[i]` is what the original dataset gave; a slice or an array of indices gives a batch.
    """

    def __init__(self, generation: Generation, pipelines: Sequence[Pipeline] | None = None) -> None:
        self._generation, self._manifest = generation, generation.manifest
        self._pipelines = tuple(map(Pipeline.of, self._manifest.pipelines) if pipelines is None else pipelines)
        self._fields, self._extras = generation.fields, generation.extras  # A damaged cache is refused here.
        self._buffers = Buffers(spare=2)

    def __len__(self) -> int:
        return self._manifest.rows

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int:
            if isinstance(index, slice):
                return self._reader.batch(self._gather(np.arange(*index.indices(len(self)))))
            if np.ndim(index):
                return self._reader.batch(self._gather(self._indices(index)))
            index = operator.index(index)
        rows = self._manifest.rows
        if not -rows <= index < rows:
            raise out_of_range(index, rows)
        reader = self._reader
        if reader.programs:
            return reader.samples(self._gather(np.array([index % rows])))[0]
        sample = self._stored_sample(index % rows)
        return reader.finish(sample) if reader.per_sample else sample

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """The samples of one batch, as torch's DataLoader asks for them."""
        if len(indices) == 1 and type(indices[0]) is int:
            return [self[indices[0]]]
        return self._reader.samples(self._gather(self._indices(indices)))

    def _indices(self, given: Any) -> Ints:
        if getattr(given, "dtype", None) in (torch.bool, np.dtype(bool)) and tuple(given.shape) == (len(self),):
            given = np.flatnonzero(np.asarray(given))
        return in_range(as_indices(given), len(self))

    def _gather(self, indices: Ints) -> Columns:
        # Outside our loader, randomness comes from torch's global generator, as it did for the original dataset.
        seed = int(torch.randint(2**63 - 1, (), device="cpu")) if self._reader.random else 0
        return self._reader.gather(indices, Draws(seed, np.arange(len(indices))), self._buffers.allocate)

    @functools.cached_property
    def _reader(self) -> Reader:
        return Reader([self._generation], self._pipelines)

    @functools.cached_property
    def _stored_sample(self) -> Callable[[int], Any]:
        return builder(self._manifest.sample, lambda name: self._fields[name].value_reader())

    def with_transform(self, transform: Any) -> "Cache":
        """The same stored rows under another whole pipeline, which must begin with the cached steps."""
        other = copy.copy(self)
        other.transform = transform
        return other

    @property
    def transform(self) -> Any:
        """The whole pipeline, cached steps included. Assigning it is `with_transform` in place."""
        from torchvision.transforms import v2

        from cachecomp.steps.recognise import cached

        pipeline = next(each for each in self._pipelines if each.primary)
        steps = [cached(restore(s)) if s.args.get("cached") else restore(s) for s in pipeline.cached + pipeline.live]
        if not steps:
            return None
        whole = v2.Compose(steps)
        whole.transforms = tuple(steps)  # Inserting into this copy would change nothing, so let that fail.
        return whole

    @transform.setter
    def transform(self, transform: Any) -> None:
        from cachecomp.steps.recognise import flatten

        sample, pipelines = self._manifest.sample, list(self._pipelines)
        for key in transform if isinstance(transform, Mapping) else ():
            if member_node(sample, key) is None:
                keys = sample.member_keys if isinstance(sample, Group) else ()
                raise CacheError(f"The samples have no member {key!r} to transform. {suggest(key, keys)}")
            if all(pipeline.members != (key,) for pipeline in pipelines):
                pipelines.append(Pipeline((key,)))
        for place, pipeline in enumerate(pipelines):
            if isinstance(transform, Mapping):
                chosen = [each for key, each in transform.items() if pipeline.members == (key,)]
            else:
                chosen = [transform] if pipeline.primary else []
            for each in chosen:
                names = field_names(member_node(sample, pipeline.members[0] if pipeline.members else None) or sample)
                on_pil = all(self._fields[name].leaf.kind == "pil" for name in names)
                pipelines[place] = pipeline.continued(flatten(each), on_pil)
        self._pipelines = tuple(pipelines)
        vars(self).pop("_reader", None)

    def __setattr__(self, name: str, value: Any) -> None:
        """Assignments that change a torchvision dataset's samples must not pass unnoticed."""
        if name in ("targets", "samples", "imgs", "data", "transforms"):
            raise AttributeError(
                f"Assigning `{name}` would not change what a Cache gives. Change the dataset and build again, "
                "which decodes nothing anew, or use `with_transform` or a Subset."
            )
        if name == "target_transform":
            self.transform = {1: value}
        super().__setattr__(name, value)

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
        return self._fields[name].whole().data.tolist() if (name := self._manifest.targets) else None

    @functools.cached_property
    def paths(self) -> list[str] | None:
        """The file that each sample came from."""
        return self._extras["paths"].whole().texts() if "paths" in self._extras else None

    @functools.cached_property
    def source_indices(self) -> NDArray[np.int64]:
        """Each sample's index in the source. They differ from 0, 1, 2, ... where samples were left out."""
        if "source_indices" in self._extras:
            return np.array(self._extras["source_indices"].whole().data, np.int64)
        skipped = [each.index for each in self._manifest.skipped]
        return np.delete(np.arange(len(self) + len(skipped)), skipped)

    @functools.cached_property
    def fitted(self) -> dict[str, dict[str, Any]]:
        """For each field of a table, its statistics and vocabularies."""
        return copy.deepcopy(self._manifest.fitted)

    def __copy__(self) -> "Cache":
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        pipelines = [pipeline.without_cached_code() for pipeline in self._pipelines]
        return _reopen, (os.fspath(self.path), self._manifest.generation, pipelines)

    def __repr__(self) -> str:
        return f"Cache({os.fspath(self.path)!r}, {len(self)} samples)"


def _reopen(path: str, generation: str, pipelines: Sequence[Pipeline]) -> Cache:
    return Cache(open_generation(location(path), generation), pipelines)


def open(path: str | os.PathLike[str], *, transform: Any = None) -> Cache:
    """Open one split as it was built, without looking at its sources. `path` may be an fsspec URL.

    `transform` gives the whole pipeline again. That is needed where it had live steps of your own.
    """
    cache = Cache(open_generation(location(path)))
    return cache if transform is None else cache.with_transform(transform)
