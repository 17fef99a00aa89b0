"""The notes that a build leaves for the next one. They only save work, so a damaged one counts as absent."""

from pathlib import Path

import xxhash

from cachecomp.store.files import read_note

_CHECKSUM_BYTES = 16


def with_checksum(data: bytes) -> bytes:
    return data + xxhash.xxh3_128_digest(data)


def read_checked(path: Path, limit: int) -> bytes:
    """What `with_checksum` was given, or nothing if the file is missing, damaged or longer than `limit` bytes."""
    note = read_note(path, limit)
    data = note[:-_CHECKSUM_BYTES]
    return data if note[-_CHECKSUM_BYTES:] == xxhash.xxh3_128_digest(data) else b""
