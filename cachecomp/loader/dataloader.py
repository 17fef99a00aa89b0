"""torch's DataLoader, fed from caches."""

import collections
import itertools
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils import data

from cachecomp.cache import Sample
from cachecomp.kernels.cuda.runtime import Cuda
from cachecomp.loader import delivery
from cachecomp.loader.checks import refuse_source_sizes
from cachecomp.loader.engine import Engine
from cachecomp.loader.epoch import Epoch
from cachecomp.loader.feed import fed
from cachecomp.loader.maker import Task
from cachecomp.loader.order import Order
from cachecomp.loader.parcels import DeviceMaker
from cachecomp.loader.placement import Placed, gpu_of, refuse_missing_device
from cachecomp.loader.resume import Position
from cachecomp.loader.samplers import samplers_of
from cachecomp.loader.selection import caches_under
from cachecomp.machine import cores, local_ranks
from cachecomp.steps import rng

_MOST_WORKERS = 8  # That many kernels fill the memory bus, and each has batches waiting in memory.
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PLACEMENTS = ("auto", "resident", "mapped", "staged")


class DataLoader(data.DataLoader[Sample]):
    """A drop-in for torch's DataLoader that slices whole batches from caches. Other datasets load as they do there.

    Beyond torch's arguments:

    - `num_workers` defaults to automatic. Workers are threads, or processes where your own Python needs them.
    - `device`: where batches are delivered, and `placement`: how a cache gets to a GPU. `placed` tells the choice.
    - `dtype`, `memory_format`: of the images, at no extra cost.
    - `batch_transform`: a callable on each finished batch, such as MixUp.
    """

    def __init__(
        self,
        dataset: data.Dataset[Sample],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        memory_format: torch.memory_format | None = None,
        placement: str = "auto",
        batch_transform: Callable[[Any], Any] | None = None,
    ) -> None:
        needs_workers = bool(timeout or multiprocessing_context or persistent_workers or prefetch_factor is not None)
        self._engine = Engine(num_workers is None and not (timeout or multiprocessing_context or worker_init_fn))
        if num_workers is None:
            num_workers = min(max(1, cores() // local_ranks()), _MOST_WORKERS)
            if not caches_under(dataset):  # More than one worker would repeat an iterable dataset.
                num_workers = (1 if isinstance(dataset, data.IterableDataset) else num_workers) * needs_workers
        super().__init__(
            dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn, pin_memory, drop_last,
            timeout, worker_init_fn, multiprocessing_context, generator, prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers, pin_memory_device=pin_memory_device, in_order=in_order,
        )  # fmt: skip
        if dtype not in (None, *_FLOATS):
            raise ValueError(f"dtype must be one of {', '.join(map(str, _FLOATS))}, not {dtype!r}")
        if memory_format not in (None, torch.contiguous_format, torch.channels_last):
            raise ValueError(f"memory_format must be torch.contiguous_format or channels_last, not {memory_format!r}")
        if placement not in _PLACEMENTS:
            raise ValueError(f"placement must be one of {', '.join(_PLACEMENTS)}, not {placement!r}")
        self.device = None if device is None else torch.device(device)
        self.dtype, self.memory_format, self.placement = dtype, memory_format, placement
        self.batch_transform = batch_transform
        self._position = Position()
        refuse_missing_device(self.device, placement)
        refuse_source_sizes(self)

    def __iter__(self) -> Epoch:  # type: ignore[override]
        on_host = self.device is None or self.device.type == "cpu"
        pin = self.pin_memory and on_host and bool(caches_under(self.dataset)) and delivery.can_pin()
        maker = self._engine.maker(self, pin)
        cuda = gpu_of(self)
        if cuda:
            maker = self._engine.placement.settle(self, cuda, maker)
        if maker is None and self.persistent_workers and self._position.resumes_a_later_epoch:
            super().__iter__()  # Starts the workers, whose seed is no part of this epoch's draws.
        with self._position.begin(self) as (progress, before_first):
            if maker is None:
                batches = super().__iter__()
                collections.deque(itertools.islice(batches, progress.handed), maxlen=0)
                # Without workers the dataset draws from the caller's generators, so it is not asked ahead of time.
                made = fed(cuda, batches, ahead=min(self.num_workers, 1)) if cuda else batches
                return Epoch(self, made, self._position, None, self._delivery(None, False, cuda, self.device))
            order = Order(self, progress, before_first)
            runs = order.runs(maker.run_rows)
        seed = rng.mix(progress.seed, progress.epoch, self._rank())
        tasks = (Task(run, seed) for run in runs)
        made = self._engine.start(self, maker, tasks, seed, pin or (self.pin_memory and cuda is not None))
        arrives_whole = isinstance(maker, DeviceMaker) and maker.device.complete
        deliver = self._delivery(seed, pin, cuda, None if arrives_whole else self.device)
        return Epoch(self, fed(cuda, made, ahead=1) if cuda else made, self._position, order, deliver)

    @property
    def placed(self) -> Placed | None:
        """How batches get to `device`, and why: a `name` and a `reason`. Asking puts the cache in place."""
        if cuda := gpu_of(self):
            self._engine.placement.settle(self, cuda, self._engine.maker(self, pin=False))
            return self._engine.placement.placed
        return Placed("staged", f"{self.device} is no CUDA device, so the CPU's kernels run") if self.device else None

    def state_dict(self) -> dict[str, Any]:
        """Where the latest epoch stands: after the batches that were handed out, whatever was prefetched."""
        return self._position.save(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Have the next iteration go on from there, with the very batches that would have come."""
        self._position.load(self, state_dict)

    def _rank(self) -> int:
        for sampler in samplers_of(self):
            if isinstance(getattr(sampler, "rank", None), int):
                return int(sampler.rank)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank()
        return int(os.environ.get("RANK") or 0)

    def _delivery(
        self, seed: int | None, pin: bool, cuda: Cuda | None, device: torch.device | None
    ) -> Callable[[Any, int], Any] | None:
        channels_last = self.memory_format == torch.channels_last
        if not (self.dtype or channels_last or pin or device or self.batch_transform):
            return None
        device, generators = (device and cuda.device, [cuda.generator]) if cuda else (device, [])
        return delivery.Delivery(self.dtype, channels_last, pin, device, self.batch_transform, generators, seed)
