"""The three ways in which stored bytes reach a GPU's own memory."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from cachecomp.batch.cuda.storage import DeviceStorage, GpuCopy
from cachecomp.kernels.cpu.rows import copy_unequal
from cachecomp.kernels.cuda.jobs import Call, Spans, fetch_jobs
from cachecomp.kernels.cuda.runtime import Cuda
from cachecomp.kernels.ops import Ints
from cachecomp.store.field_reader import FieldReader

# The samples of each kernel launch: the position of the first, and how many there are.
LaunchSlices = Sequence[tuple[int, int]]
# A tensor for each slice. Making the iterator is all the host's work, for any thread; advancing it, within
# `Cuda.side_stream`, queues the slice's copies and kernels.
Queued = Iterator[torch.Tensor]


class StagedTransfer:
    """Has the host copy the wanted bytes into pinned memory, which is then uploaded."""

    def __init__(self, cuda: Cuda) -> None:
        self.cuda = cuda

    def transfer(self, spans: Spans, slices: LaunchSlices) -> tuple[Spans, Queued]:
        """Bring spans to the GPU. Returns where they will lie in their slice's tensor, and those tensors."""
        sizes = spans.lengths * spans.channels
        staged = self.cuda.pinned((int(sizes.sum()),), torch.uint8)
        sources = spans.starts[:, None] + spans.planes[:, None] * np.arange(spans.channels)
        copy_unequal(sources.ravel().view(np.uint64), spans.lengths.repeat(spans.channels), staged.data_ptr())
        return spans._replace(starts=sizes.cumsum() - sizes, planes=spans.lengths), self.upload(staged, slices)

    def upload(self, staged: torch.Tensor, slices: LaunchSlices) -> Queued:
        """Upload pinned memory once, and yield the copy for every slice."""
        staged = self.cuda.upload(staged)
        for _ in slices:
            yield staged


class DirectTransfer(StagedTransfer):
    """Has the GPU read rows from a `DeviceStorage`: in place from a `GpuCopy`, or by a kernel from a `PinnedMmap`."""

    def __init__(self, cuda: Cuda, field: FieldReader, storages: Sequence[DeviceStorage]) -> None:
        """`storages` has one for each cache that the field reads."""
        super().__init__(cuda)
        self._storages = storages
        self._leases = field.lease_all()  # While they are held, fetched rows lie at the addresses noted here.
        self._memory = storages[0].memory if isinstance(storages[0], GpuCopy) else None
        origin = 0 if self._memory is None else self._memory.data_ptr()
        shifts = []  # Each shard's address on the host, and what turns that into the GPU's.
        for lease, storage in zip(self._leases, storages, strict=True):
            for number, shard in lease.shards.items():
                if shard.size:
                    shifts.append((shard.ctypes.data, storage.addresses[number] - origin - shard.ctypes.data))
        self._hosts, self._shifts = np.array(sorted(shifts), np.int64).reshape(-1, 2).T.copy()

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
