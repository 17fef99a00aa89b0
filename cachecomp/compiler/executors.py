"""Runs shard tasks: on the calling thread, on threads, in fresh processes, or on the user's executor."""

import collections
import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Literal

from cachecomp import tuning
from cachecomp.compiler.dispatch import ProcessDispatcher, ThreadDispatcher, WorkersDiffer
from cachecomp.compiler.environment import UnfitWorker
from cachecomp.compiler.options import BuildOptions
from cachecomp.compiler.shard_group import ShardGroup
from cachecomp.compiler.task import Job, ShardTask, follow_parent, run_task
from cachecomp.errors import CacheError, import_extra
from cachecomp.machine import cores

ExecutorKind = Literal["inline", "threads", "processes", "given"]
OnDone = Callable[[ShardTask, ShardGroup], None]
_log = logging.getLogger(__name__)


def run_tasks(
    job: Job,
    tasks: Sequence[ShardTask],
    row_seconds: float,
    options: BuildOptions,
    on_done: OnDone,
    say: Callable[[str], None],
) -> ExecutorKind:
    """Run the tasks where they are done soonest, and return where that was. `on_done` is called on this thread."""
    queue = collections.deque(tasks)
    count = min(cores() if options.workers is None else options.workers, len(tasks))
    seconds = row_seconds * sum(len(task.items) - len(task.copies) for task in tasks)
    kind, reason = _choose(job, options, count, row_seconds, seconds)
    if kind == "processes" and not options.workers and not job.encoder.reader.applies_steps and seconds < len(tasks):
        # A few first rows overstate the cost of quick ones, so time a whole task before paying for torch's import.
        started, first = time.perf_counter(), queue.popleft()
        on_done(first, run_task(job, first))
        kind, reason = _choose(job, options, count, row_seconds, (time.perf_counter() - started) * len(queue))
    _log.info("%d shard tasks run %s: %s", len(queue), kind, reason)
    if job.environment.pillow.patches and kind != "given" and (options.executor or (kind == "inline" and count > 1)):
        say(f"  building in this process: {reason}")

    try:
        _run_elsewhere(kind, job, queue, count, options.executor, on_done, say)
    except (UnfitWorker, WorkersDiffer) as error:
        if kind == "given" and isinstance(error, UnfitWorker):
            raise
        say(f"  building in this process: {error}")
        kind = "inline"
    for task in queue:
        on_done(task, run_task(job, task))
    return kind


def _run_elsewhere(
    kind: ExecutorKind,
    job: Job,
    queue: collections.deque[ShardTask],
    count: int,
    given: futures.Executor | None,
    on_done: OnDone,
    say: Callable[[str], None],
) -> None:
    """Run the queue's tasks on threads, in processes or on the given executor. For "inline" it leaves them queued."""
    if kind == "given" and given:
        job = dataclasses.replace(job, encoder=dataclasses.replace(job.encoder, shares_process=True))
        has_threads = isinstance(given, futures.ThreadPoolExecutor)
        _drain(given, ThreadDispatcher(job) if has_threads else ProcessDispatcher(job, say), queue, len(queue), on_done)
    elif kind == "threads":
        if job.encoder.own_code:
            job = dataclasses.replace(job, encoder=dataclasses.replace(job.encoder, shares_process=True))
        with futures.ThreadPoolExecutor(count) as threads:
            _drain(threads, ThreadDispatcher(job), queue, 2 * count, on_done)
    elif kind == "processes":
        # They have this interpreter's packages, so they need not look up the versions.
        job = dataclasses.replace(job, environment=dataclasses.replace(job.environment, versions={}))
        helps = not job.encoder.own_code  # This process works too, unless the user's code might take it down.
        with _processes(count - 1 if helps else count) as pool:
            _drain(pool, ProcessDispatcher(job, say), queue, 2 * count, on_done, helps)


def _choose(
    job: Job, options: BuildOptions, count: int, row_seconds: float, seconds: float
) -> tuple[ExecutorKind, str]:
    """Choose an executor for `seconds` of work on `count` cores, and give the reason."""
    own_code, patches = bool(job.encoder.own_code), job.environment.pillow.patches
    if options.executor and (not patches or isinstance(options.executor, futures.ThreadPoolExecutor)):
        return "given", "an executor was given"
    if job.encoder.batch_size:
        if count > 1 and job.encoder.can_feed_device_from_threads:
            return "threads", "they decode while the device runs the one copy of the model"
        return "inline", "each process would load the model"
    if patches:
        reason = f"{'.'.join(next(iter(patches)))} is patched here, and would not be in other processes"
        return "inline" if own_code or count < 2 else "threads", reason
    if count < 2:
        return "inline", "there is one core or one task"
    releases_gil = row_seconds >= tuning.THREADED_ROW_SECONDS and count <= tuning.MOST_BUILD_THREADS
    if not own_code and (releases_gil or not seconds):
        return "threads", "decoding and copying release the GIL"
    if options.workers:
        return "processes", "workers were asked for, and threads would queue for the GIL"
    needs_torch = not job.encoder.reader.applies_steps
    if seconds > (tuning.WORTH_TORCH_PROCESSES_SECONDS if needs_torch else tuning.WORTH_LIGHT_PROCESSES_SECONDS):
        return "processes", "the work is worth starting them, and threads would queue for the GIL"
    return "inline", "starting processes would take longer than the work"


def _drain(
    executor: futures.Executor,
    dispatcher: ThreadDispatcher,
    queue: collections.deque[ShardTask],
    window: int,
    on_done: OnDone,
    helps: bool = False,
) -> None:
    """Keep up to `window` tasks submitted until all are done. After an error, the undone ones are in the queue again.

    With `helps`, this thread takes tasks too.
    """
    pending: dict[futures.Future[ShardGroup], ShardTask] = {}
    workers = window // 2 - 1  # Besides this thread.
    try:
        while queue or pending:
            # Towards the end, submit fewer, to leave this thread its share.
            while queue and len(pending) < (min(window, workers * len(queue)) if helps else window):
                task = queue.popleft()
                pending[dispatcher.submit(executor, task)] = task
            if helps and queue:
                task = queue.popleft()
                on_done(task, run_task(dispatcher.job, task))
            timeout = 0 if helps and queue else None
            for future in futures.wait(pending, timeout, futures.FIRST_COMPLETED).done:
                group = dispatcher.result(future, pending[future])
                on_done(pending.pop(future), group)
    except futures.BrokenExecutor as error:
        raise CacheError(
            "A worker died, killed or out of memory. The finished shards are kept: build again to resume, "
            "with fewer workers if memory ran out."
        ) from error
    finally:
        for future in pending:
            future.cancel()
        queue.extendleft(pending.values())


@contextlib.contextmanager
def _processes(count: int) -> Iterator[futures.Executor]:
    """Start fresh interpreters that do not run the user's `__main__`. A fork would hang once torch has used threads."""
    import loky

    variables = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    variables["OMP_WAIT_POLICY"] = "PASSIVE"  # Tasks give torch the caller's number of threads, which must not spin.
    pool = loky.ProcessPoolExecutor(count, initializer=follow_parent, initargs=(os.getpid(),), env=variables)
    try:
        yield pool
    finally:
        pool.shutdown(kill_workers=True)


@contextlib.contextmanager
def dask_executor(address: str) -> Iterator[futures.Executor]:
    """Connect to a Dask scheduler, and give an executor for its workers."""
    distributed = import_extra("distributed", "dask", "--scheduler")
    try:
        client = distributed.Client(address, timeout=15, set_as_default=False)
    except (OSError, ValueError) as error:
        raise CacheError(
            f"No Dask scheduler answers at {address} ({error}). Start one, or check the address."
        ) from None
    with client:
        try:
            yield client.get_executor(pure=False)
        except (distributed.KilledWorker, futures.CancelledError) as error:
            raise CacheError(f"The cluster gave up on a shard: {error!r}. Build again to resume.") from None
