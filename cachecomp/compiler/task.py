"""A shard task: some consecutive rows, made or copied, and written to a staged shard group. It runs anywhere."""

import contextlib
import functools
import os
import pickle
import signal
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cachecomp.compiler.dependencies import Dependency
from cachecomp.compiler.encode import SampleEncoder
from cachecomp.compiler.environment import Environment, UnfitWorker, adopted
from cachecomp.compiler.recorder import Recorder
from cachecomp.compiler.rows import Row, write_row
from cachecomp.compiler.shard_group import STAGED_PREFIX, GroupReader, ShardGroup, StoredRow
from cachecomp.kernels.ops import Ints
from cachecomp.sources.keys import index_keys
from cachecomp.store.irregular import PATCHES
from cachecomp.store.leaf import Leaf
from cachecomp.store.manifest import Format
from cachecomp.store.row_writer import RowWriter, Sink, Template
from cachecomp.store.shards import ShardWriter

Variables = Mapping[str, str | None]


@dataclass(frozen=True)
class Job:
    """What all tasks of a field share. It is sent to other processes once, as a file."""

    encoder: SampleEncoder
    template: Template
    fingerprint: str
    format: Format
    staging: Path
    environment: Environment
    dependencies: frozenset[Dependency]  # Read before the tasks began. The code may have kept what it found.


@dataclass(frozen=True, eq=False)
class ShardTask:
    """The rows of one shard."""

    shard: int
    rows: Ints  # Their indices in the source,
    items: Sequence[Any]  # and what its reader knows them by.
    signatures: bytes
    copies: Mapping[int, tuple[int, int]]  # For the places of rows that exist: which source has each, and where.
    sources: Sequence[ShardGroup]
    chunk_rows: int


def run_task(job: Job, task: ShardTask, variables: Variables | None = None) -> ShardGroup:
    """Write a task's shards. Each attempt has its own folder, so a task may be retried."""
    folder = job.staging / f"{STAGED_PREFIX}{uuid.uuid4().hex[:12]}"
    folder.mkdir()
    recorder, layout = Recorder(variables), job.template.layout
    shards: list[ShardWriter] = []
    with contextlib.ExitStack() as stack:

        def open_shard(leaf: Leaf) -> Sink:
            shards.append(ShardWriter(folder / str(len(shards)), job.format, leaf.stored))
            stack.callback(shards[-1].abandon)
            return shards[-1].add

        writer = RowWriter(job.template, list(map(open_shard, layout.leaves.values())), lambda: open_shard(PATCHES))
        if job.encoder.can_write_runs and not task.copies:
            written = _write_runs(job.encoder, task, recorder, writer)
        elif job.encoder.reader.applies_steps and not task.copies:
            written = _write_decoded(job.encoder, task, writer)
        else:
            written = _write_rows(job.encoder, task, recorder, writer)
        writer.flush()
        files = [shard.finish(task.chunk_rows) for shard in shards] if writer.rows else []
    inherited = {dependency for source in task.sources for dependency in source.dependencies}
    group = ShardGroup(
        id=folder.name,
        fingerprint=job.fingerprint,
        format=job.format,
        chunk_rows=task.chunk_rows,
        layout=layout if writer.rows else None,
        files=files,
        keys=b"".join(written.keys),
        warned=bytes(written.warned),
        seen_keys=b"".join(written.seen_keys),
        seen_signatures=task.signatures,
        faults=written.faults,
        dependencies=sorted(job.dependencies | recorder.dependencies | inherited),
        leniency=job.environment.pillow.leniency,
        has_published_rows=any(source.has_published_rows for source in task.sources),
    )
    group.save(folder)
    return group


class _Written(NamedTuple):
    """What a shard group records of a task's rows."""

    keys: list[bytes]
    warned: list[bool]
    seen_keys: list[bytes]  # Also of those that were skipped.
    faults: dict[str, str]

    def add(self, row: Row, writer: RowWriter) -> None:
        """Write a row that was made, or note why it is skipped."""
        self.seen_keys.append(row.key)
        if row.fault is not None:
            self.faults[row.key.hex()] = row.fault
            return
        write_row(writer, row)
        self.keys.append(row.key)
        self.warned.append(row.warned)

    def add_copy(self, row: StoredRow, writer: RowWriter) -> None:
        """Write a row that is copied."""
        writer.add_arrays(row.arrays, row.patch)
        self.seen_keys.append(row.key)
        self.keys.append(row.key)
        self.warned.append(row.warned)


def _write_rows(encoder: SampleEncoder, task: ShardTask, recorder: Recorder, writer: RowWriter) -> _Written:
    """Write the task's rows in order, each copied or made."""
    written = _Written([], [], [], {})
    made = encoder.rows([item for place, item in enumerate(task.items) if place not in task.copies], recorder)
    readers = [GroupReader(source) for source in task.sources]
    with contextlib.closing(made):  # Or its hooks would stay for as long as an error's traceback is kept.
        for place in range(len(task.items)):
            if place in task.copies:
                source, number = task.copies[place]
                written.add_copy(readers[source].row(number), writer)
            else:
                written.add(next(made), writer)
        next(made, None)  # The encoder makes its last checks as it ends.
    return written


def _write_decoded(encoder: SampleEncoder, task: ShardTask, writer: RowWriter) -> _Written:
    """Write the rows of a reader that runs the cached steps itself, and so gives most of them in runs."""
    written = _Written([], [], [], {})
    for made in encoder.rows_and_runs(task.items, writer.layout):
        if isinstance(made, Row):
            written.add(made, writer)
            continue
        writer.add_columns(made.columns)
        written.seen_keys.extend(made.keys)
        written.keys.extend(made.keys)
        written.warned.extend([False] * len(made.keys))
    return written


def _write_runs(encoder: SampleEncoder, task: ShardTask, recorder: Recorder, writer: RowWriter) -> _Written:
    """Write a dataset's samples. The encoder writes most of them itself, and their keys follow from their indices."""
    faults, skipped = {}, []
    with contextlib.closing(encoder.rows_between_runs(task.items, recorder, writer)) as rows:
        for row in rows:
            if row.fault is None:
                write_row(writer, row)
            else:
                faults[row.key.hex()] = row.fault
                skipped.append(row.item)
    indices = np.array(task.items)
    seen = index_keys(indices)
    stored = np.delete(seen, np.searchsorted(indices, skipped))
    return _Written([stored.tobytes()], [False] * len(stored), [seen.tobytes()], faults)


def run_sent_task(job_file: str, variables: Variables, task: ShardTask) -> ShardGroup:
    """Run a task in a worker process, as the caller would. Variables may be secret, so they are not in the file."""
    job = _load_job(job_file)
    with adopted(job.environment, job.staging):
        return run_task(job, task, variables)


@functools.lru_cache(1)
def _load_job(path: str) -> Job:
    try:
        job: Job = pickle.loads(Path(path).read_bytes())
    except Exception as error:
        remedy = "Workers must share the output's file system, and have the packages that the pipeline uses."
        raise UnfitWorker(f"A worker could not load the build's job: {error!r}. {remedy}") from error
    job.environment.check_versions()
    return job


def follow_parent(parent: int) -> None:
    """Have a worker end when its parent does, even one that was killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent ends its workers.
    threading.Thread(target=watch, daemon=True).start()
