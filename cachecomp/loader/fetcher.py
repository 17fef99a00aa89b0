"""From a run of indices to its batches, in two parts: the gather for any thread, and the user's code."""

import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert, get_worker_info

from cachecomp.batch import buffers
from cachecomp.batch.buffers import Allocate
from cachecomp.batch.reader import Columns
from cachecomp.loader.datasets import DatasetView, Mapping
from cachecomp.loader.index_iterator import BatchGroup
from cachecomp.steps import rng
from cachecomp.steps.counter_rng import CounterRng

_RUN_BYTES = 8 << 20
_RUN_BYTES_IF_PINNED = 1 << 20  # Batches that share a gather are pinned by a copy, so only small ones do.
_RUN_ROWS = 65536
_RUN_ROWS_IN_PYTHON = 256
_AHEAD_IN_PYTHON = 16
LIGHT_ROW = 256  # Handing rows of fewer bytes to a thread costs more than gathering them.


class ExceptionWrapper:
    """Stands in for a batch that could not be made. As with torch, the epoch can go on after it."""

    def __init__(self, error: Exception) -> None:
        self._errors = [error]

    def take(self) -> Exception:
        """Lets go of the error, whose traceback will hold the iterator that holds this."""
        return self._errors.pop()


class FetchTask(NamedTuple):
    run: BatchGroup
    seed: int

    def each(self) -> Iterator["FetchTask"]:
        """A task for each batch."""
        return (FetchTask(run, self.seed) for run in self.run.each())


@dataclass
class BatchFetcher:
    view: DatasetView
    rows_of: Mapping
    collate_fn: Callable[[Any], Any]
    batched: bool  # False for `batch_size=None`.
    allocate: Allocate
    pin: bool

    def __post_init__(self) -> None:
        self.reader = self.view.reader
        self.own_collate = self.collate_fn is not (default_collate if self.batched else default_convert)
        self.may_run_ahead = False  # As torch's workers do.
        self.runs_user_code = self.own_collate or bool(self.reader.per_sample)

    @property
    def row_bytes(self) -> int:
        """Roughly what one sample takes in a batch."""
        total = 0
        for name, field in self.reader.fields.items():
            program = self.reader.programs.get(name)
            pixels = math.prod(program.size) * (field.shape[0] or 1) if program and program.size else field.row_bytes
            total += pixels * (program.lowering.dtype.itemsize if program else 1)
        return max(total, 1)

    @property
    def is_light(self) -> bool:
        return self.row_bytes < LIGHT_ROW and not self.reader.programs

    @property
    def run_rows(self) -> int:
        in_python = self.runs_user_code or not self.batched
        most = _RUN_ROWS_IN_PYTHON * (4 if self.is_light else 1) if in_python else _RUN_ROWS
        return min((_RUN_BYTES_IF_PINNED if self.pin else _RUN_BYTES) // self.row_bytes, most)

    def most_ahead(self, batch_size: int) -> int:
        """Runs that are worth gathering ahead of time."""
        return sys.maxsize

    def gather(self, task: FetchTask) -> Columns | ExceptionWrapper:
        run = task.run
        try:
            places = np.arange(run.place, run.place + len(run.indices)) if self.reader.programs else run.indices
            is_the_batch = len(run.sizes) == 1 and self.batched and not self.runs_user_code
            allocate = buffers.pinned if self.pin and is_the_batch else self.allocate
            with torch.inference_mode(False):  # The run's later batches may be taken for training.
                return self.view.gather(self.rows_of(run.indices), CounterRng(task.seed, places), allocate)
        except Exception as error:
            return ExceptionWrapper(error)

    def finish(self, task: FetchTask, columns: Columns | ExceptionWrapper) -> Iterable[Any]:
        """Only for the calling thread or a worker process: the user's code may draw from the global generators."""
        run = task.run
        if not isinstance(columns, ExceptionWrapper) and self.batched and not self.runs_user_code:
            try:
                return self.reader.batches(columns, run.sizes)
            except Exception as error:
                columns = ExceptionWrapper(error)
        if isinstance(columns, ExceptionWrapper):  # Find out which batches are at fault.
            tasks = list(task.each())
            return [columns] if len(tasks) == 1 else itertools.chain.from_iterable(map(self.make, tasks))
        return self._in_python(task, columns)

    def make(self, task: FetchTask) -> Iterable[Any]:
        return self.finish(task, self.gather(task))

    def _in_python(self, task: FetchTask, columns: Columns) -> Iterator[Any]:
        """Each batch only as it is taken: the user's code may reuse a buffer, or follow what the training loop sets."""
        held = self.view.generators(self.collate_fn) if self.runs_user_code else []
        guarded, runs = self.runs_user_code and not get_worker_info(), task.run.each()
        # Keeping the generators costs as much as a small sample, so steps that may run ahead do so by a few.
        together = _AHEAD_IN_PYTHON // max(1, *task.run.sizes) if self.may_run_ahead and not self.own_collate else 1
        while group := list(itertools.islice(runs, max(1, together))):
            batches = []
            with rng.kept(held) if guarded else contextlib.nullcontext():
                for run in group:
                    if self.runs_user_code:
                        rng.seed_globals(rng.mix(task.seed, run.number), held)
                    rows = slice(run.place - task.run.place, run.place - task.run.place + run.sizes[0])
                    batches.append(self._collated(run, {name: column[rows] for name, column in columns.items()}))
            yield from batches

    def _collated(self, run: BatchGroup, columns: Columns) -> Any:
        try:
            if not self.batched:
                return self.collate_fn(self.reader.samples(columns)[0] if run.single else self.reader.batch(columns))
            return self.collate_fn(self.reader.samples(columns)) if self.own_collate else self.reader.batch(columns)
        except Exception as error:
            return ExceptionWrapper(error)
