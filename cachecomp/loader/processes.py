"""Python that the GIL would hold back runs in torch's own worker processes."""

import collections
import functools
import itertools
import multiprocessing
import pickle
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils import data

from cachecomp.batch.buffers import BufferPool
from cachecomp.loader.datasets import caches_under, subsets_digest
from cachecomp.loader.fetcher import BatchFetcher, ExceptionWrapper, FetchTask


def can_fork() -> bool:
    """Other ways to start a worker need a main guard and steps that pickle, so they are only taken when asked for."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return method == "fork" and not multiprocessing.current_process().daemon


class _Pickled:
    """A batch that is pickled now, and arrives as itself.

    Left to the queue's own thread, an error such as a full /dev/shm would only be printed, and the loader would hang.
    """

    def __init__(self, batch: Any) -> None:
        self._pickled = bytes(ForkingPickler.dumps(batch))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)


class _Work(data.Dataset[Any]):
    """What a worker takes for its dataset. To a `worker_init_fn` it shows the attributes of the real one."""

    def __init__(self, dataset: Any, fetcher: BatchFetcher) -> None:
        self._dataset, self._given = dataset, (fetcher.view, fetcher.collate_fn, fetcher.batched)

    @functools.cached_property
    def _maker(self) -> BatchFetcher:
        """Made in the worker, after a `worker_init_fn` may have changed the transform."""
        view, collate_fn, batched = self._given
        view = view.refreshed(caches_under(self._dataset))
        return BatchFetcher(view, view.rows_of(self._dataset), collate_fn, batched, BufferPool(2).allocate, False)

    def __getitem__(self, task: FetchTask | str) -> Any:
        """Makes a task's batch. Given the digest of the caller's subsets, it tells whether the dataset has changed."""
        if isinstance(task, str):
            return task != subsets_digest(self._dataset) or not self._given[0].is_current(caches_under(self._dataset))
        (batch,) = self._maker.make(task)
        if isinstance(batch, ExceptionWrapper):
            raise batch.take()
        return _Pickled(batch)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            object.__setattr__(self, name, value)
        else:
            setattr(self._dataset, name, value)


class _Feed:
    def __init__(self) -> None:
        self.tasks: Iterator[FetchTask | str] = iter(())

    def __iter__(self) -> Iterator[FetchTask | str]:
        return self.tasks


def _unchanged(batch: Any) -> Any:
    return batch


def worker_options(loader: data.DataLoader[Any]) -> dict[str, Any]:
    """The loader's arguments that concern its worker processes."""
    names = ("num_workers", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor")
    return {name: getattr(loader, name) for name in (*names, "persistent_workers", "in_order")}


class Processes:
    def __init__(self, dataset: Any, fetcher: BatchFetcher, pin: bool, options: dict[str, Any]) -> None:
        self._dataset, self._feed, self._generator = dataset, _Feed(), torch.Generator()
        self._loader = data.DataLoader(
            _Work(dataset, fetcher),
            batch_size=None,
            sampler=self._feed,
            collate_fn=_unchanged,
            generator=self._generator,
            pin_memory=pin,
            **options,
        )

    def batches(self, tasks: Iterator[FetchTask], seed: int) -> Iterator[Any]:
        """Starts the workers at once."""
        return self._outcomes((each for task in tasks for each in task.each()), seed)

    def batches_or_else(
        self, tasks: Iterator[FetchTask], seed: int, fallback: Callable[[Iterator[FetchTask]], Iterator[Any]]
    ) -> Iterator[Any]:
        """The same, but at the first failure, such as a full /dev/shm, the tasks that are left go to `fallback`.

        A batch depends on its task alone, so it comes out the same there, and so does an error of the user's.
        """
        waiting: collections.deque[FetchTask] = collections.deque()
        singles = (each for task in tasks for each in task.each())

        def noted() -> Iterator[FetchTask]:
            for task in singles:
                waiting.append(task)
                yield task

        try:
            outcomes = self._outcomes(noted(), seed)
        except OSError:  # The workers' queues need /dev/shm too.
            return fallback(itertools.chain(waiting, singles))
        return _until_failure(outcomes, waiting, lambda: fallback(itertools.chain(waiting, singles)))

    def init_matters(self, seed: int) -> bool:
        """Runs `worker_init_fn` in each worker, and tells whether it failed or changed the dataset there."""
        questions = [subsets_digest(self._dataset)] * self._loader.num_workers
        return any(list(self._outcomes(iter(questions), seed)))

    def _outcomes(self, tasks: Iterator[FetchTask | str], seed: int) -> Iterator[Any]:
        self._feed.tasks = tasks
        self._generator.manual_seed(seed)
        return _with_failures(iter(self._loader))


def _until_failure(
    outcomes: Iterator[Any], waiting: collections.deque[FetchTask], rest: Callable[[], Iterator[Any]]
) -> Iterator[Any]:
    for outcome in outcomes:
        if isinstance(outcome, ExceptionWrapper):
            break
        waiting.popleft()
        yield outcome
    else:
        return
    del outcomes, outcome  # Stops the workers.
    yield from rest()


def _with_failures(batches: Iterator[Any]) -> Iterator[Any]:
    while True:
        try:
            batch = next(batches)
        except StopIteration:
            return
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # torch's frames hold the error in a cycle, and the workers.
            batch = ExceptionWrapper(error)
        yield batch
