"""Reading and replacing a cache's small files, such as its manifest, whatever has taken their place."""

import contextlib
import errno
import os
import stat
import sys
import uuid
from pathlib import Path
from typing import Protocol

from cachecomp.errors import CacheError

GENERATIONS = "generations"
WORK = ".cachecomp"  # The build's own folder within a cache. Readers never look at it.
PARTIAL = ".partial"  # The ending of a file that is still being written.
READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)
# Opening a FIFO for reading would wait for a writer.
READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


class Damaged(CacheError):
    """Raised for a file that is not what cachecomp wrote, and that a build would replace."""

    @staticmethod
    def at(place: object, what: str) -> "Damaged":
        return Damaged(f"The cache is damaged: {place} {what}. Build it again: only what is damaged is redone.")


class Files(Protocol):
    """Access to the small files in a folder, local or at a URL. Paths are relative to it."""

    @property
    def name(self) -> str:
        """The folder's own name, without its parents."""

    def place(self, path: str = "") -> str:
        """The whole path or URL, for messages."""

    def read(self, path: str, limit: int) -> bytes | None:
        """Return a file's bytes, or None if it is missing.

        Raises Damaged if it is not a file, or has more than `limit` bytes.
        """

    def write(self, path: str, data: bytes) -> None:
        """Replace the file in one step."""

    def folders(self, path: str = "") -> list[str]:
        """List the names of the folders in `path`, sorted. Empty if it is missing."""

    def relative(self, path: str) -> "Files":
        """Return another folder. `path` may begin with '..'."""


class LocalFiles:
    """`Files` for a local folder. It does without fsspec, which is too slow to import for opening a cache."""

    def __init__(self, root: Path) -> None:
        self.root = Path(os.path.abspath(root))

    @property
    def name(self) -> str:
        return self.root.name

    def place(self, path: str = "") -> str:
        return str(self.root / path)

    def read(self, path: str, limit: int) -> bytes | None:
        try:
            status = os.stat(self.root / path)
            check_file(self.place(path), stat.S_ISREG(status.st_mode), status.st_size, limit)
            return (self.root / path).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, path: str, data: bytes) -> None:
        target = self.root / path
        partial = target.with_name(target.name + PARTIAL)
        target.parent.mkdir(parents=True, exist_ok=True)
        make_way(partial)
        partial.write_bytes(data)
        flush(partial)
        make_way(target)
        partial.replace(target)
        flush(target.parent)

    def folders(self, path: str = "") -> list[str]:
        try:
            return sorted(entry.name for entry in os.scandir(self.root / path) if entry.is_dir())
        except (FileNotFoundError, NotADirectoryError):
            return []

    def relative(self, path: str) -> "LocalFiles":
        return LocalFiles(self.root / path)


def check_file(place: str, is_file: bool, size: int, limit: int) -> None:
    """Raise Damaged unless this is a regular file of at most `limit` bytes."""
    if not is_file:
        raise Damaged.at(place, "is not a file")
    if size > limit:
        raise Damaged.at(place, f"has {size:,} bytes, where {limit:,} is the limit")


def read_note(path: Path, limit: int) -> bytes:
    """Read one of the hint files that a build leaves, or return b"" if that fails. Such a note only saves time."""
    try:
        return LocalFiles(path.parent).read(path.name, limit) or b""
    except (Damaged, OSError):
        return b""


def make_way(path: Path) -> None:
    """Clear a path of anything but a regular file, so that one of our files can be written there.

    A folder is renamed, since its contents are not ours to delete.
    """
    try:
        mode = os.lstat(path).st_mode
    except FileNotFoundError:
        return
    if stat.S_ISDIR(mode):
        aside = path.rename(path.with_name(f"{path.name}.displaced-{uuid.uuid4().hex[:8]}"))
        with contextlib.suppress(OSError):
            aside.rmdir()
    elif not stat.S_ISREG(mode):
        path.unlink(missing_ok=True)


def flush(path: Path | str) -> None:
    """Sync a file, or a folder's entries, to the disk, so that a power cut leaves a whole cache too."""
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
