"""Turning columns into samples or batches, and running the steps that remain for Python."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from cachecomp.batch import buffers
from cachecomp.batch.buffers import Split
from cachecomp.batch.columns import IRREGULAR, Columns, slice_of, stacks, values
from cachecomp.batch.plan import ReadPlan
from cachecomp.batch.python_steps import PythonSteps
from cachecomp.store.nesting import Container, Nesting, own_nesting
from cachecomp.store.structure import Group, MemberKey, Node, builder, unflatten_sample


class Collator:
    """Gives the columns of a plan the nesting of its samples, as torch's `default_collate` would."""

    def __init__(self, plan: ReadPlan) -> None:
        self._sample = plan.sample
        self._leaves = {output.name: output.leaf for output in plan.outputs}
        self._nesting = plan.nesting
        steps = PythonSteps(plan.per_sample, plan.nesting)
        self._per_sample = steps.pipelines
        self.finish = steps.finish
        self._steps_name_members = _steps_name_members(plan)

    def samples(self, columns: Columns) -> list[Any]:
        """Split columns into finished samples, whose tensors share no storage."""
        if IRREGULAR in columns:
            return self._with_irregular(columns)
        samples = self._values(self._sample, columns, separate=True)
        return list(map(self.finish, samples)) if self._per_sample else samples

    def _with_irregular(self, columns: Columns) -> list[Any]:
        """Make each run of regular samples together, and each irregular one by itself."""
        samples: list[Any] = []
        for position, make in zip(columns[IRREGULAR].positions, columns[IRREGULAR].makers, strict=True):
            if len(samples) < position:
                samples += self.samples(slice_of(columns, len(samples), position))
            samples.append(make(functools.partial(self._only_value, slice_of(columns, position, position + 1))))
        if len(samples) < _length(columns):
            samples += self.samples(slice_of(columns, len(samples), _length(columns)))
        return samples

    def _only_value(self, columns: Columns, node: Node) -> Any:
        return self._values(node, columns, separate=True)[0]

    def batch(self, columns: Columns) -> Any:
        """Collate columns into one finished batch. Members that no Python step touches are never unstacked."""
        root, size = self._sample, _length(columns)
        if IRREGULAR in columns or not self._steps_name_members:
            return default_collate(self.samples(columns))
        if not self._per_sample:
            return self.batches(columns, [size])[0]
        assert isinstance(root, Group)
        nodes = dict(zip(root.member_keys, root.members, strict=True))
        keys = {key for pipeline, _ in self._per_sample for key in pipeline.members if key in nodes}
        touched: dict[MemberKey, Sequence[Any]] = {key: self._values(nodes[key], columns) for key in keys}
        for pipeline, calls in self._per_sample:
            pipeline.apply_to_members(calls, touched)

        def collated(nesting: Nesting, sequence: type) -> list[Any]:
            if isinstance(nesting, Container):
                group = nesting.group(())
                return _containers(group, [collated(member, _sequence_type(group)) for member in nesting.members])
            if nesting in touched:
                return [default_collate(sequence(touched[nesting]))]
            return self._collated(nodes[nesting], columns, [size], sequence, buffers.split)

        return collated(own_nesting(root) if self._nesting is None else self._nesting, list)[0]

    def batches(self, columns: Columns, sizes: list[int], split: Split = buffers.split) -> list[Any]:
        """Collate columns into consecutive batches of these sizes. There must be no Python step or irregular row."""
        return self._collated(self._sample, columns, sizes, list, split)

    def _collated(self, node: Node, columns: Columns, sizes: list[int], sequence: type, split: Split) -> list[Any]:
        """One node's part of each batch."""
        if isinstance(node, Group) and node.is_container and node.members:
            members = [self._collated(member, columns, sizes, _sequence_type(node), split) for member in node.members]
            return _containers(node, members)
        if isinstance(node, str) and isinstance(column := columns[node], torch.Tensor) and stacks(self._leaves[node]):
            return split(column, sizes)
        rows = iter(self._values(node, columns))
        return [default_collate(sequence(itertools.islice(rows, size))) for size in sizes]

    def _values(self, node: Node, columns: Columns, separate: bool = False) -> list[Any]:
        """One node's value in each sample. With `separate`, each tensor has a storage of its own."""
        if isinstance(node, Group) and node.type == "tuple" and node.members:  # The usual case, at a third of the cost.
            return list(zip(*[self._values(member, columns, separate) for member in node.members], strict=True))
        if isinstance(node, Group):
            build = builder(node, lambda name: self._values(name, columns, separate).__getitem__)
            return list(map(build, range(_length(columns))))
        column, leaf = columns[node], self._leaves[node]
        if separate and leaf.kind == "tensor" and isinstance(column, torch.Tensor):
            return buffers.unbind(column)  # Values of the other kinds have storages of their own anyway.
        return values(column, leaf)


def _steps_name_members(plan: ReadPlan) -> bool:
    """Whether each pipeline that runs in Python names its members, and those are all there as columns or results."""
    root = plan.sample
    present = set(root.member_keys) if isinstance(root, Group) and root.is_container else set()
    for pipeline in plan.per_sample:
        if not pipeline.members or not present.issuperset(pipeline.members):
            return False
        present.update(pipeline.results)
    return True


def _length(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def _sequence_type(parent: Group) -> type:
    """The type in which torch passes on a member's values, and returns strings: list in a dict, and else tuple."""
    return list if parent.type == "dict" else tuple


def _containers(group: Group, members: Sequence[Sequence[Any]]) -> list[Any]:
    """Put each batch's members in a container, as torch does: tuples become lists."""
    batches = zip(*members, strict=True)
    if group.type == "dict":
        keys = group.keys or ()
        return [dict(zip(keys, batch)) for batch in batches]  # noqa: B905 (a keyword is slow)
    if group.type == "namedtuple":
        return [unflatten_sample(group, batch) for batch in batches]
    return list(map(list, batches))
