"""Finds the rows that exist already: in the previous generation, or staged by a build that did not finish."""

from collections.abc import Collection, Iterable

import numpy as np
import xxhash

from cachecomp.compiler.shard_group import ShardGroup
from cachecomp.errors import CacheError
from cachecomp.kernels.ops import Ints
from cachecomp.sources.keys import Keys, as_keys, find
from cachecomp.store.generation import Generation
from cachecomp.store.image_info import INFO, info_name
from cachecomp.store.irregular import patches_name
from cachecomp.store.leaf import Leaf
from cachecomp.store.manifest import FieldRecord
from cachecomp.store.shards import ShardFile, pack
from cachecomp.store.structure import Group, Layout, Node, field_names

_CHECKSUM_OF_NOTHING = xxhash.xxh3_128_hexdigest(b"")


class ReuseIndex:
    """Shard groups, searchable by their rows' keys. It is never changed; its methods give new ones."""

    def __init__(self, groups: Iterable[ShardGroup] = ()) -> None:
        self.groups = tuple(group for group in groups if group.files)
        self.keys = as_keys(b"".join(group.keys for group in self.groups))
        self._starts = np.cumsum([0, *(group.rows for group in self.groups)])

    def locate(self, keys: Keys) -> tuple[Ints, Ints]:
        """For each key, the number of a group that has such a row, or -1, and the row's place in that group."""
        found = find(keys, self.keys)
        numbers = np.searchsorted(self._starts, found, side="right") - 1
        return numbers, found - self._starts[numbers]

    def with_layout(self, layout: Layout) -> "ReuseIndex":
        """The index of the groups that have this layout."""
        return self.without({group.id for group in self.groups if group.layout != layout})

    def without(self, ids: Collection[str]) -> "ReuseIndex":
        """The index of all groups but these."""
        return ReuseIndex(group for group in self.groups if group.id not in ids) if ids else self


def keys_name(field: str) -> str:
    """The name of the extra field that holds each row's key, and in a last byte whether its warning applies."""
    return f"keys {field}".strip()


def stored_nodes(template: Node, sample: Node) -> dict[str, Node]:
    """For each field that a source's `sample` names, the part of a stored sample that it became."""
    if isinstance(template, str):
        return {template: sample}
    pairs = zip(template.members, sample.members if isinstance(sample, Group) else (), strict=True)
    return {name: node for pair in pairs for name, node in stored_nodes(*pair).items()}


def stored_files(generation: Generation, node: Node) -> dict[str, tuple[Leaf, list[ShardFile]]]:
    """The shards of each field under a node, in the order of a layout: a PIL image is followed by its `info`."""
    manifest, found = generation.manifest, {}
    for name in field_names(node):
        field = manifest.fields[name]
        files = _shard_files(generation, field)
        found[name] = field.leaf, files
        if field.leaf.kind != "pil":
            continue
        if info := manifest.extras.get(info_name(name)):
            found[info_name(name)] = INFO, _shard_files(generation, info)
        else:  # Where every `info` is empty, none is stored.
            found[info_name(name)] = INFO, [empty_rows(file.rows) for file in files]
    return found


def stored_patches(generation: Generation, name: str) -> list[ShardFile]:
    """The shards of patches for one of the source's fields. There are none if all of its rows are regular."""
    manifest = generation.manifest
    if patches_name(name) not in manifest.patches:
        return []
    return _shard_files(generation, manifest.extras[patches_name(name)])


def empty_rows(rows: int) -> ShardFile:
    """Stands for a shard of empty rows that has no file."""
    return ShardFile("", 0, 0, _CHECKSUM_OF_NOTHING, rows, (0,))


def _shard_files(generation: Generation, field: FieldRecord) -> list[ShardFile]:
    rows = generation.manifest.rows_of(field)
    shapes = generation.reader(field.index).whole().data[:, 1:] if field.index else None
    files = []
    for number, shard in enumerate(field.shards):
        start = number * field.shard_rows
        count = min(field.shard_rows, rows - start)
        shape, packed = (field.shape, b"") if shapes is None else pack(shapes[start : start + count])
        path = str(generation.folder / shard.path)
        files.append(ShardFile(path, generation.header, shard.size, shard.checksum, count, shape, packed))
    return files


def published_groups(generation: Generation, name: str, damaged: Collection[str]) -> list[ShardGroup]:
    """An indexed field's groups in a generation, without those of which any shard is damaged."""
    manifest, provenance = generation.manifest, generation.manifest.provenance[name]
    names = field_names(provenance.node)
    fields = [manifest.fields[name] for name in names]
    fields += [manifest.extras[info_name(name)] for name in names if info_name(name) in manifest.extras]
    if patches_name(name) in manifest.patches:
        fields.append(manifest.extras[patches_name(name)])
    keys_field = manifest.extras[keys_name(name)]
    needed_for_all = [keys_field, *(field.index for field in fields if field.index)]
    if any(shard.path in damaged for field in needed_for_all for shard in field.shards):
        return []
    try:
        keys = generation.reader(keys_field).whole().data
        stored = stored_files(generation, provenance.node)
        patches = stored_patches(generation, name)
    except CacheError:
        return []
    leaves = {name: leaf for name, (leaf, _) in stored.items()}
    layout = Layout(provenance.node, leaves, tuple(len(files[0].shape) for _, files in stored.values()))
    shard_rows, groups = fields[0].shard_rows, []
    for number, files in enumerate(zip(*(files for _, files in stored.values()), strict=True)):
        if any(field.shards[number].path in damaged for field in fields):
            continue
        rows = keys[number * shard_rows : (number + 1) * shard_rows]
        group = ShardGroup(
            id=f"{manifest.generation}/{number}",
            fingerprint=provenance.fingerprint,
            format=manifest.format,
            chunk_rows=shard_rows,
            layout=layout,
            files=[*files, *(file for file in patches[number : number + 1] if file.size)],
            keys=rows[:, :16].tobytes(),
            warned=rows[:, 16].tobytes(),
            has_published_rows=True,
        )
        groups.append(group)
    return groups
