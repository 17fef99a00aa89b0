"""Fetching a remote or compressed cache into a plain copy on this node, once for all its processes."""

import contextlib
import tempfile
from pathlib import Path

import msgspec

from cachecomp.errors import CacheError
from cachecomp.store import integrity
from cachecomp.store.assembly import link
from cachecomp.store.generation import GENERATIONS, Generation
from cachecomp.store.location import Location, copy_of
from cachecomp.store.manifest import MANIFEST, Manifest, Shard
from cachecomp.store.mapped import damage
from cachecomp.store.output import Output
from cachecomp.store.remote import DAMAGED, Remote
from cachecomp.text import size_text


def open_generation(where: Location, name: str | None = None) -> Generation:
    """The current generation of a cache anywhere, or the named one, in a form that can be mapped."""
    is_here = name is not None and (copy_of(where) / GENERATIONS / name / MANIFEST).exists()
    if not is_here and isinstance(where, Path) and not (generation := Generation(where, name)).manifest.compression:
        return generation
    output, remote = Output(copy_of(where)), Remote(where)
    with remote.failing_clearly():
        if not is_here and not output.root.exists():
            _existing(remote)  # A mistyped address should leave no folder behind.
        with output.lock(lambda: None):
            if not is_here:
                _pull_current(remote, output)
            generation = Generation(output.root, name)
    generation.location = where.resolve() if isinstance(where, Path) else where
    return generation


def _pull_current(remote: Remote, output: Output) -> None:
    manifest = _existing(remote)
    while missing := pull(remote, manifest, output, whole=True):
        previous, manifest = manifest, _existing(remote)  # A build may have replaced it meanwhile.
        if manifest.generation == previous.generation:
            raise damage(remote.path(manifest.generation, missing[0].path), "is missing or fails its checksum")


def _existing(remote: Remote) -> Manifest:
    if manifest := remote.manifest():
        return manifest
    raise CacheError(f"There is no cache at {remote.where}. Name one split, or build it first.")


def pull(remote: Remote, manifest: Manifest, output: Output, whole: bool) -> list[Shard]:
    """Returns the shards that are damaged at the remote. Unless it must be `whole`, the copy is made without them."""
    local = output.current()
    plain, kept = msgspec.structs.replace(manifest, compression=None), set()
    if local:
        bad = {shard.path for shard in integrity.damaged(local, integrity.touched(local))}
        if local.manifest.generation == manifest.generation and not bad:
            return []
        kept = unchanged_shards(local.manifest, plain) - bad
    if not output.writable:
        raise CacheError(f"{remote.where} needs a local copy, but {output.root} is read-only. Set CACHECOMP_HOME.")
    folder = output.staging / manifest.generation
    wanted = [shard for shard in manifest.shards if shard.path not in kept]
    needed = sum(shard.size for shard in wanted if not (folder / shard.path).exists())
    if needed > output.free_space():
        raise CacheError(
            f"A local copy of {remote.where} needs {size_text(needed)}, but {output.root} has "
            f"{size_text(output.free_space())} free. Set CACHECOMP_HOME to a folder on a larger disk."
        )
    for shard in manifest.shards:
        (folder / shard.path).parent.mkdir(parents=True, exist_ok=True)
        if local and shard.path in kept and not (folder / shard.path).exists():
            link(local.folder / shard.path, folder / shard.path)
    fetched = remote.each(lambda shard: remote.fetch(manifest, shard, folder / shard.path), wanted, "fetching")
    missing = [shard for shard, intact in zip(wanted, fetched, strict=True) if not intact]
    if not (missing and whole):
        for shard in missing:
            (folder / f"{shard.path}.partial").unlink(missing_ok=True)
        output.publish(folder, plain)
        if local:
            local.close()
        integrity.note_intact(Generation(output.root), but=missing)
        output.tidy(keep=manifest.generation)
    return missing


def unchanged_shards(old: Manifest, new: Manifest) -> set[str]:
    """The paths at which two generations hold the same file: the same rows, header, padding and compression."""

    def files(manifest: Manifest) -> set[tuple[str, object]]:
        return {
            (shard.path, (shard.checksum, manifest.compression, array.leaf.stored, array.shape, array.shard_rows))
            for array in manifest.arrays
            for shard in array.shards
        }

    return {path for path, _ in files(old) & files(new)}


def verify(where: Location) -> tuple[Manifest, list[Shard]]:
    """Read every shard where it is kept, and leave word of the damaged ones for the next build."""
    if isinstance(where, Path) and not (generation := Generation(where)).manifest.compression:
        if found := integrity.damaged(generation, generation.manifest.shards):
            integrity.note_intact(generation, but=found)
        return generation.manifest, found
    remote = Remote(where)

    def is_intact(shard: Shard) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            return remote.fetch(manifest, shard, Path(folder, "shard"))

    with remote.failing_clearly():
        manifest = _existing(remote)
        intact = remote.each(is_intact, manifest.shards, "verifying")
    if found := [shard for shard, holds in zip(manifest.shards, intact, strict=True) if not holds]:
        with contextlib.suppress(Exception):  # It may be read-only to us.
            word = "\n".join([manifest.generation, *(shard.path for shard in found)])
            remote.fs.pipe_file(f"{remote.root}/{DAMAGED}", word.encode())
    return manifest, found
