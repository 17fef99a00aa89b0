"""Finishes rows a batch at a time, from the first cached step that has a `batch_size`."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from numpy.typing import NDArray

from cachecomp.compiler.guarded_rows import GuardedRows, recorder_for_made_up_run
from cachecomp.compiler.recorder import Recorder, hooks
from cachecomp.compiler.rows import Row, are_near
from cachecomp.steps.batching import BatchRunner
from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.randomness.guard import Finding, RngGuard
from cachecomp.steps.randomness.remedies import FOR_STEP

Call = tuple[Pipeline, Callable[..., Any]]


@dataclass(frozen=True)
class BatchedRows:
    """The cached steps from the first that takes batches, and how to run them."""

    calls: Sequence[Call]
    batch_size: int
    make_guard: Callable[[], RngGuard]
    failure: Callable[[Any, Exception], Exception]  # For an item on which a step raised.

    def of(
        self, items: Sequence[Any], begin: Callable[[Sequence[Any]], Iterator[Row]], recorder: Recorder
    ) -> Iterator[Row]:
        """Yield a row for each item. `begin` makes rows as far as the steps before these."""
        for start in range(0, len(items), self.batch_size):
            # The source may fill one buffer again for each row.
            begun = [
                replace(row, value=copy.deepcopy(row.value)) for row in begin(items[start : start + self.batch_size])
            ]
            finished = iter(self._guarded([row for row in begun if row.fault is None], recorder))
            yield from (row if row.fault else next(finished) for row in begun)

    def _guarded(self, begun: Sequence[Row], recorder: Recorder) -> list[Row]:
        by_item = {row.item: row for row in begun}

        def remake(item: Any, is_made_up: bool) -> Row:
            return next(self._finish([by_item[item]], recorder_for_made_up_run(recorder) if is_made_up else recorder))

        rows = GuardedRows(
            self.make_guard(), lambda _: self._finish(begun, recorder), remake, _Near, lambda _: FOR_STEP
        )
        with hooks:
            return list(rows.of([row.item for row in begun]))

    def _finish(self, begun: Sequence[Row], recorder: Recorder) -> Iterator[Row]:
        """Yield the rows. The batches are run for the first, and the steps after them as each row is asked for."""
        last = max(place for place, (_, call) in enumerate(self.calls) if isinstance(call, BatchRunner))
        values = [row.value for row in begun]
        if len(self.calls) > 1:  # A step may work in place, and a row may be made again.
            values = copy.deepcopy(values)
        for pipeline, call in self.calls[: last + 1]:
            if isinstance(call, BatchRunner):
                values = self._call(recorder, begun[0].item, functools.partial(call.apply, pipeline.apply, values))
            else:
                values = [
                    self._step(recorder, row, (pipeline, call), value) for row, value in zip(begun, values, strict=True)
                ]
        for row, value in zip(begun, values, strict=True):
            for step in itertools.islice(self.calls, last + 1, None):
                value = self._step(recorder, row, step, value)
            yield replace(row, value=value, is_from_batch=True)

    def _step(self, recorder: Recorder, row: Row, step: Call, value: Any) -> Any:
        pipeline, call = step
        return self._call(recorder, row.item, functools.partial(pipeline.apply, [call], value))

    def _call(self, recorder: Recorder, item: Any, function: Callable[[], Any]) -> Any:
        try:
            return recorder.call(function)
        except Finding:
            raise
        except Exception as error:
            raise self.failure(item, error) from error


class _Near:
    """A row's content, which equals another's if it differs no more than the results of two batches may."""

    def __init__(self, row: Row) -> None:
        self._arrays: list[NDArray[Any]] = [array.copy() for array in row.content.values()]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Near) or len(other._arrays) != len(self._arrays):
            return False
        return all(map(are_near, self._arrays, other._arrays))

    __hash__ = None  # type: ignore[assignment]
