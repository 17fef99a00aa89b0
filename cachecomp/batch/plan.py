"""The read plan: how stored fields and live steps become the members of a batch.

The CPU and CUDA back ends execute it, and a build prints it.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec
import torch

from cachecomp.batch.images import ImageProgram
from cachecomp.batch.operations import ColumnOperations
from cachecomp.steps.batched import Treatment
from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.step import Step
from cachecomp.store.field_reader import Shape
from cachecomp.store.leaf import Leaf
from cachecomp.store.manifest import Manifest
from cachecomp.store.nesting import Nesting
from cachecomp.store.structure import MemberKey, Node, field_names

Role = Literal["image", "mask", "boxes", "keypoints", "other"]


class FieldType(NamedTuple):
    """What the rows of a stored field are."""

    leaf: Leaf
    shape: Shape


@dataclass(frozen=True)
class StoredSchema:
    """What a cache stores: the nesting of a sample, and the type of each field in it."""

    sample: Node
    fields: Mapping[str, FieldType]
    nesting: Nesting | None = None  # The manifest's.

    @staticmethod
    def of(manifest: Manifest) -> "StoredSchema":
        """A cache's schema. Fields are renamed by position, so that caches from different sources compare equal."""
        names = StoredSchema.stored_names(manifest)
        records = {name: manifest.fields[stored] for name, stored in names.items()}
        sample = _renamed(manifest.sample, iter(names))
        types = {name: FieldType(record.leaf, record.shape) for name, record in records.items()}
        return StoredSchema(sample, types, manifest.nesting)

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
    operations: ColumnOperations | None = None  # Those that follow the program, on the whole column.


@dataclass(frozen=True)
class PipelinePlan:
    """How each live step of one pipeline runs. Once one runs per sample, so do all after it."""

    pipeline: Pipeline
    treatments: tuple[Treatment, ...]
    position: int  # Among the pipelines that were given. Each view of one has a plan of its own.

    @property
    def python_steps(self) -> tuple[Step, ...]:
        """The steps that run per sample."""
        steps = zip(self.pipeline.live, self.treatments, strict=True)
        return tuple(step for step, treatment in steps if treatment == "per sample")


class Parts(NamedTuple):
    """The members of a sample that is put together anew."""

    members: Mapping[MemberKey, tuple[MemberKey, Node]]  # For each: the stored member it is made of, and its outputs.
    nesting: Nesting  # How they are put together, after the Python steps.


@dataclass(frozen=True)
class ReadPlan:
    """All that is decided about reading a cache before any row is read."""

    sample: Node  # How the outputs make up a sample.
    outputs: tuple[PlannedOutput, ...]
    pipelines: tuple[PipelinePlan, ...]  # Those that have live steps, in the order in which they apply.
    per_sample: tuple[Pipeline, ...]  # What remains of them for Python to run on such a sample.
    nesting: Nesting | None  # How its members are put together after that, if not as they are.
    parts: Parts | None  # None if `sample` has the stored one's members.
    # What it was made from. An irregular row goes by that, unless it is regular in each `transformed` member.
    stored: StoredSchema
    given: tuple[Pipeline, ...]
    transformed: frozenset[MemberKey | None]  # The stored members with steps that run on whole columns.

    @property
    def is_as_stored(self) -> bool:
        """Whether samples are the stored ones until the Python steps run."""
        return all(not (output.program or output.operations) for output in self.outputs) and self.parts is None

    @property
    def has_programs(self) -> bool:
        """Whether kernels run any step."""
        return any(output.program for output in self.outputs)

    @property
    def random(self) -> bool:
        """Whether the kernels need random numbers."""
        return any(output.program and output.program.random for output in self.outputs)

    @property
    def runs_python(self) -> bool:
        """Whether batches take more than splitting the columns."""
        return bool(self.per_sample)

    @property
    def python_steps(self) -> tuple[Step, ...]:
        """All steps that run per sample."""
        return tuple(step for pipeline in self.per_sample for step in pipeline.live)

    def lines(self) -> Iterator[str]:
        """Tell how each live step runs, a line for each."""
        for planned in self.pipelines:
            members = ", ".join(map(repr, planned.pipeline.outputs)) or "the whole sample"
            for step, treatment in zip(planned.pipeline.live, planned.treatments, strict=True):
                yield f"{step} on {members}: {treatment}"
