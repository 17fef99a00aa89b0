"""Decodes the JPEGs for which simplejpeg gives Pillow's very pixels, with far less overhead."""

from typing import Any

import simplejpeg
from numpy.typing import NDArray
from PIL import Image, features

# Both then run libjpeg-turbo with its defaults. Other builds of Pillow upsample colour differently.
_SAME_LIBRARY = features.check_feature("libjpeg_turbo")
_COLOUR_SPACES = {("RGB", 3): "RGB", ("RGB", 1): "RGB", ("RGBA", 3): "RGBA", ("RGBA", 1): "RGBA", ("L", 1): "GRAY"}
_TABLES = frozenset(b"\xc4\xdb\xdd\xfe")  # Huffman, quantisation, restart interval; and comments.
_FRAMES = frozenset(b"\xc0\xc1\xc2")  # Baseline, extended and progressive, all Huffman-coded.
_SCAN = 0xDA


def decode_common_jpeg(data: bytes, mode: str) -> tuple[NDArray[Any], bool] | None:
    """The pixels, and whether the file has metadata. None leaves anything unusual or damaged to Pillow."""
    if not (_SAME_LIBRARY and data.startswith(b"\xff\xd8")):
        return None
    at, frame, metadata = 2, 0, False
    try:
        while data[at] == 0xFF and (marker := data[at + 1]) != _SCAN:
            length = data[at + 2] * 256 + data[at + 3]
            if marker not in _TABLES:
                if marker in _FRAMES and not frame:
                    frame = at
                elif not 0xE0 <= marker <= 0xEF:
                    return None
                elif marker != 0xE0 or length < 16:  # A whole JFIF segment tells nothing that matters.
                    metadata = True
            at += 2 + length
        if not frame or data[at] != 0xFF:
            return None
        bits, height_high, height_low, width_high, width_low, components = data[frame + 4 : frame + 10]
        pixels, limit = (height_high * 256 + height_low) * (width_high * 256 + width_low), Image.MAX_IMAGE_PIXELS
        space = _COLOUR_SPACES.get((mode, components))
        if space is None or bits != 8 or (limit is not None and pixels > limit):
            return None
        return simplejpeg.decode_jpeg(data, space, strict=True), metadata
    except (IndexError, ValueError):  # Strictly, even the least warning is an error.
        return None
