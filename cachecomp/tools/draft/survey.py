"""What each column of a table holds. The first rows propose its kind, and the whole file decides it."""

import functools
import math
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cachecomp.errors import CacheError
from cachecomp.sources.table.cells import Cells
from cachecomp.sources.table.header import Header
from cachecomp.sources.table.reader import CsvReader
from cachecomp.sources.table.spec import CsvOptions, FieldSpec, Text
from cachecomp.sources.table.spelling import MISSING, decimal_marks, quoted, read_number
from cachecomp.sources.table.vocabulary import name_of

_SAMPLE_ROWS = 1000
_MOST_TEXTS, _MOST_NUMBERS = 50_000, 2000  # Of distinct values that are counted in a column.
_CODE = r"^\s*[+-]?(0[0-9]|[0-9]{16,}\s*$)"  # Zero-padded, or with more digits than a float keeps.
_ID = re.compile(r"(?i:(.*[\W_])?(id|uuid|guid)|index|idx|unnamed: \d+)|.*[a-z]I[dD]")


@dataclass
class Column:
    """What has been seen of one column. `place` is its position in the file."""

    name: str
    place: int
    sample: list[str]  # From the first rows.
    numeric: bool = False
    rows: int = 0
    missing: int = 0
    missing_spellings: set[str] = field(default_factory=set)  # How missing values are spelt.
    counts: Counter[str] | None = field(default_factory=Counter)  # None for fractions, or too many values.
    low: float = math.inf
    high: float = -math.inf
    counts_rows: bool = True  # Each number is one more than the last.
    stray: str = ""  # The first cell among numbers that is none.
    code: str = ""  # A cell among numbers that is spelt as no quantity is.
    two_spellings: tuple[str, str] | None = None  # Two spellings of one number.

    @property
    def named_as_id(self) -> bool:
        """Whether its name is one such as "id", "user_id" or "index"."""
        return bool(_ID.fullmatch(self.name))

    @property
    def filled(self) -> list[str]:
        """The sampled cells that are not missing."""
        return [text for text in self.sample if text.lower() not in MISSING]

    @property
    def varied(self) -> bool:
        """Whether most values occur once."""
        return self.counts is None or len(self.counts) > (self.rows - self.missing) / 2

    def add(self, cells: Cells) -> None:
        """Take in some rows."""
        found = self._numbers(cells) if self.numeric else self._texts(cells)
        self.rows += len(cells)
        if self.counts is not None:
            self.counts.update(found)
            if len(self.counts) > (_MOST_NUMBERS if self.numeric else _MOST_TEXTS):
                self.counts = None

    def _texts(self, cells: Cells) -> Counter[str]:
        found: Counter[str] = Counter()
        for text, count in Counter(cells.texts[self.place].tolist()).items():
            if (short := text.strip()[:200]).lower() in MISSING:
                self.missing += count
                self.missing_spellings.add(short)
            elif self.counts is not None:
                found[name_of(short)] += count
        return found

    def _numbers(self, cells: Cells) -> Counter[str]:
        values = cells.numbers[self.place].copy()
        if self.place in cells.unparsed:
            rows, read = cells.map_unparsed(self.place, lambda text: _number(text, cells.decimal))
            values[rows] = read
        if not self.stray and len(strays := np.flatnonzero(np.isinf(values))):
            self.stray = f"line {cells.lines[strays[0]]} holds {quoted(cells.unparsed[self.place][strays[0]])}"
        self.missing += int(np.isnan(values).sum())
        values = values[np.isfinite(values)]
        self.counts_rows &= bool((np.diff(values, prepend=[self.high] if self.rows else []) == 1).all())
        self.low, self.high = values.min(initial=self.low), values.max(initial=self.high)
        if self.counts is None or (values % 1).any():
            self.counts = None
            return Counter()
        distinct, counts = np.unique(values, return_counts=True)
        return Counter(dict(zip(map("{:.0f}".format, distinct.tolist()), counts.tolist(), strict=True)))


def _number(text: str, decimal: str) -> float:
    """Parse a cell: NaN if it is missing, and infinite if it is no number that can be standardized."""
    try:
        number = read_number(text, decimal, stated=True)
    except ValueError:
        return math.inf
    return math.nan if number is None else float(number)


def _look_for_codes(reader: CsvReader, columns: list[Column], decimal: str) -> None:
    """Find the numeric columns that hold codes such as 007, or one number in two spellings.

    It takes a pass of its own, since reading a column as numbers loses its spellings.
    """
    if not columns:
        return
    seen: dict[int, set[str]] = {column.place: set() for column in columns}
    for cells in reader.cells(texts=list(seen), numbers=()):
        for column in columns:
            texts = cells.texts[column.place]
            column.code = column.code or texts.first_match(_CODE).strip()
            if len(seen[column.place]) <= _MOST_NUMBERS:
                seen[column.place].update(texts.distinct()[0][: _MOST_NUMBERS + 1])
    number = functools.lru_cache(1 << 16)(functools.partial(_number, decimal=decimal))
    for column in columns:
        spellings: dict[float, str] = {}
        for name in sorted({text.strip() for text in seen[column.place]}):
            if not name.isalpha() and math.isfinite(number(name)) and spellings.setdefault(number(name), name) != name:
                column.two_spellings = spellings[number(name)], name
                break
        column.numeric = not column.code


def survey(path: Path, keys: dict[str, Any], names: list[str]) -> tuple[Header, list[Column]]:
    """Read a whole file, and describe each column that has a name of its own. A recipe cannot name the others."""
    header = Header(names, path.name)
    usable = {place: name for place, name in enumerate(names) if name and header.matches(name) == [place]}
    if not usable:
        raise CacheError(f"{path.name}: no column has a name of its own. Rename them in the header.")
    fields: dict[str, FieldSpec] = {name: Text(column=name) for name in usable.values()}
    rows = CsvReader(fields, CsvOptions(csv=path.name, **keys), path.parent).sample()[0][:_SAMPLE_ROWS]
    columns = [Column(name, place, [row[place].strip() for row in rows]) for place, name in usable.items()]
    proven, doubtful = decimal_marks(text for column in columns for text in set(column.sample))
    commas = proven == {","} or (not proven and "," in (doubtful or "") and keys.get("delimiter") == ";")
    decimal: Any = "," if commas else "."
    for column in columns:
        texts = Counter(column.filled)
        # Codes such as 007 are no quantities.
        words = (n for text, n in texts.items() if math.isinf(_number(text, decimal)) or re.match(r"0\d", text))
        column.numeric = sum(words) <= texts.total() // 20 and not column.named_as_id
    reader = CsvReader(fields, CsvOptions(csv=path.name, decimal=decimal, **keys), path.parent)
    _look_for_codes(reader, [column for column in columns if column.numeric], decimal)
    as_text = [column.place for column in columns if not column.numeric]
    as_number = [column.place for column in columns if column.numeric]
    for cells in reader.cells(as_text, as_number):
        for column in columns:
            column.add(cells)
    return header, columns
