"""The contract between a table and its fields."""

from collections.abc import Sequence
from typing import Any, Protocol

from cachecomp.sources.table.cells import Cells
from cachecomp.store.block import Block

Fitted = dict[str, Any]
SPELLINGS = "spellings"  # The key for the names of a vocabulary as the fit split spells them. It is not published.


class Fit(Protocol):
    """Learns a field's statistics or vocabulary during one pass over the fit split."""

    def add(self, cells: Cells) -> None:
        """Take in some rows."""

    def result(self) -> Fitted:
        """Return what was learnt from all rows."""


class TableField:
    """A field, bound to the columns of one file."""

    numeric = False  # Whether it reads `Cells.numbers` rather than `Cells.texts`.

    def __init__(self, name: str, columns: Sequence[int], names: Sequence[str]) -> None:
        self.name, self.columns, self.names = name, list(columns), list(names)

    def fit(self) -> Fit:
        """Create the object that learns from the fit split. It is called only if the field's spec needs that."""
        raise NotImplementedError

    def given(self) -> Fitted:
        """The fitted values that the recipe gives, which need no pass."""
        return {}

    def row_bytes(self, fitted: Fitted) -> int:
        """The size of a stored row, or 0 if it is that of the text."""
        return 0

    def blocks(self, cells: Cells, fitted: Fitted) -> dict[str, Block]:
        """Convert some rows into a block for each of the field's stored arrays, by name."""
        raise NotImplementedError
