"""Makes the read plan: which live steps run in kernels, which on whole columns, and which for each sample."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec

from cachecomp.batch.images import ImageProgram
from cachecomp.batch.operations import ColumnOperations
from cachecomp.batch.plan import OutputFormat, Parts, PipelinePlan, PlannedOutput, ReadPlan, Role, StoredSchema
from cachecomp.batch.views import expand_views
from cachecomp.steps.batched import Treatment
from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.step import Step
from cachecomp.store.leaf import is_image, is_planar_image
from cachecomp.store.nesting import Container, Nesting, keys_in
from cachecomp.store.structure import Group, MemberKey, Node, field_names, member_node

_ROLE_OF_DATA: dict[str, Role] = {"BoundingBoxes": "boxes", "KeyPoints": "keypoints"}
Key = MemberKey | None  # None stands for a sample that is no container.


@dataclass
class _Member:
    """A member of the sample, and the steps that it goes through alone before any other touches it."""

    node: Node
    source: Key  # The stored member that it is, or is a copy of.
    steps: list[Step] = dataclasses.field(default_factory=list)
    is_open: bool = True  # Whether more such steps may follow.
    is_copy: bool = False  # Of a stored member, for a pipeline with `results`.


def plan_reads(
    schema: StoredSchema,
    pipelines: Sequence[Pipeline],
    output_format: OutputFormat | None = None,
    *,
    self_check: bool = True,
) -> ReadPlan:
    """Decide how each live step runs, and which columns are made of the stored fields.

    It opens no file, so a build can call it before there is a cache. The result depends on the installed libraries
    as well: `self_check` compares the kernels with them, and leaves a step whose kernel disagrees to Python.
    """
    sample, expanded, nesting = expand_views(schema.sample, pipelines, schema.nesting)
    expanded = [(position, pipeline) for position, pipeline in expanded if pipeline.does_work]
    members = {key: _Member(node, key) for key, node in _members_of(sample).items()}
    placed = [_place(pipeline, members) for _, pipeline in expanded]
    if nesting is not None:
        needed = {*keys_in(nesting), *(key for pipeline, _ in placed for key in pipeline.members)}
        members = {key: member for key, member in members.items() if key in needed}

    maker = _OutputMaker(schema, output_format or OutputFormat(), _format_keys(nesting), self_check)
    nodes = {key: maker.add(key, member) for key, member in members.items()}
    planned, per_sample = [], []
    for (position, whole), (pipeline, start) in zip(expanded, placed, strict=True):
        done = [] if start is None else maker.treatments[_key(pipeline)][start : start + len(pipeline.live)]
        rest = pipeline.live[len(done) :]
        if pipeline.live:
            planned.append(PipelinePlan(whole, (*done, *["per sample"] * len(rest)), position))  # type: ignore[arg-type]
        if rest or pipeline.results:
            per_sample.append(dataclasses.replace(pipeline, live=rest))

    parts = None
    if nesting is not None:
        parts = Parts({key: (members[key].source, node) for key, node in nodes.items()}, nesting)  # type: ignore[misc]
    if nesting is None:
        sample = nodes[None] if None in nodes else msgspec.structs.replace(sample, members=tuple(nodes.values()))  # type: ignore[type-var]
    elif per_sample:
        sample = Group("dict", tuple(nodes.values()), tuple(nodes))  # type: ignore[arg-type]
    else:
        sample, nesting = _nested(nesting, nodes), None
    return ReadPlan(
        sample=sample,
        outputs=tuple(maker.outputs),
        pipelines=tuple(planned),
        per_sample=tuple(per_sample),
        nesting=nesting,
        parts=parts,
        stored=schema,
        given=tuple(pipeline for pipeline in pipelines if pipeline.does_work),
        transformed=frozenset(member.source for key, member in members.items() if maker.treatments[key]),
    )


def _members_of(sample: Node) -> dict[Key, Node]:
    if isinstance(sample, Group) and sample.is_container:
        return dict(zip(sample.member_keys, sample.members, strict=True))
    return {None: sample}


def _key(pipeline: Pipeline) -> Key:
    return pipeline.members[0] if pipeline.members else None


def _place(pipeline: Pipeline, members: dict[Key, _Member]) -> tuple[Pipeline, int | None]:
    """Add a pipeline's steps to its member's, if they can follow those without Python.

    Returns the pipeline as it is to run, and where its steps start among the member's, or None if they were not added.
    """
    inputs = [members.get(key) for key in pipeline.members]
    stored = [member for member in inputs if member and member.is_open and not member.steps]
    if pipeline.results and len(stored) == len(inputs) == len(pipeline.results):
        # Each reader of a stored member gets a column of its own, on which it then works in place.
        for key, source in zip(pipeline.results, stored, strict=True):
            members[key] = _Member(source.node, source.source, is_copy=True)
        pipeline = dataclasses.replace(pipeline, members=pipeline.results, results=())
    member = members.get(_key(pipeline))
    if member and member.is_open and len(pipeline.members) < 2 and not pipeline.keywords and not pipeline.results:
        start = len(member.steps)
        member.steps += pipeline.live
        return pipeline, start
    for name, touched in members.items():
        if not pipeline.members or name in pipeline.members:
            touched.is_open = False
    return pipeline, None


class _OutputMaker:
    """Plans the outputs of one member after another."""

    def __init__(
        self, schema: StoredSchema, wanted: OutputFormat, format_keys: Mapping[Key, Key] | None, self_check: bool
    ) -> None:
        self._schema, self._wanted, self._format_keys, self._self_check = schema, wanted, format_keys, self_check
        self._roles = _roles(schema, schema.sample)
        self._streams = {name: position for position, name in enumerate(field_names(schema.sample))}
        self.outputs: list[PlannedOutput] = []
        self.treatments: dict[Key, list[Treatment]] = {}  # Of each member's steps, as far as they need no Python.

    def add(self, key: Key, member: _Member) -> Node:
        """Plan a member's outputs, and return its node of them."""
        self.treatments[key] = []
        return self._add(key, member, member.node)

    def _add(self, key: Key, member: _Member, node: Node) -> Node:
        if isinstance(node, Group):
            return msgspec.structs.replace(node, members=tuple(self._add(key, member, part) for part in node.members))
        name = f"{node} as {key!r}" if member.is_copy else node
        stream = self._streams.setdefault(name, len(self._streams))
        output = PlannedOutput(name, node, self._roles[node], None, stream, self._schema.fields[node].leaf)
        if member.steps and node == member.node:
            output = self._with_steps(output, key, member)
        self.outputs.append(output)
        return name

    def _with_steps(self, output: PlannedOutput, key: Key, member: _Member) -> PlannedOutput:
        """Give an output the member's leading steps that kernels can run, and the operations after those."""
        leaf, shape = self._schema.fields[output.field]
        treatments = self.treatments[key]
        if is_planar_image(leaf, shape) and (program := self._program(output, key, member)).taken:
            treatments += [batched.treatment for batched in program.lowering.batched]
            leaf, shape = program.leaf, (program.lowering.channels, *(program.size or (None, None)))
            output = dataclasses.replace(output, program=program, leaf=leaf)
        operations = ColumnOperations(member.steps[len(treatments) :], leaf, shape)
        if not operations.taken:
            return output
        for _ in range(operations.taken):
            treatments.append("batched")
        return dataclasses.replace(output, operations=operations, leaf=operations.leaf)

    def _program(self, output: PlannedOutput, key: Key, member: _Member) -> ImageProgram:
        leaf, (channels, height, width) = self._schema.fields[output.field]
        is_final = member.is_open and (self._format_keys is None or key in self._format_keys)
        wanted = self._wanted if is_final else OutputFormat()
        if self._format_keys:
            key = self._format_keys.get(key)
        return ImageProgram(
            member.steps,
            leaf,
            channels or 0,
            (height, width) if height and width else None,
            dtype=wanted.dtypes.get(key),
            channels_last=key in wanted.channels_last,
            self_check=self._self_check,
        )


def _format_keys(nesting: Nesting | None) -> dict[Key, Key] | None:
    """For each value that is a member of the finished sample, or in a list that is: that member's key."""
    if not isinstance(nesting, Container):
        return None if nesting is None else {}
    keys: dict[Key, Key] = {}
    for key, member in zip(nesting.member_keys, nesting.members, strict=True):
        is_list = isinstance(member, Container) and member.type in ("tuple", "list")
        for part in member.members if isinstance(member, Container) and is_list else [member]:
            if not isinstance(part, Container):
                keys[part] = key
    return keys


def _nested(nesting: Nesting, nodes: Mapping[Key, Node]) -> Node:
    if isinstance(nesting, Container):
        return nesting.group([_nested(member, nodes) for member in nesting.members])
    return nodes[nesting]


def fields_of(schema: StoredSchema, pipeline: Pipeline) -> list[str]:
    """The names of the fields whose values a pipeline's steps are given."""
    nodes = [member_node(schema.sample, key) for key in pipeline.members or [None]]
    return [name for node in nodes if node is not None for name in field_names(node)]


def _roles(schema: StoredSchema, node: Node) -> dict[str, Role]:
    """The role of each field under a node, as far as the stored types tell it."""
    if isinstance(node, Group):
        roles: dict[str, Role] = {}
        if node.is_container:
            for member in node.members:
                roles |= _roles(schema, member)
        else:  # One value, stored as its data and then its settings.
            names = field_names(node)
            roles = dict.fromkeys(names, "other")
            roles[names[0]] = _ROLE_OF_DATA.get(node.type, "other")
        return roles
    field = schema.fields[node]
    if field.leaf.kind == "Mask":
        return {node: "mask"}
    return {node: "image" if is_image(*field) else "other"}
