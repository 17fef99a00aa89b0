"""The three ways in which stored bytes reach a GPU's own memory."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from cachecomp.batch.cuda.storage import DeviceStorage, GpuCopy
from cachecomp.batch.fields import FieldReader
from cachecomp.kernels.cpu.rows import copy_unequal
from cachecomp.kernels.cuda.jobs import Call, Spans, fetch_jobs
from cachecomp.kernels.cuda.runtime import Cuda
from cachecomp.kernels.ops import Ints

# Work for the device comes in pieces, each of some samples: the first's number, and how many.
LaunchSlices = Sequence[tuple[int, int]]
# A tensor for each piece. Making the iterator is all the host's work, for any thread; advancing it, within
# `Cuda.aside`, queues the piece's copies and kernels.
Queued = Iterator[torch.Tensor]


class StagedTransfer:
    """Staged: the host copies the spans into pinned memory, which is uploaded."""

    def __init__(self, cuda: Cuda) -> None:
        self.cuda = cuda

    def transfer(self, spans: Spans, slices: LaunchSlices) -> tuple[Spans, Queued]:
        """Where the spans will lie, counted from the start of their piece's tensor."""
        sizes = spans.lengths * spans.channels
        staged = self.cuda.pinned((int(sizes.sum()),), torch.uint8)
        sources = spans.starts[:, None] + spans.planes[:, None] * np.arange(spans.channels)
        copy_unequal(sources.ravel().view(np.uint64), spans.lengths.repeat(spans.channels), staged.data_ptr())
        return spans._replace(starts=sizes.cumsum() - sizes, planes=spans.lengths), self.upload(staged, slices)

    def upload(self, staged: torch.Tensor, slices: LaunchSlices) -> Queued:
        staged = self.cuda.upload(staged)
        for _ in slices:
            yield staged


class DirectTransfer(StagedTransfer):
    """Resident: the spans are there already. Mapped: a kernel fetches them."""

    def __init__(self, cuda: Cuda, field: FieldReader, storage: Sequence[DeviceStorage]) -> None:
        """There is a home for each part of the field."""
        super().__init__(cuda)
        self._storages = storage
        self._memory = storage[0].memory if isinstance(storage[0], GpuCopy) else None
        origin = 0 if self._memory is None else self._memory.data_ptr()
        shards = sorted(
            (shard.ctypes.data, base - origin - shard.ctypes.data)
            for part, place in zip(field.parts, storage, strict=True)
            for shard, base in zip(part.shards, place.bases, strict=True)
            if shard.size
        )
        self._hosts, self._shifts = np.array(shards, np.int64).reshape(-1, 2).T.copy()

    def transfer(self, spans: Spans, slices: LaunchSlices) -> tuple[Spans, Queued]:
        shifts: Ints = self._shifts[np.searchsorted(self._hosts, spans.starts, side="right") - 1]
        spans = spans._replace(starts=spans.starts + shifts)
        if self._memory is not None:
            return spans, iter([self._memory] * len(slices))
        call, jobs, spans, sizes = fetch_jobs(spans, np.array([count for _, count in slices]))
        return spans, self._fetch(call, self.cuda.pin(jobs), slices, sizes)

    def _fetch(self, call: Call, jobs: torch.Tensor, slices: LaunchSlices, sizes: list[int]) -> Queued:
        jobs = self.cuda.upload(jobs)
        for (first, count), size in zip(slices, sizes, strict=True):
            fetched = self.cuda.empty((size,), torch.uint8)
            self.cuda.launch(call, count, fetched.view(torch.int32), jobs, first, count)
            yield fetched
