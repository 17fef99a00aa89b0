"""Getting batches onto a GPU ahead of time, on a side stream. Only the consumer's thread queues work there."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from cachecomp.kernels.cuda.runtime import Cuda
from cachecomp.loader.fetcher import ExceptionWrapper
from cachecomp.loader.nested import map_leaves

_MOST_LAG = 3  # Parcels by which the host may lead the consumer's stream. Their memory cannot be reused until then.


class DeviceBatches(NamedTuple):
    """Batches whose tensors the side stream has finished at the mark `done`."""

    batches: list[Any]
    tensors: list[torch.Tensor]
    done: Any


def uploaded(cuda: Cuda, batches: list[Any], ours: bool = False) -> DeviceBatches:
    """`ours`: what is on the device already was made on the side stream. Odd tensors are left to the delivery."""
    tensors: list[torch.Tensor] = []

    def upload(leaf: Any) -> Any:
        if type(leaf) is not torch.Tensor:
            return leaf
        if cuda.holds(leaf):
            tensors.extend([leaf] if ours else [])
        elif leaf.is_cpu and _is_plain(leaf):
            tensors.append(leaf := cuda.upload(leaf))
        return leaf

    with cuda.side_stream():
        return DeviceBatches([map_leaves(batch, upload) for batch in batches], tensors, cuda.record_event())


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)


def prefetch_to_device(cuda: Cuda, made: Iterator[Any], ahead: int) -> Iterator[Any]:
    """The batches of parcels, or of the host, ready for whichever stream is current when each is taken."""
    waiting: collections.deque[DeviceBatches | ExceptionWrapper] = collections.deque()
    reached: collections.deque[Any] = collections.deque()
    while True:
        while len(reached) >= _MOST_LAG:
            reached.popleft().synchronize()
        while len(waiting) <= ahead and (following := _next_launch(cuda, made)):
            waiting.append(following)
        if not waiting:
            return
        launch = waiting.popleft()
        if isinstance(launch, ExceptionWrapper):
            yield launch
            continue
        stream = None
        for batch in launch.batches:
            if stream != (current := cuda.consumer()):
                reached.append(cuda.hand_over(launch.done, launch.tensors))
                stream = current
            yield batch
        del launch, batch  # Their memory may serve the next parcel.


def _next_launch(cuda: Cuda, made: Iterator[Any]) -> DeviceBatches | ExceptionWrapper | None:
    """An error waits for its turn."""
    try:
        for item in made:
            return item if isinstance(item, DeviceBatches | ExceptionWrapper) else uploaded(cuda, [item])
    except Exception as error:
        return ExceptionWrapper(error)
    return None
