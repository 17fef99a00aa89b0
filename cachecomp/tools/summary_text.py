"""A cache's summary, in words."""

from collections.abc import Iterator, Sequence
from typing import Any

from cachecomp.steps.pipeline import steps_from_records
from cachecomp.text import counted, size_text
from cachecomp.tools.names import printable

_MOST_LINES = 30
_MOST_WORDS = 8


def summary_lines(summary: dict[str, Any]) -> Iterator[str]:
    """Yield the lines that `cachecomp inspect` prints for the result of `summarise`."""
    size = f"{size_text(summary['bytes'])} in {counted(summary['shards'], summary['format'] + ' shard')}"
    yield printable(f"{summary['path']}: {counted(summary['samples'], 'sample')}, {size}")
    for name, field in summary["fields"].items():
        yield from _entry("field", [*_field_lines(name, field), *_fitted_lines(summary["fitted"].get(name, {}))])
    if "irregular" in summary:
        yield from _entry("other", [f"{counted(summary['irregular'], 'irregular sample')}, not in these statistics"])
    for pipeline in summary["pipelines"]:
        whose = ""
        if len(summary["pipelines"]) > 1:
            whose = f" (on {', '.join(map(repr, pipeline['members'])) or 'all'})"
        cached = list(map(_step, pipeline["cached"]))
        if pipeline["max_short_side"]:
            cached.insert(0, f"shrink to a short side of {pipeline['max_short_side']}")
        yield from _entry("cached", [(", ".join(cached) or "no steps") + whose])
        yield from _entry("live", [(", ".join(map(_step, pipeline["live"])) or "no steps") + whose])
    skipped = [f"  {bad['name']}: {bad['reason']}" for bad in summary["skipped"]]
    yield from _entry("skipped", [counted(len(skipped), "sample"), *skipped] if skipped else ["none"])


def _entry(heading: str, lines: Sequence[str]) -> Iterator[str]:
    """Indent some lines, with a heading beside the first."""
    return (f"  {heading if number == 0 else '':8}{printable(line)}" for number, line in enumerate(lines))


def _step(plain: dict[str, Any]) -> str:
    (step,) = steps_from_records([plain])
    return f"{step} (your own)" if step.is_user else str(step)


def _field_lines(name: str, field: dict[str, Any]) -> Iterator[str]:
    ends = zip(field.get("min_shape", field["shape"]), field.get("max_shape", field["shape"]), strict=True)
    shape = " x ".join(str(least) if least == most else f"{least}..{most}" for least, most in ends)
    if field["kind"] in ("text", "bytes", "plain"):
        form = f"{field['kind']} of {shape} bytes"
    else:
        form = f"{field['dtype']} {'image' if field['kind'] in ('pil', 'pixels') else field['kind']} {shape}".rstrip()
    yield f"{name}: {form}, {size_text(field['bytes'])}"
    if pixels := field.get("pixels"):
        sample = pixels["sample"]
        source = f"a sample of {sample['images']:,} images, seed {sample['seed']}" if sample else "all stored pixels"
        scale = "scaled to 0..1" if pixels["divided_by"] > 1 else "as stored"
        mean, std = (", ".join(f"{value:.4g}" for value in pixels[key]) for key in ("mean", "std"))
        yield f"  mean: [{mean}], std: [{std}] ({source}, {scale})"
    if classes := field.get("classes"):
        counts = [entry["count"] for entry in classes]
        spread = f"classes, of {min(counts):,} to {max(counts):,} samples" if len(classes) > 1 else "class"
        yield f"  {len(classes):,} {spread}:"
        width = len(f"{max(counts):,}")
        yield from _shortened([f"    {entry['count']:{width},}  {entry['name']}" for entry in classes], "    ")


def _fitted_lines(fitted: dict[str, Any]) -> Iterator[str]:
    """Yield a line for each of a table field's columns, with its statistics or vocabulary."""
    lines = []
    for place, column in enumerate(fitted.get("columns", ())):
        facts = [f"{key} {fitted[key][place]:.6g}" for key in ("mean", "std", "fill") if key in fitted]
        if "vocabularies" in fitted:
            words = fitted["vocabularies"][place]
            shown = [word[:30] for word in words[:_MOST_WORDS]]
            if len(words) > _MOST_WORDS:
                shown.append("...")
            facts.append(f"{counted(len(words), 'value')}: {', '.join(shown)}")
        lines.append(f"  {column}: {', '.join(facts)}" if facts else f"  {column}")
    yield from _shortened(lines, "  ")


def _shortened(lines: list[str], indent: str) -> list[str]:
    more = len(lines) - _MOST_LINES
    return lines if more <= 1 else [*lines[:_MOST_LINES], f"{indent}... and {more:,} more; --json lists all"]
