"""Publishing a generation that was built on this node to a remote or compressed cache."""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from cachecomp.errors import CacheError
from cachecomp.store import manifest_copies, splits, zarr
from cachecomp.store.files import GENERATIONS, PARTIAL, WORK, read_note
from cachecomp.store.generation import Generation
from cachecomp.store.location import Location
from cachecomp.store.manifest import MANIFEST, Compression, Manifest, Shard
from cachecomp.store.output import OutputFolder, foreign_files
from cachecomp.store.pull import changed_files, note_signatures, pull, unchanged_shards, uncompressed
from cachecomp.store.remote import DAMAGED, Remote, zstd
from cachecomp.store.target import Target
from cachecomp.store.verify import damaged_at, damaged_metadata_at

# A first build leaves one random token both at the remote and in its local copy. While they agree, it may resume.
_CLAIM = f"{WORK}/claim"
_CLAIM_BYTES = 32


class Destination(Target):
    """The `Target` for a remote or compressed cache.

    The build writes to `output`, its local copy, which is then uploaded.
    """

    def __init__(self, where: Location, output: OutputFolder, compression: Compression | None) -> None:
        super().__init__(where, output)
        self._remote, self._compression = Remote(where), compression
        self.files = self._remote.files
        self._folder = OutputFolder(where) if isinstance(where, Path) else None
        self._old: Manifest | None = None  # The remote's generation before this build.
        self._damaged: set[str] = set()  # Among its files.
        self._intact: list[bytes] = []  # The signatures of its other shards.

    def failing_clearly(self) -> contextlib.AbstractContextManager[None]:
        return self._remote.failing_clearly()

    @contextlib.contextmanager
    def lock(self, on_wait: Callable[[], None]) -> Iterator[None]:
        folder_lock = self._folder.lock(on_wait) if self._folder else contextlib.nullcontext()
        with self.output.lock(on_wait), folder_lock:
            yield

    def prepare(self) -> None:
        """Make the local copy what the build should start from."""
        with self.failing_clearly():
            self._old = old = self._stored_manifest()
            if old is None:
                self._begin()
                return
            # Before the pull, which would drop it to mend the published generation.
            self.output.start = self._uncommitted(old)
            self._damaged = self._remote.reported_damage(old)
            if self.output.start is None:
                self._damaged |= {shard.path for shard in pull(self._remote, old, self.output, whole=False)}
            signatures = self._remote.signatures(old.generation)
            self._damaged.update(
                damaged_at(self._remote, old, changed_files(self.output, signatures) - self._damaged)[0]
            )
            intact = {shard.path for shard in old.shards} - self._damaged
            self._intact = [signature for path, signature in signatures.items() if path in intact]

    def _stored_manifest(self) -> Manifest | None:
        """Read the remote's current manifest.

        If the root's is missing, the cache counts as deleted; if it is damaged, the generation's copy stands in.
        """
        if committed := splits.committed(self.files, splits.valid_record(self.files)):
            with contextlib.suppress(PermissionError):
                self.publish(committed)
            return committed
        manifest = manifest_copies.valid_root_copy(self.files)
        if manifest is None and self._remote.fs.exists(f"{self._remote.root}/{MANIFEST}"):
            return manifest_copies.recover_manifest(self.files, self.output.latest())
        return manifest

    def _begin(self) -> None:
        """Claim a place that holds no cache, and drop whatever the local copy has of a deleted one."""
        remote, copy = self._remote, self.output
        if not self._folder:
            self._refuse_foreign()
        self.require_writable()
        claim = read_note(copy.root / _CLAIM, _CLAIM_BYTES)
        if claim and claim == remote.read_note(_CLAIM, _CLAIM_BYTES) and not (copy.root / MANIFEST).exists():
            copy.start = manifest_copies.read_generation_copy(copy.files, copy.latest())
            return
        copy.forget()
        claim = uuid.uuid4().hex.encode()
        for files in (self.files, copy.files):
            files.write(_CLAIM, claim)

    def _refuse_foreign(self) -> None:
        """Raise if the remote holds files that cachecomp did not write."""
        try:
            paths = self._remote.fs.ls(self._remote.root, detail=False)
        except FileNotFoundError:
            return
        names = {path.rstrip("/").rpartition("/")[2] for path in paths}
        ours = {GENERATIONS, WORK, ""}
        if names & {GENERATIONS, WORK}:
            ours |= {MANIFEST, MANIFEST + PARTIAL}
        if names - ours:
            raise foreign_files(self.where, sorted(names - ours))

    def published(self) -> Manifest | None:
        return self._old

    def is_writable(self) -> bool:
        """Whether both the local copy and the remote can be written to. Only an attempt tells that of a URL."""
        if self._folder:
            return self.output.writable and self._folder.writable
        with self.failing_clearly(), contextlib.suppress(PermissionError):
            self.files.write(_CLAIM, b"")
            return self.output.writable
        return False

    def store(self, generation: Generation) -> Manifest:
        """Upload the generation's files that the remote lacks or has damaged.

        Returns the manifest that readers will get.
        """
        manifest = msgspec.structs.replace(generation.manifest, compression=self._compression)
        with self.failing_clearly():
            # First, so that what an interrupted upload leaves can be told from other people's files.
            if not manifest_copies.has_generation_copy(self.files, manifest):
                self.files.write(manifest_copies.generation_copy_path(manifest.generation), manifest.to_json())
            there = self._remote.signatures(manifest.generation)
            sent = self._store_shards(generation, manifest, set(there))
            changed = changed_files(self.output, there)
            expected = zarr.metadata_from(manifest, generation.folder)
            doubtful = {path: data for path, data in expected.items() if path in changed or path in self._damaged}
            wrong = [*(expected.keys() - there.keys()), *damaged_metadata_at(self._remote, manifest, doubtful)]
            folder = self._remote.folder(manifest.generation)
            self._remote.each(lambda path: folder.write(path, expected[path]), wrong, "storing")
            if (sent or wrong or changed) and self.output.writable:
                note_signatures(self.output, [*self._intact, *self._remote.signatures(manifest.generation).values()])
        return manifest

    def _store_shards(self, generation: Generation, manifest: Manifest, there: set[str]) -> list[Shard]:
        """Upload the shards that are not `there` or are damaged, and return them.

        Unchanged ones are copied within the remote.
        """
        remote, old = self._remote, self._old
        folder = remote.folder(manifest.generation)
        is_new = old is None or old.generation != manifest.generation
        kept: set[str] = set()
        if old and is_new and not self._folder:
            kept = unchanged_shards(old, manifest) - self._damaged

        def send(shard: Shard) -> None:
            if old and shard.path in kept:
                with contextlib.suppress(FileNotFoundError):
                    remote.fs.cp_file(
                        remote.path(old.generation, shard.path), remote.path(manifest.generation, shard.path)
                    )
                    return
            data = (generation.folder / shard.path).read_bytes()
            folder.write(shard.path, zstd().encode(data) if self._compression else data)

        missing = [shard for shard in manifest.shards if shard.path not in there or shard.path in self._damaged]
        remote.each(send, missing, "storing")
        return missing

    def finish(self, generation: Generation) -> None:
        """Publish the local copy too, and delete old generations on both sides."""
        name, old = generation.manifest.generation, self._old
        if self.output.writable and self.output.published() != generation.manifest:
            self.output.publish(uncompressed(generation.manifest))
        super().finish(generation)
        generation.location = self._folder.root if self._folder else self.where
        if self._damaged:
            with self.failing_clearly(), contextlib.suppress(FileNotFoundError):
                self._remote.fs.rm_file(f"{self._remote.root}/{DAMAGED}")
        if self._folder and self._folder.writable:
            self._folder.tidy(keep=name)
        elif not self._folder and old and old.generation != name and old.replaces not in (None, name):
            self._remove(old.replaces or "")  # The generation just replaced stays, for nodes that are fetching it now.

    def _remove(self, name: str) -> None:
        """Delete a generation at the remote, if that is possible."""
        with contextlib.suppress(CacheError, OSError):
            if manifest := manifest_copies.read_generation_copy(self.files, name):
                paths = [*(shard.path for shard in manifest.shards), *zarr.metadata_paths(manifest), MANIFEST]
                self._remote.fs.rm([self._remote.path(name, path) for path in paths])
