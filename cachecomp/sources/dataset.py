"""Any finite torch dataset as a source, map-style or iterable."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.utils import data

from cachecomp import tuning
from cachecomp.errors import CacheError
from cachecomp.sources import imagefolder
from cachecomp.sources.dataset_identity import identity_of
from cachecomp.sources.dataset_reader import END, DatasetReader, SplitDataset, split_dataset
from cachecomp.sources.keys import KnownKeys, RowKeys, digest, index_keys
from cachecomp.sources.sample_schema import infer_schema
from cachecomp.sources.source import IndexedSource, Source, SourceFingerprint, StreamPartition
from cachecomp.sources.splitting import CannotSplit, content
from cachecomp.sources.tensors import TensorSource
from cachecomp.sources.wrapping import class_metadata, is_one_shot
from cachecomp.steps.fingerprint import held_generators
from cachecomp.steps.rng_guard import RngGuard, differs, drew

_MOST_TRIED = 100  # Samples, to find one that can be read.
_EMPTY = "The dataset is empty, so there is nothing to build."


def from_dataset(dataset: Any, version: str | int | None, split: bool = True) -> Source:
    """Choose the source that suits a dataset. `split=False` leaves its transforms inside it."""
    iterable = isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__getitem__")
    if not hasattr(dataset, "__iter__" if iterable else "__len__"):
        raise CacheError(f"A {type(dataset).__name__} is no dataset: it needs __len__ and __getitem__, or __iter__.")
    if not iterable and not len(dataset):
        raise CacheError(_EMPTY)
    if source := imagefolder.from_object(dataset):
        return source
    if type(dataset) is data.TensorDataset:
        return TensorSource(dataset)
    parts = SplitDataset(DatasetReader(dataset))
    try:
        if split:
            parts = split_dataset(dataset, iterable) or parts
    except CannotSplit as error:
        parts = parts._replace(unsplit_because=str(error))
    return (IterableSource if iterable else MapStyleSource)(dataset, parts, version)


class _DatasetSource(Source):
    """A dataset, whose whole sample is one field."""

    def __init__(self, dataset: Any, parts: SplitDataset, version: str | int | None) -> None:
        self._dataset, self._reader = dataset, parts.reader
        self._version = version
        self._identity = identity_of(parts.reader.original or dataset, version, parts.transforms)
        self._metadata = class_metadata(dataset)

    def fingerprint(self) -> SourceFingerprint:
        digests = self._identity.digests | {"classes": digest(self._metadata)}
        return dataclasses.replace(self._identity, digests=digests)

    def fallback(self, reason: str) -> Source:
        return type(self)(
            self._dataset, SplitDataset(DatasetReader(self._dataset), unsplit_because=reason), self._version
        )

    def metadata(self) -> dict[str, Any]:
        return self._metadata


class MapStyleSource(_DatasetSource):
    """A dataset with `__getitem__`, as an indexed field."""

    def __init__(self, dataset: Any, parts: SplitDataset, version: str | int | None) -> None:
        super().__init__(dataset, parts, version)
        self.indexed = {"": _Samples(parts.reader, self._identity.digests["dataset"])}
        example = self._first_readable() if parts.example is None else parts.example
        self.schema = infer_schema(example, parts.pipelines, parts.unsplit_because)

    def _first_readable(self) -> Any:
        for index in range(min(len(self._dataset), _MOST_TRIED)):
            try:
                (loaded,) = self._reader.read([index])
            except Exception:  # The build will name or skip it.
                continue
            if loaded.fault is None:
                return loaded.value
        return None


class _Samples(IndexedSource):
    """A dataset's samples, each known by its index."""

    def __init__(self, reader: DatasetReader, identity: str) -> None:
        self.items, self.reader = range(len(reader.dataset)), reader
        self._fingerprint = digest({"the dataset": identity}, reader.uses)  # As in format 1, whose rows are reused.

    def fingerprint(self) -> str:
        return self._fingerprint

    def keys(self, memo: Path, known: KnownKeys) -> RowKeys:
        return RowKeys(index_keys(len(self.items)))


class IterableSource(_DatasetSource):
    """A dataset with `__iter__`, as a streamed field. It is iterated once, since some can be iterated only once."""

    def __init__(self, dataset: Any, parts: SplitDataset, version: str | int | None) -> None:
        super().__init__(dataset, parts, version)
        self._rest = self._read()
        self._first = next(self._rest, [])
        if not self._first:
            raise CacheError(_EMPTY)
        if parts.example is not None and content(parts.example) != content(self._first[0]):
            raise differs("its first sample")
        self.schema = infer_schema(self._first[0], parts.pipelines, parts.unsplit_because)

    def partitions(self) -> Iterator[StreamPartition]:
        return ({"": samples} for samples in itertools.chain([self._first], self._rest))

    def estimate(self) -> tuple[int | None, int]:
        return len(self._dataset) if hasattr(self._dataset, "__len__") else None, 0

    def _read(self) -> Iterator[list[Any]]:
        """Yield lists of samples, of which the first has one alone, and see to it that no random number is drawn."""
        guard, samples, done = RngGuard(held_generators(self._reader.own_code)), iter(self._reader.dataset), 0
        while True:
            guard.saw_a_draw()  # What was drawn while this waited is not the dataset's doing.
            taken = self._take(samples, tuning.ITERABLE_PARTITION_ROWS if done else 1, done)
            done += len(taken)
            if guard.saw_a_draw():
                raise drew(f"its way to sample {done}")
            if not taken:
                break
            yield taken
        if done:
            self._check_second_pass()

    def _take(self, samples: Iterator[Any], count: int, done: int) -> list[Any]:
        taken: list[Any] = []
        try:
            while len(taken) < count and (sample := self._reader.traced(lambda: next(samples, END))) is not END:
                taken.append(copy.deepcopy(sample))  # A dataset may fill one buffer again for each sample.
        except CacheError:
            raise
        except Exception as error:
            place = f"sample {done + len(taken)}"
            raise CacheError(f"The dataset failed at {place}: {error!r}. An iterable cannot skip it.") from error
        return taken

    def _check_second_pass(self) -> None:
        """Catch a random generator that the dataset makes anew for each pass."""
        if is_one_shot(self._reader.dataset):
            return
        again = self._reader.traced(lambda: next(iter(self._reader.dataset), END))
        if again is not END and content(again) != content(self._first[0]):
            raise differs("its first sample")
