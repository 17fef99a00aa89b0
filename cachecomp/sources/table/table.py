"""One split of a table, as the build sees it."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from cachecomp import tuning
from cachecomp.errors import CacheError, suggest
from cachecomp.sources.table.cells import Cells
from cachecomp.sources.table.fields.categories import CategoryField
from cachecomp.sources.table.fields.field import SPELLINGS, Fitted, TableField
from cachecomp.sources.table.fields.labels import ClassField, LabelField, MultilabelField
from cachecomp.sources.table.fields.numbers import NumberField, PixelField
from cachecomp.sources.table.fields.texts import TextField, TokenField, Tokenizer
from cachecomp.sources.table.header import asked, is_pattern
from cachecomp.sources.table.numbering import Numbering
from cachecomp.sources.table.reader import CsvReader
from cachecomp.sources.table.spec import Category, CsvOptions, FieldSpec, Image, Label, Multilabel, Number, Text
from cachecomp.store.block import Block
from cachecomp.store.leaf import Leaf

_READER_VERSION = 2  # Raise it when the same file and recipe come to give other rows.
_REMEMBERED_FITS = 64
_fits: dict[str, Fitted] = {}  # By all that a fit depends on, so that the splits of a recipe share it.


class Table:
    """One split of a CSV file as fields of arrays.

    Statistics, vocabularies and the columns of patterns come from `fit_on`, which may be `split` itself. The fields in
    `followed` take their classes from there instead.
    """

    def __init__(
        self,
        fields: dict[str, FieldSpec],
        split: CsvOptions,
        fit_on: CsvOptions,
        folder: Path,
        followed: Mapping[str, Numbering] | None = None,
    ) -> None:
        self._followed = dict(followed or {})
        self._folder = Path(folder).absolute()
        self._reader = CsvReader(fields, split, self._folder)
        self._fit_reader = self._reader if split == fit_on else CsvReader(fields, fit_on, self._folder)
        self._tokenizers = {
            name: Tokenizer(spec.tokenizer, self._folder)
            for name, spec in self._reader.fields.items()
            if isinstance(spec, Text) and spec.tokenizer is not None
        }
        self._lines: NDArray[np.int64] | None = None

    def identity(self) -> dict[str, str]:
        """A digest of each thing that the result depends on."""
        identity = {
            "table_file": self._reader.digest,
            "table_fields": _digest(self._specs, self._pattern_names),
            "table_options": _digest(_settings(self._reader.options)),
            "table_reader": _digest(_READER_VERSION),
        }
        if self._learning and self._fit_reader is not self._reader:
            identity["fit_split"] = self._fit_digest()
        if self._followed:
            identity["fit_classes"] = _digest(
                {name: (numbering.numbers, numbering.classes) for name, numbering in self._followed.items()}
            )
        if self._tokenizers:
            identity["tokenizer"] = _digest({name: found.digest() for name, found in self._tokenizers.items()})
        return identity

    def leaves(self) -> dict[str, Leaf | dict[str, Leaf]]:
        """The kind and dtype of each field. Tokenised text has two members."""
        return {name: _leaf(spec) for name, spec in self._specs.items()}

    def fitted(self) -> dict[str, dict[str, Any]]:
        """The statistics and vocabularies of each field that has any, as JSON data."""
        return {
            name: {key: copy.deepcopy(value) for key, value in fitted.items() if key != SPELLINGS}
            for name, fitted in self._fitted.items()
            if fitted
        }

    def numbering(self, name: str) -> Numbering:
        """The classes of a label or multilabel field."""
        return self._class_field(name).numbering(self._fitted[name])

    def class_names(self, name: str) -> set[str]:
        """The classes that this file names in a label or multilabel field. It takes a pass."""
        return self._class_field(name).own_names

    def _class_field(self, name: str) -> ClassField:
        field = self._fields[name]
        assert isinstance(field, ClassField)
        return field

    def indices(self) -> Iterator[NDArray[np.int64]]:
        """Yield the number of each row among the rows of the file, in blocks."""
        return self._reader.indices()

    def image_paths(self) -> dict[str, list[str]]:
        """Absolute paths, in the order of the rows, for each image field with a column of paths."""
        specs = {name: spec for name, spec in self._specs.items() if isinstance(spec, Image) and _has_paths(spec)}
        paths: dict[str, list[str]] = {name: [] for name in specs}
        if specs:
            columns = {name: self._reader.layout.header.find(str(spec.column)) for name, spec in specs.items()}
            lines = []
            for cells in self._reader.cells(columns.values(), ()):
                lines.append(cells.lines)
                for name, spec in specs.items():
                    root = os.fspath(self._folder / Path(spec.root).expanduser())
                    paths[name] += cells.map(columns[name], partial(_image_path, root, spec.suffix)).tolist()
            self._lines = np.concatenate(lines)
        return paths

    def place(self, row: int) -> str:
        """Where a row of the split begins, such as "train.csv, line 17"."""
        if self._lines is None:
            self._lines = np.concatenate([cells.lines for cells in self._reader.cells((), ())])
        return self._reader.file.place(int(self._lines[row]))

    def estimate(self) -> tuple[int, int]:
        """Estimate the number of rows, and the bytes that `blocks` yields, from the start of the file."""
        fields = self._fields.values()
        sample, scale = self._reader.sample()
        size = 0
        for field in fields:
            texts = [row[field.columns[0]] for row in sample]
            fitted = field.given()
            if isinstance(field, MultilabelField) and not fitted:
                fitted = {"classes": {tag for text in texts for tag in field.names_in(text)}}
            size += field.row_bytes(fitted) * len(sample) or sum(len(text.encode()) for text in texts)
        return round(len(sample) * scale), round(size * scale)

    def blocks(self) -> Iterator[dict[str, Block]]:
        """Yield the rows in file order, as a block for each field. Images with a column of paths are left out."""
        if not (fields := self._fields):
            return
        fitted = self._fitted
        step = max(
            1, tuning.TABLE_BLOCK_BYTES // max(1, sum(field.row_bytes(fitted[name]) for name, field in fields.items()))
        )
        for cells in _read(self._reader, fields.values()):
            for start in range(0, len(cells), step):
                some = cells if len(cells) <= step else cells[start : start + step]
                yield {
                    key: block
                    for name, field in fields.items()
                    for key, block in field.blocks(some, fitted[name]).items()
                }

    @cached_property
    def _specs(self) -> dict[str, FieldSpec]:
        """The fields that this split has, after `omit`."""
        known = self._reader.all_fields
        for name in self._reader.options.omit:
            if name not in known:
                raise CacheError(f"`omit` names {name!r}, which is not a field. {suggest(name, known)}")
        if not self._reader.fields:
            raise CacheError(f"The split of {self._reader.file.name} has no fields. Check `fields` and `omit`.")
        return self._reader.fields

    @cached_property
    def _learning(self) -> list[str]:
        """The fields that need a pass over the fit split."""
        names = [name for name, spec in self._specs.items() if _learns(spec) and name not in self._followed]
        for name in names:
            if not self._fit_reader.options.csv or name not in self._fit_reader.fields:
                raise CacheError(f"Field {name!r} is fitted on a split that lacks it. Name another with `fit_on`.")
        return names

    @cached_property
    def _pattern_names(self) -> dict[str, list[str]]:
        """What patterns mean in the fit split, since this file may order its columns otherwise."""
        shared = self._fit_reader.fields if self._fit_reader.options.csv else {}
        return {
            name: (self._fit_reader if name in shared else self._reader).names(name)
            for name, spec in self._specs.items()
            if spec.column is None and any(map(is_pattern, asked(spec)))
        }

    @cached_property
    def _fields(self) -> dict[str, TableField]:
        """The fields that are made from cells, bound to this file's columns."""
        names = {name: self._pattern_names.get(name) or self._reader.names(name) for name in self._specs}
        return {
            name: self._bind(name, self._reader, names[name])
            for name, spec in self._specs.items()
            if not _has_paths(spec)
        }

    def _bind(self, name: str, reader: CsvReader, names: list[str]) -> TableField:
        """Create the TableField that reads a field from these columns of a reader's file."""
        bound = name, [reader.layout.header.find(column) for column in names], names
        match spec := self._specs[name]:
            case Number():
                return NumberField(*bound, spec)
            case Label():
                return LabelField(*bound, spec, reader.texts_in, self._followed.get(name))
            case Multilabel():
                return MultilabelField(*bound, spec, reader.texts_in, self._followed.get(name))
            case Category():
                return CategoryField(*bound, spec, reader.texts_in)
            case Image():
                return PixelField(*bound, spec)
            case Text():
                if spec.max_length:
                    return TokenField(*bound, self._tokenizers[name], spec.max_length)
                return TextField(*bound)

    def _fit_digest(self) -> str:
        return _digest(self._fit_reader.digest, _settings(self._fit_reader.options))

    @cached_property
    def _fitted(self) -> dict[str, Fitted]:
        """What each field has learnt. All fields that need it share one pass over the fit split."""
        fitted = {name: field.given() for name, field in self._fields.items()}
        reader = self._fit_reader
        keys = {name: _digest(self._fit_digest(), reader.all_fields, name) for name in self._learning}
        fitted |= {name: _fits[key] for name, key in keys.items() if key in _fits}
        if fields := {name: self._bind(name, reader, reader.names(name)) for name in keys if keys[name] not in _fits}:
            fits = {name: field.fit() for name, field in fields.items()}
            for cells in _read(reader, fields.values()):
                for fit in fits.values():
                    fit.add(cells)
            for name, fit in fits.items():
                fitted[name] = _fits[keys[name]] = fit.result()
            for key in list(_fits)[: -max(_REMEMBERED_FITS, len(keys))]:
                del _fits[key]
        return fitted


def _read(reader: CsvReader, fields: Iterable[TableField]) -> Iterator[Cells]:
    """Make one pass over a file, parsing the columns of these fields."""
    texts: list[int] = []
    numbers: list[int] = []
    for field in fields:
        if field.numeric:
            numbers += field.columns
        else:
            texts += field.columns
    return reader.cells(texts, numbers)


def _learns(spec: FieldSpec) -> bool:
    """Whether a field takes statistics or a vocabulary from the fit split."""
    if isinstance(spec, Number):
        return spec.standardize or spec.missing in ("mean", "median")
    return isinstance(spec, Category) or (isinstance(spec, Label | Multilabel) and spec.classes is None)


def _has_paths(spec: FieldSpec) -> bool:
    return isinstance(spec, Image) and spec.column is not None


def _leaf(spec: FieldSpec) -> Leaf | dict[str, Leaf]:
    match spec:
        case Number():
            return Leaf("tensor", spec.dtype)
        case Label():
            return Leaf("number", "int64")
        case Multilabel():
            return Leaf("tensor", "float32")
        case Category():
            return Leaf("tensor", "int64")
        case Image():
            return Leaf("pil", "uint8")
        case Text():
            tokens = Leaf("tensor", "int64")
            return {"input_ids": tokens, "attention_mask": tokens} if spec.max_length else Leaf("text", "uint8")


def _image_path(root: str, suffix: str, text: str) -> str:
    if not (path := text.strip().replace("\\", "/")) or "\0" in path:
        raise ValueError("names no image. Fill it in, or remove the row.")
    return os.path.join(root, path if path.lower().endswith(suffix.lower()) else path + suffix)


def _settings(options: CsvOptions) -> dict[str, Any]:
    """The options that decide which rows a file gives. Of its name, only the suffixes count."""
    settings = {name: getattr(options, name) for name in CsvOptions.__struct_fields__}
    return settings | {"csv": Path(options.csv or "").suffixes}


def _digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(parts))
