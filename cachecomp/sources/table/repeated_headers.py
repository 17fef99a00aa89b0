"""Rows that hold no data: Excel's `sep=` line, and the headers and titles of files that were joined with `cat`."""

import math
import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from cachecomp.sources.table.spelling import BOM, INTEGER, NUMERAL, fold

Rows = Sequence[Sequence[str]]
Policy = Literal["skip", "keep", "ask"]

_SEP_LINE = re.compile(r"""\ufeff?(["']?)sep=(\\t|[^\w"'\r\n\x80-\U0010ffff])\1(?:\2|[,;\s"])*""", re.IGNORECASE)
_WRAPPING = f"{BOM}\"' \t\r\n"
_LIKELY = 0.25  # Of the first rows, how many would spell a header of numbers by chance, for such rows to be data.
_LEADING_BYTES = 3
_MOST_WORDS = 200  # In a pattern, which takes long to compile. Of more, it holds the beginnings.
_TOO_MANY_FOR_CHANCE = 5  # Numbered columns that all hold their own number.


def declared_delimiter(line: str) -> str | None:
    """The delimiter that a `sep=` line names, or None for any other line."""
    found = _SEP_LINE.fullmatch(line)
    return found[2].replace("\\t", "\t") if found else None


def _normalised(cells: Sequence[str]) -> list[str]:
    """A row without what differs between two exports: byte-order mark, quotes, case, padding, closing delimiters."""
    bare = [fold(cell.strip(_WRAPPING)) for cell in cells]
    while bare and not bare[-1]:
        bare.pop()
    return bare


def _cell_type(text: str) -> str:
    """Classify a cell, to tell whether a column's name looks like its values."""
    if NUMERAL.fullmatch(text):
        return "integer" if INTEGER.fullmatch(text) else "fraction"
    if not text:
        return "empty"
    return "word" if re.fullmatch(r"[\w-]+", text) else "phrase"


class RepeatedHeaders:
    """Recognises the rows that repeat what stands at the top of a file.

    `body` is the first rows below the header. `option` is the split's `repeated_headers`.
    """

    def __init__(
        self, names: Sequence[str], delimiter: str, titles: Rows, body: Rows, option: Policy | None = None
    ) -> None:
        self._spelled, self._delimiter = list(names), delimiter
        self._names = _normalised(names)
        self._known = set(self._names)
        self._initials = {"", *(name[:1] for name in self._names)}
        self._longest = 2 * max(map(len, names), default=0) + 8
        self._numbered = all(NUMERAL.fullmatch(name) for name in self._names if name)
        self.titles = [_normalised(title) for title in titles]
        self._body, self._option = body, option

    @cached_property
    def policy(self) -> Policy:
        """What to do with a row that spells the header. Data can do so by chance, as with `0,1` or a single word."""
        if self._option:
            return self._option
        rows = [_normalised(row) for row in self._body if not self.is_repeat(row)]
        columns = [[row[place] if place < len(row) else "" for row in rows] for place in range(len(self._names))]
        pairs = list(zip(self._names, columns, strict=True))
        if self._numbered and len(pairs) == 1:  # As pandas saves a Series, under a 0.
            return "keep" if "integer" in map(_cell_type, columns[0]) else "ask"
        expected = len(rows) * math.prod(column.count(name) / max(1, len(rows)) for name, column in pairs)
        if self._numbered and expected >= _LIKELY:
            return "keep"
        if rows and any(_cell_type(name) not in map(_cell_type, column) for name, column in pairs):
            return "skip"
        if self._numbered:
            return "skip" if len(pairs) >= _TOO_MANY_FOR_CHANCE else "ask"
        if len(pairs) == 1 or self._known <= {cell for row in rows for cell in row}:
            return "ask"
        return "skip"

    def is_repeat(self, cells: Sequence[str]) -> bool:
        """Whether a row looks like one that holds no data, judged without its neighbours."""
        if self.is_sep_line(cells) or self.order(cells) is not None:
            return True
        return bool(self.titles) and _normalised(cells) in self.titles

    def holds_data(self, cells: Sequence[str]) -> bool:
        """Whether a row is data, judged without its neighbours. It is for sampling the first rows."""
        return not self.is_repeat(cells) or (self.policy == "keep" and not self.is_sep_line(cells))

    def is_sep_line(self, cells: Sequence[str]) -> bool:
        """Whether a row is Excel's `sep=` line."""
        return "=" in cells[0][:6] and declared_delimiter(self._delimiter.join(cells)) is not None

    def may_be_title(self, cells: Sequence[str]) -> bool:
        """Whether a row is a title, should a header follow it. Each part's title may name its own date."""
        if not self.titles:
            return False
        if len(self._names) > 1 and not "".join(cells[1:]).strip():
            return True
        return any(_normalised(cells[:1]) == title[:1] for title in self.titles)

    def may_be_header(self, cells: Sequence[str]) -> bool:
        """Whether a row begins with one of the column names. It is a quick test, which most rows fail."""
        first = cells[0].strip(_WRAPPING)
        if first[:2].isascii() and first[:1].lower() not in self._initials:
            return False
        if len(first) > self._longest or len(set(cells)) <= len(self._known) / 2:
            return False
        return self._known.issuperset(_normalised([first]))

    def order(self, cells: Sequence[str]) -> list[int] | None:
        """Where each of the header's columns is in a row that repeats the header. None for any other row."""
        if not self.may_be_header(cells):
            return None
        bare = _normalised(cells)
        exact, spelled = ([cell.strip(f"{BOM} ") for cell in row[: len(bare)]] for row in (cells, self._spelled))
        if len(self._known) < len(self._names) and len(set(exact)) == len(exact) and sorted(exact) == sorted(spelled):
            return list(map(exact.index, spelled))  # Case is all that tells some columns apart.
        if bare == self._names:
            return list(range(len(bare)))
        if self._numbered or sorted(bare) != sorted(self._names):
            return None
        places: dict[str, list[int]] = {}
        for place, name in enumerate(bare):
            places.setdefault(name, []).append(place)
        return [places[name].pop(0) for name in self._names]

    def is_other_header(self, cells: Sequence[str]) -> bool:
        """Whether a row begins as the header does and has most of its names, but not all."""
        if self._numbered or len(self._names) < 3 or not self.may_be_header(cells):
            return False
        bare = _normalised(cells)
        shared = self._known.intersection(bare) - {""}
        return bare[:2] == self._names[:2] and len(shared) > len(self._names) / 2

    def may_occur(self, data: bytes, starts: NDArray[np.intp]) -> bool:
        """Whether some row may be a header or a `sep=` line. It is quick, as the first bytes rule out most rows."""
        is_filler, may_follow, pattern = self._filter
        codes = np.frombuffer(data, np.uint8)
        starts = starts + is_filler[codes[starts]]  # Past a quote.
        padded = starts[is_filler[codes.take(starts, mode="clip")]]
        for offset, is_possible in enumerate(may_follow):
            starts = starts[is_possible[codes.take(starts + offset, mode="clip")]]
        if not len(starts) and not len(padded):
            return False
        from cachecomp.sources.table.strings import any_match  # Loads Arrow, which an up-to-date build never needs.

        return any(any_match(data, candidates, pattern) for candidates in (starts, padded) if len(candidates))

    @cached_property
    def _filter(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_], str]:
        """The bytes that may precede a first word, those that may be at each offset in it, and a pattern."""
        fillers = f" \t\r\n\"'\\{self._delimiter}"
        words = [word for word in re.split(f"[{re.escape(fillers)}]+", " ".join(self._spelled)) if word]
        filler = f"[{re.escape(fillers)}]"
        numerals = [word for word in words if NUMERAL.fullmatch(word)]
        others = {spelling for word in words if not NUMERAL.fullmatch(word) for spelling in _spellings(word)}
        rest = ""
        if len(others) > _MOST_WORDS:
            others, rest = {word[:_LEADING_BYTES] for word in others}, f"[^{re.escape(fillers)}]*"
        name = f"(?:{'|'.join(map(re.escape, others))}){rest}"
        word = f"{name}{filler}+"

        # Words may come in any order. Numbers must keep theirs, or most rows of numbers would pass.
        choices, initials = ["sep=", BOM], {"sep=", BOM, *others, *numerals}
        if (len(numerals) > 1 or self._numbered) and numerals and not (self._numbered and self.policy == "keep"):
            choices.append("".join(f"{re.escape(number)}{filler}+" for number in numerals[:_TOO_MANY_FOR_CHANCE]))
        if others and numerals:
            choices.append(f"(?:[0-9.+-]+{filler}+){{0,3}}{word}")
        elif others:
            choices.append(word * 2 if len(words) > 1 else f"{name}{filler}*[\r\n]")
        pattern = f"{filler}*(?:{'|'.join(choices)})"
        may_follow = np.zeros((_LEADING_BYTES, 256), bool)
        for beginning in {initial.encode()[:_LEADING_BYTES] for initial in initials}:
            may_follow[range(len(beginning)), list(beginning.lower())] = True
            may_follow[range(len(beginning)), list(beginning.upper())] = True
            may_follow[len(beginning) : len(beginning) + 1, list(fillers.encode())] = True
            may_follow[len(beginning) + 1 :] = True
        return np.isin(np.arange(256), list(fillers.encode())), may_follow, pattern


def _spellings(word: str) -> set[str]:
    """The spellings of a word that a pattern of bytes must list, since it ignores the case of ASCII letters alone."""
    if word.isascii():
        return {word.lower()}
    cases = (word, word.lower(), word.upper(), word.capitalize())
    spellings = {word, *(unicodedata.normalize(form, case) for case in cases for form in ("NFC", "NFD"))}
    return {spelling.encode().lower().decode() for spelling in spellings}
