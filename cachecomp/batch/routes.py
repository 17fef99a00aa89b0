"""The three ways in which stored bytes reach a GPU's own memory."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from cachecomp.batch.fields import Field
from cachecomp.batch.homes import Home, Resident
from cachecomp.kernels.cpu.rows import copy_unequal
from cachecomp.kernels.cuda.jobs import Call, Spans, fetch_jobs
from cachecomp.kernels.cuda.runtime import Cuda
from cachecomp.kernels.ops import Ints

# Work for the device comes in pieces, each of some samples: the first's number, and how many.
Pieces = Sequence[tuple[int, int]]
# A tensor for each piece. Making the iterator is all the host's work, for any thread; advancing it, within
# `Cuda.aside`, queues the piece's copies and kernels.
Queued = Iterator[torch.Tensor]


class Route:
    """Staged: the host copies the spans into pinned memory, which is uploaded."""

    def __init__(self, cuda: Cuda) -> None:
        self.cuda = cuda

    def bring(self, spans: Spans, pieces: Pieces) -> tuple[Spans, Queued]:
        """Where the spans will lie, counted from the start of their piece's tensor."""
        sizes = spans.lengths * spans.channels
        staged = self.cuda.pinned((int(sizes.sum()),), torch.uint8)
        sources = spans.starts[:, None] + spans.planes[:, None] * np.arange(spans.channels)
        copy_unequal(sources.ravel().view(np.uint64), spans.lengths.repeat(spans.channels), staged.data_ptr())
        return spans._replace(starts=sizes.cumsum() - sizes, planes=spans.lengths), self.upload(staged, pieces)

    def upload(self, staged: torch.Tensor, pieces: Pieces) -> Queued:
        staged = self.cuda.upload(staged)
        for _ in pieces:
            yield staged


class HomeRoute(Route):
    """Resident: the spans are there already. Mapped: a kernel fetches them."""

    def __init__(self, cuda: Cuda, field: Field, homes: Sequence[Home]) -> None:
        """There is a home for each part of the field."""
        super().__init__(cuda)
        self._homes = homes
        self._memory = homes[0].memory if isinstance(homes[0], Resident) else None
        origin = 0 if self._memory is None else self._memory.data_ptr()
        shards = sorted(
            (shard.ctypes.data, base - origin - shard.ctypes.data)
            for part, home in zip(field.parts, homes, strict=True)
            for shard, base in zip(part.shards, home.bases, strict=True)
            if shard.size
        )
        self._hosts, self._shifts = np.array(shards, np.int64).reshape(-1, 2).T.copy()

    def bring(self, spans: Spans, pieces: Pieces) -> tuple[Spans, Queued]:
        shifts: Ints = self._shifts[np.searchsorted(self._hosts, spans.starts, side="right") - 1]
        spans = spans._replace(starts=spans.starts + shifts)
        if self._memory is not None:
            return spans, iter([self._memory] * len(pieces))
        call, jobs, spans, sizes = fetch_jobs(spans, np.array([count for _, count in pieces]))
        return spans, self._fetch(call, self.cuda.pin(jobs), pieces, sizes)

    def _fetch(self, call: Call, jobs: torch.Tensor, pieces: Pieces, sizes: list[int]) -> Queued:
        jobs = self.cuda.upload(jobs)
        for (first, count), size in zip(pieces, sizes, strict=True):
            fetched = self.cuda.empty((size,), torch.uint8)
            self.cuda.launch(call, count, fetched.view(torch.int32), jobs, first, count)
            yield fetched
