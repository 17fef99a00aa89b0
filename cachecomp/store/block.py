"""Consecutive rows of one field, on their way to disk."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Block:
    """Equal rows are `data` of shape (n, ...). Unequal ones are flat `data` with `shapes` of (n, ndim)."""

    data: NDArray[Any]
    shapes: NDArray[np.int64] | None = None

    @staticmethod
    def of_text(texts: Sequence[str]) -> "Block":
        encoded = [text.encode("utf-8", "surrogatepass") for text in texts]
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        return Block(np.frombuffer(b"".join(encoded), np.uint8), lengths[:, None])

    @staticmethod
    def of_rows(rows: Sequence[NDArray[Any]]) -> "Block":
        return Block(np.concatenate([row.reshape(-1) for row in rows]), np.array([row.shape for row in rows], np.int64))

    def __len__(self) -> int:
        return len(self.data if self.shapes is None else self.shapes)

    def where(self, keep: NDArray[np.bool_]) -> "Block":
        if self.shapes is None:
            return Block(self.data[keep])
        return Block(self.data[np.repeat(keep, self.shapes.prod(axis=1))], self.shapes[keep])

    def split(self, rows: int) -> tuple["Block", "Block"]:
        if self.shapes is None:
            return Block(self.data[:rows]), Block(self.data[rows:])
        items = self.shapes[:rows].prod(axis=1).sum()
        return Block(self.data[:items], self.shapes[:rows]), Block(self.data[items:], self.shapes[rows:])

    def rows(self) -> list[NDArray[Any]]:
        if self.shapes is None:
            return [self.data[row, ...] for row in range(len(self))]
        ends = self.shapes.prod(axis=1).cumsum().tolist()
        spans = zip([0, *ends], ends, self.shapes.tolist(), strict=False)
        return [self.data[start:end].reshape(shape) for start, end, shape in spans]

    def texts(self) -> list[str]:
        data = self.data.tobytes()
        lengths = np.full(len(self), self.data.shape[-1]) if self.shapes is None else self.shapes[:, 0]
        ends = lengths.cumsum().tolist()
        return [data[start:end].decode("utf-8", "surrogatepass") for start, end in zip([0, *ends], ends, strict=False)]
