"""Publishing a generation that was built on this node to a remote or compressed cache."""

import contextlib
import tempfile
import uuid
from pathlib import Path

import msgspec

from cachecomp.errors import CacheError
from cachecomp.store import zarr
from cachecomp.store.generation import GENERATIONS, Generation
from cachecomp.store.integrity import WORK
from cachecomp.store.manifest import MANIFEST, Compression, Manifest, Shard
from cachecomp.store.output import Output, foreign_files
from cachecomp.store.pull import pull, unchanged_shards
from cachecomp.store.remote import DAMAGED, Remote, zstd


class Destination:
    """Its methods are called under the lock of the local copy."""

    def __init__(self, remote: Remote, compression: Compression | None) -> None:
        self.remote, self._compression = remote, compression
        self._damaged: set[str] = set()
        self._local = Output(remote.where) if isinstance(remote.where, Path) else None

    def bring(self, copy: Output) -> None:
        """Make the local copy what the next build should start from."""
        remote = self.remote
        with remote.failing_clearly():
            manifest, local = remote.manifest(), copy.current()
            if manifest is None:
                with contextlib.suppress(FileNotFoundError):
                    names = {path.rstrip("/").rpartition("/")[2] for path in remote.fs.ls(remote.root, detail=False)}
                    if not self._local and (foreign := sorted(names - {GENERATIONS, WORK, ""})):
                        raise foreign_files(remote.where, foreign)
                return
            self._damaged = remote.reported_damage(manifest)
            if not (local and local.manifest.replaces == manifest.generation):  # Else its upload is still to finish.
                self._damaged |= {shard.path for shard in pull(remote, manifest, copy, whole=False)}

    def publish(self, generation: Generation) -> None:
        with self.remote.failing_clearly(), self._local.lock(lambda: None) if self._local else contextlib.nullcontext():
            self._publish(generation)
            if self._local and self._local.writable:
                self._local.tidy(keep=generation.manifest.generation)
        generation.location = self._local.root if self._local else self.remote.where

    def _publish(self, generation: Generation) -> None:
        remote, fs, name = self.remote, self.remote.fs, generation.manifest.generation
        old = remote.manifest()
        is_new = old is None or old.generation != name
        manifest = msgspec.structs.replace(
            generation.manifest, compression=self._compression, replaces=old.generation if old else None
        )
        there = set(fs.find(remote.path(name, "")))
        missing = [s for s in manifest.shards if remote.path(name, s.path) not in there or s.path in self._damaged]
        kept = unchanged_shards(old, manifest) - self._damaged if old and is_new else set()
        if is_new:  # First, so that what an interrupted upload leaves can be told from other people's files.
            self._write(remote.path(name, MANIFEST), manifest.to_json())

        def send(shard: Shard) -> None:
            target = remote.path(name, shard.path)
            if old and shard.path in kept and not self._local:
                with contextlib.suppress(FileNotFoundError):
                    return fs.cp_file(remote.path(old.generation, shard.path), target)  # type: ignore[no-any-return]
            data = (generation.folder / shard.path).read_bytes()
            self._write(target, zstd().encode(data) if self._compression else data)

        remote.each(send, missing, "storing")
        if self._damaged:
            with contextlib.suppress(FileNotFoundError):
                fs.rm_file(f"{remote.root}/{DAMAGED}")
        if not is_new:
            return
        if manifest.format == "zarr":
            with tempfile.TemporaryDirectory() as folder:
                zarr.write_metadata(manifest, generation.folder, Path(folder))
                paths = zarr.metadata_paths(manifest)
                remote.each(
                    lambda path: self._write(remote.path(name, path), Path(folder, path).read_bytes()), paths, "storing"
                )
        self._write(f"{remote.root}/{MANIFEST}", manifest.to_json())
        # The generation just replaced stays, for nodes that are fetching it now.
        if not self._local and old and old.replaces not in (None, name):
            self._remove(old.replaces)

    def _write(self, path: str, data: bytes) -> None:
        """An object appears whole or not at all; a file has to be renamed into place."""
        fs = self.remote.fs
        if getattr(fs, "async_impl", False):
            return fs.pipe_file(path, data)  # type: ignore[no-any-return]
        temporary = f"{self.remote.root}/{WORK}/staging/{uuid.uuid4().hex}"
        for each in (temporary, path):
            fs.makedirs(each.rpartition("/")[0], exist_ok=True)
        fs.pipe_file(temporary, data)
        fs.mv(temporary, path)

    def _remove(self, name: str | None) -> None:
        with contextlib.suppress(CacheError, OSError):
            manifest: Manifest | None = self.remote.manifest(name)
            if name and manifest:
                paths = [*(shard.path for shard in manifest.shards), *zarr.metadata_paths(manifest), MANIFEST]
                self.remote.fs.rm([self.remote.path(name, path) for path in paths])
