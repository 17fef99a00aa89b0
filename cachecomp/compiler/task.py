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

from cachecomp.compiler.producer import Producer, Row
from cachecomp.errors import CacheError
from cachecomp.sources.files import apply_pillow_settings
from cachecomp.store.manifest import Format
from cachecomp.store.shards import Part, ShardWriter
from cachecomp.store.structure import Layout

KEY = "S16"
PIECE = "piece.msgpack"


class Piece(msgspec.Struct, frozen=True):
    """One shard of each field that a row set makes."""

    method: str
    format: Format
    chunk_rows: int
    layout: Layout | None  # None if every row was skipped.
    parts: list[Part]
    keys: bytes  # 16 for each row that it holds.
    rotated: bytes  # One for each.
    # What its task learnt of each row that it was given, held or not:
    seen_keys: bytes = b""
    seen_signatures: bytes = b""
    faults: dict[str, str] = {}  # Why rows were skipped, by their keys in hex.


@dataclass
class Job:
    """What all tasks of a row set share."""

    producer: Producer
    method: str
    format: Format
    staging: Path
    pillow_settings: tuple[int | None, bool]


@dataclass
class Task:
    items: list[Any]
    signatures: bytes
    copies: dict[int, tuple[int, int]]  # For rows that exist already: which of the donors has them, and where.
    donors: list[Piece]
    chunk_rows: int


class UnpicklableJob(CacheError):
    pass


@functools.lru_cache(1)
def _load_job(path: str) -> Job:
    try:
        job: Job = pickle.loads(Path(path).read_bytes())
    except Exception as error:
        remedy = "Workers must share the output's file system, and have the packages that the pipeline uses."
        raise UnpicklableJob(f"A worker could not load the build's job: {error!r}. {remedy}") from error
    apply_pillow_settings(job.pillow_settings)
    return job


def name_of(item: Any) -> str:
    return item if isinstance(item, str) else f"sample {item}"


def run_task(job: Job | str, task: Task) -> Piece:
    """A job is sent to other processes once, as a file. Each attempt has its own folder, so a task may be retried."""
    job = _load_job(job) if isinstance(job, str) else job
    producer, folder = job.producer, job.staging / f"piece-{uuid.uuid4().hex[:12]}"
    folder.mkdir()
    made = producer.rows([item for row, item in enumerate(task.items) if row not in task.copies], name_of)
    donors = [_Donor(piece) for piece in task.donors]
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
    piece = Piece(
        job.method, job.format, task.chunk_rows, producer.layout if keys else None, parts,
        b"".join(keys), bytes(rotated), b"".join(seen), task.signatures, faults,
    )  # fmt: skip
    (folder / "unfinished").write_bytes(msgspec.msgpack.encode(piece))
    os.replace(folder / "unfinished", folder / PIECE)
    return piece


class _Donor:
    def __init__(self, piece: Piece) -> None:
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
            with open(part.path, "rb", buffering=0) as file:
                file.seek(part.offset + start * dtype.itemsize)
                data = file.read((end - start) * dtype.itemsize)
            arrays.append(np.frombuffer(data, dtype).reshape(shapes[place]))
        return Row(self._piece.keys[16 * place : 16 * place + 16], bool(self._piece.rotated[place]), arrays)
