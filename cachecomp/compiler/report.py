"""A plan, and a finished build, in words."""

from collections.abc import Iterator, Sequence

from cachecomp.compiler.inventory import find
from cachecomp.compiler.plan import LIVE_STEPS, Plan
from cachecomp.machine import cores
from cachecomp.sources.files import Decoder
from cachecomp.steps.cut import why_live
from cachecomp.steps.lowering import treatments
from cachecomp.steps.pipeline import Pipeline
from cachecomp.store.leaf import Leaf, is_planar_image
from cachecomp.store.manifest import Manifest
from cachecomp.store.structure import field_names, member_node
from cachecomp.text import counted, duration, shape_text, size_text

Stored = tuple[Leaf, tuple[int | None, ...]]
# The words for a change, where they are more than its key with "the" before it.
_CHANGES = {
    "dependencies": "what the cached steps or the loader read",
    "fit_classes": "the classes of the fit split",
    "fit_split": "the split that the fields are fitted on",
    "no_info": "the need for the images' info",
    "own_code": "your code, or what it reaches",
    "packages": "the installed packages",
    "pillow_limits": "Pillow's limits",
    "pillow_setup": "Pillow's plug-ins or switches",
    "root": "the folder of the files",
    "rot": "a shard, on the disk",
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


def plan_lines(plan: Plan) -> Iterator[str]:
    rows = plan.estimate[0]
    yield f"{plan.where}: {'an unknown number of samples' if rows is None else counted(rows, 'sample')}"
    yield from (f"  {note}" for note in plan.source.notes)
    size, stored = plan.size(), _stored(plan)
    for pipeline in plan.pipelines:
        if pipeline.cached or pipeline.live or pipeline.max_short_side:
            yield from _pipeline_lines(plan, pipeline, stored)
    yield from (
        f"  stored  {name}: {leaf} {shape_text(shape)}".rstrip()
        for name, (leaf, shape) in stored.items()
        if shape is not None
    )
    yield (
        f"  size    about {size_text(size)} on disk, as {plan.options.format}"
        if size
        else "  size    not known beforehand"
    )
    yield from _work_lines(plan)


def _stored(plan: Plan) -> dict[str, Stored]:
    """The fields that row sets make, from the rows at hand."""
    stored: dict[str, Stored] = {}
    for work in plan.work.values():
        layout = work.producer.layout or next((piece.layout for piece in work.reuse), None)
        for place, (name, leaf) in enumerate(layout.leaves.items() if layout else ()):
            if layout and name not in field_names(layout.node):
                continue
            shapes = [row.arrays[place].shape for row in work.probe.rows]
            shapes += [piece.parts[place].shape for piece in work.reuse if piece.layout == layout]
            stored[name] = leaf, tuple(each[0] if len(set(each)) == 1 else None for each in zip(*shapes, strict=True))
    return stored


def _pipeline_lines(plan: Plan, pipeline: Pipeline, stored: dict[str, Stored]) -> Iterator[str]:
    if len(plan.pipelines) > 1:
        yield f"  for {', '.join(map(repr, pipeline.members)) or 'the whole sample'}:"
    shrink = [f"shrink to a short side of {pipeline.max_short_side} (lossy)"] * bool(pipeline.max_short_side)
    decode = ["decode"] * (pipeline.primary and any(isinstance(w.rowset.load, Decoder) for w in plan.work.values()))
    yield f"  cached  {', '.join([*decode, *shrink, *map(str, pipeline.cached)]) or 'the samples as they are'}"
    ways = _treatments(plan, pipeline, stored)
    for step, reason, treatment in zip(pipeline.live, why_live(pipeline.live), ways, strict=True):
        how = "runs per sample, which is slow" if treatment == "per sample" else treatment
        yield f"  live    {step} ({reason}): {how}"


def _treatments(plan: Plan, pipeline: Pipeline, stored: dict[str, Stored]) -> Sequence[str]:
    work = plan.work.get("")
    layout = work and (work.producer.layout or next((piece.layout for piece in work.reuse), None))
    name = member_node(layout.node if layout else plan.source.sample, pipeline.members[0] if pipeline.members else None)
    if isinstance(name, str) and len(pipeline.members) < 2 and not pipeline.keywords:
        # The shape of a column is not known before it is read; that of an image is the likely one.
        leaf, shape = stored.get(name) or (plan.source.leaves.get(name, Leaf("pil", "uint8")), (3, None, None))
        if is_planar_image(leaf, shape):
            return treatments(pipeline.live, leaf, shape[0] or 0)
    return ["per sample"] * len(pipeline.live)


def _change_text(change: str, example: str | None) -> str:
    words = _CHANGES.get(change, f"the {change.replace('_', ' ')}")
    return f"{words} ({example})" if example else words


def _work_lines(plan: Plan) -> Iterator[str]:
    if plan.is_current:
        yield "  work    none: it is up to date"
        return
    implied = (LIVE_STEPS, "packages") if "cached_steps" in plan.changes else ()
    changes = [each for each in plan.changes if each not in implied]
    if not plan.source.vouched and plan.previous:
        yield "  changed cannot be told for a dataset with its own code (pass version= to vouch for it)"
    elif changes:
        yield f"  changed {', '.join(_change_text(each, plan.findings.get(each)) for each in changes)}"
    yield from (f"  damaged {path}" for path in sorted(plan.damaged)[:10])
    for name, work in plan.work.items():
        made, verb = plan.rows_to_make(name), "decode" if work.inventory else "read"
        gone = int((find(work.stocked, work.keys) < 0).sum())
        parts = [f"{verb} {counted(made, 'file' if work.inventory else 'sample')}"]
        parts += [f"keep {len(plan.wanted) - made:,}"] * (made < len(plan.wanted)) + [f"drop {gone:,}"] * (gone > 0)
        seconds = made * work.probe.seconds / (plan.options.workers or cores())
        yield f"  work    {', '.join(parts)}; about {duration(seconds)}"
    if not plan.work:
        yield "  work    link the stored rows" if plan.changes == [LIVE_STEPS] else "  work    read the whole source"


def result_lines(manifest: Manifest) -> Iterator[str]:
    """What the user should know of any build, new or not."""
    if manifest.skipped:
        yield f"  skipped {counted(len(manifest.skipped), 'sample')}; later indices shift (see `source_indices`):"
        yield from (f"    {each.name}: {each.reason}" for each in manifest.skipped[:5])
        yield from ["    ... `cachecomp inspect` lists all"] * (len(manifest.skipped) > 5)
    if rotated := sum(made.warned for made in manifest.provenance.values()):
        images = counted(rotated, "image")
        yield f"  EXIF rotation is ignored, as in torchvision, on {images}; `exif: true` in a recipe applies it"
