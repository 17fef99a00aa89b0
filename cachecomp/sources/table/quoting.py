"""Whether the quotes in a tab-separated file wrap its cells or belong to its texts. Both kinds are common."""

import re
from collections import Counter

from cachecomp.sources.table.chunks import TextFile
from cachecomp.sources.table.repeated_headers import RepeatedHeaders
from cachecomp.sources.table.spelling import BOM, quoted

_WRAPPED = re.compile(r'"(?:[^"]++|"")*+"')


def quotes_tabbed_cells(file: TextFile, header_line: int, width: int, repeated: RepeatedHeaders) -> bool:
    """Whether the quotes in a tab-separated file wrap its cells. Raises if that is ambiguous.

    It looks at the whole file, since one line anywhere can decide it.
    """
    rows = 0
    stray = doubled = False
    wrapped: Counter[int] = Counter()
    with_comma = 0
    example: tuple[int, str] | None = None
    for chunk in file.chunks():
        if b'"' not in chunk.data:
            rows += chunk.after(header_line).count
            continue
        for number, line in enumerate(chunk.lines(), chunk.first_line):
            rows += number > header_line and not line.isspace()
            if number < header_line or '"' not in line:
                continue
            cells = line.removeprefix(BOM).rstrip("\r\n").split("\t")
            if repeated.is_sep_line(cells):
                continue
            if number == header_line or (repeated.order(cells) is not None and repeated.policy == "skip"):
                if any(map(_WRAPPED.fullmatch, cells)):
                    return True
                continue
            if len(cells) != width:
                return True  # Quotes hold a tab or a line break.
            for column, cell in enumerate(cells):
                if _WRAPPED.fullmatch(cell):
                    wrapped[column] += 1
                    doubled |= '"' in cell[1:-1]
                    with_comma += "," in cell
                    example = example or (number, cell)
                elif '"' in cell:
                    stray = True  # No program that quotes would have written this, unless the cell runs on.
                    if width == 1 and cell[0] == '"' and _WRAPPED.fullmatch(cell + '"'):
                        raise file.error(number, _doubt(cell))
    if stray or example is None:
        return False
    if doubled or max(wrapped.values()) == rows:
        return True
    # Spreadsheets quote the cells that hold a comma, and other programs all texts.
    if with_comma == wrapped.total() or max(wrapped.values()) > rows / 2:
        raise file.error(example[0], _doubt(example[1]))
    return False


def _doubt(cell: str) -> str:
    return (
        f"it is ambiguous whether the quotes of {quoted(cell)} belong to the text. Give the split `quote: none` if "
        "they do, or `quote: '\"'` if they only wrap it."
    )
