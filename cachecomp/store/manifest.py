"""The manifest: all that is known about one generation of a cache. docs/format.md describes it."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from cachecomp.errors import CacheError
from cachecomp.store.leaf import DTYPES, Leaf
from cachecomp.store.structure import Key, Node, field_names

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
Format = Literal["npy", "zarr"]
Compression = Literal["zstd"]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**48)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**48)]
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"


class Record(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    pass


class Shard(Record, frozen=True, kw_only=True):
    path: Annotated[str, msgspec.Meta(pattern=rf"^{_NAME}(/{_NAME})*$")]  # Within the generation's folder.
    size: Count  # Of the rows' bytes, without header or padding.
    checksum: str


class Field(Record, frozen=True, kw_only=True):
    leaf: Leaf
    shape: tuple[Count | None, ...]  # Of one row; None where rows differ.
    shard_rows: Positive
    shards: list[Shard]
    index: "Field | None" = None  # For unequal rows: each one's offset in its shard, in items, and its shape.
    rows: Positive | None = None  # Of an extra field with a length of its own, and of its index.

    @property
    def itemsize(self) -> int:
        return np.dtype(self.leaf.stored).itemsize

    @property
    def row_size(self) -> int:
        """Bytes in a row, where they are all equal."""
        return self.itemsize * math.prod(each or 0 for each in self.shape)


class PipelineRecord(Record, frozen=True, kw_only=True):
    """A `steps.pipeline.Pipeline` as plain data."""

    members: tuple[Key, ...]
    cached: list[dict[str, Any]]
    live: list[dict[str, Any]]
    primary: bool = False
    keywords: tuple[str, ...] = ()
    max_short_side: int | None = None
    companions: tuple[Key, ...] = ()


class Skipped(Record, frozen=True, kw_only=True):
    index: Count  # In the source.
    name: str
    reason: str
    field: str  # The entry of `made` that failed, and the row's key in it.
    key: str


class Made(Record, frozen=True, kw_only=True):
    """How a part of the sample was made row by row, so that later builds can take over its rows."""

    method: str
    node: Node
    rotated: Count = 0


class Manifest(Record, frozen=True, kw_only=True):
    format_version: int
    generation: Annotated[str, msgspec.Meta(pattern=rf"^{_NAME}$")]
    format: Format
    rows: Positive
    sample: Node
    fields: dict[str, Field]
    extras: dict[str, Field]  # Columns that are no part of the sample: paths, source_indices, keys.
    pipelines: list[PipelineRecord]
    identity: dict[str, str]
    compression: Compression | None = None
    replaces: Annotated[str, msgspec.Meta(pattern=rf"^{_NAME}$")] | None = None  # The generation before it.
    made: dict[str, Made] = {}
    classes: list[Any] | None = None
    class_to_idx: list[tuple[Any, int]] | None = None
    targets: str | None = None  # The field that holds the labels.
    fitted: dict[str, dict[str, Any]] = {}
    skipped: list[Skipped] = []

    @property
    def arrays(self) -> list[Field]:
        """Each field, and each one's index."""
        fields = (*self.fields.values(), *self.extras.values())
        return [each for field in fields for each in (field, field.index) if each]

    @property
    def shards(self) -> list[Shard]:
        return [shard for array in self.arrays for shard in array.shards]

    def rows_of(self, field: Field) -> int:
        return field.rows or self.rows

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n"


class NewerFormat(CacheError):
    """A cache that this release must neither read nor replace."""


class _Versioned(msgspec.Struct):
    format_version: int


def parse(data: bytes, origin: Path | str) -> Manifest:
    """A manifest whose every claim is in bounds."""
    try:
        version = msgspec.json.decode(data, type=_Versioned).format_version
        if version > FORMAT_VERSION:
            raise NewerFormat(
                f"{origin} has format version {version}, but this cachecomp reads up to {FORMAT_VERSION}. "
                "Upgrade cachecomp."
            )
        manifest = msgspec.json.decode(data, type=Manifest)
        for name in [*field_names(manifest.sample), *filter(None, [manifest.targets])]:
            _require(name in manifest.fields, f"there is no field {name!r}")
        for name, field in manifest.fields.items():
            _require(field.rows is None, f"{name!r} is part of the sample, yet has a length of its own")
        for name, field in (*manifest.fields.items(), *manifest.extras.items()):
            _check(name, field, manifest.rows_of(field))
    except (msgspec.MsgspecError, ValueError) as error:
        raise CacheError(f"{origin} is not a valid manifest: {error}. Build the cache again.") from None
    return manifest


def _check(name: str, field: Field, rows: int) -> None:
    _require(field.leaf.dtype in DTYPES, f"{name!r} has the unknown dtype {field.leaf.dtype!r}")
    _require(len(field.shards) == -(-rows // field.shard_rows), f"the shards of {name!r} do not hold {rows} rows")
    if index := field.index:
        form = (index.leaf.dtype, index.shape, index.shard_rows, index.rows, index.index)
        expected = ("int64", (1 + len(field.shape),), field.shard_rows, field.rows, None)
        _require(form == expected, f"{name!r} has a wrong index")
        return _check(name, index, rows)
    _require(all(field.shape), f"{name!r} has unequal rows but no index")
    for number, shard in enumerate(field.shards):
        size = min(field.shard_rows, rows - number * field.shard_rows) * field.row_size
        _require(size == shard.size, f"rows of shape {field.shape} take {size} bytes but {shard.path} has {shard.size}")


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)
