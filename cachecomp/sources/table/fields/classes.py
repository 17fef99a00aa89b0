"""Labels, multilabels and categories: cells that name one of a vocabulary."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from cachecomp.errors import CacheError, suggest
from cachecomp.sources.table.cells import EXACT_BELOW, Cells
from cachecomp.sources.table.fields.field import SPELLINGS, Fit, Fitted, TableField
from cachecomp.sources.table.numbering import Numbering
from cachecomp.sources.table.spec import Category, Label, Multilabel
from cachecomp.sources.table.spelling import MISSING, NUMERAL, fold, quoted
from cachecomp.sources.table.vocabulary import Spellings, Vocabulary, integer, name_of, plain, two_spellings
from cachecomp.store.block import Block

_MAX_LISTED_LABEL = 1 << 16
_NO_LABEL = "is a missing label. Fill it in; if the split has no labels, list the field under `omit`."
_LIST_THEM = ", or list the field's `classes`: one of the two to join them, or both to keep them apart"

TextsIn = Callable[[Sequence[int]], dict[int, set[str]]]  # The distinct texts of some columns, at the cost of a pass.


def _in_order(names: Iterable[str]) -> list[str]:
    ordered = sorted(names)
    if all(map(NUMERAL.fullmatch, ordered)):
        ordered.sort(key=lambda name: Decimal(name.replace(",", ".")))
    return ordered


def _listing(names: list[str]) -> Fitted:
    return {"classes": list(map(Spellings(names).shown, names)), SPELLINGS: names}


class _ClassCounter:
    """How often each name occurs in a column, and the line on which it first does."""

    def __init__(
        self,
        field: TableField,
        names_in: Callable[[str], Iterable[str]],
        fit_result: Callable[["_ClassCounter"], Fitted],
    ):
        self._field, self._names_in, self._fit_result = field, names_in, fit_result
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
        return self._fit_result(self)

    def error(self, name: str, problem: str) -> CacheError:
        value = quoted(name) if name else "the empty cell"
        return CacheError(f"{self._file.place(self._lines[name])}, column {self._field.names[0]!r}: {value} {problem}")

    def spellings(self) -> Spellings:
        spellings = Spellings(self.counts)
        if spellings.mixed:
            common, rare = sorted(spellings.mixed, key=self.counts.__getitem__, reverse=True)[:2]
            raise self.error(rare, two_spellings(common, _LIST_THEM))
        return spellings

    def classes(self) -> list[str]:
        """The names in order, unless two look like one class, spelt in two ways."""
        self.spellings()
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


class ClassField(TableField):
    """`followed` is the numbering of a fit split that is no table."""

    def __init__(
        self,
        name: str,
        columns: Sequence[int],
        names: Sequence[str],
        spec: Label | Multilabel,
        texts_in: TextsIn,
        followed: Numbering | None,
    ) -> None:
        super().__init__(name, columns, names)
        self._spec, self._texts_in, self._followed = spec, texts_in, followed
        self._vocabulary: Vocabulary | None = None

    def names_in(self, text: str) -> list[str]:
        """The classes that a cell names."""
        raise NotImplementedError

    def given(self) -> Fitted:
        if self._followed:
            return {"classes": self._followed.classes}
        return {} if self._spec.classes is None else _listing(list(map(name_of, self._spec.classes)))

    def numbering(self, fitted: Fitted) -> Numbering:
        by_value = "values" in fitted
        names = fitted[SPELLINGS]
        numbers = [int(plain(name)) for name in names] if by_value else range(len(names))
        return Numbering(dict(zip(names, numbers, strict=True)), fitted["classes"], by_value)

    @cached_property
    def own_names(self) -> set[str]:
        """The classes that this file names."""
        return {name for text in self._texts_in(self.columns)[self.columns[0]] for name in self.names_in(text)}

    @cached_property
    def _own_spellings(self) -> Spellings:
        return Spellings(self.own_names)

    def _find(self, name: str, fitted: Fitted) -> int | None:
        if self._followed:
            return self._followed.find(name, lambda: self._own_spellings)
        if self._vocabulary is None:
            self._vocabulary = Vocabulary(self.numbering(fitted).numbers, listed=self._spec.classes is not None)
        return self._vocabulary.find(name, lambda: self._own_spellings)

    def code(self, name: str, fitted: Fitted) -> int:
        if (code := self._find(name, fitted)) is not None:
            return code
        known = self._followed.numbers if self._followed else fitted[SPELLINGS]
        among = (
            "the field's `classes`" if self._spec.classes else "the classes of the split that the field is fitted on"
        )
        remedy = "add the class to that split" if self._followed else "list every class under the field's `classes`"
        raise ValueError(
            f"names a class, {quoted(name)}, that is not among {among}. {suggest(name, known)} "
            f"Correct the cell, or {remedy}."
        )


class LabelField(ClassField):
    def names_in(self, text: str) -> list[str]:
        return [name_of(text)]

    def fit(self) -> Fit:
        return _ClassCounter(self, self.names_in, self._fit_result)

    def _fit_result(self, counter: _ClassCounter) -> Fitted:
        if "" in counter.counts:
            raise counter.error("", _NO_LABEL)
        words = [name for name in counter.counts if integer(name) is None]
        if not words and not counter.spellings().are_codes:
            values = sorted(int(plain(name)) for name in counter.counts)
            listed = values[0] >= 0 and values[-1] < max(_MAX_LISTED_LABEL, 2 * len(values))
            classes = list(map(str, range(values[-1] + 1))) if listed else None
            return {"classes": classes, "values": values, SPELLINGS: list(counter.counts)}
        # One stray word would turn the integers into names, and give them other values.
        if 0 < len(words) < len(counter.counts):
            if all(word.lower() in MISSING for word in words):
                raise counter.error(words[0], _NO_LABEL)
            if sum(counter.counts[word] for word in words) <= max(1, counter.counts.total() // 100):
                raise counter.error(
                    words[0], "is not an integer, as the other labels are. Correct it, or list the field's `classes`."
                )
        return _listing(counter.classes())

    def row_bytes(self, fitted: Fitted) -> int:
        return 8

    def blocks(self, cells: Cells, fitted: Fitted) -> dict[str, Block]:
        def label(text: str) -> int:
            if not (name := name_of(text)):
                raise ValueError(_NO_LABEL)
            if "e+" in name.lower() and _has_lost_digits(name):
                raise ValueError("has lost its last digits, as long ids do in a spreadsheet. Export it as text.")
            return self._value(name, fitted) if "values" in fitted else self.code(name, fitted)

        return {self.name: Block(cells.map(self.columns[0], label, np.int64))}

    def _value(self, name: str, fitted: Fitted) -> int:
        """An integer label is its own number, unless another spelling has that number already."""
        value = integer(name)
        if value is None or not -(2**63) <= value < 2**63:
            raise ValueError("is not a 64-bit integer, as the other labels are. Correct it.")
        if self._find(name, fitted) is None:
            assert self._vocabulary is not None
            known = self._vocabulary.spellings.alike(name) or self._own_spellings.alike(name)
            for other in known:
                if other != name:
                    raise ValueError(two_spellings(other, ", or list every code under the field's `classes`"))
        return value


def _has_lost_digits(name: str) -> bool:
    if plain(name) == name:
        return False
    number = Decimal(name)
    return abs(number) >= EXACT_BELOW and int(number.as_tuple().exponent) > 0


class MultilabelField(ClassField):
    @cached_property
    def _separator(self) -> str | None:
        assert isinstance(self._spec, Multilabel)
        separator = self._spec.separator
        return None if separator == " " else separator.strip(" ") or separator

    def names_in(self, text: str) -> list[str]:
        return [tag for tag in map(name_of, text.split(self._separator)) if tag]

    def fit(self) -> Fit:
        return _ClassCounter(self, self.names_in, self._fit_result)

    def _fit_result(self, counter: _ClassCounter) -> Fitted:
        if not counter.counts:
            raise CacheError(f"Field {self.name!r}: column {self.names[0]!r} is empty in the split it is fitted on.")
        for tag in counter.counts:
            if tag.startswith(("['", '["')) or (self._separator is None and tag[-1] in ",;|"):
                raise counter.error(tag, "looks like part of a list. Check the field's `separator`, or list `classes`.")
        return _listing(counter.classes())

    def row_bytes(self, fitted: Fitted) -> int:
        return 4 * self._width(fitted)

    def _width(self, fitted: Fitted) -> int:
        return self._followed.size if self._followed else len(fitted["classes"])

    def blocks(self, cells: Cells, fitted: Fitted) -> dict[str, Block]:
        def places(text: str) -> list[int]:
            found = [self.code(tag, fitted) for tag in self.names_in(text)]
            if min(found, default=0) < 0:
                raise ValueError("names a class with a negative number, which has no place in a multi-hot row.")
            return found

        codes = cells.map(self.columns[0], places)
        hot = np.zeros((len(cells), self._width(fitted)), np.float32)
        hot[np.repeat(np.arange(len(cells)), list(map(len, codes))), np.fromiter(chain.from_iterable(codes), int)] = 1
        return {self.name: Block(hot)}


class CategoryField(TableField):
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
    def __init__(self, field: CategoryField) -> None:
        self._field = field
        self._texts: list[set[str]] = [set() for _ in field.columns]

    def add(self, cells: Cells) -> None:
        self._file = cells.file.name
        for texts, column in zip(self._texts, self._field.columns, strict=True):
            texts.update(cells.texts[column].distinct()[0])

    def result(self) -> Fitted:
        listings = list(map(self._listing, self._field.names, self._texts))
        return {
            "columns": self._field.names,
            "vocabularies": [listing["classes"] for listing in listings],
            "sizes": [len(listing["classes"]) + 1 for listing in listings],
            SPELLINGS: [listing[SPELLINGS] for listing in listings],
        }

    def _listing(self, column: str, texts: set[str]) -> Fitted:
        names = set(map(name_of, texts))
        spellings = Spellings(names)
        if mixed := spellings.mixed:
            raise CacheError(f"{self._file}, column {column!r}: {quoted(mixed[1])} {two_spellings(mixed[0])}")
        missing = set(map(spellings.shown, self._field.missing))  # -1 takes -1.0 too, unless both are codes.
        return _listing(_in_order(name for name in names if spellings.shown(name) not in missing))
