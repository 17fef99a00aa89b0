"""From the names and patterns of a recipe to the columns of a file."""

import fnmatch
from collections import defaultdict
from collections.abc import Collection, Sequence

from cachecomp.errors import CacheError, suggest
from cachecomp.sources.table.spec import FieldSpec, Name
from cachecomp.sources.table.spelling import fold, key


def asked(spec: FieldSpec) -> list[str]:
    """The column names and patterns that a field asks for."""
    columns: str | tuple[Name, ...] | None = getattr(spec, "columns", None)
    if columns is None:
        return [str(spec.column)]
    return [columns] if isinstance(columns, str) else list(map(str, columns))


def is_pattern(name: str) -> bool:
    """Whether a name has shell wildcards."""
    return any(sign in name for sign in "*?[")


class Header:
    """A file's column names, looked up whatever their case and padding."""

    def __init__(self, cells: Sequence[Name], place: str) -> None:
        self.names = [str(cell).strip() for cell in cells]
        self.place = place
        self._folded: dict[str, list[int]] = defaultdict(list)
        for column, name in enumerate(self.names):
            if name:
                self._folded[fold(name)].append(column)

    def spells(self, name: str) -> bool:
        """Whether a column has this name, taken literally and not as a pattern."""
        return fold(name) in self._folded

    def matches(self, name: str) -> list[int]:
        """The columns of that name, or failing that, those that match it as a pattern.

        Case counts only where it tells columns apart.
        """
        if alike := self._folded.get(fold(name)):
            return [column for column in alike if key(self.names[column]) == key(name)] or alike
        if not is_pattern(name):
            return []
        return sorted(column for fit in fnmatch.filter(self._folded, fold(name)) for column in self._folded[fit])

    def find(self, name: str) -> int:
        """The one column of that name. Raises if there is none, or several."""
        columns = self.matches(name) if self.spells(name) else []
        if not columns:
            raise self.lacks(name)
        if len(columns) > 1:
            raise CacheError(
                f"{self.place}: columns {columns[0] + 1} and {columns[1] + 1} are both called {name!r}. Rename one."
            )
        return columns[0]

    def expand(self, name: str, taken: Collection[str]) -> list[str]:
        """The file's names for a name or a pattern. A pattern passes over the names in `taken`."""
        if self.spells(name):
            return [self.names[self.find(name)]]
        passed = {column for other in taken if self.spells(other) for column in self.matches(other)}
        if names := [self.names[column] for column in self.matches(name) if column not in passed]:
            return names
        raise self.lacks(name)

    def lacks(self, name: str, advice: str = "") -> CacheError:
        """The error for a column that is not there."""
        hint = suggest(name, [known[:60] for known in self.names if known])
        return CacheError(f"{self.place}: there is no column {name!r}. {hint}{advice}")
