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

    def __len__(self) -> int:
        return len(self.data if self.shapes is None else self.shapes)

    def where(self, keep: NDArray[np.bool_]) -> "Block":
        if self.shapes is None:
            return Block(self.data[keep])
        return Block(self.data[np.repeat(keep, self.shapes.prod(axis=1))], self.shapes[keep])
