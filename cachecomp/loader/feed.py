"""Getting batches onto a GPU ahead of time, on a side stream. Only the consumer's thread queues work there."""

import collections
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from cachecomp.batch.device import DeviceReader
from cachecomp.kernels.cuda.runtime import Cuda
from cachecomp.loader.delivery import map_leaves
from cachecomp.loader.maker import Failure, Maker, Task
from cachecomp.steps.draws import Draws

_PIECE_BYTES = 32 << 20  # Small batches share a launch up to this size.
_PLANNED_ROWS = 4096  # Where the host touches no pixel, it draws for this many samples at once.
_PLANNED_AHEAD = 3
_MOST_LAG = 3  # Parcels by which the host may lead the consumer's stream. Their memory cannot be reused until then.


class Parcel(NamedTuple):
    """Batches whose tensors the side stream has finished at the mark `done`."""

    batches: list[Any]
    tensors: list[torch.Tensor]
    done: Any


@dataclass
class DeviceMaker(Maker):
    """Makes parcels, not batches. No code of the user's is involved."""

    device: DeviceReader
    in_place: bool  # The large fields are resident or mapped.
    pinned_room: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._piece_rows = max(1, _PIECE_BYTES // (self.row_bytes + self._stored_bytes))

    @property
    def _stored_bytes(self) -> int:
        return max(1, sum(field.row_bytes for field in self.reader.fields.values()))

    @property
    def run_rows(self) -> int:
        return max(super().run_rows, _PLANNED_ROWS) if self.in_place else min(super().run_rows, self._piece_rows)

    def most_ahead(self, batch_size: int) -> int:
        staged = max(self.row_bytes, self._stored_bytes) * max(batch_size, self.run_rows)
        return _PLANNED_AHEAD if self.in_place else max(1, self.pinned_room // staged)

    def gather(self, task: Task) -> Any:
        run = task.run
        try:
            step = max(1, self._piece_rows // max(1, *run.sizes))
            groups = [run.sizes[start : start + step] for start in range(0, len(run.sizes), step)]
            counts = [sum(sizes) for sizes in groups]
            pieces = list(zip(itertools.accumulate(counts, initial=0), counts, strict=False))
            draws = Draws(task.seed, np.arange(run.place, run.place + len(run.indices)))
            return groups, self.device.prepare(self.rows_of(run.indices), draws, pieces)
        except Exception as error:
            return Failure(error)

    def finish(self, task: Task, columns: Any) -> Iterator[Any]:
        """Queues each parcel's work only when it is asked for."""
        done, failure = 0, columns if isinstance(columns, Failure) else None
        for sizes in () if failure else columns[0]:
            try:
                parcel = self._parcel(columns[1], sizes)
            except Exception as error:
                failure = Failure(error)
                break
            done += len(sizes)
            yield parcel
        if failure and len(task.run.sizes) == 1:
            yield failure
        elif failure:  # Find out which batches are at fault.
            failure.take()
            for run in itertools.islice(task.run.each(), done, None):
                yield from self.make(Task(run, task.seed))

    def _parcel(self, fields: dict[str, Iterator[Any]], sizes: list[int]) -> Parcel:
        cuda = self.device.cuda
        with cuda.aside():
            columns = {name: next(column) for name, column in fields.items()}
            done = cuda.mark()
        batches = self.reader.batches(columns, sizes)
        if not self.device.complete:
            return _uploaded(cuda, batches, ours=True)
        return Parcel(batches, [column for column in columns.values() if isinstance(column, torch.Tensor)], done)


def _uploaded(cuda: Cuda, batches: list[Any], ours: bool = False) -> Parcel:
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

    with cuda.aside():
        return Parcel([map_leaves(batch, upload) for batch in batches], tensors, cuda.mark())


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)


def fed(cuda: Cuda, made: Iterator[Any], ahead: int) -> Iterator[Any]:
    """The batches of parcels, or of the host, ready for whichever stream is current when each is taken."""
    waiting: collections.deque[Parcel | Failure] = collections.deque()
    reached: collections.deque[Any] = collections.deque()
    while True:
        if len(reached) >= _MOST_LAG:
            reached.popleft().synchronize()
        while len(waiting) <= ahead and (following := _next_parcel(cuda, made)):
            waiting.append(following)
        if not waiting:
            return
        parcel = waiting.popleft()
        if isinstance(parcel, Failure):
            yield parcel
            continue
        stream = None
        for batch in parcel.batches:
            if stream != (current := cuda.consumer()):
                cuda.hand_over(parcel.done, parcel.tensors)
                reached.extend([cuda.mark()] if stream is None else [])
                stream = current
            yield batch
        del parcel, batch


def _next_parcel(cuda: Cuda, made: Iterator[Any]) -> Parcel | Failure | None:
    """An error waits for its turn."""
    try:
        for item in made:
            return item if isinstance(item, Parcel | Failure) else _uploaded(cuda, [item])
    except Exception as error:
        return Failure(error)
    return None
