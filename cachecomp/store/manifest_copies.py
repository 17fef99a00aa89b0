"""Reading the two copies of a manifest: the root's, which makes a generation current, and the generation's own.

Either can stand in for the other when that is damaged.
"""

import contextlib

from cachecomp.errors import CacheError
from cachecomp.store.checksummed import MOST_BYTES, NewerFormat, has_valid_checksum
from cachecomp.store.files import GENERATIONS, Damaged, Files
from cachecomp.store.manifest import MANIFEST, Manifest, is_name, parse, read_version


def generation_copy_path(generation: str) -> str:
    """The path of a generation's own manifest within the cache."""
    return f"{GENERATIONS}/{generation}/{MANIFEST}"


def read_generation_copy(files: Files, generation: str) -> Manifest | None:
    """Read a generation's own manifest. Returns None if it is missing or damaged."""
    path = generation_copy_path(generation)
    try:
        data = files.read(path, MOST_BYTES) if is_name(generation) else None
        manifest = parse(data, files.place(path)) if data else None
    except Damaged:
        return None
    except NewerFormat:
        if data and has_valid_checksum(data):
            raise
        return None
    return manifest if manifest and manifest.generation == generation else None


def has_generation_copy(files: Files, manifest: Manifest) -> bool:
    """Whether the generation's own manifest is this one."""
    try:
        return files.read(generation_copy_path(manifest.generation), MOST_BYTES) == manifest.to_json()
    except Damaged:
        return False


def _read_root(files: Files) -> Manifest | None:
    data = files.read(MANIFEST, MOST_BYTES)
    if data is None:
        return None
    try:
        return parse(data, files.place(MANIFEST))
    except NewerFormat:
        # One flipped bit makes a higher version, but leaves the length and the other copy as they were.
        if has_valid_checksum(data):
            raise
        copy = read_generation_copy(files, read_version(data, files.place(MANIFEST)).generation)
        if copy and len(copy.to_json()) == len(data):
            raise Damaged.at(files.place(MANIFEST), "has a wrong format version") from None
        raise


def read_current(files: Files) -> Manifest | None:
    """Read the root's manifest for a reader. Returns None if it is missing, and raises if it is damaged."""
    manifest = _read_root(files)
    if manifest and manifest.format_version == 1 and not has_generation_copy(files, manifest):  # It has no checksum.
        latest = _read_root(files)
        if latest != manifest:  # A build has replaced it just now.
            return read_current(files)
        raise copies_differ(files, manifest)
    return manifest


def copies_differ(files: Files, manifest: Manifest) -> Damaged:
    """The error for a generation whose own manifest is not the root's."""
    copy = files.place(generation_copy_path(manifest.generation))
    return Damaged.at(copy, f"is missing, or differs from {files.place(MANIFEST)}")


def valid_root_copy(files: Files) -> Manifest | None:
    """Read the root's manifest for a build.

    Returns None if it is missing or damaged, or if the generation has a valid copy that differs.
    """
    try:
        manifest = _read_root(files)
    except Damaged:
        return None
    if manifest is None or has_generation_copy(files, manifest):
        return manifest
    if manifest.format_version == 1 and manifest.generation not in files.folders(GENERATIONS):
        return None
    return manifest if read_generation_copy(files, manifest.generation) in (None, manifest) else None


def recover_manifest(files: Files, latest: str = "") -> Manifest | None:
    """Find the generation's copy that can replace a missing or damaged root manifest.

    It is that of the `latest` generation, or else of the only one that no other replaces.
    """
    copies = {name: copy for name in files.folders(GENERATIONS) if (copy := read_generation_copy(files, name))}
    last = [latest] if latest in copies else list(copies.keys() - {copy.replaces for copy in copies.values()})
    with contextlib.suppress(Damaged):
        root = _read_root(files)
        if root and root.generation in last:  # Two valid manifests differ, and nothing tells which is right.
            return None
    return copies[last[0]] if len(last) == 1 else None


def holds_manifest(files: Files) -> bool:
    """Whether either copy shows that cachecomp wrote this folder."""
    try:
        return bool(valid_root_copy(files)) or any(
            read_generation_copy(files, name) for name in files.folders(GENERATIONS)
        )
    except CacheError as error:
        return isinstance(error, NewerFormat)
