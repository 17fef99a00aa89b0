"""Prefetching on threads."""

import collections
import itertools
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")
_NAME = "cachecomp-prefetch"


def prefetched(
    work: Callable[[Task], Result], tasks: Iterator[Task], threads: int, ahead: int, timeout: float
) -> Generator[tuple[Task, Result] | None]:
    """Yields None once work has begun, then the results in order. Tasks are taken on the calling thread."""
    pool = ThreadPoolExecutor(threads, _NAME)
    pending: collections.deque[tuple[Task, Future[Result]]] = collections.deque()
    stuck = False
    try:
        pending.extend((task, pool.submit(work, task)) for task in itertools.islice(tasks, ahead))
        yield None
        while pending:
            if timeout and not wait([pending[0][1]], timeout).done:
                stuck = True
                raise RuntimeError(f"DataLoader timed out after {timeout} seconds")
            pending.extend((task, pool.submit(work, task)) for task in itertools.islice(tasks, 1))
            yield pending[0][0], pending.popleft()[1].result()
    finally:
        # The garbage collector may close this on one of the pool's own threads.
        pool.shutdown(wait=not stuck and not threading.current_thread().name.startswith(_NAME), cancel_futures=True)
