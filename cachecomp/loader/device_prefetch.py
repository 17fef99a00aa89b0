"""Getting batches onto a GPU ahead of time, on a side stream. Only the consumer's thread queues work there."""

import collections
from collections.abc import Iterator
from typing import Any

import torch

from cachecomp import tuning
from cachecomp.kernels.cuda.runtime import Cuda
from cachecomp.loader.fetcher import Chunk, ExceptionWrapper
from cachecomp.loader.nested import map_leaves


class DeviceChunk(list[Any]):
    """Batches whose `tensors` the side stream will have finished at the event `done`."""

    def __init__(self, batches: Chunk, tensors: list[torch.Tensor], done: Any) -> None:
        super().__init__(batches)
        self.tensors = tensors
        self.done = done


def upload(cuda: Cuda, batches: Chunk, from_side_stream: bool = False) -> DeviceChunk:
    """Queues copies of the batches' plain tensors on the side stream. Other values are left to the postprocessing.

    `from_side_stream`: that is where the tensors that are on the device already were made.
    """
    tensors: list[torch.Tensor] = []

    def upload_leaf(leaf: Any) -> Any:
        if type(leaf) is not torch.Tensor:
            return leaf
        if cuda.holds(leaf):
            if from_side_stream:
                tensors.append(leaf)
        elif leaf.is_cpu and _is_plain(leaf):
            leaf = cuda.upload(leaf)
            tensors.append(leaf)
        return leaf

    with cuda.side_stream():
        return DeviceChunk([map_leaves(batch, upload_leaf) for batch in batches], tensors, cuda.record_event())


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)


def prefetch_to_device(cuda: Cuda, chunks: Iterator[Chunk], ahead: int) -> Iterator[Any]:
    """Yields the batches on the GPU, each ready for whichever stream is current when it is taken."""
    launches = _Launches(cuda, chunks)
    waiting: collections.deque[DeviceChunk | ExceptionWrapper] = collections.deque()
    handed_over: collections.deque[Any] = collections.deque()  # Events on the consumer's stream.
    while True:
        while len(handed_over) >= tuning.MOST_LAUNCHES_AHEAD:
            handed_over.popleft().synchronize()
        while len(waiting) <= ahead and (following := launches.queue_next()) is not None:
            waiting.append(following)
        if not waiting:
            return
        launch = waiting.popleft()
        if isinstance(launch, ExceptionWrapper):
            yield launch
            continue
        stream = None
        for batch in launch:
            if stream != (current := cuda.consumer()):
                handed_over.append(cuda.hand_over(launch.done, launch.tensors))
                stream = current
            yield batch
        del launch, batch  # Their memory may serve the next launch.


class _Launches:
    """Takes chunks that are on the GPU as they are, and uploads those of the host one batch at a time."""

    def __init__(self, cuda: Cuda, chunks: Iterator[Chunk]) -> None:
        self._cuda = cuda
        self._chunks = chunks
        self._on_host: collections.deque[Any] = collections.deque()

    def queue_next(self) -> DeviceChunk | ExceptionWrapper | None:
        """Queues the next launch, if there is one. An error is returned, to be raised when its batch is due."""
        try:
            if not self._on_host:
                chunk = next(self._chunks, None)
                if chunk is None or isinstance(chunk, DeviceChunk):
                    return chunk
                self._on_host.extend(chunk)
            batch = self._on_host.popleft()
            return batch if isinstance(batch, ExceptionWrapper) else upload(self._cuda, [batch])
        except Exception as error:
            return ExceptionWrapper(error)
