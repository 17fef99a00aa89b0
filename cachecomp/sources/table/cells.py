"""The cells of some rows, column by column."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cachecomp.errors import CacheError
from cachecomp.sources.table.chunks import TextFile
from cachecomp.sources.table.csv_blocks import CsvBlock
from cachecomp.sources.table.spelling import quoted

if TYPE_CHECKING:  # Importing it loads Arrow, which an up-to-date build never needs.
    from cachecomp.sources.table.strings import Strings

EXACT_BELOW = 1e14  # From about here, a float64 may hide a fraction or a last digit.


@dataclass(frozen=True)
class Cells:
    """Parsed rows of one block: some columns as texts, and some as numbers. Indexing selects rows."""

    file: TextFile
    names: Sequence[str]
    csv_block: CsvBlock
    rows: NDArray[np.int64]  # In the block.
    texts: dict[int, "Strings"]
    numbers: dict[int, NDArray[np.float64]]  # NaN where a cell is not a plain number of modest size.
    unparsed: dict[int, "Strings"]  # The text of those cells, for the columns that have any.
    decimal: str
    decimal_stated: bool

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | NDArray[np.bool_]) -> "Cells":
        def take(columns: dict[int, Any]) -> dict[int, Any]:
            return {column: values[rows] for column, values in columns.items()}

        return replace(
            self,
            rows=self.rows[rows],
            texts=take(self.texts),
            numbers=take(self.numbers),
            unparsed=take(self.unparsed),
        )

    @property
    def lines(self) -> NDArray[np.int64]:
        """The line of the file on which each row begins."""
        return self.csv_block.lines[self.rows]

    def map(self, column: int, meaning: Callable[[str], object], dtype: DTypeLike = object) -> NDArray[Any]:
        """Apply `meaning` to a text column, once for each distinct text.

        A ValueError from it becomes a CacheError that names the cell.
        """
        return self._map(self.texts[column], range(len(self)), column, meaning, dtype)

    def map_unparsed(
        self, column: int, meaning: Callable[[str], object], dtype: DTypeLike = object
    ) -> tuple[NDArray[np.intp], NDArray[Any]]:
        """Apply `meaning` to the cells of a number column that Arrow could not convert.

        Returns their rows, and the results.
        """
        lacking = np.isnan(self.numbers[column])
        rows = np.flatnonzero(lacking)
        return rows, self._map(self.unparsed[column][lacking], rows, column, meaning, dtype)

    def _map(
        self, texts: "Strings", rows: Any, column: int, meaning: Callable[[str], object], dtype: DTypeLike
    ) -> NDArray[Any]:
        spellings, places = texts.distinct()
        meanings = []
        try:
            for text in spellings:
                meanings.append(meaning(text))
        except ValueError as problem:
            raise self.error(rows[np.argmax(places == len(meanings))], column, str(problem)) from None
        return np.fromiter(meanings, dtype, len(meanings)).take(places)

    def error(self, row: int, column: int, problem: str) -> CacheError:
        """The error for one cell, with its file, line, column and text."""
        reader = self.csv_block.dialect.reader(io.StringIO(self.csv_block.data.decode(), newline=""))
        cells = next(islice(reader, int(self.rows[row]), None))
        before = "\0".join(cells[:column]).replace("\r\n", "\n")
        line = self.lines[row] + before.count("\n") + before.count("\r")
        value = quoted(cells[column]) if cells[column] else "the empty cell"
        return CacheError(f"{self.file.place(line)}, column {self.names[column]!r}: {value} {problem}")
