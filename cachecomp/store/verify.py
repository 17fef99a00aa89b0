"""Reading every file of a cache where it is kept, to find the damaged ones."""

import tempfile
from collections.abc import Collection
from pathlib import Path

from cachecomp.store import integrity, twins, zarr
from cachecomp.store.files import LocalFiles
from cachecomp.store.frames import Frame, frames_of
from cachecomp.store.generation import Generation
from cachecomp.store.location import Location
from cachecomp.store.manifest import MANIFEST, Manifest
from cachecomp.store.pull import existing_manifest
from cachecomp.store.remote import Remote


def verify(where: Location) -> tuple[Manifest, list[str]]:
    """Returns the paths of the damaged files within the generation, and leaves word of them for the next build."""
    manifest = existing_manifest(where)
    if isinstance(where, Path) and not manifest.compression:
        generation, has_twin = Generation(where, manifest), twins.has_twin(LocalFiles(where), manifest)
        shards = integrity.damaged(generation, manifest.shards)
        if shards:
            integrity.note_intact(generation, but=shards)
        found = [*(shard.path for shard in shards), *integrity.damaged_metadata(generation)]
    else:
        remote = Remote(where)
        with remote.failing_clearly():
            has_twin = twins.has_twin(remote.files, manifest)
            found, sizes = damaged_at(remote, manifest, {shard.path for shard in manifest.shards})
            found += damaged_metadata_at(remote, manifest, zarr.metadata(manifest, lambda each: sizes.get(each.path)))
        if found:
            remote.report_damage(manifest, found)
    return manifest, found if has_twin else [MANIFEST, *found]


def damaged_at(remote: Remote, manifest: Manifest, paths: Collection[str]) -> tuple[list[str], dict[str, int]]:
    """Fetch these shards, one by one. Returns the damaged ones, and the uncompressed sizes of the others."""
    frames = frames_of(manifest)
    indices = {frame.index_shard.path for frame in frames if frame.index_shard and frame.shard.path in paths}
    sizes = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()

        def is_intact(frame: Frame) -> bool:
            path = frame.shard.path
            if holds := remote.fetch(manifest, frame, folder):
                sizes[path] = (folder / path).stat().st_size
            if path not in indices:
                (folder / path).unlink(missing_ok=True)
            return holds

        wanted = [frame for frame in frames if frame.shard.path in paths or frame.shard.path in indices]
        return [frame.shard.path for frame in remote.failing(is_intact, wanted, "verifying")], sizes


def damaged_metadata_at(remote: Remote, manifest: Manifest, expected: dict[str, bytes]) -> list[str]:
    folder, paths = remote.folder(manifest.generation), list(expected)
    intact = remote.each(lambda path: zarr.is_intact(manifest, folder, path, expected[path]), paths, "verifying")
    return [path for path, holds in zip(paths, intact, strict=True) if not holds]
