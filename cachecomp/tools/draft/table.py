"""Drafting the recipe for a table, and trying it on the table itself."""

import collections
import contextlib
import os
from pathlib import Path
from typing import Any

import msgspec

from cachecomp.errors import CacheError
from cachecomp.sources.table import Table
from cachecomp.sources.table.header import Header
from cachecomp.sources.table.spec import CsvOptions, FieldSpec
from cachecomp.text import counted
from cachecomp.tools.draft.fields import DraftFields
from cachecomp.tools.draft.folders import FEWEST_TO_SPLIT, PARTS
from cachecomp.tools.draft.outline import outline
from cachecomp.tools.draft.survey import Column, survey
from cachecomp.tools.draft.writer import RecipeWriter, to_yaml

Specs = dict[str, dict[str, Any]]
Parts = dict[str, tuple[float, float]]
_AMBIGUITY_OPTIONS = {"quote": "none", "blank_rows": "skip", "repeated_headers": "skip"}


def draft_table(writer: RecipeWriter, path: Path, label: str | None, encoding: str) -> None:
    """Write the `fields` and `splits` for a CSV file."""
    keys, names = outline(path, encoding)
    header, columns = _survey(path, keys, names)
    fields = DraftFields(writer, path, header, columns, label)
    keys = {"csv": writer.path(path)} | keys
    parts = _choose_parts(writer, fields.specs, keys, columns[0].rows)

    writer.comment(0, "A sample is a dict of these fields. `sample: [a, b]` makes it a tuple of some.")
    writer.put(0, "fields")
    for name, spec in fields.specs.items():
        writer.put(1, name, spec, fields.remarks[name])
    if fields.ids:
        writer.comment(1, f"Left out as ids, which name a row and teach nothing: {to_yaml(fields.ids)}")
    if fields.nameless:
        writer.comment(1, f"Left out for want of a name, as row numbers often are: columns {to_yaml(fields.nameless)}")
    for warning in fields.warnings:
        writer.warn(1, warning)
    if fields.profile:
        fields.profile.describe(writer, 0)
    writer.put(0, "splits")
    remarks = {"csv": f"{counted(columns[0].rows, 'row')}.", "names": "The file has no header."}
    for name in parts or ["train"]:
        writer.put(1, name)
        for key, value in keys.items():
            if key == "names" and name != "train":
                writer.put(2, key, mark="*names")
            else:
                writer.put(2, key, value, remarks.get(key, ""), "&names" if key == "names" and parts else "")
        if parts:
            writer.put(2, "part", list(parts[name]), "A fifth of the rows is held out, chosen by their content.")
        if fields.profile:
            fields.profile.write_steps(writer, 2, training=name == "train")


def _survey(path: Path, keys: dict[str, Any], names: list[str]) -> tuple[Header, list[Column]]:
    """Survey the columns, settling an ambiguous file in either way.

    Only the user can say which is right, and they need a recipe to say it in.
    """
    try:
        return survey(path, keys, names)
    except CacheError as error:
        for key, value in _AMBIGUITY_OPTIONS.items():
            if f"`{key}: {value}`" in str(error):
                with contextlib.suppress(CacheError):
                    return survey(path, keys | {key: value}, names)
        raise


def _choose_parts(writer: RecipeWriter, specs: Specs, keys: dict[str, Any], rows: int) -> Parts:
    """Hold rows out for validation if the table allows it. This may add `classes` to the label's spec."""

    def read(parts: Parts) -> dict[str, dict[str, Any]]:
        fields = msgspec.convert(specs, dict[str, FieldSpec])
        splits = [CsvOptions(**keys, part=part) for part in parts.values()] or [CsvOptions(**keys)]
        tables = [Table(fields, split, splits[0], writer.folder) for split in splits]
        for table in tables:
            collections.deque(table.blocks(), maxlen=0)
            for paths in table.image_paths().values():
                for row, path in enumerate(paths):
                    if not os.path.isfile(path):
                        raise CacheError(f"{table.place(row)}: there is no image {path}. Add it, or remove the row.")
        return tables[0].fitted()

    def can_hold_out() -> bool:
        try:
            return rows >= FEWEST_TO_SPLIT and read(PARTS) is not None
        except CacheError:
            return False

    if can_hold_out():
        return PARTS
    try:
        fitted = read({}).get("label", {})
    except CacheError as error:
        writer.build_error = str(error)
        return PARTS if rows >= FEWEST_TO_SPLIT else {}
    if "classes" in fitted and "values" not in fitted and rows >= FEWEST_TO_SPLIT:
        specs["label"]["classes"] = fitted["classes"]  # A rare class may fall to validation alone.
        if can_hold_out():
            return PARTS
    writer.warnings.append("There is no validation split: the table has too few rows to spare for one.")
    return {}
