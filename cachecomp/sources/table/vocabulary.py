"""When two spellings are one class. Saving a file can turn 3 into 3.0, yet 250 and 250.0 can be two diagnoses."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal

from cachecomp.sources.table.spelling import BOM, INTEGER, MISSING, NUMERAL, quoted

_FLOAT_FORM = re.compile(r"(-?[0-9]+)(\.0+|,00?)|-?[0-9]\.[0-9]+[eE]\+[0-9]{1,2}")
_DIGIT = re.compile("[0-9]")


def name_of(text: object) -> str:
    """The class or category that a cell names: its text without padding, split accents or a byte-order mark."""
    name = unicodedata.normalize("NFC", str(text).removeprefix(BOM).strip())
    return "0.0" if name == "-0.0" else name  # Rounding leaves it.


def plain(name: str) -> str:
    """A whole number without the float form that a program saved it in: 3 for 3.0, 3,0 and 3.000e+00."""
    if not (found := _FLOAT_FORM.fullmatch(name)):
        return name
    if found[1]:
        return found[1]
    number = Decimal(name)
    return str(int(number)) if number == int(number) else name


def integer(name: str) -> int | None:
    """The value of a name that spells an integer in any way."""
    digits = plain(name)
    return int(digits) if INTEGER.fullmatch(digits) else None


def _meaning(name: str) -> int | str:
    value = integer(name)
    return plain(name) if value is None else value


def _float_form(name: str) -> str:
    """How a whole number was saved as a float, such as ".0" or "e". Empty for any other name."""
    found = _FLOAT_FORM.fullmatch(name)
    if not found or plain(name) == name:
        return ""
    return found[2] or "e"


class Spellings:
    """The names in a column or a vocabulary, and what they show of how it is written."""

    def __init__(self, names: Iterable[str]) -> None:
        self._alike: dict[int | str, list[str]] = defaultdict(list)
        for name in names:
            if name.lower() not in MISSING:
                self._alike[_meaning(name)].append(name)
        duplicates = [alike for alike in self._alike.values() if len(alike) > 1]
        self.mixed: list[str] = []  # Such as 3 and 3.0 among integers, which may be one class or two.
        if duplicates and all(isinstance(meaning, int) for meaning in self._alike):
            forms = {_float_form(name) for alike in self._alike.values() for name in alike}
            if len(forms) == 2 and "" in forms:
                self.mixed = next(
                    (sorted(alike) for alike in duplicates if len(set(map(plain, alike))) < len(alike)), []
                )
        words = (word for word in self._alike if isinstance(word, str) and not NUMERAL.fullmatch(word))
        self.are_codes = bool(duplicates) or any(
            map(_DIGIT.search, words)
        )  # Every character counts, as in E11 and 250.0.

    def alike(self, name: str) -> list[str]:
        """The names that spell the same number as this one."""
        return self._alike.get(_meaning(name), [])

    def shown(self, name: str) -> str:
        """The name under which a class is listed."""
        return name if self.are_codes else plain(name)


def two_spellings(other: str, remedy: str = "") -> str:
    """The message for a cell that may or may not mean `other`."""
    return f"may be {quoted(other)} saved in another form, or a code of its own. Spell one class in one way{remedy}."


class Vocabulary:
    """Finds the number of a class by its spelling in another file.

    If the recipe `listed` integers, then 3 and 3.0 are one class. `padded` names, such as those of folders
    that are meant to sort, also answer to their values.
    """

    def __init__(self, numbers: Mapping[str, int], listed: bool = False, padded: bool = False) -> None:
        self.numbers = dict(numbers)
        self.spellings = Spellings(numbers)
        self._listed, self._padded = listed, padded

    def find(self, name: str, column: Callable[[], Spellings]) -> int | None:
        """Look up a class's number. Returns None for an unknown class, and raises a ValueError for a doubtful one.

        `column` gives all names in the column that `name` is from.
        """
        if name in self.numbers:
            return self.numbers[name]
        alike = self.spellings.alike(name)
        if not alike or not any(self._may_be_saved_as(known, name) for known in alike):
            return None
        if column().mixed and self._listed and not self.spellings.are_codes:
            return self.numbers[alike[0]]
        if column().mixed:
            raise ValueError(two_spellings(alike[0]))
        if column().are_codes:
            return None
        if self.spellings.are_codes:
            raise ValueError(two_spellings(alike[0]))
        return self.numbers[alike[0]]

    def _may_be_saved_as(self, known: str, name: str) -> bool:
        """Whether saving a file could have turned the name `known` into `name`."""
        if plain(known) != plain(name) and not (self._padded and plain(name) == str(integer(known))):
            return False
        first, second = _float_form(known), _float_form(name)
        return not (first.startswith(".") and second.startswith(".") and first != second)  # 250.0 and 250.00
