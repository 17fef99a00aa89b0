"""The shard task: some consecutive rows, made or copied, written to a staged piece. It runs anywhere."""

import contextlib
import functools
import os
import pickle
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from cachecomp.compiler.dependencies import Dependency
from cachecomp.compiler.encode import Row, SampleEncoder, name_of
from cachecomp.compiler.environment import Environment, UnfitWorker, adopted
from cachecomp.compiler.notes import with_checksum
from cachecomp.compiler.recorder import Recorder
from cachecomp.store.manifest import Format
from cachecomp.store.shards import ShardFile, ShardWriter
from cachecomp.store.structure import Layout

KEY = "S16"
PIECE = "piece.msgpack"


class ShardGroup(msgspec.Struct, frozen=True):
    """One shard of each field that a row set makes."""

    method: str
    format: Format
    chunk_rows: int
    layout: Layout | None  # None if every row was skipped.
    parts: list[ShardFile]
    keys: bytes  # 16 for each row that it holds.
    rotated: bytes  # One for each.
    # What its task learnt of each row that it was given, held or not:
    seen_keys: bytes = b""
    seen_signatures: bytes = b""
    faults: dict[str, str] = {}  # Why rows were skipped, by their keys in hex.
    # What its rows rest on:
    dependencies: list[Dependency] = []
    leniency: dict[str, float] = {}
    was_published: bool = False  # Some of its rows come from the previous generation.


@dataclass
class Job:
    """What all tasks of a row set share."""

    producer: SampleEncoder
    method: str
    format: Format
    staging: Path
    environment: Environment
    dependencies: set[Dependency]  # Read before the tasks began. The code may have kept what it found.


@dataclass
class ShardTask:
    items: list[Any]
    signatures: bytes
    copies: dict[int, tuple[int, int]]  # For rows that exist already: which of the donors has them, and where.
    donors: list[ShardGroup]
    chunk_rows: int


@functools.lru_cache(1)
def _load_job(path: str) -> Job:
    try:
        job: Job = pickle.loads(Path(path).read_bytes())
    except Exception as error:
        remedy = "Workers must share the output's file system, and have the packages that the pipeline uses."
        raise UnfitWorker(f"A worker could not load the build's job: {error!r}. {remedy}") from error
    job.environment.check_versions()
    return job


def run_sent_task(job_file: str, variables: dict[str, str | None], task: ShardTask) -> ShardGroup:
    """Run a task in a worker process, as the caller would. Variables may be secret, so they are not in the file."""
    job = _load_job(job_file)
    with adopted(job.environment, job.staging):
        return run_task(job, task, variables)


def run_task(job: Job, task: ShardTask, variables: dict[str, str | None] | None = None) -> ShardGroup:
    """Write a task's shards. Each attempt has its own folder, so a task may be retried."""
    recorder = Recorder(variables)
    producer, folder = job.producer, job.staging / f"piece-{uuid.uuid4().hex[:12]}"
    folder.mkdir()
    made = producer.rows([item for row, item in enumerate(task.items) if row not in task.copies], recorder)
    donors = [Donor(piece) for piece in task.donors]
    writers: list[ShardWriter] = []
    seen, keys, rotated, faults = [], [], bytearray(), {}
    with contextlib.ExitStack() as stack:
        for number, item in enumerate(task.items):
            if number in task.copies:
                donor, place = task.copies[number]
                producer.expect(donors[donor].layout, name_of(item))
                row = donors[donor].row(place)
            else:
                row = next(made)
            seen.append(row.key)
            if row.fault is not None:
                faults[row.key.hex()] = row.fault
                continue
            if not writers and producer.layout:
                for leaf in producer.layout.leaves.values():
                    writers.append(ShardWriter(folder / str(len(writers)), job.format, leaf.stored))
                    stack.callback(writers[-1].abandon)
            for field, array in enumerate(row.arrays):
                writers[field].add_row(array)
            keys.append(row.key)
            rotated.append(row.rotated)
        next(made, None)  # Lets the producer finish its checks.
        parts = [writer.finish(task.chunk_rows) for writer in writers]
    copied = {dependency for donor in task.donors for dependency in donor.dependencies}
    piece = ShardGroup(
        method=job.method,
        format=job.format,
        chunk_rows=task.chunk_rows,
        layout=producer.layout if keys else None,
        parts=parts,
        keys=b"".join(keys),
        rotated=bytes(rotated),
        seen_keys=b"".join(seen),
        seen_signatures=task.signatures,
        faults=faults,
        dependencies=sorted(job.dependencies | recorder.dependencies | copied),
        leniency=job.environment.pillow.leniency,
        was_published=any(donor.was_published for donor in task.donors),
    )
    (folder / "unfinished").write_bytes(with_checksum(msgspec.msgpack.encode(piece)))
    os.replace(folder / "unfinished", folder / PIECE)
    return piece


class Donor:
    """Reads single rows back from a piece."""

    def __init__(self, piece: ShardGroup) -> None:
        assert piece.layout is not None
        self._piece, self.layout = piece, piece.layout
        self._dtypes = [np.dtype(leaf.stored) for leaf in piece.layout.leaves.values()]
        self._shapes = [part.shapes for part in piece.parts]
        self._starts = [np.r_[0, shapes.prod(axis=1).cumsum()] for shapes in self._shapes]

    def row(self, place: int) -> Row:
        arrays = []
        for part, dtype, shapes, starts in zip(
            self._piece.parts, self._dtypes, self._shapes, self._starts, strict=True
        ):
            start, end = starts[place : place + 2].tolist()
            data = b""
            if end > start:
                with open(part.path, "rb", buffering=0) as file:
                    file.seek(part.offset + start * dtype.itemsize)
                    data = file.read((end - start) * dtype.itemsize)
            arrays.append(np.frombuffer(data, dtype).reshape(shapes[place]))
        return Row(self._piece.keys[16 * place : 16 * place + 16], bool(self._piece.rotated[place]), arrays)
