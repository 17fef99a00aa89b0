"""What a shard's file must look like around its rows: its size, and its npy header or Zarr padding."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from cachecomp.store.files import READ_FLAGS
from cachecomp.store.manifest import FieldRecord, Format, Manifest, Shard
from cachecomp.store.shards import HEADER, npy_header

_BLOCK = 1 << 20


class ShardLayout(NamedTuple):
    """One shard, with all that the manifest says about how its file is laid out."""

    shard: Shard
    field: FieldRecord
    format: Format
    rows: int
    index_shard: Shard | None  # The shard that has the shapes of these rows.

    @property
    def file_sizes(self) -> tuple[int, int]:
        """The two sizes that the file may have, which are usually equal.

        Zarr pads a last shard whose rows are equal, even in a field of unequal ones.
        """
        if self.format == "npy":
            return HEADER["npy"] + self.shard.size, HEADER["npy"] + self.shard.size
        padded = max(self.shard.size // self.rows * self.field.shard_rows, self.shard.size, self.field.itemsize)
        if self.index_shard:
            return max(self.shard.size, self.field.itemsize), padded
        return padded, padded

    def matches(self, folder: Path) -> bool:
        """Whether the shard's file in a generation's folder has the right size, header and padding.

        No rows are read.
        """
        try:
            descriptor = os.open(os.path.join(folder, self.shard.path), READ_FLAGS)
        except (FileNotFoundError, NotADirectoryError):
            return False
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_size not in self.file_sizes:
            os.close(descriptor)
            return False
        with open(descriptor, "rb", buffering=0) as file:
            if self.format == "npy":
                return file.read(HEADER["npy"]) in self._headers(folder)
            file.seek(self.shard.size)
            return _is_zeros(file)

    def _headers(self, folder: Path) -> Iterator[bytes]:
        """Yield the npy headers that the file may have."""
        dtype = np.dtype(self.field.leaf.stored)
        if self.index_shard is None:
            yield npy_header(dtype, (self.rows, *(size or 0 for size in self.field.shape)))
            return
        yield npy_header(dtype, (self.shard.size // dtype.itemsize,))
        # A shard whose rows happen to be equal has their shape.
        try:
            with open(os.open(folder / self.index_shard.path, READ_FLAGS), "rb") as file:
                first = np.fromfile(file, "<i8", 1 + len(self.field.shape), offset=HEADER["npy"])
            yield npy_header(dtype, (self.rows, *first[1:].tolist()))
        except (OSError, ValueError):
            return


def _is_zeros(file: BinaryIO) -> bool:
    while data := file.read(_BLOCK):
        if data != bytes(len(data)):
            return False
    return True


def shard_layouts(manifest: Manifest) -> list[ShardLayout]:
    """The layout of each of `manifest.shards`, in the same order."""
    layouts = []
    for field in manifest.arrays:
        for number, shard in enumerate(field.shards):
            rows = min(field.shard_rows, manifest.rows_of(field) - number * field.shard_rows)
            index = field.index.shards[number] if field.index else None
            layouts.append(ShardLayout(shard, field, manifest.format, rows, index))
    return layouts
