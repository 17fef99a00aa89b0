"""The classes of a split with their numbers, in a form that the splits of other sources can follow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cachecomp.sources.table.vocabulary import Spellings, Vocabulary, integer, name_of


@dataclass(frozen=True)
class Numbering:
    """A mapping from class names to label numbers."""

    numbers: dict[str, int]  # By each class's name, as its source spells it.
    classes: list[Any] | None  # What `cache.classes` lists.
    by_value: bool = False  # Integer labels, which are their own numbers.

    @staticmethod
    def of(classes: Sequence[Any]) -> "Numbering":
        """Number classes by their position in a list."""
        return Numbering({str(name): number for number, name in enumerate(classes)}, list(classes))

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        padded = len(set(map(len, self.numbers))) == 1
        return Vocabulary({name_of(name): number for name, number in self.numbers.items()}, padded=padded)

    @cached_property
    def _has_integer_names(self) -> bool:
        return any(integer(name) is not None for name in self._vocabulary.numbers)

    @cached_property
    def size(self) -> int:
        """One more than the highest number: the width of a multi-hot row."""
        return max(self.numbers.values()) + 1

    def pairs(self) -> list[tuple[str, int]]:
        """What `cache.class_to_idx` holds."""
        return list(self.numbers.items())

    def find(self, name: str, neighbours: Callable[[], Spellings]) -> int | None:
        """The number of a class. `neighbours` gives all names of the split that asks.

        Where no class is named by an integer, an integer is taken for a class's number.
        """
        number = self._vocabulary.find(name_of(name), neighbours)
        value = integer(name_of(name))
        if number is not None or value is None:
            return number
        if self._vocabulary.spellings.alike(name_of(name)) or len(neighbours().alike(name_of(name))) > 1:
            return None
        if self.by_value or (not self._has_integer_names and value < self.size):
            return value
        return None
