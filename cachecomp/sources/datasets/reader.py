"""Reads the samples of a torch dataset as torch's loader would, traced where its transforms were taken out."""

import contextlib
import itertools
import operator
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils import data

from cachecomp.errors import CacheError
from cachecomp.sources.datasets.traced import TracedDataset, content
from cachecomp.sources.keys import index_key
from cachecomp.sources.source import Loaded, RowReader, as_bad_sample, is_bad_content
from cachecomp.sources.wrapping import nested
from cachecomp.steps import rng
from cachecomp.steps.randomness import remedies
from cachecomp.steps.tracing.placeholder import Recorder
from cachecomp.steps.tracing.trace import CannotSplit

_BATCH_SIZE = 8  # For `__getitems__`.


class DependsOnBatch(CacheError):
    """A dataset's `__getitems__` gives a sample otherwise than its `__getitem__`."""


@dataclass
class DatasetReader(RowReader):
    """Reads a dataset. With `traced`, it gives what goes into the dataset's transforms."""

    original: Any
    traced: TracedDataset | None = None

    @property
    def dataset(self) -> Any:
        """The object that runs: the original, or its copy with recorders."""
        return self.traced.substitution.dataset if self.traced else self.original

    @property
    def own_code(self) -> Sequence[Any]:
        """The datasets' classes, steps and generators. Their data would take long to look through."""
        datasets = nested(self.dataset)
        held = [value for dataset in datasets for value in getattr(dataset, "__dict__", {}).values()]
        held = [value for value in held if type(value) is not Recorder and type(value).__name__ != "StandardTransform"]
        return [*map(type, datasets), *(value for value in held if callable(value) or rng.is_generator(value))]

    @property
    def entry_points(self) -> Sequence[Any]:
        dataset = self.dataset
        if isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__getitem__"):
            return [dataset.__iter__]
        return [dataset.__getitem__, dataset.__getitems__] if has_own_batches(self.original) else [dataset.__getitem__]

    @property
    def remedy(self) -> str:
        return remedies.FOR_DATASET

    def read(self, partition: Sequence[int]) -> Iterator[Loaded]:
        if not has_own_batches(self.original):
            return map(self._load, partition)
        batches = (partition[start : start + _BATCH_SIZE] for start in range(0, len(partition), _BATCH_SIZE))
        return itertools.chain.from_iterable(map(self._load_batch, batches))

    def plain_dataset(self) -> Any:
        return None if self.traced or has_own_batches(self.original) else self.original

    def failed(self, index: int, error: Exception) -> Loaded:
        if isinstance(error, CacheError):
            raise error
        if self.traced and self._original_gives(index):
            raise CannotSplit(fails_without(error)) from error
        if is_bad_content(error):
            return Loaded(None, index_key(index), fault=as_bad_sample(error))
        raise error

    def _load(self, index: int) -> Loaded:
        try:
            sample = self.traced.sample(operator.itemgetter(index)) if self.traced else self.original[index]
        except Exception as error:
            return self.failed(index, error)
        return Loaded(sample, index_key(index))

    def _original_gives(self, index: int) -> bool:
        with rng.kept(), contextlib.suppress(Exception):
            return self.original[index] is not None
        return False

    def _load_batch(self, indices: Sequence[int]) -> Iterator[Loaded]:
        """Load samples, and check that `__getitems__`, which torch's loader prefers, gives the same ones."""
        good, singly = [], []
        for index in indices:
            loaded = self._load(index)
            if loaded.fault is None:
                with contextlib.suppress(TypeError, OverflowError):  # The build will say what cannot be stored.
                    singly.append(content(loaded.value))
                    good.append(index)
            if index == indices[-1] and good and self._together(good) != singly:
                raise DependsOnBatch(
                    "The dataset's __getitems__ gives other samples than its __getitem__, so they depend on their "
                    "batch. Put @cachecomp.cached on a method load(self, index) that both call, and they stay live."
                )
            yield loaded

    def _together(self, indices: list[int]) -> list[Any] | None:
        read = operator.methodcaller("__getitems__", indices)
        try:
            samples = self.traced.samples(read) if self.traced else read(self.original)
            return list(map(content, samples))
        except CannotSplit:
            raise
        except (TypeError, OverflowError):
            return None


def fails_without(error: Exception) -> str:
    """Say in a line why a dataset's traced copy failed where the dataset does not."""
    first_line = textwrap.shorten(str(error), 80)
    return f"it needs what its transform gives ({type(error).__name__}: {first_line})"


def has_own_batches(dataset: Any) -> bool:
    """Whether torch's loader would read a dataset through a `__getitems__` that may do more than gather."""
    method = getattr(type(dataset), "__getitems__", None)
    if method is data.Subset.__getitems__:
        return has_own_batches(dataset.dataset)
    if method is None or method.__module__.startswith("cachecomp."):
        return False
    is_hugging_face = method.__module__.startswith("datasets.")
    return not is_hugging_face or dataset.format["type"] == "custom"
