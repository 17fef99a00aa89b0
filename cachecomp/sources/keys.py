"""Row keys and digests, by which a build recognises what it has made before."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from cachecomp.errors import CacheError
from cachecomp.kernels.ops import Ints

KEY = "S16"
Keys = NDArray[np.bytes_]  # 16 bytes each; zeros, which numpy compares equal to b"", where a key is not known.


class RowKeys(NamedTuple):
    """The keys of a field's rows."""

    keys: Keys
    # Where keys are costly: a cheap token for each row, such as what `stat` says, that changes whenever its key does.
    signatures: Keys | None = None
    sizes: Ints | None = None  # Of each row's file.


class KnownKeys(NamedTuple):
    """What earlier builds can tell a source that is looking for its rows' keys."""

    stored: Keys  # Of the rows that exist, or were skipped. Other rows need no key yet, as they must be read anyway.
    signatures: Keys  # Those that an unfinished build saw,
    keys: Keys  # and the key that it found for each.


def as_keys(data: bytes) -> Keys:
    """View bytes as keys."""
    return np.frombuffer(data, KEY)


def find(wanted: Keys, among: Keys) -> Ints:
    """For each wanted key, a place where it occurs, or -1."""
    if len(among) == len(wanted) and (among == wanted).all():
        return np.where(wanted != b"", np.arange(len(wanted)), -1)
    if not len(among):
        return np.full(len(wanted), -1)
    order = np.argsort(among, kind="stable")
    places = order[np.minimum(np.searchsorted(among, wanted, sorter=order), len(among) - 1)]
    return np.where((among[places] == wanted) & (wanted != b""), places, -1)


def index_key(index: int) -> bytes:
    """The key of a row that is known by its index. It counts from 1, since zeros mean an unknown key."""
    return (index + 1).to_bytes(16, "little")


def index_keys(indices: Ints) -> Keys:
    """The `index_key` of each index."""
    numbers = (indices + 1).astype("<u8")
    return np.column_stack([numbers, np.zeros_like(numbers)]).view(KEY).ravel()


def digest(*values: Any) -> str:
    """Hash plain data."""
    try:
        return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(values))
    except UnicodeEncodeError as error:  # A manifest could not hold it either.
        raise CacheError(f"The name {error.object!a} is not valid UTF-8. Rename it.") from None


def digest_of_paths(paths: Sequence[str]) -> str:
    """Hash paths, which need not be valid UTF-8."""
    return xxhash.xxh3_128_hexdigest("\0".join(paths).encode("utf-8", "surrogatepass"))
