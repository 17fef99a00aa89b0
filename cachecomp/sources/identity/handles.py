"""Knows open files by their paths, since their positions, buffers and descriptors differ from run to run."""

import io
import mmap
import os
import sys
from typing import Any, NamedTuple

import numpy as np

from cachecomp import tuning


class Handle(NamedTuple):
    """What an open file or database stands for."""

    files: list[str]
    parts: list[Any]  # What else decides what it gives.
    is_stream: bool = False  # Whether it has a position.


def is_instance(value: Any, module: str, *names: str) -> bool:
    """`isinstance` for classes of a library that need not be imported."""
    members = getattr(sys.modules.get(module), "__dict__", {})
    return issubclass(type(value), tuple(members[name] for name in names if name in members))


def handle_of(value: Any) -> Handle | None:
    """Describe a value if it is an open file that can be told by its path or content."""
    if isinstance(value, np.ndarray):
        return _mapped_array(value)
    if isinstance(value, io.BytesIO | io.StringIO):
        return Handle([], [None if value.closed else value.getvalue()], not value.closed)
    if isinstance(value, mmap.mmap):
        return Handle([], [None if value.closed else memoryview(value)])
    if isinstance(value, io.IOBase):
        if value.closed or not value.readable():  # A log decides nothing.
            return Handle([], [])
        handle = _by_path(getattr(value, "name", None), getattr(value, "encoding", None))
        return handle and handle._replace(is_stream=True)
    if is_instance(value, "zipfile", "ZipFile"):
        return _by_path(value.filename) or Handle([], [value.fp])
    if is_instance(value, "tarfile", "TarFile"):
        return _by_path(value.name) or Handle([], [value.fileobj])
    if is_instance(value, "numpy.lib.npyio", "NpzFile"):
        return Handle([], [value.zip])
    if is_instance(value, "h5py", "File", "Group", "Dataset"):
        return _by_path(value.file.filename, value.name) if value else Handle([], [])
    if is_instance(value, "sqlite3", "Cursor"):
        return Handle([], [value.connection], is_stream=True)
    if is_instance(value, "sqlite3", "Connection"):
        return _database(value)
    return None


def position_of(stream: Any) -> int | None:
    """Where an open file stands. If that cannot be told, as of a cursor, None."""
    try:
        return int(stream.tell())
    except (AttributeError, OSError):
        return None


def _by_path(path: Any, *parts: Any) -> Handle | None:
    if isinstance(path, str | bytes | os.PathLike) and os.path.isfile(path):
        return Handle([os.fsdecode(path)], [os.fsdecode(path), *parts])
    return None


def _mapped_array(array: np.ndarray[Any, Any]) -> Handle | None:
    """A view of a `numpy.memmap`. Writes through a map need not change the file's times, so it may need hashing."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not isinstance(whole, np.memmap) or not isinstance(whole.base, mmap.mmap) or whole.mode == "c":
        return None
    if whole.mode != "r" and array.nbytes <= tuning.HASHED_MAP_BYTES:
        return None
    start = whole.offset + array.ctypes.data - whole.ctypes.data
    return _by_path(whole.filename, start, str(array.dtype), array.shape, array.strides)


def _database(connection: Any) -> Handle | None:
    import sqlite3

    try:
        cursor = connection.cursor()
        cursor.row_factory = None
        databases = [(name, path) for _, name, path in cursor.execute("pragma database_list") if name != "temp"]
        # What is in memory, or not committed, is in no file.
        parts = [
            path if path and not connection.in_transaction else list(connection.iterdump()) for _, path in databases
        ]
    except sqlite3.Error:  # It is closed, or another thread's.
        return None
    files = [file for _, path in databases if path for file in (path, f"{path}-wal")]
    return Handle(files, [*parts, connection.row_factory])
