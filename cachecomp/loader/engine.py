"""Deciding where an epoch's batches are made: on the calling thread, on prefetch threads, or in processes."""

import itertools
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from cachecomp.batch import buffers
from cachecomp.loader.maker import Maker, Task
from cachecomp.loader.placement import Placement
from cachecomp.loader.processes import Processes, can_fork
from cachecomp.loader.samplers import BlockShuffleSampler, samplers_of
from cachecomp.loader.selection import Selection, caches_under
from cachecomp.loader.threads import prefetched

if TYPE_CHECKING:
    from cachecomp.loader.dataloader import DataLoader

_WORTH_A_PROCESS = 2.5e-3  # Seconds of Python for a batch; sending one between processes costs about as much.


class Engine:
    """What a loader keeps from epoch to epoch."""

    def __init__(self, automatic: bool) -> None:
        self.placement = Placement()
        self._automatic = automatic  # Nothing about workers was asked for, so we may choose.
        self._selection: Selection | None = None
        self._buffers: buffers.Buffers | None = None
        self._processes: Processes | None = None
        self._slow_python: bool | None = None
        self._workers_greeted = False

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return Engine, (self._automatic,)

    def maker(self, loader: "DataLoader", pin: bool) -> Maker | None:
        """None for a dataset that is not made of caches."""
        if not (caches := caches_under(loader.dataset)):
            return None
        if self._selection is None or not self._selection.is_current(caches):
            # A collate_fn is given what the dataset gave; its result is converted afterwards.
            fused = loader.collate_fn is torch.utils.data.default_collate
            channels_last = fused and loader.memory_format == torch.channels_last
            self._selection = Selection(caches, loader.dtype if fused else None, channels_last)
            self._processes = self._slow_python = None
        if not self._selection.can_mix:
            return None
        if loader.dataset is caches[0]:  # Through a Subset, neighbouring indices need not be neighbouring rows.
            sampler = samplers_of(loader)[-1]
            self._selection.reader.ahead.block_size = (
                sampler.block_size if isinstance(sampler, BlockShuffleSampler) else 1
            )
        self._buffers = self._buffers or buffers.Buffers(
            spare=(_ahead(loader) + 3) * len(self._selection.reader.fields)
        )
        rows_of, allocate = self._selection.rows_of(loader.dataset), buffers.pinned if pin else self._buffers.allocate
        return Maker(self._selection, rows_of, loader.collate_fn, loader.batch_sampler is not None, allocate)

    def start(self, loader: "DataLoader", maker: Maker, tasks: Iterator[Task], seed: int, pin: bool) -> Iterator[Any]:
        """The epoch's batches. With workers, work on them begins at once."""
        if loader.timeout and not loader.num_workers:  # torch raises these as the epoch begins, and of this type.
            raise AssertionError("timeout needs num_workers > 0")
        if loader.num_workers and not loader.prefetch_factor:
            raise AssertionError("prefetch_factor must be greater than 0")
        if loader.num_workers == 0:
            return itertools.chain.from_iterable(map(maker.make, tasks))
        maker.may_run_ahead = True
        # Pixels that a kernel has finished would only be slowed by a trip between processes.
        finished = any(program.leaf.dtype != "uint8" for program in maker.reader.programs.values())
        light_steps = finished and not any(pipeline.primary for pipeline, _ in maker.reader.per_sample)
        in_python = bool(maker.reader.per_sample) and not light_steps
        if not self._automatic:
            if in_python or maker.own_collate:
                return self._in_processes(loader, maker, tasks, seed, pin)
            if loader.worker_init_fn and not self._workers_greeted:
                # On a thread it would reseed the caller's generators, so it gets real workers, with nothing to do.
                list(Processes(loader, maker, pin=False).batches(iter(()), seed))
                self._workers_greeted = True
        elif in_python and loader.num_workers > 1 and can_fork():
            first, tasks = self._time_first(maker, tasks) if self._slow_python is None else ([], tasks)
            if self._slow_python:
                return itertools.chain(first, self._in_processes(loader, maker, tasks, seed, pin))
            return itertools.chain(first, _on_threads(loader, maker, tasks))
        return _on_threads(loader, maker, tasks)

    def _time_first(self, maker: Maker, tasks: Iterator[Task]) -> tuple[list[Any], Iterator[Task]]:
        """Make the first batches here. Returns them, and the tasks that remain."""
        batches: list[Any] = []
        for task in tasks:
            rest, seconds = task.each(), []
            for each in rest:  # The very first may pay for imports, so a slow one gets a second chance.
                columns = maker.gather(each)
                started = time.perf_counter()
                batches += maker.finish(each, columns)
                seconds.append(time.perf_counter() - started)
                if len(seconds) == 2:
                    break
            self._slow_python = min(seconds) > _WORTH_A_PROCESS
            return batches, itertools.chain(rest, tasks)
        return batches, tasks

    def _in_processes(
        self, loader: "DataLoader", maker: Maker, tasks: Iterator[Task], seed: int, pin: bool
    ) -> Iterator[Any]:
        processes = self._processes or Processes(loader, maker, pin)
        self._processes = processes if loader.persistent_workers else None
        return processes.batches(tasks, seed)


def _ahead(loader: "DataLoader") -> int:
    return (loader.prefetch_factor or 0) * loader.num_workers


def _on_threads(loader: "DataLoader", maker: Maker, tasks: Iterator[Task]) -> Iterator[Any]:
    if maker.is_light and not loader.timeout:
        first = list(itertools.islice(tasks, 1))  # The sampler draws now, as it does for torch's workers.
        return itertools.chain.from_iterable(map(maker.make, itertools.chain(first, tasks)))
    ahead = min(_ahead(loader), maker.most_ahead(getattr(loader.batch_sampler, "batch_size", 1)))
    gathered = prefetched(maker.gather, tasks, loader.num_workers, ahead, loader.timeout)
    next(gathered)
    return itertools.chain.from_iterable(itertools.starmap(maker.finish, gathered))  # type: ignore[arg-type]
