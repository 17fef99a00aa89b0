"""A cache that cannot be mapped where it is, since it is remote or compressed, as seen through fsspec."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from cachecomp.errors import CacheError
from cachecomp.machine import cores
from cachecomp.store.generation import GENERATIONS
from cachecomp.store.integrity import WORK, checksum_holds
from cachecomp.store.location import Location
from cachecomp.store.manifest import MANIFEST, Manifest, Shard, parse
from cachecomp.store.shards import HEADER

Item = TypeVar("Item")
Result = TypeVar("Result")
DAMAGED = f"{WORK}/damaged"  # The word that `verify` leaves for the next build.
_RANGE = 16 << 20
_TRANSFERS = 16
_ATTEMPTS = 4


class Remote:
    def __init__(self, where: Location) -> None:
        import fsspec

        self.where = where
        try:
            if isinstance(where, Path):
                self.fs, self.root = fsspec.filesystem("file", auto_mkdir=True), os.fspath(where.resolve())
            else:
                self.fs, self.root = fsspec.url_to_fs(where)
        except ImportError as error:
            extra = " cachecomp's 's3' extra (cachecomp[s3]) brings it." if str(where).startswith("s3") else ""
            raise CacheError(f"{where} needs a package that is missing: {str(error).rstrip('.')}.{extra}") from None
        except ValueError as error:
            raise CacheError(f"Cannot use {where}: {error}.") from None
        self.fs.invalidate_cache()

    @contextlib.contextmanager
    def failing_clearly(self) -> Iterator[None]:
        """Each back end has errors of its own."""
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
        return f"{self.root}/{GENERATIONS}/{generation}/{name}"

    def read(self, path: str) -> bytes | None:
        try:
            data: bytes = self.fs.cat_file(path)
        except FileNotFoundError:
            return None
        return data

    def manifest(self, generation: str | None = None) -> Manifest | None:
        data = self.read(self.path(generation, MANIFEST) if generation else f"{self.root}/{MANIFEST}")
        return None if data is None else parse(data, f"{self.where}/{MANIFEST}")

    def reported_damage(self, manifest: Manifest) -> set[str]:
        lines = (self.read(f"{self.root}/{DAMAGED}") or b"").decode().split()
        return set(lines[1:]) if lines[:1] == [manifest.generation] else set()

    def each(self, work: Callable[[Item], Result], items: Sequence[Item], label: str) -> list[Result]:
        from tqdm import tqdm

        pool = ThreadPoolExecutor(cores() if isinstance(self.where, Path) else _TRANSFERS)
        try:
            return list(tqdm(pool.map(work, items), label, len(items), unit=" shards", disable=None if items else True))
        finally:
            pool.shutdown(cancel_futures=True)

    def fetch(self, manifest: Manifest, shard: Shard, target: Path) -> bool:
        """Put the shard, uncompressed, at `target`, going on from an earlier attempt. False if it is damaged."""

        def is_intact() -> bool:
            return target.exists() and checksum_holds(str(target), HEADER[manifest.format], shard.size, shard.checksum)

        partial = target.with_name(f"{target.name}.partial")
        for _ in range(1 + partial.exists()):  # What an earlier attempt left may be at fault itself.
            if is_intact():
                return True
            if not self._download(self.path(manifest.generation, shard.path), partial):
                return False
            if manifest.compression:
                with contextlib.suppress(RuntimeError, ValueError):
                    partial.write_bytes(zstd().decode(partial.read_bytes()))
            shutil.move(partial, target)
        return is_intact()

    def _download(self, path: str, partial: Path) -> bool:
        try:
            size = _retried(self.fs.size, path)
            with open(partial, "ab") as file:
                for start in range(file.tell(), size, _RANGE):
                    file.write(_retried(self.fs.cat_file, path, start=start, end=min(start + _RANGE, size)))
        except FileNotFoundError:
            return False
        return True


def _retried(call: Callable[..., Any], *args: Any, **named: Any) -> Any:
    for attempt in range(1, _ATTEMPTS):
        try:
            return call(*args, **named)
        except (FileNotFoundError, PermissionError):
            raise
        except Exception:
            time.sleep(0.1 * 2**attempt)
    return call(*args, **named)


def zstd() -> Any:
    import numcodecs

    return numcodecs.Zstd()
