"""The fourth phase of a build: write the shards that the plan calls for into the staging folder."""

import collections
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Never

import numpy as np
from tqdm import tqdm

from cachecomp.compiler.dependencies import STAGED_NOTE, Dependency, save_note
from cachecomp.compiler.environment import Environment
from cachecomp.compiler.executors import ExecutorKind, run_tasks
from cachecomp.compiler.named import named_by
from cachecomp.compiler.plan import BuildPlan, require_rows
from cachecomp.compiler.probe import wanted_rows
from cachecomp.compiler.recorder import Recorder
from cachecomp.compiler.reuse import ReuseIndex, stored_files, stored_nodes, stored_patches
from cachecomp.compiler.schedule import schedule
from cachecomp.compiler.shard_group import ShardGroup
from cachecomp.compiler.streamed import WrittenField, write_streamed
from cachecomp.compiler.task import Job, ShardTask
from cachecomp.kernels.ops import Ints
from cachecomp.sources.keys import RowKeys, as_keys

Say = Callable[[str], None]


@dataclass(frozen=True)
class FieldResult:
    """An indexed field as it was built."""

    groups: Sequence[ShardGroup]  # In the order of their rows.
    keys: RowKeys
    faults: Mapping[str, str]
    corrupt: Sequence[ShardGroup]  # Those that were to be reused, but failed their checksum.
    made: Ints  # The source's rows that were loaded; the others were linked or copied.
    executors: Sequence[ExecutorKind]  # Where each round's tasks ran.


@dataclass(frozen=True)
class BuildResult:
    """The shards of a new generation, staged or in the previous one."""

    indexed: Mapping[str, FieldResult]
    streamed: Mapping[str, WrittenField]
    wanted: Ints | None  # The source's rows that were not skipped. None if no field is indexed.
    dependencies: Sequence[Dependency]  # All that the rows rest on.


def execute(plan: BuildPlan, say: Say) -> BuildResult:
    """Make the indexed fields, then the streamed ones."""
    _clear_staging(plan)
    shared = _shared_dependencies(plan)
    save_note(plan.snapshot.output.staging / STAGED_NOTE, shared)
    runs = {name: _FieldRun(plan, name, say) for name in plan.fields}
    wanted, label = plan.probe.wanted, Path(plan.snapshot.where).name
    while sum(run.run_tasks(label) for run in runs.values()):
        # Shards must be full, so the rows after a skipped one move up. They are copied, not made again.
        wanted = wanted_rows((run.keys.keys, run.faults) for run in runs.values())
        wanted = require_rows(wanted, {name: run.faults for name, run in runs.items()})
        for run in runs.values():
            run.reschedule(wanted)
        label = "closing gaps"
    indexed = {name: run.result() for name, run in runs.items()}
    recorder = Recorder()
    streamed = _streamed(plan, wanted, recorder)
    return BuildResult(indexed, streamed, wanted, _dependencies(plan, indexed, [*shared, *recorder.dependencies]))


def _shared_dependencies(plan: BuildPlan) -> list[Dependency]:
    """What any row may rest on: what the code has read so far and may have kept, and the files that it names."""
    snapshot = plan.snapshot
    shared = {*snapshot.staged_dependencies, *plan.probe.dependencies}
    if snapshot.graph:
        recorder = snapshot.options.recorder
        shared |= recorder.dependencies | named_by(snapshot.graph, plan.rows, recorder.written)
    return list(shared)


class _FieldRun:
    """The state of one indexed field while its tasks run."""

    def __init__(self, plan: BuildPlan, name: str, say: Say) -> None:
        snapshot, probed = plan.snapshot, plan.probe.fields[name]
        self._snapshot, self._field, self._say = snapshot, snapshot.fields[name], say
        self._shard_rows, self._row_seconds = plan.fields[name].shard_rows, probed.measured.seconds
        environment = Environment.current(snapshot.toolchain, not probed.encoder.reader.applies_steps)
        self._job = Job(
            encoder=probed.encoder,
            template=probed.template,
            fingerprint=self._field.fingerprint,
            format=snapshot.options.format,
            staging=snapshot.output.staging,
            environment=environment,
            dependencies=frozenset(read for read in plan.probe.dependencies if read.kind == "variable"),
        )
        self.keys = self._field.keys._replace(keys=self._field.keys.keys.copy())
        self.faults = dict(probed.faults)
        self._schedule = plan.fields[name].schedule
        self._corrupt = [*probed.corrupt, *self._schedule.corrupt]
        self._written: dict[int, ShardGroup] = {}  # In this round, by the shard's number.
        self._removed: set[str] = set()
        self._made = np.zeros(len(self.keys.keys), np.bool_)
        self._executors: list[ExecutorKind] = []

    def run_tasks(self, label: str) -> int:
        """Run the scheduled tasks. Returns how many bad rows they found."""
        tasks = self._schedule.tasks
        if not tasks:
            return 0
        uses = collections.Counter(source.id for task in tasks for source in task.sources)
        uses.update(group.id for group in self._schedule.linked.values())

        def on_done(task: ShardTask, group: ShardGroup) -> None:
            self._take(task, group)
            uses.subtract(source.id for source in task.sources)
            # A staged group goes once it is copied, or closing gaps would double the space.
            for source in task.sources:
                if source.is_staged and not uses[source.id]:
                    shutil.rmtree(self._job.staging / source.id, ignore_errors=True)
                    self._removed.add(source.id)
            bar.update(len(task.items))

        with _progress_bar(label, self._schedule.rows_to_write) as bar:
            options = self._snapshot.options
            self._executors.append(run_tasks(self._job, tasks, self._row_seconds, options, on_done, self._say))
        return sum(len(group.faults) for group in self._written.values())

    def _take(self, task: ShardTask, group: ShardGroup) -> None:
        self._written[task.shard] = group
        self.keys.keys[task.rows] = as_keys(group.seen_keys)
        self.faults |= group.faults
        self._made[np.delete(task.rows, list(task.copies))] = True
        for file in group.files:
            if file.size:
                self._snapshot.output.flush_soon(file.path)

    def reschedule(self, wanted: Ints) -> None:
        """Schedule another round, which reuses what this one wrote."""
        reusable = ReuseIndex([*self._schedule.reusable.groups, *self._written.values()]).without(self._removed)
        verified = self._schedule.verified | {group.id for group in self._written.values()}
        items, format = self._field.source.items, self._job.format
        self._schedule = schedule(items, self.keys, wanted, self._shard_rows, format, reusable, verified)
        self._corrupt += self._schedule.corrupt
        self._written = {}

    def result(self) -> FieldResult:
        groups = [group for _, group in sorted({**self._schedule.linked, **self._written}.items())]
        return FieldResult(groups, self.keys, self.faults, self._corrupt, np.flatnonzero(self._made), self._executors)


def _clear_staging(plan: BuildPlan) -> None:
    """Remove from the staging folder all but the groups that this build can resume from."""
    staging = plan.snapshot.output.staging
    staging.mkdir(exist_ok=True)
    useful = {group.id for field in plan.fields.values() for group in field.schedule.reusable.groups} | {STAGED_NOTE}
    useful |= {group.id for field in plan.snapshot.fields.values() for group in field.staged if not group.files}
    for entry in staging.iterdir():
        if entry.name in useful:
            continue
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
        else:
            entry.unlink(missing_ok=True)


def _streamed(plan: BuildPlan, wanted: Ints | None, recorder: Recorder) -> dict[str, WrittenField]:
    snapshot, previous = plan.snapshot, plan.snapshot.previous
    if previous and plan.keeps_streamed_fields and np.array_equal(wanted, plan.probe.wanted):  # type: ignore[arg-type]
        nodes = stored_nodes(snapshot.source.schema.sample, previous.manifest.sample)
        streamed = {name: node for name, node in nodes.items() if name not in plan.fields}
        return {
            name: WrittenField(node, stored_files(previous, node), stored_patches(previous, name))
            for name, node in streamed.items()
        }
    if wanted is not None:
        keep = np.zeros(len(next(iter(snapshot.fields.values())).source.items), np.bool_)
        keep[wanted] = True
        return write_streamed(snapshot, keep, recorder, lambda rows: None)
    with _progress_bar(Path(snapshot.where).name, plan.rows) as bar:
        return write_streamed(snapshot, None, recorder, bar.update)


def _dependencies(plan: BuildPlan, indexed: Mapping[str, FieldResult], shared: list[Dependency]) -> list[Dependency]:
    groups = [group for field in indexed.values() for group in field.groups]
    read: list[Dependency] = []
    if plan.keeps_streamed_fields or any(group.has_published_rows for group in groups):
        read += plan.snapshot.dependencies
    read += shared
    if plan.snapshot.graph:
        read += plan.snapshot.options.recorder.dependencies
    read += [dependency for group in groups for dependency in group.dependencies]
    # Of two that differ only in their signature, the later is the one that will match.
    return list({(dependency.kind, dependency.name, dependency.digest): dependency for dependency in read}.values())


def _progress_bar(label: str, total: int | None) -> "tqdm[Never]":
    """A bar that shows only if stderr is a terminal."""
    return tqdm(desc=label, total=total, unit=" samples", disable=None, dynamic_ncols=True, smoothing=0.05)
