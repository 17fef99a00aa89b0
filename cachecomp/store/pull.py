"""Opening a cache. A remote or compressed one is fetched into a plain copy on this node, once for all its processes."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from cachecomp.errors import CacheError
from cachecomp.store import integrity, manifest_copies
from cachecomp.store.assembly import link
from cachecomp.store.files import GENERATIONS, PARTIAL, WORK, Damaged, LocalFiles, read_note
from cachecomp.store.generation import Generation, try_open
from cachecomp.store.location import Location, copy_of
from cachecomp.store.manifest import MANIFEST, Manifest, Shard
from cachecomp.store.output import OutputFolder
from cachecomp.store.remote import Remote
from cachecomp.store.shard_layout import shard_layouts
from cachecomp.store.splits import current_manifest, splits_in
from cachecomp.text import size_text

_SEEN = f"{WORK}/seen"  # In a local copy: the signatures that the remote's files had when they were known to be intact.


def open_generation(where: Location, name: str | None = None) -> Generation:
    """Open the current generation of a cache, or the named one.

    A remote or compressed cache is fetched first, since only plain local files can be mapped.
    """
    manifest = existing_manifest(where)
    if name and name != manifest.generation:
        return _earlier(where, name, manifest)
    while True:
        try:
            if isinstance(where, Path) and not manifest.compression:
                return Generation(where, manifest)
            return _located(_fetched(where, manifest), where)
        except Damaged:
            previous, manifest = manifest, existing_manifest(where)  # A build may have replaced it just now.
            if manifest.generation == previous.generation:
                raise
            if name:
                return _earlier(where, name, manifest)


def existing_manifest(where: Location) -> Manifest:
    """Read a cache's current manifest. If the cache has been deleted, remove its local copy too, and raise."""
    if isinstance(where, Path):
        # A split that is reached through a link has splits beside it in two places.
        places = dict.fromkeys([Path(os.path.abspath(where)), where.resolve()])
        try:
            manifests = [current_manifest(LocalFiles(place)) for place in places]
        except OSError as error:
            raise CacheError(f"Cannot read the cache at {where}: {error}.") from error
        manifest = manifests[0]
    else:
        remote = Remote(where)
        with remote.failing_clearly():
            manifest = current_manifest(remote.files)
    if manifest:
        return manifest
    if _drop_copy(where):
        return existing_manifest(where)
    if not isinstance(where, Path):
        raise CacheError(f"There is no cache at {where}. Name one split, or build it first.")
    splits = ", ".join(str(split) for split in splits_in(where) if split != where)
    remedy = f"Name one of its splits: {splits}." if splits else "Build it first."
    raise CacheError(f"There is no cache at {where}. {remedy}")


def _drop_copy(where: Location) -> bool:
    """Remove the local copy of a cache that is gone. True if a build that it waited for has made the cache anew."""
    if not os.path.isdir(copy_of(where)):
        return False
    copy, remote = OutputFolder(copy_of(where)), Remote(where)
    with remote.failing_clearly(), copy.lock(lambda: None):
        if current_manifest(remote.files):
            return True
        if copy.writable and (copy.root / MANIFEST).exists():
            copy.forget()
        elif copy.writable:  # A first build that has yet to finish its upload keeps its work.
            copy.remove_unread(copy.latest())
    return False


def _earlier(where: Location, name: str, current: Manifest) -> Generation:
    """Open a generation that has been replaced, but that a reader has kept from being deleted."""
    roots = [where, copy_of(where)] if isinstance(where, Path) else [copy_of(where)]
    for root in roots:
        manifest = manifest_copies.read_generation_copy(LocalFiles(root), name)
        # A cache that was deleted and built anew has another origin.
        if manifest and not manifest.compression and current.origin in (None, manifest.origin or name):
            generation = try_open(root, manifest)
            if generation:
                return _located(generation, where)
    raise CacheError(f"{where} was rebuilt since this Cache was pickled. Open it again.")


def _located(generation: Generation, where: Location) -> Generation:
    """Set the place that users know a generation by, which is not its local copy."""
    generation.location = where.resolve() if isinstance(where, Path) else where
    return generation


def _fetched(where: Location, manifest: Manifest) -> Generation:
    """Open the local copy of a generation, after fetching whatever it lacks."""
    copy, plain = OutputFolder(copy_of(where)), uncompressed(manifest)
    ready = try_open(copy.root, plain)  # Without the lock, which a build may hold for hours.
    if ready and copy.published() == plain and not integrity.touched(ready):
        _remove_stale(copy, plain.generation)
        return ready
    remote = Remote(where)
    with remote.failing_clearly(), copy.lock(lambda: None):
        if current_manifest(remote.files) != manifest:
            raise Damaged.at(remote.files.place(MANIFEST), "changed while it was read")
        if missing := pull(remote, manifest, copy, whole=True):
            raise Damaged.at(remote.path(manifest.generation, missing[0].path), "is missing or fails its checksum")
        return Generation(copy.root, plain)


def _remove_stale(copy: OutputFolder, name: str) -> None:
    """Remove the generations that were still being read when they were replaced. A running build does so itself."""

    def give_up() -> None:
        raise BlockingIOError

    if set(copy.files.folders(GENERATIONS)) - {name, copy.latest()}:
        with contextlib.suppress(BlockingIOError), copy.lock(give_up):
            if copy.writable and (published := copy.published()):
                copy.remove_unread(published.generation, copy.latest())


def uncompressed(manifest: Manifest) -> Manifest:
    """The manifest of a generation's local copy."""
    return msgspec.structs.replace(manifest, compression=None)


def pull(remote: Remote, manifest: Manifest, copy: OutputFolder, whole: bool) -> list[Shard]:
    """Make `copy` a plain local copy of a remote generation, fetching only the shards that it lacks.

    Returns the shards that are damaged at the remote. Unless it must be `whole`, the copy is made without them.
    """
    plain = uncompressed(manifest)
    kept = set()  # The paths of the shards that the copy has already.
    # With the same name, it is the same generation, even if a build stopped before it published it here.
    local = try_open(copy.root, plain) if manifest_copies.has_generation_copy(copy.files, plain) else None
    local = local or try_open(copy.root, copy.published())
    if local:
        touched = integrity.touched(local)
        bad = {shard.path for shard in integrity.damaged(local, touched)}
        if local.manifest == plain and not bad:
            if copy.writable and touched:
                integrity.note_intact(local)
            if copy.writable and copy.published() != plain:
                copy.publish(plain)
            return []
        kept = unchanged_shards(local.manifest, plain) - bad
    if not copy.writable:
        raise CacheError(f"{remote.where} needs a local copy, but {copy.root} is read-only. Set CACHECOMP_HOME.")
    if local and local.manifest.origin not in (None, manifest.origin):  # The cache was deleted and built anew.
        local.close()
        copy.forget()
        local, kept = None, set()
    folder, layouts = copy.staging / manifest.generation, shard_layouts(manifest)
    wanted = [layout for layout in layouts if layout.shard.path not in kept]
    needed = sum(layout.shard.size for layout in wanted if not (folder / layout.shard.path).exists())
    if needed > copy.free_space():
        raise CacheError(
            f"A local copy of {remote.files.place(MANIFEST)} and its shards needs {size_text(needed)}, but {copy.root} "
            f"has {size_text(copy.free_space())} free. Set CACHECOMP_HOME to a folder on a larger disk."
        )
    for path in kept:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        if local and not (folder / path).exists():
            link(local.folder / path, folder / path)
    signatures = {}
    with contextlib.suppress(Exception):  # Not every store can be listed, and only builds need this.
        signatures = remote.signatures(manifest.generation)
    # The same rows may have had another header or padding, where their index differs.
    wanted += [layout for layout in layouts if layout.shard.path in kept and not layout.matches(folder)]
    failed = remote.failing(lambda layout: remote.fetch(manifest, layout, folder), wanted, "fetching")
    missing = [layout.shard for layout in failed]
    if missing and whole:
        return missing
    for shard in missing:
        (folder / (shard.path + PARTIAL)).unlink(missing_ok=True)
    generation = copy.add(folder, plain)
    copy.publish(plain)
    if local:
        local.close()
    integrity.note_intact(generation, but=missing)
    note_signatures(copy, [signatures.get(shard.path, b"") for shard in set(manifest.shards) - set(missing)])
    copy.tidy(keep=manifest.generation)
    return missing


def note_signatures(copy: OutputFolder, signatures: Iterable[bytes]) -> None:
    """Record the signatures of remote files that are known to be intact, for `changed_files`."""
    copy.files.write(_SEEN, b"\n".join(signatures))


def changed_files(copy: OutputFolder, signatures: dict[str, bytes]) -> set[str]:
    """The paths of the remote's files that may have changed since they were known to be intact."""
    seen = set(read_note(copy.root / _SEEN, 64 * len(signatures) + (1 << 20)).split())
    return {path for path, signature in signatures.items() if signature not in seen}


def unchanged_shards(old: Manifest, new: Manifest) -> set[str]:
    """The paths at which two generations hold the same file: the same rows, header, padding and compression."""

    def files(manifest: Manifest) -> set[tuple[str, object]]:
        return {
            (shard.path, (shard.checksum, manifest.compression, array.leaf.stored, array.shape, array.shard_rows))
            for array in manifest.arrays
            for shard in array.shards
        }

    return {path for path, _ in files(old) & files(new)}
