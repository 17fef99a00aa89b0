"""The cells of some rows, column by column."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from cachecomp.errors import CacheError
from cachecomp.sources.table.chunks import TextFile
from cachecomp.sources.table.pieces import Piece
from cachecomp.sources.table.spelling import quoted

T = TypeVar("T")


@dataclass(frozen=True)
class Cells:
    file: TextFile
    names: Sequence[str]
    piece: Piece
    rows: NDArray[np.int64]  # In the piece.
    texts: dict[int, NDArray[np.object_]]
    numbers: dict[int, NDArray[np.float64]]  # NaN where a cell is not a plain number of modest size.
    leftovers: dict[int, NDArray[np.object_]]  # The text of those cells, for the columns that have any.
    decimal: str
    decimal_stated: bool

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | NDArray[np.bool_]) -> "Cells":
        def take(columns: dict[int, NDArray[Any]]) -> dict[int, NDArray[Any]]:
            return {column: values[rows] for column, values in columns.items()}

        return replace(
            self,
            rows=self.rows[rows],
            texts=take(self.texts),
            numbers=take(self.numbers),
            leftovers=take(self.leftovers),
        )

    @property
    def lines(self) -> NDArray[np.int64]:
        return self.piece.lines[self.rows]

    def map(self, column: int, meaning: Callable[[str], T]) -> list[T]:
        """The meaning of each text, worked out once for each spelling. A ValueError says what is wrong with one."""
        return self._map(self.texts[column].tolist(), range(len(self)), column, meaning)

    def map_leftovers(self, column: int, meaning: Callable[[str], T]) -> tuple[NDArray[np.intp], list[T]]:
        """The same for the cells that `numbers` lacks, with their rows."""
        rows = np.flatnonzero(np.isnan(self.numbers[column]))
        return rows, self._map(self.leftovers[column][rows].tolist(), rows, column, meaning)

    def _map(self, texts: list[str], rows: Any, column: int, meaning: Callable[[str], T]) -> list[T]:
        meanings = {}
        for text in dict.fromkeys(texts):
            try:
                meanings[text] = meaning(text)
            except ValueError as problem:
                raise self.error(rows[texts.index(text)], column, str(problem)) from None
        return list(map(meanings.__getitem__, texts))

    def error(self, row: int, column: int, problem: str) -> CacheError:
        reader = self.piece.dialect.reader(io.StringIO(self.piece.data.decode(), newline=""))
        cells = next(islice(reader, int(self.rows[row]), None))
        before = "\0".join(cells[:column]).replace("\r\n", "\n")
        line = self.lines[row] + before.count("\n") + before.count("\r")
        value = quoted(cells[column]) if cells[column] else "the empty cell"
        return CacheError(f"{self.file.place(line)}, column {self.names[column]!r}: {value} {problem}")
