"""Running an epoch's tasks where its plan says: on the calling thread, on threads, or in processes."""

import dataclasses
import functools
import itertools
import logging
import time
from collections.abc import Iterator
from typing import Any

from cachecomp.batch.buffers import BufferPool
from cachecomp.loader.cuda_fetcher import CudaFetcher, MixedFetcher
from cachecomp.loader.executor_choice import Findings, choose_executor
from cachecomp.loader.fetcher import Chunk, Collation, CpuFetcher, Fetcher, FetchTask
from cachecomp.loader.plan import CachePlan, ExecutorChoice
from cachecomp.loader.processes import Processes, worker_options
from cachecomp.loader.threads import Prefetcher
from cachecomp.steps.fingerprint import fingerprint

_log = logging.getLogger(__name__)


class Executors:
    """Maps tasks to their batches, in order. It keeps a loader's buffers, persistent workers and findings."""

    def __init__(self) -> None:
        self.findings = Findings()
        self._buffers = BufferPool(max_free=0)
        self._persistent: tuple[Any, Processes] | None = None  # What they were started with, and the workers.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Executors, ()

    def map(self, plan: CachePlan, tasks: Iterator[FetchTask], seed: int) -> Iterator[Chunk]:
        """Reads and collates the tasks. With workers, work on them begins at once."""
        if self.findings.view is not plan.view:
            self.findings = Findings(plan.view)
            self._persistent = None
        return self._map(plan, plan.executor, tasks, seed)

    def try_worker_init_fn(self, plan: CachePlan, seed: int) -> None:
        """Runs `worker_init_fn` in short-lived processes, and notes whether it failed or changed the dataset there."""
        arguments = plan.arguments
        options = worker_options(arguments) | {"persistent_workers": False, "in_order": True}
        matters = Processes(plan.tree, plan.view, _collation(plan), options).init_matters(seed)
        tried_with = arguments.worker_init_fn, arguments.num_workers
        self._note(plan, init_tried_with=tried_with, init_matters=matters)

    def _map(self, plan: CachePlan, choice: ExecutorChoice, tasks: Iterator[FetchTask], seed: int) -> Iterator[Chunk]:
        _log.info("Executor: %s, because %s.", *choice)
        if choice.name == "timed":
            first, tasks = self._time_first_batches(plan, tasks)
            return itertools.chain(first, self._map(plan, self._choose_again(plan), tasks, seed)) if first else iter(())
        if choice.name == "process":
            if not plan.arguments.workers_are_automatic:
                return self._processes(plan).map(tasks, seed)
            return self._processes(plan).map_or_else(tasks, seed, functools.partial(self._fall_back, plan, seed))
        fetcher = self._fetcher(plan)
        if choice.name == "thread":
            reads = Prefetcher(fetcher.read, tasks, plan.arguments.num_workers, plan.prefetch, plan.arguments.timeout)
            return itertools.chain.from_iterable(itertools.starmap(fetcher.collate, reads))
        if plan.arguments.num_workers:  # The sampler draws now, as it does for torch's workers.
            tasks = itertools.chain(list(itertools.islice(tasks, 1)), tasks)
        return itertools.chain.from_iterable(map(fetcher.fetch, tasks))

    def _fetcher(self, plan: CachePlan) -> Fetcher[Any]:
        if not plan.gpu_backend:
            return self._cpu_fetcher(plan)
        rows_of, irregular = plan.view.index_map(plan.tree), plan.view.reader.irregular
        fetcher = CudaFetcher(plan.gpu_backend, rows_of, plan.rows_per_launch)
        return MixedFetcher(fetcher, self._cpu_fetcher(plan), rows_of, irregular.mask) if irregular else fetcher

    def _cpu_fetcher(self, plan: CachePlan) -> CpuFetcher:
        max_free = (plan.prefetch + 3) * len(plan.view.reader.plan.outputs)
        if self._buffers.max_free != max_free:
            self._buffers = BufferPool(max_free)
        may_run_ahead = plan.arguments.num_workers > 0
        return CpuFetcher(plan.view, plan.tree, _collation(plan), self._buffers.allocate, plan.pin, may_run_ahead)

    def _processes(self, plan: CachePlan) -> Processes:
        """Gives new workers, or the persistent ones while their copies of the steps and options are current."""
        arguments = plan.arguments
        options = worker_options(arguments) | {"pin_memory": plan.pin or bool(plan.cuda and arguments.pin_memory)}
        if not arguments.persistent_workers:
            return Processes(plan.tree, plan.view, _collation(plan), options)
        given = options, plan.view, arguments.collate_fn, plan.tree.subsets_digest(), _state_of(plan.view.own_steps)
        if self._persistent is None or self._persistent[0] != given:
            self._persistent = given, Processes(plan.tree, plan.view, _collation(plan), options)
        return self._persistent[1]

    def _time_first_batches(
        self, plan: CachePlan, tasks: Iterator[FetchTask]
    ) -> tuple[list[Chunk], Iterator[FetchTask]]:
        """Makes the first batches here and notes their time in Python. Returns them, and the tasks that remain."""
        task = next(tasks, None)
        if task is None:
            return [], tasks
        fetcher = self._fetcher(plan)
        singles = task.split()
        chunks: list[Chunk] = []
        seconds = []
        for single in itertools.islice(singles, 2):  # The very first may pay for imports.
            read = fetcher.read(single)
            started = time.perf_counter()
            chunks += fetcher.collate(single, read)
            seconds.append(time.perf_counter() - started)
        self._note(plan, python_seconds=min(seconds))
        return chunks, itertools.chain(singles, tasks)

    def _fall_back(self, plan: CachePlan, seed: int, tasks: Iterator[FetchTask]) -> Iterator[Chunk]:
        """Goes on without the processes that we chose and that failed, in later epochs too."""
        _log.warning("The loader's worker processes failed, perhaps as /dev/shm is full. It goes on without them.")
        self._persistent = None
        self._note(plan, processes_failed=True)
        return self._map(plan, self._choose_again(plan), tasks, seed)

    def _note(self, plan: CachePlan, **found: Any) -> None:
        self.findings = dataclasses.replace(self.findings.about(plan.view), **found)

    def _choose_again(self, plan: CachePlan) -> ExecutorChoice:
        return choose_executor(plan.arguments, plan.view.reader.plan, self.findings, plan.light_rows)


def _collation(plan: CachePlan) -> Collation:
    arguments = plan.arguments
    return Collation(arguments.collate_fn, arguments.own_collate, arguments.batched)


def _state_of(steps: list[Any]) -> object:
    """Gives a value that changes when the steps are edited."""
    try:
        return fingerprint(steps)
    except RecursionError:  # What cannot be compared counts as edited.
        return object()
