"""Reads a cache's stored samples one at a time, and knows which of them are irregular."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecomp.store.field_reader import FieldReader
from cachecomp.store.irregular import ContainerPatch, Patch, decode_patch, patched
from cachecomp.store.manifest import Manifest
from cachecomp.store.structure import Group, MemberKey, Node, builder, key_of_field, member_node


class StoredSamples:
    """The samples as they were before any live step. Indices must be in range."""

    def __init__(self, manifest: Manifest, fields: Mapping[str, FieldReader], extras: Mapping[str, FieldReader]):
        self._manifest, self._fields, self._extras = manifest, fields, extras
        self._builders: dict[Node, Callable[[int], Any]] = {}

    @functools.cached_property
    def irregular(self) -> NDArray[np.bool_] | None:
        """For each row, whether it is irregular. None if no row is."""
        if not self._manifest.patches:
            return None
        found = np.zeros(self._manifest.rows, np.bool_)
        for name in self._manifest.patches:
            record = self._manifest.extras[name]
            for start, shard in zip(range(0, len(found), record.shard_rows), record.shards, strict=True):
                if shard.size:
                    rows = np.arange(start, min(start + record.shard_rows, len(found)))
                    found[rows] |= self._extras[name].shapes(rows)[:, 0] != 0
        return found

    def regular_rows(self) -> NDArray[np.int64]:
        """The indices of the rows whose fields hold all of their samples."""
        return np.arange(self._manifest.rows) if self.irregular is None else np.flatnonzero(~self.irregular)

    @functools.cached_property
    def read(self) -> Callable[[int], Any]:
        """A function from a row's index to its sample, which shares no memory with the cache."""
        regular, irregular = self._builder(self._manifest.sample), self.irregular
        if irregular is None:
            return regular
        is_irregular = irregular.data  # Quicker to index than an array.
        return lambda row: self.member(row, None) if is_irregular[row] else regular(row)

    def patch(self, row: int) -> Patch:
        """How a row's sample differs from what its fields hold."""
        sample = self._manifest.sample
        patches: dict[MemberKey | None, Patch] = {}
        for name, key in self._manifest.patches.items():
            node = member_node(sample, key)
            assert node is not None
            patches[key] = decode_patch(self._extras[name].row(row).data, node)
        if None in patches or not patches:
            return patches.get(None)
        assert isinstance(sample, Group)
        members = tuple(map(patches.get, sample.member_keys))
        return ContainerPatch(sample.type, members, sample.keys, sample.name)  # type: ignore[arg-type]

    def member(self, row: int, key: MemberKey | None) -> Any:
        """One member of a row's sample, or None if it has no such member. The key None stands for the whole sample."""
        patch, node = self.patch(row), member_node(self._manifest.sample, key)
        if key is not None and patch is not None:
            if isinstance(patch, bytes) or key not in patch.by_key:
                return None
            patch = patch.by_key[key]
        return patched(patch, node, lambda part: self._builder(part)(row))

    def values(self, name: str) -> list[Any]:
        """The number in a field for each row. Where the field is a member of the sample, irregular rows give theirs."""
        values: list[Any] = self._fields[name].whole().data.tolist()
        sample = self._manifest.sample
        if self.irregular is None or not isinstance(sample, Group) or name not in sample.members:
            return values
        key = key_of_field(sample, name)
        for row in np.flatnonzero(self.irregular).tolist():
            value = self.member(row, key)
            values[row] = value.tolist() if hasattr(value, "tolist") else value
        return values

    def _builder(self, node: Node) -> Callable[[int], Any]:
        if node not in self._builders:
            self._builders[node] = builder(node, lambda name: self._fields[name].value_reader())
        return self._builders[node]
