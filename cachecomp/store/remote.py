"""A cache that cannot be mapped where it is, since it is remote or compressed, as seen through fsspec."""

import contextlib
import os
import posixpath
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from cachecomp import tuning
from cachecomp.errors import CacheError
from cachecomp.machine import cores
from cachecomp.store.files import GENERATIONS, PARTIAL, WORK, Damaged, Files, LocalFiles, check_file
from cachecomp.store.integrity import is_intact
from cachecomp.store.location import Location
from cachecomp.store.manifest import Manifest
from cachecomp.store.shard_layout import ShardLayout

Item = TypeVar("Item")
Result = TypeVar("Result")
DAMAGED = f"{WORK}/damaged"  # The list of damaged files that `verify` leaves for the next build.
_ATTEMPTS = 4
# The keys of a listing, across back ends, that change when a file is written.
_SIGNS_OF_CHANGE = ("size", "ETag", "etag", "LastModified", "last_modified", "mtime", "created", "ino")


class RemoteFiles:
    """`Files` for a folder at a URL, through an fsspec file system."""

    def __init__(self, fs: Any, root: str, url: str) -> None:
        self._fs, self._root, self._url = fs, root, url

    @property
    def name(self) -> str:
        return posixpath.basename(self._root)

    def place(self, path: str = "") -> str:
        return f"{self._url}/{path}".rstrip("/")

    def read(self, path: str, limit: int) -> bytes | None:
        whole = f"{self._root}/{path}"
        try:
            self._fs.invalidate_cache()
            info = self._fs.info(whole)
            check_file(self.place(path), info["type"] != "directory", info.get("size") or 0, limit)
            if info.get("size") is not None:
                data: bytes = self._fs.cat_file(whole)
            else:  # An HTTP server need not say.
                data = self._stream(whole, limit)
        except (FileNotFoundError, NotADirectoryError):
            return None
        check_file(self.place(path), True, len(data), limit)
        return data

    def _stream(self, path: str, limit: int) -> bytes:
        data = bytearray()
        with self._fs.open(path, block_size=0) as file:
            while len(data) <= limit and (block := file.read(tuning.DOWNLOAD_RANGE_BYTES)):
                data += block
        return bytes(data)

    def write(self, path: str, data: bytes) -> None:
        """Replace a file in one step. An object store does that itself; elsewhere the file is renamed into place."""
        whole = f"{self._root}/{path}"
        if getattr(self._fs, "async_impl", False):
            self._fs.pipe_file(whole, data)
            return
        self._fs.makedirs(posixpath.dirname(whole), exist_ok=True)
        self._fs.pipe_file(whole + PARTIAL, data)
        self._fs.mv(whole + PARTIAL, whole)

    def folders(self, path: str = "") -> list[str]:
        try:
            self._fs.invalidate_cache()
            entries = self._fs.ls(f"{self._root}/{path}".rstrip("/"), detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(posixpath.basename(info["name"].rstrip("/")) for info in entries if info["type"] == "directory")

    def relative(self, path: str) -> "RemoteFiles":
        root, url = self._root, self._url
        for part in path.split("/"):
            if part != "..":
                root, url = f"{root}/{part}", f"{url}/{part}"
            elif "/" in root.rpartition("://")[2]:  # Nothing lies above a bucket or a host.
                root, url = root.rpartition("/")[0], url.rpartition("/")[0]
        return RemoteFiles(self._fs, root, url)


class Remote:
    """A remote or compressed cache's files: listing them, and fetching shards."""

    def __init__(self, where: Location) -> None:
        import fsspec

        self.where = where
        self.files: Files
        try:
            if isinstance(where, Path):
                self.fs, self.root = fsspec.filesystem("file", auto_mkdir=True), os.fspath(where.resolve())
                self.files = LocalFiles(where)
            else:
                self.fs, self.root = fsspec.url_to_fs(where)
                self.files = RemoteFiles(self.fs, self.root, where)
        except ImportError as error:
            extra = " cachecomp's 's3' extra (cachecomp[s3]) brings it." if str(where).startswith("s3") else ""
            raise CacheError(f"{where} needs a package that is missing: {str(error).rstrip('.')}.{extra}") from None
        except ValueError as error:
            raise CacheError(f"Cannot use {where}: {error}.") from None
        self.fs.invalidate_cache()

    @contextlib.contextmanager
    def failing_clearly(self) -> Iterator[None]:
        """Turn any error into a CacheError that names the cache, since each back end raises types of its own."""
        try:
            yield
        except CacheError:
            raise
        except Exception as error:
            raise CacheError(
                f"The transfer to or from {self.where} failed: {error!r}. Check the address, the credentials and the "
                "free space, then try again: it resumes."
            ) from error

    def path(self, generation: str, name: str) -> str:
        """The path of a generation's file, as `fs` spells it."""
        return f"{self.root}/{GENERATIONS}/{generation}/{name}"

    def folder(self, generation: str) -> Files:
        """A generation's folder."""
        return self.files.relative(f"{GENERATIONS}/{generation}")

    def read_note(self, path: str, limit: int) -> bytes:
        """Read a hint file, or return b"" if it is missing or damaged."""
        with contextlib.suppress(Damaged):
            return self.files.read(path, limit) or b""
        return b""

    def report_damage(self, manifest: Manifest, paths: Iterable[str]) -> None:
        """Leave a list of a generation's damaged files, for the next build to redo."""
        with contextlib.suppress(Exception):  # It may be read-only to us.
            self.files.write(DAMAGED, "\n".join([manifest.generation, *paths]).encode())

    def reported_damage(self, manifest: Manifest) -> set[str]:
        """The paths that `report_damage` listed for this generation."""
        lines = self.read_note(DAMAGED, 1024 * len(manifest.shards)).decode(errors="replace").split()
        return set(lines[1:]) if lines[:1] == [manifest.generation] else set()

    def signatures(self, generation: str) -> dict[str, bytes]:
        """For each file of a generation, by its path there, a digest that changes when the file does."""
        self.fs.invalidate_cache()
        folder, signatures = self.path(generation, ""), {}
        for path, info in self.fs.find(folder, detail=True).items():
            signs = repr([path, *(info.get(key) for key in _SIGNS_OF_CHANGE)])
            signatures[path.removeprefix(folder)] = xxhash.xxh3_64_hexdigest(signs.encode()).encode()
        return signatures

    def each(self, work: Callable[[Item], Result], items: Sequence[Item], label: str) -> list[Result]:
        """Call `work` on all items, on several threads and with a progress bar. Results are in order."""
        from tqdm import tqdm

        pool = ThreadPoolExecutor(cores() if isinstance(self.where, Path) else tuning.TRANSFER_THREADS)
        try:
            return list(tqdm(pool.map(work, items), label, len(items), unit=" shards", disable=None if items else True))
        finally:
            pool.shutdown(cancel_futures=True)

    def failing(
        self, test: Callable[[ShardLayout], bool], layouts: Sequence[ShardLayout], label: str
    ) -> list[ShardLayout]:
        """Return the shards that fail a test.

        Those of unequal rows come last, since their headers are checked against their index.
        """
        equal = [layout for layout in layouts if not layout.index_shard]
        unequal = [layout for layout in layouts if layout.index_shard]
        passed = self.each(test, equal, label) + self.each(test, unequal, label)
        return [layout for layout, ok in zip(equal + unequal, passed, strict=True) if not ok]

    def fetch(self, manifest: Manifest, layout: ShardLayout, folder: Path) -> bool:
        """Put a shard, uncompressed, in a folder, going on from an earlier attempt. False if it is damaged."""
        target = folder / layout.shard.path
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(target.name + PARTIAL)
        attempts = 2 if partial.exists() else 1  # What an earlier attempt left may be at fault itself.
        for _ in range(attempts):
            if is_intact(folder, layout):
                return True
            if not self._download(self.path(manifest.generation, layout.shard.path), partial):
                return False
            if manifest.compression:
                try:
                    partial.write_bytes(zstd().decode(partial.read_bytes()))
                except (RuntimeError, ValueError, MemoryError, OverflowError):
                    partial.unlink()
                    continue
            partial.replace(target)
        return is_intact(folder, layout)

    def _download(self, path: str, partial: Path) -> bool:
        """Append the rest of a remote file to `partial`. False if the file is missing."""
        try:
            size = _retried(self.fs.size, path)
            with open(partial, "ab") as file:
                for start in range(file.tell(), size, tuning.DOWNLOAD_RANGE_BYTES):
                    file.write(
                        _retried(
                            self.fs.cat_file, path, start=start, end=min(start + tuning.DOWNLOAD_RANGE_BYTES, size)
                        )
                    )
        except (FileNotFoundError, IsADirectoryError):
            return False
        return True


def _retried(call: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """Call a function, and again after a pause if it fails in a way that may pass."""
    for attempt in range(1, _ATTEMPTS):
        try:
            return call(*args, **named)
        except (FileNotFoundError, IsADirectoryError, PermissionError):
            raise
        except Exception:
            time.sleep(0.1 * 2**attempt)
    return call(*args, **named)


def zstd() -> Any:
    """The codec of compressed caches. Its library is imported only when there is one."""
    import numcodecs

    return numcodecs.Zstd()
