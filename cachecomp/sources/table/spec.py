"""What a recipe says about a table: its fields, and the keys of a split that concern the file."""

import math
from typing import Literal

import msgspec

from cachecomp.sources.table.vocabulary import name_of

Name = str | int  # YAML reads a column called 2020 as a number.
Columns = str | tuple[Name, ...]  # Names, or patterns such as "pixel*".
Value = str | bool | int | float
Dtype = Literal["float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool"]


class _Field(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="type", tag=str.lower):
    pass


def _check_columns(column: Name | None, columns: Columns | None) -> None:
    if (column is None) == (columns is None):
        raise ValueError("give either `column` or `columns`")
    if columns in ((), ""):
        raise ValueError("`columns` is empty")


def _check_shape(shape: tuple[int, ...] | None) -> None:
    if shape is not None and min(shape, default=1) < 1:
        raise ValueError(f"`shape` takes positive sizes, not {list(shape)}")


def _check_classes(classes: tuple[Name, ...] | None) -> None:
    if classes is not None and not 0 < len(classes) == len(set(map(name_of, classes))):
        raise ValueError("`classes` must list each class once")


class Number(_Field, frozen=True, kw_only=True):
    """`type: number`: one or several numeric columns, as a tensor."""

    column: Name | None = None
    columns: Columns | None = None
    dtype: Dtype = "float32"
    shape: tuple[int, ...] | None = None
    missing: Literal["error", "mean", "median", "nan"] | int | float = "error"
    standardize: bool = False

    def __post_init__(self) -> None:
        _check_columns(self.column, self.columns)
        _check_shape(self.shape)
        if not self.dtype.startswith("float"):
            if self.standardize:
                raise ValueError(f"`standardize` needs a float dtype, not {self.dtype}")
            if self.missing != "error" and not (isinstance(self.missing, int | float) and self.missing % 1 == 0):
                raise ValueError(f"`missing: {self.missing}` needs a float dtype; {self.dtype} takes a whole number")
        if isinstance(self.missing, float) and math.isinf(self.missing):
            raise ValueError("`missing` must be finite, or nan")


class Label(_Field, frozen=True, kw_only=True):
    """`type: label`: a column that names one class a row."""

    column: Name
    classes: tuple[Name, ...] | None = None

    def __post_init__(self) -> None:
        _check_classes(self.classes)


class Multilabel(_Field, frozen=True, kw_only=True):
    """`type: multilabel`: a column that names several classes a row, as a multi-hot tensor."""

    column: Name
    separator: str = " "
    classes: tuple[Name, ...] | None = None

    def __post_init__(self) -> None:
        _check_classes(self.classes)
        if not self.separator:
            raise ValueError("`separator` is empty")


class Category(_Field, frozen=True, kw_only=True):
    """`type: category`: columns of names, as codes for an embedding."""

    column: Name | None = None
    columns: Columns | None = None
    missing: tuple[Name, ...] = ()  # Besides the empty cell.

    def __post_init__(self) -> None:
        _check_columns(self.column, self.columns)


class Image(_Field, frozen=True, kw_only=True):
    """`type: image`: a `column` of paths, or pixel `columns` with a `shape`."""

    column: Name | None = None
    root: str = ""
    suffix: str = ""
    columns: Columns | None = None
    shape: tuple[int, ...] | None = None
    mode: Literal["RGB", "L", "RGBA", "I;16", "F"] = "RGB"
    exif: bool = False

    def __post_init__(self) -> None:
        _check_columns(self.column, self.columns)
        _check_shape(self.shape)
        if self.columns is None:
            if self.shape is not None:
                raise ValueError("`shape` goes with pixel `columns`; to size image files, use a Resize step")
            return
        if self.root or self.suffix or self.exif:
            raise ValueError("`root`, `suffix` and `exif` go with a `column` of paths, not with pixel `columns`")
        if self.shape is None or len(self.shape) not in (2, 3):
            raise ValueError("pixel `columns` need a `shape`, such as [28, 28], [3, 32, 32] or [32, 32, 3]")
        if len(self.shape) == 3 and min(self.shape[0], self.shape[2]) > 4:
            raise ValueError(f"`shape` {list(self.shape)} must begin or end with 1 to 4 channels")


class Text(_Field, frozen=True, kw_only=True):
    """`type: text`: a column of text, verbatim or tokenised."""

    column: Name
    tokenizer: str | None = None
    max_length: int | None = None

    def __post_init__(self) -> None:
        if (self.tokenizer is None) != (self.max_length is None):
            raise ValueError("`tokenizer` and `max_length` go together")
        if self.max_length is not None and self.max_length < 1:
            raise ValueError(f"`max_length` must be positive, not {self.max_length}")


FieldSpec = Number | Label | Multilabel | Category | Image | Text


class CsvOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The keys of a split that say how its file is read and which rows it takes.

    A subclass with its own `__post_init__` must call this one.
    """

    csv: str | None = None
    names: tuple[Name, ...] | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    quote: Literal['"', "'", "none"] | None = None
    escape: Literal["\\"] | None = None
    decimal: Literal[".", ","] | None = None
    blank_rows: Literal["skip", "keep"] | None = None
    repeated_headers: Literal["skip", "keep"] | None = None
    where: dict[Name, Value | tuple[Value, ...]] | None = None
    omit: tuple[str, ...] = ()
    part: tuple[float, float] | None = None
    part_by: Name | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.part is not None and not 0 <= self.part[0] < self.part[1] <= 1:
            raise ValueError(f"`part` is [from, to] with 0 <= from < to <= 1, not {list(self.part)}")
        if not 0 <= self.seed < 2**63:
            raise ValueError(f"`seed` must be from 0 to 2**63 - 1, not {self.seed}")
        if self.delimiter is not None and (len(self.delimiter.encode()) != 1 or self.delimiter in "\"'\r\n"):
            raise ValueError(f'`delimiter` is one ASCII character (a tab is "\\t", in quotes), not {self.delimiter!r}')
        if self.part_by is not None and self.part is None:
            raise ValueError("`part_by` goes with `part`")
        if self.names == ():
            raise ValueError("`names` is empty")
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise ValueError(f"unknown `encoding` {self.encoding!r}; try utf-8, utf-16 or cp1252") from None
