"""Reading every file of a cache where it is kept, to find the damaged ones."""

import tempfile
from collections.abc import Collection
from pathlib import Path

from cachecomp.store import integrity, manifest_copies, zarr
from cachecomp.store.files import LocalFiles
from cachecomp.store.generation import Generation
from cachecomp.store.location import Location
from cachecomp.store.manifest import MANIFEST, Manifest
from cachecomp.store.pull import existing_manifest
from cachecomp.store.remote import Remote
from cachecomp.store.shard_layout import ShardLayout, shard_layouts


def verify(where: Location) -> tuple[Manifest, list[str]]:
    """Check every file of a cache. Returns its manifest, and the paths of the damaged files within the generation.

    The damage is recorded, so that the next build redoes those files.
    """
    manifest = existing_manifest(where)
    if isinstance(where, Path) and not manifest.compression:
        generation = Generation(where, manifest)
        has_generation_copy = manifest_copies.has_generation_copy(LocalFiles(where), manifest)
        shards = integrity.damaged(generation, manifest.shards)
        if shards:
            integrity.note_intact(generation, but=shards)
        found = [*(shard.path for shard in shards), *integrity.damaged_metadata(generation)]
    else:
        remote = Remote(where)
        with remote.failing_clearly():
            has_generation_copy = manifest_copies.has_generation_copy(remote.files, manifest)
            found, sizes = damaged_at(remote, manifest, {shard.path for shard in manifest.shards})
            found += damaged_metadata_at(remote, manifest, zarr.metadata(manifest, lambda shard: sizes.get(shard.path)))
        if found:
            remote.report_damage(manifest, found)
    if not has_generation_copy:
        found.insert(0, MANIFEST)
    return manifest, found


def damaged_at(remote: Remote, manifest: Manifest, paths: Collection[str]) -> tuple[list[str], dict[str, int]]:
    """Fetch these shards, one by one. Returns the damaged ones, and the uncompressed sizes of the others."""
    layouts = shard_layouts(manifest)
    indices = {layout.index_shard.path for layout in layouts if layout.index_shard and layout.shard.path in paths}
    sizes = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()

        def is_intact(layout: ShardLayout) -> bool:
            path = layout.shard.path
            if holds := remote.fetch(manifest, layout, folder):
                sizes[path] = (folder / path).stat().st_size
            if path not in indices:
                (folder / path).unlink(missing_ok=True)
            return holds

        wanted = [layout for layout in layouts if layout.shard.path in paths or layout.shard.path in indices]
        return [layout.shard.path for layout in remote.failing(is_intact, wanted, "verifying")], sizes


def damaged_metadata_at(remote: Remote, manifest: Manifest, expected: dict[str, bytes]) -> list[str]:
    """Return the paths of the remote's Zarr metadata files that are not as `expected`."""
    folder, paths = remote.folder(manifest.generation), list(expected)
    intact = remote.each(lambda path: zarr.is_intact(manifest, folder, path, expected[path]), paths, "verifying")
    return [path for path, holds in zip(paths, intact, strict=True) if not holds]
