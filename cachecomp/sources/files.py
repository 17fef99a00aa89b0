"""Loads rows from files, which are known by a hash of their content."""

import functools
import hashlib
import os
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash
from PIL import Image

from cachecomp.errors import BadSample
from cachecomp.sources.decode import decode, decode_file
from cachecomp.sources.pillow_setup import PillowSetup
from cachecomp.sources.source import Loaded, is_bad_content
from cachecomp.text import size_text

LARGEST_IMAGE_FILE = 4 << 30
_PIECE = 1 << 16
_LARGEST_READ = 64 << 20  # A larger file is streamed, so that memory does not grow with it.
_BINARY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_STAT, _64_BITS = struct.Struct("4Q"), 2**64 - 1
# A file changed this lately could change again within the same tick of a fine or a coarse clock, unseen.
_FINE_TICK, _COARSE_TICK = 20_000_000, 2_000_000_000


def read(path: str) -> bytes | None:
    """A file's bytes, or None if it is too large to hold. For a tiny file, `open` would cost as much as decoding."""
    descriptor = os.open(path, _BINARY)
    try:
        pieces = [os.read(descriptor, _PIECE)]
        if len(pieces[0]) == _PIECE and os.fstat(descriptor).st_size > _LARGEST_READ:
            return None
        while pieces[-1]:
            pieces.append(os.read(descriptor, _PIECE << min(2 * (len(pieces) - 1), 8)))
        return pieces[0] if len(pieces) == 2 else b"".join(pieces)
    finally:
        os.close(descriptor)


def in_bursts(paths: Iterable[str]) -> Iterator[bytes | None]:
    """Read small files several at a time, since a read between decodes costs the decoder its warm caches.

    Yields each file's bytes, or None where it is left to the decoder: a large file, or one that cannot be read.
    """
    burst: list[bytes | None] = []
    size = 0
    for path in paths:
        try:
            burst.append(data := read(path))
            size += len(data or b"")
        except OSError:
            burst.append(None)
        if size >= _PIECE:
            yield from burst
            burst, size = [], 0
    yield from burst


def content_key(path: str) -> bytes:
    """A 16-byte hash of a file's content."""
    if (data := read(path)) is not None:
        return xxhash.xxh3_128_digest(data)
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).digest()


def stat_signature(path: str, status: os.stat_result) -> bytes:
    """A 16-byte hash that changes whenever the file does. Empty if the file is too new for that to hold."""
    changed = status.st_ctime_ns
    age = abs(time.time_ns() - changed)
    if age < _FINE_TICK or (age < _COARSE_TICK and changed % 1_000_000 == 0):
        return b""
    said = _STAT.pack(status.st_size, status.st_mtime_ns & _64_BITS, changed & _64_BITS, status.st_ino & _64_BITS)
    return xxhash.xxh3_128_digest(said + path.encode("utf-8", "surrogatepass"))


def _is_too_large(path: str) -> bool:
    return os.path.getsize(path) > LARGEST_IMAGE_FILE


@dataclass
class Decoder:
    """torchvision's default loader, but quicker. Its values are `Decoded` pixels, which stand for PIL images."""

    mode: str = "RGB"
    exif: bool = False
    own_code: Sequence[Any] = ()

    @functools.cached_property
    def _fast_jpeg(self) -> bool:
        return not PillowSetup.current().changes_jpeg

    def key(self, path: str) -> bytes:
        """The hash of the file's content. A file past the limit is refused whatever it holds, so it is not read."""
        if _is_too_large(path):
            return xxhash.xxh3_128_digest(f"a file of {os.path.getsize(path)} bytes".encode())
        return content_key(path)

    def __call__(self, path: str, data: bytes | None = None) -> Loaded:
        if data is None:
            data = read(path)
        if data is not None:
            decoded = decode(data, mode=self.mode, exif=self.exif, fast_jpeg=self._fast_jpeg)
            return decoded, xxhash.xxh3_128_digest(data), decoded.rotated
        if _is_too_large(path):
            raise BadSample(
                f"The file takes {size_text(os.path.getsize(path))}, and the limit for an image is 4 GiB. If it is an "
                "image, give the dataset a `loader=` of your own."
            )
        key = content_key(path)
        with open(path, "rb") as file:
            decoded = decode_file(file, mode=self.mode, exif=self.exif)
        return decoded, key, decoded.rotated


@dataclass
class CustomLoader:
    """The `loader` of an ImageFolder or DatasetFolder, where that is not torchvision's default."""

    loader: Callable[[Any], Any]
    path_type: Callable[[str], Any] = str  # As the dataset lists them.

    def key(self, path: str) -> bytes:
        """A hash of the file's content, name and folder, all of which a loader sees. Folders further up may move."""
        # Hashing a huge file would take long, so it is known by what `stat` says, and is made again if it is copied.
        content = stat_signature(path, os.stat(path)) if _is_too_large(path) else b""
        content = content or content_key(path)
        return xxhash.xxh3_128_digest(content + os.fsencode("/".join(path.split(os.sep)[-2:])))

    @property
    def own_code(self) -> Sequence[Any]:
        return [self.loader]

    def __call__(self, path: str) -> Loaded:
        key = self.key(path)
        try:
            value = self.loader(self.path_type(path))
            if isinstance(value, Image.Image):
                value.load()  # `Image.open` reads lazily, and would fail only in the first step.
            if value is None:
                raise ValueError("the loader gave None")
        except Exception as error:
            if is_bad_content(error):
                raise BadSample(f"{type(error).__name__}: {error}") from error
            raise
        return value, key, False
