"""Reads and hashes files quickly, whether they are tiny or huge."""

import hashlib
import os
import struct
from collections.abc import Iterable, Iterator

import xxhash

_CHUNK = 1 << 16
_LARGEST_READ = 64 << 20  # A larger file is streamed, so that memory does not grow with it.
_BINARY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_STAT, _64_BITS = struct.Struct("4Q"), 2**64 - 1
# A file changed this lately could change again within the same tick of a fine or a coarse clock, unseen.
_FINE_TICK, _COARSE_TICK = 20_000_000, 2_000_000_000


def read(path: str) -> bytes | None:
    """A file's bytes, or None if it is too large to hold. For a tiny file, `open` would cost as much as decoding."""
    descriptor = os.open(path, _BINARY)
    try:
        chunks = [os.read(descriptor, _CHUNK)]
        if len(chunks[0]) == _CHUNK and os.fstat(descriptor).st_size > _LARGEST_READ:
            return None
        while chunks[-1]:
            chunks.append(os.read(descriptor, _CHUNK << min(2 * (len(chunks) - 1), 8)))
        return chunks[0] if len(chunks) == 2 else b"".join(chunks)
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
        if size >= _CHUNK:
            yield from burst
            burst, size = [], 0
    yield from burst


def content_key(path: str) -> bytes:
    """A 16-byte hash of a file's content."""
    if (data := read(path)) is not None:
        return xxhash.xxh3_128_digest(data)
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).digest()


def stat_signature(path: str, status: os.stat_result, now: int) -> bytes:
    """A 16-byte hash that changes whenever the file does. Empty if it is too new, at `now`, for that to hold."""
    changed = status.st_ctime_ns
    age = abs(now - changed)
    if age < _COARSE_TICK and (age < _FINE_TICK or changed % 1_000_000 == 0):
        return b""
    said = _STAT.pack(status.st_size, status.st_mtime_ns & _64_BITS, changed & _64_BITS, status.st_ino & _64_BITS)
    return xxhash.xxh3_128_digest(said + path.encode("utf-8", "surrogatepass"))
