"""Turns the rows of a source into the arrays that are stored: loading, the cached steps, and flattening."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from cachecomp.compiler.recorder import Recorder, hooks
from cachecomp.compiler.rows import Row, name_of
from cachecomp.errors import BadSample, CacheError
from cachecomp.sources.keys import index_key
from cachecomp.sources.source import Encoded, EncodedRun, GaveNone, Loaded, RowReader
from cachecomp.steps.aspect import leading_short_side, sliver_fault
from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.randomness.remedies import FOR_STEP
from cachecomp.steps.restore import restore
from cachecomp.steps.step import Step
from cachecomp.store.row_writer import RowWriter
from cachecomp.store.structure import Layout

if TYPE_CHECKING:
    from cachecomp.steps.randomness.guard import RngGuard, StoredCode

Result = TypeVar("Result")


class LoadFailed(CacheError):
    """The source could not give a row."""


class StepFailed(CacheError):
    """A cached step raised an error."""


@dataclass
class InMemory(RowReader):
    """Reads the values of a streamed partition, by their index in the whole stream."""

    values: Sequence[Any] = ()
    start: int = 0

    def read(self, partition: Sequence[int]) -> Iterator[Loaded]:
        return (Loaded(self.values[index - self.start], index_key(index)) for index in partition)


@dataclass(frozen=True)
class SampleEncoder:
    """Makes the rows of one of the source's fields. It is pickled and sent to workers."""

    name: str
    reader: RowReader
    pipelines: Sequence[Pipeline]
    skip: bool = False  # Whether a bad sample gives a row with a fault, rather than an error.
    shares_process: bool = False  # Other threads, such as a cluster worker's own, may draw random numbers.

    def __getstate__(self) -> dict[str, Any]:
        state = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return state | {"pipelines": [pipeline.for_building() for pipeline in self.pipelines]}

    @functools.cached_property
    def own_code(self) -> list[Any]:
        """The user's objects whose results are stored."""
        return [*self.reader.own_code, *self._own_steps]

    @functools.cached_property
    def _reader_has_own_code(self) -> bool:
        return bool(self.reader.own_code)

    @functools.cached_property
    def _short_side(self) -> int | None:
        return leading_short_side(self.pipelines)

    @functools.cached_property
    def _own_steps(self) -> list[Any]:
        return [step.call for pipeline in self.pipelines for step in pipeline.cached if step.call is not None]

    @functools.cached_property
    def batch_size(self) -> int:
        """How many rows its cached steps take at once, or 0 if all take single samples."""
        sizes = [step.batching.size for pipeline in self.pipelines for step in pipeline.cached if step.batching]
        return min(sizes, default=0)

    @property
    def can_feed_device_from_threads(self) -> bool:
        """Whether its only code of the user's takes batches, one at a time, and on another device than the CPU."""
        from cachecomp.steps.batching import BatchRunner

        runners = [call for _, calls in self._calls for call in calls if isinstance(call, BatchRunner)]
        return len(runners) == len(self.own_code) and all(runner.device.type != "cpu" for runner in runners)

    @property
    def keeps_none(self) -> bool:
        """Whether a None that a loader gives for a file is the row's value, rather than a fault."""
        return not self.skip and not any(pipeline.cached or pipeline.live for pipeline in self.pipelines)

    def with_fast_reader(self) -> "SampleEncoder":
        """The same, with a reader that runs the cached steps itself if the source has one."""
        reader = self.reader.with_steps(self.name, self.pipelines, lambda value: self.transform(value, "a test value"))
        return dataclasses.replace(self, reader=reader)

    def rows(self, items: Sequence[Any], recorder: Recorder) -> Generator[Row, None, None]:
        """Make the rows of a partition. The recorder learns what the user's code reads meanwhile."""
        if self.batch_size:
            yield from self._batched_rows(items, recorder)
        elif self.own_code:
            with hooks:
                yield from self._guarded_rows(items, recorder)
        else:
            yield from self._rows(items, None)

    @functools.cached_property
    def can_write_runs(self) -> bool:
        """Whether rows are stored just as a dataset gives them."""
        if self.reader.plain_dataset() is None:  # Asked first, since restoring the steps imports torch.
            return False
        return not self._calls and self._short_side is None

    def rows_between_runs(
        self, items: Sequence[int], recorder: Recorder, writer: RowWriter
    ) -> Generator[Row, None, None]:
        """As `rows`, but most rows go straight to the writer. The caller writes the others as they are yielded."""
        from cachecomp.compiler.guarded_rows import GuardedRows
        from cachecomp.compiler.runs import write_runs

        def make(items: Sequence[int]) -> Iterator[Row]:
            for item, load in write_runs(self.reader, items, writer, recorder, guard):
                yield self._row(self._load(load, item, None), item, recorder)

        with hooks:
            guard, remake = self._guard(), functools.partial(self._remake, recorder)
            yield from GuardedRows(guard, make, remake, _content, self._remedy, run_again_every=1).of(items)

    def rows_and_runs(self, items: Sequence[Any], layout: Layout) -> Iterator[Row | EncodedRun]:
        """As `rows`, for an encoder without `own_code`. What the reader has split by the layout may come in runs."""
        load = self.reader.read_runs(items, layout).__next__
        done = 0
        while done < len(items):
            loaded = self._load(load, items[done], None)
            if isinstance(loaded, EncodedRun):
                done += len(loaded.keys)
                yield loaded
            else:
                done += 1
                yield self._row(loaded, items[done - 1], None)

    def row(self, item: Any, recorder: Recorder) -> Row:
        """Make one row."""
        (row,) = self.rows([item], recorder)
        return row

    def unguarded_row(self, item: Any, recorder: Recorder) -> Row:
        """Make one row only to compare it with a stored one. The guard would take longer than a whole check."""
        if self.batch_size or not self.own_code:
            return self.row(item, recorder)
        with hooks:
            return next(self._rows([item], recorder))

    def transform(self, value: Any, item: Any) -> Any:
        """Run the cached steps on a loaded value."""
        if self._calls and self.reader.shares_values:
            value = copy.deepcopy(value)  # A step may work in place.
        try:
            for pipeline, calls in self._calls:
                value = pipeline.apply(calls, value)
        except Exception as error:
            raise _step_failed(item, error) from error
        return value

    @functools.cached_property
    def _calls(self) -> list[tuple[Pipeline, list[Callable[..., Any]]]]:
        found = []
        for pipeline in self.pipelines:
            calls = list(map(_callable, pipeline.cached))
            if pipeline.max_short_side:
                calls.insert(0, functools.partial(_shrink, pipeline.max_short_side))
            if calls:
                found.append((pipeline, calls))
        return found

    @functools.cached_property
    def _stored_code(self) -> "StoredCode":
        from cachecomp.steps.randomness.guard import (  # It imports torch, which image work is spared.
            StoredCode,
            check_code,
        )

        check_code(self.reader.entry_points, self.reader.remedy)
        check_code(self._own_steps, FOR_STEP)
        return StoredCode([*self.reader.entry_points, *self._own_steps], self.reader.own_code)

    def _guarded_rows(self, items: Sequence[Any], recorder: Recorder) -> Iterator[Row]:
        """Make rows, and raise IsRandom if the user's code is not deterministic."""
        from cachecomp.compiler.guarded_rows import GuardedRows

        make, remake = functools.partial(self._rows, recorder=recorder), functools.partial(self._remake, recorder)
        return GuardedRows(self._guard(), make, remake, _content, self._remedy).of(items)

    def _remake(self, recorder: Recorder, item: Any, is_made_up: bool) -> Row:
        if is_made_up:
            from cachecomp.compiler.guarded_rows import recorder_for_made_up_run

            recorder = recorder_for_made_up_run(recorder)
        return next(self._rows([item], recorder))

    def _guard(self) -> "RngGuard":
        from cachecomp.steps.randomness.guard import RngGuard

        has_random_steps = any(not step.is_deterministic for pipeline in self.pipelines for step in pipeline.live)
        return RngGuard(self._stored_code, self.shares_process, may_leave_seeded=not has_random_steps)

    def _batched_rows(self, items: Sequence[Any], recorder: Recorder) -> Iterator[Row]:
        """Make rows singly as far as the first step that takes batches, and from there a batch at a time."""
        from cachecomp.compiler.batched_rows import BatchedRows

        calls = [(pipeline, call) for pipeline, calls in self._calls for call in calls]
        done = sum(len(calls) for _, calls in self._before_batches._calls)
        rest = BatchedRows(calls[done:], self.batch_size, self._guard, _step_failed)
        return rest.of(items, functools.partial(self._before_batches.rows, recorder=recorder), recorder)

    @functools.cached_property
    def _before_batches(self) -> "SampleEncoder":
        """The same, with only the cached steps before the first that takes batches."""
        pipelines = []
        for pipeline in self.pipelines:
            singly = tuple(itertools.takewhile(lambda step: not step.batching, pipeline.cached))
            pipelines.append(dataclasses.replace(pipeline, cached=singly))
            if len(singly) < len(pipeline.cached):
                break
        return dataclasses.replace(self, pipelines=pipelines)

    def _remedy(self, items: Sequence[Any]) -> str:
        """Say what to do about randomness on one of these items, which depends on whose it is."""
        if not self._own_steps:
            return self.reader.remedy
        if self.reader.own_code:
            from cachecomp.compiler.guarded_rows import is_random

            if is_random(self.reader, items, self.shares_process):
                return self.reader.remedy
        return FOR_STEP

    def _rows(self, items: Sequence[Any], recorder: Recorder | None) -> Iterator[Row]:
        load = self.reader.read(items).__next__
        of_reader = recorder if self._reader_has_own_code else None
        for item in items:
            yield self._row(self._load(load, item, of_reader), item, recorder)

    def _row(self, loaded: Loaded, item: Any, recorder: Recorder | None) -> Row:
        """Run the cached steps on what the reader gave, unless it has done so itself."""
        value = loaded.value
        if type(value) is Encoded:
            return Row(loaded.key, item, value, loaded.warned)
        if fault := loaded.fault or sliver_fault(value, self._short_side):
            return self._skipped(item, loaded.key, fault)
        if self._calls:
            value = recorder.call(self.transform, value, item) if recorder else self.transform(value, item)
        return Row(loaded.key, item, value, loaded.warned)

    def _load(self, load: Callable[[], Result], item: Any, recorder: Recorder | None) -> Result:
        try:
            if recorder is None:
                return load()
            return recorder.call(load, own_path=item)
        except CacheError as error:
            raise type(error)(f"{name_of(item)}: {error}") from error.__cause__
        except Exception as error:
            raise LoadFailed(f"Cannot read {name_of(item)}: {error!r}. Mend that, and the build resumes.") from error

    def _skipped(self, item: Any, key: bytes, fault: BadSample) -> Row:
        if self.skip:
            return Row(key, item, fault=str(fault))
        if isinstance(fault, GaveNone) and self.keeps_none:
            return Row(key, item, None)
        remedy = "Mend or remove it, or set on_error to skip."
        raise LoadFailed(f"Cannot load {name_of(item)}: {str(fault).rstrip('.')}. {remedy}") from fault.__cause__


def _callable(step: Step) -> Callable[..., Any]:
    if step.batching is None:
        return restore(step)
    from cachecomp.steps.batching import runner_of

    return runner_of(step)


def _step_failed(item: Any, error: Exception) -> StepFailed:
    if type(error) is CacheError:  # It has its own remedy.
        return StepFailed(f"A cached step failed on {name_of(item)}. {error}")
    return StepFailed(f"A cached step failed on {name_of(item)}: {error!r}. Check its arguments and its place.")


def _content(row: Row) -> list[tuple[tuple[int, ...], bytes]] | None:
    if row.fault:
        return None
    return [(array.shape, array.tobytes()) for array in row.content.values()]


def _shrink(limit: int, /, *args: Any, **named: Any) -> Any:
    """Limit the size of the image that a pipeline is called with, by position or, as in Albumentations, by keyword."""
    if named:
        return {name: _shrunk(limit, image) for name, image in named.items()}
    return _shrunk(limit, *args)


def _shrunk(limit: int, image: Any) -> Any:
    """Resize an image to a short side of `limit`, if it is larger."""
    from torchvision.transforms.v2 import functional

    is_array = isinstance(image, np.ndarray)
    pixels = functional.to_image(image) if is_array else image
    if min(functional.get_size(pixels)) <= limit:
        return image
    shrunk = functional.resize(pixels, [limit])
    return shrunk.numpy().transpose(1, 2, 0).reshape(*shrunk.shape[1:], *image.shape[2:]) if is_array else shrunk
