"""One field of a batch: its rows copied out of one cache, or out of several that are alike."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cachecomp.batch.buffers import Allocate
from cachecomp.kernels.cpu.rows import copy_equal, copy_unequal
from cachecomp.kernels.ops import Ints, Rows
from cachecomp.store.block import Block
from cachecomp.store.leaf import Leaf, decoder
from cachecomp.store.mapped import MappedField

Column = torch.Tensor | list[Any]  # Stacked rows, or the values themselves where they cannot be stacked.
_STACKED = {"tensor", "Image", "Mask", "Video", "array", "scalar", "number"}


def partition(indices: Ints, ends: Ints) -> Iterator[tuple[int, Ints, Ints]]:
    """For each of several concatenated datasets that is asked for: its number, the places, and its own indices."""
    owners = np.searchsorted(ends, indices, side="right")
    for owner in np.flatnonzero(np.bincount(owners)).tolist():
        places = np.flatnonzero(owners == owner)
        yield owner, places, indices[places] - (ends[owner - 1] if owner else 0)


class FieldReader:
    def __init__(self, parts: Sequence[MappedField]) -> None:
        self.parts = parts
        self.leaf, self.shape, self.itemsize = parts[0].leaf, parts[0].shape, parts[0].dtype.itemsize
        self.equal_rows = parts[0].index is None
        self.stacks = self.equal_rows and stacks(self.leaf)
        self.has_info = any(part.info for part in parts)
        self.size = sum(part.size for part in parts)
        self.rows = sum(part.rows for part in parts)
        self.row_bytes = self.size // self.rows  # On average.
        self.dtype: torch.dtype = getattr(torch, self.leaf.dtype)
        self._ends = np.cumsum([part.rows for part in parts])

    def locate(self, indices: Ints) -> Rows:
        if len(self.parts) == 1:
            return self.parts[0].locate(indices)
        rows = Rows(np.empty(len(indices), np.uint64), np.empty((len(indices), len(self.shape)), np.int64), self)
        for owner, places, own in partition(indices, self._ends):
            found = self.parts[owner].locate(own)
            rows.addresses[places], rows.shapes[places] = found.addresses, found.shapes
        return rows

    def sizes(self, rows: Rows) -> Ints:
        """In bytes."""
        sizes: Ints = rows.shapes.prod(axis=1) * self.itemsize
        return sizes

    def gather(self, indices: Ints, allocate: Allocate) -> Column:
        first = self.parts[0]
        if self.stacks:
            addresses = first.addresses(indices) if len(self.parts) == 1 else self.locate(indices).addresses
            out = allocate((len(indices), *first.shards[0].shape[1:]), self.dtype)
            copy_equal(addresses, first.row_size, out.data_ptr())
            return out
        rows = self.locate(indices)
        sizes = self.sizes(rows)
        flat = np.empty(sizes.sum() // self.itemsize, first.dtype)
        copy_unequal(rows.addresses, sizes, flat.ctypes.data)
        equal = self.equal_rows and self.leaf.kind != "text"
        block = Block(flat.reshape(len(indices), *first.shards[0].shape[1:])) if equal else Block(flat, rows.shapes)
        if self.leaf.kind == "text":
            return block.texts()
        return self.with_info(list(map(decoder(self.leaf), block.rows())), indices)

    def with_info(self, images: list[Any], indices: Ints) -> list[Any]:
        """Give PIL images the `info` that was stored with their rows."""
        if self.has_info:
            for owner, places, own in partition(indices, self._ends):
                for place, index in zip(places.tolist(), own.tolist(), strict=True):
                    self.parts[owner].with_info(images[place], index)
        return images


def stacks(leaf: Leaf) -> bool:
    """Whether torch's default collation of such values is their rows, stacked."""
    return leaf.kind in _STACKED


def values(column: Column, leaf: Leaf) -> list[Any]:
    """What the samples hold, one by one."""
    if isinstance(column, list):
        return column
    if leaf.kind == "number":
        return column.tolist()
    return list(column.unbind()) if leaf.kind == "tensor" else as_values(column.unbind(), leaf)


def as_values(rows: Sequence[torch.Tensor], leaf: Leaf) -> list[Any]:
    decode: Callable[[NDArray[Any]], Any] = decoder(leaf)
    return [decode((row.view(torch.uint16) if row.dtype == torch.bfloat16 else row).numpy()) for row in rows]
