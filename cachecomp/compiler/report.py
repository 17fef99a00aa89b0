"""Puts a build's plan, and its outcome, in words."""

from collections.abc import Iterator, Sequence

from cachecomp.compiler.identity import Change, StaleReason
from cachecomp.compiler.plan import BuildPlan
from cachecomp.compiler.probe import FieldProbe
from cachecomp.compiler.scan import Snapshot
from cachecomp.machine import cores
from cachecomp.sources.keys import find
from cachecomp.steps.cut import why_live
from cachecomp.steps.lowering import treatments
from cachecomp.steps.pipeline import Pipeline
from cachecomp.store.leaf import Leaf, is_planar_image
from cachecomp.store.manifest import Manifest
from cachecomp.store.structure import Layout, field_names, member_node
from cachecomp.text import counted, duration, shape_text, size_text

Stored = tuple[Leaf, tuple[int | None, ...]]
_MOST_DAMAGED, _MOST_SKIPPED = 10, 5  # Lines.
# The words for a change, where they are more than its key with "the" before it.
_CHANGES = {
    "checksum": "a shard, on the disk",
    "dependencies": "what the cached steps or the loader read",
    "fit_classes": "the classes of the fit split",
    "fit_split": "the split that the fields are fitted on",
    "opaque_code": "perhaps your code, which cannot be looked into and so is run again each time",
    "own_code": "your code, or what it reaches",
    "packages": "the installed packages",
    "pillow_limits": "Pillow's limits",
    "pillow_setup": "Pillow's plug-ins or switches",
    "root": "the folder of the files",
    "rows": "a row that was made again to check it",
    "sample_members": "the sample's members",
    "skipped": "a skipped sample, which loads now",
    "skipping": "what is skipped",
    "source_indices": "the images' places in their folder",
    "table_fields": "the list of fields",
    "table_file": "the CSV file",
    "table_options": "the split's options",
    "table_reader": "the way tables are read",
    "tokenizer": "a tokenizer",
}


def plan_lines(plan: BuildPlan) -> Iterator[str]:
    """Say what will be stored, how the live steps will run, and what work that takes."""
    snapshot = plan.snapshot
    yield f"{snapshot.where}: {'an unknown number of samples' if plan.rows is None else counted(plan.rows, 'sample')}"
    for note in snapshot.source.notes:
        yield f"  {note}"
    stored = _stored(plan)
    for pipeline in snapshot.pipelines:
        if pipeline.cached or pipeline.live or pipeline.max_short_side:
            yield from _pipeline_lines(plan, pipeline, stored)
    for name, (leaf, shape) in stored.items():
        yield f"  stored  {name}: {leaf} {shape_text(shape)}".rstrip()
    if plan.size:
        yield f"  size    about {size_text(plan.size)} on disk, as {snapshot.options.format}"
    else:
        yield "  size    not known beforehand"
    if plan.probe.is_current:
        yield "  work    none: it is up to date"
    else:
        yield from _change_lines(plan)
        yield from _work_lines(plan)


def result_lines(snapshot: Snapshot, manifest: Manifest, seconds: float | None) -> Iterator[str]:
    """Say what the user should know of a cache that was built in so many seconds, or (None) was up to date."""
    outcome = "up to date" if seconds is None else f"built in {duration(seconds)}"
    size = size_text(sum(shard.size for shard in manifest.shards))
    yield f"{snapshot.where}: {outcome}, {counted(manifest.rows, 'sample')}, {size}"
    if manifest.skipped:
        yield f"  skipped {counted(len(manifest.skipped), 'sample')}; later indices shift (see `source_indices`):"
        for row in manifest.skipped[:_MOST_SKIPPED]:
            yield f"    {row.name}: {row.reason}"
        if len(manifest.skipped) > _MOST_SKIPPED:
            yield "    ... `cachecomp inspect` lists all"
    for name, field in snapshot.source.indexed.items():
        flagged = manifest.provenance[name].warned
        if flagged and (warning := field.warning(flagged)):
            yield f"  {warning}"


def _layout(field: FieldProbe) -> Layout | None:
    layouts = [row.layout for row in field.measured.rows] + [group.layout for group in field.reusable.groups]
    return layouts[0] if layouts else None


def _stored(plan: BuildPlan) -> dict[str, Stored]:
    """The type and shape of each stored field that an indexed field makes, judged by the rows at hand."""
    stored: dict[str, Stored] = {}
    for field in plan.probe.fields.values():
        if (layout := _layout(field)) is None:
            continue
        for name in field_names(layout.node):
            place = list(layout.leaves).index(name)
            shapes: list[tuple[int | None, ...]] = [row.arrays[place].shape for row in field.measured.rows]
            shapes += [group.files[place].shape for group in field.reusable.groups if group.layout == layout]
            shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))
            stored[name] = layout.leaves[name], shape
    return stored


def _pipeline_lines(plan: BuildPlan, pipeline: Pipeline, stored: dict[str, Stored]) -> Iterator[str]:
    if len(plan.snapshot.pipelines) > 1:
        yield f"  for {', '.join(map(repr, pipeline.members)) or 'the whole sample'}:"
    cached = [str(step) for step in pipeline.cached]
    if pipeline.max_short_side:
        cached.insert(0, f"shrink to a short side of {pipeline.max_short_side} (lossy)")
    if pipeline.primary and any(field.paths for field in plan.snapshot.source.indexed.values()):
        cached.insert(0, "decode")
    yield f"  cached  {', '.join(cached) or 'the samples as they are'}"
    ways = _treatments(plan, pipeline, stored)
    for step, reason, treatment in zip(pipeline.live, why_live(pipeline.live), ways, strict=True):
        how = "runs per sample, which is slow" if treatment == "per sample" else treatment
        yield f"  live    {step} ({reason}): {how}"


def _treatments(plan: BuildPlan, pipeline: Pipeline, stored: dict[str, Stored]) -> Sequence[str]:
    schema, whole = plan.snapshot.source.schema, plan.probe.fields.get("")
    layout = whole and _layout(whole)
    name = member_node(layout.node if layout else schema.sample, pipeline.members[0] if pipeline.members else None)
    if isinstance(name, str) and len(pipeline.members) < 2 and not pipeline.keywords:
        # The shape of a streamed field is not known before it is read; that of an image is the likely one.
        leaf, shape = stored.get(name) or (schema.leaves.get(name, Leaf("pil", "uint8")), (3, None, None))
        if is_planar_image(leaf, shape):
            return treatments(pipeline.live, leaf, shape[0] or 0)
    return ["per sample"] * len(pipeline.live)


def _change_lines(plan: BuildPlan) -> Iterator[str]:
    changes = {change.reason: change for change in plan.probe.changes}
    if StaleReason.CACHED_STEPS in changes:  # These follow from that.
        for reason in (StaleReason.LIVE_STEPS, StaleReason.PACKAGES, StaleReason.OWN_CODE):
            changes.pop(reason, None)
    if StaleReason.NONCE in changes:
        yield "  changed cannot be told for a dataset with its own code (pass version= to vouch for it)"
    elif changes:
        yield f"  changed {', '.join(map(_change_text, changes.values()))}"
    for path in sorted(plan.snapshot.damaged)[:_MOST_DAMAGED]:
        yield f"  damaged {path}"


def _change_text(change: Change) -> str:
    words = _CHANGES.get(change.reason, f"the {change.reason.replace('_', ' ')}")
    return f"{words} ({change.example})" if change.example else words


def _work_lines(plan: BuildPlan) -> Iterator[str]:
    if not plan.fields:
        yield "  work    link the stored rows" if plan.keeps_streamed_fields else "  work    read the whole source"
    for name, work in plan.fields.items():
        field, made = plan.snapshot.fields[name], work.schedule.rows_to_make
        parts = [f"decode {counted(made, 'file')}" if field.source.paths else f"read {counted(made, 'sample')}"]
        if kept := (plan.rows or 0) - made:
            parts.append(f"keep {kept:,}")
        if dropped := int((find(work.schedule.reusable.keys, field.keys.keys) < 0).sum()):
            parts.append(f"drop {dropped:,}")
        seconds = made * plan.probe.fields[name].measured.seconds / (plan.snapshot.options.workers or cores())
        yield f"  work    {', '.join(parts)}; about {duration(seconds)}"
