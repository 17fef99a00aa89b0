"""A column of texts, which stay UTF-8 bytes until Python needs them.

Arrays cross to numpy and back as buffers, because `pa.array` and `to_numpy` import pandas wherever it is installed.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from cachecomp.store.block import Block


@dataclass(frozen=True, slots=True)
class Strings:
    """An Arrow array of strings. An integer index gives a str; a slice or a mask gives Strings."""

    array: Any

    @staticmethod
    def empty(count: int) -> "Strings":
        """So many empty texts."""
        return Strings(pa.StringArray.from_buffers(count, pa.py_buffer(bytes(4 * count + 4)), pa.py_buffer(b"")))

    def __getitem__(self, rows: int | slice | NDArray[np.bool_]) -> Any:
        if isinstance(rows, np.ndarray):
            bits = pa.py_buffer(np.packbits(rows, bitorder="little"))
            return Strings(self.array.filter(pa.Array.from_buffers(pa.bool_(), len(rows), [None, bits])))
        if isinstance(rows, slice):
            return Strings(self.array[rows])
        return self.array[rows].as_py()

    def tolist(self) -> list[str]:
        return list(self.array.to_pylist())

    def distinct(self) -> tuple[list[str], NDArray[Any]]:
        """The texts in the order in which they first occur, and each row's place among them."""
        encoded = self.array.dictionary_encode()
        return encoded.dictionary.to_pylist(), np.from_dlpack(encoded.indices)

    def first_match(self, pattern: str) -> str:
        """The first text in which a regular expression is found, or an empty one."""
        texts = self.array.dictionary_encode().dictionary
        found = texts.filter(compute.match_substring_regex(texts, pattern))
        return found[0].as_py() if len(found) else ""

    def block(self) -> Block:
        """The texts as rows of UTF-8 bytes, without a copy."""
        _, offsets, data = self.array.buffers()
        bounds = np.frombuffer(offsets, np.int32, len(self.array) + 1, 4 * self.array.offset).astype(np.int64)
        return Block(np.frombuffer(data, np.uint8)[bounds[0] : bounds[-1]], np.diff(bounds)[:, None])


def any_match(data: bytes, starts: NDArray[np.intp], pattern: str) -> bool:
    """Whether a regular expression, whatever its case, matches at one of these ascending offsets in some UTF-8.

    A match cannot run past the next offset. Arrow takes a quarter of the time of calling `re` at each.
    """
    offsets = pa.py_buffer(np.append(starts, len(data)).astype(np.int64))
    rows = pa.Array.from_buffers(pa.large_binary(), len(starts), [None, offsets, pa.py_buffer(data)])
    on_bytes = pattern.encode().decode("ascii", "backslashreplace")
    return bool(compute.match_substring_regex(rows, f"^{on_bytes}", ignore_case=True).true_count)
