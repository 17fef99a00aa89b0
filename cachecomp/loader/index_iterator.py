"""The order of an epoch: torch's own, draw for draw, but as arrays where the sampler is one of torch's."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from cachecomp.batch.indices import as_indices
from cachecomp.kernels.ops import Ints
from cachecomp.loader.datasets import indices_of
from cachecomp.loader.samplers import BlockShuffleSampler
from cachecomp.loader.state import LoaderState

_LISTS = (list, tuple, range, np.ndarray, torch.Tensor)
_AS_ARRAY = (data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_MOST_AT_ONCE = 1 << 25  # A sampler far longer than its dataset stands for an endless one.
_LOOK_AHEAD = 64  # Samples taken from the user's own sampler for one gather. It may adapt as training goes.


class BatchGroup(NamedTuple):
    """Consecutive batches that are gathered in one go."""

    indices: Ints
    sizes: list[int]
    place: int  # Of the first sample in the epoch.
    number: int  # Of the first batch.
    single: bool = False  # Each "batch" is one sample, not to be collated.

    def each(self) -> Iterator["BatchGroup"]:
        starts = itertools.accumulate(self.sizes, initial=0)
        for number, (start, size) in enumerate(zip(starts, self.sizes, strict=False), self.number):
            yield BatchGroup(self.indices[start : start + size], [size], self.place + start, number, self.single)


def draw_seed(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


class IndexIterator:
    def __init__(self, loader: data.DataLoader[Any], progress: LoaderState, before_first: Callable[[], None]) -> None:
        """Makes the draws that torch makes on `iter(loader)`."""
        self._progress, self._before_first = progress, before_first
        self._single, self._workers = loader.batch_sampler is None, loader.num_workers > 0
        self._source: Any = loader.sampler if self._single else loader.batch_sampler
        self._sampler, self._size, self._drop_last = self._source if self._single else None, 1, False
        if type(self._source) is data.BatchSampler and not self._single:
            self._sampler, self._size = self._source.sampler, self._source.batch_size
            self._drop_last = self._source.drop_last
        self._batches = None if _is_array(self._sampler) else iter(self._source)
        if progress.epoch == 0:
            progress.seed = draw_seed(loader.generator)
            if self._batches is not None and self._workers:
                self._batches = iter(self._source)  # As torch does; a sampler may draw or count in `__iter__`.
        # What torch does when it runs off the sampler's end, and after how many batches handed out it does so.
        self.exhaust: Callable[[], object] | None = None
        self.exhaust_after = -1

    def runs(self, rows: int) -> Iterator[BatchGroup]:
        """Runs of about `rows` samples. A resumed epoch first draws, at once, all that it had drawn."""
        if self._workers or self._progress.first:
            return self._runs(rows)
        return itertools.chain.from_iterable(
            map(self._runs, [rows])
        )  # Without workers, torch draws at the first batch.

    def _runs(self, rows: int) -> Iterator[BatchGroup]:
        skip = self._progress.handed
        self._before_first()
        if self._batches is None:
            return self._slices(self._array(), max(1, rows // self._size), skip)
        if type(self._source) not in _LISTS:
            rows = min(rows, _LOOK_AHEAD if self._workers else 1)
        place = sum(np.size(batch) for batch in itertools.islice(self._batches, skip))
        early = list(itertools.islice(self._batches, max(0, self._progress.drawn - skip)))
        return self._grouped(itertools.chain(early, self._batches), rows, skip, place)

    def _slices(self, order: Ints, batches: int, skip: int) -> Iterator[BatchGroup]:
        size = self._size
        self.exhaust_after = len(order) // size + 1 - (2 if self._workers else 0)
        end = len(order) - len(order) % size if self._drop_last else len(order)
        for start in range(skip * size, end, batches * size):
            indices = order[start : min(start + batches * size, end)]
            whole, rest = divmod(len(indices), size)
            yield BatchGroup(indices, [size] * whole + [rest] * (rest > 0), start, start // size, self._single)

    def _grouped(self, batches: Iterator[Any], rows: int, number: int, place: int) -> Iterator[BatchGroup]:
        while True:
            indices: list[Any] = []
            sizes: list[int] = []
            single = False
            for batch in batches:
                # Without batching, a sampler may still give lists, which a Cache answers with batches.
                single = self._single and getattr(batch, "ndim", hasattr(batch, "__iter__")) == 0
                before = len(indices)
                indices.extend([batch] if single else batch.tolist() if hasattr(batch, "tolist") else batch)
                sizes.append(len(indices) - before)
                if len(indices) >= rows:
                    break
            if not sizes:
                return
            self._progress.drawn = max(self._progress.drawn, number + len(sizes))
            yield BatchGroup(as_indices(indices), sizes, place, number, single)
            number, place = number + len(sizes), place + len(indices)

    def _array(self) -> Ints:
        sampler, generator = self._sampler, getattr(self._sampler, "generator", None)
        match sampler:
            case BlockShuffleSampler():
                return sampler.order()
            case data.SequentialSampler():
                return np.arange(len(sampler))
            case data.RandomSampler():
                return self._random(sampler)
            case data.SubsetRandomSampler():
                places: Ints = torch.randperm(len(sampler), generator=generator).numpy()
                return indices_of(sampler)[places]
            case data.WeightedRandomSampler():
                drawn = torch.multinomial(sampler.weights, len(sampler), sampler.replacement, generator=generator)
                return drawn.numpy(force=True)
            case data.DistributedSampler():
                return np.fromiter(sampler, np.int64)
        return as_indices(sampler).copy()

    def _random(self, sampler: data.RandomSampler) -> Ints:
        length, count, generator = len(sampler.data_source), len(sampler), sampler.generator
        if generator is None:
            generator = torch.Generator().manual_seed(draw_seed(None))
        if sampler.replacement:
            return torch.randint(length, (count,), generator=generator).numpy()
        orders = [torch.randperm(length, generator=generator).numpy() for _ in range(-(-count // length))]
        if count % length == 0 and sampler.generator is not None and not self._progress.exhausted:
            self.exhaust = lambda: torch.randperm(length, generator=generator)  # torch draws one more, and drops it.
        return (orders[0] if len(orders) == 1 else np.concatenate(orders))[:count]


def _is_array(sampler: Any) -> bool:
    if type(sampler) in _LISTS:
        return len(sampler) == 0 or np.ndim(sampler[0]) == 0
    if type(sampler) is data.RandomSampler:
        return len(sampler) <= max(_MOST_AT_ONCE, len(sampler.data_source))
    return type(sampler) in (*_AS_ARRAY, data.DistributedSampler, BlockShuffleSampler)
