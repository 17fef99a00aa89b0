"""Writes a source's streamed fields: labels, a table's columns, the samples of an iterable dataset."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cachecomp import tuning
from cachecomp.compiler.encode import InMemory, SampleEncoder
from cachecomp.compiler.pipelines import pipelines_of
from cachecomp.compiler.recorder import Recorder
from cachecomp.compiler.rows import check_layout
from cachecomp.compiler.scan import Snapshot
from cachecomp.errors import CacheError
from cachecomp.store.block import Block
from cachecomp.store.leaf import Leaf, decoder
from cachecomp.store.shards import FieldWriter, ShardFile
from cachecomp.store.structure import Layout, Node

_CHANGED = "The source changed while it was being read. Build again."


class WrittenField(NamedTuple):
    """What one of the source's fields became: a part of the sample, and the shards of each stored field."""

    node: Node
    files: dict[str, tuple[Leaf, list[ShardFile]]]


def write_streamed(
    snapshot: Snapshot, keep: NDArray[np.bool_] | None, recorder: Recorder, advance: Callable[[int], object]
) -> dict[str, WrittenField]:
    """Read the source's partitions and write them to staged shards.

    Where an indexed field has skipped rows, `keep` says for each of the source's rows whether it stays.
    """
    writers: dict[str, _StreamWriter] = {}
    start = 0
    with contextlib.ExitStack() as stack:
        partitions = snapshot.source.partitions()
        for partition in snapshot.options.recorder.iterate(partitions) if snapshot.graph else partitions:
            count = len(next(iter(partition.values()), ()))
            if keep is not None and start + count > len(keep):
                raise CacheError(_CHANGED)
            for name, rows in partition.items():
                if name not in writers:
                    writers[name] = _StreamWriter(snapshot, name, recorder)
                    stack.callback(writers[name].abandon)
                writers[name].add(rows if keep is None else _select(rows, keep[start : start + count]), start)
            start += count
            advance(count)
        if writers and keep is not None and start != len(keep):
            raise CacheError(_CHANGED)
        return {name: writer.finish() for name, writer in writers.items()}


def _select(rows: Block | list[Any], keep: NDArray[np.bool_]) -> Block | list[Any]:
    if keep.all():
        return rows
    return rows.where(keep) if isinstance(rows, Block) else [rows[place] for place in np.flatnonzero(keep)]


class _StreamWriter:
    """Writes one streamed field. Blocks go straight to disk, unless cached steps must run on their rows."""

    def __init__(self, snapshot: Snapshot, name: str, recorder: Recorder) -> None:
        self._snapshot, self._name, self._recorder = snapshot, name, recorder
        pipelines = pipelines_of(name, snapshot.source.schema, snapshot.pipelines)
        self._has_steps = any(pipeline.cached or pipeline.max_short_side for pipeline in pipelines)
        self._partition = InMemory()
        self._encoder = SampleEncoder(name, self._partition, pipelines)
        self._layout: Layout | None = None
        self._writers: dict[str, tuple[Leaf, FieldWriter]] = {}

    def add(self, rows: Block | list[Any], start: int) -> None:
        if isinstance(rows, Block):
            leaf = self._snapshot.source.schema.leaves[self._name]
            if not self._has_steps:
                self._write(self._name, leaf, rows)
                return
            rows = list(map(decoder(leaf), rows.rows()))
        self._partition.values, self._partition.start = rows, start
        for first in range(start, start + len(rows), tuning.STREAMED_ROWS_AT_ONCE):
            self._encode(range(first, min(first + tuning.STREAMED_ROWS_AT_ONCE, start + len(rows))))

    def _encode(self, indices: range) -> None:
        made = []
        for row, index in zip(self._encoder.rows(indices, self._recorder), indices, strict=True):
            assert row.layout is not None
            self._layout = check_layout(row.layout, self._layout, index)
            made.append(row.arrays)
        assert self._layout is not None
        for (name, leaf), arrays in zip(self._layout.leaves.items(), zip(*made, strict=True), strict=True):
            self._write(name, leaf, Block.of_rows(arrays))

    def _write(self, name: str, leaf: Leaf, block: Block) -> None:
        if name not in self._writers:
            stem, format = self._snapshot.output.scratch(), self._snapshot.options.format
            self._writers[name] = leaf, FieldWriter(stem, format, leaf.stored)
        self._writers[name][1].add(block)

    def finish(self) -> WrittenField:
        files = {name: (leaf, writer.finish()) for name, (leaf, writer) in self._writers.items()}
        return WrittenField(self._layout.node if self._layout else self._name, files)

    def abandon(self) -> None:
        for _, writer in self._writers.values():
            writer.abandon()
