"""The iterator that a loader hands out."""

from collections.abc import Callable, Iterator, Sized
from typing import Any

from cachecomp.loader.fetcher import ExceptionWrapper
from cachecomp.loader.index_iterator import IndexIterator
from cachecomp.loader.state import Checkpointer

_END = object()


class LoaderIterator:
    """Nothing refers back to it, so that dropping it stops its workers at once."""

    def __init__(
        self,
        sized: Sized,
        batches: Iterator[Any],
        checkpointer: Checkpointer,
        order: IndexIterator | None,
        deliver: Callable[[Any, int], Any] | None,
    ) -> None:
        self._sized, self._batches, self._order, self._deliver = sized, batches, order, deliver
        self._checkpointer, self._progress = checkpointer, checkpointer.progress

    def __iter__(self) -> "LoaderIterator":
        return self

    def __len__(self) -> int:
        return len(self._sized)

    def __next__(self) -> Any:
        batch, progress, order = next(self._batches, _END), self._progress, self._order
        if order and order.exhaust and (batch is _END or progress.handed + 1 >= order.exhaust_after):
            order.exhaust()
            order.exhaust, progress.exhausted = None, True
        self._checkpointer.progress = progress  # The epoch to save is the one in use, even if another was begun since.
        if batch is _END:
            progress.finished = True
            raise StopIteration
        progress.handed += 1
        if type(batch) is ExceptionWrapper:
            raise batch.take()
        return self._deliver(batch, progress.handed) if self._deliver else batch


class DeferredIterator:
    """An epoch that begins when its first batch is asked for."""

    def __init__(self, sized: Sized, begin: Callable[[], LoaderIterator]) -> None:
        self._sized, self._begin = sized, begin
        self._epoch: LoaderIterator | None = None

    def __iter__(self) -> "DeferredIterator":
        return self

    def __len__(self) -> int:
        return len(self._sized)

    def __next__(self) -> Any:
        if self._epoch is None:
            self._epoch = self._begin()
        return next(self._epoch)
