"""The iterator that a loader hands out."""

from collections.abc import Callable, Iterator
from typing import Any

from cachecomp.loader.fetcher import ExceptionWrapper
from cachecomp.loader.postprocess import Postprocess
from cachecomp.loader.state import EpochProgress

_END = object()


class LoaderIterator:
    """Counts an epoch's batches, raises the errors among them, and postprocesses the rest.

    Nothing refers back to it, so that dropping it stops its workers at once.
    """

    def __init__(
        self, length: Callable[[], int], batches: Iterator[Any], progress: EpochProgress, postprocess: Postprocess
    ) -> None:
        self._length = length
        self._batches = batches
        self._progress = progress
        self._postprocess = postprocess if postprocess.has_work else None

    def __iter__(self) -> "LoaderIterator":
        return self

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        batch = next(self._batches, _END)
        if batch is _END:
            self._progress.finish()
            raise StopIteration
        number = self._progress.count_batch()
        if type(batch) is ExceptionWrapper:
            raise batch.take()
        return self._postprocess(batch, number) if self._postprocess else batch


class DeferredIterator:
    """An epoch that begins when its first batch is asked for."""

    def __init__(self, length: Callable[[], int], begin: Callable[[], LoaderIterator]) -> None:
        self._length = length
        self._begin = begin
        self._epoch: LoaderIterator | None = None

    def __iter__(self) -> "DeferredIterator":
        return self

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        if self._epoch is None:
            self._epoch = self._begin()
        return next(self._epoch)
