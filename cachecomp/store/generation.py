"""One immutable build of a cache, held open. While it is held, no later build removes it."""

import contextlib
import functools
import os
import sys
import weakref
from pathlib import Path

from cachecomp.errors import CacheError
from cachecomp.store.manifest import MANIFEST, Field, Manifest, parse
from cachecomp.store.mapped import MappedField, damage
from cachecomp.store.shards import HEADER

GENERATIONS = "generations"


def try_lock(descriptor: int, exclusive: bool) -> bool:
    """False if another process's lock is in the way."""
    if sys.platform != "win32":  # There, a file that is open cannot be removed in the first place.
        import fcntl

        try:
            fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # A file system without locks: reading is fine, removing is not.
            return not exclusive
    return True


def splits_in(folder: Path) -> list[Path]:
    """The caches in a recipe's output, or else the folder itself."""
    inside = [] if (folder / MANIFEST).exists() else sorted(each.parent for each in folder.glob(f"*/{MANIFEST}"))
    return inside or [folder]


def read_manifest(folder: Path) -> Manifest:
    try:
        return parse((folder / MANIFEST).read_bytes(), folder / MANIFEST)
    except (FileNotFoundError, NotADirectoryError):
        splits = ", ".join(str(each) for each in splits_in(folder) if each != folder)
        remedy = f"Name one of its splits: {splits}." if splits else "Build it first."
        raise CacheError(f"There is no cache at {folder}. {remedy}") from None


class Generation:
    def __init__(self, root: Path, name: str | None = None) -> None:
        """The current generation of the cache at `root`, or the named one. No shard is looked at yet."""
        self.root = root = root.resolve()
        self.location: Path | str = root  # Where users know it; this may be the local copy of that.
        manifest = read_manifest(root)
        while not self._hold(name or manifest.generation):
            if name:
                raise CacheError(f"{root} was rebuilt since this Cache was pickled. Open it again.")
            previous, manifest = manifest, read_manifest(root)  # A build may have replaced it just now.
            if manifest.generation == previous.generation:
                raise damage(self.folder / MANIFEST, "is missing")
        self.manifest = manifest if name in (None, manifest.generation) else read_manifest(self.folder)
        self.header = HEADER[self.manifest.format]

    def _hold(self, name: str) -> bool:
        self.folder = self.root / GENERATIONS / name
        if self.folder.resolve() != self.folder:
            raise damage(self.folder, "leads outside the cache")
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(self.folder / MANIFEST, os.O_RDONLY)
            if try_lock(descriptor, exclusive=False) and (self.folder / MANIFEST).exists():
                self.close = weakref.finalize(self, os.close, descriptor)
                return True
            os.close(descriptor)
        return False

    def map(self, field: Field) -> MappedField:
        return MappedField(self.folder, field, self.header, self.manifest.rows_of(field))

    @functools.cached_property
    def fields(self) -> dict[str, MappedField]:
        return {name: self.map(field) for name, field in self.manifest.fields.items()}

    @functools.cached_property
    def extras(self) -> dict[str, MappedField]:
        return {name: self.map(field) for name, field in self.manifest.extras.items()}
