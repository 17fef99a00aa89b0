"""Turns an image file's bytes into the pixels that Pillow gives."""

import io
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from cachecomp.errors import BadSample, CacheError


class Decoded(NamedTuple):
    pixels: NDArray[Any]  # (height, width, channels)
    rotated: bool  # The file has an EXIF orientation other than 1, whether or not it was applied.


def decode(data: bytes, *, mode: str = "RGB", exif: bool = False) -> Decoded:
    """The image in `data`; by default, exactly as torchvision's `pil_loader` gives it."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data))
        image.load()
    except MemoryError:
        raise
    except Exception as error:
        raise BadSample(str(error)) from error
    rotated = image.getexif().get(0x0112, 1) != 1
    if exif:
        image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF" and mode not in ("I;16", "F"):
        raise CacheError('The image has more than 8 bits: set `mode: "I;16"` or `mode: F`, or pass a `loader=`.')
    return Decoded(np.atleast_3d(np.asarray(image.convert(mode))), rotated)
