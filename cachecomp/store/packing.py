"""Packs any value that a sample may hold into self-describing MessagePack. docs/format.md lists the extension types.

It serves the values whose structure differs from row to row, which no fixed set of fields could hold.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
from msgspec.msgpack import Ext
from numpy.typing import NDArray

from cachecomp.errors import CacheError
from cachecomp.store.composite import CompositeType, from_parts, named_tuple, parts_of
from cachecomp.store.image_info import pack_image_info, restore_image_info
from cachecomp.store.leaf import DTYPES, Leaf, array_decoder, encode

PACKED = Leaf("plain", "uint8")
# What a value that cannot be stored raises. The last is from an image that is loaded lazily.
UNSTORABLE = (TypeError, OverflowError, RecursionError, OSError)
_TUPLE, _NAMEDTUPLE, _ARRAY, _COMPOSITE, _LARGE_INT, _PAIRS, _OTHER_ARRAY = range(1, 8)
_AS_THEY_ARE = {type(None), bool, float, bytes}
_KEYS = (type(None), bool, int, float, str, bytes, tuple, np.generic)


def pack(value: Any) -> bytes:
    """Encode a value. Raises TypeError for what cannot be stored."""
    return msgspec.msgpack.encode(_packable(value))


def unpack(data: bytes | memoryview) -> Any:
    """The inverse of `pack`. The value shares no memory with the data."""
    try:
        return _DECODER.decode(data)
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # numpy, Pillow and torchvision each have errors of their own for wrong parts.
        raise undecodable(error) from None


def undecodable(cause: object) -> CacheError:
    """The error for a row whose bytes are not what a build writes."""
    return CacheError(
        f"The cache is damaged: a row cannot be decoded ({str(cause)[:100]}). Run `cachecomp verify` on it, and build "
        "it again: only what is damaged is redone."
    )


def is_other_array(value: Any) -> bool:
    """Whether it is a numpy array of objects, strings or times, which is packed since no field has such a dtype."""
    return type(value) is np.ndarray and value.dtype.kind in "OUSMm"


def decoder(leaf: Leaf) -> Callable[[NDArray[Any]], Any]:
    """A function that turns a stored row back into its value. The value may share memory with the row."""
    if leaf.kind == "plain":
        return lambda array: unpack(array.data)
    return array_decoder(leaf)


def _packable(value: Any) -> Any:
    """Convert a value to the types that MessagePack has, and to extension types."""
    kind = type(value)
    if kind in _AS_THEY_ARE:
        return value
    if kind is int:
        if -(2**63) <= value < 2**64:
            return value
        return Ext(_LARGE_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))
    if kind is str and _is_unicode(value):
        return value
    if isinstance(value, list):
        return list(map(_packable, value))
    if isinstance(value, tuple):
        if fields := getattr(value, "_fields", None):
            return Ext(_NAMEDTUPLE, pack([kind.__name__, list(fields), list(value)]))
        return Ext(_TUPLE, pack(list(value)))
    if isinstance(value, Mapping):
        return _packable_mapping(value)
    if composite := parts_of(value):
        return Ext(_COMPOSITE, pack(list(composite)))
    if is_other_array(value):
        items = value.ravel().tolist() if value.dtype.kind == "O" else value.tobytes()
        return Ext(_OTHER_ARRAY, pack([value.dtype.str, list(value.shape), items]))
    leaf, array = encode(value)
    info = pack_image_info(value) if leaf.kind == "pil" else b""
    return Ext(_ARRAY, msgspec.msgpack.encode([leaf, array.shape, array.tobytes(), info]))


def _packable_mapping(mapping: Mapping[Any, Any]) -> Any:
    """A map if MessagePack has all of the keys' types, and else a list of pairs."""
    pairs = []
    for key, value in mapping.items():
        if not isinstance(key, _KEYS):
            raise TypeError(f"a dict with a {type(key).__name__} as a key cannot be stored")
        pairs.append((_packable(key), _packable(value)))
    if any(type(key) is Ext for key, _ in pairs):
        return Ext(_PAIRS, msgspec.msgpack.encode(pairs))
    return dict(pairs)


def _is_unicode(text: str) -> bool:
    """Whether UTF-8 can hold a text. A file's name may have lone surrogates."""
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _unpack_extension(code: int, data: memoryview) -> Any:
    if code == _TUPLE:
        return tuple(_DECODER.decode(data))
    if code == _NAMEDTUPLE:
        name, fields, members = _DECODER.decode(data)
        return named_tuple(name, tuple(fields), *members)
    if code == _ARRAY:
        return _unpack_array(*_ARRAY_DECODER.decode(data))
    if code == _COMPOSITE:
        kind, parts = _DECODER.decode(data)
        return from_parts(msgspec.convert(kind, CompositeType), parts)
    if code == _LARGE_INT:
        return int.from_bytes(data, "little", signed=True)
    if code == _PAIRS:
        return dict(_DECODER.decode(data))
    if code == _OTHER_ARRAY:
        return _unpack_other_array(*_DECODER.decode(data))
    raise ValueError(f"there is no extension type {code}")


def _unpack_array(leaf: Leaf, shape: list[int], data: bytearray, info: bytes) -> Any:
    if leaf.dtype not in DTYPES:
        raise ValueError(f"there is no dtype {leaf.dtype!r}")
    value = array_decoder(leaf)(np.frombuffer(data, leaf.stored).reshape(shape))
    if leaf.kind == "pil":
        restore_image_info(value, info)
    return value


def _unpack_other_array(dtype: str, shape: list[int], items: Any) -> Any:
    if not re.fullmatch(r"[<>|](O|[US]\d+|[Mm]8(\[\w+\])?)", dtype):
        raise ValueError(f"there is no dtype {dtype!r}")
    if dtype[1] == "O":
        return np.fromiter(items, object, len(items)).reshape(shape)
    return np.frombuffer(items, dtype).reshape(shape).copy()


_DECODER = msgspec.msgpack.Decoder(ext_hook=_unpack_extension)
_ARRAY_DECODER = msgspec.msgpack.Decoder(tuple[Leaf, list[int], bytearray, bytes])
