"""From a run of indices to batches on a GPU, where no code of the user's is involved."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cachecomp.batch.cuda.backend import CudaBackend
from cachecomp.loader.device_prefetch import DeviceBatches, uploaded
from cachecomp.loader.fetcher import LIGHT_ROW, BatchFetcher, ExceptionWrapper, FetchTask
from cachecomp.loader.nested import leaves
from cachecomp.steps.counter_rng import CounterRng

_PLANNED_ROWS = 8192  # Where the host touches no pixel, it draws for this many samples at once.
_PLANNED_BYTES = 8 << 20


@dataclass
class CudaFetcher(BatchFetcher):
    device: CudaBackend
    launch_bytes: int  # Batches share a launch up to this size.
    pinned_room: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._host_bytes = max(1, sum(field.row_bytes for field in self.device.on_host))
        self._in_place = len(self.device.on_host) < len(self.reader.fields)
        stored = sum(field.row_bytes for field in self.reader.fields.values())  # Or a small crop would hide its source.
        self._launch_rows = max(1, self.launch_bytes // max(self.row_bytes, stored))

    @property
    def is_light(self) -> bool:
        return self._host_bytes < LIGHT_ROW if self._in_place else super().is_light

    @property
    def run_rows(self) -> int:
        if self._in_place:
            return min(max(super().run_rows, _PLANNED_ROWS), _PLANNED_BYTES // self._host_bytes)
        return min(super().run_rows, self._launch_rows)

    def most_ahead(self, batch_size: int) -> int:
        staged = self._host_bytes if self._in_place else max(self._host_bytes, self.row_bytes)
        return max(1, self.pinned_room // (staged * max(batch_size, self.run_rows)))

    def gather(self, task: FetchTask) -> Any:
        """The batch sizes of each parcel, and each field's columns for those, still to be queued."""
        run = task.run
        try:
            step = max(1, self._launch_rows // max(1, *run.sizes))
            groups = [run.sizes[start : start + step] for start in range(0, len(run.sizes), step)]
            counts = [sum(sizes) for sizes in groups]
            slices = list(zip(itertools.accumulate(counts, initial=0), counts, strict=False))
            draws = CounterRng(task.seed, np.arange(run.place, run.place + len(run.indices)))
            return groups, self.device.prepare(self.rows_of(run.indices), draws, slices)
        except Exception as error:
            return ExceptionWrapper(error)

    def finish(self, task: FetchTask, columns: Any) -> Iterator[DeviceBatches | ExceptionWrapper]:
        """Queues each parcel's work only when it is asked for."""
        done = 0
        if not isinstance(columns, ExceptionWrapper):
            groups, fields = columns
            try:
                for sizes in groups:
                    yield self._launch(fields, sizes)
                    done += len(sizes)
                return
            except Exception as error:
                columns = ExceptionWrapper(error)
        if len(task.run.sizes) == 1:
            yield columns
            return
        columns.take()
        for run in itertools.islice(task.run.each(), done, None):  # Find out which batches are at fault.
            yield from self.make(FetchTask(run, task.seed))

    def _launch(self, fields: dict[str, Iterator[Any]], sizes: list[int]) -> DeviceBatches:
        cuda = self.device.cuda
        with cuda.side_stream():
            columns = {name: next(column) for name, column in fields.items()}
        batches = self.reader.batches(columns, sizes, self.device.separate)
        if not self.device.complete:
            return uploaded(cuda, batches, ours=True)
        return DeviceBatches(
            batches, [each for each in leaves(batches) if isinstance(each, torch.Tensor)], cuda.record_event()
        )
