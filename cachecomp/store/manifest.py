"""The manifest: all that is known about one generation of a cache. docs/format.md describes it."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from cachecomp.store import checksummed
from cachecomp.store.checksummed import NewerFormat
from cachecomp.store.files import Damaged
from cachecomp.store.irregular import PATCHES
from cachecomp.store.leaf import DTYPES, Leaf
from cachecomp.store.nesting import Container, keys_in
from cachecomp.store.structure import MemberKey, Node, field_names, member_node

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
Format = Literal["npy", "zarr"]
Compression = Literal["zstd"]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**48)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**48)]
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_LONGEST_PATH = 200
_MOST_DIMENSIONS = 63  # numpy allows one more, for the rows.
_PATH = re.compile(rf"{_NAME}(/{_NAME})*")
Name = Annotated[str, msgspec.Meta(pattern=rf"^{_NAME}$", max_length=_LONGEST_PATH)]


class Record(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True, forbid_unknown_fields=True):
    """Base of the manifest's parts.

    Unknown keys are refused, since one that a later release adds may change what the others mean.
    """


class Shard(Record, frozen=True, kw_only=True):
    """One file of a field's rows."""

    path: Annotated[str, msgspec.Meta(max_length=_LONGEST_PATH)]  # Within the generation's folder.
    size: Count  # Of the rows' bytes, without header or padding.
    checksum: str


class FieldRecord(Record, frozen=True, kw_only=True):
    """One stored array: what its rows are, and the shards that hold them."""

    leaf: Leaf
    shape: tuple[Count | None, ...]  # Of one row; None where rows differ.
    shard_rows: Positive
    shards: list[Shard]
    index: "FieldRecord | None" = None  # For unequal rows: each one's offset in its shard, in items, and its shape.
    rows: Positive | None = None  # Of an extra field with a length of its own, and of its index.

    @property
    def itemsize(self) -> int:
        return np.dtype(self.leaf.stored).itemsize

    @property
    def row_size(self) -> int:
        """Bytes in a row, where they are all equal."""
        return self.itemsize * math.prod(size or 0 for size in self.shape)


class PipelineRecord(Record, frozen=True, kw_only=True):
    """A `steps.pipeline.Pipeline` as plain data."""

    members: tuple[MemberKey, ...]
    cached: list[dict[str, Any]]
    live: list[dict[str, Any]]
    primary: bool = False
    keywords: tuple[str, ...] = ()
    max_short_side: int | None = None
    annotations: tuple[MemberKey, ...] = msgspec.field(default=(), name="companions")
    results: tuple[MemberKey, ...] = ()
    optional: bool = False


class Skipped(Record, frozen=True, kw_only=True):
    """A bad sample that `on_error="skip"` left out."""

    index: Count  # In the source.
    name: str
    reason: str
    field: str  # The entry of `made` that failed, and the row's key in it.
    key: str


class Provenance(Record, frozen=True, kw_only=True):
    """How a part of the sample was made row by row, so that later builds can take over its rows."""

    fingerprint: str = msgspec.field(name="method")
    node: Node
    warned: Count = msgspec.field(default=0, name="rotated")


class Manifest(checksummed.Checksummed, frozen=True, kw_only=True):
    """The contents of manifest.json."""

    format_version: int
    generation: Name
    format: Format
    rows: Positive
    sample: Node
    fields: dict[str, FieldRecord]
    extras: dict[str, FieldRecord]  # Columns that are no part of the sample, such as paths and keys.
    pipelines: list[PipelineRecord]
    identity: dict[str, str]
    nesting: int | str | Container | None = None  # Of a finished sample, if `sample` is a dict of its parts.
    # The extra fields that hold the patches of irregular rows, each with its member, or None for the whole sample.
    patches: dict[str, MemberKey | None] = {}
    compression: Compression | None = None
    replaces: Name | None = None  # The generation before it.
    origin: Name | None = None  # The first in its line, which tells a rebuilt cache from one deleted and built anew.
    provenance: dict[str, Provenance] = msgspec.field(default_factory=dict, name="made")
    classes: list[Any] | None = None
    class_to_idx: list[tuple[Any, int]] | None = None
    targets: str | None = None  # The field that holds the labels.
    fitted: dict[str, dict[str, Any]] = {}
    skipped: list[Skipped] = []

    @property
    def arrays(self) -> list[FieldRecord]:
        """All stored arrays: each field and extra field, and each one's index."""
        fields = (*self.fields.values(), *self.extras.values())
        return [array for field in fields for array in (field, field.index) if array]

    @property
    def shards(self) -> list[Shard]:
        return [shard for array in self.arrays for shard in array.shards]

    def kept_indices(self) -> NDArray[np.int64]:
        """The index of each row among the samples that were read, which include the skipped ones."""
        return np.delete(np.arange(self.rows + len(self.skipped)), [sample.index for sample in self.skipped])

    def rows_of(self, field: FieldRecord) -> int:
        """The number of rows in a field, which is the cache's unless it has a length of its own."""
        return field.rows or self.rows

    def to_json(self) -> bytes:
        return checksummed.encode(self, with_checksum=self.format_version > 1)


class VersionInfo(msgspec.Struct):
    """The keys that a manifest of any format version has."""

    format_version: int
    generation: str = ""


def read_version(data: bytes, place: Path | str) -> VersionInfo:
    """Decode only a manifest's version and generation, which works on those of newer releases too."""
    checksummed.check_limits(data, place)
    return checksummed.decode(data, VersionInfo, place)


def is_name(text: str) -> bool:
    """Whether a text is safe as the name of a generation's folder."""
    return len(text) <= _LONGEST_PATH and re.fullmatch(_NAME, text) is not None


def parse(data: bytes, place: Path | str) -> Manifest:
    """Decode a manifest, and check its checksum and that its parts agree.

    Raises Damaged or NewerFormat, which name `place`.
    """
    version = read_version(data, place).format_version
    if version > FORMAT_VERSION:
        raise NewerFormat.at(place, f"it has format version {version}, and this one reads up to {FORMAT_VERSION}")
    if version != 1 and not checksummed.has_valid_checksum(data):
        raise Damaged.at(place, "fails its checksum")
    manifest = checksummed.decode(data, Manifest, place)
    if version > 1 and (unknown := _unknown(manifest)):
        raise NewerFormat.at(place, f"it has {unknown[:100]}")
    try:
        _require(version > 1 or manifest.checksum is None, "its format version is wrong")
        _check_all(manifest)
    except ValueError as error:
        raise Damaged.at(place, f"is not valid ({str(error)[:300]})") from None
    return msgspec.structs.replace(manifest, checksum=None)  # So that it equals the manifest that was written.


def _unknown(manifest: Manifest) -> str | None:
    """Describe something that this release does not know, among the parts that decoding leaves unchecked."""
    for field in manifest.arrays:
        if field.leaf.dtype not in DTYPES:
            return f"the dtype {field.leaf.dtype!r}"
    for pipeline in manifest.pipelines:
        for step in (*pipeline.cached, *pipeline.live):
            if keys := step.keys() - {"name", "api", "args"}:
                return f"a step with the key {min(keys)!r}"
    return None


def _check_all(manifest: Manifest) -> None:
    """Raise a ValueError unless the manifest's parts agree, and all its paths stay inside the generation."""
    _require(bool(manifest.fields), "it has no fields")
    nodes = [manifest.sample, *(entry.node for entry in manifest.provenance.values())]
    names = [name for node in nodes for name in field_names(node)]
    if manifest.targets:
        names.append(manifest.targets)
    for name in names:
        _require(name in manifest.fields, f"there is no field {name!r}")
    if manifest.nesting is not None:
        results = {key for pipeline in manifest.pipelines for key in pipeline.results}
        for key in keys_in(manifest.nesting):
            _require(key in results or member_node(manifest.sample, key) is not None, f"there is no member {key!r}")
    for name, member in manifest.patches.items():
        _require(member_node(manifest.sample, member) is not None, f"there is no member {member!r}")
        patches = manifest.extras.get(name)
        is_bytes = patches is not None and (patches.leaf, len(patches.shape), patches.rows) == (PATCHES, 1, None)
        _require(is_bytes, f"there is no field of patches {name!r}")
    for name, field in manifest.fields.items():
        _require(field.rows is None, f"{name!r} is part of the sample, yet has a length of its own")
    for name, field in (*manifest.fields.items(), *manifest.extras.items()):
        _check(name, field, manifest.rows_of(field))
    paths = [shard.path for shard in manifest.shards]
    _require(len(set(paths)) == len(paths), "two shards have the same path")
    _require(all(map(_PATH.fullmatch, paths)), "a shard's path leads out of its generation")


def _check(name: str, field: FieldRecord, rows: int) -> None:
    """Raise a ValueError unless a field's shards and index hold exactly so many rows."""
    _require(field.leaf.dtype in DTYPES, f"{name!r} has the unknown dtype {field.leaf.dtype!r}")
    _require(len(field.shape) <= _MOST_DIMENSIONS, f"{name!r} has too many dimensions")
    _require(len(field.shards) == -(-rows // field.shard_rows), f"the shards of {name!r} do not hold {rows} rows")
    if index := field.index:
        actual = (index.leaf.dtype, index.shape, index.shard_rows, index.rows, index.index)
        expected = ("int64", (1 + len(field.shape),), field.shard_rows, field.rows, None)
        _require(actual == expected, f"{name!r} has a wrong index")
        _check(name, index, rows)
        return
    _require(all(field.shape), f"{name!r} has unequal rows but no index")
    row_size = field.row_size
    for number, shard in enumerate(field.shards):
        size = min(field.shard_rows, rows - number * field.shard_rows) * row_size
        if size != shard.size:
            raise ValueError(f"rows of shape {field.shape} take {size} bytes but {shard.path} has {shard.size}")


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)
