"""A built cache, as a torch Dataset."""

import copy
import functools
import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from cachecomp.attributes import SourceAttributes
from cachecomp.batch.buffers import BufferPool
from cachecomp.batch.columns import Columns
from cachecomp.batch.indices import as_indices, in_range, out_of_range
from cachecomp.batch.plan import StoredSchema
from cachecomp.batch.planner import plan_reads
from cachecomp.batch.reader import BatchReader
from cachecomp.errors import CacheError
from cachecomp.kernels.ops import Ints
from cachecomp.steps.counter_rng import CounterRng
from cachecomp.steps.edits import EditTracker
from cachecomp.steps.pipeline import Origin, Pipeline
from cachecomp.steps.snapshot import AttributeSnapshot
from cachecomp.store.generation import Generation
from cachecomp.store.location import Location, location
from cachecomp.store.pull import open_generation
from cachecomp.store.readonly import ReadOnlyList

if TYPE_CHECKING:  # With a default, a plain `Cache` means `Cache[Any]` to strict type checkers.
    import typing_extensions

    Sample = typing_extensions.TypeVar("Sample", default=Any)
else:
    Sample = TypeVar("Sample")

_NAMES_OF_CLASSES = ("classes", "class_to_idx")  # As for torchvision's datasets, they decide no sample.
_ASSIGNABLE = ("transform", "target_transform", *_NAMES_OF_CLASSES)
# Other private names are left to frameworks, which mark the objects that they are given.
_PRIVATE_DATA = ("_labels", "_targets", "_samples", "_data", "_images", "_image_files", "_transform", "_transforms")
_OWN = ("_attributes", "_generation", "_manifest", "_fields", "_extras", "_buffers", "_edits", "_latest")


@dataclass(frozen=True, slots=True)
class _Reading:
    """A reader, the pipelines that it was made for, and what each sample needs to know of its plan."""

    pipelines: tuple[Pipeline, ...]
    reader: BatchReader
    is_gathered: bool  # Whether one sample too is made of columns, rather than of the stored values.
    has_python_steps: bool
    random: bool
    default_dtype: torch.dtype  # ToTensor gives it.


class Cache(Dataset[Sample]):
    """One split of a cache. Get one from `cachecomp.build` or `cachecomp.open`.

    `cache[i]` is what the original dataset gave; a slice or an array of indices gives a batch.
    """

    def __init__(
        self,
        generation: Generation,
        pipelines: Sequence[Pipeline] | None = None,
        attributes: SourceAttributes | None = None,
    ) -> None:
        self._attributes = attributes or SourceAttributes({})
        self._generation = generation
        self._manifest = generation.manifest
        self._fields = generation.fields  # A damaged cache is refused here.
        self._extras = generation.extras
        self._buffers = BufferPool(max_free=2)
        if pipelines is None:
            pipelines = list(map(Pipeline.of, self._manifest.pipelines))
        self._edits = EditTracker(self._manifest, pipelines)
        self._latest: _Reading | None = None

    def __len__(self) -> int:
        return self._manifest.rows

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int:
            if isinstance(index, slice):
                return self._batch(np.arange(*index.indices(len(self))))
            if isinstance(index, str):
                return self._attributes.column(index)
            if np.ndim(index):
                return self._batch(self._indices(index))
            index = operator.index(index)
        rows = self._manifest.rows
        if not -rows <= index < rows:
            raise out_of_range(index, rows)
        reading = self._latest
        if reading is None or reading.is_gathered or reading.pipelines is not self._edits.fixed:
            reading = self._reading()  # The call would be a tenth of the time for a small row.
        if reading.is_gathered:
            return reading.reader.samples(self._gather(reading, np.array([index % rows])))[0]
        sample = self._stored_sample(index % rows)
        return reading.reader.finish(sample) if reading.has_python_steps else sample

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Gives the samples of one batch, as torch's DataLoader asks for them."""
        if len(indices) == 1 and type(indices[0]) is int:
            return [self[indices[0]]]
        reading = self._reading()
        return reading.reader.samples(self._gather(reading, self._indices(indices)))

    def _batch(self, indices: Ints) -> Any:
        reading = self._reading()
        return reading.reader.batch(self._gather(reading, indices))

    def _indices(self, given: Any) -> Ints:
        if getattr(given, "dtype", None) in (torch.bool, np.dtype(bool)) and tuple(given.shape) == (len(self),):
            given = np.flatnonzero(np.asarray(given))
        return in_range(as_indices(given), len(self))

    def _gather(self, reading: _Reading, indices: Ints) -> Columns:
        # Outside our loader, randomness comes from torch's global generator, as it did for the original dataset.
        seed = int(torch.randint(2**63 - 1, (), device="cpu")) if reading.random else 0
        return reading.reader.gather(indices, CounterRng(seed, np.arange(len(indices))), self._buffers.allocate)

    def _reading(self) -> _Reading:
        """Gives a reader for the transforms as they are now."""
        pipelines = self._edits.current()
        latest = self._latest
        if (
            latest is not None
            and latest.pipelines is pipelines
            and (not latest.is_gathered or latest.default_dtype == torch.get_default_dtype())
        ):
            return latest
        plan = plan_reads(StoredSchema.of(self._manifest), pipelines)
        reader = BatchReader([self._generation], plan)
        self._latest = _Reading(
            pipelines, reader, not plan.is_as_stored, plan.runs_python, plan.random, torch.get_default_dtype()
        )
        return self._latest

    @property
    def _pipelines(self) -> tuple[Pipeline, ...]:
        return self._edits.current(thorough=True)

    @functools.cached_property
    def _stored_sample(self) -> Callable[[int], Any]:
        return self._generation.samples.read

    def with_transform(self, transform: Any) -> "Cache[Any]":
        """Gives the same stored rows under another whole pipeline, which must begin with the cached steps."""
        other = copy.copy(self)
        other.transform = transform
        return other

    @property
    def transform(self) -> Any:
        """The whole pipeline, cached steps included. Edits to its live steps take effect, as does assigning it."""
        return self._edits.transform()

    @transform.setter
    def transform(self, transform: Any) -> None:
        self._edits.assign(transform)

    @property
    def target_transform(self) -> Any:
        """The whole pipeline of each sample's second member."""
        return self._edits.target_transform()

    @target_transform.setter
    def target_transform(self, transform: Any) -> None:
        self.transform = {1: transform}

    def __getattr__(self, name: str) -> Any:
        """Gives the attributes of the dataset that it was built from."""
        if name == "_attributes" or name.startswith("__"):  # As it is being unpickled.
            raise AttributeError(name)
        try:
            value = self._attributes.get(name)
        except AttributeError:
            if name not in ("samples", "imgs") or self._samples_of_folder is None:
                raise AttributeError(f"The Cache has no attribute {name!r}.", name=name, obj=self) from None
            return self.samples if name == "imgs" else self._samples_of_folder
        if self._attributes.is_watching:
            self._edits.guard("attributes", self._attributes.check)
        return value

    def _of_source(self, name: str, stored: Callable[[], Any]) -> Any:
        """Gives the dataset's own attribute, with its type, or else what is stored."""
        if self._attributes.has(name):
            return self.__getattr__(name)
        return stored()

    @functools.cached_property
    def _samples_of_folder(self) -> list[tuple[str, Any]] | None:
        if self.paths is None or self.targets is None:
            return None
        return ReadOnlyList(zip(self.paths, self.targets, strict=True))

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses attributes that the original dataset may have made its samples from."""
        is_data = name in _PRIVATE_DATA or (name not in _OWN and self._attributes.has(name))
        if name not in _ASSIGNABLE and (not name.startswith("_") or is_data):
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
        """The name of each class, by its label."""
        classes: list[Any] | None = self._of_source("classes", lambda: copy.copy(self._manifest.classes))
        return classes

    @functools.cached_property
    def class_to_idx(self) -> dict[Any, int] | None:
        """The label of each class, by its name."""
        pairs = self._manifest.class_to_idx
        labels: dict[Any, int] | None = self._of_source("class_to_idx", lambda: None if pairs is None else dict(pairs))
        return labels

    @functools.cached_property
    def targets(self) -> Any:
        """The label of each sample: a list, unless the dataset had them in another form."""
        return self._of_source("targets", self._stored_targets)

    def _stored_targets(self) -> list[Any] | None:
        name = self._manifest.targets
        return ReadOnlyList(self._generation.samples.values(name)) if name else None

    @functools.cached_property
    def paths(self) -> Any:
        """The file that each sample came from."""
        if "paths" in self._extras:
            return ReadOnlyList(self._extras["paths"].whole().texts())
        return self._of_source("paths", lambda: None)

    @functools.cached_property
    def source_indices(self) -> NDArray[np.int64]:
        """Each sample's index in the source. They differ from 0, 1, 2, ... where samples were left out."""
        if "source_indices" in self._extras:
            indices = np.array(self._extras["source_indices"].whole().data, np.int64)
        else:
            indices = self._manifest.kept_indices()
        indices.flags.writeable = False
        return indices

    @functools.cached_property
    def fitted(self) -> dict[str, dict[str, Any]]:
        """For each field of a table, its statistics and vocabularies."""
        # Plain data, because it is saved in checkpoints that `torch.load` must accept. An edit shows on the next read.
        fitted = copy.deepcopy(self._manifest.fitted)
        snapshot = AttributeSnapshot([fitted], enters=lambda value: False, quick_containers=16)

        def check(thorough: bool) -> None:
            if snapshot.differs(thorough):
                raise CacheError("`fitted` was edited, which cannot change the stored rows. Edit a deep copy of it.")

        self._edits.guard("fitted", check)
        return fitted

    def __copy__(self) -> "Cache[Sample]":
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other._edits = copy.copy(self._edits)
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        pipelines, origins = self._edits.portable()
        names = {name: value for name, value in vars(self).items() if name in _NAMES_OF_CLASSES}
        return (
            _reopen,
            (os.fspath(self.path), self._manifest.generation, pipelines),
            (origins, names | {"_attributes": self._attributes}),
        )

    def __setstate__(self, state: tuple[list[Origin], dict[str, Any]]) -> None:
        origins, names = state
        self._edits.follow(origins)
        vars(self).update(names)

    def __repr__(self) -> str:
        return f"Cache({os.fspath(self.path)!r}, {len(self)} samples)"


def generation_of(cache: Cache) -> Generation:
    """Gives the package's other modules the files that a cache reads, which are no part of its public surface."""
    return cache._generation


def pipelines_of(cache: Cache) -> tuple[Pipeline, ...]:
    """Gives a cache's pipelines, after a thorough check for edits: the same tuple for as long as there are none."""
    return cache._pipelines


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
