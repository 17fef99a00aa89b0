"""One immutable build of a cache, held open. While it is held, no later build removes it."""

import contextlib
import functools
import os
import sys
import weakref
from pathlib import Path

from cachecomp.errors import CacheError
from cachecomp.store.files import GENERATIONS, READ_FLAGS, Damaged
from cachecomp.store.image_info import info_name
from cachecomp.store.manifest import MANIFEST, FieldRecord, Manifest
from cachecomp.store.mapped import MappedField
from cachecomp.store.shards import HEADER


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


def hold(root: Path, manifest: Manifest | None) -> "Generation | None":
    """The manifest's generation, or None if it is gone."""
    with contextlib.suppress(CacheError):
        return Generation(root, manifest) if manifest else None
    return None


class Generation:
    def __init__(self, root: Path, manifest: Manifest) -> None:
        """A generation of the cache at `root`. No shard is looked at yet."""
        self.root, self.manifest = root.resolve(), manifest
        self.location: Path | str = self.root  # Where users know it; this may be the local copy of that.
        self.folder = self.root / GENERATIONS / manifest.generation
        self.header = HEADER[manifest.format]
        if self.folder.resolve() != self.folder:
            raise Damaged.at(self.folder, "leads outside the cache")
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            descriptor = os.open(self.folder / MANIFEST, READ_FLAGS)
            if try_lock(descriptor, exclusive=False) and (self.folder / MANIFEST).exists():
                self.close = weakref.finalize(self, os.close, descriptor)
                return
            os.close(descriptor)
        raise Damaged.at(self.folder / MANIFEST, "is missing")

    def map(self, field: FieldRecord) -> MappedField:
        return MappedField(self.folder, field, self.header, self.manifest.rows_of(field))

    @functools.cached_property
    def fields(self) -> dict[str, MappedField]:
        fields = {name: self.map(field) for name, field in self.manifest.fields.items()}
        for name, field in fields.items():
            field.info = self.extras.get(info_name(name)) if field.leaf.kind == "pil" else None
        return fields

    @functools.cached_property
    def extras(self) -> dict[str, MappedField]:
        return {name: self.map(field) for name, field in self.manifest.extras.items()}
