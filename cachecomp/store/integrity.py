"""Whether the files of a generation are what its manifest says."""

import contextlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from cachecomp.errors import CacheError
from cachecomp.machine import cores
from cachecomp.store import zarr
from cachecomp.store.files import WORK, LocalFiles, make_way, read_note
from cachecomp.store.generation import Generation
from cachecomp.store.manifest import Shard
from cachecomp.store.mapped import open_shard
from cachecomp.store.shard_layout import ShardLayout, shard_layouts
from cachecomp.store.shards import HEADER

_CHECKED = f"{WORK}/checked"


def checksum_holds(path: str, offset: int, size: int, checksum: str) -> bool:
    """Whether `size` bytes of a file, from `offset`, have this checksum."""
    digest = xxhash.xxh3_128()
    with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        file.seek(offset)
        while size and (data := file.read(min(size, 1 << 20))):
            digest.update(data)
            size -= len(data)
    return digest.hexdigest() == checksum


def is_intact(folder: Path, layout: ShardLayout) -> bool:
    """Whether every byte of a shard's file is right."""
    shard, offset = layout.shard, HEADER[layout.format]
    try:
        os.close(open_shard(folder, shard, offset))
    except CacheError:
        return False
    return layout.matches(folder) and checksum_holds(str(folder / shard.path), offset, shard.size, shard.checksum)


def damaged(generation: Generation, shards: Iterable[Shard]) -> list[Shard]:
    """Read these shards in full, on several threads, and return those that are damaged."""
    paths = {shard.path for shard in shards}
    if not paths:
        return []
    layouts = [layout for layout in shard_layouts(generation.manifest) if layout.shard.path in paths]
    with ThreadPoolExecutor(cores()) as threads:
        intact = list(threads.map(lambda layout: is_intact(generation.folder, layout), layouts))
    return [layout.shard for layout, holds in zip(layouts, intact, strict=True) if not holds]


def damaged_metadata(generation: Generation) -> dict[str, bytes]:
    """Find the damaged ones among Zarr's metadata files. Returns the right contents of each, by its path."""
    manifest, folder = generation.manifest, LocalFiles(generation.folder)
    expected = zarr.metadata_from(manifest, generation.folder)
    return {path: data for path, data in expected.items() if not zarr.is_intact(manifest, folder, path, data)}


def _signature(folder: Path, shard: Shard) -> bytes:
    """A text that changes when a shard's file does. It leaves out ctime, which each new hard link changes."""
    try:
        stat = os.lstat(os.path.join(folder, shard.path))
    except OSError:
        return b"missing"
    return f"{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}:{shard.checksum}".encode()


def touched(generation: Generation) -> list[Shard]:
    """Find the shards that may be damaged, without reading their rows.

    They are those with a wrong header, size or padding, and those written to, replaced or copied since `note_intact`.
    """
    folder, layouts = generation.folder, shard_layouts(generation.manifest)
    checked = set(read_note(generation.root / _CHECKED, 1024 * len(layouts) + (1 << 20)).split()) - {b"missing"}
    return [
        layout.shard
        for layout in layouts
        if _signature(folder, layout.shard) not in checked or not layout.matches(folder)
    ]


def note_intact(generation: Generation, but: Iterable[Shard] = ()) -> None:
    """Record that a generation's shards are intact, so that `touched` passes over them until they change."""
    bad = {shard.path for shard in but}
    intact = [_signature(generation.folder, shard) for shard in generation.manifest.shards if shard.path not in bad]
    with contextlib.suppress(OSError):  # The note only saves time, and the cache may be read-only.
        make_way(generation.root / _CHECKED)
        (generation.root / _CHECKED).write_bytes(b"\n".join(intact))
