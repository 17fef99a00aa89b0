"""How a file is laid out: its delimiter, quoting and header."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from cachecomp.errors import CacheError
from cachecomp.sources.table.chunks import MAX_ROW_BYTES, TextFile
from cachecomp.sources.table.header import Header, is_pattern
from cachecomp.sources.table.quoting import quotes_tabbed_cells
from cachecomp.sources.table.repeated_headers import RepeatedHeaders, declared_delimiter
from cachecomp.sources.table.spec import CsvOptions
from cachecomp.sources.table.spelling import NUMERAL, fold

MAX_COLUMNS = 20_000
_HEAD_ROWS = 100
_DELIMITERS = ",\t;|"

Row = tuple[int, list[str]]  # The line on which it ends, and its cells.


@dataclass(frozen=True)
class Dialect:
    """How cells are separated and quoted."""

    delimiter: str
    quote: str | None
    escape: str | None = None
    spaced: bool = False  # A space follows each delimiter.

    def reader(self, lines: Iterable[str], strict: bool = False) -> Any:
        """A `csv.reader` over these lines."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quotechar=self.quote,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            escapechar=self.escape,
            skipinitialspace=self.spaced,
            strict=strict,
        )

    def rows(self, lines: Iterable[str]) -> Iterator[Row]:
        """Yield the rows that are not blank, and stop quietly at an error. The strict reading reports it later."""
        reader = self.reader(lines)
        try:
            yield from ((reader.line_num, cells) for cells in reader if "".join(cells).strip())
        except csv.Error:
            return


@dataclass(frozen=True)
class CsvLayout:
    """All that must be known of a file to read its rows: its dialect, header and width."""

    dialect: Dialect
    header: Header
    header_line: int  # The last line above the rows, or 0 if they begin at once.
    width: int  # Cells in a row. Those that the header does not reach must be empty.
    repeated: RepeatedHeaders


def without_sep_lines(head: list[str]) -> tuple[list[str], str | None]:
    """Blank Excel's `sep=` lines. Returns the lines, and the delimiter that the first of them declares, if any."""
    first = next((line for line in head if line.strip()), "")
    return ["\n" if "=" in line and declared_delimiter(line) else line for line in head], declared_delimiter(first)


def is_used(delimiter: str, head: list[str]) -> bool:
    """Whether a delimiter splits most rows. A `sep=` line can outlive a conversion to another delimiter."""
    rows = list(islice(Dialect(delimiter, '"').rows(head), _HEAD_ROWS))
    return sum(len(cells) > 1 for _, cells in rows) > len(rows) / 2


def find_layout(file: TextFile, head: list[str], options: CsvOptions, wanted: Sequence[str]) -> CsvLayout:
    """Work out a file's layout from `head`, its first lines.

    The header is the first row that holds the `wanted` columns.
    """
    quote = None if options.quote == "none" else (options.quote or '"')
    tabs_first = ".tsv" in Path(file.name.lower()).suffixes
    delimiters = options.delimiter or ("\t" + _DELIMITERS if tabs_first else _DELIMITERS)
    head, declared = without_sep_lines(head)
    if declared and is_used(declared, head):
        if options.delimiter not in (None, declared):
            raise CacheError(
                f"{file.name}: its `sep=` line says {declared!r}, but the split's `delimiter` is "
                f"{options.delimiter!r}. Remove the one that is wrong."
            )
        delimiters = declared
    elif declared and not options.delimiter:
        delimiters = declared + delimiters
    views = {
        delimiter: list(islice(Dialect(delimiter, quote, options.escape, True).rows(head), _HEAD_ROWS))
        for delimiter in delimiters
    }
    if not any(views.values()):
        raise CacheError(f"{file.name} is empty.")
    if options.names is None:
        delimiter, header_line, header = _find_header(file, views, wanted)
    else:
        header = Header(options.names, f"{file.name}, `names`")
        delimiter = _delimiter_for(file, head, views, len(header.names), tabs_first)
        header_line = _line_of_names(views[delimiter], header.names)

    body = [cells for line, cells in views[delimiter] if line > header_line]
    titles = [cells for line, cells in views[delimiter] if line < header_line]
    repeated = RepeatedHeaders(header.names, delimiter, titles, body, options.repeated_headers)
    width = _width(header.names, [cells for cells in body if not repeated.is_repeat(cells)])
    if width > MAX_COLUMNS:
        raise CacheError(
            f"{file.name} has {width:,} columns, and the limit is {MAX_COLUMNS:,}. Load it as an array, and build "
            "from a TensorDataset."
        )
    if delimiter == "\t" and options.quote is None and not quotes_tabbed_cells(file, header_line, width, repeated):
        quote = None
    unspaced = list(islice(Dialect(delimiter, quote, options.escape).rows(head), _HEAD_ROWS))
    spaced = delimiter == " " or (delimiter != "\t" and _is_spaced(unspaced, header_line, width))
    if declared and not header_line:
        header_line = next(number for number, line in enumerate(head) if line.strip())
    return CsvLayout(Dialect(delimiter, quote, options.escape, spaced), header, header_line, width, repeated)


def _find_header(file: TextFile, views: dict[str, list[Row]], wanted: Sequence[str]) -> tuple[str, int, Header]:
    """Find the delimiter and the row that match the `wanted` columns best. Returns the delimiter, the row's line and
    the header.

    `views` holds the first rows as each candidate delimiter splits them.
    """
    found = []
    for delimiter, rows in views.items():
        widest = max((len(cells) for _, cells in rows), default=0)
        for line, cells in rows:
            header = Header(cells, file.place(line))
            hits = sum(bool(header.matches(name)) for name in wanted)
            # A title fills the first cell alone, and so does any row under the wrong delimiter.
            several = any(header.names[1:])
            found.append(((-hits, not several, line, -len(cells)), delimiter, line, header))
            if hits == len(wanted) and (several or widest == 1):
                break
    complete = [entry for entry in found if entry[0][0] == -len(wanted)]
    if not complete:
        header = min(found, key=lambda entry: entry[0])[3]
        advice = " If the file has no header, give `names`; if this split lacks a field, list it under `omit`."
        if len(header.names) == 1:
            advice += " If its columns are separated by another sign, give `delimiter`."
        if "\0" in "".join(header.names):
            advice = " The file holds NUL bytes: is its `encoding` utf-16-le?"
        raise header.lacks(next(name for name in wanted if not header.matches(name)), advice)

    _, delimiter, line, header = min(complete, key=lambda entry: entry[0])
    _, lone_delimiter, lone_line, lone = min(complete, key=lambda entry: (entry[2], entry[0]))
    below = [cells for after, cells in views[lone_delimiter] if lone_line < after]
    if lone_line < line and not all(map(is_pattern, wanted)) and below and len(below[0]) == 1 and len(wanted) == 1:
        delimiter, line, header = lone_delimiter, lone_line, lone  # One column, whose texts mention its name.
    for above, cells in views[delimiter]:
        # One name can be the value of a cell by chance, and the rows above it would be lost.
        if len(wanted) == 1 and above < line and len(cells) == len(header.names) > 1 and all(cells):
            raise Header(cells, file.place(above)).lacks(wanted[0], f" If line {line} is the header, delete this one.")
    _refuse_data(header, wanted, first=line == views[delimiter][0][0])
    return delimiter, line, header


def _line_of_names(rows: list[Row], names: list[str]) -> int:
    """The line of a first row that repeats `names`, titles aside, or 0."""
    for line, cells in rows:
        if list(map(fold, cells)) == list(map(fold, names)):
            return line
        if len(names) == 1 or any(cells[1:]):
            break
    return 0


def _refuse_data(header: Header, wanted: Sequence[str], first: bool) -> None:
    """Raise if the header is really a row of numbers, which can match `*` or [0, 1].

    Numbers are a header only if they come first and count upwards.
    """
    names = [header.names[column] for column in sorted({c for name in wanted for c in header.matches(name)})]
    if all(map(NUMERAL.fullmatch, names)):
        numbers = [float(name.replace(",", ".")) for name in header.names if NUMERAL.fullmatch(name)]
        if not (first and all(a < b for a, b in pairwise(numbers)) and all(n.is_integer() for n in numbers)):
            raise CacheError(f"{header.place} holds numbers, not names. If the file has no header, give `names`.")


def _delimiter_for(file: TextFile, head: list[str], views: dict[str, list[Row]], width: int, tabs_first: bool) -> str:
    """The delimiter that gives most rows `width` cells."""
    if width == 1:
        return next(iter(views))
    if "\t" in views:  # Stray quotes are common here, and swallow lines.
        verbatim = list(islice(Dialect("\t", None).rows(head), _HEAD_ROWS))
        views = {**views, "\t": max(views["\t"], verbatim, key=lambda rows: _share(rows, width))}
    shares = {delimiter: _share(rows, width) for delimiter, rows in views.items()}
    best = [delimiter for delimiter, share in shares.items() if share == max(shares.values())]
    if not shares[best[0]]:
        line, cells = max((rows[0] for rows in views.values() if rows), key=lambda row: len(row[1]))
        raise file.error(line, f"the row has {len(cells)} cells, but `names` lists {width}. Check it, or `delimiter`.")
    if len(best) > 1 and not (tabs_first and best[0] == "\t"):
        raise CacheError(f"{file.name}: both {best[0]!r} and {best[1]!r} give {width} columns. Set `delimiter`.")
    return best[0]


def _share(rows: list[Row], width: int) -> float:
    """The share of rows that have `width` cells, empty ones at the end aside."""
    return sum(len(cells) >= width and not any(cells[width:]) for _, cells in rows) / max(1, len(rows))


def _width(names: list[str], body: list[list[str]]) -> int:
    """The number of cells in a row: the header's, unless only one of it and the rows ends in a delimiter."""
    widths = set(map(len, body))
    if len(widths) == 1:
        width = widths.pop()
        if not any(names[width:]) and not any(any(cells[len(names) :]) for cells in body):
            return width
    return len(names)


def _is_spaced(rows: list[Row], header_line: int, width: int) -> bool:
    """Whether a space follows each delimiter, in the header or in all rows."""

    def spaced(cells: list[str]) -> bool:
        # Past a space and a quote, the cells of this reading cannot be trusted.
        last = next((index for index, cell in enumerate(cells) if cell.startswith(' "')), len(cells))
        return any(cells[1:]) and all(cell[0] == " " for cell in cells[1 : last + 1] if cell)

    if any(line == header_line and spaced(cells) for line, cells in rows):
        return True
    body = [cells for line, cells in rows if line > header_line and any(cells[1:])]
    return bool(body) and (not header_line or width > 2) and all(map(spaced, body))
