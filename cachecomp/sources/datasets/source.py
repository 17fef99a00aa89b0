"""Any finite torch dataset as a source, map-style or iterable."""

import abc
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils import data

from cachecomp import tuning
from cachecomp.errors import CacheError
from cachecomp.sources import imagefolder
from cachecomp.sources.datasets.cached_methods import CachedMethodReader, LoadedResults, find_cached_methods
from cachecomp.sources.datasets.first_use import FirstUse
from cachecomp.sources.datasets.identity import identity_of
from cachecomp.sources.datasets.reader import DatasetReader
from cachecomp.sources.datasets.schema import fullest, infer_schema
from cachecomp.sources.datasets.splitting import SplitDataset, Splitter
from cachecomp.sources.datasets.tensors import TensorSource
from cachecomp.sources.datasets.traced import END, content
from cachecomp.sources.identity.object_graph import Part, note_unread
from cachecomp.sources.keys import KnownKeys, RowKeys, digest, index_keys
from cachecomp.sources.source import IndexedSource, Source, SourceFingerprint, StreamPartition
from cachecomp.sources.wrapping import class_metadata, is_one_shot
from cachecomp.steps.randomness.stream_guard import StreamGuard
from cachecomp.steps.serving import StoredMethods
from cachecomp.store.layouts import is_blank, may_vary

_MOST_TRIED = 100  # Samples, to find one that can be read.
_EMPTY = "The dataset is empty, so there is nothing to build."


def from_dataset(dataset: Any, version: str | int | None) -> Source:
    """Choose the source that suits a dataset."""
    iterable = isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__getitem__")
    if not hasattr(dataset, "__iter__" if iterable else "__len__"):
        raise CacheError(f"A {type(dataset).__name__} is no dataset: it needs __len__ and __getitem__, or __iter__.")
    if not iterable and not len(dataset):
        raise CacheError(_EMPTY)
    if iterable:
        return _source_of(dataset, version, iterable)
    if type(dataset).__module__ == "torchvision.datasets.folder" and (source := imagefolder.from_object(dataset)):
        return source  # No sample is read for it, so the search for generators can be spared.
    first_use = FirstUse(dataset)
    with first_use.keeping_generators():
        source = _source_of(dataset, version, iterable)
    if isinstance(source, MapStyleSource):
        first_use.check(source.indexed[""].reader)
    return source


def _source_of(dataset: Any, version: str | int | None, iterable: bool) -> Source:
    if methods := find_cached_methods(dataset):
        return CachedMethodSource(dataset, version, methods)
    if source := imagefolder.from_object(dataset):
        return source
    if type(dataset) is data.TensorDataset:
        return TensorSource(dataset)
    note_unread(dataset)
    splitter = Splitter(dataset, iterable)
    return (IterableSource if iterable else MapStyleSource)(dataset, version, splitter)


class _DatasetSource(Source):
    """A dataset, whose whole sample is one field."""

    def __init__(self, dataset: Any, version: str | int | None, splitter: Splitter, reason: str | None = None) -> None:
        """It takes the splitter's next split. `reason` says why the one before failed."""
        self.dataset, self._version, self._splitter = dataset, version, splitter
        self._split = splitter.next_split(reason)
        self._reader = self._split.reader
        self._identity = identity_of(dataset, version, self._split.taken_out)
        self._metadata = class_metadata(dataset)
        self._open()

    @abc.abstractmethod
    def _open(self) -> None:
        """Find the schema, and get ready to read."""

    def fingerprint(self) -> SourceFingerprint:
        digests = self._identity.digests | {"classes": digest(self._metadata)}
        if self._split.nesting is not None:
            digests["nesting"] = digest(self._split.nesting)
        return dataclasses.replace(self._identity, digests=digests)

    def fallback(self, reason: str) -> Source:
        if self._reader.traced is None:
            raise CacheError(f"The dataset cannot be stored, since {reason}. {self._reader.remedy}")
        return type(self)(self.dataset, self._version, self._splitter, reason)

    def metadata(self) -> dict[str, Any]:
        return self._metadata


class MapStyleSource(_DatasetSource):
    """A dataset with `__getitem__`, as an indexed field."""

    def _open(self) -> None:
        self.indexed = {"": _Samples(self._reader, self._identity.digests["dataset"])}
        example = fullest(self._split.examples or self._examples())
        self.schema = infer_schema(example, self._split)

    def _examples(self) -> list[Any]:
        """Read the first, middle and last samples, and failing those the first that can be read and is not None."""
        length = len(self._reader.original)
        examples = list(self._readable(sorted({0, length // 2, length - 1})))
        return examples or list(itertools.islice(self._readable(range(length)), 1))

    def _readable(self, indices: Iterable[int]) -> Iterator[Any]:
        failures = 0
        for index in indices:
            try:
                (loaded,) = self._reader.read([index])
            except Exception:  # The build will name or skip it.
                loaded = None
            if loaded is None or loaded.fault:
                failures += 1
                if failures == _MOST_TRIED:
                    return
            elif loaded.value is not None:
                yield loaded.value


class CachedMethodSource(MapStyleSource):
    """The results of a dataset's `@cached` methods. None of its other code is stored, or is part of its identity."""

    def __init__(self, dataset: Any, version: str | int | None, methods: Sequence[StoredMethods]) -> None:
        self.dataset, self.cached_methods = dataset, methods
        self._reader = CachedMethodReader(LoadedResults(methods))
        self._split = SplitDataset(self._reader)
        parts = [(Part(part.dataset, [load.__name__ for load in part.bound()]), part.count) for part in methods]
        self._identity = identity_of(parts, version)
        self._metadata = {}
        names = dict.fromkeys(name for part in methods for name in part.names)
        self.notes = [f"method  {', '.join(names)} is stored, and __getitem__ runs live on its results"]
        self._open()


class _Samples(IndexedSource):
    """A dataset's samples, each known by its index."""

    def __init__(self, reader: DatasetReader, identity: str) -> None:
        self.items, self.reader = range(len(reader.dataset)), reader
        self._fingerprint = digest(identity, reader.traced.stored_form() if reader.traced else None)

    def fingerprint(self) -> str:
        return self._fingerprint

    def keys(self, memo: Path, known: KnownKeys) -> RowKeys:
        return RowKeys(index_keys(np.arange(len(self.items))))


class IterableSource(_DatasetSource):
    """A dataset with `__iter__`, as a streamed field. It is iterated once, since some can be iterated only once."""

    def _open(self) -> None:
        self._rest = self._read()
        self._first = next(self._rest, [])
        if not self._first:
            raise CacheError(_EMPTY)
        if may_vary(self._first):
            for samples in self._rest:
                self._first += samples
                if not all(map(is_blank, samples)):
                    break
        self.schema = infer_schema(fullest(self._first), self._split)

    def partitions(self) -> Iterator[StreamPartition]:
        return ({"": samples} for samples in itertools.chain([self._first], self._rest))

    def estimate(self) -> tuple[int | None, int]:
        return len(self.dataset) if hasattr(self.dataset, "__len__") else None, 0

    def _read(self) -> Iterator[list[Any]]:
        """Yield lists of samples, of which the first has one alone, and see to it that no random number is drawn."""
        guard = StreamGuard(self._reader.entry_points, self._reader.own_code)
        samples, done = guard.start(self._reader.dataset), 0
        while taken := guard.take(functools.partial(self._take, samples, done)):
            done += len(taken)
            yield taken
        if done:
            guard.finish(None if is_one_shot(self._reader.dataset) else self._another_pass, content(self._first[0]))

    def _take(self, samples: Iterator[Any], done: int) -> list[Any]:
        count = tuning.ITERABLE_PARTITION_ROWS if done else 1
        taken: list[Any] = []
        try:
            while len(taken) < count and (sample := self._sample(lambda _: next(samples, END))) is not END:
                taken.append(copy.deepcopy(sample))  # A dataset may fill one buffer again for each sample.
        except CacheError:
            raise
        except Exception as error:
            place = f"sample {done + len(taken)}"
            raise CacheError(f"The dataset failed at {place}: {error!r}. An iterable cannot skip it.") from error
        return taken

    def _sample(self, read: Callable[[Any], Any]) -> Any:
        return self._reader.traced.sample(read) if self._reader.traced else read(self.dataset)

    def _another_pass(self) -> Iterator[Any]:
        samples = iter(self._reader.dataset)
        while (sample := self._sample(lambda _: next(samples, END))) is not END:
            yield content(sample)
