"""A shard group: the same rows of each stored field that one indexed field makes. It is the unit of work and reuse."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from cachecomp.compiler.dependencies import Dependency
from cachecomp.store.integrity import checksum_holds
from cachecomp.store.irregular import PATCHES, decode_patch, encode_patch, patched
from cachecomp.store.manifest import Format
from cachecomp.store.notes import read_checked, with_checksum
from cachecomp.store.packing import pack
from cachecomp.store.row_writer import Template
from cachecomp.store.shards import ShardFile
from cachecomp.store.structure import Layout, value_of

STAGED_PREFIX = "group-"
_RECORD = "group.msgpack"
_LONGEST_RECORD = 256 << 20


class ShardGroup(msgspec.Struct, frozen=True, kw_only=True):
    """Shard files, and what is known of their rows."""

    id: str  # For a staged group, the name of its folder.
    fingerprint: str  # Of how its rows were made.
    format: Format
    chunk_rows: int  # What a Zarr chunk is padded to.
    layout: Layout | None  # None if every row was skipped.
    files: list[ShardFile]  # One for each field of the layout, then one of patches if any row is irregular.
    keys: bytes  # 16 for each row.
    warned: bytes  # One for each row.
    # What its task learnt of each row that it was given, stored or skipped:
    seen_keys: bytes = b""
    seen_signatures: bytes = b""
    faults: dict[str, str] = {}  # Why rows were skipped, by their keys in hex.
    # What its rows rest on:
    dependencies: list[Dependency] = []
    leniency: dict[str, float] = {}
    has_published_rows: bool = False  # Some come from the previous generation, and are stale if that is.

    @property
    def rows(self) -> int:
        return len(self.warned)

    @property
    def is_staged(self) -> bool:
        return self.id.startswith(STAGED_PREFIX)

    @property
    def patches(self) -> ShardFile | None:
        """The file of its rows' patches, unless all are regular."""
        return self.files[-1] if self.layout and len(self.files) > len(self.layout.leaves) else None

    def template(self) -> Template:
        """The template for rows that are to go beside its own."""
        assert self.layout is not None
        shapes = []
        for file in self.files[: len(self.layout.leaves)]:
            sizes = file.shapes.prod(axis=1)
            smallest = np.argmin(np.where(sizes > 0, sizes, sizes.max() + 1))
            shapes.append(tuple(file.shapes[smallest].tolist()))
        return Template(self.layout, tuple(shapes))

    def has_none(self) -> bool:
        """Whether any of its rows is None among others that are not."""
        if self.patches is None:
            return False
        patch, reader = encode_patch(pack(None)), GroupReader(self)
        places = np.flatnonzero(self.patches.shapes[:, 0] == len(patch)).tolist()
        with contextlib.suppress(OSError, ValueError):  # Its checksum will tell.
            return any(reader.row(place).patch == patch for place in places)
        return False

    def is_intact(self) -> bool:
        """Read its files, and compare them with their checksums."""
        return all(checksum_holds(file.path, file.offset, file.size, file.checksum) for file in self.files)

    def save(self, folder: Path) -> None:
        """Write the record that marks a staged group as finished."""
        (folder / "unfinished").write_bytes(with_checksum(msgspec.msgpack.encode(self)))
        os.replace(folder / "unfinished", folder / _RECORD)


def staged_groups(staging: Path) -> Iterator[ShardGroup]:
    """The finished groups that earlier builds left in a staging folder."""
    for record in sorted(staging.glob(f"{STAGED_PREFIX}*/{_RECORD}")):
        with contextlib.suppress(msgspec.MsgspecError):
            group = msgspec.msgpack.decode(read_checked(record, _LONGEST_RECORD), type=ShardGroup)
            # The cache may have been moved since.
            paths = (str(record.with_name(str(number))) for number in range(len(group.files)))
            files = [msgspec.structs.replace(file, path=path) for file, path in zip(group.files, paths, strict=True)]
            yield msgspec.structs.replace(group, id=record.parent.name, files=files)


class StoredRow(NamedTuple):
    """One row of a shard group."""

    key: bytes
    arrays: list[NDArray[Any]]  # One for each field of the layout.
    patch: bytes
    warned: bool


class GroupReader:
    """Reads single rows back from a shard group."""

    def __init__(self, group: ShardGroup) -> None:
        assert group.layout is not None
        self._group, self._layout = group, group.layout
        leaves = [*group.layout.leaves.values(), PATCHES][: len(group.files)]
        self._dtypes = [np.dtype(leaf.stored) for leaf in leaves]
        self._shapes = [file.shapes for file in group.files]
        self._starts = [np.r_[0, shapes.prod(axis=1).cumsum()] for shapes in self._shapes]

    def row(self, place: int) -> StoredRow:
        """A row as it is stored."""
        group, arrays = self._group, []
        for file, dtype, shapes, starts in zip(group.files, self._dtypes, self._shapes, self._starts, strict=True):
            start, end = starts[place : place + 2].tolist()
            data = b""
            if end > start:
                with open(file.path, "rb", buffering=0) as opened:
                    opened.seek(file.offset + start * dtype.itemsize)
                    data = opened.read((end - start) * dtype.itemsize)
            arrays.append(np.frombuffer(data, dtype).reshape(shapes[place]))
        patch = arrays.pop().tobytes() if group.patches else b""
        return StoredRow(group.keys[16 * place : 16 * place + 16], arrays, patch, bool(group.warned[place]))

    def value(self, place: int) -> Any:
        """The value that a row stands for."""
        row, node = self.row(place), self._layout.node
        return patched(decode_patch(row.patch, node), node, functools.partial(value_of, self._layout, row.arrays))
