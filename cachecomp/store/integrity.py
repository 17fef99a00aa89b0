"""Whether the files of a generation are what its manifest says."""

import contextlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import xxhash

from cachecomp.errors import CacheError
from cachecomp.machine import cores
from cachecomp.store.generation import Generation
from cachecomp.store.manifest import Shard
from cachecomp.store.mapped import open_shard

WORK = ".cachecomp"  # The build's own folder within a cache. Readers never look at it.
_CHECKED = f"{WORK}/checked"


def checksum_holds(path: str, offset: int, size: int, checksum: str) -> bool:
    digest = xxhash.xxh3_128()
    with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        file.seek(offset)
        while size and (data := file.read(min(size, 1 << 20))):
            digest.update(data)
            size -= len(data)
    return digest.hexdigest() == checksum


def _is_intact(generation: Generation, shard: Shard) -> bool:
    path = str(generation.folder / shard.path)
    try:
        with open(open_shard(generation.folder, shard, generation.header), "rb") as file:
            if generation.header:
                np.lib.format.read_magic(file)
                shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
                if fortran or np.prod(shape) * dtype.itemsize != shard.size:
                    return False
    except (CacheError, ValueError, SyntaxError):
        return False
    return checksum_holds(path, generation.header, shard.size, shard.checksum)


def damaged(generation: Generation, shards: Iterable[Shard]) -> list[Shard]:
    shards = list(shards)
    with ThreadPoolExecutor(cores()) as threads:
        intact = list(threads.map(lambda shard: _is_intact(generation, shard), shards))
    return [shard for shard, holds in zip(shards, intact, strict=True) if not holds]


def _signature(folder: Path, shard: Shard) -> str:
    """Leaves out ctime, which each new hard link changes."""
    try:
        stat = os.lstat(os.path.join(folder, shard.path))
    except OSError:
        return "missing"
    return f"{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}:{shard.checksum}"


def touched(generation: Generation) -> list[Shard]:
    """The shards that were written to, replaced or copied since a build last knew them to be intact."""
    checked = set()
    with contextlib.suppress(FileNotFoundError):
        checked = set((generation.root / _CHECKED).read_text().split()) - {"missing"}
    return [shard for shard in generation.manifest.shards if _signature(generation.folder, shard) not in checked]


def note_intact(generation: Generation, but: Iterable[Shard] = ()) -> None:
    bad = {shard.path for shard in but}
    intact = [_signature(generation.folder, shard) for shard in generation.manifest.shards if shard.path not in bad]
    with contextlib.suppress(OSError):  # The note only saves time, and the cache may be read-only.
        (generation.root / _CHECKED).write_text("\n".join(intact))
