"""Labels and multilabels: cells that name the classes to predict."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from functools import cached_property
from itertools import chain

import numpy as np

from cachecomp.errors import CacheError, suggest
from cachecomp.sources.table.cells import EXACT_BELOW, Cells
from cachecomp.sources.table.fields.classes import TextsIn, fitted_vocabulary, in_order
from cachecomp.sources.table.fields.field import SPELLINGS, Fit, Fitted, TableField
from cachecomp.sources.table.numbering import Numbering
from cachecomp.sources.table.spec import Label, Multilabel
from cachecomp.sources.table.spelling import MISSING, fold, quoted
from cachecomp.sources.table.vocabulary import Spellings, Vocabulary, integer, name_of, plain, two_spellings
from cachecomp.store.block import Block

_MAX_LISTED_LABEL = 1 << 16
_NO_LABEL = "is a missing label. Fill it in; if the split has no labels, list the field under `omit`."
_LIST_THEM = ", or list the field's `classes`: one of the two to join them, or both to keep them apart"


class _ClassCounter:
    """Counts how often each class occurs in a column, and notes the line on which it first does."""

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
        """The error for a name, at the line where it first occurs."""
        value = quoted(name) if name else "the empty cell"
        return CacheError(f"{self._file.place(self._lines[name])}, column {self._field.names[0]!r}: {value} {problem}")

    def spellings(self) -> Spellings:
        """The names' Spellings. Raises if a number occurs both as 3 and as 3.0."""
        spellings = Spellings(self.counts)
        if spellings.mixed:
            common, rare = sorted(spellings.mixed, key=self.counts.__getitem__, reverse=True)[:2]
            raise self.error(rare, two_spellings(common, _LIST_THEM))
        return spellings

    def classes(self) -> list[str]:
        """The names in order. Raises if two look like one class that is spelt in two ways."""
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
        return in_order(self.counts)


class ClassField(TableField):
    """Base of the fields whose cells name classes. `followed` is the numbering of a fit split that is no table."""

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
        return {} if self._spec.classes is None else fitted_vocabulary(list(map(name_of, self._spec.classes)))

    def numbering(self, fitted: Fitted) -> Numbering:
        """The field's classes with their numbers."""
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
        """The number of a class. Raises a ValueError for an unknown one."""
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
    """Converts a column to one int64 label a row. Integers keep their values, and names are numbered in order."""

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
        return fitted_vocabulary(counter.classes())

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
        """The value of an integer label. Raises a ValueError if another spelling has that value already."""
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
    """Whether a long integer was saved with an exponent that cut off its last digits."""
    if plain(name) == name:
        return False
    number = Decimal(name)
    return abs(number) >= EXACT_BELOW and int(number.as_tuple().exponent) > 0


class MultilabelField(ClassField):
    """Converts a column of tags to multi-hot float32 rows."""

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
        return fitted_vocabulary(counter.classes())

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
