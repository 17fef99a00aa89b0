"""From a table's columns to the fields of its recipe."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from cachecomp.errors import CacheError
from cachecomp.sources.table.header import Header
from cachecomp.sources.table.spelling import fold
from cachecomp.sources.table.vocabulary import name_of
from cachecomp.tools.draft.image_profile import ImageProfile
from cachecomp.tools.draft.survey import Column
from cachecomp.tools.draft.table_images import find_files, names_images, pixel_columns
from cachecomp.tools.draft.writer import RecipeWriter, to_yaml

_LABEL_NAMES = ("label", "labels", "target", "class", "y", "outcome", "diagnosis", "sentiment", "species", "category")
_FEWEST_TO_JUDGE = 20  # With fewer rows, every column looks like an id.
_MOST_GUESSED_CLASSES = 100
_MOST_LISTED_COLUMNS = 12
_LONG_TEXT = 60


class DraftFields:
    """Guesses a recipe's fields from a table's surveyed columns.

    The results are `specs` with a comment column in `remarks`, the `ids` and `nameless` columns that are left out,
    `warnings` for the user, and the `profile` of any images.
    """

    def __init__(
        self, writer: RecipeWriter, table: Path, header: Header, columns: list[Column], label: str | None
    ) -> None:
        self.specs: dict[str, dict[str, Any]] = {}
        self.remarks: dict[str, str] = {}
        self.ids: list[str] = []
        self.warnings: list[str] = []
        self.profile: ImageProfile | None = None
        self._writer, self._table, self._header = writer, table, header
        named = {column.place for column in columns}
        if shared := sorted({name for place, name in enumerate(header.names) if name and place not in named}):
            self.warnings.append(f"Left out, as several columns have the same name: {to_yaml(shared)}")
        self.nameless = [place + 1 for place, name in enumerate(header.names) if not name]

        asked = None
        if label is not None:
            place = header.find(label)
            asked = next((column for column in columns if column.place == place), None)
        pixels: list[Column] = []
        if found := pixel_columns([column for column in columns if column is not asked]):
            pixels, shape, self.profile = found
        taken = {column.place for column in pixels}
        columns = [column for column in columns if column.place not in taken]
        self._label = asked or self._guess_label(columns)
        if pixels:
            self._add("image", {"type": "image", "columns": self._listed(pixels), "shape": shape})
        kinds = defaultdict(list)
        for column in columns:
            kinds[self._kind(column)].append(column)
        for column in kinds["file"] + kinds["id"]:
            self._add_files(column)
        self._add_numbers(kinds["number"])
        self._add_categories(kinds["category"])
        for column in kinds["text"]:
            remark = "For token ids, add `tokenizer` and `max_length`."
            self._add(column.name, {"type": "text", "column": column.name}, remark)
        if self._label:
            self._add_label(self._label)
        quantities = list(kinds["number"])
        if self._label and "target" in self.specs:
            quantities.append(self._label)
        self._warn_of_codes(quantities, columns)
        if not self.specs:
            raise CacheError(" ".join([f"{table.name} has no column to train on, ids aside.", *self.warnings]))

    def _warn_of_codes(self, quantities: list[Column], columns: list[Column]) -> None:
        """Warn of columns where it is unclear whether numbers are quantities or codes."""
        for column in columns:
            if column.code:
                self.warnings.append(
                    f"The column {to_yaml(column.name)} is not read as numbers, since {to_yaml(column.code)} looks "
                    "like a code. For quantities, use `type: number`."
                )
        spelt_twice = [column for column in quantities if column.two_spellings]
        for column in spelt_twice[:_MOST_LISTED_COLUMNS]:
            self.warnings.append(
                f"The column {to_yaml(column.name)} is read as quantities, so "
                f"{to_yaml(list(column.two_spellings or ()))} are the same. If they are codes, use "
                "`type: category` or `type: label`."
            )
        if more := [column.name for column in spelt_twice[_MOST_LISTED_COLUMNS:]]:
            self.warnings.append(f"These columns, too, spell a number in two ways: {to_yaml(more)}")

    def _add(self, name: str, spec: dict[str, Any], remark: str = "") -> None:
        """Add a field, under this name if it is a plain and unused one, and else under a name like it."""
        if not re.fullmatch(r"[A-Za-z]\w{0,40}", name, re.ASCII) or (name == "label" and spec["type"] == "text"):
            name = spec["type"]
        unused, number = name, 1
        while unused in self.specs:
            number += 1
            unused = f"{name}_{number}"
        self.specs[unused] = spec
        self.remarks[unused] = remark

    def _guess_label(self, columns: list[Column]) -> Column | None:
        """Pick a column with a name such as "label", or failing that the last or first if it has few values."""
        usable = [
            column
            for column in columns
            if column.filled and (column.numeric or not _is_prose(column) or not column.varied)
        ]
        for name in _LABEL_NAMES:
            for column in usable:
                if fold(column.name) in (name, f"{name}_id", f"{name}_name") and not names_images(column):
                    return column
        plain = [column for column in columns if not column.named_as_id]
        ends = plain[-1:] + plain[:1] if len(self._header.names) > 1 else []
        for column in ends:
            few = 2 <= len(column.counts or ()) <= _MOST_GUESSED_CLASSES and not column.varied
            if few and not column.missing and not column.stray and (not column.numeric or column.high < 1000):
                self.warnings.append(
                    f"The label is a guess: {to_yaml(column.name)}. `init --label COLUMN` picks another."
                )
                return column
        self.warnings.append("No column looks like a label. `init --label COLUMN` names one.")
        return None

    def _kind(self, column: Column) -> str:
        """Classify a column as "label", "file", "id", "number", "text", "category" or "none"."""
        many = column.rows >= _FEWEST_TO_JUDGE
        if column is self._label:
            return "label"
        if column.missing == column.rows:
            return self._leave_out(column, "it is empty")
        if column.stray:
            return self._leave_out(column, f"it seemed to be numeric, but {column.stray}")
        if names_images(column):
            return "file"
        if many and self._label and _is_redundant(column, self._label):
            return self._leave_out(column, "it only repeats the label")
        if column.numeric:
            return "id" if many and column.counts_rows and not column.missing else "number"
        if _is_prose(column) and (column.varied or max(map(len, column.filled)) > _LONG_TEXT):
            return "id" if column.named_as_id else "text"
        return "id" if column.varied and (many or column.named_as_id) else "category"

    def _leave_out(self, column: Column, reason: str) -> str:
        self.warnings.append(f"The column {to_yaml(column.name)} is left out: {reason}.")
        return "none"

    def _add_files(self, column: Column) -> None:
        """Add an image field if the column names files near the table.

        Otherwise keep the names as text, or drop them as ids.
        """
        spec = {"type": "image", "column": column.name}
        if found := find_files(column, self._table):
            root, suffix, paths = found
            profile = ImageProfile.of_files(paths)
            self.profile = self.profile or profile
            spec["root"] = self._writer.path(root)
            if suffix:
                spec["suffix"] = suffix
            if self.profile.mode != "RGB":
                spec["mode"] = self.profile.mode
            self._add("image", spec)
        elif names_images(column):
            self._add("file", spec | {"type": "text"})
            self.warnings.append(
                f"The images that {to_yaml(column.name)} names, such as {to_yaml(column.filled[0])}, are not near "
                "the table, so only their names are stored. For the images, use "
                f"{to_yaml(spec | {'root': 'FOLDER'})}."
            )
        else:
            self.ids.append(column.name)

    def _add_numbers(self, columns: list[Column]) -> None:
        if columns:
            missing_spellings = {"missing": "median"} if any(column.missing for column in columns) else {}
            spec = {"type": "number", "columns": self._listed(columns), **missing_spellings, "standardize": True}
            self._add("numbers", spec, "One float32 vector, with the training split's statistics.")

    def _add_categories(self, columns: list[Column]) -> None:
        if columns:
            # "None" is more often an answer than the lack of one.
            missing_spellings = sorted(
                {gap for column in columns for gap in column.missing_spellings if gap.lower() not in ("", "none")}
            )
            spec = {
                "type": "category",
                "columns": [column.name for column in columns],
                **({"missing": missing_spellings} if missing_spellings else {}),
            }
            self._add("categories", spec, "A code for each column; 0 is missing or unseen.")

    def _add_label(self, column: Column) -> None:
        if column.numeric and (column.counts is None or (column.varied and column.high > _MOST_GUESSED_CLASSES)):
            self._add(
                "target", {"type": "number", "column": column.name}, "A quantity. For classes, use `type: label`."
            )
        else:
            self._add("label", {"type": "label", "column": column.name})

    def _listed(self, columns: list[Column]) -> str | list[str]:
        """The `columns` of a field: their names, or a pattern in place of a long list if one fits just these."""
        names = [column.name for column in columns]
        pattern = re.sub(r"\d+", "*", names[0])
        if len(names) <= _MOST_LISTED_COLUMNS or "*" not in pattern or "[" in pattern or self._header.spells(pattern):
            return names
        fitting = self._header.matches(pattern)
        if self._label and self._label.counts and not self._label.varied:  # Patterns pass over a `label` field.
            fitting = [place for place in fitting if place != self._label.place]
        return pattern if fitting == [column.place for column in columns] else names


def _is_prose(column: Column) -> bool:
    """Whether most cells have several words, or a long run in a script that puts no spaces between them."""
    filled = column.filled
    return sum(len(text.split()) > 1 or (not text.isascii() and len(text) > 8) for text in filled) > len(filled) / 2


def _is_redundant(column: Column, label: Column) -> bool:
    """Whether a column's values correspond one to one with the label's, and so would give it away."""
    if column.varied or not column.counts or sorted(column.counts.values()) != sorted((label.counts or {}).values()):
        return False
    pairs = set(zip(map(name_of, column.sample), map(name_of, label.sample), strict=True))
    return 1 < len(pairs) == len({own for own, _ in pairs}) == len({other for _, other in pairs})
