"""A table as a source: its columns stream, and the image files that it lists are row sets."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from cachecomp.errors import CacheError
from cachecomp.sources.files import Decoder
from cachecomp.sources.imagefolder import files_rowset
from cachecomp.sources.source import Source, digest
from cachecomp.sources.table import Table
from cachecomp.sources.table.numbering import Numbering
from cachecomp.sources.table.spec import CsvOptions, FieldSpec, Image, Label, Multilabel
from cachecomp.steps.pipeline import Pipeline
from cachecomp.store.leaf import Leaf
from cachecomp.store.structure import Group, Node


def open_table(
    fields: dict[str, FieldSpec],
    split: CsvOptions,
    fit_on: CsvOptions,
    folder: Path,
    used: Sequence[str] | None,
    followed: Mapping[str, Numbering] | None = None,
) -> Table:
    """A table of the `used` fields, or of all."""
    # Omitted rather than dropped, so that a pattern such as "*" still leaves their columns alone.
    unused = tuple(name for name in fields if used is not None and name not in used)
    split, fit_on = (msgspec.structs.replace(each, omit=(*each.omit, *unused)) for each in (split, fit_on))
    return Table(fields, split, fit_on, folder, followed)


def class_fields(fields: dict[str, FieldSpec]) -> list[str]:
    """The labels, and then the multilabels. The first that a split has gives its `targets` and `classes`."""
    return [name for kind in (Label, Multilabel) for name, field in fields.items() if isinstance(field, kind)]


def from_table(
    fields: dict[str, FieldSpec],
    split: CsvOptions,
    fit_on: CsvOptions,
    folder: Path,
    sample: Sequence[str] | None,
    followed: Mapping[str, Numbering] | None = None,
) -> Source:
    """`sample` names the members of a tuple; without it a sample is a dict."""
    table = open_table(fields, split, fit_on, folder, sample, followed)
    nodes: dict[str, Node] = {}
    leaves: dict[str, Leaf] = {}
    for name, leaf in table.leaves().items():
        nested = {f"{name}.{key}": each for key, each in leaf.items()} if isinstance(leaf, dict) else {name: leaf}
        nodes[name] = Group("dict", tuple(nested), tuple(leaf)) if isinstance(leaf, dict) else name
        leaves |= nested
    names = [name for name in sample or nodes if name in nodes]
    if not names:
        raise CacheError(f"The split of {split.csv} omits every field, so there is nothing to build.")
    members = tuple(nodes[name] for name in names)
    keys: Sequence[Any] = names if sample is None else range(len(names))
    images = {key: name for key, name in zip(keys, names, strict=True) if isinstance(fields[name], Image)}
    source = Source(
        Group("dict", members, tuple(names)) if sample is None else Group("tuple", members),
        [Pipeline((key,), primary=True) for key in images or keys[:1]],
        table.identity() | {"sample_members": digest(sample)},
        columns=table.blocks,
        leaves=leaves,
        estimate=table.estimate,
        facts=lambda: _facts(table, fields, names, followed or {}),
        indices=table.indices if split.part or split.where else None,
    )
    for name, paths in table.image_paths().items():
        field = fields[name]
        assert isinstance(field, Image)
        source.rowsets[name] = files_rowset(paths, Decoder(field.mode, field.exif))
        source.rowsets[name].place = table.place
    return source


def _facts(
    table: Table, fields: dict[str, FieldSpec], names: Sequence[str], followed: Mapping[str, Numbering]
) -> dict[str, Any]:
    fitted = table.fitted()
    labels = class_fields(fields)
    facts: dict[str, Any] = {"fitted": fitted, "targets": next((name for name in labels if name in names), None)}
    if numbering := followed.get(facts["targets"]):
        facts |= {"classes": numbering.classes, "class_to_idx": numbering.pairs()}
    elif classes := next((fitted[name]["classes"] for name in labels if "classes" in fitted.get(name, {})), None):
        facts |= {"classes": classes, "class_to_idx": [(each, number) for number, each in enumerate(classes)]}
    return facts
