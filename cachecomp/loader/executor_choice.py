"""The rule that picks the calling thread, threads or processes for an epoch."""

import multiprocessing
from dataclasses import dataclass
from typing import Any

from cachecomp import tuning
from cachecomp.batch.plan import ReadPlan
from cachecomp.loader.arguments import LoaderArguments
from cachecomp.loader.plan import ExecutorChoice
from cachecomp.loader.view import DatasetView


@dataclass(frozen=True)
class Findings:
    """What running the user's code has shown so far. It holds for one view, so an edited transform starts afresh."""

    view: DatasetView | None = None
    python_seconds: float | None = None  # That the per-sample steps took for one batch.
    processes_failed: bool = False
    init_tried_with: Any = None  # The `worker_init_fn` and the number of workers,
    init_matters: bool = False  # and whether it then failed or changed the dataset.

    def about(self, view: DatasetView | None) -> "Findings":
        """Gives these findings if they are about that view, and else none."""
        return self if self.view is view else Findings(view)

    def has_tried_init(self, arguments: LoaderArguments) -> bool:
        """Tells whether this `worker_init_fn` has been run, in as many workers."""
        return bool(self.init_tried_with == (arguments.worker_init_fn, arguments.num_workers))

    def init_matters_for(self, arguments: LoaderArguments) -> bool:
        """Tells whether this `worker_init_fn` is known to fail or to change the dataset."""
        return self.init_matters and self.has_tried_init(arguments)


def needs_init_trial(arguments: LoaderArguments, reads: ReadPlan, findings: Findings) -> bool:
    """Tells whether `worker_init_fn` must run in processes of its own, as none would otherwise start.

    On a thread it would reseed the caller's generators. Most only set seeds, which no kernel reads.
    """
    if not (arguments.worker_init_fn and arguments.num_workers) or arguments.worker_type == "process":
        return False
    if reads.python_steps or arguments.own_collate:
        return False
    return not (findings.has_tried_init(arguments) and (findings.init_matters or arguments.persistent_workers))


def choose_executor(arguments: LoaderArguments, reads: ReadPlan, findings: Findings, light: bool) -> ExecutorChoice:
    """Picks where batches are made. The batches are the same wherever that is."""
    if arguments.num_workers == 0:
        return ExecutorChoice("inline", "num_workers=0")
    if arguments.worker_type == "process":
        return ExecutorChoice("process", "worker_type='process'")
    if reason := _init_needs_processes(arguments, reads, findings):
        if arguments.worker_type == "thread":
            raise ValueError(
                f"worker_type='thread' cannot be had: {reason}, and it runs only in processes. Use 'auto'."
            )
        return ExecutorChoice("process", reason)
    if arguments.worker_type == "thread":
        return ExecutorChoice("thread", "worker_type='thread'")

    if _is_mostly_python(reads):
        choice = _for_python_steps(arguments, findings)
    elif arguments.own_collate and not arguments.workers_are_automatic:
        choice = ExecutorChoice("process", "collate_fn is your own, and workers were asked for")
    elif reads.python_steps:
        choice = ExecutorChoice("thread", "kernels finish the images, which a trip between processes would only slow")
    else:
        choice = ExecutorChoice("thread", "no step runs per sample, and kernels do not hold the GIL")
    if choice.name == "thread" and light and not arguments.timeout:
        return ExecutorChoice("inline", f"rows under {tuning.LIGHT_ROW_BYTES} bytes are read quicker than handed over")
    return choice


def _init_needs_processes(arguments: LoaderArguments, reads: ReadPlan, findings: Findings) -> str:
    """Says why the batches must be made where `worker_init_fn` ran, or nothing."""
    if arguments.worker_init_fn is not None and (reads.python_steps or arguments.own_collate):
        return "your steps or collate_fn could see what worker_init_fn sets"
    if findings.init_matters_for(arguments):
        return "worker_init_fn changes the dataset or fails"
    return ""


def _is_mostly_python(reads: ReadPlan) -> bool:
    """Tells whether steps run per sample, unless those only touch labels beside images that kernels have finished."""
    if any(planned.pipeline.primary and planned.python_steps for planned in reads.pipelines):
        return True
    finished_images = any(output.program and output.program.leaf.dtype != "uint8" for output in reads.outputs)
    return bool(reads.python_steps) and not finished_images


def _for_python_steps(arguments: LoaderArguments, findings: Findings) -> ExecutorChoice:
    """Picks for steps that run per sample.

    Nothing but a timing tells their cost: processes make a cheap step several times slower, and a dear one faster.
    """
    if not arguments.workers_are_automatic:
        return ExecutorChoice("process", "steps run per sample, and workers were asked for")
    if arguments.num_workers == 1:
        return ExecutorChoice("thread", "this rank has only one core")
    if not _can_fork():
        return ExecutorChoice("thread", "processes cannot be forked here, and other ways need a main guard")
    if findings.processes_failed:
        return ExecutorChoice("thread", "processes failed, perhaps as /dev/shm is full")
    limit = f"processes pay from {tuning.WORTH_A_PROCESS_SECONDS * 1e3:g} ms"
    if findings.python_seconds is None:
        return ExecutorChoice("timed", f"steps run per sample: the first two batches will be timed, and {limit}")
    reason = f"a batch took {findings.python_seconds * 1e3:.2f} ms of Python, and {limit}"
    return ExecutorChoice("process" if findings.python_seconds > tuning.WORTH_A_PROCESS_SECONDS else "thread", reason)


def _can_fork() -> bool:
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return method == "fork" and not multiprocessing.current_process().daemon
