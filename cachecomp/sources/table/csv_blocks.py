"""Cutting a file into blocks of whole, regular rows, each row with its line.

Arrow is fast and refuses a row of the wrong width, but it counts rows rather than lines, and passes over misplaced
quotes. So it gets a chunk as it is only if all quotes wrap cells, and no row is blank or repeats the header. Any
other chunk is first read strictly by the csv module, and written again.
"""

import codecs
import csv
import io
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from cachecomp.errors import CacheError
from cachecomp.sources.table.chunks import MAX_ROW_BYTES, Chunk, TextFile, line_ends
from cachecomp.sources.table.dialect import CsvLayout, Dialect
from cachecomp.sources.table.spelling import BOM, quoted

_SPACE_BYTES = bytes([*range(0x21), *range(0x80, 0xC3), 0xE1, 0xE2, 0xE3])  # Of Unicode's spaces, in UTF-8.

Row = tuple[int, list[str]]  # The line on which it begins, and its cells.


@dataclass(frozen=True, slots=True)
class CsvBlock:
    """Whole rows of CSV text that Arrow can parse as they are."""

    data: bytes
    lines: NDArray[np.int64]  # Where each row begins.
    dialect: Dialect


def csv_blocks(
    file: TextFile, layout: CsvLayout, blank_rows: str | None, chunks: Iterator[Chunk]
) -> Iterator[CsvBlock]:
    """Yield the rows below the header as blocks, without blank rows, titles and repeated headers."""
    body = (rest for whole in chunks if (rest := whole.after(layout.header_line)).count)
    strict_reader = _StrictReader(file, layout, blank_rows)
    for chunk in body:
        while chunk.count:
            if strict_reader.is_needed or (csv_block := _regular_rows(chunk, layout)) is None:
                yield from strict_reader.csv_blocks(chunk, body)
                break
            yield csv_block
            chunk = chunk.after(chunk.first_line + int(np.searchsorted(chunk.ends, len(csv_block.data))) - 1)
            if chunk.count and (more := next(body, None)):  # A row runs on.
                chunk += more
    yield from strict_reader.rest()


def _regular_rows(chunk: Chunk, layout: CsvLayout) -> CsvBlock | None:
    """The fast path: the rows that end in the chunk, unchanged.

    None if there are none, or if any needs `_StrictReader`.
    """
    dialect, data = layout.dialect, chunk.data
    if dialect.spaced or dialect.escape or dialect.delimiter == "\0" or layout.width > len(layout.header.names):
        return None
    if data.startswith(codecs.BOM_UTF8):  # Arrow would drop it from the first text.
        return None
    codes = np.frombuffer(data, np.uint8)
    lasts = np.arange(chunk.count)  # The lines on which rows end.
    if dialect.quote and dialect.quote.encode() in data:
        # Each pair of quotes must wrap a cell or touch the next pair.
        quotes = np.flatnonzero(codes == ord(dialect.quote))
        outside = codes[np.append(quotes[0::2] - 1, quotes[1::2] + 1)]
        lasts = np.flatnonzero(np.searchsorted(quotes, chunk.ends) % 2 == 0)
        if not len(lasts) or outside.tobytes().translate(None, f"{dialect.delimiter}{dialect.quote}\r\n".encode()):
            return None
    bounds = np.append(0, chunk.ends[lasts] + 1)
    if np.diff(bounds).max() > MAX_ROW_BYTES or _may_be_blank(data, bounds[:-1], bounds[1:], dialect):
        return None
    if layout.repeated.may_occur(data, bounds[:-1]):
        return None
    if layout.repeated.titles:  # The header below a title may be in the next chunk.
        last_row = io.StringIO(data[bounds[-2] : bounds[-1]].decode(), newline="")
        if layout.repeated.may_be_title(next(dialect.reader(last_row))):
            return None
    return CsvBlock(data[: bounds[-1]], chunk.first_line + np.append(0, lasts[:-1] + 1), dialect)


def _may_be_blank(data: bytes, starts: NDArray[np.intp], stops: NDArray[np.intp], dialect: Dialect) -> bool:
    """Whether some row has no byte that surely belongs to a cell."""
    doubtful = _SPACE_BYTES + f"{dialect.delimiter}{dialect.quote or ''}".encode()
    is_doubtful = np.isin(np.arange(256), list(doubtful))
    for step in range(4):  # The first bytes settle most rows.
        unsettled = is_doubtful[np.frombuffer(data, np.uint8)[np.minimum(starts + step, stops - 1)]]
        starts, stops = starts[unsettled], stops[unsettled]
    return not all(data[start:stop].lstrip(doubtful) for start, stop in zip(starts, stops, strict=True))


def explain(file: TextFile, layout: CsvLayout, csv_block: CsvBlock, cause: object) -> CacheError:
    """The error for a block that Arrow refused, with the line at fault."""
    if csv_block.dialect is layout.dialect:
        chunk = Chunk(csv_block.data, int(csv_block.lines[0]), line_ends(csv_block.data))
        try:
            strict_reader = _StrictReader(file, layout, "skip")
            list(chain(strict_reader.csv_blocks(chunk, iter(())), strict_reader.rest()))
        except CacheError as error:
            return error
    return CacheError(f"Cannot read {file.name}, lines {csv_block.lines[0]} to {csv_block.lines[-1]}: {cause}")


class _StrictReader:
    """The slow path: reads rows with the csv module, checks them, and writes those with data again."""

    def __init__(self, file: TextFile, layout: CsvLayout, blank_rows: str | None) -> None:
        self.file, self.layout, self.blank_rows = file, layout, blank_rows
        self.gap: int | None = None  # The first blank line of a file with one column.
        self._order: list[int] | None = None  # Where the columns are, below a header that has them in another order.
        self._held: list[Row] = []  # Titles, if a header follows.

    @property
    def is_needed(self) -> bool:
        """Whether the next rows depend on the last, however regular they are."""
        return bool(self.gap or self._order or self._held)

    def csv_blocks(self, first: Chunk, more: Iterator[Chunk]) -> Iterator[CsvBlock]:
        """Yield the rows of `first` as blocks, reading on into `more` until a row ends where a chunk does."""
        start, last = first.first_line, first.first_line + first.count - 1

        def lines() -> Iterator[str]:
            nonlocal last
            yield from first.lines()
            for chunk in more:
                last += chunk.count
                yield from chunk.lines()

        def without_marks() -> Iterator[str]:
            """Yield the lines without a joined file's byte-order mark, which would hide the quote that opens its first
            cell.
            """
            marked = BOM + (self.layout.dialect.quote or BOM)
            for number, line in enumerate(lines(), first.first_line):
                yield line[1:] if number == start and line.startswith(marked) else line

        reader = self.layout.dialect.reader(without_marks(), strict=True)
        while start <= last:
            rows: list[Row] = []
            stop = last
            try:
                for cells in reader:
                    self._take(cells, start, rows)
                    start = first.first_line + reader.line_num
                    if start > stop:
                        break
            except csv.Error as error:
                raise self.file.error(start, _quote_problem(error)) from None
            if rows:
                yield _to_block(rows)

    def rest(self) -> Iterator[CsvBlock]:
        """Yield the rows that were held back as possible titles when the file ended."""
        rows: list[Row] = []
        self._release(len(self._held), rows)
        if rows:
            yield _to_block(rows)

    def _take(self, cells: list[str], line: int, rows: list[Row]) -> None:
        """Adds a row to `rows` if it holds data."""
        repeated = self.layout.repeated
        if not (cells and cells[0].strip()) and not "".join(cells).strip():
            if self._held:
                self._held.append((line, cells))
            elif row := self._row(cells, line):
                rows.append((line, row))
        elif repeated.is_sep_line(cells):
            return
        elif self._is_header(cells, line):
            self._held.clear()
        elif repeated.may_be_title(cells):
            self._held.append((line, cells))
            while sum(bool("".join(held).strip()) for _, held in self._held) > len(repeated.titles):
                self._release(1, rows)
        else:
            if self._held:
                self._release(len(self._held), rows)
            if row := self._row(cells, line):
                rows.append((line, row))

    def _release(self, count: int, rows: list[Row]) -> None:
        """Add the first `count` rows that were held back to `rows`, since no header followed them."""
        for line, cells in self._held[:count]:
            if row := self._row(cells, line):
                rows.append((line, row))
        del self._held[:count]

    def _is_header(self, cells: list[str], line: int) -> bool:
        """Whether a row repeats the header. If it does, the rows below follow its order of columns."""
        repeated = self.layout.repeated
        if not repeated.may_be_header(cells) or repeated.policy == "keep":
            return False
        order = repeated.order(cells)
        if order is None:
            if repeated.is_other_header(cells):
                raise self.file.error(
                    line,
                    f"{quoted(self.layout.dialect.delimiter.join(cells))} looks like the header of a file with other "
                    "columns. Give the joined files the same columns or, if it is data, the split "
                    "`repeated_headers: keep`.",
                )
            return False
        if repeated.policy == "ask" and not cells[0].startswith(BOM):
            raise self.file.error(
                line,
                f"{quoted(self.layout.dialect.delimiter.join(cells))} may repeat the header, or be data. Give the "
                "split `repeated_headers: skip` if files were joined here, or `repeated_headers: keep`.",
            )
        self._order = None if order == sorted(order) else order
        return True

    def _row(self, cells: list[str], line: int) -> list[str] | None:
        """Check a row's width, and return its cells in the first header's order.

        None for a blank row that is skipped.
        """
        width, named = self.layout.width, len(self.layout.header.names)
        if not (cells and cells[0].strip()) and not "".join(cells).strip():
            if width > 1:
                return cells if self.blank_rows == "keep" and len(cells) == width else None
            if cells != [""]:  # That is "", which programs write for an empty cell on its own.
                if self.blank_rows is None:
                    self.gap = self.gap or line
                if self.blank_rows == "keep":
                    return cells[:1] or [""]
                return None
        if self.gap:
            raise self.file.error(
                self.gap,
                "in a file of one column, a blank line is ambiguous. Give the split `blank_rows: keep` if it is an "
                "empty cell, or `blank_rows: skip`.",
            )
        if len(cells) != width or any(cells[named:]):
            delimiter = self.layout.dialect.delimiter
            raise self.file.error(
                line,
                f"the row has {len(cells)} cells, not {min(width, named)}: {quoted(delimiter.join(cells))}. Correct "
                f"it, and put quotes around a cell that holds {delimiter!r} or a line break; or check the split's "
                "`delimiter` and `quote`.",
            )
        if self._order:
            if len(self._order) > len(cells):
                raise self.file.error(line, "the row has fewer cells than the header above it. Correct it.")
            return [cells[place] for place in self._order] + cells[len(self._order) :]
        return cells


def _to_block(rows: list[Row]) -> CsvBlock:
    data = b"".join(_to_csv_line(cells) for _, cells in rows)
    return CsvBlock(data, np.array([line for line, _ in rows]), Dialect(",", '"'))


def _to_csv_line(cells: list[str]) -> bytes:
    """Write a row with every cell in quotes. csv.writer does the same, but looks at each letter twice."""
    if '"' in "".join(cells):
        cells = [cell.replace('"', '""') for cell in cells]
    return ('"' + '","'.join(cells) + '"\n').encode()


def _quote_problem(error: csv.Error) -> str:
    """Reword the csv module's error, with the remedies."""
    if "field limit" in str(error):
        return f"a quote is never closed, or a cell is longer than the limit of {MAX_ROW_BYTES >> 20} MB."
    problem = "is never closed" if "end of data" in str(error) else "is not closed at the end of its cell"
    return (
        f'a quote {problem}. Write a quote inside quotes as "", or give the split `quote: none` if quotes are '
        "ordinary text in this file, or `escape: '\\'` if it writes them as \\\"."
    )
