"""The order of an epoch: torch's own, draw for draw, but as arrays where the sampler is one of torch's."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from cachecomp import tuning
from cachecomp.batch.indices import as_indices
from cachecomp.kernels.ops import Ints
from cachecomp.loader.arguments import LoaderArguments
from cachecomp.loader.datasets import indices_of
from cachecomp.loader.permutation import permutation
from cachecomp.loader.samplers import BlockShuffleSampler
from cachecomp.loader.state import EpochProgress

_LISTS = (list, tuple, range, np.ndarray, torch.Tensor)
_AS_ARRAY = (data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


class BatchGroup(NamedTuple):
    """Consecutive batches that are read in one go."""

    indices: Ints
    sizes: list[int]
    position: int  # Of the first sample in the epoch.
    number: int  # Of the first batch.
    is_sample: bool = False  # Each "batch" is one sample, not to be collated.

    def split(self) -> Iterator["BatchGroup"]:
        """Yields a group for each batch."""
        starts = itertools.accumulate(self.sizes, initial=0)
        for number, (start, size) in enumerate(zip(starts, self.sizes, strict=False), self.number):
            yield BatchGroup(self.indices[start : start + size], [size], self.position + start, number, self.is_sample)


def _draw_seed(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


class IndexIterator:
    """Yields an epoch's indices in groups of about `rows` samples, from where `progress` stands.

    Making it makes the draws that torch makes on `iter(loader)`, and for a resumed epoch all that it had made.
    """

    def __init__(self, arguments: LoaderArguments, progress: EpochProgress, rows: int) -> None:
        self._progress = progress
        self._rows = rows
        self._unbatched = not arguments.batched
        self._has_workers = arguments.num_workers > 0
        self._source = arguments.batch_sampler if arguments.batched else arguments.sampler
        self._sampler = None if arguments.batched else arguments.sampler
        self._batch_size = 1
        self._drop_last = False
        if type(arguments.batch_sampler) is data.BatchSampler:
            self._sampler = self._source.sampler
            self._batch_size = self._source.batch_size
            self._drop_last = self._source.drop_last
        self._batches = None if _is_array(self._sampler) else iter(self._source)
        if progress.state.epoch == 0:
            progress.note_seed(_draw_seed(arguments.generator))
            if self._batches is not None and self._has_workers:
                self._batches = iter(self._source)  # As torch does; a sampler may draw or count in `__iter__`.
        # Without workers, torch draws the order only when the first batch is asked for.
        self._groups = self._draw() if self._has_workers or progress.state.first else None

    def __iter__(self) -> "IndexIterator":
        return self

    def __next__(self) -> BatchGroup:
        if self._groups is None:
            self._groups = self._draw()
        return next(self._groups)

    def _draw(self) -> Iterator[BatchGroup]:
        """Starts the sampler, and skips the batches that were yielded before a checkpoint."""
        skip = self._progress.state.handed
        self._progress.before_first_index()
        if self._batches is None:
            return _slices(self._array(), self._batch_size, self._rows, skip, self._drop_last, self._unbatched)
        rows = self._rows
        if type(self._source) not in _LISTS:
            rows = min(rows, tuning.OWN_SAMPLER_LOOK_AHEAD if self._has_workers else 1)
        position = sum(np.size(batch) for batch in itertools.islice(self._batches, skip))
        early = list(itertools.islice(self._batches, max(0, self._progress.state.drawn - skip)))
        return _grouped(itertools.chain(early, self._batches), self._progress, rows, skip, position, self._unbatched)

    def _array(self) -> Ints:
        """Draws the whole order of a sampler whose algorithm is known."""
        sampler = self._sampler
        generator = getattr(sampler, "generator", None)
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
        length = len(sampler.data_source)
        count = len(sampler)
        generator = sampler.generator
        if generator is None:
            seed = _draw_seed(None)
            if count <= length and not sampler.replacement:
                return permutation(length, seed)[:count]
            generator = torch.Generator().manual_seed(seed)
        if sampler.replacement:
            return torch.randint(length, (count,), generator=generator).numpy()
        orders = [torch.randperm(length, generator=generator).numpy() for _ in range(-(-count // length))]
        if count % length == 0 and sampler.generator is not None:
            # torch draws one more as it runs off the sampler's end, which workers make it do two batches early.
            due = count // self._batch_size + 1 - (2 if self._has_workers else 0)
            self._progress.schedule_last_draw(due, functools.partial(torch.randperm, length, generator=generator))
        return (orders[0] if len(orders) == 1 else np.concatenate(orders))[:count]


def _slices(order: Ints, size: int, rows: int, skip: int, drop_last: bool, unbatched: bool) -> Iterator[BatchGroup]:
    """Cuts an epoch's order into groups of batches of `size` samples."""
    end = len(order) - len(order) % size if drop_last else len(order)
    step = max(1, rows // size) * size
    for start in range(skip * size, end, step):
        indices = order[start : min(start + step, end)]
        whole, rest = divmod(len(indices), size)
        sizes = [size] * whole
        if rest:
            sizes.append(rest)
        yield BatchGroup(indices, sizes, start, start // size, unbatched)


def _grouped(
    batches: Iterator[Any], progress: EpochProgress, rows: int, number: int, position: int, unbatched: bool
) -> Iterator[BatchGroup]:
    """Collects the batches of any sampler into groups. The first has the given `number` and `position`."""
    while True:
        indices: list[Any] = []
        sizes: list[int] = []
        is_sample = False
        for batch in batches:
            # Without batching, a sampler may still give lists, which a Cache answers with batches.
            is_sample = unbatched and getattr(batch, "ndim", hasattr(batch, "__iter__")) == 0
            before = len(indices)
            if is_sample:
                indices.append(batch)
            else:
                indices.extend(batch.tolist() if hasattr(batch, "tolist") else batch)
            sizes.append(len(indices) - before)
            if len(indices) >= rows:
                break
        if not sizes:
            return
        progress.note_drawn(number + len(sizes))
        yield BatchGroup(as_indices(indices), sizes, position, number, is_sample)
        number += len(sizes)
        position += len(indices)


def _is_array(sampler: Any) -> bool:
    """Tells whether the sampler's whole order can be drawn at once."""
    if type(sampler) in _LISTS:
        return len(sampler) == 0 or np.ndim(sampler[0]) == 0
    if type(sampler) is data.RandomSampler:
        return len(sampler) <= max(tuning.MOST_INDICES_AT_ONCE, len(sampler.data_source))
    return type(sampler) in (*_AS_ARRAY, data.DistributedSampler, BlockShuffleSampler)
