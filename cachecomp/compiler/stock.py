"""Rows that exist already: in the published generation, or staged by a build that did not finish."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec
import numpy as np

from cachecomp.compiler.task import PIECE, Piece
from cachecomp.errors import CacheError
from cachecomp.store.generation import Generation
from cachecomp.store.manifest import Field
from cachecomp.store.shards import Part, pack
from cachecomp.store.structure import Layout, field_names


def keys_name(rowset: str) -> str:
    """The extra field that holds each row's key, and a last byte that says whether EXIF rotates it."""
    return f"keys {rowset}".strip()


def parts_of(generation: Generation, field: Field) -> list[Part]:
    rows = generation.manifest.rows
    index = field.index and generation.map(field.index)
    parts = []
    for number, shard in enumerate(field.shards):
        shape, packed = pack(index.shards[number][:, 1:]) if index else (field.shape, b"")
        count = min(field.shard_rows, rows - number * field.shard_rows)
        path = str(generation.folder / shard.path)
        parts.append(Part(path, generation.header, shard.size, shard.checksum, count, shape, packed))
    return parts


def published(generation: Generation | None, name: str, method: str, damaged: Collection[str]) -> list[Piece]:
    """Without those of which any shard is damaged."""
    if generation is None or name not in generation.manifest.made or generation.manifest.made[name].method != method:
        return []
    manifest, node = generation.manifest, generation.manifest.made[name].node
    fields = {each: manifest.fields[each] for each in field_names(node)}
    keys_field = manifest.extras[keys_name(name)]
    indices = [shard for field in fields.values() if field.index for shard in field.index.shards]
    if any(shard.path in damaged for shard in keys_field.shards + indices):
        return []
    try:
        keys = generation.map(keys_field).whole().data
        columns = [parts_of(generation, field) for field in fields.values()]
    except CacheError:
        return []
    leaves, first = {each: field.leaf for each, field in fields.items()}, next(iter(fields.values()))
    layout = Layout(node, leaves, tuple(len(field.shape) for field in fields.values()))
    pieces = []
    for number, parts in enumerate(zip(*columns, strict=True)):
        if not any(field.shards[number].path in damaged for field in fields.values()):
            rows = keys[number * first.shard_rows : (number + 1) * first.shard_rows]
            held, rotated = np.ascontiguousarray(rows[:, :16]).tobytes(), rows[:, 16].tobytes()
            pieces.append(Piece(method, manifest.format, first.shard_rows, layout, list(parts), held, rotated))
    return pieces


def staged(staging: Path) -> Iterator[tuple[Path, Piece]]:
    for record in sorted(staging.glob(f"piece-*/{PIECE}")):
        with contextlib.suppress(OSError, msgspec.MsgspecError):
            piece = msgspec.msgpack.decode(record.read_bytes(), type=Piece)
            # The cache may have been moved since.
            parts = [msgspec.structs.replace(p, path=str(record.with_name(str(n)))) for n, p in enumerate(piece.parts)]
            yield record.parent, msgspec.structs.replace(piece, parts=parts)
