"""A table's delimiter and column names, when no recipe says what to look for."""

from collections import Counter
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from torchvision.datasets.folder import IMG_EXTENSIONS

from cachecomp.errors import CacheError
from cachecomp.sources.table.dialect import Dialect, is_used, without_sep_lines
from cachecomp.sources.table.reader import CsvReader
from cachecomp.sources.table.repeated_headers import RepeatedHeaders
from cachecomp.sources.table.spec import CsvOptions
from cachecomp.sources.table.spelling import INTEGER, MISSING, NUMERAL

Rows = list[list[str]]
_ROWS = 200
_DELIMITERS = "\t;|,"  # Where several fit, the earlier is less likely to be part of a text or a number.


def outline(path: Path, encoding: str) -> tuple[dict[str, Any], list[str]]:
    """Guess how a file is laid out. Returns the keys that a split needs to read it, and the names of its columns."""
    try:
        options = CsvOptions(csv=path.name, encoding=encoding)
    except ValueError as error:
        raise CacheError(f"{error}.") from None
    try:
        head = CsvReader({}, options, path.parent).head.lines()
    except CacheError as error:
        if "`encoding`" not in str(error):
            raise
        raise CacheError(f"{error} `cachecomp init` takes it as --encoding; for images, name their folder.") from None
    delimiter, rows = _delimited(*without_sep_lines(head))
    if not rows:
        raise CacheError(f"{path.name} is empty.")
    if "\0" in "".join(rows[0]):
        raise CacheError(f"{path.name} holds NUL bytes, so it is no table in {encoding}. Try --encoding utf-16-le.")
    width = _usual_width(rows)[0]
    # A title fills the first cell alone. A header may lack, or have, a closing delimiter that the rows do not share.
    fitting = (n for n, row in enumerate(rows) if len(row) >= width - 1 and (any(row[1:]) or width == 1))
    top = next(fitting, 0)
    first, *body = rows[top:]
    repeated = RepeatedHeaders(first, delimiter, rows[:top], body)
    body = [row for row in body if repeated.holds_data(row) and not repeated.may_be_title(row)]
    keys: dict[str, Any] = {} if encoding == "utf-8" else {"encoding": encoding}
    if _is_header([cell.strip() for cell in first], [row for row in body if len(row) == width]):
        return keys | ({} if delimiter == "," else {"delimiter": delimiter}), [cell.strip() for cell in first]
    names = [f"column_{number + 1}" for number in range(width)]
    return keys | {"delimiter": delimiter, "names": names}, names


def _delimited(head: list[str], declared: str | None) -> tuple[str, Rows]:
    """Choose the delimiter that splits the first lines most evenly. Returns it with those rows."""

    def read(delimiter: str, quote: str | None = '"') -> Rows:
        return [cells for _, cells in islice(Dialect(delimiter, quote, spaced=True).rows(head), _ROWS)]

    if declared and (is_used(declared, head) or not any(is_used(each, head) for each in _DELIMITERS)):
        return declared, read(declared)
    views = [(delimiter, read(delimiter)) for delimiter in _DELIMITERS]
    views.insert(1, ("\t", read("\t", None)))  # Stray quotes swallow lines.
    if several := [view for view in views if _usual_width(view[1])[0] > 1]:
        return max(several, key=lambda view: _usual_width(view[1])[1])
    spaced = read(" ")
    width, share = _usual_width(spaced)
    if width > 1 and share == 1 and all(NUMERAL.fullmatch(row[-1]) for row in spaced[1:]):
        return " ", spaced
    return max(reversed(views), key=lambda view: _usual_width(view[1])[1])


def _usual_width(rows: Rows) -> tuple[int, float]:
    """The commonest number of cells, and the share of rows that have it."""
    width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
    return width, count / max(1, len(rows))


def _is_header(first: list[str], body: Rows) -> bool:
    """Whether the first row looks like names, judged by how it differs from the rows below."""
    if not body:
        return not any(map(NUMERAL.fullmatch, first))
    columns = [
        [cell.strip() for cell in cells if cell.strip().lower() not in MISSING] for cells in zip(*body, strict=True)
    ]
    pairs = [(cell, below) for cell, below in zip(first, columns, strict=False) if cell.lower() not in MISSING]
    over_numbers = [cell for cell, below in pairs if below and all(map(NUMERAL.fullmatch, below))]
    if not all(map(NUMERAL.fullmatch, over_numbers)):
        return True
    if len(over_numbers) > 2 and all(map(INTEGER.fullmatch, over_numbers)):  # Years, or pandas' 0, 1, 2, ...
        return all(int(after) == int(before) + 1 for before, after in pairwise(over_numbers))
    is_file = any(cell.lower().endswith(IMG_EXTENSIONS) for cell in first)
    return not (over_numbers or is_file or any(below.count(cell) > 1 for cell, below in pairs))
