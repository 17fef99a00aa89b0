"""Which rows a split takes: `where` and `part`."""

import struct
from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import xxhash
from numpy.typing import NDArray

from cachecomp.errors import CacheError, suggest
from cachecomp.sources.table.cells import EXACT_BELOW, Cells
from cachecomp.sources.table.dialect import CsvLayout
from cachecomp.sources.table.spec import CsvOptions
from cachecomp.sources.table.spelling import MISSING, NUMERAL_STARTS, any_number, fold, key
from cachecomp.sources.table.where import Condition

_LONGEST_WORD = len("-infinity")  # Of those for a number or a missing value.


class RowFilter:
    """Applies a split's `where` and `part` during one pass over a file.

    `texts` and `numbers` are the columns that it needs parsed. `names_in` gives all distinct values of a column.
    """

    def __init__(self, options: CsvOptions, layout: CsvLayout, names_in: Callable[[int], Collection[str]]) -> None:
        self._options, self._header = options, layout.header
        self.where: dict[int, Condition] = {}
        for name, values in (options.where or {}).items():
            column = self._header.find(str(name))
            if column in self.where:
                raise CacheError(
                    f"`where` names the column {self._header.names[column]!r} twice. List its values once."
                )
            self.where[column] = Condition(
                values if isinstance(values, tuple) else (values,), partial(names_in, column)
            )
        self.texts = list(self.where)
        self.numbers: list[int] = []
        if options.part_by is not None:
            self.numbers = [self._header.find(str(options.part_by))]
        elif options.part is not None:
            self.numbers = list(range(min(layout.width, len(self._header.names))))

    def apply(self, cells: Cells) -> Cells:
        """Keep the rows that belong to the split."""
        if not self.where and not self._options.part:
            return cells
        keep = np.ones(len(cells), bool)
        for column, condition in self.where.items():
            keep &= cells.map(column, condition.test, bool)
        if self._options.part:
            position = self._positions(cells)
            keep &= (self._options.part[0] <= position) & (position < self._options.part[1])
        return cells[keep]

    def check_met(self, file: str) -> None:
        """Raise if a value of `where` never occurred, since a misspelt one would drop its rows without a sign."""
        for column, condition in self.where.items():
            if condition.unmet:
                value = next(iter(condition.unmet.values()))
                raise CacheError(
                    f"`where` selects no rows for {value!r}: column {self._header.names[column]!r} of {file} never "
                    f"has it. {suggest(value, sorted(condition.seen))}"
                )

    def _positions(self, cells: Cells) -> NDArray[np.float64]:
        """Hash each row to a place in [0, 1), by what its cells mean.

        Changing this moves users' rows between splits.
        """
        total = np.zeros(len(cells), np.uint64)
        for column in self.numbers:
            bits = (cells.numbers[column] + 0.0).view(np.uint64)  # The sum is a copy, and makes -0.0 into 0.0.
            present = np.ones(len(cells), bool)
            if column in cells.unparsed:
                rows, hashes = cells.map_unparsed(column, _bits)
                present[rows] = found = hashes != None  # noqa: E711
                bits[rows[found]] = hashes[found]
            salt = xxhash.xxh3_64_intdigest(fold(self._header.names[column]).encode())
            total += _mix(bits ^ np.uint64(salt)) * present
        seed = np.uint64(xxhash.xxh3_64_intdigest(str(self._options.seed).encode()))
        return (_mix(total ^ seed) >> np.uint64(11)) / 2.0**53


def _bits(text: str) -> int | None:
    """The 64 bits that stand for a cell in its row's hash: a number's own, or a text's hash. None if it is missing."""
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
