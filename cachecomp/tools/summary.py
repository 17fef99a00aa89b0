"""What a cache holds, as plain data."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecomp.cache import Cache, generation_of
from cachecomp.store.field_reader import FieldReader
from cachecomp.store.manifest import Manifest
from cachecomp.tools.pixels import channel_statistics, channels_first, full_scale, image_fields

EXACT_BYTES = 2_000_000_000  # Of a larger field, a sample of about this size gives the statistics.
_SEED = 0
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 1 << 16, 1 << 20
_MOST_UNNAMED_CLASSES = 10_000


def summarise(cache: Cache, exact: bool = False) -> dict[str, Any]:
    """Describe a cache as JSON data, for `cachecomp inspect`.

    It reads only what is stored, and so runs no live step.
    """
    generation = generation_of(cache)
    manifest, images = generation.manifest, image_fields(generation.manifest)
    regular = generation.samples.regular_rows()  # The others may have zeros in a field.
    fields = {}
    for name, field in generation.fields.items():
        entry: dict[str, Any] = {"kind": field.leaf.kind, "dtype": field.leaf.dtype, "shape": list(field.shape)}
        entry |= {"bytes": field.size, **_shape_range(field)}
        if name in images:
            entry["pixels"] = _pixels(field, regular, exact)
        if classes := _classes(manifest, name, field, regular):
            entry["classes"] = classes
        fields[name] = entry
    return {
        "path": str(cache.path),
        "samples": len(cache),
        **({"irregular": len(cache) - len(regular)} if manifest.patches else {}),
        "format": manifest.format,
        "bytes": sum(shard.size for shard in manifest.shards),
        "shards": len(manifest.shards),
        "fields": fields,
        "pipelines": [
            {key: getattr(pipeline, key) for key in ("members", "max_short_side", "cached", "live")}
            for pipeline in manifest.pipelines
            if pipeline.cached or pipeline.live or pipeline.max_short_side
        ],
        "skipped": [{"index": bad.index, "name": bad.name, "reason": bad.reason} for bad in manifest.skipped],
        "fitted": manifest.fitted,
    }


def _shape_range(field: FieldReader) -> dict[str, list[int]]:
    """The least and the largest size in each dimension, for a field of unequal rows."""
    if field.equal_rows:
        return {}
    extremes = []
    for indices in _chunks(field.rows, _ROWS_AT_ONCE):
        shapes = field.shapes(indices)
        extremes += [shapes.min(axis=0), shapes.max(axis=0)]
    return {"min_shape": np.min(extremes, axis=0).tolist(), "max_shape": np.max(extremes, axis=0).tolist()}


def _chunks(rows: int, size: int) -> Iterator[NDArray[np.int64]]:
    for start in range(0, rows, size):
        yield np.arange(start, min(start + size, rows))


def _stacked_rows(field: FieldReader, rows: NDArray[np.int64]) -> Iterator[NDArray[Any]]:
    """These rows of a field whose rows are equal, some at a time."""
    for places in _chunks(len(rows), max(1, _BYTES_AT_ONCE // field.row_bytes)):
        yield field.read(rows[places]).data


def _pixels(field: FieldReader, regular: NDArray[np.int64], exact: bool) -> dict[str, Any]:
    """The mean and std of each channel. Unless `exact`, those of a large field come from a seeded sample."""
    count = len(regular) if exact else min(len(regular), max(1, field.rows * EXACT_BYTES // max(1, field.size)))

    def blocks() -> Iterator[NDArray[Any]]:
        if count < len(regular):
            rows = np.sort(np.random.default_rng(_SEED).choice(regular, count, replace=False))
            return (field.row(row)[None] for row in rows.tolist())
        if field.equal_rows:
            return _stacked_rows(field, regular)
        return (field.row(row)[None] for row in regular.tolist())

    with np.errstate(invalid="ignore"):
        mean, std = channel_statistics(channels_first(block, field.leaf) for block in blocks()) or ([], [])
    sample = None if count == len(regular) else {"images": count, "seed": _SEED}
    return {"mean": mean, "std": std, "divided_by": full_scale(field.leaf.dtype), "sample": sample}


def _classes(manifest: Manifest, name: str, field: FieldReader, regular: NDArray[np.int64]) -> list[dict[str, Any]]:
    """Count the samples of each class, if this field holds labels."""
    names = manifest.classes if name == manifest.targets else manifest.fitted.get(name, {}).get("classes")
    if not field.equal_rows or (not names and name != manifest.targets):
        return []
    counts: Counter[int] = Counter(dict.fromkeys(range(len(names or ())), 0))
    if field.shape == () and field.dtype.kind in "iub" and field.leaf.dtype != "bfloat16":
        for rows in _stacked_rows(field, regular):
            values, found = np.unique(rows, return_counts=True)
            counts.update(dict(zip(map(int, values), found.tolist(), strict=True)))
            if not names and len(counts) > _MOST_UNNAMED_CLASSES:
                return []
    elif names and field.shape == (len(names),):  # Several labels a sample.
        for rows in _stacked_rows(field, regular):
            counts.update(dict(enumerate(np.count_nonzero(rows, axis=0).tolist())))
    else:
        return []
    return [{"index": index, "name": class_name(names, index), "count": counts[index]} for index in sorted(counts)]


def class_name(names: list[Any] | None, index: int) -> Any:
    """A label's name, or its number as text if it has none."""
    return names[index] if names and 0 <= index < len(names) else str(index)
