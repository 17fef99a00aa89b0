"""How the rows of a field are read: the `FieldReader` interface."""

import abc
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecomp.errors import CacheError
from cachecomp.kernels.ops import Ints, Rows
from cachecomp.store.block import Block
from cachecomp.store.image_info import restore_image_info
from cachecomp.store.leaf import Leaf
from cachecomp.store.packing import decoder
from cachecomp.store.providers import Lease

Shape = tuple[int | None, ...]  # Of one row; None where rows differ.


@functools.cache
def row_kernels() -> ModuleType:
    """The kernels that find and copy rows. They are imported on first use, as a build's workers do without numba."""
    from cachecomp.kernels.cpu import rows

    return rows


class FieldReader(abc.ABC):
    """Reads the rows of one field, however they are stored. Indices must be in range. Any thread may call it.

    A subclass needs only `shapes` and `fetch`. The other methods rest on those, and are overridden for speed.
    """

    def __init__(self, leaf: Leaf, shape: Shape, rows: int, size: int, equal_rows: bool) -> None:
        self.leaf = leaf
        self.shape = shape
        self.rows = rows
        self.size = size  # Of all rows as they are fetched, in bytes.
        self.equal_rows = equal_rows
        self.dtype = np.dtype(leaf.stored)
        self.row_bytes = size // rows  # On average.
        self.info: FieldReader | None = None  # For PIL images, the field of their `info`, unless all are empty.

    @abc.abstractmethod
    def shapes(self, indices: Ints) -> Ints:
        """The shape of each row, as an (n, ndim) array, without reading the rows."""

    @abc.abstractmethod
    def fetch(self, indices: Ints) -> Rows:
        """Bring the rows into memory and tell where they lie. They stay there for as long as `Rows.owner` lives."""

    def prefetch(self, indices: Ints, random_access: bool) -> None:  # noqa: B027 (optional)
        """Start reading rows that will be fetched soon. With `random_access`, no neighbours are read along."""

    def lease_all(self) -> list[Lease]:
        """A lease on all shards for each cache that is read, for a GPU that is to read the rows where they lie."""
        raise CacheError("the rows are not stored as they are read")

    def sizes(self, shapes: Ints) -> Ints:
        """The bytes in rows of these shapes."""
        sizes: Ints = shapes.prod(axis=1) * self.dtype.itemsize
        return sizes

    def copy(self, rows: Rows) -> Block:
        """Copy fetched rows into memory of their own."""
        sizes = self.sizes(rows.shapes)
        flat = np.empty(sizes.sum() // self.dtype.itemsize, self.dtype)
        row_kernels().copy_unequal(rows.addresses, sizes, flat.ctypes.data)
        if self.equal_rows:
            return Block(flat.reshape(len(sizes), *(side or 0 for side in self.shape)))
        return Block(flat, rows.shapes)

    def read(self, indices: Ints) -> Block:
        """A copy of some rows."""
        return self.copy(self.fetch(indices))

    def whole(self) -> Block:
        """A copy of all rows."""
        return self.read(np.arange(self.rows))

    def row(self, index: int) -> NDArray[Any]:
        """A copy of one row."""
        return self.read(np.array([index])).rows()[0]

    def value_reader(self) -> Callable[[int], Any]:
        """A function from a row's index to the value that a sample holds. The value shares no memory with the cache."""
        row, decode = self.row, decoder(self.leaf)
        if self.info:
            return lambda index: self._with_info(decode(row(index)), index)
        return lambda index: decode(row(index))

    @property
    def has_info(self) -> bool:
        """Whether any row is a PIL image with an `info`."""
        return self.info is not None

    def attach_info(self, images: list[Any], indices: Ints, transformed: bool = False) -> None:
        """Give PIL images the `info` that was stored with their rows."""
        if self.info:
            for image, index in zip(images, indices.tolist(), strict=True):
                self._with_info(image, index, transformed)

    def _with_info(self, image: Any, index: int, transformed: bool = False) -> Any:
        if self.info:
            restore_image_info(image, self.info.row(index).data, transformed)
        return image
