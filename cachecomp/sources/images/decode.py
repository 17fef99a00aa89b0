"""Turns an image file's bytes into the pixels that Pillow gives."""

import contextlib
import errno
import io
import re
from collections.abc import Iterator
from typing import IO, Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from cachecomp.errors import BadSample, CacheError, suggest
from cachecomp.sources.images.jpeg import decode_common_jpeg
from cachecomp.store.image_info import pack_info, unpack_info

_DTYPES = {"RGB": np.uint8, "L": np.uint8, "RGBA": np.uint8, "I;16": np.uint16, "F": np.float32}
_ORIENTATION = 0x0112
# How each EXIF orientation is undone: whether to swap the axes, then the step along each.
_TURNS = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}
# Most small JPEGs of a dataset have the same few bytes of metadata, and Pillow parses a header slower than we decode.
_known_metadata: dict[bytes, bytes] = {}
_MOST_KNOWN, _LONGEST_KNOWN = 256, 1024


class Decoded(msgspec.Struct, frozen=True):
    """An image as arrays and bytes, which are cheaper than a PIL image."""

    pixels: NDArray[Any]  # (height, width, channels), C-contiguous; perhaps read-only.
    rotated: bool  # The file has an EXIF orientation other than 1, whether or not it was applied.
    info: bytes  # The PIL image's `info`, packed.

    def to_pil(self) -> Image.Image:
        image = Image.fromarray(self.pixels[..., 0] if self.pixels.shape[2] == 1 else self.pixels)
        image.info = unpack_info(self.info)
        return image


def decode(data: bytes, *, mode: str = "RGB", exif: bool = False, is_patched: bool = False) -> Decoded:
    """Decode the image in `data`; by default, exactly as torchvision's `pil_loader` does.

    `is_patched` says that Pillow may not do what it usually does, so none of its calls can be left out.
    """
    if not data:
        raise BadSample("The file is empty.")
    if is_patched or not (common := decode_common_jpeg(data, mode)):
        return decode_file(io.BytesIO(data), mode=mode, exif=exif, is_patched=is_patched)
    pixels, metadata = common
    if (info := _known_metadata.get(metadata)) is not None:
        return Decoded(pixels, False, info)
    with _blaming_the_file():
        image = Image.open(io.BytesIO(data))  # Reads only the header, and may still refuse it.
    decoded = _oriented(pixels, dict(image.info), _turn(image), exif)
    if not decoded.rotated and len(metadata) <= _LONGEST_KNOWN and len(_known_metadata) < _MOST_KNOWN:
        _known_metadata[metadata] = decoded.info
    return decoded


def decode_file(file: IO[bytes], *, mode: str = "RGB", exif: bool = False, is_patched: bool = False) -> Decoded:
    """Decode an open file with Pillow."""
    if mode not in _DTYPES:
        raise CacheError(f"There is no image mode {mode!r}. {suggest(mode, _DTYPES)}")
    with _blaming_the_file():
        image = Image.open(file)
        turned_already = image.format == "TIFF" and _turn(image) is not None  # Pillow does it while loading.
        pixels, info = _convert(image, mode, is_patched)
    if turned_already:
        return Decoded(pixels, True, pack_info(info))
    return _oriented(pixels, dict(info), _turn(image), exif)


def _oriented(pixels: NDArray[Any], info: dict[Any, Any], turn: tuple[int, int, int] | None, apply: bool) -> Decoded:
    if turn and apply:
        swap, down, across = turn
        pixels = np.ascontiguousarray((pixels.swapaxes(0, 1) if swap else pixels)[::down, ::across])
        info = _without_orientation(info)
    return Decoded(pixels, turn is not None, pack_info(info))


def _without_orientation(info: dict[Any, Any]) -> dict[Any, Any]:
    """The `info` that `exif_transpose` leaves, so that a later step does not turn the image again."""
    stand_in = Image.new("L", (1, 1))
    stand_in.info = info
    try:
        return ImageOps.exif_transpose(stand_in).info
    except Exception:  # Pillow reads damaged EXIF data that it cannot write.
        return {key: value for key, value in info.items() if key not in ("exif", "xmp")}


@contextlib.contextmanager
def _blaming_the_file() -> Iterator[None]:
    try:
        yield
    except (MemoryError, CacheError):
        raise
    except UnidentifiedImageError as error:
        raise BadSample("The file is not an image that Pillow can identify.") from error
    except Image.DecompressionBombError as error:
        raise BadSample(f"{error} If the image is sound, raise PIL.Image.MAX_IMAGE_PIXELS.") from error
    except Exception as error:  # Pillow's parsers raise errors of every kind.
        if str(error).startswith("out of memory"):  # Its decoders report this as an OSError.
            raise MemoryError(str(error)) from error
        if isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE):  # The disk is at fault.
            raise
        raise BadSample(f"The image is truncated or damaged: {error}") from error


def _turn(image: Image.Image) -> tuple[int, int, int] | None:
    try:
        return _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    except MemoryError:
        raise
    except Exception:  # Damaged metadata does not spoil the pixels.
        return None


def _convert(image: Any, mode: str, always: bool) -> tuple[NDArray[Any], dict[Any, Any]]:
    """The pixels and the `info` of the image in another mode. A conversion that would lose depth is refused."""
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
            return pixels[..., None], image.info
    elif dtype is not np.uint8 and any(re.search(";16[BLN]", str(tile[3])) for tile in image.tile):
        raise BadSample(
            f"The image has several 16-bit channels, of which Pillow reads only 8 bits, so the mode {mode} cannot "
            "keep its depth. Set `mode: RGB` in the recipe, or give the dataset a `loader=` of your own."
        )
    image.load()
    wanted = "L" if mode == "I;16" else mode
    converted = image if image.mode == wanted and not always else image.convert(wanted)
    return np.atleast_3d(np.asarray(converted, dtype)), converted.info
