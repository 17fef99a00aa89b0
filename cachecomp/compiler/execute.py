"""Carrying out the row sets' tasks, round after round until no more rows are skipped."""

import collections
import shutil
from collections.abc import Callable
from typing import Never

from tqdm import tqdm

from cachecomp.compiler.environment import Environment
from cachecomp.compiler.executors import run_tasks
from cachecomp.compiler.plan import Plan
from cachecomp.compiler.rowwork import FieldBuildPlan, Schedule
from cachecomp.compiler.task import Job, ShardGroup, ShardTask


def progress_bar(label: str, total: int | None) -> "tqdm[Never]":
    """Silent unless stderr is a terminal."""
    return tqdm(desc=label, total=total, unit=" samples", disable=None, dynamic_ncols=True, smoothing=0.05)


def make_pieces(plan: Plan, say: Callable[[str], None]) -> dict[str, list[ShardGroup]]:
    schedules, label = plan.schedules, plan.label
    while True:
        for name, schedule in schedules.items():
            _run(plan, plan.work[name], schedule, label, say)
        pieces = {name: [piece for piece in each.pieces if piece] for name, each in schedules.items()}
        if not any(
            piece.faults for each in schedules.values() for number in each.tasks if (piece := each.pieces[number])
        ):
            return pieces
        # Shards must be full, so the rows after a skipped one move up. They are copied, not made again.
        schedules = {name: work.schedule(plan.wanted_or_fail()) for name, work in plan.work.items()}
        label = "closing gaps"


def _run(plan: Plan, work: FieldBuildPlan, schedule: Schedule, label: str, say: Callable[[str], None]) -> None:
    """Fills in the schedule's pieces."""
    if not schedule.tasks:
        return
    environment = Environment.current(plan.toolchain.versions, uses_torch=work.producer.fused is None)
    read = plan.recorder.dependencies
    job = Job(work.producer, work.method, plan.options.format, plan.output.staging, environment, read)
    numbers = {id(task): number for number, task in schedule.tasks.items()}
    needed = collections.Counter(id(donor) for task in schedule.tasks.values() for donor in task.donors)
    needed.update(map(id, schedule.pieces))
    folders = {id(piece): folder for folder, piece in work.staged.items()}

    def done(task: ShardTask, piece: ShardGroup) -> None:
        number = numbers[id(task)]
        schedule.pieces[number] = piece
        work.add(schedule.rows[number], piece)
        for part in piece.parts:
            if part.size:
                plan.output.flush_soon(part.path)
        needed.subtract(map(id, task.donors))
        for donor in task.donors:  # A staged piece goes once it is copied, or closing gaps would take twice the space.
            if not needed[id(donor)] and id(donor) in folders:
                work.reuse = [each for each in work.reuse if each is not donor]
                shutil.rmtree(folders[id(donor)], ignore_errors=True)
        bar.update(len(task.items))

    with progress_bar(label, sum(map(len, schedule.rows.values()))) as bar:
        run_tasks(
            job,
            list(schedule.tasks.values()),
            work.probe.seconds,
            plan.options.workers,
            plan.options.executor,
            done,
            say,
        )
