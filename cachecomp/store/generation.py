"""One immutable build of a cache, held open. While it is held, no later build removes it."""

import contextlib
import functools
import os
import sys
import weakref
from pathlib import Path

from cachecomp.errors import CacheError
from cachecomp.store.field_reader import FieldReader
from cachecomp.store.files import GENERATIONS, READ_FLAGS, Damaged
from cachecomp.store.image_info import info_name
from cachecomp.store.manifest import MANIFEST, FieldRecord, Manifest
from cachecomp.store.mapped import MappedShards
from cachecomp.store.providers import ShardProvider
from cachecomp.store.raw import RawField
from cachecomp.store.samples import StoredSamples
from cachecomp.store.shards import HEADER


def try_lock(descriptor: int, exclusive: bool) -> bool:
    """Lock a file without waiting. Returns False if another process's lock is in the way."""
    if sys.platform != "win32":  # There, a file that is open cannot be removed in the first place.
        import fcntl

        try:
            fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # A file system without locks: reading is fine, removing is not.
            return not exclusive
    return True


def try_open(root: Path, manifest: Manifest | None) -> "Generation | None":
    """Open the manifest's generation, or return None if it is gone."""
    with contextlib.suppress(CacheError):
        return Generation(root, manifest) if manifest else None
    return None


class Generation:
    """One build of a cache, with a shared lock on its manifest that keeps later builds from removing it.

    `provider` decides where shards come from, and `reader` how rows are read from them.
    """

    def __init__(self, root: Path, manifest: Manifest) -> None:
        """`root` is the cache's folder. No shard is looked at yet."""
        self.root = root.resolve()
        self.manifest = manifest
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

    def provider(self, record: FieldRecord) -> ShardProvider:
        """A new provider of a field's shards."""
        return MappedShards(self.folder, record, self.header)

    def reader(self, record: FieldRecord) -> FieldReader:
        """A new reader of a field's rows. Raises CacheError if a shard is missing or its index cannot be right."""
        index = self.reader(record.index) if record.index else None
        field = RawField(record, self.manifest.rows_of(record), self.provider(record), index, self.folder)
        field.check_index()
        return field

    @functools.cached_property
    def fields(self) -> dict[str, FieldReader]:
        """A reader for each field of the samples."""
        fields = {name: self.reader(record) for name, record in self.manifest.fields.items()}
        for name, field in fields.items():
            if field.leaf.kind == "pil":
                field.info = self.extras.get(info_name(name))
        return fields

    @functools.cached_property
    def extras(self) -> dict[str, FieldReader]:
        """A reader for each field that is no part of the samples, such as the paths of their files."""
        return {name: self.reader(record) for name, record in self.manifest.extras.items()}

    @functools.cached_property
    def samples(self) -> StoredSamples:
        """The reader of single samples."""
        return StoredSamples(self.manifest, self.fields, self.extras)
