"""The read plan: how stored fields and live steps become the members of a batch.

The CPU and CUDA back ends execute it, and a build prints it.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec
import torch

from cachecomp.batch.images import ImageProgram
from cachecomp.steps.batched import Treatment
from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.step import Step
from cachecomp.store.field_reader import Shape
from cachecomp.store.leaf import Leaf, is_image, is_planar_image
from cachecomp.store.manifest import Manifest
from cachecomp.store.structure import Group, MemberKey, Node, field_names, member_node

Role = Literal["image", "mask", "boxes", "keypoints", "other"]
_ROLE_OF_DATA: dict[str, Role] = {"BoundingBoxes": "boxes", "KeyPoints": "keypoints"}


class FieldType(NamedTuple):
    """What the rows of a stored field are."""

    leaf: Leaf
    shape: Shape


@dataclass(frozen=True)
class StoredSchema:
    """What a cache stores: the nesting of a sample, and the type of each field in it."""

    sample: Node
    fields: Mapping[str, FieldType]

    @staticmethod
    def of(manifest: Manifest) -> "StoredSchema":
        """A cache's schema. Fields are renamed by position, so that caches from different sources compare equal."""
        names = StoredSchema.stored_names(manifest)
        records = {name: manifest.fields[stored] for name, stored in names.items()}
        sample = _renamed(manifest.sample, iter(names))
        return StoredSchema(sample, {name: FieldType(record.leaf, record.shape) for name, record in records.items()})

    @staticmethod
    def stored_names(manifest: Manifest) -> dict[str, str]:
        """The manifest's name for each field of its schema."""
        return {str(position): stored for position, stored in enumerate(field_names(manifest.sample))}


def _renamed(node: Node, names: Iterator[str]) -> Node:
    """The node with each of its fields, in order, given the next name."""
    if isinstance(node, str):
        return next(names)
    return msgspec.structs.replace(node, members=tuple(_renamed(member, names) for member in node.members))


@dataclass(frozen=True)
class OutputFormat:
    """The dtype and memory format that members of a batch are to have, by key. The key None is the whole sample.

    The plan meets it only where a kernel writes a member's final values, since there it costs nothing.
    """

    dtypes: Mapping[MemberKey | None, torch.dtype] = dataclasses.field(default_factory=dict)
    channels_last: Collection[MemberKey | None] = ()


@dataclass(frozen=True)
class PlannedOutput:
    """One column of a batch, made from one stored field. A field may feed several."""

    name: str  # As `ReadPlan.sample` calls it.
    field: str  # As the schema calls it.
    role: Role
    program: ImageProgram | None  # The steps that kernels run. Without one, the rows are copied.
    stream: int  # Outputs with equal streams are given equal random numbers for a sample.
    leaf: Leaf  # What the column's values are, before the Python steps.
    python_steps: tuple[Step, ...]  # Those that its values go through afterwards, a sample at a time.


@dataclass(frozen=True)
class PipelinePlan:
    """How each live step of one pipeline runs. Once one runs per sample, so do all after it."""

    pipeline: Pipeline
    treatments: tuple[Treatment, ...]

    @property
    def python_steps(self) -> tuple[Step, ...]:
        """The steps that run per sample."""
        steps = zip(self.pipeline.live, self.treatments, strict=True)
        return tuple(step for step, treatment in steps if treatment == "per sample")


@dataclass(frozen=True)
class ReadPlan:
    """All that is decided about reading a cache before any row is read."""

    sample: Node  # The nesting of the outputs.
    outputs: tuple[PlannedOutput, ...]
    pipelines: tuple[PipelinePlan, ...]  # Those that have live steps, in the order in which they apply.

    @property
    def has_programs(self) -> bool:
        """Whether kernels run any step."""
        return any(output.program for output in self.outputs)

    @property
    def random(self) -> bool:
        """Whether the kernels need random numbers."""
        return any(output.program and output.program.random for output in self.outputs)

    @property
    def python_steps(self) -> tuple[Step, ...]:
        """All steps that run per sample."""
        return tuple(step for planned in self.pipelines for step in planned.python_steps)

    def lines(self) -> Iterator[str]:
        """Tell how each live step runs, a line for each."""
        for planned in self.pipelines:
            members = ", ".join(map(repr, planned.pipeline.members)) or "the whole sample"
            for step, treatment in zip(planned.pipeline.live, planned.treatments, strict=True):
                yield f"{step} on {members}: {treatment}"


def plan_reads(
    schema: StoredSchema,
    pipelines: Sequence[Pipeline],
    output_format: OutputFormat | None = None,
    *,
    self_check: bool = True,
) -> ReadPlan:
    """Decide which live steps run in kernels and which in Python, for each field of a sample.

    It opens no file, so a build can call it before there is a cache. The result depends on the installed libraries
    as well: `self_check` compares the kernels with them, and leaves a step whose kernel disagrees to Python.
    """
    live = [pipeline for pipeline in pipelines if pipeline.live]
    programs: dict[str, ImageProgram] = {}
    planned = []
    for position, pipeline in enumerate(live):
        treatments: list[Treatment] = []
        name = _image_field(schema, pipeline)
        # Kernels start from the stored rows, so they cannot follow another pipeline over the same member.
        if name is not None and not any(map(pipeline.overlaps, live[:position])):
            is_last = not any(map(pipeline.overlaps, live[position + 1 :]))
            program = _program(pipeline, schema.fields[name], output_format if is_last else None, self_check)
            treatments = [batched.treatment for batched in program.lowering.batched]
            if program.taken:
                programs[name] = program
        while len(treatments) < len(pipeline.live):
            treatments.append("per sample")
        planned.append(PipelinePlan(pipeline, tuple(treatments)))

    roles = _roles(schema, schema.sample)
    outputs = []
    for position, name in enumerate(field_names(schema.sample)):
        leaf = programs[name].leaf if name in programs else schema.fields[name].leaf
        steps = [step for one in planned if name in fields_of(schema, one.pipeline) for step in one.python_steps]
        outputs.append(PlannedOutput(name, name, roles[name], programs.get(name), position, leaf, tuple(steps)))
    return ReadPlan(schema.sample, tuple(outputs), tuple(planned))


def _key(pipeline: Pipeline) -> MemberKey | None:
    return pipeline.members[0] if pipeline.members else None


def _image_field(schema: StoredSchema, pipeline: Pipeline) -> str | None:
    """The field that a pipeline acts on, if that is one image of a kind that the kernels take."""
    if len(pipeline.members) > 1 or pipeline.keywords:
        return None
    name = member_node(schema.sample, _key(pipeline))
    if isinstance(name, str) and is_planar_image(*schema.fields[name]):
        return name
    return None


def _program(
    pipeline: Pipeline, field: FieldType, output_format: OutputFormat | None, self_check: bool
) -> ImageProgram:
    wanted, key = output_format or OutputFormat(), _key(pipeline)
    channels, height, width = field.shape
    return ImageProgram(
        pipeline.live,
        field.leaf,
        channels or 0,
        (height, width) if height and width else None,
        dtype=wanted.dtypes.get(key),
        channels_last=key in wanted.channels_last,
        self_check=self_check,
    )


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
