"""A cache's summary, in words."""

from collections.abc import Iterator, Sequence
from typing import Any

from cachecomp.steps.step import Step
from cachecomp.text import counted, size_text
from cachecomp.tools.names import printable

_MOST_LINES = 30
_MOST_WORDS = 8


def summary_lines(summary: dict[str, Any]) -> Iterator[str]:
    size = f"{size_text(summary['bytes'])} in {counted(summary['shards'], summary['format'] + ' shard')}"
    yield printable(f"{summary['path']}: {counted(summary['samples'], 'sample')}, {size}")
    for name, field in summary["fields"].items():
        yield from _entry("field", [*_field_lines(name, field), *_fitted_lines(summary["fitted"].get(name, {}))])
    for pipeline in summary["pipelines"]:
        whose = f" (on {', '.join(map(repr, pipeline['members'])) or 'all'})" * (len(summary["pipelines"]) > 1)
        shrink = [f"shrink to a short side of {pipeline['max_short_side']}"] * bool(pipeline["max_short_side"])
        yield from _entry("cached", [(", ".join([*shrink, *map(_step, pipeline["cached"])]) or "no steps") + whose])
        yield from _entry("live", [(", ".join(map(_step, pipeline["live"])) or "no steps") + whose])
    skipped = [f"  {each['name']}: {each['reason']}" for each in summary["skipped"]]
    yield from _entry("skipped", [counted(len(skipped), "sample"), *skipped] if skipped else ["none"])


def _entry(heading: str, lines: Sequence[str]) -> Iterator[str]:
    return (f"  {heading if number == 0 else '':8}{printable(line)}" for number, line in enumerate(lines))


def _step(plain: dict[str, Any]) -> str:
    return f"{Step(plain['name'], plain['api'], plain['args'])}{' (your own)' * (plain['api'] == 'user')}"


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
        counts = [each["count"] for each in classes]
        spread = f"classes, of {min(counts):,} to {max(counts):,} samples" if len(classes) > 1 else "class"
        yield f"  {len(classes):,} {spread}:"
        width = len(f"{max(counts):,}")
        yield from _shortened([f"    {each['count']:{width},}  {each['name']}" for each in classes], "    ")


def _fitted_lines(fitted: dict[str, Any]) -> Iterator[str]:
    lines = []
    for place, column in enumerate(fitted.get("columns", ())):
        facts = [f"{key} {fitted[key][place]:.6g}" for key in ("mean", "std", "fill") if key in fitted]
        if "vocabularies" in fitted:
            words = fitted["vocabularies"][place]
            more = ", ..." * (len(words) > _MOST_WORDS)
            facts.append(
                f"{counted(len(words), 'value')}: {', '.join(each[:30] for each in words[:_MOST_WORDS])}{more}"
            )
        lines.append(f"  {column}: {', '.join(facts)}" if facts else f"  {column}")
    yield from _shortened(lines, "  ")


def _shortened(lines: list[str], indent: str) -> list[str]:
    more = len(lines) - _MOST_LINES
    return lines if more <= 1 else [*lines[:_MOST_LINES], f"{indent}... and {more:,} more; --json lists all"]
