"""The folder that a build writes to: claiming it, publishing a generation in it, and clearing out old ones."""

import contextlib
import errno
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from cachecomp.errors import CacheError
from cachecomp.store.generation import GENERATIONS, Generation, read_manifest, try_lock
from cachecomp.store.integrity import WORK
from cachecomp.store.manifest import MANIFEST, Manifest, NewerFormat, parse
from cachecomp.store.zarr import metadata_paths

_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found", ".gitignore", ".gitkeep"}


def is_cache(folder: Path) -> bool:
    """Whether cachecomp has written, or begun to write, a cache here."""
    try:
        return (folder / WORK).is_dir() or bool(read_manifest(folder))
    except CacheError as error:
        return isinstance(error, NewerFormat)


def refuse_foreign(folder: Path, ours: Callable[[Path], bool] = lambda entry: False) -> None:
    if folder.exists() and not folder.is_dir():
        raise CacheError(f"The output {folder} is a file. Choose a new or empty folder.")
    entries = sorted(folder.iterdir()) if folder.exists() else []
    foreign = [entry.name for entry in entries if entry.name not in _LITTER and not ours(entry)]
    # Asked last, since another build may claim the folder at any moment.
    if foreign and not is_cache(folder):
        raise foreign_files(folder, foreign)


def foreign_files(where: Path | str, names: list[str]) -> CacheError:
    shown = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
    return CacheError(
        f"The output {where} holds files that cachecomp did not write ({shown}). Choose a new or empty one."
    )


class Output:
    def __init__(self, root: Path) -> None:
        refuse_foreign(root)
        self.root = root.resolve()
        self.work = self.root / WORK
        self.staging = self.work / "staging"
        self.writable = False
        self._flusher = ThreadPoolExecutor(1)
        self._flushes: list[Future[None]] = []

    def current(self) -> Generation | None:
        """None if there is none that a build could take rows from."""
        try:
            generation = Generation(self.root)
            return None if generation.manifest.compression else generation
        except NewerFormat:
            raise
        except CacheError:
            return None

    @contextlib.contextmanager
    def lock(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """Keep other builds out. A read-only cache needs no lock to be found up to date."""
        import filelock

        lock = filelock.FileLock(self.work / "lock")
        try:
            self.work.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                on_wait()
                lock.acquire()
            self.writable = True
        except OSError as error:
            if error.errno not in _READ_ONLY:
                raise
        try:
            yield
        finally:
            self._flusher.shutdown(cancel_futures=True)
            lock.release()

    def scratch(self, prefix: str = "scratch") -> Path:
        """A new name in the staging folder."""
        self.staging.mkdir(exist_ok=True)
        return self.staging / f"{prefix}-{uuid.uuid4().hex[:12]}"

    def free_space(self) -> int:
        return shutil.disk_usage(next(each for each in (self.root, *self.root.parents) if each.exists())).free

    def flush_soon(self, path: Path | str) -> None:
        """Publishing waits for the disk, which may as well start now."""
        self._flushes.append(self._flusher.submit(flush, path))

    def publish(self, folder: Path, manifest: Manifest) -> None:
        """Make a staged folder the current generation. The last rename is the only step that readers see."""
        pointer = self.scratch()
        parse(manifest.to_json(), "The new manifest")  # What could not be opened must not replace what can.
        for path in (folder / MANIFEST, pointer):
            path.write_bytes(manifest.to_json())
        for early in self._flushes:  # Linux reports a failed write only once.
            with contextlib.suppress(FileNotFoundError):
                early.result()
        for path in (pointer, *folder.rglob("*"), folder):
            flush(path)
        (self.root / GENERATIONS).mkdir(exist_ok=True)
        target = self.root / GENERATIONS / manifest.generation
        if target.exists():  # A local copy that was fetched again. Its readers keep the files that they have mapped.
            target.rename(self.scratch())
        folder.rename(target)
        flush(self.root / GENERATIONS)
        pointer.replace(self.root / MANIFEST)
        flush(self.root)

    def tidy(self, keep: str) -> None:
        """Remove what is staged, and each other generation that nobody reads."""
        shutil.rmtree(self.staging, ignore_errors=True)
        for folder in (self.root / GENERATIONS).iterdir():
            if folder.name != keep and not folder.is_symlink():
                with contextlib.suppress(CacheError, OSError):
                    _remove_unread(folder)
                for empty, _, _ in os.walk(folder, topdown=False) if not (folder / MANIFEST).exists() else ():
                    with contextlib.suppress(OSError):
                        os.rmdir(empty)


def _remove_unread(folder: Path) -> None:
    """Removes only what the generation's manifest names."""
    manifest = read_manifest(folder)
    with open(folder / MANIFEST, "r+b") as lease:
        if not try_lock(lease.fileno(), exclusive=True):
            return
        files = [folder / shard.path for shard in manifest.shards]
        folders = {folder / each for shard in manifest.shards for each in Path(shard.path).parents}
        if any(each.is_symlink() for each in folders):
            return
        for file in files + [folder / path for path in metadata_paths(manifest)]:
            file.unlink(missing_ok=True)
        if sys.platform == "win32":
            lease.close()
        (folder / MANIFEST).unlink()


def flush(path: Path | str) -> None:
    """Have a file or a folder's entries reach the disk, so that a power cut leaves a whole cache too."""
    if sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
