"""Hands a job's tasks to an executor, and takes their results."""

import os
import random
import shutil
import sys
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Executor, Future

from cachecomp import tuning
from cachecomp.compiler.dependencies import Dependency, changed, value_of
from cachecomp.compiler.encode import LoadFailed, StepFailed
from cachecomp.compiler.environment import UnfitWorker
from cachecomp.compiler.recorder import Recorder
from cachecomp.compiler.rows import name_of
from cachecomp.compiler.shard_group import ShardGroup
from cachecomp.compiler.spot_check import is_stored
from cachecomp.compiler.task import Job, ShardTask, run_sent_task, run_task
from cachecomp.errors import CacheError
from cachecomp.steps.packages import release_of


class WorkersDiffer(CacheError):
    """A worker made a row otherwise than this process does, so no worker's rows can be trusted."""


class ThreadDispatcher:
    """For threads of this process, which share the job as it is."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._started, self._checking_seconds = time.monotonic(), 0.0

    def submit(self, executor: Executor, task: ShardTask) -> Future[ShardGroup]:
        return executor.submit(run_task, self.job, task)

    def result(self, future: Future[ShardGroup], task: ShardTask) -> ShardGroup:
        return self._checked(future.result(), task)

    def _checked(self, group: ShardGroup, task: ShardTask) -> ShardGroup:
        """Make one of the group's rows again here, and compare. The user's code can depend on any state at all."""
        started = time.monotonic()
        has_time = self._checking_seconds <= tuning.WORKER_CHECK_SHARE * (started - self._started)
        made = [place for place in range(len(task.items)) if place not in task.copies]
        if self.job.encoder.own_code and has_time and made and not group.faults:
            place = random.SystemRandom().choice(made)
            if not is_stored(self.job.encoder.row(task.items[place], Recorder()), group, place):
                shutil.rmtree(self.job.staging / group.id, ignore_errors=True)
                raise WorkersDiffer(f"a worker makes {name_of(task.items[place])} otherwise than this process")
            self._checking_seconds += time.monotonic() - started
        return group


class ProcessDispatcher(ThreadDispatcher):
    """For other processes. A task whose worker fared otherwise than this process would is done again here."""

    def __init__(self, job: Job, say: Callable[[str], None]) -> None:
        super().__init__(job)
        self._file, self._say, self._has_told = _write(job), say, False
        self._variables = _values_here(job.dependencies)

    def submit(self, executor: Executor, task: ShardTask) -> Future[ShardGroup]:
        return executor.submit(run_sent_task, self._file, self._variables, task)

    def result(self, future: Future[ShardGroup], task: ShardTask) -> ShardGroup:
        try:
            group = future.result()
        except (LoadFailed, StepFailed) as error:
            return self._redo(task, f"a worker failed where this process does not ({error})")
        if difference := self._difference(group, task):
            shutil.rmtree(self.job.staging / group.id, ignore_errors=True)
            return self._redo(task, difference)
        return self._checked(group, task)

    def _difference(self, group: ShardGroup, task: ShardTask) -> str | None:
        """Say what the worker read or skipped that this process would not have."""
        inherited = {dependency for source in task.sources for dependency in source.dependencies}
        if others := changed(set(group.dependencies) - self.job.dependencies - inherited):
            self._variables = self._variables | _values_here(frozenset(others))
            return f"a worker sees another {others[0]}"
        if group.faults:
            for place, item in enumerate(task.items):
                was_skipped = group.seen_keys[16 * place : 16 * place + 16].hex() in group.faults
                if was_skipped and self.job.encoder.row(item, Recorder()).fault is None:
                    return f"a worker cannot load {name_of(item)}"
        return None

    def _redo(self, task: ShardTask, reason: str) -> ShardGroup:
        group = run_task(self.job, task)
        if not self._has_told:
            self._say(f"  making some shards in this process: {reason}")
            self._has_told = True
        return group


def _values_here(dependencies: frozenset[Dependency]) -> dict[str, str | None]:
    return {name: value_of(name) for kind, name, *_ in dependencies if kind == "variable"}


def _write(job: Job) -> str:
    """Pickle a job into the staging folder, and return the file's path.

    The user's own modules go by value: what runs must be what was fingerprinted, not what is on disk by now.
    """
    import cloudpickle

    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name == getattr(module, "__name__", None) and name not in registered
        if str(vars(module).get("__file__")).endswith(".py") and not release_of(name)
    ]
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        data = cloudpickle.dumps(job)
    except Exception as error:
        raise UnfitWorker(f"The dataset or a cached step cannot be sent to workers: {error!r}.") from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    path = job.staging / f"job-{uuid.uuid4().hex}"
    path.write_bytes(data)
    return os.fspath(path)
