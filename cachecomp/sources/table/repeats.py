"""Rows that hold no data: Excel's `sep=` line, and the headers and titles of files that were joined with `cat`."""

import codecs
import math
import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from itertools import repeat
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from cachecomp.sources.table.spelling import BOM, INTEGER, NUMERAL, fold

Rows = Sequence[Sequence[str]]
Verdict = Literal["skip", "keep", "ask"]

_SEP_LINE = re.compile(r"""\ufeff?(["']?)sep=(\\t|[^\w"'\r\n\x80-\U0010ffff])\1(?:\2|[,;\s"])*""", re.IGNORECASE)
_LIKELY = 0.25  # Of the first rows, how many would spell a header of numbers by chance, for such rows to be data.
_TOO_MANY_FOR_CHANCE = 5  # Numbered columns that all hold their own number.


def declared_delimiter(line: str) -> str | None:
    """The delimiter that a `sep=` line names, or None for any other line."""
    found = _SEP_LINE.fullmatch(line)
    return found[2].replace("\\t", "\t") if found else None


def _bare(cells: Sequence[str]) -> list[str]:
    """A row without what differs between two exports: byte-order mark, quotes, case, padding, closing delimiters."""
    bare = [fold(cell.strip(f"{BOM}\"' \t")) for cell in cells]
    while bare and not bare[-1]:
        bare.pop()
    return bare


def _form(text: str) -> str:
    if NUMERAL.fullmatch(text):
        return "integer" if INTEGER.fullmatch(text) else "fraction"
    if not text:
        return "empty"
    return "word" if re.fullmatch(r"[\w-]+", text) else "phrase"


class Repeats:
    """Recognises the rows that repeat what stands at the top of a file.

    `body` is the first rows below the header. `verdict` says what to do with a row that spells the header.
    """

    def __init__(
        self, names: Sequence[str], delimiter: str, titles: Rows, body: Rows, verdict: Verdict | None = None
    ) -> None:
        self._spelled, self._delimiter = list(names), delimiter
        self._names = _bare(names)
        self._known = set(self._names)
        self._longest = 2 * max(map(len, names), default=0) + 8
        self._numbered = all(NUMERAL.fullmatch(name) for name in self._names if name)
        self.titles = [_bare(title) for title in titles]
        self.verdict = verdict or self._judge([_bare(row) for row in body if not self.is_repeat(row)])

    def _judge(self, rows: list[list[str]]) -> Verdict:
        """Whether the file's data could spell the header by chance, as `0,1` or a single word can."""
        columns = [[row[place] if place < len(row) else "" for row in rows] for place in range(len(self._names))]
        pairs = list(zip(self._names, columns, strict=True))
        expected = len(rows) * math.prod(column.count(name) / max(1, len(rows)) for name, column in pairs)
        if self._numbered and expected >= _LIKELY:
            return "keep"
        if rows and any(_form(name) not in map(_form, column) for name, column in pairs):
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
        return bool(self.titles) and _bare(cells) in self.titles

    def is_sep_line(self, cells: Sequence[str]) -> bool:
        return "=" in cells[0][:6] and declared_delimiter(self._delimiter.join(cells)) is not None

    def may_be_title(self, cells: Sequence[str]) -> bool:
        """Whether a row is a title, should a header follow it. Each part's title may name its own date."""
        if not self.titles:
            return False
        if len(self._names) > 1 and not "".join(cells[1:]).strip():
            return True
        return any(_bare(cells[:1]) == title[:1] for title in self.titles)

    def begins_with_name(self, cells: Sequence[str]) -> bool:
        first = cells[0].strip()
        return len(first) <= self._longest and self._known.issuperset(_bare([first]))

    def order(self, cells: Sequence[str]) -> list[int] | None:
        """For a row that spells the header, where each of the header's columns is in it."""
        if not self.begins_with_name(cells):
            return None
        bare = _bare(cells)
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
        if self._numbered or len(self._names) < 3 or not self.begins_with_name(cells):
            return False
        bare = _bare(cells)
        shared = self._known.intersection(bare) - {""}
        return bare[:2] == self._names[:2] and len(shared) > len(self._names) / 2

    def may_occur(self, data: bytes, starts: NDArray[np.intp]) -> bool:
        """Whether some row may be a header or a `sep=` line. It is quick, as the first bytes rule out most rows."""
        is_filler, is_initial, pattern = self._filter
        codes = np.frombuffer(data, np.uint8)
        initials = codes[starts]
        seconds = codes[np.minimum(starts + 1, len(codes) - 1)]
        doubtful = is_initial[initials] | (is_filler[initials] & (is_filler | is_initial)[seconds])
        return any(map(pattern.match, repeat(data), starts[doubtful].tolist()))

    @cached_property
    def _filter(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_], re.Pattern[bytes]]:
        """The bytes that may precede a first word, those that may begin it, and a pattern for the first words."""
        fillers = f" \t\r\n\"'\\{self._delimiter}"
        words = [word for word in re.split(f"[{re.escape(fillers)}]+", " ".join(self._spelled)) if word]
        if self.verdict == "keep":
            leading = []
        elif self._numbered:
            leading = [{word.encode()} for word in words[:_TOO_MANY_FOR_CHANCE]]
        else:  # The columns may come in any order.
            leading = [{each for word in words for each in _spellings(word)}] * min(2, len(words))
        filler = b"[" + re.escape(fillers.encode()) + b"]"
        choices = [b"sep=", codecs.BOM_UTF8]
        initials = [b"s", b"S", codecs.BOM_UTF8]
        if leading:
            choices.append(b"".join(b"(?:%b)%b+" % (b"|".join(map(re.escape, each)), filler) for each in leading))
            initials += leading[0]
        pattern = re.compile(b"%b*(?:%b)" % (filler, b"|".join(choices)), re.IGNORECASE)
        codes = np.arange(256)
        return np.isin(codes, list(fillers.encode())), np.isin(codes, [word[0] for word in initials]), pattern


def _spellings(word: str) -> set[bytes]:
    cases = (word, word.lower(), word.upper(), word.capitalize())
    return {unicodedata.normalize(form, each).encode() for each in cases for form in ("NFC", "NFD")} | {word.encode()}
