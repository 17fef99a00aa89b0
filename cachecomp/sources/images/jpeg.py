"""Decodes the JPEGs for which simplejpeg gives exactly Pillow's pixels, with far less overhead."""

import functools
import io
import logging
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image, features

_COLOUR_SPACES = {("RGB", 3): "RGB", ("RGB", 1): "RGB", ("RGBA", 3): "RGBA", ("RGBA", 1): "RGBA", ("L", 1): "GRAY"}
_TABLES = frozenset(b"\xc4\xdb\xdd")  # Huffman, quantisation, restart interval.
_FRAMES = frozenset(b"\xc0\xc1\xc2")  # Baseline, extended and progressive, all Huffman-coded.
_METADATA = frozenset([*range(0xE0, 0xF0), 0xFE])  # Application segments and comments.
_SCAN = 0xDA


class _Header(NamedTuple):
    """What a JPEG says before its first scan."""

    data: bytes  # Up to and with that scan's marker.
    metadata: bytes  # The part that Pillow makes `info` of.
    pixels: int
    components: int


# The small files of a dataset mostly begin with the same bytes, and reading those takes a third as long as decoding.
_latest_header: _Header | None = None


def decode_common_jpeg(data: bytes, mode: str) -> tuple[NDArray[Any], bytes] | None:
    """The pixels, and the part of the header that Pillow makes `info` of. None leaves an unusual file to Pillow."""
    global _latest_header
    header = _latest_header
    if header is None or not data.startswith(header.data):
        header = _latest_header = _read_header(data)
    if header is None or not _agrees_with_pillow():
        return None
    space, limit = _COLOUR_SPACES.get((mode, header.components)), Image.MAX_IMAGE_PIXELS
    if space is None or (limit is not None and header.pixels > limit):
        return None
    try:
        return simplejpeg.decode_jpeg(data, space, strict=True), header.metadata
    except (IndexError, ValueError):  # Strictly, even the least warning is an error.
        return None


def _read_header(data: bytes) -> _Header | None:
    """Returns None for anything but an 8-bit, Huffman-coded JPEG with the usual segments."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at, frame, metadata = 2, 0, []
    try:
        while data[at] == 0xFF and (marker := data[at + 1]) != _SCAN:
            end = at + 2 + data[at + 2] * 256 + data[at + 3]
            if marker in _METADATA:
                metadata.append(data[at:end])
            elif marker in _FRAMES and not frame:
                frame = at
                metadata.append(data[at : at + 2])
            elif marker not in _TABLES:
                return None
            at = end
        if not frame or data[at] != 0xFF or frame + 10 > at:
            return None
    except IndexError:
        return None
    bits, height_high, height_low, width_high, width_low, components = data[frame + 4 : frame + 10]
    pixels = (height_high * 256 + height_low) * (width_high * 256 + width_low)
    return _Header(data[: at + 2], b"".join(metadata), pixels, components) if bits == 8 else None


@functools.cache
def _agrees_with_pillow() -> bool:
    """Whether the two decoders give the same pixels. Each brings its own libjpeg, and any release may differ."""
    if not features.check_feature("libjpeg_turbo"):  # Other libraries upsample colour differently.
        return False
    noise = Image.frombytes("RGB", (37, 21), np.random.default_rng(0).bytes(37 * 21 * 3))
    cases: list[tuple[Image.Image, dict[str, Any]]] = [(noise, {"subsampling": kind}) for kind in range(3)]
    cases += [(noise, {"progressive": True}), (noise.convert("L"), {})]
    for image, options in cases:
        image.save(file := io.BytesIO(), "JPEG", **options)
        expected = np.asarray(Image.open(file).convert("RGB"))
        if not np.array_equal(simplejpeg.decode_jpeg(file.getvalue(), "RGB"), expected):
            logging.getLogger(__name__).info("simplejpeg's pixels differ from Pillow's, so Pillow decodes all JPEGs")
            return False
    return True
