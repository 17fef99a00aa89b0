"""What a cell's text means: a number, nothing, or a name."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from functools import cache

BOM = "\ufeff"
MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "\\n"})
NUMERAL = re.compile(r"[+-]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][+-]?[0-9]{1,9})?")
NUMERAL_STARTS = "0123456789+-.,"
INTEGER = re.compile(r"[+-]?[0-9]{1,19}")
_WORDS = {
    "true": "1",
    "false": "0",
    "inf": "inf",
    "+inf": "inf",
    "-inf": "-inf",
    "infinity": "inf",
    "-infinity": "-inf",
}
_ONE_GROUP = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")  # 1,234 is a thousand, or little more than one.
_WHOLE_WITH_POINT = re.compile(r"(-?[0-9]+)\.0+")


def key(text: object) -> str:
    """Normalise a text, removing the differences that saving a file brings: padding, split accents, 3.0 for 3."""
    name = unicodedata.normalize("NFC", str(text).strip())
    return whole[1] if name.endswith("0") and (whole := _WHOLE_WITH_POINT.fullmatch(name)) else name


def fold(text: object) -> str:
    """Normalise a name, so that its case and spacing do not count."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).casefold().split())


def quoted(text: str) -> str:
    """A cell's text for a message: in quotes, and shortened if it is long."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


@cache
def _grouped(decimal: str) -> re.Pattern[str]:
    """The pattern of a number with thousands separators, under this decimal mark."""
    marks = ("." if decimal == "," else ",") + " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
    return re.compile(rf"[+-]?[1-9][0-9]{{0,2}}([{marks}])[0-9]{{3}}(?:\1[0-9]{{3}})*(?:[{decimal}][0-9]+)?")


def read_number(text: str, decimal: str, stated: bool) -> Decimal | None:
    """Parse a cell exactly. Returns None if it is missing, and raises a ValueError if it is no number or ambiguous.

    `stated` says that the recipe chose the `decimal` mark.
    """
    text = text.strip().lower().replace("\N{MINUS SIGN}", "-")
    other = "." if decimal == "," else ","
    if other not in text and NUMERAL.fullmatch(text):
        return Decimal(text.replace(",", "."))
    if text in MISSING:
        return None
    if text in _WORDS:
        return Decimal(_WORDS[text])
    if grouped := _grouped(decimal).fullmatch(text):
        if stated or not (_ONE_GROUP.fullmatch(text) or (grouped[1] == " " and decimal not in text)):
            return Decimal(text.replace(grouped[1], "").replace(",", "."))
        raise ValueError(
            f"is ambiguous: {grouped[1]!r} may or may not separate thousands. "
            'Give the split its decimal mark: `decimal: "."` or `decimal: ","`.'
        )
    if NUMERAL.fullmatch(text) or _grouped(other).fullmatch(text):
        raise ValueError(
            f"has {other!r} as its decimal mark, but the file is read with {decimal!r}. "
            f'Correct the cell, or give the split `decimal: "{other}"`.'
        )
    raise ValueError("is not a number. Correct the cell, or leave it empty if it is missing.")


def any_number(text: str) -> float | None:
    """Parse a cell under whichever decimal mark fits, taking a lone mark for the decimal one.

    None if it is no number.
    """
    if text.lower() in _WORDS:
        return float(_WORDS[text.lower()])
    if text[:1] not in NUMERAL_STARTS:
        return None
    if NUMERAL.fullmatch(text):
        return float(text.replace(",", "."))
    for decimal in ".,":
        if grouped := _grouped(decimal).fullmatch(text):
            return float(text.replace(grouped[1], "").replace(",", "."))
    return None


def decimal_marks(cells: Iterable[str]) -> tuple[set[str], str | None]:
    """The decimal marks that these cells prove, and a cell that can be read both ways."""
    proven, doubtful = set(), None
    for cell in map(str.strip, cells):
        if "." not in cell and "," not in cell:
            continue
        if _ONE_GROUP.fullmatch(cell):
            doubtful = doubtful or cell
        elif NUMERAL.fullmatch(cell):
            proven.add("," if "," in cell else ".")
        else:
            proven.update(mark for mark in ".," if _grouped(mark).fullmatch(cell))
    return proven, doubtful
