"""torch's DataLoader, fed from caches."""

import collections
import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils import data

from cachecomp.cache import Sample
from cachecomp.kernels.cuda.runtime import Cuda
from cachecomp.loader import collate, lightning, postprocess
from cachecomp.loader.casting import Cast, Dtypes
from cachecomp.loader.checks import validate_source_sizes
from cachecomp.loader.cuda_fetcher import CudaFetcher
from cachecomp.loader.datasets import caches_under, images_under
from cachecomp.loader.device_prefetch import prefetch_to_device
from cachecomp.loader.executors import AutomaticWorkers, EpochRunner
from cachecomp.loader.fetcher import FetchTask
from cachecomp.loader.index_iterator import IndexIterator
from cachecomp.loader.iterator import DeferredIterator, LoaderIterator
from cachecomp.loader.placement import Placed, gpu_of, validate_device
from cachecomp.loader.samplers import samplers_of
from cachecomp.loader.state import Checkpointer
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
    - `dtype`, `memory_format`: of the model's input, never of targets. `dtype={key: dtype}` names members.
    - `batch_transform`: a callable on each finished batch, such as MixUp.
    """

    _collate: Callable[[Any], Any]  # The `collate_fn` as this loader calls it.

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
        dtype: Dtypes = None,
        memory_format: torch.memory_format | None = None,
        placement: str = "auto",
        batch_transform: Callable[[Any], Any] | None = None,
    ) -> None:
        needs_workers = bool(timeout or multiprocessing_context or persistent_workers or prefetch_factor is not None)
        if num_workers is None:
            num_workers = min(max(1, cores() // local_ranks()), _MOST_WORKERS)
            if not caches_under(dataset):  # More than one worker would repeat an iterable dataset.
                num_workers = (1 if isinstance(dataset, data.IterableDataset) else num_workers) * needs_workers
            num_workers = AutomaticWorkers(num_workers)
        # During a hook, Lightning wraps the classes that existed before it, to record their arguments. This class may
        # be imported later, and Lightning would then take torch's arguments for ours.
        inspect.unwrap(super().__init__.__func__)(  # type: ignore[attr-defined]
            self, dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn, pin_memory, drop_last,
            timeout, worker_init_fn, multiprocessing_context, generator, prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers, pin_memory_device=pin_memory_device, in_order=in_order,
        )  # fmt: skip
        self.device = None if device is None else torch.device(device)
        self.dtype, self.memory_format, self.placement = dtype, memory_format, placement
        self.batch_transform = batch_transform
        self._runner, self._checkpointer = EpochRunner(), Checkpointer()
        self._check_options()
        validate_source_sizes(self)

    def _check_options(self) -> None:
        """Runs for each epoch too, as they may be assigned at any time."""
        for dtype in self.dtype.values() if isinstance(self.dtype, Mapping) else filter(None, [self.dtype]):
            if dtype not in _FLOATS:
                raise ValueError(f"dtype must be one of {', '.join(map(str, _FLOATS))}, not {dtype!r}")
        if self.memory_format not in (None, torch.contiguous_format, torch.channels_last):
            raise ValueError(
                f"memory_format must be torch.contiguous_format or channels_last, not {self.memory_format!r}"
            )
        if self.placement not in _PLACEMENTS:
            raise ValueError(f"placement must be one of {', '.join(_PLACEMENTS)}, not {self.placement!r}")
        self.device = None if self.device is None else torch.device(self.device)
        validate_device(self.device, self.placement)

    def _check_workers(self) -> None:
        """Raises what torch raises as an epoch begins."""
        if self.timeout and not self.num_workers:
            raise AssertionError("timeout needs num_workers > 0")
        if self.num_workers < 0:
            raise AssertionError("num_workers must not be negative")
        if self.num_workers and not self.prefetch_factor:
            raise AssertionError("prefetch_factor must be greater than 0")

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        """The function that was given. It is wrapped if there are options that a copy of this loader would lose."""
        if collate.delivers_itself():  # torch's iterator is asking, on our behalf.
            return self._collate
        given: Callable[[Any], Any] = vars(self)["collate_fn"]
        if not (self.dtype or self.memory_format or self.batch_transform):
            return given
        return collate.CollateAndDeliver(given, self._postprocess(self._cast(), None, False, None, None))

    @collate_fn.setter
    def collate_fn(self, collate_fn: Callable[[Any], Any]) -> None:
        # Lightning re-creates a loader from `vars`, with our own options, so it must find the bare function there.
        self._collate = vars(self)["collate_fn"] = collate.unwrapped(collate_fn)
        if self._collate not in (data.default_collate, data.default_convert):
            self._collate = functools.partial(collate.without_delivery, self._collate)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._check_options()
        withheld = lightning.withheld_state(self)
        if withheld is not None:
            self._checkpointer.load_finished(self, withheld)
        if withheld is not None or self._checkpointer.resumes_between_epochs:
            # As it resumes, Lightning calls `set_epoch` only after `iter`.
            return DeferredIterator(self, self._begin_epoch)
        return self._begin_epoch()

    def _begin_epoch(self) -> LoaderIterator:
        on_host = self.device is None or self.device.type == "cpu"
        pin = self.pin_memory and on_host and bool(caches_under(self.dataset)) and postprocess.can_pin()
        cast, cuda = self._cast(), gpu_of(self)
        fetcher = self._runner.fetcher(self, cast, pin)
        if fetcher:
            self._check_workers()
            self._runner.try_worker_init_fn(
                self, fetcher, rng.mix(torch.initial_seed(), self._checkpointer.progress.seed)
            )
        if cuda:
            fetcher = self._runner.placement.settle(self, cuda, fetcher, self._runner.init_matters)
        if fetcher is None:
            return self._begin_torchs_epoch(cast, cuda)
        with self._checkpointer.begin(self) as (progress, before_first):
            order = IndexIterator(self, progress, before_first)
            runs = order.runs(fetcher.run_rows)
        seed = rng.mix(progress.seed, progress.epoch, self._rank())
        tasks = (FetchTask(run, seed) for run in runs)
        made = self._runner.start(self, fetcher, tasks, seed, pin or (self.pin_memory and cuda is not None))
        arrives_whole = isinstance(fetcher, CudaFetcher) and fetcher.device.complete
        deliver = self._postprocess(cast, seed, pin, cuda, None if arrives_whole else self.device)
        batches = prefetch_to_device(cuda, made, ahead=1) if cuda else made
        return LoaderIterator(self, batches, self._checkpointer, order, deliver if deliver.has_work else None)

    def _begin_torchs_epoch(self, cast: Cast, cuda: Cuda | None) -> LoaderIterator:
        """Leaves a dataset that is not made of caches to torch's own iterator."""
        if self.persistent_workers and self._checkpointer.resumes_a_later_epoch:
            collate.without_delivery(super().__iter__)  # Starts the workers, whose seed is no part of this epoch.
        with self._checkpointer.begin(self) as (progress, _):
            batches = collate.without_delivery(super().__iter__)
            collections.deque(itertools.islice(batches, progress.handed), maxlen=0)
        self._runner.unordered = self.num_workers > 1 and not self.in_order
        if cuda:  # Without workers the dataset draws from the caller's generators, so it is not asked ahead of time.
            batches = prefetch_to_device(cuda, batches, ahead=min(self.num_workers, 1))
        deliver = self._postprocess(cast, None, False, cuda, self.device)
        return LoaderIterator(self, batches, self._checkpointer, None, deliver if deliver.has_work else None)

    @property
    def placed(self) -> Placed | None:
        """How batches get to `device`, and why: a `name` and a `reason`. Asking puts the cache in place."""
        self._check_options()
        if cuda := gpu_of(self):
            fetcher = self._runner.fetcher(self, self._cast(), pin=False)
            self._runner.placement.settle(self, cuda, fetcher, self._runner.init_matters)
            return self._runner.placement.placed
        return Placed("staged", f"{self.device} is no CUDA device, so the CPU's kernels run") if self.device else None

    def state_dict(self) -> dict[str, Any]:
        """Where the latest epoch stands: after the batches that were handed out, whatever was prefetched."""
        return self._checkpointer.save(self, self._runner.unordered)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Have the next iteration go on from there, with the very batches that would have come."""
        self._checkpointer.load(self, state_dict)

    def _rank(self) -> int:
        for sampler in samplers_of(self):
            if isinstance(getattr(sampler, "rank", None), int):
                return int(sampler.rank)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank()
        return int(os.environ.get("RANK") or 0)

    def _cast(self) -> Cast:
        batched = self.batch_sampler is not None
        own_collate = self._collate is not (data.default_collate if batched else data.default_convert)
        dtype = dict(self.dtype) if isinstance(self.dtype, Mapping) else self.dtype  # The user's dict may be edited.
        images = images_under(self.dataset) if dtype or self.memory_format else ()
        return Cast(dtype, self.memory_format, images, own_collate, batched)

    def _postprocess(
        self, cast: Cast, seed: int | None, pin: bool, cuda: Cuda | None, device: torch.device | None
    ) -> postprocess.Postprocess:
        device, generators = (device and cuda.device, [cuda.generator]) if cuda else (device, [])
        needed = cast if cast.dtype or cast.memory_format else None
        return postprocess.Postprocess(needed, self.batch_transform, pin, device, generators, seed)
