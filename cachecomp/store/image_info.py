"""Stores a PIL image's `info` (EXIF data, ICC profile, colour key and so on) as MessagePack."""

import numbers
from typing import Any

import msgspec
import numpy as np

from cachecomp.store.leaf import Leaf

INFO = Leaf("bytes", "uint8")
# MessagePack extension codes, for the types in `info` that it lacks.
_TUPLE, _RATIONAL, _ARRAY = 1, 2, 3
_FORMAT = "cachecomp.format"  # The key for the `format` of an image that is as it was opened, such as "PNG".


def info_name(field: str) -> str:
    """The name of the extra field that holds the `info` of a field's images."""
    return f"{field}.info"


def pack_info(info: dict[Any, Any]) -> bytes:
    """Encode an image's `info`. Raises TypeError for a value that is not plain data."""
    return msgspec.msgpack.encode(_packable(info)) if info else b""


def unpack_info(data: bytes | memoryview) -> dict[Any, Any]:
    """The inverse of `pack_info`."""
    info: dict[Any, Any] = _DECODER.decode(data) if len(data) else {}
    return info


def pack_image_info(image: Any) -> bytes:
    """Encode the `info` and the `format` of a PIL image."""
    return pack_info(image.info | {_FORMAT: image.format} if image.format else image.info)


def restore_image_info(image: Any, data: bytes | memoryview, transformed: bool = False) -> None:
    """Give an image what `pack_image_info` encoded. As in Pillow, a `transformed` one has no format."""
    image.info = unpack_info(data)
    file_format = image.info.pop(_FORMAT, None)
    image.format = None if transformed else file_format


def _packable(value: Any) -> Any:
    """Convert a value to the types that MessagePack has."""
    if value is None or isinstance(value, bool | bytes):
        return value
    if isinstance(value, str):
        return str.encode(value, "utf-8", "replace").decode()  # PNG's text chunks are a subclass.
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Rational):  # TIFF and EXIF give resolutions as fractions.
        return msgspec.msgpack.Ext(_RATIONAL, msgspec.msgpack.encode(_packable([value.numerator, value.denominator])))
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, tuple):
        return msgspec.msgpack.Ext(_TUPLE, msgspec.msgpack.encode(_packable(list(value))))
    if isinstance(value, list):
        return [_packable(item) for item in value]
    if isinstance(value, dict):
        return {_packable(key): _packable(item) for key, item in value.items()}
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return msgspec.msgpack.Ext(_ARRAY, msgspec.msgpack.encode([value.dtype.str, value.shape, value.tobytes()]))
    raise TypeError(f"an image whose `info` holds a {type(value).__name__} cannot be stored")


def _unpack_extension(code: int, data: memoryview) -> Any:
    items = _DECODER.decode(data)
    if code == _TUPLE:
        return tuple(items)
    if code == _ARRAY:
        dtype, shape, raw = items
        return np.frombuffer(raw, dtype).reshape(shape).copy()
    from PIL.TiffImagePlugin import IFDRational

    return IFDRational(*items)


_DECODER = msgspec.msgpack.Decoder(ext_hook=_unpack_extension)
