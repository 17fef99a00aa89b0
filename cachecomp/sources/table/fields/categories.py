"""Categories: cells that name one value of a vocabulary, stored as codes for an embedding."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from cachecomp.errors import CacheError
from cachecomp.sources.table.cells import Cells
from cachecomp.sources.table.fields.classes import TextsIn, fitted_vocabulary, in_order
from cachecomp.sources.table.fields.field import SPELLINGS, Fit, Fitted, TableField
from cachecomp.sources.table.spec import Category
from cachecomp.sources.table.spelling import quoted
from cachecomp.sources.table.vocabulary import Spellings, Vocabulary, name_of, two_spellings
from cachecomp.store.block import Block


class CategoryField(TableField):
    """Converts columns of names to int64 codes from 1. Missing and unseen values are 0."""

    def __init__(
        self, name: str, columns: Sequence[int], names: Sequence[str], spec: Category, texts_in: TextsIn
    ) -> None:
        super().__init__(name, columns, names)
        self._single = spec.column is not None
        self.missing = {"", *map(name_of, spec.missing)}
        self._texts_in = texts_in
        self._vocabularies: list[Vocabulary] = []

    def fit(self) -> Fit:
        return _CategoryFit(self)

    def row_bytes(self, fitted: Fitted) -> int:
        return 8 * len(self.columns)

    def blocks(self, cells: Cells, fitted: Fitted) -> dict[str, Block]:
        self._vocabularies = self._vocabularies or [
            Vocabulary({name: code for code, name in enumerate(names, 1)}) for names in fitted[SPELLINGS]
        ]
        codes = np.stack([self._column(cells, index) for index in range(len(self.columns))], axis=1)
        return {self.name: Block(codes[:, 0] if self._single else codes)}

    def _column(self, cells: Cells, index: int) -> NDArray[np.int64]:
        def code(text: str) -> int:
            name = name_of(text)
            if name in self.missing:
                return 0
            return self._vocabularies[index].find(name, lambda: self._own_spellings[index]) or 0

        return cells.map(self.columns[index], code, np.int64)

    @cached_property
    def _own_spellings(self) -> list[Spellings]:
        texts = self._texts_in(self.columns)
        return [Spellings(set(map(name_of, texts[column])) - self.missing) for column in self.columns]


class _CategoryFit:
    """Learns the vocabulary of each of a CategoryField's columns."""

    def __init__(self, field: CategoryField) -> None:
        self._field = field
        self._texts: list[set[str]] = [set() for _ in field.columns]

    def add(self, cells: Cells) -> None:
        self._file = cells.file.name
        for texts, column in zip(self._texts, self._field.columns, strict=True):
            texts.update(cells.texts[column].distinct()[0])

    def result(self) -> Fitted:
        listings = list(map(self._column_vocabulary, self._field.names, self._texts))
        return {
            "columns": self._field.names,
            "vocabularies": [listing["classes"] for listing in listings],
            "sizes": [len(listing["classes"]) + 1 for listing in listings],
            SPELLINGS: [listing[SPELLINGS] for listing in listings],
        }

    def _column_vocabulary(self, column: str, texts: set[str]) -> Fitted:
        names = set(map(name_of, texts))
        spellings = Spellings(names)
        if mixed := spellings.mixed:
            raise CacheError(f"{self._file}, column {column!r}: {quoted(mixed[1])} {two_spellings(mixed[0])}")
        missing = set(map(spellings.shown, self._field.missing))  # -1 takes -1.0 too, unless both are codes.
        return fitted_vocabulary(in_order(name for name in names if spellings.shown(name) not in missing))
