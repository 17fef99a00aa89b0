"""A frozen record of a loader's arguments, which the stages get in place of the loader."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from cachecomp.batch.cuda.placement import PLACEMENTS, validate_device
from cachecomp.loader.casting import Dtypes

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_WORKER_TYPES = ("auto", "thread", "process")


class AutomaticWorkers(int):
    """A `num_workers` that the user left to us. It stays marked so when Lightning passes it to a new loader."""


@dataclass(frozen=True)
class LoaderArguments:
    """The DataLoader's attributes of the same names, as they were at one moment. Most can change between epochs."""

    dataset: Any
    sampler: Any
    batch_sampler: Any
    generator: torch.Generator | None
    collate_fn: Callable[[Any], Any]
    num_workers: int
    worker_type: str
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any
    persistent_workers: bool
    prefetch_factor: int | None
    timeout: float
    in_order: bool
    pin_memory: bool
    device: torch.device | None
    placement: str
    dtype: Dtypes
    memory_format: torch.memory_format | None
    batch_transform: Callable[[Any], Any] | None

    @property
    def batched(self) -> bool:
        """Whether samples are collated, as they are unless `batch_size=None`."""
        return self.batch_sampler is not None

    @property
    def batch_size(self) -> int | None:
        """The batch sampler's size of a batch, if it tells one."""
        return getattr(self.batch_sampler, "batch_size", None)

    @property
    def own_collate(self) -> bool:
        """Whether `collate_fn` is the user's rather than torch's."""
        return self.collate_fn is not (data.default_collate if self.batched else data.default_convert)

    @property
    def samplers(self) -> list[Any]:
        """The outermost sampler, and those that it wraps."""
        found: list[Any] = []
        sampler = self.batch_sampler if self.batched else self.sampler
        while sampler is not None and all(sampler is not outer for outer in found):
            found.append(sampler)
            sampler = getattr(sampler, "sampler", None)
        return found

    @property
    def replicas(self) -> int:
        """How many ranks the samplers share an epoch among."""
        return max(int(getattr(sampler, "num_replicas", 1)) for sampler in self.samplers)

    @property
    def rank(self) -> int:
        """This process's rank: the sampler's, else the process group's, else the launcher's."""
        for sampler in self.samplers:
            if isinstance(getattr(sampler, "rank", None), int):
                return int(sampler.rank)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank()
        return int(os.environ.get("RANK") or 0)

    @property
    def workers_are_automatic(self) -> bool:
        """Whether nothing about workers was asked for, so that the loader is free to choose."""
        asked = self.timeout or self.multiprocessing_context or self.worker_init_fn or not self.in_order
        return isinstance(self.num_workers, AutomaticWorkers) and self.worker_type == "auto" and not asked

    def validate(self) -> None:
        """Checks the arguments that torch's loader does not have."""
        dtypes = self.dtype.values() if isinstance(self.dtype, Mapping) else filter(None, [self.dtype])
        for dtype in dtypes:
            if dtype not in _FLOATS:
                raise ValueError(f"dtype must be one of {', '.join(map(str, _FLOATS))}, not {dtype!r}")
        if self.memory_format not in (None, torch.contiguous_format, torch.channels_last):
            raise ValueError(
                f"memory_format must be torch.contiguous_format or channels_last, not {self.memory_format!r}"
            )
        if self.placement not in PLACEMENTS:
            raise ValueError(f"placement must be one of {', '.join(PLACEMENTS)}, not {self.placement!r}")
        validate_device(self.device, self.placement)
        if self.worker_type not in _WORKER_TYPES:
            raise ValueError(f"worker_type must be one of {', '.join(_WORKER_TYPES)}, not {self.worker_type!r}")
        if self.worker_type != "auto" and self.num_workers == 0:
            raise ValueError(f"worker_type={self.worker_type!r} needs num_workers > 0")
        if self.worker_type == "thread" and self.multiprocessing_context:
            raise ValueError("worker_type='thread' starts no processes, so leave out multiprocessing_context")

    def validate_workers(self) -> None:
        """Raises what torch's iterator raises as an epoch begins."""
        if self.timeout and not self.num_workers:
            raise AssertionError("timeout needs num_workers > 0")
        if self.num_workers < 0:
            raise AssertionError("num_workers must not be negative")
        if self.num_workers and not self.prefetch_factor:
            raise AssertionError("prefetch_factor must be greater than 0")
