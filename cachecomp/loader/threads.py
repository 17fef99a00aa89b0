"""Prefetching on threads."""

import atexit
import collections
import itertools
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")
_running: dict[threading.Thread, queue.SimpleQueue[Any]] = {}


class Prefetcher(Generic[Task, Result]):
    """Yields each task with its result, in order, while threads work on the next ones.

    Tasks are taken on the calling thread. Dropping it stops the threads through a built-in callback alone: a Ctrl-C
    that met Python code in a finalizer, as concurrent.futures has, would be printed and lost.
    """

    def __init__(
        self, work: Callable[[Task], Result], tasks: Iterator[Task], threads: int, ahead: int, timeout: float
    ) -> None:
        self._work = work
        self._tasks = tasks
        self._timeout = timeout
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._pending: collections.deque[tuple[Task, queue.SimpleQueue[Any]]] = collections.deque()
        self._owner = weakref.ref(self, self._jobs.put)
        self._threads_to_start = threads
        self._submit(ahead)

    def _submit(self, count: int) -> None:
        for task in itertools.islice(self._tasks, count):
            outcome: queue.SimpleQueue[Any] = queue.SimpleQueue()
            self._pending.append((task, outcome))
            self._jobs.put((self._work, task, outcome))
            if self._threads_to_start:
                self._threads_to_start -= 1
                arguments = self._jobs, self._owner
                threading.Thread(target=_serve, args=arguments, name="cachecomp-prefetch", daemon=True).start()

    def __iter__(self) -> "Prefetcher[Task, Result]":
        return self

    def __next__(self) -> tuple[Task, Result]:
        if not self._pending:
            self._jobs.put(None)
            raise StopIteration
        self._submit(1)
        task, outcome = self._pending[0]
        try:
            result, error = outcome.get(timeout=self._timeout or None)
        except queue.Empty:
            raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds") from None
        self._pending.popleft()
        if error is not None:
            raise error
        return task, result


def _serve(jobs: queue.SimpleQueue[Any], owner: weakref.ref[Any]) -> None:
    """Runs jobs until the owner is gone, or anything but a job comes."""
    thread = threading.current_thread()
    _running[thread] = jobs
    while isinstance(job := jobs.get(), tuple) and owner() is not None:
        work, task, outcome = job
        try:
            outcome.put((work(task), None))
        except BaseException as error:  # It is raised on the calling thread.
            outcome.put((None, error))
        del job, work, task, outcome  # An idle thread must not keep a batch from being recycled.
    jobs.put(None)  # For the next thread.
    del _running[thread]


@atexit.register
def _stop_all() -> None:
    """Lets the threads finish, since one that is inside torch as the interpreter ends aborts the process."""
    for thread, jobs in list(_running.items()):
        jobs.put(None)
        thread.join()
