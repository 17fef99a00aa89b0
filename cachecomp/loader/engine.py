"""Deciding where an epoch's batches are made: on the calling thread, on prefetch threads, or in processes."""

import functools
import itertools
import logging
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from cachecomp.batch import buffers
from cachecomp.loader.casting import Cast
from cachecomp.loader.maker import Maker, Task
from cachecomp.loader.placement import Placement
from cachecomp.loader.processes import Processes, can_fork, worker_options
from cachecomp.loader.samplers import BlockShuffleSampler, samplers_of
from cachecomp.loader.selection import Selection, caches_under, subsets_digest
from cachecomp.loader.threads import Prefetcher
from cachecomp.steps.fingerprint import fingerprint

if TYPE_CHECKING:
    from cachecomp.loader.dataloader import DataLoader

_log = logging.getLogger(__name__)
_WORTH_A_PROCESS = 2.5e-3  # Seconds of Python for a batch; sending one between processes costs about as much.


class AutomaticWorkers(int):
    """A `num_workers` that the user left to us. It stays marked so when Lightning passes it to a new loader."""


class Engine:
    """What a loader keeps from epoch to epoch."""

    def __init__(self) -> None:
        self.placement = Placement()
        self.init_matters = False  # Whether `worker_init_fn` fails or changes the dataset, so that workers must load.
        self.unordered = False  # Whether this epoch's batches may overtake each other.
        self._selection: Selection | None = None
        self._buffers = buffers.Buffers(spare=0)
        self._persistent: tuple[Any, Processes] | None = None  # What they were started with, and the workers.
        self._slow_python: bool | None = None
        self._initialised: Any = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Engine, ()

    def maker(self, loader: "DataLoader", cast: Cast, pin: bool) -> Maker | None:
        """None for a dataset that is not made of caches."""
        if not (caches := caches_under(loader.dataset)):
            return None
        if self._selection is None or self._selection.cast != cast or not self._selection.is_current(caches):
            self._selection = Selection(caches, cast)
            self._persistent = self._slow_python = None
        if not self._selection.can_mix:
            return None
        if loader.dataset is caches[0]:  # Through a Subset, neighbouring indices need not be neighbouring rows.
            sampler = samplers_of(loader)[-1]
            self._selection.reader.ahead.block_size = (
                sampler.block_size if isinstance(sampler, BlockShuffleSampler) else 1
            )
        spare = (_ahead(loader) + 3) * len(self._selection.reader.fields)
        if self._buffers.spare != spare:
            self._buffers = buffers.Buffers(spare)
        rows_of, batched = self._selection.rows_of(loader.dataset), loader.batch_sampler is not None
        return Maker(self._selection, rows_of, loader._collate, batched, self._buffers.allocate, pin)

    def try_worker_init_fn(self, loader: "DataLoader", maker: Maker, seed: int) -> None:
        """Runs `worker_init_fn` in short-lived processes, where threads would otherwise do all the work.

        On a thread it would reseed the caller's generators. Most only set seeds, which no kernel reads.
        """
        if not (loader.worker_init_fn and loader.num_workers) or maker.runs_user_code:
            self.init_matters, self._initialised = False, None
            return
        known = self._initialised == (loader.worker_init_fn, maker.selection, loader.num_workers)
        if not (known and (self.init_matters or loader.persistent_workers)):
            options = worker_options(loader) | {"persistent_workers": False, "in_order": True}
            self.init_matters = Processes(loader.dataset, maker, False, options).init_matters(seed)
            self._initialised = loader.worker_init_fn, maker.selection, loader.num_workers

    def start(self, loader: "DataLoader", maker: Maker, tasks: Iterator[Task], seed: int, pin: bool) -> Iterator[Any]:
        """The epoch's batches. With workers, work on them begins at once."""
        self.unordered = False
        if loader.num_workers == 0:
            return itertools.chain.from_iterable(map(maker.make, tasks))
        maker.may_run_ahead = True
        # Pixels that a kernel has finished would only be slowed by a trip between processes.
        finished = any(program.leaf.dtype != "uint8" for program in maker.reader.programs.values())
        light_steps = finished and not any(pipeline.primary for pipeline, _ in maker.reader.per_sample)
        in_python = bool(maker.reader.per_sample) and not light_steps
        if not _is_automatic(loader):
            sees_init = loader.worker_init_fn is not None and maker.runs_user_code
            if in_python or maker.own_collate or sees_init or self.init_matters:
                self.unordered = not loader.in_order
                return self._processes(loader, maker, pin).batches(tasks, seed)
        elif in_python and loader.num_workers > 1 and can_fork():
            first, tasks = self._time_first(maker, tasks) if self._slow_python is None else ([], tasks)
            if self._slow_python:
                fallback = functools.partial(self._without_processes, loader, maker)
                rest = self._processes(loader, maker, pin).batches_or_else(tasks, seed, fallback)
                return itertools.chain(first, rest)
            return itertools.chain(first, _on_threads(loader, maker, tasks))
        return _on_threads(loader, maker, tasks)

    def _without_processes(self, loader: "DataLoader", maker: Maker, tasks: Iterator[Task]) -> Iterator[Any]:
        """Goes on without the processes that we chose and that failed, in later epochs too."""
        _log.warning("The loader's worker processes failed, perhaps as /dev/shm is full. It goes on without them.")
        self._persistent, self._slow_python = None, False
        return _on_threads(loader, maker, tasks)

    def _time_first(self, maker: Maker, tasks: Iterator[Task]) -> tuple[list[Any], Iterator[Task]]:
        """Make the first batches here. Returns them, and the tasks that remain."""
        batches: list[Any] = []
        for task in tasks:
            rest, seconds = task.each(), []
            for each in rest:  # The very first may pay for imports, so a slow one gets a second chance.
                columns = maker.gather(each)
                started = time.perf_counter()
                batches += maker.finish(each, columns)
                seconds.append(time.perf_counter() - started)
                if len(seconds) == 2:
                    break
            self._slow_python = min(seconds) > _WORTH_A_PROCESS
            return batches, itertools.chain(rest, tasks)
        return batches, tasks

    def _processes(self, loader: "DataLoader", maker: Maker, pin: bool) -> Processes:
        """New workers, or the persistent ones for as long as their copies of the steps and options are current."""
        options = worker_options(loader)
        if not loader.persistent_workers:
            return Processes(loader.dataset, maker, pin, options)
        given = options, pin, maker.collate_fn, subsets_digest(loader.dataset), _state_of(maker.selection.own_steps)
        if self._persistent is None or self._persistent[0] != given:
            self._persistent = given, Processes(loader.dataset, maker, pin, options)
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


def _on_threads(loader: "DataLoader", maker: Maker, tasks: Iterator[Task]) -> Iterator[Any]:
    if maker.is_light and not loader.timeout:
        first = list(itertools.islice(tasks, 1))  # The sampler draws now, as it does for torch's workers.
        return itertools.chain.from_iterable(map(maker.make, itertools.chain(first, tasks)))
    ahead = min(_ahead(loader), maker.most_ahead(getattr(loader.batch_sampler, "batch_size", 1)))
    gathered = Prefetcher(maker.gather, tasks, loader.num_workers, ahead, loader.timeout)
    return itertools.chain.from_iterable(itertools.starmap(maker.finish, gathered))
