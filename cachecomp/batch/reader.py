"""From row numbers and a seed to columns, and from columns to samples or batches."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from cachecomp.batch import buffers
from cachecomp.batch.buffers import Allocate, Split
from cachecomp.batch.fields import Column, FieldReader, as_values, stacks, values
from cachecomp.batch.images import ImageProgram
from cachecomp.batch.readahead import ReadAhead
from cachecomp.errors import CacheError
from cachecomp.kernels.ops import Ints
from cachecomp.steps.counter_rng import CounterRng
from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.restore import restore
from cachecomp.steps.rng import mix
from cachecomp.store.generation import Generation
from cachecomp.store.leaf import is_planar_image
from cachecomp.store.structure import Group, Key, Node, field_names, member_node, substitute, unflatten_sample

Columns = dict[str, Column]


def numbered(sample: Node) -> Node:
    """With fields named by their place, so that caches from different sources can be compared."""
    return substitute(sample, {name: str(place) for place, name in enumerate(field_names(sample))})


def draws_for(name: str, draws: CounterRng) -> CounterRng:
    """Each field has numbers of its own."""
    return CounterRng(mix(draws.seed, int(name)), draws.positions)


class BatchReader:
    """Reads one cache, or several with the same fields and live steps as if they were concatenated."""

    def __init__(
        self,
        generations: Sequence[Generation],
        pipelines: Sequence[Pipeline],
        dtypes: Mapping[Key | None, torch.dtype] | None = None,
        channels_last: Collection[Key | None] = (),
    ) -> None:
        """`dtypes` and `channels_last` name members that a kernel, if it finishes them, is to write in that form."""
        _require_own_steps(generations[0], pipelines)
        self.generations = generations
        self.sample = numbered(generations[0].manifest.sample)
        mapped = ([each.fields[name] for name in field_names(each.manifest.sample)] for each in generations)
        self.fields = {str(place): FieldReader(parts) for place, parts in enumerate(zip(*mapped, strict=True))}
        self.programs: dict[str, ImageProgram] = {}
        self.per_sample: list[tuple[Pipeline, list[Callable[..., Any]]]] = []
        live = [pipeline for pipeline in pipelines if pipeline.live]
        for place, pipeline in enumerate(live):
            first = not any(pipeline.overlaps(other) for other in live[:place])
            last = not any(pipeline.overlaps(other) for other in live[place + 1 :])
            key = pipeline.members[0] if pipeline.members else None
            dtype = dtypes.get(key) if dtypes and last else None
            taken = self._batch(pipeline, dtype, last and key in channels_last) if first else 0
            if taken < len(pipeline.live):
                self.per_sample.append((pipeline, [restore(step) for step in pipeline.live[taken:]]))
        self.leaves = {name: self.programs.get(name, field).leaf for name, field in self.fields.items()}
        self.random = any(program.random for program in self.programs.values())
        self.ahead = ReadAhead(list(self.fields.values()))

    def _batch(self, pipeline: Pipeline, dtype: torch.dtype | None, channels_last: bool) -> int:
        """Give the pipeline's leading steps their batched form, and tell how many have one."""
        name = member_node(self.sample, pipeline.members[0] if pipeline.members else None)
        if len(pipeline.members) > 1 or pipeline.keywords or not isinstance(name, str):
            return 0
        field = self.fields[name]
        if not is_planar_image(field.leaf, field.shape):
            return 0
        channels, height, width = (each or 0 for each in field.shape)
        size = (height, width) if height and width else None
        program = ImageProgram(pipeline.live, field.leaf, channels, size, dtype=dtype, channels_last=channels_last)
        if program.taken:
            self.programs[name] = program
        return program.taken

    def gather(self, indices: Ints, draws: CounterRng, allocate: Allocate) -> Columns:
        """All that needs no Python for each sample. Any thread may call it."""
        blocks = self.ahead.before(indices) if self.ahead.fields else None
        columns = {name: self.column(name, indices, draws, allocate) for name in self.fields}
        if blocks is not None:
            self.ahead.after(blocks)
        return columns

    def column(self, name: str, indices: Ints, draws: CounterRng, allocate: Allocate) -> Column:
        if program := self.programs.get(name):
            images = program.run(self.fields[name].locate(indices), draws_for(name, draws), allocate)
            if program.keeps_info and self.fields[name].has_info:
                return self.fields[name].with_info(as_values(list(images), program.leaf), indices)
            return as_values(images, program.leaf) if isinstance(images, list) else images
        return self.fields[name].gather(indices, allocate)

    def samples(self, columns: Columns) -> list[Any]:
        """The samples one by one, with tensors that share no storage."""
        stored = self._values(self.sample, columns, separate=True)
        return list(map(self.finish, stored)) if self.per_sample else stored

    def finish(self, sample: Any) -> Any:
        """Run the steps that have no batched form."""
        for pipeline, calls in self.per_sample:
            sample = pipeline.apply(calls, sample)
        return sample

    def batch(self, columns: Columns) -> Any:
        """What `default_collate` makes of the samples. Members that no per-sample step touches stay stacked."""
        root, size = self.sample, len(next(iter(columns.values())))
        if not self.per_sample:
            return self.batches(columns, [size])[0]
        if not isinstance(root, Group) or not all(pipeline.members for pipeline, _ in self.per_sample):
            return default_collate(self.samples(columns))
        nodes = dict(zip(root.member_keys, root.members, strict=True))
        keys = {key for pipeline, _ in self.per_sample for key in pipeline.members}
        touched: dict[Key, Sequence[Any]] = {key: self._values(nodes[key], columns) for key in keys}
        for pipeline, calls in self.per_sample:
            pipeline.apply_to_members(calls, touched)
        members = [
            [default_collate(_sequence(root)(touched[key]))]
            if key in touched
            else self._collated(node, columns, [size], _sequence(root), buffers.split)
            for key, node in nodes.items()
        ]
        return _contained(root, members)[0]

    def batches(self, columns: Columns, sizes: list[int], split: Split = buffers.split) -> list[Any]:
        """Several batches from one gather, where no step runs per sample."""
        batches: list[Any] = self._collated(self.sample, columns, sizes, list, split)
        return batches

    def _collated(self, node: Node, columns: Columns, sizes: list[int], sequence: type, split: Split) -> Any:
        if isinstance(node, Group) and node.is_container and node.members:
            members = [self._collated(each, columns, sizes, _sequence(node), split) for each in node.members]
            return _contained(node, members)
        if isinstance(node, str) and isinstance(column := columns[node], torch.Tensor) and stacks(self.leaves[node]):
            return split(column, sizes)
        rows = iter(self._values(node, columns))
        return [default_collate(sequence(itertools.islice(rows, size))) for size in sizes]

    def _values(self, node: Node, columns: Columns, separate: bool = False) -> list[Any]:
        if isinstance(node, str):
            column, leaf = columns[node], self.leaves[node]
            if separate and leaf.kind == "tensor" and isinstance(column, torch.Tensor):
                return buffers.unbind(column)  # Values of the other kinds have storages of their own anyway.
            return values(column, leaf)
        members = [self._values(each, columns, separate) for each in node.members]
        if not members:
            return [unflatten_sample(node, ()) for _ in range(len(next(iter(columns.values()))))]
        rows = zip(*members, strict=True)
        return list(rows) if node.type == "tuple" else [unflatten_sample(node, row) for row in rows]


def _sequence(parent: Group) -> type:
    """torch hands a member's values on, and returns strings, in a list for a dict and in a tuple otherwise."""
    return list if parent.type == "dict" else tuple


def _contained(group: Group, members: Sequence[Sequence[Any]]) -> list[Any]:
    """A container for each batch, as torch collates them: tuples become lists."""
    if group.type == "dict":
        keys = group.keys or ()
        return [dict(zip(keys, each)) for each in zip(*members, strict=True)]  # noqa: B905 (a keyword is slow)
    if group.type == "namedtuple":
        return [unflatten_sample(group, each) for each in zip(*members, strict=True)]
    return list(map(list, zip(*members, strict=True)))


def _require_own_steps(generation: Generation, pipelines: Sequence[Pipeline]) -> None:
    for pipeline in pipelines:
        if absent := [step.name for step in pipeline.live if step.api == "user" and step.call is None]:
            argument = "pipeline" if pipeline.primary else f"{{{pipeline.members[0]!r}: pipeline}}"
            raise CacheError(
                f"The cache at {generation.root} was built with live steps of your own ({', '.join(absent)}), and "
                f"a cache holds no code. Give the whole pipeline again: cachecomp.open(path, transform={argument})."
            )
