"""A shard task: some consecutive rows, made or copied, and written to a staged shard group. It runs anywhere."""

import contextlib
import functools
import os
import pickle
import signal
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachecomp.compiler.dependencies import Dependency
from cachecomp.compiler.encode import SampleEncoder
from cachecomp.compiler.environment import Environment, UnfitWorker, adopted
from cachecomp.compiler.recorder import Recorder
from cachecomp.compiler.rows import Row, check_layout
from cachecomp.compiler.shard_group import STAGED_PREFIX, GroupReader, ShardGroup
from cachecomp.kernels.ops import Ints
from cachecomp.store.manifest import Format
from cachecomp.store.shards import ShardWriter

Variables = Mapping[str, str | None]


@dataclass(frozen=True)
class Job:
    """What all tasks of a field share. It is sent to other processes once, as a file."""

    encoder: SampleEncoder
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
    recorder, layout = Recorder(variables), None
    writers: list[ShardWriter] = []
    seen, keys, warned, faults = [], [], bytearray(), {}
    with contextlib.ExitStack() as stack:
        for row, item in zip(_rows(job.encoder, task, recorder), task.items, strict=True):
            seen.append(row.key)
            if row.layout is None:
                faults[row.key.hex()] = row.fault or ""
                continue
            if layout is None:
                for leaf in row.layout.leaves.values():
                    writers.append(ShardWriter(folder / str(len(writers)), job.format, leaf.stored))
                    stack.callback(writers[-1].abandon)
            layout = check_layout(row.layout, layout, item)
            for place, array in enumerate(row.arrays):
                writers[place].add_row(array)
            keys.append(row.key)
            warned.append(row.warned)
        files = [writer.finish(task.chunk_rows) for writer in writers]
    inherited = {dependency for source in task.sources for dependency in source.dependencies}
    group = ShardGroup(
        id=folder.name,
        fingerprint=job.fingerprint,
        format=job.format,
        chunk_rows=task.chunk_rows,
        layout=layout,
        files=files,
        keys=b"".join(keys),
        warned=bytes(warned),
        seen_keys=b"".join(seen),
        seen_signatures=task.signatures,
        faults=faults,
        dependencies=sorted(job.dependencies | recorder.dependencies | inherited),
        leniency=job.environment.pillow.leniency,
        has_published_rows=any(source.has_published_rows for source in task.sources),
    )
    group.save(folder)
    return group


def _rows(encoder: SampleEncoder, task: ShardTask, recorder: Recorder) -> Iterator[Row]:
    """Yield the task's rows in order, each copied or made."""
    made = encoder.rows([item for place, item in enumerate(task.items) if place not in task.copies], recorder)
    readers = [GroupReader(source) for source in task.sources]
    for place in range(len(task.items)):
        if place in task.copies:
            source, row = task.copies[place]
            yield readers[source].row(row)
        else:
            yield next(made)
    next(made, None)  # The encoder makes its last checks as it ends.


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
