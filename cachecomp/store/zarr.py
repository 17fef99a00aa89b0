"""The metadata that makes a generation's folder a Zarr v3 group.

It is spelt out here, not left to zarr, so that it can be checked byte for byte under any release of that library.
"""

import json
import posixpath
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from cachecomp.store.files import Damaged, Files, make_way
from cachecomp.store.manifest import FieldRecord, Manifest, Shard

METADATA = "zarr.json"
_MOST_BYTES = 1 << 16
_GROUP = {"attributes": {}, "zarr_format": 3, "node_type": "group"}
_FILL_VALUES = {"b": False, "i": 0, "u": 0, "f": 0.0, "c": [0.0, 0.0]}


def chunk_path(folder: str, number: int, rank: int | None) -> str:
    """The path of a shard as a Zarr chunk.

    `rank` is None for unequal rows: they would straddle the chunks of one flat array, so each shard is an array.
    """
    return f"{folder}/{number:05}/c.0" if rank is None else f"{folder}/c.{number}{'.0' * rank}"


def metadata_paths(manifest: Manifest) -> list[str]:
    """The paths of all of a generation's zarr.json files."""
    folders = {folder for shard in manifest.shards for folder in PurePosixPath(shard.path).parents}
    return sorted(str(folder / METADATA) for folder in folders if manifest.format == "zarr")


def metadata(manifest: Manifest, file_size: Callable[[Shard], int | None]) -> dict[str, bytes]:
    """The contents of each zarr.json, by its path.

    `file_size` gives that of an uncompressed shard, or None if it is lost.
    """
    if manifest.format != "zarr":
        return {}
    nodes = {"": _GROUP}
    for field in manifest.arrays:
        folder = field.shards[0].path.partition("/")[0]
        if field.index is None:
            shape = [side or 0 for side in field.shape]
            nodes[folder] = _array(manifest, field, [manifest.rows_of(field), *shape], [field.shard_rows, *shape])
            continue
        nodes[folder] = _GROUP
        for shard in field.shards:
            if size := file_size(shard):
                array = _array(manifest, field, [shard.size // field.itemsize], [size // field.itemsize])
                nodes[posixpath.dirname(shard.path)] = array
    return {posixpath.join(folder, METADATA): json.dumps(node, indent=2).encode() for folder, node in nodes.items()}


def _array(manifest: Manifest, field: FieldRecord, shape: list[int], chunk_shape: list[int]) -> dict[str, Any]:
    codecs: list[dict[str, Any]] = [{"name": "bytes"}]
    if field.itemsize > 1:
        codecs[0]["configuration"] = {"endian": "little"}
    if manifest.compression:
        codecs.append({"name": "zstd", "configuration": {"level": 0, "checksum": False}})
    return {
        "shape": shape,
        "data_type": field.leaf.stored,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": _FILL_VALUES[np.dtype(field.leaf.stored).kind],
        "codecs": codecs,
        "attributes": {},
        "zarr_format": 3,
        "node_type": "array",
        "storage_transformers": [],
    }


def metadata_from(manifest: Manifest, shards: Path) -> dict[str, bytes]:
    """The metadata for the uncompressed shards in a folder."""

    def file_size(shard: Shard) -> int | None:
        path = shards / shard.path
        return path.stat().st_size if path.is_file() else None

    return metadata(manifest, file_size)


def write_metadata(manifest: Manifest, shards: Path, target: Path) -> None:
    """Write the metadata for the uncompressed shards in one folder, into that folder or another."""
    for path, data in metadata_from(manifest, shards).items():
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        make_way(target / path)
        (target / path).write_bytes(data)


def is_intact(manifest: Manifest, folder: Files, path: str, expected: bytes) -> bool:
    """Whether one zarr.json in a generation's folder is as expected."""
    try:
        data = folder.read(path, _MOST_BYTES) or b""
        if manifest.format_version == 1 and data != expected:  # zarr wrote those, in a layout of its choice.
            return bool(json.loads(data) == json.loads(expected))
    except (Damaged, ValueError, RecursionError):
        return False
    return data == expected
