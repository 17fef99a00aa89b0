"""Rows that exist already: in the published generation, or staged by a build that did not finish."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from cachecomp.compiler.notes import read_checked
from cachecomp.compiler.task import PIECE, ShardGroup
from cachecomp.errors import CacheError
from cachecomp.store.generation import Generation
from cachecomp.store.image_info import INFO, info_name
from cachecomp.store.leaf import Leaf
from cachecomp.store.manifest import FieldRecord
from cachecomp.store.shards import ShardFile, pack
from cachecomp.store.structure import Group, Layout, Node, field_names

_LONGEST_RECORD = 256 << 20
_NO_BYTES = xxhash.xxh3_128_hexdigest(b"")


def keys_name(rowset: str) -> str:
    """The extra field that holds each row's key, and a last byte that says whether EXIF rotates it."""
    return f"keys {rowset}".strip()


def parts_of(generation: Generation, field: FieldRecord) -> list[ShardFile]:
    rows = generation.manifest.rows_of(field)
    index = field.index and generation.map(field.index)
    parts = []
    for number, shard in enumerate(field.shards):
        shape, packed = pack(index.shards[number][:, 1:]) if index else (field.shape, b"")
        count = min(field.shard_rows, rows - number * field.shard_rows)
        path = str(generation.folder / shard.path)
        parts.append(ShardFile(path, generation.header, shard.size, shard.checksum, count, shape, packed))
    return parts


def stored_parts(generation: Generation, node: Node) -> dict[str, tuple[Leaf, list[ShardFile]]]:
    """The shards of each field under a node, in the order of a layout: a PIL image is followed by its `info`."""
    manifest, found = generation.manifest, {}
    for name in field_names(node):
        field = manifest.fields[name]
        found[name] = field.leaf, parts_of(generation, field)
        if info := manifest.extras.get(info_name(name)):
            found[info_name(name)] = INFO, parts_of(generation, info)
        elif field.leaf.kind == "pil":  # Where every `info` is empty, none is stored.
            found[info_name(name)] = INFO, [ShardFile("", 0, 0, _NO_BYTES, part.rows, (0,)) for part in found[name][1]]
    return found


def stored_nodes(template: Node, sample: Node) -> dict[str, Node]:
    """For each row set or column that a source's `sample` names, the part of a stored sample that it became."""
    if isinstance(template, str):
        return {template: sample}
    pairs = zip(template.members, sample.members if isinstance(sample, Group) else (), strict=True)
    return {name: node for pair in pairs for name, node in stored_nodes(*pair).items()}


def published(generation: Generation, name: str, damaged: Collection[str]) -> list[ShardGroup]:
    """A row set's pieces in a generation, without those of which any shard is damaged."""
    manifest, made = generation.manifest, generation.manifest.provenance[name]
    names = field_names(made.node)
    fields = [manifest.fields[each] for each in names]
    fields += [manifest.extras[info_name(each)] for each in names if info_name(each) in manifest.extras]
    keys_field = manifest.extras[keys_name(name)]
    indices = [shard for field in fields if field.index for shard in field.index.shards]
    if any(shard.path in damaged for shard in keys_field.shards + indices):
        return []
    try:
        keys = generation.map(keys_field).whole().data
        stored = stored_parts(generation, made.node)
    except CacheError:
        return []
    leaves = {each: leaf for each, (leaf, _) in stored.items()}
    layout = Layout(made.node, leaves, tuple(len(parts[0].shape) for _, parts in stored.values()))
    shard_rows, pieces = fields[0].shard_rows, []
    for number, parts in enumerate(zip(*(parts for _, parts in stored.values()), strict=True)):
        if not any(field.shards[number].path in damaged for field in fields):
            rows = keys[number * shard_rows : (number + 1) * shard_rows]
            held, rotated = np.ascontiguousarray(rows[:, :16]).tobytes(), rows[:, 16].tobytes()
            pieces.append(
                ShardGroup(
                    made.fingerprint,
                    manifest.format,
                    shard_rows,
                    layout,
                    list(parts),
                    held,
                    rotated,
                    was_published=True,
                )
            )
    return pieces


def staged(staging: Path) -> Iterator[tuple[Path, ShardGroup]]:
    for record in sorted(staging.glob(f"piece-*/{PIECE}")):
        with contextlib.suppress(OSError, msgspec.MsgspecError):
            piece = msgspec.msgpack.decode(read_checked(record, _LONGEST_RECORD), type=ShardGroup)
            # The cache may have been moved since.
            parts = [msgspec.structs.replace(p, path=str(record.with_name(str(n)))) for n, p in enumerate(piece.parts)]
            yield record.parent, msgspec.structs.replace(piece, parts=parts)
