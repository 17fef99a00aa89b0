"""Knowing files by their content without reading them again: a memo from what `stat` says to a content hash."""

import contextlib
import os
import stat as modes
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecomp.compiler.notes import read_checked, with_checksum
from cachecomp.compiler.task import KEY
from cachecomp.errors import CacheError
from cachecomp.machine import cores
from cachecomp.sources.files import CustomLoader, Decoder, stat_signature
from cachecomp.sources.source import IndexedSource

Keys = NDArray[np.bytes_]  # 16 bytes each; zeros where not known.
_MEMO = np.dtype([("signature", KEY), ("key", KEY), ("size", "<i8")])
_UNKNOWN = bytes(16)


def find(wanted: Keys, among: Keys) -> NDArray[np.int64]:
    """For each wanted key, a place where it occurs, or -1."""
    if len(among) == len(wanted) and (among == wanted).all():
        return np.where(wanted != b"", np.arange(len(wanted)), -1)
    if not len(among):
        return np.full(len(wanted), -1)
    order = np.argsort(among, kind="stable")
    places = order[np.minimum(np.searchsorted(among, wanted, sorter=order), len(among) - 1)]
    return np.where((among[places] == wanted) & (wanted != b""), places, -1)


class FileHashCache:
    def __init__(self, rowset: IndexedSource, memo: Path) -> None:
        assert isinstance(rowset.load, Decoder | CustomLoader)
        self._paths, self._path, self._key = rowset.items, memo, rowset.load.key
        self.signatures, self._sizes = _stat(rowset)
        self.keys: Keys = np.zeros(len(self._paths), KEY)
        longest = _MEMO.itemsize * (4 * len(self._paths) + 1_000_000)  # The source may have had more files.
        self._memo: NDArray[Any] = np.frombuffer(read_checked(memo, longest), _MEMO)
        self.learn(self._memo["signature"], self._memo["key"])

    def learn(self, signatures: Keys, keys: Keys) -> None:
        places = find(self.signatures, signatures)
        self.keys[places >= 0] = keys[places[places >= 0]]

    def identify(self, stocked: Keys) -> None:
        """Hash the files that may be rows in stock, moved or touched. The others are hashed as they are decoded."""
        if not len(stocked) or (self.keys != b"").all():
            return
        kinds, counts = np.unique(stocked, return_counts=True)
        matched = find(self.keys, kinds)
        orphans = kinds[np.bincount(matched[matched >= 0], minlength=len(kinds)) < counts]
        known = find(orphans, self._memo["key"])
        same_size = np.isin(self._sizes, self._memo["size"][known[known >= 0]]) | (known < 0).any()
        rows = np.flatnonzero((self.keys == b"") & same_size)

        def hash_all(rows: NDArray[np.int64]) -> None:
            for row in rows.tolist():
                try:
                    self.keys[row] = self._key(self._paths[row])
                except OSError as error:
                    raise CacheError(f"Cannot read {self._paths[row]}: {error.strerror}.") from error

        threads = (
            cores() if len(rows) and self._sizes[rows].mean() > 32768 else 1
        )  # Small files only fight for the GIL.
        pool = ThreadPoolExecutor(threads)
        try:
            list(pool.map(hash_all, np.array_split(rows, len(rows) // 256 + 1)))
        finally:
            pool.shutdown(cancel_futures=True)

    def save(self) -> None:
        memo = np.rec.fromarrays([self.signatures, self.keys, self._sizes], dtype=_MEMO).tobytes()
        if memo != self._memo.tobytes():
            with contextlib.suppress(OSError):  # It only saves time.
                self._path.with_suffix(".new").write_bytes(with_checksum(memo))
                self._path.with_suffix(".new").replace(self._path)


def _stat(rowset: IndexedSource) -> tuple[Keys, NDArray[np.int64]]:
    signatures = bytearray()
    sizes: list[int] = []
    for path in rowset.items:
        try:
            stat = os.stat(path)
            if not modes.S_ISREG(stat.st_mode):
                raise ValueError("it is not a file")
        except (OSError, ValueError) as error:
            listed = f", listed at {rowset.place(len(sizes))}" if rowset.place else ""
            cause = getattr(error, "strerror", error)
            raise CacheError(f"Cannot read {path}{listed}: {cause}. Restore it, or take it off the list.") from None
        signatures += stat_signature(path, stat) or _UNKNOWN
        sizes.append(stat.st_size)
    return np.frombuffer(signatures, KEY), np.array(sizes, np.int64)
