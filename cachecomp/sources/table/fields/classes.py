"""Labels, multilabels and categories: cells that name one of a vocabulary."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from cachecomp.errors import CacheError, suggest
from cachecomp.sources.table.cells import Cells
from cachecomp.sources.table.fields.field import Field, Fit, Fitted
from cachecomp.sources.table.spec import Category, Label, Multilabel
from cachecomp.sources.table.spelling import INTEGER, MISSING, NUMERAL, fold, key, quoted
from cachecomp.store.block import Block

_MAX_LISTED_LABEL = 1 << 16
_WHOLE_IN_DISGUISE = re.compile(r"-?[0-9]+,00?|-?[0-9]\.[0-9]+[eE]\+[0-9]{1,2}")
_NO_LABEL = "is a missing label. Fill it in; if the split has no labels, list the field under `omit`."


def _in_order(names: Iterable[str]) -> list[str]:
    ordered = sorted(names)
    if all(map(NUMERAL.fullmatch, ordered)):
        ordered.sort(key=lambda name: Decimal(name.replace(",", ".")))
    return ordered


def _label(text: object) -> str:
    """Also takes 3,0 and numpy's 3.000e+00 for 3."""
    name = key(text)
    if _WHOLE_IN_DISGUISE.fullmatch(name) and (number := Decimal(name.replace(",", "."))) == int(number):
        return str(int(number))
    return name


class _Census:
    """How often each name occurs in a column, and the line on which it first does."""

    def __init__(self, field: Field, names_in: Callable[[str], Iterable[str]], conclude: Callable[["_Census"], Fitted]):
        self._field, self._names_in, self._conclude = field, names_in, conclude
        self.counts: Counter[str] = Counter()
        self._lines: dict[str, int] = {}

    def add(self, cells: Cells) -> None:
        self._file = cells.file
        texts, places = cells.texts[self._field.columns[0]].distinct()
        firsts = np.searchsorted(np.maximum.accumulate(places), np.arange(len(texts)))
        for text, count, line in zip(texts, np.bincount(places).tolist(), cells.lines[firsts].tolist(), strict=True):
            for name in self._names_in(text):
                self._lines.setdefault(name, line)
                self.counts[name] += count

    def result(self) -> Fitted:
        return self._conclude(self)

    def error(self, name: str, problem: str) -> CacheError:
        value = quoted(name) if name else "the empty cell"
        return CacheError(f"{self._file.place(self._lines[name])}, column {self._field.names[0]!r}: {value} {problem}")

    def classes(self) -> list[str]:
        """The names in order, unless two look like one class, spelt in two ways."""
        spellings: dict[str, str] = {}
        for name, _ in self.counts.most_common():
            bare = fold(name).strip("\"'").removesuffix(".")
            if len(bare) > 1 and spellings.setdefault(bare, name) != name:
                raise self.error(
                    name,
                    f"looks like another spelling of {quoted(spellings[bare])}. Spell them alike or, if they are "
                    "different, list the field's `classes`.",
                )
        return _in_order(self.counts)


class _Classes(Field):
    def __init__(self, name: str, columns: Sequence[int], names: Sequence[str], spec: Label | Multilabel) -> None:
        super().__init__(name, columns, names)
        self._listed = spec.classes
        self._codes: dict[str, int] = {}

    def given(self) -> Fitted:
        return {} if self._listed is None else {"classes": list(map(_label, self._listed))}

    def code(self, name: str, fitted: Fitted) -> int:
        self._codes = self._codes or {known: code for code, known in enumerate(fitted["classes"])}
        if name in self._codes:
            return self._codes[name]
        among = "the field's `classes`" if self._listed else "the classes of the split that the field is fitted on"
        raise ValueError(
            f"names a class, {quoted(name)}, that is not among {among}. {suggest(name, self._codes)} "
            "Correct the cell, or list every class under the field's `classes`."
        )


class LabelField(_Classes):
    def fit(self) -> Fit:
        return _Census(self, lambda text: [_label(text)], self._conclude)

    def _conclude(self, census: _Census) -> Fitted:
        if "" in census.counts:
            raise census.error("", _NO_LABEL)
        words = [name for name in census.counts if not INTEGER.fullmatch(name)]
        if not words:
            values = sorted(set(map(int, census.counts)))
            listed = values[0] >= 0 and values[-1] < max(_MAX_LISTED_LABEL, 2 * len(values))
            return {"classes": list(map(str, range(values[-1] + 1))) if listed else None, "values": values}
        # One stray word would turn the integers into names, and give them other values.
        if len(words) < len(census.counts):
            if all(word.lower() in MISSING for word in words):
                raise census.error(words[0], _NO_LABEL)
            if sum(census.counts[word] for word in words) <= max(1, census.counts.total() // 100):
                raise census.error(
                    words[0], "is not an integer, as the other labels are. Correct it, or list the field's `classes`."
                )
        return {"classes": census.classes()}

    def row_bytes(self, fitted: Fitted) -> int:
        return 8

    def blocks(self, cells: Cells, fitted: Fitted) -> dict[str, Block]:
        def label(text: str) -> int:
            if not (name := _label(text)):
                raise ValueError(_NO_LABEL)
            if "values" not in fitted:
                return self.code(name, fitted)
            if not INTEGER.fullmatch(name) or not -(2**63) <= int(name) < 2**63:
                raise ValueError("is not a 64-bit integer, as the other labels are. Correct it.")
            return int(name)

        return {self.name: Block(cells.map(self.columns[0], label, np.int64))}


class MultilabelField(_Classes):
    def __init__(self, name: str, columns: Sequence[int], names: Sequence[str], spec: Multilabel) -> None:
        super().__init__(name, columns, names, spec)
        self._separator = None if spec.separator == " " else spec.separator.strip(" ") or spec.separator

    def tags(self, text: str) -> list[str]:
        return [tag for tag in map(_label, text.split(self._separator)) if tag]

    def fit(self) -> Fit:
        return _Census(self, self.tags, self._conclude)

    def _conclude(self, census: _Census) -> Fitted:
        if not census.counts:
            raise CacheError(f"Field {self.name!r}: column {self.names[0]!r} is empty in the split it is fitted on.")
        for tag in census.counts:
            if tag.startswith(("['", '["')) or (self._separator is None and tag[-1] in ",;|"):
                raise census.error(tag, "looks like part of a list. Check the field's `separator`, or list `classes`.")
        return {"classes": census.classes()}

    def row_bytes(self, fitted: Fitted) -> int:
        return 4 * len(fitted["classes"])

    def blocks(self, cells: Cells, fitted: Fitted) -> dict[str, Block]:
        codes = cells.map(self.columns[0], lambda text: [self.code(tag, fitted) for tag in self.tags(text)])
        hot = np.zeros((len(cells), len(fitted["classes"])), np.float32)
        hot[np.repeat(np.arange(len(cells)), list(map(len, codes))), np.fromiter(chain.from_iterable(codes), int)] = 1
        return {self.name: Block(hot)}


class CategoryField(Field):
    def __init__(self, name: str, columns: Sequence[int], names: Sequence[str], spec: Category) -> None:
        super().__init__(name, columns, names)
        self._single = spec.column is not None
        self.missing = {"", *map(key, spec.missing)}
        self._codes: list[dict[str, int]] = []

    def fit(self) -> Fit:
        return _CategoryFit(self)

    def row_bytes(self, fitted: Fitted) -> int:
        return 8 * len(self.columns)

    def blocks(self, cells: Cells, fitted: Fitted) -> dict[str, Block]:
        self._codes = self._codes or [
            {name: code for code, name in enumerate(names, 1)} for names in fitted["vocabularies"]
        ]
        codes = np.stack([self._column(cells, index) for index in range(len(self.columns))], axis=1)
        return {self.name: Block(codes[:, 0] if self._single else codes)}

    def _column(self, cells: Cells, index: int) -> NDArray[np.int64]:
        return cells.map(self.columns[index], lambda text: self._codes[index].get(key(text), 0), np.int64)


class _CategoryFit:
    def __init__(self, field: CategoryField) -> None:
        self._field = field
        self._texts: list[set[str]] = [set() for _ in field.columns]

    def add(self, cells: Cells) -> None:
        for texts, column in zip(self._texts, self._field.columns, strict=True):
            texts.update(cells.texts[column].distinct()[0])

    def result(self) -> Fitted:
        vocabularies = [_in_order(set(map(key, texts)) - self._field.missing) for texts in self._texts]
        sizes = [len(names) + 1 for names in vocabularies]
        return {"columns": self._field.names, "vocabularies": vocabularies, "sizes": sizes}
