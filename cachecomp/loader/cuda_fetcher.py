"""From a group of indices to batches on a GPU, where no code of the user's is involved."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from cachecomp.batch.cuda.backend import CudaBackend
from cachecomp.loader.datasets import IndexMap
from cachecomp.loader.device_prefetch import DeviceChunk, upload
from cachecomp.loader.fetcher import Chunk, CpuFetcher, Fetcher, FetchTask
from cachecomp.loader.nested import leaves


class PreparedLaunches(NamedTuple):
    """A task whose work on the host is done."""

    sizes: list[list[int]]  # Of the batches in each launch.
    columns: dict[str, Iterator[Any]]  # Advancing one queues its work for the next launch.


class CudaFetcher(Fetcher[PreparedLaunches]):
    """Makes batches with the GPU's kernels. A chunk is the batches of one launch, queued only when it is asked for."""

    def __init__(self, backend: CudaBackend, rows_of: IndexMap, rows_per_launch: int) -> None:
        self._backend = backend
        self._rows_of = rows_of
        self._rows_per_launch = rows_per_launch

    def _read(self, task: FetchTask) -> PreparedLaunches:
        group = task.group
        step = max(1, self._rows_per_launch // max(1, *group.sizes))
        sizes = [group.sizes[start : start + step] for start in range(0, len(group.sizes), step)]
        counts = [sum(launch) for launch in sizes]
        slices = list(zip(itertools.accumulate(counts, initial=0), counts, strict=False))
        return PreparedLaunches(sizes, self._backend.prepare(self._rows_of(group.indices), task.draws(), slices))

    def _collate(self, task: FetchTask, read: PreparedLaunches) -> Iterator[Chunk]:
        return (self._launch(read.columns, sizes) for sizes in read.sizes)

    def _launch(self, queued: dict[str, Iterator[Any]], sizes: list[int]) -> DeviceChunk:
        backend = self._backend
        with backend.cuda.side_stream():
            columns = {name: next(column) for name, column in queued.items()}
        batches = backend.reader.batches(columns, sizes, backend.separate)
        if not backend.complete:
            return upload(backend.cuda, batches, from_side_stream=True)
        tensors = [leaf for leaf in leaves(batches) if isinstance(leaf, torch.Tensor)]
        return DeviceChunk(batches, tensors, backend.cuda.record_event())


ReadParts = list[tuple[Fetcher[Any], FetchTask, Any]]  # Runs of a task's batches, each with who has read it.


class MixedFetcher(Fetcher[ReadParts]):
    """Has the GPU make a cache's batches, but for those with an irregular sample, which the host makes."""

    def __init__(self, gpu: CudaFetcher, host: CpuFetcher, rows_of: IndexMap, irregular: NDArray[np.bool_]) -> None:
        self._gpu, self._host = gpu, host
        self._rows_of, self._irregular = rows_of, irregular

    def _read(self, task: FetchTask) -> ReadParts:
        is_irregular = self._irregular[self._rows_of(task.group.indices)]
        parts: ReadParts = []
        for part in task.split_around(np.flatnonzero(is_irregular)):
            start = part.group.position - task.group.position
            fetcher = self._host if is_irregular[start : start + len(part.group.indices)].any() else self._gpu
            parts.append((fetcher, part, fetcher.read(part)))
        return parts

    def _collate(self, task: FetchTask, read: ReadParts) -> Iterator[Chunk]:
        for fetcher, part, of_part in read:
            yield from fetcher.collate(part, of_part)
