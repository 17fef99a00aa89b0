"""Making batches in torch's own worker processes, for Python that the GIL would hold back."""

import collections
import functools
import itertools
import pickle
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils import data

from cachecomp.batch.buffers import BufferPool
from cachecomp.loader.arguments import LoaderArguments
from cachecomp.loader.datasets import DatasetTree
from cachecomp.loader.fetcher import Chunk, Collation, CpuFetcher, ExceptionWrapper, FetchTask
from cachecomp.loader.view import DatasetView


class _Pickled:
    """A batch that is pickled now, and arrives as itself.

    Left to the queue's own thread, an error such as a full /dev/shm would only be printed, and the loader would hang.
    """

    def __init__(self, batch: Any) -> None:
        self._pickled = bytes(ForkingPickler.dumps(batch))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)


class _WorkerDataset(data.Dataset[Any]):
    """What a worker takes for its dataset. To a `worker_init_fn` it shows the attributes of the real one."""

    def __init__(self, dataset: Any, view: DatasetView, collation: Collation) -> None:
        self._dataset = dataset
        self._view = view
        self._collation = collation

    @functools.cached_property
    def _fetcher(self) -> CpuFetcher:
        """The worker's fetcher. It is made late, since a `worker_init_fn` may change the transform."""
        tree = DatasetTree.of(self._dataset)
        return CpuFetcher(self._view.refreshed(tree.caches), tree, self._collation, BufferPool(2).allocate)

    def __getitem__(self, task: FetchTask | str) -> Any:
        """Makes a task's batch. Given the digest of the caller's subsets, it tells whether the dataset has changed."""
        if isinstance(task, str):
            tree = DatasetTree.of(self._dataset)
            return task != tree.subsets_digest() or not self._view.is_current(tree.caches)
        ((batch,),) = self._fetcher.fetch(task)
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


class _TaskSampler:
    """The workers' sampler, which is given new tasks for each epoch."""

    def __init__(self) -> None:
        self.tasks: Iterator[FetchTask | str] = iter(())

    def __iter__(self) -> Iterator[FetchTask | str]:
        return self.tasks


def _unchanged(batch: Any) -> Any:
    return batch


def worker_options(arguments: LoaderArguments) -> dict[str, Any]:
    """Picks the loader's arguments that concern its worker processes."""
    names = ("num_workers", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor")
    return {name: getattr(arguments, name) for name in (*names, "persistent_workers", "in_order")}


class Processes:
    """A plain torch DataLoader whose "samples" are our batches, so that its workers behave as torch's do."""

    def __init__(self, tree: DatasetTree, view: DatasetView, collation: Collation, options: dict[str, Any]) -> None:
        self._tree = tree
        self._sampler = _TaskSampler()
        self._generator = torch.Generator()
        self._loader = data.DataLoader(
            _WorkerDataset(tree.dataset, view, collation),
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_unchanged,
            generator=self._generator,
            **options,
        )

    def map(self, tasks: Iterator[FetchTask], seed: int) -> Iterator[Chunk]:
        """Starts the workers at once, and yields each batch as a chunk."""
        return self._start(_one_batch_each(tasks), seed)

    def map_or_else(
        self, tasks: Iterator[FetchTask], seed: int, fallback: Callable[[Iterator[FetchTask]], Iterator[Chunk]]
    ) -> Iterator[Chunk]:
        """Does as `map`, but at the first failure, such as a full /dev/shm, gives the remaining tasks to `fallback`.

        A batch depends on its task alone, so it comes out the same there, and so does an error of the user's.
        """
        waiting: collections.deque[FetchTask] = collections.deque()
        singles = _one_batch_each(tasks)

        def noted() -> Iterator[FetchTask]:
            for task in singles:
                waiting.append(task)
                yield task

        try:
            chunks = self._start(noted(), seed)
        except OSError:  # The workers' queues need /dev/shm too.
            return fallback(itertools.chain(waiting, singles))
        return _until_failure(chunks, waiting, lambda: fallback(itertools.chain(waiting, singles)))

    def init_matters(self, seed: int) -> bool:
        """Runs `worker_init_fn` in each worker, and tells whether it failed or changed the dataset there."""
        questions = [self._tree.subsets_digest()] * self._loader.num_workers
        answers = [answer for (answer,) in self._start(iter(questions), seed)]
        return any(answers)

    def _start(self, tasks: Iterator[FetchTask | str], seed: int) -> Iterator[Chunk]:
        self._sampler.tasks = tasks
        self._generator.manual_seed(seed)
        return _as_chunks(iter(self._loader))


def _one_batch_each(tasks: Iterator[FetchTask]) -> Iterator[FetchTask]:
    return (single for task in tasks for single in task.split())


def _until_failure(
    chunks: Iterator[Chunk], waiting: collections.deque[FetchTask], rest: Callable[[], Iterator[Chunk]]
) -> Iterator[Chunk]:
    """Yields chunks and strikes their tasks off `waiting`. In place of a failed one, it goes on with `rest`."""
    for chunk in chunks:
        if isinstance(chunk[0], ExceptionWrapper):
            break
        waiting.popleft()
        yield chunk
    else:
        return
    del chunks, chunk  # Stops the workers.
    yield from rest()


def _as_chunks(batches: Iterator[Any]) -> Iterator[Chunk]:
    """Yields a chunk for each batch of torch's iterator, or for the error in its place."""
    while True:
        try:
            batch = next(batches)
        except StopIteration:
            return
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # torch's frames hold the error in a cycle, and the workers.
            batch = ExceptionWrapper(error)
        yield [batch]
