"""The contract between a table and its fields."""

from collections.abc import Sequence
from typing import Any, Protocol

from cachecomp.sources.table.cells import Cells
from cachecomp.store.block import Block

Fitted = dict[str, Any]
SPELLINGS = "spellings"  # The key for the names of a vocabulary as the fit split spells them. It is not published.


class Fit(Protocol):
    def add(self, cells: Cells) -> None: ...

    def result(self) -> Fitted: ...


class TableField:
    """A field, bound to the columns of one file."""

    numeric = False  # Whether it reads `Cells.numbers` rather than `Cells.texts`.

    def __init__(self, name: str, columns: Sequence[int], names: Sequence[str]) -> None:
        self.name, self.columns, self.names = name, list(columns), list(names)

    def fit(self) -> Fit:
        """What learns from the rows of the fit split, for a field whose spec needs it."""
        raise NotImplementedError

    def given(self) -> Fitted:
        """What is known without that."""
        return {}

    def row_bytes(self, fitted: Fitted) -> int:
        """The size of a stored row, or 0 if it is that of the text."""
        return 0

    def blocks(self, cells: Cells, fitted: Fitted) -> dict[str, Block]:
        raise NotImplementedError
