"""The keys of a recipe file, and the checks on each split and field."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

import msgspec

from cachecomp.errors import suggest
from cachecomp.recipe.yaml_document import YamlDocument
from cachecomp.sources.source import OnError
from cachecomp.sources.table.spec import CsvOptions, FieldSpec, Image
from cachecomp.store.manifest import Compression, Format

_COMMON_KEYS = {"transforms", "max_short_side", "on_error", "version", "depends_on"}
# The key that names each kind of source, and the keys that go with it alone.
_SOURCE_KEYS = {
    "imagefolder": {"part", "seed", "omit", "mode", "exif"},
    "images": {"part", "seed", "mode", "exif"},
    "csv": {*CsvOptions.__struct_fields__, "sample"},
    "dataset": {"args"},
}
_FIELD_TYPES = {kind.__name__.lower(): kind for kind in get_args(FieldSpec)}


class Split(CsvOptions, frozen=True, kw_only=True):
    """The keys of one split."""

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
    depends_on: str | tuple[str, ...] = ()


class TopLevel(msgspec.Struct, frozen=True, kw_only=True):
    """The keys at the top of a recipe."""

    output: Annotated[str, msgspec.Meta(min_length=1)]
    splits: Annotated[dict[str, Any], msgspec.Meta(min_length=1)]
    format: Format = "npy"
    compression: Compression | None = None
    fields: dict[str, Any] = {}
    sample: tuple[str, ...] | None = None
    fit_on: str | None = None


def parse_field(document: YamlDocument, name: str, data: Any) -> FieldSpec:
    """Check one of a table's `fields`."""
    kind = data.get("type") if isinstance(data, dict) else None
    if not isinstance(kind, str) or kind not in _FIELD_TYPES:
        problem = "it lacks a `type`" if kind is None else f"unknown type {kind!r}"
        raise document.error(("fields", name, "type"), f"{problem}. {suggest(kind, _FIELD_TYPES)}")
    field: FieldSpec = document.convert(data, _FIELD_TYPES[kind], ("fields", name))
    return field


def parse_split(document: YamlDocument, name: str, top: TopLevel, fields: Mapping[str, FieldSpec]) -> Split:
    """Check one of the `splits`."""
    data, place = top.splits[name], ("splits", name)
    if not re.fullmatch(r"\w[\w .+-]*", name):
        raise document.error(place, "a split's name becomes a folder's: use letters, digits, '-' and '_'")
    split = document.convert(data, Split, place)
    kinds = [kind for kind in _SOURCE_KEYS if getattr(split, kind) is not None]
    if len(kinds) != 1:
        raise document.error(place, f"a split needs exactly one of {', '.join(_SOURCE_KEYS)}")
    if stray := data.keys() - _COMMON_KEYS - _SOURCE_KEYS[kinds[0]] - {kinds[0]}:
        raise document.error((*place, min(stray)), f"`{min(stray)}` does not go with `{kinds[0]}`")
    if split.csv and not fields:
        problem = "a table needs `fields` at the top of the recipe; `cachecomp init` writes them"
        raise document.error((*place, "csv"), problem)

    members = list(fields) if split.csv else ["label"]
    sample = split.sample or (top.sample if split.csv else None)
    for key, names in (("omit", split.omit), ("sample", sample or ())):
        if unknown := [member for member in names if member not in members]:
            where = (*place, key) if key in data else (key,)
            raise document.error(where, f"there is no field {unknown[0]!r}. {suggest(unknown[0], members)}")
    has_image = any(isinstance(field, Image) for member, field in fields.items() if member not in split.omit)
    for key in ("transforms", "max_short_side"):
        if split.csv and data.get(key) and not has_image:
            raise document.error((*place, key), f"`{key}` is for image fields, and this table has none")
    return split
