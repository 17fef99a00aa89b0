"""Resolving a loader's arguments into the plan for an epoch."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from cachecomp import machine, tuning
from cachecomp.batch.cuda import placement
from cachecomp.batch.cuda.backend import CudaBackend
from cachecomp.batch.cuda.placement import Placed
from cachecomp.batch.plan import OutputFormat
from cachecomp.batch.reader import BatchReader
from cachecomp.cache import Cache, pipelines_of
from cachecomp.kernels.cuda import runtime
from cachecomp.kernels.cuda.runtime import Cuda
from cachecomp.live_cache import LiveCache
from cachecomp.loader import postprocess
from cachecomp.loader.arguments import LoaderArguments
from cachecomp.loader.casting import Cast
from cachecomp.loader.datasets import DatasetTree
from cachecomp.loader.executor_choice import Findings, choose_executor, needs_init_trial
from cachecomp.loader.plan import CachePlan, ExecutorChoice, LoaderPlan
from cachecomp.loader.samplers import BlockShuffleSampler
from cachecomp.loader.view import DatasetView, input_images


def plan_cast(arguments: LoaderArguments, caches: list[Cache]) -> Cast:
    """Resolves `dtype` and `memory_format` against what the caches tell of the model's input."""
    dtype = arguments.dtype
    if isinstance(dtype, Mapping):
        dtype = dict(dtype)  # The user's dict may be edited.
    images = input_images(caches) if dtype or arguments.memory_format else ()
    return Cast(dtype, arguments.memory_format, images, arguments.own_collate, arguments.batched)


class Planner:
    """Makes a loader's plans. It keeps what is costly to make again: the readers, and the caches' place on a GPU."""

    def __init__(self) -> None:
        self._view: DatasetView | None = None
        self._placed_for: Any = None
        self._placement: tuple[CudaBackend, Placed] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Planner, ()

    def plan(self, arguments: LoaderArguments, findings: Findings) -> LoaderPlan:
        """Decides how the next epoch runs. It draws no random number and runs none of the user's code."""
        tree = DatasetTree.of(arguments.dataset)
        caches = tree.caches
        cast = plan_cast(arguments, caches)
        device = arguments.device
        cuda = runtime.cuda_for(device) if device and device.type == "cuda" else None
        view = self._current_view(arguments, caches, cast) if caches else None
        if view is None or not view.can_mix:
            for node in tree:
                if isinstance(node.dataset, Cache):
                    pipelines_of(node.dataset)  # Raises for an edit that single samples are too quick to look for.
            self._placed_for = self._placement = None
            placed = _placed_on_host(arguments, cuda, "the dataset is not made of caches that are alike")
            return LoaderPlan(arguments, tree, _leave_to_torch(arguments, tree), cast, cuda, placed)

        arguments.validate_workers()
        findings = findings.about(view)
        obstacle = _gpu_obstacle(arguments, view, findings)
        if cuda and not obstacle:
            backend, placed = self._place(arguments, cuda, view)
        else:
            self._placed_for = self._placement = backend = None
            placed = _placed_on_host(arguments, cuda, obstacle)

        reader = view.reader
        pin = arguments.pin_memory and (device is None or device.type == "cpu") and postprocess.can_pin()
        light = _is_light(reader, backend)
        plan = CachePlan(
            arguments,
            tree,
            choose_executor(arguments, reader.plan, findings, light),
            cast,
            cuda,
            placed,
            view,
            backend,
            pin,
            light,
            rows_per_read=_rows_per_read(arguments, reader, light, pin),
            prefetch=(arguments.prefetch_factor or 0) * arguments.num_workers,
            tries_worker_init_fn=needs_init_trial(arguments, reader.plan, findings),
        )
        return _sized_for_gpu(plan, backend) if backend else plan

    def _current_view(self, arguments: LoaderArguments, caches: list[Cache], cast: Cast) -> DatasetView:
        output_format = OutputFormat(cast.fused_dtypes(), cast.fused_channels_last())
        sampler = arguments.samplers[-1]
        # Through a Subset, neighbouring indices need not be neighbouring rows.
        in_blocks = isinstance(sampler, BlockShuffleSampler) and arguments.dataset is caches[0]
        block_size = sampler.block_size if in_blocks else 1
        if self._view is None or (self._view.output_format, self._view.block_size) != (output_format, block_size):
            self._view = DatasetView(caches, output_format, block_size)
        else:
            self._view = self._view.refreshed(caches)
        return self._view

    def _place(self, arguments: LoaderArguments, cuda: Cuda, view: DatasetView) -> tuple[CudaBackend, Placed]:
        """Puts the caches in place for the GPU. The choice stands until the caches, steps or device change."""
        wanted = cuda, arguments.placement, view
        if self._placement is None or self._placed_for != wanted:
            transfers, placed = placement.place(cuda, view.reader, arguments.placement, arguments.replicas > 1)
            self._placement = CudaBackend(cuda, view.reader, transfers), placed
            self._placed_for = wanted
        return self._placement


def _sized_for_gpu(plan: CachePlan, backend: CudaBackend) -> CachePlan:
    """Sizes the launches, and fits the reads and the prefetching to them and to the pinned memory."""
    reader = backend.reader
    launch_bytes = tuning.LAUNCH_BYTES
    if plan.placed and plan.placed.name == "resident":  # A batch can take the GPU less time than its launch.
        launch_bytes *= max(1, backend.cuda.memory()[1] // tuning.GPU_BYTES_PER_LAUNCH)
    stored_bytes = sum(field.row_bytes for field in reader.fields.values())  # More than a small crop of them.
    rows_per_launch = max(1, launch_bytes // max(reader.row_bytes, stored_bytes))
    host_bytes = _host_row_bytes(backend)
    if _reads_in_place(backend):
        rows_per_read = min(max(plan.rows_per_read, tuning.GPU_READ_ROWS), tuning.READ_BYTES // host_bytes)
        staged_bytes = host_bytes
    else:
        rows_per_read = min(plan.rows_per_read, rows_per_launch)
        staged_bytes = max(host_bytes, reader.row_bytes)
    read_bytes = staged_bytes * max(plan.arguments.batch_size or 1, rows_per_read)
    staging_room = int(machine.memory_room() * tuning.STAGING_SHARE_OF_HOST) // machine.local_ranks()
    prefetch = min(plan.prefetch, max(1, staging_room // read_bytes))
    return dataclasses.replace(
        plan, rows_per_read=max(1, rows_per_read), rows_per_launch=rows_per_launch, prefetch=prefetch
    )


def _leave_to_torch(arguments: LoaderArguments, tree: DatasetTree) -> ExecutorChoice:
    """Says why torch's iterator must load the dataset, or raises if threads were asked for."""
    if any(isinstance(dataset, LiveCache) for dataset in tree.foreign):
        reason = "the dataset's own __getitem__ runs on the results of its cached method"
    elif foreign := tree.foreign:
        reason = f"{type(foreign[0]).__name__} is no plain Cache, Subset or ConcatDataset"
    else:
        reason = "the concatenated caches differ in structure, or in steps that run per sample"
    if arguments.worker_type == "thread":
        raise ValueError(
            f"worker_type='thread' cannot be had: {reason}, and torch's loader has no threads. Use 'auto'."
        )
    return ExecutorChoice("torch", reason)


def _placed_on_host(arguments: LoaderArguments, cuda: Cuda | None, obstacle: str) -> Placed | None:
    """Gives the placement for batches that the CPU makes."""
    if cuda:
        return placement.staged(arguments.placement, obstacle)
    if arguments.device:
        return Placed("staged", f"{arguments.device} is no CUDA device, so the CPU's kernels run")
    return None


def _gpu_obstacle(arguments: LoaderArguments, view: DatasetView, findings: Findings) -> str:
    """Says why whole batches must be made on the host, or nothing."""
    if findings.init_matters_for(arguments):
        return "worker_init_fn changes the dataset in the workers"
    if steps := view.reader.plan.python_steps:
        return f"the step {getattr(steps[0].call, '__name__', steps[0].name)} runs per sample, on the CPU"
    if view.reader.plan.runs_python:
        return "the samples are put together in Python"
    if not arguments.batched:
        return "batch_size=None gives single samples"
    if arguments.own_collate:
        return "collate_fn takes samples on the host"
    if len(view.readers) > 1:
        return "the concatenated caches differ in their shapes or steps"
    if arguments.worker_type == "process":
        return "worker processes never use CUDA"
    return ""


def _reads_in_place(backend: CudaBackend) -> bool:
    """Tells whether the GPU reads some field by itself, resident or mapped."""
    return len(backend.on_host) < len(backend.reader.fields)


def _host_row_bytes(backend: CudaBackend) -> int:
    return max(1, sum(field.row_bytes for field in backend.on_host))


def _is_light(reader: BatchReader, backend: CudaBackend | None) -> bool:
    """Tells whether the host has so little to do for a row that a thread would only slow it."""
    if backend and _reads_in_place(backend):
        return _host_row_bytes(backend) < tuning.LIGHT_ROW_BYTES
    return reader.row_bytes < tuning.LIGHT_ROW_BYTES and not reader.plan.has_programs


def _rows_per_read(arguments: LoaderArguments, reader: BatchReader, light: bool, pin: bool) -> int:
    """Tells up to how many rows consecutive batches are read together, which spreads Python's cost over them."""
    if arguments.batched and not arguments.own_collate and not reader.plan.runs_python:
        most_rows = tuning.READ_ROWS
    elif light:
        most_rows = tuning.READ_LIGHT_ROWS_IN_PYTHON
    else:
        most_rows = tuning.READ_ROWS_IN_PYTHON
    most_bytes = tuning.READ_BYTES_IF_PINNED if pin else tuning.READ_BYTES
    return max(1, min(most_bytes // max(1, reader.row_bytes), most_rows))
