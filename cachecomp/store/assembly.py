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
    def __init__(self, folder: Path, format: Format, sound: dict[tuple[str, str], str]) -> None:
        """`sound` maps the path and checksum of each intact shard of the previous generation to its file."""
        self.folder, self._format, self._sound = folder, format, sound
        self._names = {"zarr", "manifest"}
        folder.mkdir()

    def add(self, name: str, leaf: Leaf, parts: Sequence[ShardFile], own_length: bool = False) -> FieldRecord:
        """Link one field's shards. With `own_length`, it is an extra field that need not have a row for each sample."""
        folder = self._folder_name(name)
        shape = tuple(
            sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(p.shape for p in parts), strict=True)
        )
        index = None
        if not all(shape):
            index = self.add(f"{folder}_index", Leaf("array", "int64"), self._index(folder, parts), own_length)
        if self._format == "npy":
            paths = [f"{folder}/{number:05}.npy" for number in range(len(parts))]
        else:
            paths = [chunk_path(folder, number, None if index else len(shape)) for number in range(len(parts))]
        shards = [self._link(part, path) for part, path in zip(parts, paths, strict=True)]
        rows = sum(part.rows for part in parts) if own_length else None
        return FieldRecord(leaf=leaf, shape=shape, shard_rows=parts[0].rows, shards=shards, index=index, rows=rows)

    def _index(self, folder: str, parts: Sequence[ShardFile]) -> list[ShardFile]:
        written = []
        for number, part in enumerate(parts):
            shapes = part.shapes
            items = shapes.prod(axis=1)
            writer = ShardWriter(self.folder.with_name(f"{self.folder.name}-{folder}-{number}"), self._format, "int64")
            writer.add(Block(np.column_stack([items.cumsum() - items, shapes])))
            written.append(writer.finish(parts[0].rows))
        return written

    def _folder_name(self, name: str) -> str:
        """Field names are the user's text; folder names are safe on any file system."""
        folder = re.sub(r"[^a-z0-9]+", "_", name.lower())[:48].strip("_") or "field"
        while folder in self._names:
            folder += f"_{len(self._names)}"
        self._names.add(folder)
        return folder

    def _link(self, part: ShardFile, path: str) -> Shard:
        target = self.folder / path
        target.parent.mkdir(parents=True, exist_ok=True)
        source = self._sound.get((path, part.checksum))
        link(source if source and _same_frame(source, part) else part.path, target)
        return Shard(path=path, size=part.size, checksum=part.checksum)


def link(source: str | Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV, errno.EMLINK):
            raise
        shutil.copyfile(source, target)  # This file system has no hard links.


def _same_frame(path: str, part: ShardFile) -> bool:
    """Whether a file with the same rows also has the same header and padding."""
    with open(path, "rb") as old, open(part.path, "rb") as new:
        return old.read(part.offset) == new.read(part.offset) and old.seek(0, 2) == new.seek(0, 2)
