"""Deciding where an epoch's batches are made: on the calling thread, on prefetch threads, or in processes."""

import functools
import itertools
import logging
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from cachecomp.batch import buffers
from cachecomp.loader.casting import Cast
from cachecomp.loader.datasets import DatasetView, caches_under, subsets_digest
from cachecomp.loader.fetcher import BatchFetcher, FetchTask
from cachecomp.loader.placement import Placement
from cachecomp.loader.processes import Processes, can_fork, worker_options
from cachecomp.loader.samplers import BlockShuffleSampler, samplers_of
from cachecomp.loader.threads import Prefetcher
from cachecomp.steps.fingerprint import fingerprint

if TYPE_CHECKING:
    from cachecomp.loader.dataloader import DataLoader

_log = logging.getLogger(__name__)
_WORTH_A_PROCESS = 2.5e-3  # Seconds of Python for a batch; sending one between processes costs about as much.


class AutomaticWorkers(int):
    """A `num_workers` that the user left to us. It stays marked so when Lightning passes it to a new loader."""


class EpochRunner:
    """What a loader keeps from epoch to epoch."""

    def __init__(self) -> None:
        self.placement = Placement()
        self.init_matters = False  # Whether `worker_init_fn` fails or changes the dataset, so that workers must load.
        self.unordered = False  # Whether this epoch's batches may overtake each other.
        self._view: DatasetView | None = None
        self._buffers = buffers.BufferPool(max_free=0)
        self._persistent: tuple[Any, Processes] | None = None  # What they were started with, and the workers.
        self._slow_python: bool | None = None
        self._initialised: Any = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return EpochRunner, ()

    def fetcher(self, loader: "DataLoader", cast: Cast, pin: bool) -> BatchFetcher | None:
        """None for a dataset that is not made of caches."""
        if not (caches := caches_under(loader.dataset)):
            return None
        if self._view is None or self._view.cast != cast or not self._view.is_current(caches):
            self._view = DatasetView(caches, cast)
            self._persistent = self._slow_python = None
        if not self._view.can_mix:
            return None
        if loader.dataset is caches[0]:  # Through a Subset, neighbouring indices need not be neighbouring rows.
            sampler = samplers_of(loader)[-1]
            self._view.reader.ahead.block_size = sampler.block_size if isinstance(sampler, BlockShuffleSampler) else 1
        max_free = (_ahead(loader) + 3) * len(self._view.reader.fields)
        if self._buffers.max_free != max_free:
            self._buffers = buffers.BufferPool(max_free)
        rows_of, batched = self._view.rows_of(loader.dataset), loader.batch_sampler is not None
        return BatchFetcher(self._view, rows_of, loader._collate, batched, self._buffers.allocate, pin)

    def try_worker_init_fn(self, loader: "DataLoader", fetcher: BatchFetcher, seed: int) -> None:
        """Runs `worker_init_fn` in short-lived processes, where threads would otherwise do all the work.

        On a thread it would reseed the caller's generators. Most only set seeds, which no kernel reads.
        """
        if not (loader.worker_init_fn and loader.num_workers) or fetcher.runs_user_code:
            self.init_matters, self._initialised = False, None
            return
        known = self._initialised == (loader.worker_init_fn, fetcher.view, loader.num_workers)
        if not (known and (self.init_matters or loader.persistent_workers)):
            options = worker_options(loader) | {"persistent_workers": False, "in_order": True}
            self.init_matters = Processes(loader.dataset, fetcher, False, options).init_matters(seed)
            self._initialised = loader.worker_init_fn, fetcher.view, loader.num_workers

    def start(
        self, loader: "DataLoader", fetcher: BatchFetcher, tasks: Iterator[FetchTask], seed: int, pin: bool
    ) -> Iterator[Any]:
        """The epoch's batches. With workers, work on them begins at once."""
        self.unordered = False
        if loader.num_workers == 0:
            return itertools.chain.from_iterable(map(fetcher.make, tasks))
        fetcher.may_run_ahead = True
        # Pixels that a kernel has finished would only be slowed by a trip between processes.
        finished = any(program.leaf.dtype != "uint8" for program in fetcher.reader.programs.values())
        light_steps = finished and not any(pipeline.primary for pipeline, _ in fetcher.reader.per_sample)
        in_python = bool(fetcher.reader.per_sample) and not light_steps
        if not _is_automatic(loader):
            sees_init = loader.worker_init_fn is not None and fetcher.runs_user_code
            if in_python or fetcher.own_collate or sees_init or self.init_matters:
                self.unordered = not loader.in_order
                return self._processes(loader, fetcher, pin).batches(tasks, seed)
        elif in_python and loader.num_workers > 1 and can_fork():
            first, tasks = self._time_first(fetcher, tasks) if self._slow_python is None else ([], tasks)
            if self._slow_python:
                fallback = functools.partial(self._without_processes, loader, fetcher)
                rest = self._processes(loader, fetcher, pin).batches_or_else(tasks, seed, fallback)
                return itertools.chain(first, rest)
            return itertools.chain(first, _on_threads(loader, fetcher, tasks))
        return _on_threads(loader, fetcher, tasks)

    def _without_processes(
        self, loader: "DataLoader", fetcher: BatchFetcher, tasks: Iterator[FetchTask]
    ) -> Iterator[Any]:
        """Goes on without the processes that we chose and that failed, in later epochs too."""
        _log.warning("The loader's worker processes failed, perhaps as /dev/shm is full. It goes on without them.")
        self._persistent, self._slow_python = None, False
        return _on_threads(loader, fetcher, tasks)

    def _time_first(self, fetcher: BatchFetcher, tasks: Iterator[FetchTask]) -> tuple[list[Any], Iterator[FetchTask]]:
        """Make the first batches here. Returns them, and the tasks that remain."""
        batches: list[Any] = []
        for task in tasks:
            rest, seconds = task.each(), []
            for each in rest:  # The very first may pay for imports, so a slow one gets a second chance.
                columns = fetcher.gather(each)
                started = time.perf_counter()
                batches += fetcher.finish(each, columns)
                seconds.append(time.perf_counter() - started)
                if len(seconds) == 2:
                    break
            self._slow_python = min(seconds) > _WORTH_A_PROCESS
            return batches, itertools.chain(rest, tasks)
        return batches, tasks

    def _processes(self, loader: "DataLoader", fetcher: BatchFetcher, pin: bool) -> Processes:
        """New workers, or the persistent ones for as long as their copies of the steps and options are current."""
        options = worker_options(loader)
        if not loader.persistent_workers:
            return Processes(loader.dataset, fetcher, pin, options)
        given = options, pin, fetcher.collate_fn, subsets_digest(loader.dataset), _state_of(fetcher.view.own_steps)
        if self._persistent is None or self._persistent[0] != given:
            self._persistent = given, Processes(loader.dataset, fetcher, pin, options)
        return self._persistent[1]


def _state_of(steps: list[Any]) -> object:
    try:
        return fingerprint(steps)
    except RecursionError:  # What cannot be compared counts as edited.
        return object()


def _is_automatic(loader: "DataLoader") -> bool:
    """Whether nothing about workers was asked for, so that we may choose."""
    asked = loader.timeout or loader.multiprocessing_context or loader.worker_init_fn or not loader.in_order
    return isinstance(loader.num_workers, AutomaticWorkers) and not asked


def _ahead(loader: "DataLoader") -> int:
    return (loader.prefetch_factor or 0) * loader.num_workers


def _on_threads(loader: "DataLoader", fetcher: BatchFetcher, tasks: Iterator[FetchTask]) -> Iterator[Any]:
    if fetcher.is_light and not loader.timeout:
        first = list(itertools.islice(tasks, 1))  # The sampler draws now, as it does for torch's workers.
        return itertools.chain.from_iterable(map(fetcher.make, itertools.chain(first, tasks)))
    ahead = min(_ahead(loader), fetcher.most_ahead(getattr(loader.batch_sampler, "batch_size", 1)))
    gathered = Prefetcher(fetcher.gather, tasks, loader.num_workers, ahead, loader.timeout)
    return itertools.chain.from_iterable(itertools.starmap(fetcher.finish, gathered))
