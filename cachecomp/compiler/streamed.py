"""Writing the parts of a sample that come as a stream: labels, tables, iterable datasets."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cachecomp.compiler.encode import AtHand, SampleEncoder
from cachecomp.compiler.plan import Plan
from cachecomp.errors import CacheError
from cachecomp.store.block import Block
from cachecomp.store.leaf import Leaf, decoder
from cachecomp.store.shards import FieldWriter, ShardFile
from cachecomp.store.structure import Node

_ROWS_AT_ONCE = 256


class WrittenField(NamedTuple):
    node: Node
    fields: dict[str, tuple[Leaf, list[ShardFile]]]


class _Column:
    def __init__(self, plan: Plan, name: str, stack: contextlib.ExitStack) -> None:
        self._plan, self._name, self._stack = plan, name, stack
        self._load = AtHand()
        self._producer = SampleEncoder(name, self._load, plan.pipelines_of(name), skip=False)
        self._has_steps = any(each.cached or each.max_short_side for each in self._producer.pipelines)
        self._writers: dict[str, tuple[Leaf, FieldWriter]] = {}

    def add(self, rows: Block | list[Any], start: int) -> None:
        if isinstance(rows, Block):
            leaf = self._plan.source.leaves[self._name]
            if not self._has_steps:
                return self._write(self._name, leaf, rows)
            rows = list(map(decoder(leaf), rows.rows()))
        self._load.values, self._load.start = rows, start
        for first in range(start, start + len(rows), _ROWS_AT_ONCE):
            items = range(first, min(first + _ROWS_AT_ONCE, start + len(rows)))
            made = [row.arrays for row in self._producer.rows(items, self._plan.recorder)]
            assert self._producer.layout is not None
            for (name, leaf), arrays in zip(self._producer.layout.leaves.items(), zip(*made, strict=True), strict=True):
                self._write(name, leaf, Block.of_rows(arrays))

    def _write(self, name: str, leaf: Leaf, block: Block) -> None:
        if name not in self._writers:
            writer = FieldWriter(self._plan.output.scratch(), self._plan.options.format, leaf.stored)
            self._stack.callback(writer.abandon)
            self._writers[name] = leaf, writer
        self._writers[name][1].add(block)

    def finish(self) -> WrittenField:
        fields = {name: (leaf, writer.finish()) for name, (leaf, writer) in self._writers.items()}
        return WrittenField(self._producer.layout.node if self._producer.layout else self._name, fields)


def write_columns(
    plan: Plan, keep: NDArray[np.bool_] | None, advance: Callable[[int], object]
) -> dict[str, WrittenField]:
    """`keep` has an entry for each of the source's rows, where row sets tell how many there are."""
    columns: dict[str, _Column] = {}
    start = 0
    with contextlib.ExitStack() as stack:
        for chunk in plan.source.columns():
            count = len(next(iter(chunk.values()), ()))
            if keep is not None and start + count > len(keep):
                raise CacheError("The source changed while it was being read. Build again.")
            for name, rows in chunk.items():
                if keep is not None and not (kept := keep[start : start + count]).all():
                    rows = rows.where(kept) if isinstance(rows, Block) else [rows[row] for row in np.flatnonzero(kept)]
                if name not in columns:
                    columns[name] = _Column(plan, name, stack)
                columns[name].add(rows, start)
            start += count
            advance(count)
        if columns and keep is not None and start != len(keep):
            raise CacheError("The source changed while it was being read. Build again.")
        return {name: column.finish() for name, column in columns.items()}


def write_extra(plan: Plan, leaf: Leaf, blocks: Iterable[Block]) -> tuple[Leaf, list[ShardFile]]:
    writer = FieldWriter(plan.output.scratch(), plan.options.format, leaf.stored)
    try:
        for block in blocks:
            writer.add(block)
        return leaf, writer.finish()
    finally:
        writer.abandon()
