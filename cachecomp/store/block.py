"""Some rows of one field in one array, as they are written to shards and copied out of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Block:
    """Some rows of one field.

    Equal rows are `data` of shape (n, ...). Unequal ones are flat `data` with `shapes` of (n, ndim).
    """

    data: NDArray[Any]
    shapes: NDArray[np.int64] | None = None

    @staticmethod
    def of_text(texts: Sequence[str]) -> "Block":
        """Encode strings as rows of UTF-8."""
        encoded = [text.encode("utf-8", "surrogatepass") for text in texts]
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        return Block(np.frombuffer(b"".join(encoded), np.uint8), lengths[:, None])

    @staticmethod
    def of_rows(rows: Sequence[NDArray[Any]]) -> "Block":
        """Join arrays, whose shapes may differ."""
        return Block(np.concatenate([row.reshape(-1) for row in rows]), np.array([row.shape for row in rows], np.int64))

    def __len__(self) -> int:
        return len(self.data if self.shapes is None else self.shapes)

    def where(self, keep: NDArray[np.bool_]) -> "Block":
        """The rows for which `keep` is true."""
        if self.shapes is None:
            return Block(self.data[keep])
        return Block(self.data[np.repeat(keep, self.shapes.prod(axis=1))], self.shapes[keep])

    def split(self, rows: int) -> tuple["Block", "Block"]:
        """The first `rows` rows, and the rest."""
        if self.shapes is None:
            return Block(self.data[:rows]), Block(self.data[rows:])
        items = self.shapes[:rows].prod(axis=1).sum()
        return Block(self.data[:items], self.shapes[:rows]), Block(self.data[items:], self.shapes[rows:])

    def rows(self) -> list[NDArray[Any]]:
        """A view of each row."""
        if self.shapes is None:
            return [self.data[row, ...] for row in range(len(self))]
        ends = self.shapes.prod(axis=1).cumsum().tolist()
        spans = zip([0, *ends], ends, self.shapes.tolist(), strict=False)
        return [self.data[start:end].reshape(shape) for start, end, shape in spans]

    def texts(self) -> list[str]:
        """Decode each row from UTF-8."""
        data = self.data.tobytes()
        lengths = np.full(len(self), self.data.shape[-1]) if self.shapes is None else self.shapes[:, 0]
        ends = lengths.cumsum().tolist()
        return [data[start:end].decode("utf-8", "surrogatepass") for start, end in zip([0, *ends], ends, strict=False)]
