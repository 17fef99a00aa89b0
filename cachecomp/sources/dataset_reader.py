"""Reads the samples of a torch dataset, with its transforms taken out where a check shows that to be sound."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cachecomp.errors import CacheError
from cachecomp.sources.keys import index_key
from cachecomp.sources.source import Loaded, RowReader, as_bad_sample, is_bad_content
from cachecomp.sources.splitting import CannotSplit, StubbedDataset, Use, traced
from cachecomp.sources.wrapping import is_one_shot, nested
from cachecomp.steps import rng
from cachecomp.steps.pipeline import Pipeline

END = object()  # Stands for the sample after an iterable's last.
_CHECKED_SAMPLES = 5
_CHECKED_IF_REPEATED = 32  # A transform that is called twice may be made to draw alike, which chance can hide.


@dataclass
class DatasetReader(RowReader):
    """Reads a dataset. If it has `uses`, its transforms are stubs, and each sample must call them in that way."""

    dataset: Any
    uses: list[Use] = field(default_factory=list)
    original: Any = None  # The dataset with its transforms.

    @property
    def own_code(self) -> Sequence[Any]:
        """The datasets' classes, steps and generators. Their data would take long to look through."""
        datasets = nested(self.dataset)
        held = [value for dataset in datasets for value in getattr(dataset, "__dict__", {}).values()]
        return [*map(type, datasets), *(value for value in held if callable(value) or rng.is_generator(value))]

    def read(self, partition: Sequence[int]) -> Iterator[Loaded]:
        return map(self._load, partition)

    def traced(self, read: Callable[[], Any]) -> Any:
        """Call a function that reads one sample, and check how the stubs were used."""
        sample, uses = traced(read, self.uses)
        if uses != self.uses and sample is not END:
            raise CannotSplit("the dataset does not transform all samples alike")
        return sample

    def _load(self, index: int) -> Loaded:
        try:
            return Loaded(self.traced(lambda: self.dataset[index]), index_key(index))
        except CacheError:
            raise
        except Exception as error:
            if self.uses and self._original_gives(index):
                raise CannotSplit(f"the dataset fails without its transform: {error!r}") from error
            if is_bad_content(error):
                return Loaded(None, index_key(index), fault=as_bad_sample(error))
            raise

    def _original_gives(self, index: int) -> bool:
        with rng.kept(), contextlib.suppress(Exception):
            return self.original[index] is not None
        return False


class SplitDataset(NamedTuple):
    """A dataset without its transforms, and those as pipelines."""

    reader: DatasetReader
    pipelines: Sequence[Pipeline] = ()
    example: Any = None  # A sample of the reader's, if one was read.
    unsplit_because: str | None = None
    transforms: Sequence[Any] = ()


def split_dataset(dataset: Any, iterable: bool) -> SplitDataset | None:
    """Take the transforms out of a dataset. Returns None if it has none, and raises CannotSplit if that is unsound."""
    stubbed = StubbedDataset(dataset)
    if not stubbed.transforms:
        return None
    if iterable and is_one_shot(dataset):
        raise CannotSplit("the dataset can be read only once")
    checked: list[tuple[Any, list[Use]]] = []

    def check(count: int) -> None:
        for read in _sample_readers(dataset, iterable, count):
            try:
                checked.append(stubbed.check(dataset, read, len(checked), checked[0][1] if checked else []))
            except CannotSplit:
                raise
            except Exception:  # A bad sample, which the build will name or skip.
                continue

    check(_CHECKED_SAMPLES)
    if checked and len({use.transform for use in checked[0][1]}) < len(checked[0][1]):
        samples_in_a_check = 1 if iterable else len(dataset)
        for _ in range(-(-_CHECKED_IF_REPEATED // samples_in_a_check)):
            check(_CHECKED_IF_REPEATED)
    if not checked or any(uses != checked[0][1] for _, uses in checked):
        raise CannotSplit("the dataset does not transform all samples alike")
    example, uses = checked[-1]
    return SplitDataset(
        DatasetReader(stubbed.dataset, uses, dataset),
        stubbed.pipelines(uses),
        example,
        None,
        [*stubbed.transforms, *(c for cs in stubbed._copies.values() for c in cs)],
    )


def _sample_readers(dataset: Any, iterable: bool, count: int) -> list[Callable[[Any], Any]]:
    """Functions that each read one of `count` evenly spread samples, the first last. An iterable has only its first."""
    if iterable:
        return [lambda samples: next(iter(samples))]
    indices = np.unique(np.linspace(0, len(dataset) - 1, count, dtype=int))
    return [operator.itemgetter(index) for index in indices[::-1].tolist()]
