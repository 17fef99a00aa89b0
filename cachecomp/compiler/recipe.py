"""A recipe file: checked as a whole, then turned into a source for each split."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
import numpy as np

from cachecomp.compiler.document import YamlDocument
from cachecomp.compiler.plan import OnError, Options
from cachecomp.compiler.recipe_classes import Classes
from cachecomp.compiler.recipe_steps import imported, pipeline
from cachecomp.errors import CacheError, suggest
from cachecomp.sources import imagefolder
from cachecomp.sources.dataset import from_dataset
from cachecomp.sources.files import Decoder
from cachecomp.sources.source import Source, digest
from cachecomp.sources.table import Table
from cachecomp.sources.table.spec import CsvOptions, FieldSpec
from cachecomp.sources.tabular import from_table, open_table
from cachecomp.steps.restore import torchvision_classes
from cachecomp.store.location import Location, location, within
from cachecomp.store.manifest import Compression, Format

_COMMON = {"transforms", "max_short_side", "on_error", "version"}
_KEYS = {
    "imagefolder": {"part", "seed", "omit", "mode", "exif"},
    "images": {"part", "seed", "mode", "exif"},
    "csv": {*CsvOptions.__struct_fields__, "sample"},
    "dataset": {"args"},
}
_FIELD_TYPES = {kind.__name__.lower(): kind for kind in get_args(FieldSpec)}


class Split(CsvOptions, frozen=True, kw_only=True):
    imagefolder: str | None = None
    images: str | None = None
    dataset: str | None = None
    args: dict[str, Any] = {}
    transforms: Any = None
    sample: tuple[str, ...] | None = None
    max_short_side: Annotated[int, msgspec.Meta(ge=1)] | None = None
    on_error: OnError = "raise"
    mode: Literal["RGB", "L", "RGBA", "I;16", "F"] = "RGB"
    exif: bool = False
    version: str | None = None


class _Top(msgspec.Struct, frozen=True, kw_only=True):
    output: Annotated[str, msgspec.Meta(min_length=1)]
    splits: Annotated[dict[str, Any], msgspec.Meta(min_length=1)]
    format: Format = "npy"
    compression: Compression | None = None
    fields: dict[str, Any] = {}
    sample: tuple[str, ...] | None = None
    fit_on: str | None = None


class Recipe:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._document = document = YamlDocument(Path(path).expanduser())
        self._top = top = document.convert(document.data, _Top, ())
        self.folder = document.path.absolute().parent
        self.output = location(top.output, self.folder.resolve())
        self.fields = {name: self._field(name, data) for name, data in top.fields.items()}
        self.splits = {name: self._split(name, data) for name, data in top.splits.items()}
        self._steps = {
            name: pipeline(document, ("splits", name, "transforms"), split.transforms or [])
            for name, split in self.splits.items()
        }
        if top.compression and top.format != "zarr":
            raise document.error(("compression",), "only Zarr is compressed: add `format: zarr`")
        if top.fit_on is not None and top.fit_on not in self.splits:
            raise document.error(("fit_on",), f"there is no split {top.fit_on!r}. {suggest(top.fit_on, self.splits)}")
        if (top.fields or top.sample) and not any(split.csv for split in self.splits.values()):
            raise document.error(("fields" if top.fields else "sample",), "this goes with a `csv` split")
        self.fit_on = top.fit_on
        self._classes = Classes(self)
        self._peeked: dict[str, Any] = {}

    def location(self, name: str) -> Location:
        return within(self.output, name)

    def error(self, name: str, message: str) -> CacheError:
        """An error that points to a split."""
        return self._document.error(("splits", name), message)

    def root(self, name: str) -> Path:
        """The folder of a split of images."""
        split = self.splits[name]
        text = os.path.expanduser(split.imagefolder or split.images or "")
        return Path(os.path.normpath(self.folder.resolve() / text))

    def sample(self, name: str) -> tuple[str, ...] | None:
        return self.splits[name].sample or self._top.sample

    def table(self, name: str, fields: Sequence[str]) -> Table:
        """Some fields of a split's table."""
        return open_table(self.fields, self.splits[name], self._fit_table, self.folder.resolve(), fields)

    def _field(self, name: str, data: Any) -> FieldSpec:
        kind = data.get("type") if isinstance(data, dict) else None
        if not isinstance(kind, str) or kind not in _FIELD_TYPES:
            problem = "it lacks a `type`" if kind is None else f"unknown type {kind!r}"
            raise self._document.error(("fields", name, "type"), f"{problem}. {suggest(kind, _FIELD_TYPES)}")
        field: FieldSpec = self._document.convert(data, _FIELD_TYPES[kind], ("fields", name))
        return field

    def _split(self, name: str, data: Any) -> Split:
        error, place = self._document.error, ("splits", name)
        if not re.fullmatch(r"\w[\w .+-]*", name):
            raise error(place, "a split's name becomes a folder's: use letters, digits, '-' and '_'")
        split = self._document.convert(data, Split, place)
        kinds = [kind for kind in _KEYS if getattr(split, kind) is not None]
        if len(kinds) != 1:
            raise error(place, f"a split needs exactly one of {', '.join(_KEYS)}")
        for key in data.keys() - _COMMON - _KEYS[kinds[0]] - {kinds[0]}:
            raise error((*place, key), f"`{key}` does not go with `{kinds[0]}`")
        if split.csv and not self.fields:
            raise error(
                (*place, "csv"), "a table needs `fields` at the top of the recipe; `cachecomp init` writes them"
            )
        members = self.fields if split.csv else ["label"]
        for key, names in (("omit", split.omit), ("sample", split.sample or (self._top.sample if split.csv else ()))):
            for each in [each for each in names or () if each not in members]:
                where = (*place, key) if key in data else (key,)
                raise error(where, f"there is no field {each!r}. {suggest(each, members)}")
        has_image = any(
            type(field).__name__ == "Image" for each, field in self.fields.items() if each not in split.omit
        )
        for key in [key for key in ("transforms", "max_short_side") if split.csv and data.get(key) and not has_image]:
            raise error((*place, key), f"`{key}` is for image fields, and this table has none")
        return split

    @property
    def _fit_table(self) -> Split:
        """The table that vocabularies and statistics come from."""
        tables = [each for each, split in self.splits.items() if split.csv]
        chosen = next((each for each in (self._top.fit_on, "train") if each in tables), None)
        if chosen is None and len(tables) > 1:
            return Split()  # A field that needs fitting then asks for `fit_on`.
        return self.splits[chosen or tables[0]]

    def options(self, name: str, base: Options) -> Options:
        split, steps = self.splits[name], self._steps[name]
        return dataclasses.replace(
            base,
            transform=torchvision_classes("v2")["Compose"](steps) if steps else None,
            format=self._top.format,
            compression=self._top.compression,
            max_short_side=split.max_short_side,
            on_error=split.on_error,
            version=split.version,
            try_live_steps=True,
        )

    def source(self, name: str, split_transforms: bool = True) -> Source:
        split = self.splits[name]
        if split.dataset:
            self._classes.check_dataset(name)
            return from_dataset(self.dataset(name), split.version, split_transforms)
        if split.csv:
            followed = self._classes.of_table(name)
            return from_table(self.fields, split, self._fit_table, self.folder.resolve(), self.sample(name), followed)
        try:
            return self._folder(name, split)
        except CacheError as error:
            raise self.error(name, str(error)) from None

    def peek_dataset(self, name: str) -> Any:
        """A split's dataset, for a look at its attributes. `dataset` gives the same one next, as making it is slow."""
        self._peeked[name] = self.dataset(name)
        return self._peeked[name]

    def dataset(self, name: str) -> Any:
        if name in self._peeked:
            return self._peeked.pop(name)
        split, place = self.splits[name], ("splits", name, "dataset")
        factory = imported(self._document, place, split.dataset or "")
        try:
            return factory(**split.args) if callable(factory) else factory
        except Exception as error:
            raise self._document.error(place, f"{split.dataset} failed: {error!r}") from error

    def _folder(self, name: str, split: Split) -> Source:
        root = self.root(name)
        if split.imagefolder and isinstance(self.output, Path) and self.output.is_relative_to(root):
            raise CacheError(f"The output lies within {root}, where it would count as a class. Put it elsewhere")
        folders = imagefolder.classes_in(root) if split.imagefolder else []
        whole = imagefolder.Listing.of(root, folders or None)
        if folders and (split.omit or self._classes.is_fit_folder(name)):
            for number in sorted(set(range(len(folders))) - set(whole.labels)):
                raise CacheError(f"{root / folders[number]} holds no images, yet would count as a class. Remove it")
        listing = whole.part(root, split.part, split.seed) if split.part else whole
        load = Decoder(split.mode, split.exif)
        if not folders or split.omit:
            source = imagefolder.unlabelled(listing, load)
        else:
            numbers, facts = self._classes.of_folder(name, folders)
            listing = dataclasses.replace(listing, labels=[numbers[label] for label in listing.labels])
            source = imagefolder.labelled(listing, load, facts)
        if split.part:
            taken = set(listing.paths)
            indices = np.flatnonzero([path in taken for path in whole.paths])
            source.indices = lambda: [indices]
            source.identity["source_indices"] = digest(indices.tobytes())  # Files of other parts shift them.
        return source
