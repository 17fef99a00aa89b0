"""What a loader will do in an epoch, as a frozen record, and that record in words."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cachecomp.batch.cuda.backend import CudaBackend
from cachecomp.batch.cuda.placement import Placed
from cachecomp.kernels.cuda.runtime import Cuda
from cachecomp.loader.arguments import LoaderArguments
from cachecomp.loader.casting import Cast
from cachecomp.loader.datasets import DatasetTree
from cachecomp.loader.postprocess import Postprocess
from cachecomp.loader.view import DatasetView


class ExecutorChoice(NamedTuple):
    """Where batches are made, and why.

    "timed" stands for threads or processes, as the time that the first batches spend in Python will decide.
    "torch" is torch's own iterator, with the workers that it is given.
    """

    name: Literal["inline", "thread", "process", "timed", "torch"]
    reason: str


@dataclass(frozen=True)
class LoaderPlan:
    """The decisions for one epoch, which the stages carry out. By itself it leaves the loading to torch's iterator."""

    arguments: LoaderArguments
    tree: DatasetTree
    executor: ExecutorChoice
    cast: Cast
    cuda: Cuda | None
    placed: Placed | None

    @property
    def in_order(self) -> bool:
        """Whether the batches come in the sampler's order."""
        arguments = self.arguments
        return arguments.in_order or arguments.num_workers < 2 or self.executor.name not in ("process", "torch")

    def postprocess(self, seed: int | None) -> Postprocess:
        """Makes the last stage. With a seed, `batch_transform` gets generators that are seeded for each batch."""
        transform = self.arguments.batch_transform
        if self.cuda:
            return Postprocess(self.cast, transform, False, self.cuda.device, [self.cuda.generator], seed)
        return Postprocess(self.cast, transform, False, self.arguments.device, (), seed)

    def explain(self) -> str:
        """Says what runs where, and why."""
        lines = self._loading()
        if self.placed is not None:
            lines.append(f"Device: {self.arguments.device}, {self.placed.name}, because {self.placed.reason}.")
        if last := self._last_steps():
            lines.append(f"Last, on the calling thread: {', '.join(last)}.")
        return "\n".join(lines)

    def _loading(self) -> list[str]:
        count = self.arguments.num_workers
        return [
            f"Reading: sample by sample, by torch's own loader, because {self.executor.reason}.",
            f"Workers: {_counted(count, 'process', 'processes') if count else 'the calling thread'}.",
        ]

    def _last_steps(self) -> list[str]:
        steps = []
        if isinstance(self.cast.dtype, Mapping):
            steps += [f"ensure {dtype} for member {key!r}" for key, dtype in self.cast.dtype.items()]
        elif self.cast.dtype:
            steps.append(f"ensure {self.cast.dtype} for the model's input")
        if self.cast.memory_format:
            steps.append(f"ensure {self.cast.memory_format} for the model's input")
        if self.arguments.batch_transform is not None:
            steps.append("run batch_transform")
        return steps


@dataclass(frozen=True)
class CachePlan(LoaderPlan):
    """The plan for a dataset that is made of caches, whose batches are gathered whole."""

    view: DatasetView
    gpu_backend: CudaBackend | None  # None where the CPU makes the batches.
    pin: bool
    light_rows: bool
    tries_worker_init_fn: bool
    rows_per_read: int
    prefetch: int  # Reads that threads make ahead of time.
    rows_per_launch: int = 1

    def postprocess(self, seed: int | None) -> Postprocess:
        stage = dataclasses.replace(super().postprocess(seed), pin=self.pin)
        if self.gpu_backend and self.gpu_backend.complete:  # Nothing is left to move.
            return dataclasses.replace(stage, device=None)
        return stage

    def _loading(self) -> list[str]:
        samples = _counted(len(self.tree.dataset), "sample", "samples")
        caches = _counted(len({id(cache) for cache in self.tree.caches}), "cache", "caches")
        kernels = "the GPU's" if self.gpu_backend and self.gpu_backend.transfers else "the CPU's"
        amount = "a batch at a time"
        if self.executor.name != "process" and self.rows_per_read >= 2 * (self.arguments.batch_size or 1):
            amount = f"in groups of batches, of up to {self.rows_per_read:,} rows"
        lines = [f"Reading: {samples} of {caches}, by {kernels} kernels, {amount}."]
        for reader in self.view.readers:
            lines += [f"  {line}" for line in reader.plan.lines()]
        lines.append(f"Workers: {self._workers()}, because {self.executor.reason}.")
        in_python = [step.name for step in self.view.reader.plan.python_steps]
        if self.arguments.own_collate:
            in_python.append("collate_fn")
        if in_python:
            places = {"process": "in the processes", "timed": "in the processes, or else on the calling thread"}
            lines.append(
                f"In Python: {', '.join(in_python)}, {places.get(self.executor.name, 'on the calling thread')}."
            )
        if self.tries_worker_init_fn:
            lines.append("worker_init_fn: tried first, in short-lived processes, to see whether it edits the dataset.")
        return lines

    def _workers(self) -> str:
        threads = _counted(self.arguments.num_workers, "thread", "threads")
        processes = _counted(self.arguments.num_workers, "process", "processes")
        match self.executor.name:
            case "thread":
                return f"{threads}, up to {_counted(self.prefetch, 'read', 'reads')} ahead"
            case "process":
                return processes
            case "timed":
                return f"{threads} or {processes}"
        return "the calling thread"

    def _last_steps(self) -> list[str]:
        steps = super()._last_steps()
        if self.pin:
            steps.append("pin what is not pinned yet")
        return steps


def _counted(count: int, singular: str, plural: str) -> str:
    return f"{count:,} {singular if count == 1 else plural}"
