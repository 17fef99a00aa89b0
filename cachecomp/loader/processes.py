"""Python that the GIL would hold back runs in torch's own worker processes."""

import functools
import multiprocessing
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from cachecomp.batch.buffers import Buffers
from cachecomp.loader.maker import Failure, Maker, Task
from cachecomp.loader.selection import caches_under


def can_fork() -> bool:
    """Other ways to start a worker need a main guard and steps that pickle, so they are only taken when asked for."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return method == "fork" and not multiprocessing.current_process().daemon


class _Work(data.Dataset[Any]):
    """What a worker takes for its dataset. To a `worker_init_fn` it shows the attributes of the real one."""

    def __init__(self, dataset: Any, maker: Maker) -> None:
        self._dataset, self._given = dataset, (maker.selection, maker.collate_fn, maker.batched)

    @functools.cached_property
    def _maker(self) -> Maker:
        """Made in the worker, after a `worker_init_fn` may have changed the transform."""
        selection, collate_fn, batched = self._given
        selection = selection.refreshed(caches_under(self._dataset))
        return Maker(selection, selection.rows_of(self._dataset), collate_fn, batched, Buffers(2).allocate)

    def __getitem__(self, task: Task) -> Any:
        (batch,) = self._maker.make(task)
        if isinstance(batch, Failure):
            raise batch.take()
        return batch

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self if name.startswith("_") else self._dataset, name, value)


class _Feed:
    def __init__(self) -> None:
        self.tasks: Iterator[Task] = iter(())

    def __iter__(self) -> Iterator[Task]:
        return self.tasks


def _unchanged(batch: Any) -> Any:
    return batch


class Processes:
    def __init__(self, loader: data.DataLoader[Any], maker: Maker, pin: bool) -> None:
        self.maker = maker
        self._feed, self._generator = _Feed(), torch.Generator()
        self._loader = data.DataLoader(
            _Work(loader.dataset, maker),
            batch_size=None,
            sampler=self._feed,
            collate_fn=_unchanged,
            generator=self._generator,
            pin_memory=pin,
            num_workers=loader.num_workers,
            timeout=loader.timeout,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.persistent_workers,
        )

    def batches(self, tasks: Iterator[Task], seed: int) -> Iterator[Any]:
        """Starts the workers at once."""
        self._feed.tasks = (each for task in tasks for each in task.each())
        self._generator.manual_seed(seed)
        return _outcomes(iter(self._loader))


def _outcomes(batches: Iterator[Any]) -> Iterator[Any]:
    while True:
        try:
            batch = next(batches)
        except StopIteration:
            return
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # torch's frames hold the error in a cycle, and the workers.
            batch = Failure(error)
        yield batch
