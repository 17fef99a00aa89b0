"""Which cells the values of a `where` stand for."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from decimal import Decimal

from cachecomp.sources.table.spec import Value
from cachecomp.sources.table.spelling import NUMERAL, quoted
from cachecomp.sources.table.vocabulary import name_of

_TRUTHS = {True: {"true", "yes", "on", "1"}, False: {"false", "no", "off", "0"}}  # YAML reads these words as bools.
_PADDED = re.compile(r"\+|-?0[0-9]")
_MOST_SUGGESTIONS = 1000


def _number(name: str) -> Decimal | None:
    return Decimal(name.replace(",", ".")) if NUMERAL.fullmatch(name) else None


class Condition:
    """The values that `where` allows in one column. `names` gives all that the column holds, and may take a pass."""

    def __init__(self, values: Sequence[Value], names: Callable[[], Collection[str]]) -> None:
        self._names = names
        self._spelled = {name_of(value): value for value in values if not isinstance(value, bool)}
        self._truths = {word: value for value in values if isinstance(value, bool) for word in _TRUTHS[value]}
        self._by_number: dict[Decimal | None, list[Value]] = defaultdict(list)
        for name, value in self._spelled.items():
            self._by_number[_number(name)].append(value)
        self._by_number.pop(None, None)
        self._spellings: dict[Decimal | None, list[str]] | None = None
        self.unmet = {repr(value): value for value in values}  # By repr, since True == 1.
        self.seen: set[str] = set()

    def test(self, text: str) -> bool:
        """Whether a cell has one of the values. Those that occur are struck from `unmet`."""
        name = name_of(text)
        if len(self.seen) < _MOST_SUGGESTIONS:
            self.seen.add(name)
        met: list[Value] = []
        if name in self._spelled:
            met.append(self._spelled[name])
        elif self._by_number:
            met += [value for value in self._by_number.get(_number(name), ()) if self._stands_for(value, name)]
        if (word := re.sub(r"\.0+$", "", name.lower())) in self._truths:
            met.append(self._truths[word])
        for value in met:
            self.unmet.pop(repr(value), None)
        return bool(met)

    def _stands_for(self, value: Value, name: str) -> bool:
        """Whether a value takes a cell that spells its number otherwise: only if the column has no better one."""
        spelled = name_of(value)
        padded = bool(_PADDED.match(name) or _PADDED.match(spelled))
        if padded and isinstance(value, str):
            return False
        others = [other for other in self._spellings_of(name) if other != name]
        if not others:
            return True
        if spelled in others and (padded or isinstance(value, str)):
            return False
        raise ValueError(
            f"and {quoted(others[0])} may be one value or two codes, and `where` asks for {value!r}. List each "
            "spelling that it should take, in quotes."
        )

    def _spellings_of(self, name: str) -> list[str]:
        """All spellings that the column has of this number."""
        if self._spellings is None:
            self._spellings = defaultdict(list)
            for spelling in sorted(self._names()):
                self._spellings[_number(spelling)].append(spelling)
        return self._spellings[_number(name)]
