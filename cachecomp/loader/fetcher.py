"""From a group of indices to its batches, in two parts: reading, for any thread, and collating."""

import abc
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import get_worker_info

from cachecomp import tuning
from cachecomp.batch import buffers
from cachecomp.batch.buffers import Allocate
from cachecomp.batch.columns import IRREGULAR, Columns, slice_of
from cachecomp.kernels.ops import Ints
from cachecomp.loader.datasets import DatasetTree
from cachecomp.loader.index_iterator import BatchGroup
from cachecomp.loader.view import DatasetView
from cachecomp.steps import rng
from cachecomp.steps.counter_rng import CounterRng

Read = TypeVar("Read")
Chunk = list[Any]  # Consecutive batches that were made together. An ExceptionWrapper stands for one that failed.


class ExceptionWrapper:
    """Stands in for a batch that could not be made. As with torch, the epoch can go on after it."""

    def __init__(self, error: Exception) -> None:
        self._errors = [error]

    def take(self) -> Exception:
        """Gives the error and lets go of it, since its traceback will hold the iterator that holds this."""
        return self._errors.pop()


class FetchTask(NamedTuple):
    """All that decides some batches: their indices and positions, and the epoch's seed."""

    group: BatchGroup
    seed: int

    def split(self) -> Iterator["FetchTask"]:
        """Yields a task for each batch."""
        return (FetchTask(group, self.seed) for group in self.group.split())

    def split_around(self, positions: Ints) -> Iterator["FetchTask"]:
        """Yields a task for each batch that has one of these samples, and one for each run of batches between."""
        group = self.group
        starts = np.cumsum([0, *group.sizes])
        marked = np.searchsorted(starts, positions, side="right") - 1
        cuts = sorted({0, *marked.tolist(), *(marked + 1).tolist(), len(group.sizes)})
        for first, end in itertools.pairwise(cuts):
            start, stop = starts[[first, end]].tolist()
            indices, sizes = group.indices[start:stop], group.sizes[first:end]
            yield FetchTask(BatchGroup(indices, sizes, group.position + start, group.number + first), self.seed)

    def draws(self) -> CounterRng:
        """Gives the random numbers for its samples."""
        start = self.group.position
        return CounterRng(self.seed, np.arange(start, start + len(self.group.indices)))


class Fetcher(abc.ABC, Generic[Read]):
    """Makes the batches of tasks. An error is put down to the batch that caused it, and costs no other."""

    @abc.abstractmethod
    def _read(self, task: FetchTask) -> Read: ...

    @abc.abstractmethod
    def _collate(self, task: FetchTask, read: Read) -> Iterator[Chunk]:
        """Yields the task's batches, and works only as it is advanced."""

    def read(self, task: FetchTask) -> Read | ExceptionWrapper:
        """Does the part that any thread may do."""
        try:
            return self._read(task)
        except Exception as error:
            return ExceptionWrapper(error)

    def collate(self, task: FetchTask, read: Read | ExceptionWrapper) -> Iterator[Chunk]:
        """Does the rest. It belongs on the calling thread or in a worker process, as it may run the user's code."""
        done = 0
        if isinstance(read, ExceptionWrapper):
            failure = read
        else:
            chunks = self._collate(task, read)
            while done < len(task.group.sizes):
                try:
                    chunk = next(chunks)
                except Exception as error:
                    failure = ExceptionWrapper(error)
                    break
                done += len(chunk)
                yield chunk  # Outside the `try`, so that dropping the iterator runs no Python.
                del chunk  # Its memory may serve the next one.
            else:
                return
        if len(task.group.sizes) == 1:
            yield [failure]
            return
        failure.take()
        for single in itertools.islice(task.split(), done, None):
            yield from self.fetch(single)

    def fetch(self, task: FetchTask) -> Iterator[Chunk]:
        """Reads and collates."""
        return self.collate(task, self.read(task))


class Collation(NamedTuple):
    """How samples become a batch, as in LoaderArguments. It is all of those that a worker process needs."""

    collate_fn: Callable[[Any], Any]
    own_collate: bool
    batched: bool


class CpuFetcher(Fetcher[Columns]):
    """Makes batches on the host, with the CPU's kernels and then the user's own steps and `collate_fn`."""

    def __init__(
        self,
        view: DatasetView,
        tree: DatasetTree,
        collation: Collation,
        allocate: Allocate,
        pin: bool = False,
        may_run_ahead: bool = False,
    ) -> None:
        """`may_run_ahead`: per-sample steps may run before their batch is asked for, as in torch's workers."""
        self._view = view
        self._reader = view.reader
        self._rows_of = view.index_map(tree)
        self._collate_fn, self._own_collate, self._batched = collation
        self._allocate = allocate
        self._runs_user_code = self._own_collate or self._reader.plan.runs_python
        self._only_splits = self._batched and not self._runs_user_code
        self._pin = pin and self._only_splits
        self._runs_ahead = may_run_ahead and not self._own_collate

    def _read(self, task: FetchTask) -> Columns:
        group = task.group
        allocate = buffers.pinned if self._pin and len(group.sizes) == 1 else self._allocate
        with torch.inference_mode(False):  # The group's later batches may be taken for training.
            return self._view.gather(self._rows_of(group.indices), task.draws(), allocate)

    def _collate(self, task: FetchTask, read: Columns) -> Iterator[Chunk]:
        if not self._only_splits:
            yield from self._in_python(task, read)
        elif IRREGULAR not in read:
            yield self._reader.batches(read, task.group.sizes)
        else:
            for part in task.split_around(np.array(read[IRREGULAR].positions)):
                start = part.group.position - task.group.position
                columns = slice_of(read, start, start + len(part.group.indices))
                if IRREGULAR in columns:
                    yield from self._in_python(part, columns)
                else:
                    yield self._reader.batches(columns, part.group.sizes)

    def _in_python(self, task: FetchTask, read: Columns) -> Iterator[Chunk]:
        """Makes each batch only as it is taken: the user's code may reuse a buffer, or follow what the loop sets."""
        may_draw = self._runs_user_code or IRREGULAR in read
        together = 1
        if self._runs_ahead:
            together = max(1, tuning.SAMPLES_AHEAD_IN_PYTHON // max(1, *task.group.sizes))
        held = self._view.generators(self._collate_fn) if self._runs_user_code else []
        keeps_generators = may_draw and not get_worker_info()
        singles = task.group.split()
        while some := list(itertools.islice(singles, together)):
            with rng.kept(held) if keeps_generators else contextlib.nullcontext():
                chunk = [self._one_batch(task, single, read, held) for single in some]
            yield chunk

    def _one_batch(self, task: FetchTask, single: BatchGroup, read: Columns, held: list[Any]) -> Any:
        """Makes one of the task's batches in Python. The user's code is not run again after an error."""
        start = single.position - task.group.position
        columns = slice_of(read, start, start + single.sizes[0])
        if self._runs_user_code or IRREGULAR in columns:
            rng.seed_globals(rng.mix(task.seed, single.number), held)
        try:
            if single.is_sample:
                return self._collate_fn(self._reader.samples(columns)[0])
            if not self._batched:
                return self._collate_fn(self._reader.batch(columns))
            if self._own_collate:
                return self._collate_fn(self._reader.samples(columns))
            return self._reader.batch(columns)
        except Exception as error:
            return ExceptionWrapper(error)
