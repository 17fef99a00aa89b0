"""Parsing a block of CSV rows into columns, with Arrow's reader. Unlike polars, it still works in a forked process."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute, csv

from cachecomp.sources.table.cells import EXACT_BELOW
from cachecomp.sources.table.csv_blocks import CsvBlock
from cachecomp.sources.table.spelling import MISSING
from cachecomp.sources.table.strings import Strings

Columns = tuple[dict[int, Strings], dict[int, NDArray[np.float64]], dict[int, Strings]]


class ParseError(Exception):
    """Raised when Arrow cannot read a block, or finds another number of rows in it."""


class ArrowCsvParser:
    """Parses the blocks of one pass over a file, on any number of threads.

    `texts` and `numbers` are the columns to read in each way. It learns which of the latter hold only numbers.
    """

    def __init__(self, width: int, decimal: str, texts: Sequence[int], numbers: Sequence[int]) -> None:
        self._names = list(map(str, range(width)))
        self._decimal, self._texts, self._numbers = decimal, texts, numbers
        self._plain = frozenset(numbers) - set(texts)  # Columns with only numbers and missing values so far.
        self._null_values = frozenset({""})  # The spellings of a missing value so far. Each slows Arrow down.
        # What Arrow takes for a finite number, so that a cell means the same whichever way it is read.
        self._numeral = rf"^[ \t]*[+-]?([0-9]+[{decimal}]?[0-9]*|[{decimal}][0-9]+)([eE][+-]?[0-9]+)?[ \t]*$"

    def read(self, csv_block: CsvBlock) -> Columns:
        """Parse a block into the `texts`, `numbers` and `unparsed` of Cells."""
        if plain := self._plain:
            with suppress(ParseError):  # Faster, but one word stops it.
                return self._columns(csv_block, plain)
        texts, numbers, unparsed = self._columns(csv_block, ())
        for column in plain.intersection(unparsed):
            odd, _ = unparsed[column][np.isnan(numbers[column])].distinct()
            if MISSING.issuperset(map(str.lower, odd)):
                self._null_values |= set(odd)
            else:
                self._plain -= {column}
        return texts, numbers, unparsed

    def _columns(self, csv_block: CsvBlock, plain: Collection[int]) -> Columns:
        """Parse the `plain` columns as floats. The others are read as text, and then converted cell by cell."""
        as_text = [*self._texts, *{*self._numbers}.difference(self._texts, plain)]
        batch = self._parse(csv_block, dict.fromkeys(plain, pa.float64()) | dict.fromkeys(as_text, pa.string()))
        strings = {column: Strings(batch.column(index)) for index, column in enumerate(as_text, len(plain))}
        mixed = [column for column in self._numbers if column not in plain]
        cells = pa.concat_arrays([strings[column].array for column in mixed] or [Strings.empty(0).array])
        numbers = dict(zip(mixed, self._cast(cells).reshape(len(mixed), len(batch)), strict=True))
        unparsed = {column: strings[column] for column, values in numbers.items() if np.isnan(values).any()}
        if plain:
            values = np.asarray(batch.select(range(len(plain))).to_tensor(null_to_nan=True, row_major=False)).T
            numbers |= zip(plain, values, strict=True)
            exact = (values.min(axis=1) > -EXACT_BELOW) & (values.max(axis=1) < EXACT_BELOW)
            for index, column in enumerate(plain):
                if not exact[index]:
                    if np.count_nonzero(np.abs(values[index]) < EXACT_BELOW) + batch[index].null_count < len(batch):
                        raise ParseError("the text of a number is needed")
                    unparsed[column] = Strings.empty(len(batch))
        return {column: strings[column] for column in self._texts}, numbers, unparsed

    def _parse(self, csv_block: CsvBlock, types: dict[int, Any]) -> Any:
        """Read the columns in `types` as one record batch, in that order."""
        delimiter, quote = csv_block.dialect.delimiter, csv_block.dialect.quote
        quoted = bool(quote and quote.encode() in csv_block.data)  # Looking out for quotes slows Arrow down.
        named = {str(column): kind for column, kind in (types or {0: pa.string()}).items()}
        try:
            table = csv.read_csv(
                pa.py_buffer(csv_block.data),
                # One block, since Arrow loses half of a quoted CRLF that lies between two.
                csv.ReadOptions(use_threads=False, block_size=len(csv_block.data), column_names=self._names),
                csv.ParseOptions(delimiter=delimiter, quote_char=quoted and quote, newlines_in_values=quoted),
                csv.ConvertOptions(
                    check_utf8=False,
                    column_types=named,
                    include_columns=list(named),
                    null_values=list(self._null_values),
                    decimal_point=self._decimal,
                ),
            )
        except pa.ArrowInvalid as error:
            raise ParseError(str(error).partition("\n")[0]) from error
        if len(table) != len(csv_block.lines):
            raise ParseError(f"found {len(table)} rows of {len(csv_block.lines)}")
        return table.combine_chunks().to_batches()[0]

    def _cast(self, texts: Any) -> NDArray[np.float64]:
        """Convert texts to floats, with NaN for those that are no plain numbers of modest size."""
        found = compute.match_substring_regex(texts, self._numeral)
        numerals = compute.ascii_trim_whitespace(texts.filter(found))
        if self._decimal == ",":
            numerals = compute.replace_substring(numerals, ",", ".")
        values = np.full(len(texts), np.nan)
        values[np.from_dlpack(found.cast(pa.uint8())).view(bool)] = np.from_dlpack(numerals.cast(pa.float64()))
        return np.where(np.abs(values) < EXACT_BELOW, values, np.nan)
