"""Running shard tasks: on this thread, on threads, in fresh processes, or on the user's executor."""

import collections
import contextlib
import os
import shutil
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from pathlib import Path

from cachecomp.compiler.dependencies import changed
from cachecomp.compiler.encode import LoadFailed, StepFailed, name_of
from cachecomp.compiler.environment import UnfitWorker
from cachecomp.compiler.recorder import Recorder
from cachecomp.compiler.task import Job, ShardGroup, ShardTask, run_sent_task, run_task
from cachecomp.errors import CacheError, import_extra
from cachecomp.machine import cores
from cachecomp.steps.packages import release_of

# Seconds of work from which it pays to start workers that import only numpy and a decoder, or torch as well.
_WORTH_LIGHT_PROCESSES = 0.6
_WORTH_TORCH_PROCESSES = 5.0
_THREADED_ROW = 300e-6  # Seconds. On quicker rows, or with more threads, threads would queue for the GIL.
_MOST_THREADS = 8
Done = Callable[[ShardTask, ShardGroup], None]


def run_tasks(
    job: Job,
    tasks: Sequence[ShardTask],
    row_seconds: float,
    workers: int | None,
    executor: futures.Executor | None,
    done: Done,
    say: Callable[[str], None],
) -> None:
    queue = collections.deque(tasks)
    seconds = row_seconds * sum(len(task.items) - len(task.copies) for task in tasks)
    count = min(cores() if workers is None else workers, len(tasks))
    own_code, light = bool(job.producer.own_code), job.producer.fused is not None
    if isinstance(executor, futures.ThreadPoolExecutor):
        job.producer.shares_process = True
        return _drain(executor, _Local(job), queue, len(tasks), done)
    patched = job.environment.pillow.patches
    if patched and (executor or (own_code and count > 1)):
        say(f"  building in this process: {'.'.join(next(iter(patched)))} is patched here, and would not be in others")
    elif executor is not None:
        job.producer.shares_process = True
        return _drain(executor, _Sent(job, say), queue, len(tasks), done)
    suits_threads = patched or not seconds or (row_seconds >= _THREADED_ROW and count <= _MOST_THREADS)
    if count > 1 and not own_code and suits_threads:
        with futures.ThreadPoolExecutor(count) as threads:
            return _drain(threads, _Local(job), queue, 2 * count, done)
    if patched:
        count = 1
    if not workers and not light and _WORTH_TORCH_PROCESSES < seconds < len(tasks):
        # A few first rows overstate the cost of quick ones, so time a whole task before paying for torch's import.
        started = time.perf_counter()
        done(tasks[0], run_task(job, queue.popleft()))
        seconds = (time.perf_counter() - started) * len(queue)
    if count > 1 and (workers or seconds > (_WORTH_LIGHT_PROCESSES if light else _WORTH_TORCH_PROCESSES)):
        try:
            # This process works too, unless the user's code might take it down.
            with _processes(count if own_code else count - 1) as pool:
                return _drain(pool, _Sent(job, say), queue, 2 * count, done, None if own_code else job)
        except UnfitWorker as error:
            say(f"  building in one process. {error}")
    while queue:
        task = queue.popleft()
        done(task, run_task(job, task))


class _Local:
    """Hands tasks to threads of this process."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def submit(self, executor: futures.Executor, task: ShardTask) -> futures.Future[ShardGroup]:
        return executor.submit(run_task, self.job, task)

    def result(self, future: futures.Future[ShardGroup], task: ShardTask) -> ShardGroup:
        return future.result()


class _Sent(_Local):
    """Hands tasks to other processes, and does a task again here if its worker fared otherwise than we would."""

    def __init__(self, job: Job, say: Callable[[str], None]) -> None:
        super().__init__(job)
        self._file, self._say, self._has_told = _write(job), say, False
        self._variables = {each.name: os.environ.get(each.name) for each in job.dependencies if each.kind == "variable"}

    def submit(self, executor: futures.Executor, task: ShardTask) -> futures.Future[ShardGroup]:
        return executor.submit(run_sent_task, self._file, dict(self._variables), task)

    def result(self, future: futures.Future[ShardGroup], task: ShardTask) -> ShardGroup:
        try:
            piece = future.result()
        except (LoadFailed, StepFailed) as error:
            return self._redo(task, f"a worker failed where this process does not ({error})")
        if difference := self._difference(piece, task):
            piece_folders = {Path(part.path).parent for part in piece.parts}
            for folder in piece_folders:
                shutil.rmtree(folder, ignore_errors=True)
            return self._redo(task, difference)
        return piece

    def _difference(self, piece: ShardGroup, task: ShardTask) -> str | None:
        if others := changed(set(piece.dependencies) - self.job.dependencies):
            self._variables |= {each.name: os.environ.get(each.name) for each in others if each.kind == "variable"}
            return f"a worker sees another {others[0]}"
        for number, item in enumerate(task.items if piece.faults else ()):
            was_skipped = piece.seen_keys[16 * number : 16 * number + 16].hex() in piece.faults
            if was_skipped and all(row.fault is None for row in self.job.producer.rows([item], Recorder())):
                return f"a worker cannot load {name_of(item)}"
        return None

    def _redo(self, task: ShardTask, reason: str) -> ShardGroup:
        piece = run_task(self.job, task)
        if not self._has_told:
            self._say(f"  making some shards in this process: {reason}")
            self._has_told = True
        return piece


def _drain(
    executor: futures.Executor,
    sender: _Local,
    queue: collections.deque[ShardTask],
    window: int,
    done: Done,
    own_job: Job | None = None,
) -> None:
    """Tasks that are not done go back into the queue."""
    pending: dict[futures.Future[ShardGroup], ShardTask] = {}
    try:
        while queue or pending:
            # Towards the end, leave this process its share.
            while queue and len(pending) < min(window, (window // 2 - 1) * len(queue) if own_job else window):
                task = queue.popleft()
                pending[sender.submit(executor, task)] = task
            if own_job and queue:
                task = queue.popleft()
                done(task, run_task(own_job, task))
            for future in futures.wait(pending, 0 if own_job and queue else None, futures.FIRST_COMPLETED).done:
                piece = sender.result(future, pending[future])
                done(pending.pop(future), piece)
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
    """Fresh interpreters that do not run the user's `__main__`: a fork would hang once torch has used its threads."""
    import loky

    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    one_thread["OMP_WAIT_POLICY"] = "PASSIVE"  # Tasks give torch the caller's number of threads, which must not spin.
    pool = loky.ProcessPoolExecutor(count, initializer=_follow_parent, initargs=(os.getpid(),), env=one_thread)
    try:
        yield pool
    finally:
        pool.shutdown(kill_workers=True)


@contextlib.contextmanager
def dask_executor(address: str) -> Iterator[futures.Executor]:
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


def _follow_parent(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent ends its workers.
    threading.Thread(target=watch, daemon=True).start()


def _write(job: Job) -> str:
    """The user's own modules go by value: what runs must be what was fingerprinted, not what is on disk by now."""
    import cloudpickle

    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name == getattr(module, "__name__", None) and name not in registered
        if str(vars(module).get("__file__")).endswith(".py") and not release_of(name)
    ]
    path = Path(job.staging, f"job-{uuid.uuid4().hex}")
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        data = cloudpickle.dumps(job)
    except Exception as error:
        raise UnfitWorker(f"The dataset or a cached step cannot be sent to workers: {error!r}.") from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    path.write_bytes(data)
    return os.fspath(path)
