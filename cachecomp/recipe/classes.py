"""One number for each class in all of a recipe's splits, whatever their sources."""

import contextlib
import operator
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

from cachecomp.errors import CacheError, suggest
from cachecomp.recipe.recipe import Recipe
from cachecomp.sources.images.listing import classes_in
from cachecomp.sources.table.numbering import Numbering
from cachecomp.sources.table.spelling import fold
from cachecomp.sources.table.vocabulary import Spellings, integer, name_of
from cachecomp.sources.tabular import class_fields
from cachecomp.sources.wrapping import class_metadata, nested


class ClassNumbers:
    """Folders and tables take the fit split's numbers. A dataset's, or a field's `classes`, must agree with them."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._own: dict[str, list[Numbering]] = {}
        self._fixed: dict[str, Numbering] = {}  # Of the other splits that cannot be renumbered.

    @cached_property
    def fit_split(self) -> str | None:
        """The split that `fit_on` names, else `train`, else the first; of those that name their classes."""
        splits = self._recipe.splits
        for name in (self._recipe.fit_on, "train", *splits):
            if name not in splits:
                continue
            if self._fields(name) if splits[name].csv else self._numberings(name):
                return name
        return None

    @cached_property
    def _fit_split_of_folders(self) -> str:
        """The first folder, where the folders are about other things than a fit split of another kind."""
        assert self.fit_split is not None
        splits = self._recipe.splits
        if splits[self.fit_split].imagefolder:
            return self.fit_split
        folders = [name for name, split in splits.items() if split.imagefolder]
        names = {label for name in folders if not splits[name].omit for label in self._numberings(name)[0].numbers}
        numbering = self._nearest(self.fit_split, names)
        if _are_related(numbering, names):
            return self.fit_split
        first = "train" if "train" in folders else folders[0]
        if numbering.by_value and len(self._numberings(first)[0].numbers) != numbering.size:
            return self.fit_split  # Integers may stand for these folders, but not in their sorted order.
        return first

    def is_fit_folder(self, name: str) -> bool:
        """Whether a split reads the folder that numbers the classes."""
        fit_split = self._fit_split_of_folders
        is_folder = self._recipe.splits[fit_split].imagefolder is not None
        return is_folder and self._recipe.root(fit_split) == self._recipe.root(name)

    def of_folder(self, name: str, folders: list[str]) -> tuple[list[int], dict[str, Any]]:
        """The number of each class folder, and the split's `classes` and `class_to_idx`."""
        recipe, fit_split = self._recipe, self._fit_split_of_folders
        numbering = self._nearest(fit_split, folders)
        if recipe.splits[fit_split].imagefolder:
            numbers = [numbering.numbers.get(folder) for folder in folders]
        else:
            numbers = _folder_numbers(numbering, folders)
        for folder, number in zip(folders, numbers, strict=True):
            if number is None:
                raise CacheError(
                    f"{recipe.root(name)} has the class {folder!r}, which the split {fit_split!r} lacks. Add it "
                    f"there, or rename or remove it here. {suggest(folder, numbering.numbers)}"
                )
        found = [number for number in numbers if number is not None]
        if numbering.by_value:
            pairs = [(each, number) for number, each in enumerate(numbering.classes or ())]
            return found, {"classes": numbering.classes, "class_to_idx": pairs} if pairs else {}
        return found, {"classes": numbering.classes, "class_to_idx": numbering.pairs()}

    def of_table(self, name: str) -> dict[str, Numbering]:
        """The field of a table that takes its classes from a folder or a dataset, if there is one."""
        if not self._fields(name) or not self.fit_split or self._recipe.splits[self.fit_split].csv:
            return {}
        (numbering,) = self._numberings(self.fit_split)
        if (field := self._following_field) not in self._fields(name):
            return {}
        assert field is not None
        if getattr(self._recipe.fields[field], "classes", None) is None:
            return {field: numbering}
        own = self._recipe.table(name, [field]).numbering(field)
        self._check(name, own, f"List the `classes` of {field!r} in that order, or remove them")
        return {}

    @cached_property
    def _following_field(self) -> str | None:
        """The field that is about the classes of a fit split that is no table."""
        assert self.fit_split is not None
        (numbering,) = self._numberings(self.fit_split)
        names: dict[str, set[str]] = {}
        for name, split in self._recipe.splits.items():
            if not split.csv:
                continue
            for field in self._fields(name):
                listed = getattr(self._recipe.fields[field], "classes", None)
                found = map(str, listed) if listed else self._recipe.table(name, [field]).class_names(field)
                names.setdefault(field, set()).update(found)
        field = max(names, key=lambda each: _shared(numbering, names[each]))
        return field if _are_related(numbering, names[field]) else None

    def check_dataset(self, name: str) -> None:
        """Refuse a dataset whose own numbers differ from those of the other splits."""
        if len(self._recipe.splits) > 1 and self.fit_split != name:
            for own in self._numberings(name):
                self._check(name, own, "Give the dataset the same `class_to_idx`, or name it under `fit_on`")

    def _check(self, name: str, own: Numbering, remedy: str) -> None:
        """Refuse a numbering that cannot be changed, if it conflicts with the fit split or another such one."""
        assert self.fit_split is not None
        others = {self.fit_split: self._nearest(self.fit_split, own.numbers), **self._fixed}
        for other, theirs in others.items():
            if conflict := next(_conflicts(own, theirs), None):
                class_name, number, problem = conflict
                raise self._recipe.error(
                    name,
                    f"the class {class_name!r} has the number {number} here, but in the split {other!r} {problem}. "
                    f"{remedy}",
                )
        self._fixed[name] = own

    def _fields(self, name: str) -> list[str]:
        """The label and multilabel fields that a table split has."""
        sample = self._recipe.sample(name)
        fields = [field for field in class_fields(self._recipe.fields) if field not in self._recipe.splits[name].omit]
        return [field for field in fields if sample is None or field in sample]

    def _nearest(self, name: str, classes: Collection[str]) -> Numbering:
        """Of a table's several label fields, the one that is about these classes."""
        return max(self._numberings(name), key=lambda numbering: _shared(numbering, classes))

    def _numberings(self, name: str) -> list[Numbering]:
        """The classes as a split would number them by itself."""
        if name not in self._own:
            recipe, split = self._recipe, self._recipe.splits[name]
            if split.imagefolder:
                self._own[name] = [Numbering.of(classes_in(recipe.root(name)))]
            elif split.csv:
                table = recipe.table(name, self._fields(name))
                self._own[name] = list(map(table.numbering, self._fields(name)))
            elif split.dataset:
                self._own[name] = _of_dataset(recipe.peek_dataset(name))
            else:
                assert split.images, "a kind of source must say which classes it has"
                self._own[name] = []
        return self._own[name]


def _meaning(name: str) -> int | str:
    """A class without the slips that would make it look like another."""
    value = integer(name_of(name))
    return fold(name) if value is None else value


def _shared(numbering: Numbering, names: Collection[str]) -> int:
    """Count the names that the numbering has too, however they are spelled."""
    return len(set(map(_meaning, numbering.numbers)).intersection(map(_meaning, names)))


def _are_related(numbering: Numbering, names: Collection[str]) -> bool:
    """Whether the names share a class with the numbering, or may be its numbers."""
    return _shared(numbering, names) > 0 or all(isinstance(_meaning(name), int) for name in names)


def _folder_numbers(numbering: Numbering, folders: list[str]) -> list[int | None]:
    """Look each class folder up in a table's or a dataset's numbering."""
    spellings = Spellings(map(name_of, folders))
    padded = len(set(map(len, folders))) == 1 and not spellings.are_codes  # To make them sort, as 00 to 42.
    numbers = []
    for folder in folders:
        try:
            number = numbering.find(folder, lambda: spellings)
            if number is None and padded and integer(folder) is not None:
                number = numbering.find(str(integer(folder)), lambda: spellings)
        except ValueError as problem:
            raise CacheError(f"The class folder {folder!r} {problem}") from None
        numbers.append(number)
    return numbers


def _conflicts(own: Numbering, theirs: Numbering) -> Iterator[tuple[str, int, str]]:
    """Classes with two numbers, and then numbers with two classes. Unrelated sets of classes have neither."""
    alike = {_meaning(name): number for name, number in theirs.numbers.items()}
    shared: dict[str, int] = {}
    for name in own.numbers:
        value = integer(name_of(name)) if theirs.by_value else None
        if (number := theirs.numbers.get(name, alike.get(_meaning(name), value))) is not None:
            shared[name] = number
    for name, number in shared.items():
        if number != own.numbers[name]:
            yield name, own.numbers[name], f"it has the number {number}"
    names = {number: name for name, number in theirs.numbers.items()}
    for name, number in own.numbers.items():
        if shared and name not in shared and number in names:
            yield name, number, f"that is the number of {names[number]!r}"


def _of_dataset(dataset: Any) -> list[Numbering]:
    """The numbering of a dataset that names its classes, after its `target_transform`."""
    metadata = class_metadata(dataset)
    classes = metadata.get("classes")
    numbers = {str(name): number for name, number in metadata.get("class_to_idx", ())}
    numbers = numbers or Numbering.of(classes or ()).numbers
    if not numbers:
        return []
    transforms = (getattr(part, "target_transform", None) for part in nested(dataset))
    if transform := next(filter(None, transforms), None):
        with contextlib.suppress(Exception):  # It may give other things than numbers.
            numbers = {name: operator.index(transform(number)) for name, number in numbers.items()}
            classes = None
    names = {number: name for name, number in numbers.items()}
    if classes is None and sorted(names) == list(range(len(names))):
        classes = [names[number] for number in range(len(names))]
    return [Numbering(numbers, classes)]
