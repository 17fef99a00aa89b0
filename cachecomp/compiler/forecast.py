"""Foretells the read plan of a cache that is yet to be built, for the build to print."""

from collections.abc import Sequence
from typing import NamedTuple

from cachecomp.batch.plan import FieldType, StoredSchema
from cachecomp.batch.planner import fields_of, plan_reads
from cachecomp.batch.selfcheck import NotCompiled, refusing_to_compile
from cachecomp.compiler.pipelines import pipelines_of
from cachecomp.compiler.plan import BuildPlan
from cachecomp.compiler.probe import FieldProbe
from cachecomp.compiler.reuse import stored_nodes
from cachecomp.steps.adapters.views import is_views
from cachecomp.steps.batched import Treatment
from cachecomp.steps.pipeline import Pipeline
from cachecomp.store.leaf import Leaf, is_planar_image
from cachecomp.store.manifest import Manifest
from cachecomp.store.structure import Layout, Node, field_names, substitute

_NO_IMAGE = FieldType(Leaf("plain", "uint8"), ())


class Forecast(NamedTuple):
    """How the live steps will run."""

    # For each of the build's pipelines. None where that depends on rows that have not been read.
    treatments: list[tuple[Treatment, ...] | None]
    is_checked: bool  # Whether the kernels were compared with the installed libraries.


def forecast(plan: BuildPlan) -> Forecast:
    """Plan the reading of the cache that a build will write, judged by the rows at hand."""
    source, previous = plan.snapshot.source.schema, plan.snapshot.previous
    if previous and plan.probe.is_current:
        return forecast_of_built(previous.manifest, plan.snapshot.pipelines)
    nodes: dict[str, Node] = {}
    fields = probed_types(plan)
    unread = set()
    for name in field_names(source.sample):
        if name in plan.probe.fields and (layout := _layout(plan.probe.fields[name])):
            nodes[name] = layout.node
        elif previous and plan.keeps_streamed_fields:
            nodes[name] = stored_nodes(source.sample, previous.manifest.sample)[name]
            for stored in field_names(nodes[name]):
                record = previous.manifest.fields[stored]
                fields[stored] = FieldType(record.leaf, record.shape)
        else:
            fields[name] = _NO_IMAGE
            if _may_be_image(plan, name):
                unread.add(name)
    if source.nesting is not None and unread:
        return Forecast([None if pipeline.live else () for pipeline in plan.snapshot.pipelines], True)
    schema = StoredSchema(substitute(source.sample, nodes), fields, source.nesting)
    return _forecast(schema, plan.snapshot.pipelines, unread)


def forecast_of_built(manifest: Manifest, pipelines: Sequence[Pipeline]) -> Forecast:
    """Plan the reading of a finished cache."""
    return _forecast(StoredSchema.of(manifest), pipelines, set())


def probed_types(plan: BuildPlan) -> dict[str, FieldType]:
    """The type and shape of each stored field that an indexed field makes, judged by the rows at hand."""
    types = {}
    for field in plan.probe.fields.values():
        if (layout := _layout(field)) is None:
            continue
        for name in field_names(layout.node):
            position = list(layout.leaves).index(name)
            shapes: list[tuple[int | None, ...]] = [row.arrays[position].shape for row in field.measured.rows]
            shapes += [group.files[position].shape for group in field.reusable.groups if group.layout == layout]
            shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))
            types[name] = FieldType(layout.leaves[name], shape)
    return types


def _layout(field: FieldProbe) -> Layout | None:
    layouts = [row.layout for row in field.measured.rows] + [group.layout for group in field.reusable.groups]
    return layouts[0] if layouts else None


def _may_be_image(plan: BuildPlan, name: str) -> bool:
    """Whether a field of which no row was read could turn out to hold what the kernels take."""
    source = plan.snapshot.source.schema
    if name not in source.leaves:
        return True
    has_cached_steps = any(pipeline.cached for pipeline in pipelines_of(name, source, plan.snapshot.pipelines))
    return has_cached_steps or is_planar_image(source.leaves[name], (1, None, None))


def _forecast(schema: StoredSchema, pipelines: Sequence[Pipeline], unread: set[str]) -> Forecast:
    try:
        with refusing_to_compile():  # On a new machine, that would take longer than many a build.
            read_plan = plan_reads(schema, pipelines)
        is_checked = True
    except NotCompiled:
        read_plan = plan_reads(schema, pipelines, self_check=False)
        is_checked = False
    treatments: list[tuple[Treatment, ...] | None] = []
    for position, pipeline in enumerate(pipelines):
        found = _treatments(pipeline, [one.treatments for one in read_plan.pipelines if one.position == position])
        # Where the whole sample is unread, its members are not known either.
        is_known = schema.sample not in unread and unread.isdisjoint(fields_of(schema, pipeline))
        treatments.append(found if is_known or not pipeline.live else None)
    return Forecast(treatments, is_checked)


def _treatments(pipeline: Pipeline, planned: Sequence[tuple[Treatment, ...]]) -> tuple[Treatment, ...]:
    """The treatments of a pipeline's live steps. Views count as the slowest of their steps."""
    if not pipeline.live or not is_views(pipeline.live[-1]):
        return planned[0] if planned else ()
    before = len(pipeline.live) - 1
    of_views = {treatment for treatments in planned for treatment in treatments[before:]}
    slowest: Treatment = "per sample" if "per sample" in of_views else "batched" if "batched" in of_views else "fused"
    return (*(planned[0][:before] if planned else ()), slowest)
