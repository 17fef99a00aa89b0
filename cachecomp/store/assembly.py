"""Linking finished shards into the folder of a new generation."""

import errno
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cachecomp.store.block import Block
from cachecomp.store.leaf import Leaf
from cachecomp.store.manifest import FieldRecord, Format, Shard
from cachecomp.store.shards import ShardFile, ShardWriter
from cachecomp.store.zarr import chunk_path


class Assembly:
    """The staged folder of a new generation, into which a build links each field's finished shards."""

    def __init__(self, folder: Path, format: Format, intact: dict[tuple[str, str], str]) -> None:
        """Create the folder.

        `intact` maps the path and checksum of the previous generation's intact shards to their files, which are linked
        in place of equal new ones.
        """
        self.folder, self._format, self._intact = folder, format, intact
        self._names = {"zarr", "manifest"}
        folder.mkdir()

    def add(self, name: str, leaf: Leaf, shard_files: Sequence[ShardFile], own_length: bool = False) -> FieldRecord:
        """Link one field's shards, write its index if its rows differ in shape, and return its manifest entry.

        With `own_length`, it is an extra field that need not have a row for each sample.
        """
        folder = self._folder_name(name)
        sizes_by_axis = zip(*(shard_file.shape for shard_file in shard_files), strict=True)
        shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in sizes_by_axis)
        index = None
        if not all(shape):
            index = self.add(f"{folder}_index", Leaf("array", "int64"), self._index(folder, shard_files), own_length)
        if self._format == "npy":
            paths = [f"{folder}/{number:05}.npy" for number in range(len(shard_files))]
        else:
            paths = [chunk_path(folder, number, None if index else len(shape)) for number in range(len(shard_files))]
        shards = [self._link(shard_file, path) for shard_file, path in zip(shard_files, paths, strict=True)]
        rows = sum(shard_file.rows for shard_file in shard_files) if own_length else None
        return FieldRecord(
            leaf=leaf, shape=shape, shard_rows=shard_files[0].rows, shards=shards, index=index, rows=rows
        )

    def _index(self, folder: str, shard_files: Sequence[ShardFile]) -> list[ShardFile]:
        """Write the index shards of a field of unequal rows: each row's offset and shape."""
        written = []
        for number, shard_file in enumerate(shard_files):
            shapes = shard_file.shapes
            items = shapes.prod(axis=1)
            writer = ShardWriter(self.folder.with_name(f"{self.folder.name}-{folder}-{number}"), self._format, "int64")
            writer.add(Block(np.column_stack([items.cumsum() - items, shapes])))
            written.append(writer.finish(shard_files[0].rows))
        return written

    def _folder_name(self, name: str) -> str:
        """Choose an unused folder name for a field. Field names are the user's text, which a file system may refuse."""
        folder = re.sub(r"[^a-z0-9]+", "_", name.lower())[:48].strip("_") or "field"
        while folder in self._names:
            folder += f"_{len(self._names)}"
        self._names.add(folder)
        return folder

    def _link(self, shard_file: ShardFile, path: str) -> Shard:
        target = self.folder / path
        target.parent.mkdir(parents=True, exist_ok=True)
        source = self._intact.get((path, shard_file.checksum))
        link(source if source and _same_layout(source, shard_file) else shard_file.path, target)
        return Shard(path=path, size=shard_file.size, checksum=shard_file.checksum)


def link(source: str | Path, target: Path) -> None:
    """Hard-link a file, or copy it where that is not possible."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV, errno.EMLINK):
            raise
        shutil.copyfile(source, target)  # This file system has no hard links.


def _same_layout(path: str, shard_file: ShardFile) -> bool:
    """Whether a file with the same rows also has the same header and padding."""
    with open(path, "rb") as old, open(shard_file.path, "rb") as new:
        return old.read(shard_file.offset) == new.read(shard_file.offset) and old.seek(0, 2) == new.seek(0, 2)
