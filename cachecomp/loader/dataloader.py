"""torch's DataLoader, fed from caches."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils import data

import cachecomp_lightning
from cachecomp import machine, tuning
from cachecomp.batch.cuda.placement import Placed
from cachecomp.cache import Sample
from cachecomp.loader import collate
from cachecomp.loader.arguments import AutomaticWorkers, LoaderArguments
from cachecomp.loader.casting import Dtypes
from cachecomp.loader.checks import validate_source_sizes
from cachecomp.loader.datasets import DatasetTree
from cachecomp.loader.device_prefetch import prefetch_to_device
from cachecomp.loader.executors import Executors
from cachecomp.loader.fetcher import FetchTask
from cachecomp.loader.index_iterator import IndexIterator
from cachecomp.loader.iterator import DeferredIterator, LoaderIterator
from cachecomp.loader.plan import CachePlan, LoaderPlan
from cachecomp.loader.planner import Planner, plan_cast
from cachecomp.loader.postprocess import Postprocess
from cachecomp.loader.state import Checkpointer
from cachecomp.steps import rng

_log = logging.getLogger(__name__)
_ATTRIBUTES = [field.name for field in dataclasses.fields(LoaderArguments) if field.name != "collate_fn"]


class DataLoader(data.DataLoader[Sample]):
    """A drop-in for torch's DataLoader that slices whole batches from caches. Other datasets load as they do there.

    Beyond torch's arguments:

    - `num_workers` defaults to automatic. Workers are threads, or processes where your own Python needs them.
    - `worker_type`: "thread" or "process" overrides that choice, which `explain()` tells.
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
        worker_type: str = "auto",
    ) -> None:
        tree = DatasetTree.of(dataset)
        if num_workers is None:
            asked = timeout or multiprocessing_context or persistent_workers or prefetch_factor is not None
            num_workers = _automatic_workers(tree, needed=bool(asked) or worker_type != "auto")
        # During a hook, Lightning wraps the classes that existed before it, to record their arguments. This class may
        # be imported later, and Lightning would then take torch's arguments for ours.
        inspect.unwrap(super().__init__.__func__)(  # type: ignore[attr-defined]
            self, dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn, pin_memory, drop_last,
            timeout, worker_init_fn, multiprocessing_context, generator, prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers, pin_memory_device=pin_memory_device, in_order=in_order,
        )  # fmt: skip
        self.device = None if device is None else torch.device(device)
        self.dtype = dtype
        self.memory_format = memory_format
        self.placement = placement
        self.batch_transform = batch_transform
        self.worker_type = worker_type
        self._planner = Planner()
        self._executors = Executors()
        self._checkpointer = Checkpointer()
        validate_source_sizes(tree, self._arguments().samplers)

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        """The function that was given. It is wrapped if there are options that a copy of this loader would lose."""
        if collate.delivers_itself():  # torch's iterator is asking, on our behalf.
            return self._collate
        given: Callable[[Any], Any] = vars(self)["collate_fn"]
        if not (self.dtype or self.memory_format or self.batch_transform):
            return given
        cast = plan_cast(self._arguments(), DatasetTree.of(self.dataset).caches)
        return collate.CollateAndDeliver(given, Postprocess(cast, self.batch_transform))

    @collate_fn.setter
    def collate_fn(self, collate_fn: Callable[[Any], Any]) -> None:
        # Lightning re-creates a loader from `vars`, with our own options, so it must find the bare function there.
        self._collate = vars(self)["collate_fn"] = collate.unwrapped(collate_fn)
        if self._collate not in (data.default_collate, data.default_convert):
            self._collate = functools.partial(collate.without_delivery, self._collate)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        resumed = cachecomp_lightning.begin_epoch(self)
        if resumed:
            arguments = self._arguments()
            self._checkpointer.load_if_it_fits(arguments, resumed.state, resumed.epoch_ended)
            if resumed.restore_now:
                self._checkpointer.restore_generators_now(arguments)
            if resumed.starts_twice:
                return DeferredIterator(self.__len__, self._begin_epoch_twice)
        if self._checkpointer.resumes_between_epochs or (resumed and resumed.epoch_ended):
            # As it resumes, Lightning calls `set_epoch` only after `iter`.
            return DeferredIterator(self.__len__, self._begin_epoch)
        return self._begin_epoch()

    def _begin_epoch(self) -> LoaderIterator:
        """Plans an epoch and composes its stages: indices, read, collate, transfer, postprocess."""
        plan = self._plan_epoch()
        if not isinstance(plan, CachePlan):
            return self._begin_torchs_epoch(plan)
        with self._checkpointer.begin(plan.arguments, plan.in_order) as progress:
            groups = IndexIterator(plan.arguments, progress, plan.rows_per_read)
        seed = rng.mix(progress.state.seed, progress.state.epoch, plan.arguments.rank)
        tasks = (FetchTask(group, seed) for group in groups)
        chunks = self._executors.map(plan, tasks, seed)
        if plan.cuda:
            batches = prefetch_to_device(plan.cuda, chunks, ahead=1)
        else:
            batches = itertools.chain.from_iterable(chunks)
        return LoaderIterator(self.__len__, batches, progress, plan.postprocess(seed))

    def _begin_epoch_twice(self) -> LoaderIterator:
        """Begins an epoch only for its draws, and then the one to use."""
        self._begin_epoch()
        return self._begin_epoch()

    def _begin_torchs_epoch(self, plan: LoaderPlan) -> LoaderIterator:
        """Leaves a dataset that is not made of caches to torch's own iterator, and does only the last two stages."""
        _log.info("Executor: %s, because %s.", *plan.executor)
        if self.persistent_workers and self._checkpointer.resumes_a_later_epoch:
            collate.without_delivery(super().__iter__)  # Starts the workers, whose seed is no part of this epoch.
        with self._checkpointer.begin(plan.arguments, plan.in_order) as progress:
            batches = collate.without_delivery(super().__iter__)
            collections.deque(itertools.islice(batches, progress.state.handed), maxlen=0)
        if plan.cuda:
            # Without workers the dataset draws from the caller's generators, so it is not asked ahead of time.
            chunks = map(list, zip(batches, strict=True))  # Unlike a generator, it goes on after an error.
            batches = prefetch_to_device(plan.cuda, chunks, ahead=min(self.num_workers, 1))
        return LoaderIterator(self.__len__, batches, progress, plan.postprocess(None))

    def explain(self) -> str:
        """Says what the next epoch will run where, and why. With a GPU, asking puts the cache in place."""
        return self._plan().explain()

    @property
    def placed(self) -> Placed | None:
        """How batches get to `device`, and why: a `name` and a `reason`. Asking puts the cache in place."""
        return None if self.device is None else self._plan().placed

    def state_dict(self) -> dict[str, Any]:
        """Tells where the latest epoch stands: after the batches that were yielded, whatever was prefetched."""
        length = None
        with contextlib.suppress(TypeError):
            length = len(self)
        return self._checkpointer.save(self._arguments(), length, cachecomp_lightning.has_ended_epoch(self))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Has the next iteration go on from there, with exactly the batches that would have come."""
        self._checkpointer.load(self._arguments(), state_dict)

    def _arguments(self) -> LoaderArguments:
        """Checks and freezes the attributes, which may have been assigned since the last epoch."""
        self.device = None if self.device is None else torch.device(self.device)
        arguments = LoaderArguments(collate_fn=self._collate, **{name: getattr(self, name) for name in _ATTRIBUTES})
        arguments.validate()
        return arguments

    def _plan(self) -> LoaderPlan:
        return self._planner.plan(self._arguments(), self._executors.findings)

    def _plan_epoch(self) -> LoaderPlan:
        """Makes the plan to run, which may first need to know what `worker_init_fn` does."""
        plan = self._plan()
        if isinstance(plan, CachePlan) and plan.tries_worker_init_fn:
            self._executors.try_worker_init_fn(plan, rng.mix(torch.initial_seed(), self._checkpointer.state.seed))
            plan = self._plan()
        return plan


def _automatic_workers(tree: DatasetTree, needed: bool) -> AutomaticWorkers:
    """Picks `num_workers`. Other datasets than caches get none, as under torch, unless another argument needs them."""
    if not tree.caches and not needed:
        return AutomaticWorkers(0)
    if isinstance(tree.dataset, data.IterableDataset):  # More than one worker would repeat it.
        return AutomaticWorkers(1)
    return AutomaticWorkers(min(max(1, machine.cores() // machine.local_ranks()), tuning.MOST_LOADER_WORKERS))
