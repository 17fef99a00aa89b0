"""Timing loaders side by side."""

import itertools
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils import data

from cachecomp.cache import Cache, generation_of
from cachecomp.loader.dataloader import DataLoader
from cachecomp.machine import cores
from cachecomp.store.shards import power_of_two

_BATCH_SIZE = 256
_MOST_LISTED = 32  # Each tensor in a list holds a file descriptor on its way from a worker.
_MOST_WORKERS = 32


@dataclass(frozen=True)
class Rate:
    """How many samples a loader gave in how much time."""

    samples: int
    seconds: float
    workers: int

    @property
    def per_second(self) -> float:
        return self.samples / self.seconds


@dataclass(frozen=True)
class Comparison:
    """The rates of torch's DataLoader on a dataset, and of ours on its cache."""

    on_the_fly: Rate  # With torch's best worker count.
    cached: Rate
    tried: tuple[Rate, ...]  # All of torch's.
    batch_size: int
    stacked: bool  # If not, the samples differ in shape or are no tensors, and a batch is a list of them.

    @property
    def speed_up(self) -> float:
        return self.cached.per_second / self.on_the_fly.per_second


def measure(loader: Iterable[Any], seconds: float, *, samples: int, batch_size: int, workers: int) -> Rate:
    """Time a loader's steady rate, over as many epochs of so many `samples` as fit the time.

    Workers deliver in rounds. The first pays for starting them and is not counted; of the rest, only whole ones are.
    """

    def sizes() -> Iterator[int]:
        while True:
            left = samples
            for _ in loader:
                yield max(0, min(batch_size, left))
                left -= batch_size
            if left == samples:
                raise ValueError("the loader gave no batch; a dataset that can be iterated only once cannot be timed")

    stream = sizes()
    one_round = max(1, workers)
    begun = time.perf_counter()
    sum(itertools.islice(stream, one_round))
    started = now = time.perf_counter()
    end = max(begun + seconds, started + seconds / 2)
    count = 0
    while not count or now < end:
        count += sum(itertools.islice(stream, one_round))
        now = time.perf_counter()
    return Rate(count, now - started, workers)


def compare(dataset: Any, cache: Cache, *, seconds: float = 20, batch_size: int | None = None) -> Comparison:
    """Time torch's DataLoader on `dataset`, and ours on its `cache`, shuffled, for about `seconds` in all."""
    stream = isinstance(dataset, data.IterableDataset)
    most = min(cores(), _MOST_WORKERS)
    counts = [0, 1] if stream else sorted({0, max(1, most // 2), most})  # More workers would repeat a stream.
    turn = seconds / (len(counts) + 1)
    samples = len(cache) if stream else len(dataset)
    stacked = _stacks(cache)
    size = batch_size or _fitting_batch_size(dataset, samples // (2 * most), turn)
    size = size if stacked else min(size, _MOST_LISTED)
    settings: dict[str, Any] = {"batch_size": size, "collate_fn": None if stacked else list}
    ours = DataLoader(cache, shuffle=True, **settings)
    cached = measure(ours, turn, samples=len(cache), batch_size=size, workers=ours.num_workers)
    del ours
    tried = []
    for workers in counts:
        theirs = data.DataLoader(
            dataset, shuffle=not stream, num_workers=workers, persistent_workers=workers > 0, **settings
        )
        tried.append(measure(theirs, turn, samples=samples, batch_size=size, workers=workers))
        del theirs  # Stops its workers, which would compete with the next.
    return Comparison(max(tried, key=lambda rate: rate.per_second), cached, tuple(tried), size, stacked)


def _stacks(cache: Cache) -> bool:
    """Whether the samples can be collated into tensors.

    It tries some across the cache, and those whose stored shapes are at the extremes.
    """
    rows = set(range(0, len(cache), -(-len(cache) // 16)))
    for field in generation_of(cache).fields.values():
        if field.equal_rows:
            continue
        shapes = field.shapes(np.arange(field.rows))
        rows.update(shapes.argmin(axis=0).tolist(), shapes.argmax(axis=0).tolist())
    samples = [cache[row] for row in rows]
    try:
        data.default_collate(samples)
    except (RuntimeError, TypeError):
        return False
    return True


def _fitting_batch_size(dataset: Any, most: int, seconds: float) -> int:
    """Choose a batch size small enough that every worker gets batches, and that several fit the time."""
    samples = iter(data.DataLoader(dataset, batch_size=None, collate_fn=lambda sample: None))
    next(samples)  # It pays for imports.
    started, count = time.perf_counter(), 0
    for _ in itertools.islice(samples, 16):
        count += 1
        if time.perf_counter() - started > seconds / 4:
            break
    per_sample = (time.perf_counter() - started) / max(1, count)
    return power_of_two(min(_BATCH_SIZE, most, seconds / 3 / max(per_sample, 1e-9)))
