"""Turns an image file's bytes into the pixels that Pillow gives."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from cachecomp.errors import BadSample, CacheError, suggest
from cachecomp.sources.jpeg import decode_common_jpeg

_DTYPES = {"RGB": np.uint8, "L": np.uint8, "RGBA": np.uint8, "I;16": np.uint16, "F": np.float32}
_ORIENTATION = 0x0112
# How each EXIF orientation is undone: whether to swap the axes, then the step along each.
_TURNS = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}


class Decoded(NamedTuple):
    pixels: NDArray[Any]  # (height, width, channels), C-contiguous; perhaps read-only.
    rotated: bool  # The file has an EXIF orientation other than 1, whether or not it was applied.


def decode(data: bytes, *, mode: str = "RGB", exif: bool = False) -> Decoded:
    """The image in `data`; by default, exactly as torchvision's `pil_loader` gives it."""
    if common := decode_common_jpeg(data, mode):
        pixels, metadata = common
        if not metadata:
            return Decoded(pixels, False)
        with _blaming_the_file(data):
            image = Image.open(io.BytesIO(data))  # Reads only the header, and may still refuse it.
        turned_already = False
    else:
        if mode not in _DTYPES:
            raise CacheError(f"There is no image mode {mode!r}. {suggest(mode, _DTYPES)}")
        with _blaming_the_file(data):
            image = Image.open(io.BytesIO(data))
            turned_already = image.format == "TIFF" and _turn(image) is not None  # Pillow does it while loading.
            pixels = _pixels(image, mode)
    turn = None if turned_already else _turn(image)
    if turn and exif:
        swap, down, across = turn
        pixels = np.ascontiguousarray((pixels.swapaxes(0, 1) if swap else pixels)[::down, ::across])
    return Decoded(pixels, turned_already or turn is not None)


@contextlib.contextmanager
def _blaming_the_file(data: bytes) -> Iterator[None]:
    try:
        yield
    except (MemoryError, CacheError):
        raise
    except UnidentifiedImageError as error:
        raise BadSample(
            "The file is not an image that Pillow can identify." if data else "The file is empty."
        ) from error
    except Image.DecompressionBombError as error:
        raise BadSample(f"{error} If the image is sound, raise PIL.Image.MAX_IMAGE_PIXELS.") from error
    except Exception as error:  # Pillow's parsers raise errors of every kind.
        if str(error).startswith("out of memory"):  # Its decoders report this as an OSError.
            raise MemoryError(str(error)) from error
        raise BadSample(f"The image is truncated or damaged: {error}") from error


def _turn(image: Image.Image) -> tuple[int, int, int] | None:
    try:
        return _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    except MemoryError:
        raise
    except Exception:  # Damaged metadata does not spoil the pixels.
        return None


def _pixels(image: Any, mode: str) -> NDArray[Any]:
    dtype = _DTYPES[mode]
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        with np.errstate(invalid="ignore"):
            pixels = values.astype(dtype)
        if mode != "F" and not np.array_equal(pixels, values):
            choices = '`mode: "I;16"` or `mode: F`' if dtype is np.uint8 else "`mode: F`"
            raise BadSample(
                f"The image has values from {values.min()} to {values.max()} ({values.dtype.name}), which the mode "
                f"{mode} would clip or round. Set {choices} in the recipe, or give the dataset a `loader=` of your own."
            )
        if dtype is not np.uint8:
            return pixels[..., None]
        image = Image.fromarray(pixels)
    elif dtype is not np.uint8 and any(re.search(";16[BLN]", str(tile[3])) for tile in image.tile):
        raise BadSample(
            f"The image has several 16-bit channels, of which Pillow reads only 8 bits, so the mode {mode} cannot "
            "keep its depth. Set `mode: RGB` in the recipe, or give the dataset a `loader=` of your own."
        )
    image.load()
    wanted = "L" if mode == "I;16" else mode
    return np.atleast_3d(np.asarray(image if image.mode == wanted else image.convert(wanted), dtype))
