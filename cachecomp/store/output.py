"""The folder that a build writes to: claiming it, adding a generation to it, and clearing out old ones."""

import contextlib
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from cachecomp import tuning
from cachecomp.errors import CacheError
from cachecomp.store import manifest_copies, splits
from cachecomp.store.files import GENERATIONS, PARTIAL, READ_ONLY, WORK, LocalFiles, flush, make_way, read_note
from cachecomp.store.generation import Generation, try_lock, try_open
from cachecomp.store.manifest import MANIFEST, Manifest, parse
from cachecomp.store.zarr import metadata_paths

_IGNORED_FILES = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found", ".gitignore", ".gitkeep", splits.FOLDER}
_LATEST = f"{WORK}/latest"  # The name of the generation that was added last, whether it was committed or not.


def is_cache(folder: Path) -> bool:
    """Whether cachecomp has written, or begun to write, a cache here."""
    return (folder / WORK).is_dir() or manifest_copies.holds_manifest(LocalFiles(folder))


def refuse_foreign(folder: Path, ours: Callable[[Path], bool] = lambda entry: False) -> None:
    """Raise unless a folder is missing, empty or a cache. Entries for which `ours` is true do not count."""
    if folder.exists() and not folder.is_dir():
        raise CacheError(f"The output {folder} is a file. Choose a new or empty folder.")
    entries = sorted(folder.iterdir()) if folder.exists() else []
    foreign = [entry.name for entry in entries if entry.name not in _IGNORED_FILES and not ours(entry)]
    # Asked last, since another build may claim the folder at any moment.
    if foreign and not is_cache(folder):
        raise foreign_files(folder, foreign)


def foreign_files(where: Path | str, names: list[str]) -> CacheError:
    """The error for an output that holds other people's files."""
    shown = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
    return CacheError(
        f"The output {where} holds files that cachecomp did not write ({shown}). Choose a new or empty one."
    )


class OutputFolder:
    """A local cache folder that is being written: its lock, its staging area and its generations."""

    def __init__(self, root: Path) -> None:
        refuse_foreign(root)
        self.root = root.resolve()
        self.files = LocalFiles(self.root)
        self.work = self.root / WORK
        self.staging = self.work / "staging"
        self.writable = False
        self.start: Manifest | None = None  # What a build starts from, if not from the published generation.
        self._flusher = ThreadPoolExecutor(1)
        self._flushes: list[Future[None]] = []

    def published(self) -> Manifest | None:
        """The manifest of the current generation, or None if it is missing or damaged."""
        return manifest_copies.valid_root_copy(self.files)

    def latest(self) -> str:
        """The name of the generation that was added last, whether it was committed or not."""
        return read_note(self.root / _LATEST, 255).decode(errors="replace")

    def current(self) -> Generation | None:
        """Open the generation that a build can take rows from, if there is one."""
        manifest = self.start or self.published()
        if manifest and manifest.compression:
            return None
        return try_open(self.root, manifest)

    @contextlib.contextmanager
    def lock(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """Keep other builds out. A read-only cache needs no lock to be found up to date."""
        with locked(self.work, on_wait) as self.writable:
            if self.writable and (self.staging.is_symlink() or not self.staging.is_dir()):
                self.staging.unlink(missing_ok=True)
            try:
                yield
            finally:
                self._flusher.shutdown(cancel_futures=True)

    def scratch(self, prefix: str = "scratch") -> Path:
        """Return an unused path in the staging folder."""
        self.staging.mkdir(exist_ok=True)
        return self.staging / f"{prefix}-{uuid.uuid4().hex[:12]}"

    def free_space(self) -> int:
        """The free bytes on the file system where the cache is, or will be."""
        return shutil.disk_usage(next(path for path in (self.root, *self.root.parents) if path.exists())).free

    def flush_soon(self, path: Path | str) -> None:
        """Start syncing a file to the disk in the background, since `add` will have to wait for that."""
        self._flushes.append(self._flusher.submit(flush, path))

    def add(self, folder: Path, manifest: Manifest) -> Generation:
        """Make a staged folder a generation, which readers do not see until it is published."""
        data = manifest.to_json()
        manifest = parse(data, "The new manifest")  # What could not be opened must not replace what can.
        (folder / MANIFEST).write_bytes(data)
        for early in self._flushes:  # Linux reports a failed write only once.
            with contextlib.suppress(FileNotFoundError):
                early.result()
        with ThreadPoolExecutor(tuning.SYNC_THREADS) as threads:
            list(threads.map(flush, folder.rglob("*")))
        flush(folder)
        (self.root / GENERATIONS).mkdir(exist_ok=True)
        target = self.root / GENERATIONS / manifest.generation
        if target.exists():  # A local copy that was fetched again. Its readers keep the files that they have mapped.
            target.rename(self.scratch())
        folder.rename(target)
        flush(self.root / GENERATIONS)
        self.files.write(_LATEST, manifest.generation.encode())
        return Generation(self.root, manifest)

    def publish(self, manifest: Manifest) -> None:
        """Make a generation current, by replacing the root manifest."""
        self.files.write(MANIFEST, manifest.to_json())

    def restore_generation_copy(self, manifest: Manifest) -> None:
        """Restore a generation's own manifest. It is written in place, since its readers hold their locks on it."""
        path = self.root / manifest_copies.generation_copy_path(manifest.generation)
        if (
            path.parent.is_dir()
            and path.parent.resolve() == path.parent
            and not manifest_copies.has_generation_copy(self.files, manifest)
        ):
            make_way(path)
            path.write_bytes(manifest.to_json())
            flush(path)

    def tidy(self, keep: str) -> None:
        """Remove what is staged, and each other generation that nobody reads."""
        shutil.rmtree(self.staging, ignore_errors=True)
        self.remove_unread(keep)

    def forget(self) -> None:
        """Empty a local copy, but for the generations that are being read."""
        self.start = None
        shutil.rmtree(self.staging, ignore_errors=True)
        # The manifest goes last: while it is there, an attempt that was cut short is taken up again.
        for path in (self.root / _LATEST, self.root / MANIFEST):
            make_way(path)
            path.unlink(missing_ok=True)
        self.remove_unread()

    def remove_unread(self, *keep: str) -> None:
        """Delete the generations that no reader has open, except those named in `keep`."""
        for name in set(self.files.folders(GENERATIONS)) - set(keep):
            folder = self.root / GENERATIONS / name
            if folder.is_symlink():
                continue
            with contextlib.suppress(CacheError, OSError):
                if manifest := manifest_copies.read_generation_copy(self.files, name):
                    _remove_if_unread(folder, manifest)
            if not (folder / MANIFEST).exists():
                for empty, _, _ in os.walk(folder, topdown=False):
                    with contextlib.suppress(OSError):
                        os.rmdir(empty)


@contextlib.contextmanager
def locked(folder: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[bool]:
    """Hold the lock in a folder of ours, calling `on_wait` if another process has it.

    Yields False, and holds nothing, if the folder cannot be written to.
    """
    import filelock

    lock = filelock.FileLock(folder / "lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        make_way(folder / "lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            on_wait()
            lock.acquire()
    except OSError as error:
        if error.errno not in READ_ONLY:
            raise
    try:
        yield lock.is_locked
    finally:
        lock.release()


def _remove_if_unread(folder: Path, manifest: Manifest) -> None:
    """Delete a generation unless a reader holds its lock. Only the files that its manifest names are deleted."""
    with open(folder / MANIFEST, "r+b") as lease:
        if not try_lock(lease.fileno(), exclusive=True):
            return
        folders = {folder / parent for shard in manifest.shards for parent in Path(shard.path).parents}
        if any(parent.is_symlink() for parent in folders):
            return
        for path in [*(shard.path for shard in manifest.shards), *metadata_paths(manifest)]:
            (folder / path).unlink(missing_ok=True)
            if manifest.compression:
                (folder / (path + PARTIAL)).unlink(missing_ok=True)
        if sys.platform == "win32":
            lease.close()
        (folder / MANIFEST).unlink()
