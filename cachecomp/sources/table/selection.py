"""Which rows a split takes: `where` and `part`."""

import struct
from collections.abc import Callable
from decimal import Decimal

import numpy as np
import xxhash
from numpy.typing import NDArray

from cachecomp.errors import CacheError, suggest
from cachecomp.sources.table.cells import EXACT_BELOW, Cells
from cachecomp.sources.table.dialect import Layout
from cachecomp.sources.table.spec import CsvOptions, Value
from cachecomp.sources.table.spelling import MISSING, NUMERAL, NUMERAL_STARTS, any_number, fold, key

_LONGEST_WORD = len("-infinity")  # Of those for a number or a missing value.
_TRUTHS = {True: {"true", "yes", "on", "1"}, False: {"false", "no", "off", "0"}}  # YAML reads these words as bools.


class Selection:
    """For one pass over a file."""

    def __init__(self, options: CsvOptions, layout: Layout) -> None:
        self._options, self._header = options, layout.header
        self._where = {
            self._header.find(str(name)): values if isinstance(values, tuple) else (values,)
            for name, values in (options.where or {}).items()
        }
        self._unmet = {column: list(values) for column, values in self._where.items()}
        self._seen: dict[int, set[str]] = {column: set() for column in self._where}
        self.texts = list(self._where)
        self.numbers: list[int] = []
        if options.part_by is not None:
            self.numbers = [self._header.find(str(options.part_by))]
        elif options.part is not None:
            self.numbers = list(range(min(layout.width, len(self._header.names))))

    def apply(self, cells: Cells) -> Cells:
        if not self._where and not self._options.part:
            return cells
        keep = np.ones(len(cells), bool)
        for column in self._where:
            keep &= cells.map(column, self.test(column), bool)
        if self._options.part:
            position = self._positions(cells)
            keep &= (self._options.part[0] <= position) & (position < self._options.part[1])
        return cells[keep]

    def check_met(self, file: str) -> None:
        """A misspelt value would drop its rows without a sign."""
        for column, values in self._unmet.items():
            if values:
                raise CacheError(
                    f"`where` selects no rows for {values[0]!r}: column {self._header.names[column]!r} of {file} never "
                    f"has it. {suggest(values[0], sorted(self._seen[column]))}"
                )

    def test(self, column: int) -> Callable[[str], bool]:
        names = {key(value): value for value in self._where[column] if isinstance(value, str)}
        truths = {word: value for value in self._where[column] if isinstance(value, bool) for word in _TRUTHS[value]}
        numbers = {Decimal(str(value)): value for value in self._where[column] if not isinstance(value, str | bool)}

        def test(text: str) -> bool:
            name = key(text)
            if len(self._seen[column]) < 1000:
                self._seen[column].add(name)
            number = Decimal(name.replace(",", ".")) if numbers and NUMERAL.fullmatch(name) else None
            found: list[Value | None] = [names.get(name), truths.get(name.lower())]
            found.append(None if number is None else numbers.get(number))
            if met := [value for value in found if value is not None]:
                self._unmet[column] = [value for value in self._unmet[column] if value not in met]
            return bool(met)

        return test

    def _positions(self, cells: Cells) -> NDArray[np.float64]:
        """Each row's place in [0, 1), from what its cells mean. Changing this moves users' rows between splits."""
        total = np.zeros(len(cells), np.uint64)
        for column in self.numbers:
            bits = (cells.numbers[column] + 0.0).view(np.uint64)  # The sum is a copy, and makes -0.0 into 0.0.
            present = np.ones(len(cells), bool)
            if column in cells.leftovers:
                rows, hashes = cells.map_leftovers(column, _bits)
                present[rows] = found = hashes != None  # noqa: E711
                bits[rows[found]] = hashes[found]
            salt = xxhash.xxh3_64_intdigest(fold(self._header.names[column]).encode())
            total += _mix(bits ^ np.uint64(salt)) * present
        seed = np.uint64(xxhash.xxh3_64_intdigest(str(self._options.seed).encode()))
        return (_mix(total ^ seed) >> np.uint64(11)) / 2.0**53


def _bits(text: str) -> int | None:
    name = key(text)
    if "\r" in name:
        name = name.replace("\r\n", "\n").replace("\r", "\n")
    if len(name) > _LONGEST_WORD and name[0] not in NUMERAL_STARTS:
        return xxhash.xxh3_64_intdigest(name.encode())
    if name.lower() in MISSING:
        return None
    if (number := any_number(name)) is not None and abs(number) < EXACT_BELOW:
        return int(struct.unpack("<Q", struct.pack("<d", number + 0.0))[0])
    return xxhash.xxh3_64_intdigest(name.encode())


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
