"""Puts a build's plan, and its outcome, in words."""

from collections.abc import Iterator, Sequence

from cachecomp.compiler.declared import unaccounted
from cachecomp.compiler.forecast import forecast, forecast_of_built, probed_types
from cachecomp.compiler.identity import Change, StaleReason
from cachecomp.compiler.plan import BuildPlan
from cachecomp.compiler.scan import Snapshot
from cachecomp.machine import cores
from cachecomp.sources.keys import find
from cachecomp.steps.cut import why_live
from cachecomp.steps.pipeline import Pipeline
from cachecomp.store.manifest import Manifest
from cachecomp.text import counted, duration, shape_text, size_text

_MOST_DAMAGED, _MOST_SKIPPED = 10, 5  # Lines.
# The words for a change, where they are more than its key with "the" before it.
_CHANGES = {
    "arguments": "the split's args",
    "checksum": "a shard, on the disk",
    "dataset": "the dataset's code or attributes",
    "dependencies": "what the dataset, the loader or the cached steps read",
    "depends_on": "what depends_on lists",
    "fit_classes": "the classes of the fit split",
    "fit_split": "the split that the fields are fitted on",
    "memo": "what the dataset has kept in memory",
    "nonce": "what accounts for the dataset",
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
    expected = forecast(plan)
    for pipeline, treatments in zip(snapshot.pipelines, expected.treatments, strict=True):
        if pipeline.cached or pipeline.live or pipeline.max_short_side:
            if len(snapshot.pipelines) > 1:
                yield f"  for {_members(pipeline)}:"
            if not pipeline.is_operations:
                yield _cached_line(snapshot, pipeline)
            yield from _live_lines(pipeline, treatments, expected.is_checked)
    for name, (leaf, shape) in probed_types(plan).items():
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


def settled_lines(plan: BuildPlan, manifest: Manifest) -> Iterator[str]:
    """Say how the live steps of a new cache run, wherever `plan_lines` could not tell or its few rows misled it."""
    pipelines = plan.snapshot.pipelines
    before, after = forecast(plan), forecast_of_built(manifest, pipelines)
    for pipeline, printed, treatments in zip(pipelines, before.treatments, after.treatments, strict=True):
        if treatments != printed:
            yield f"  for {_members(pipeline)}, now that all rows are read:"
            yield from _live_lines(pipeline, treatments, after.is_checked)


def _members(pipeline: Pipeline) -> str:
    return ", ".join(map(repr, pipeline.outputs)) or "the whole sample"


def _cached_line(snapshot: Snapshot, pipeline: Pipeline) -> str:
    cached = [str(step) for step in pipeline.cached]
    if pipeline.max_short_side:
        cached.insert(0, f"shrink to a short side of {pipeline.max_short_side} (lossy)")
    if pipeline.primary and any(field.paths for field in snapshot.source.indexed.values()):
        cached.insert(0, "decode")
    return f"  cached  {', '.join(cached) or 'the samples as they are'}"


def _live_lines(pipeline: Pipeline, treatments: Sequence[str] | None, is_checked: bool) -> Iterator[str]:
    ways = treatments or ["how it runs is known once the rows are read"] * len(pipeline.live)
    for step, reason, treatment in zip(pipeline.live, why_live(pipeline.live), ways, strict=True):
        is_slow = treatment == "per sample" and not step.is_operation
        how = "runs per sample, which is slow" if is_slow else treatment
        yield f"  live    {step} ({reason}): {how}"
    if not is_checked and treatments and treatments[0] != "per sample":
        yield "          provided that the kernels, once compiled for the first batch, agree with your libraries"


def _change_lines(plan: BuildPlan) -> Iterator[str]:
    changes = {change.reason: change for change in plan.probe.changes}
    if StaleReason.CACHED_STEPS in changes:  # These follow from that.
        for reason in (StaleReason.LIVE_STEPS, StaleReason.PACKAGES, StaleReason.OWN_CODE):
            changes.pop(reason, None)
    unseen = unaccounted(plan.snapshot.graph, plan.probe.dependencies, plan.snapshot.options)
    if StaleReason.UNSEEN in changes:
        unseen = changes.pop(StaleReason.UNSEEN).example
    if unseen:
        yield f"  always  rebuilt, since no build can tell when the dataset changes: {unseen}"
        changes.pop(StaleReason.NONCE, None)
    if changes:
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
