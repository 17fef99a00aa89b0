"""Writes a source's streamed fields: labels, a table's columns, the samples of an iterable dataset."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cachecomp import tuning
from cachecomp.compiler.encode import InMemory, SampleEncoder
from cachecomp.compiler.pipelines import pipelines_of
from cachecomp.compiler.recorder import Recorder
from cachecomp.compiler.rows import template_of, write_row
from cachecomp.compiler.scan import Snapshot
from cachecomp.errors import CacheError
from cachecomp.store.block import Block
from cachecomp.store.irregular import PATCHES
from cachecomp.store.layouts import is_blank
from cachecomp.store.leaf import Leaf
from cachecomp.store.packing import decoder
from cachecomp.store.row_writer import RowWriter, Sink
from cachecomp.store.shards import FieldWriter, ShardFile
from cachecomp.store.structure import Node

_CHANGED = "The source changed while it was being read. Build again."


class WrittenField(NamedTuple):
    """What one of the source's fields became: a part of the sample, and the shards of each stored field."""

    node: Node
    files: dict[str, tuple[Leaf, list[ShardFile]]]
    patches: Sequence[ShardFile] = ()  # Empty if all rows are regular.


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
        self._first_values: list[Any] = []  # They wait until enough of them have come to choose a layout.
        self._examples = 0  # Among those, the ones that are not blank.
        self._rows: RowWriter | None = None
        self._fields: dict[str, tuple[Leaf, FieldWriter]] = {}
        self._patches: FieldWriter | None = None

    def add(self, rows: Block | list[Any], start: int) -> None:
        if isinstance(rows, Block):
            leaf = self._snapshot.source.schema.leaves[self._name]
            if not self._has_steps:
                self._sink(self._name, leaf)(rows)
                return
            rows = list(map(decoder(leaf), rows.rows()))
        self._partition.values, self._partition.start = rows, start
        for first in range(start, start + len(rows), tuning.STREAMED_ROWS_AT_ONCE):
            self._encode(range(first, min(first + tuning.STREAMED_ROWS_AT_ONCE, start + len(rows))))

    def _encode(self, indices: range) -> None:
        for row in self._encoder.rows(indices, self._recorder):
            if self._rows:
                write_row(self._rows, row)
                continue
            self._first_values.append(row.copy_of_value())
            self._examples += not is_blank(row.value)
            if self._examples == tuning.PROBED_ROWS_AT_MOST:
                self._choose_layout()

    def _choose_layout(self) -> None:
        template = template_of(self._first_values, self._name, self._encoder.pipelines)
        sinks = [self._sink(name, leaf) for name, leaf in template.layout.leaves.items()]
        self._rows = RowWriter(template, sinks, self._open_patches)
        for value in self._first_values:
            self._rows.add(value)
        self._first_values = []

    def _sink(self, name: str, leaf: Leaf) -> Sink:
        if name not in self._fields:
            self._fields[name] = leaf, self._new_writer(leaf)
        return self._fields[name][1].add

    def _open_patches(self) -> Sink:
        self._patches = self._new_writer(PATCHES)
        return self._patches.add

    def _new_writer(self, leaf: Leaf) -> FieldWriter:
        return FieldWriter(self._snapshot.output.scratch(), self._snapshot.options.format, leaf.stored)

    def finish(self) -> WrittenField:
        if self._first_values:
            self._choose_layout()
        if self._rows:
            self._rows.flush()
        files = {name: (leaf, writer.finish()) for name, (leaf, writer) in self._fields.items()}
        patches = self._patches.finish() if self._patches else ()
        return WrittenField(self._rows.layout.node if self._rows else self._name, files, patches)

    def abandon(self) -> None:
        for _, writer in self._fields.values():
            writer.abandon()
        if self._patches:
            self._patches.abandon()
