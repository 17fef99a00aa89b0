"""Writing rows to shard files. In both formats a shard is its rows' raw bytes, after a header of fixed size."""

import contextlib
import math
import os
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from cachecomp import tuning
from cachecomp.store.block import Block
from cachecomp.store.manifest import Format

HEADER: dict[Format, int] = {"npy": 256, "zarr": 0}


class ShardFile(msgspec.Struct, frozen=True):
    """A finished shard file of one field, staged or in a generation."""

    path: str
    offset: int
    size: int
    checksum: str
    rows: int
    shape: tuple[int | None, ...]
    packed_shapes: bytes = b""  # Of unequal rows, in the narrowest unsigned type.

    @property
    def shapes(self) -> NDArray[np.int64]:
        """The shape of each row, as an array of (rows, dimensions)."""
        if not self.packed_shapes:
            return np.tile(np.array(self.shape, np.int64), (self.rows, 1))
        width = len(self.packed_shapes) // (self.rows * len(self.shape))
        return np.frombuffer(self.packed_shapes, f"<u{width}").reshape(self.rows, -1).astype(np.int64)


def pack(shapes: NDArray[np.int64]) -> tuple[tuple[int | None, ...], bytes]:
    """Condense the shapes of a shard's rows into a ShardFile's `shape` and `packed_shapes`."""
    shape = tuple(int(sizes[0]) if (sizes == sizes[0]).all() else None for sizes in shapes.T)
    if None not in shape:
        return shape, b""
    return shape, shapes.astype(np.min_scalar_type(shapes.max())).tobytes()


class ShardWriter:
    """Writes rows to one shard file.

    It uses plain writes: a full disk is then an error, where a memory map would give SIGBUS.
    """

    def __init__(self, path: Path, format: Format, dtype: str) -> None:
        self.rows = 0
        self._path, self._format, self._dtype = path, format, np.dtype(dtype)
        self._file = open(path, "wb")  # noqa: SIM115
        self._file.seek(HEADER[format])
        self._hash = xxhash.xxh3_128()
        self._shapes: list[NDArray[np.int64] | tuple[tuple[int, ...], int]] = []  # Of each row, or a shape and a count.

    def add(self, block: Block) -> None:
        """Append a block of rows."""
        data = np.ascontiguousarray(block.data, self._dtype).reshape(-1).view(np.uint8).data
        self._file.write(data)
        self._hash.update(data)
        self._shapes.append((block.data.shape[1:], len(block)) if block.shapes is None else block.shapes)
        self.rows += len(block)

    def finish(self, chunk_rows: int) -> ShardFile:
        """Write the header or the padding, and close the file. A Zarr chunk of equal rows is padded to `chunk_rows`."""
        shape, packed = self._packed_shapes()
        offset = HEADER[self._format]
        size = self._file.tell() - offset
        equal_shape = None if packed else [side for side in shape if side is not None]
        with self._file:
            if self._format == "npy":
                whole = (size // self._dtype.itemsize,) if equal_shape is None else (self.rows, *equal_shape)
                self._file.seek(0)
                self._file.write(npy_header(self._dtype, whole))
            else:
                padded = size if equal_shape is None else chunk_rows * math.prod(equal_shape) * self._dtype.itemsize
                self._file.truncate(max(padded, self._dtype.itemsize))
        return ShardFile(os.fspath(self._path), offset, size, self._hash.hexdigest(), self.rows, shape, packed)

    def _packed_shapes(self) -> tuple[tuple[int | None, ...], bytes]:
        shapes = {run[0] if isinstance(run, tuple) else None for run in self._shapes}
        if len(shapes) == 1 and (shape := shapes.pop()) is not None:
            return shape, b""
        for_each_row = []
        for run in self._shapes:
            for_each_row.append(np.tile(np.array(run[0], np.int64), (run[1], 1)) if isinstance(run, tuple) else run)
        return pack(np.concatenate(for_each_row))

    def abandon(self) -> None:
        """Close the file unfinished, after an error."""
        with contextlib.suppress(OSError):  # The disk may be full.
            self._file.close()


def npy_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """An npy header of fixed length. numpy's own writer pads to a length that depends on the shape, which is known only
    after the rows.
    """
    length = HEADER["npy"] - 10
    text = repr({"descr": dtype.str, "fortran_order": False, "shape": shape}).ljust(length - 1) + "\n"
    if len(text) > length:
        raise ValueError(f"a row has too many dimensions for an npy shard: {shape[1:]}")
    return np.lib.format.magic(1, 0) + length.to_bytes(2, "little") + text.encode()


class FieldWriter:
    """Cuts a stream of blocks into shards, with as many rows each as the first block suggests."""

    def __init__(self, stem: Path, format: Format, dtype: str) -> None:
        self._stem, self._format, self._dtype = stem, format, dtype
        self._finished: list[ShardFile] = []
        self._shard: ShardWriter | None = None
        self._shard_rows = 0

    def add(self, block: Block) -> None:
        """Append a block of rows, starting new shards as they fill up."""
        if len(block) and not self._shard_rows:
            self._shard_rows = power_of_two(tuning.SHARD_BYTES / max(block.data.nbytes / len(block), 16))
        while len(block):
            if self._shard is None:
                path = self._stem.with_name(f"{self._stem.name}-{len(self._finished)}")
                self._shard = ShardWriter(path, self._format, self._dtype)
            head, block = block.split(self._shard_rows - self._shard.rows)
            self._shard.add(head)
            if self._shard.rows == self._shard_rows:
                self.finish()

    def finish(self) -> list[ShardFile]:
        """Finish the open shard, and return all shards so far."""
        if self._shard:
            self._finished.append(self._shard.finish(self._shard_rows if self._finished else self._shard.rows))
            self._shard = None
        return self._finished

    def abandon(self) -> None:
        """Close the open shard unfinished, after an error."""
        if self._shard:
            self._shard.abandon()


def power_of_two(limit: float) -> int:
    """The largest power of two that does not exceed the limit, and at least 1."""
    return 1 << (max(int(limit), 1).bit_length() - 1)
