"""Knows files by their content without reading them again: a memo from what `stat` says to a content hash."""

import contextlib
import os
import stat
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from cachecomp import tuning
from cachecomp.errors import CacheError
from cachecomp.kernels.ops import Ints
from cachecomp.machine import cores
from cachecomp.sources.files import stat_signature
from cachecomp.sources.keys import KEY, Keys, KnownKeys, RowKeys, as_keys, find
from cachecomp.store.notes import read_checked, with_checksum

_ENTRY = np.dtype([("signature", KEY), ("key", KEY), ("size", "<i8")])
_UNKNOWN = bytes(16)


class FileHashCache:
    """The memo of one field's files."""

    def __init__(self, path: Path, files: Sequence[str]) -> None:
        self._path, self._files = path, files
        longest = _ENTRY.itemsize * (4 * len(files) + 1_000_000)  # The source may have had more files.
        self._entries = np.frombuffer(read_checked(path, longest), _ENTRY)

    def keys(self, key_of: Callable[[str], bytes], known: KnownKeys, place: Callable[[int], str] | None) -> RowKeys:
        """The keys that the memo has, and those of files that may be stored rows, moved or touched.

        The other files are hashed as they are decoded. `place` tells where a file is listed, for messages.
        """
        signatures, sizes = _stat_all(self._files, place)
        keys: Keys = np.zeros(len(self._files), KEY)
        for seen, found in ((self._entries["signature"], self._entries["key"]), (known.signatures, known.keys)):
            places = find(signatures, seen)
            keys[places >= 0] = found[places[places >= 0]]
        if len(known.stored) and (keys == b"").any():
            rows = np.flatnonzero((keys == b"") & self._may_be_stored(keys, sizes, known.stored))
            keys[rows] = _hash_all([self._files[row] for row in rows.tolist()], key_of, sizes[rows])
        return RowKeys(keys, signatures, sizes)

    def _may_be_stored(self, keys: Keys, sizes: Ints, stored: Keys) -> np.typing.NDArray[np.bool_]:
        """Which files have the size of a stored row whose own file was not found."""
        distinct, counts = np.unique(stored, return_counts=True)
        matched = find(keys, distinct)
        orphans = distinct[np.bincount(matched[matched >= 0], minlength=len(distinct)) < counts]
        entries = find(orphans, self._entries["key"])
        if (entries < 0).any():  # An orphan of unknown size could be any file.
            return np.ones(len(keys), np.bool_)
        return np.isin(sizes, self._entries["size"][entries])

    def save(self, keys: RowKeys) -> None:
        """Replace the memo, if it would change."""
        entries = np.rec.fromarrays([keys.signatures, keys.keys, keys.sizes], dtype=_ENTRY).tobytes()  # type: ignore[list-item]
        if entries != self._entries.tobytes():
            with contextlib.suppress(OSError):  # It only saves time.
                self._path.with_suffix(".new").write_bytes(with_checksum(entries))
                self._path.with_suffix(".new").replace(self._path)


def _stat_all(paths: Sequence[str], place: Callable[[int], str] | None) -> tuple[Keys, Ints]:
    signatures, now = bytearray(), time.time_ns()
    sizes: list[int] = []
    for path in paths:
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                raise ValueError("it is not a file")
        except (OSError, ValueError) as error:
            listed = f", listed at {place(len(sizes))}" if place else ""
            cause = getattr(error, "strerror", error)
            raise CacheError(f"Cannot read {path}{listed}: {cause}. Restore it, or take it off the list.") from None
        signatures += stat_signature(path, status, now) or _UNKNOWN
        sizes.append(status.st_size)
    return as_keys(bytes(signatures)), np.array(sizes, np.int64)


def _hash_all(paths: Sequence[str], key_of: Callable[[str], bytes], sizes: Ints) -> Keys:
    def hash_some(start: int) -> bytes:
        keys = []
        for path in paths[start : start + tuning.FILES_HASHED_AT_ONCE]:
            try:
                keys.append(key_of(path))
            except OSError as error:
                raise CacheError(f"Cannot read {path}: {error.strerror}.") from error
        return b"".join(keys)

    pool = ThreadPoolExecutor(cores() if len(paths) and sizes.mean() > tuning.THREADED_HASH_BYTES else 1)
    try:
        return as_keys(b"".join(pool.map(hash_some, range(0, len(paths), tuning.FILES_HASHED_AT_ONCE))))
    finally:
        pool.shutdown(cancel_futures=True)
