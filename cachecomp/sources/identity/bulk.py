"""Hashes large containers and tables without running Python for each element."""

import io
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import xxhash

_ELEMENTS_AT_ONCE = 4096


class _Hashing(io.RawIOBase):
    """A file that hashes what is written to it."""

    def __init__(self) -> None:
        self.hasher = xxhash.xxh3_128()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.hasher.update(data)
        return len(data)


class _Unordered(Exception):
    """Pickle has met a set, whose order differs between processes."""


class _Pickler(pickle.Pickler):
    """Writes numbers, text, lists, tuples and dicts. Any other object is hashed apart, and leaves a mark."""

    def __init__(self, file: _Hashing, digest_of: Callable[[Any], bytes]) -> None:
        super().__init__(file, protocol=3)  # The last one that names the class of a set.
        self.fast = True  # Without a memo, equal values give equal bytes however they are shared.
        self.others, self._digest_of = xxhash.xxh3_128(), digest_of

    def reducer_override(self, value: Any) -> Any:
        if value is slice:
            return NotImplemented
        if value is set or value is frozenset:
            raise _Unordered
        self.others.update(self._digest_of(value))
        return slice, ()


def digest_of_elements(elements: Iterable[Any], digest_of: Callable[[Any], bytes]) -> bytes:
    """Hash values in order. `digest_of` is asked for those that are no plain data."""
    file, rest = _Hashing(), iter(elements)
    while some := list(itertools.islice(rest, _ELEMENTS_AT_ONCE)):
        try:
            pickler = _Pickler(file, digest_of)
            pickler.dump(some)
            file.write(pickler.others.digest())
        except (
            _Unordered,
            ValueError,
            RecursionError,
            OverflowError,
        ):  # A set, a cycle, deep nesting, or bytes of over 4 GiB.
            file.write(b"".join(map(digest_of, some)))
    return file.hasher.digest()


def digest_of_arrow(table: Any) -> bytes:
    """Hash the rows of an Arrow table. Its metadata is left out, where Hugging Face notes how it was made."""
    import pyarrow

    file, bare = _Hashing(), table.replace_schema_metadata(None)
    with pyarrow.ipc.new_stream(file, bare.schema) as stream:
        stream.write_table(bare)
    return file.hasher.digest()


def pandas_parts(value: Any) -> Iterator[Any]:
    """The labels and values of a DataFrame, Series or Index, without what pandas has cached in it."""
    import pandas

    if isinstance(value, pandas.DataFrame):
        yield from (value.index, value.columns, value.attrs)
        for _, column in value.items():
            yield from _column_parts(column)
    elif isinstance(value, pandas.Series):
        yield from (value.index, value.name, value.attrs, *_column_parts(value))
    elif isinstance(value, pandas.RangeIndex):
        yield from (value.name, range(value.start, value.stop, value.step))
    else:
        yield from (list(value.names), *_column_parts(value))


def _column_parts(column: Any) -> Iterator[Any]:
    yield str(column.dtype)
    if isinstance(column.dtype, np.dtype):
        yield column.to_numpy()
    elif column.dtype.name == "category":
        yield from (column.dtype.categories, column.dtype.ordered, column.array.codes)
    else:
        yield column.to_numpy(object).tolist()


def texts_in(container: Any) -> Iterator[str]:
    """The strings and paths within plain containers, arrays and Arrow tables."""
    pending, seen = [container], {}
    while pending:
        value = pending.pop()
        if isinstance(value, str | PurePath):
            yield str(value)
        elif type(value) in (int, float) or id(value) in seen:
            continue
        elif isinstance(value, list | tuple | set | frozenset | dict):
            seen[id(value)] = value
            pending += [*value, *value.values()] if isinstance(value, dict) else value
        elif isinstance(value, np.ndarray) and value.dtype.kind in "OSUT":
            pending += [
                item.decode(errors="replace") if type(item) is bytes else item for item in value.ravel().tolist()
            ]
        elif type(value).__module__ == "pyarrow.lib" and hasattr(value, "columns"):
            pending += [column.to_pylist() for column in value.flatten().columns if _is_text(str(column.type))]


def _is_text(arrow_type: str) -> bool:
    return "string" in arrow_type and "binary" not in arrow_type
