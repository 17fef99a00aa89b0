"""A table as a source: its columns are streamed, and the image files that it lists are indexed fields."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from cachecomp.errors import CacheError
from cachecomp.kernels.ops import Ints
from cachecomp.sources.images.field import ImageFiles
from cachecomp.sources.images.readers import ImageDecoder
from cachecomp.sources.keys import digest
from cachecomp.sources.source import Schema, Source, SourceFingerprint, StreamPartition
from cachecomp.sources.table import Table
from cachecomp.sources.table.numbering import Numbering
from cachecomp.sources.table.spec import CsvOptions, FieldSpec, Image, Label, Multilabel
from cachecomp.steps.pipeline import Pipeline
from cachecomp.store.leaf import Leaf
from cachecomp.store.structure import Group, MemberKey, Node


def open_table(
    fields: dict[str, FieldSpec],
    split: CsvOptions,
    fit_on: CsvOptions,
    folder: Path,
    used: Sequence[str] | None,
    followed: Mapping[str, Numbering] | None = None,
) -> Table:
    """Open a split's table with the `used` fields, or with all."""
    # Omitted rather than dropped, so that a pattern such as "*" still leaves their columns alone.
    unused = tuple(name for name in fields if used is not None and name not in used)
    split, fit_on = (msgspec.structs.replace(given, omit=(*given.omit, *unused)) for given in (split, fit_on))
    return Table(fields, split, fit_on, folder, followed)


def class_fields(fields: dict[str, FieldSpec]) -> list[str]:
    """Name the label fields, then the multilabels. The first that a split has gives its `targets` and `classes`."""
    return [name for kind in (Label, Multilabel) for name, field in fields.items() if isinstance(field, kind)]


class TableSource(Source):
    """One split of a CSV file."""

    def __init__(
        self,
        fields: dict[str, FieldSpec],
        split: CsvOptions,
        fit_on: CsvOptions,
        folder: Path,
        sample: Sequence[str] | None,
        followed: Mapping[str, Numbering],
    ) -> None:
        """`sample` names the members of a tuple; without it a sample is a dict.

        The fields in `followed` take their classes from another kind of split.
        """
        self._table = table = open_table(fields, split, fit_on, folder, sample, followed)
        self._fields, self._split, self._sample, self._followed = fields, split, sample, followed
        self._names = [name for name in sample or table.leaves() if name in table.leaves()]
        if not self._names:
            raise CacheError(f"The split of {split.csv} omits every field, so there is nothing to build.")
        self.schema = self._schema()
        self._digests = table.identity() | {"sample_members": digest(sample)}
        indexed = {}
        for name, paths in table.image_paths().items():
            field = fields[name]
            assert isinstance(field, Image)
            indexed[name] = ImageFiles(paths, ImageDecoder(field.mode, field.exif), table.place)
        self.indexed = indexed

    def _schema(self) -> Schema:
        nodes: dict[str, Node] = {}
        leaves: dict[str, Leaf] = {}
        for name, leaf in self._table.leaves().items():
            if isinstance(leaf, dict):  # A tokenizer's ids and mask.
                inner = {f"{name}.{key}": member for key, member in leaf.items()}
                nodes[name] = Group("dict", tuple(inner), tuple(leaf))
                leaves |= inner
            else:
                nodes[name], leaves[name] = name, leaf
        names, members = self._names, tuple(nodes[name] for name in self._names)
        sample = Group("dict", members, tuple(names)) if self._sample is None else Group("tuple", members)
        keys: Sequence[MemberKey] = sample.member_keys
        images = [key for key, name in zip(keys, names, strict=True) if isinstance(self._fields[name], Image)]
        return Schema(sample, [Pipeline((key,), primary=True) for key in images or keys[:1]], leaves)

    def fingerprint(self) -> SourceFingerprint:
        return SourceFingerprint(self._digests)

    def partitions(self) -> Iterator[StreamPartition]:
        return self._table.blocks()

    def estimate(self) -> tuple[int, int]:
        return self._table.estimate()

    def metadata(self) -> dict[str, Any]:
        fitted, labels = self._table.fitted(), class_fields(self._fields)
        targets = next((name for name in labels if name in self._names), None)
        metadata: dict[str, Any] = {"fitted": fitted, "targets": targets}
        if targets is not None and targets in self._followed:
            numbering = self._followed[targets]
            return metadata | {"classes": numbering.classes, "class_to_idx": numbering.pairs()}
        classes = next((fitted[name]["classes"] for name in labels if "classes" in fitted.get(name, {})), None)
        if classes:
            metadata |= {"classes": classes, "class_to_idx": [(name, number) for number, name in enumerate(classes)]}
        return metadata

    def indices(self) -> Iterable[Ints] | None:
        return self._table.indices() if self._split.part or self._split.where else None
