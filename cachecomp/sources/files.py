"""Loading rows from files, which are known by a hash of their content."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash
from PIL import Image, ImageFile

from cachecomp.errors import BadSample
from cachecomp.sources.decode import decode
from cachecomp.sources.source import Loaded, is_bad_content

_PIECE = 1 << 16
_BINARY = os.O_RDONLY | getattr(os, "O_BINARY", 0)


def read(path: str) -> bytes:
    """Cheaper than `open` for tiny files, where that costs as much as decoding."""
    descriptor = os.open(path, _BINARY)
    try:
        pieces = [os.read(descriptor, _PIECE)]
        while pieces[-1]:
            pieces.append(os.read(descriptor, _PIECE << min(2 * (len(pieces) - 1), 8)))
        return pieces[0] if len(pieces) == 2 else b"".join(pieces)
    finally:
        os.close(descriptor)


def in_bursts(paths: Iterable[str]) -> Iterator[bytes | None]:
    """Each file's bytes, or None for an error. Between decodes, each read would cost the decoder its warm caches."""
    burst: list[bytes | None] = []
    size = 0
    for path in paths:
        try:
            burst.append(data := read(path))
            size += len(data)
        except OSError:
            burst.append(None)
        if size >= _PIECE:
            yield from burst
            burst, size = [], 0
    yield from burst


def content_key(path: str) -> bytes:
    return xxhash.xxh3_128_digest(read(path))


def pillow_settings() -> tuple[int | None, bool]:
    return Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES


def apply_pillow_settings(settings: tuple[int | None, bool]) -> None:
    """A worker process must refuse and accept the same files as the process that started it."""
    Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = settings


@dataclass
class Decoder:
    """torchvision's default loader, but quicker. Its values are pixel arrays that stand for PIL images."""

    mode: str = "RGB"
    exif: bool = False
    own_code: Sequence[Any] = ()

    def key(self, path: str) -> bytes:
        return content_key(path)

    def __call__(self, path: str, data: bytes | None = None) -> Loaded:
        data = data or read(path)
        pixels, rotated = decode(data, mode=self.mode, exif=self.exif)
        return pixels, xxhash.xxh3_128_digest(data), rotated


@dataclass
class OwnLoader:
    loader: Callable[[Any], Any]
    path_type: Callable[[str], Any] = str  # As the dataset lists them.

    def key(self, path: str) -> bytes:
        """A loader sees the name as well as the content. The folders further up may move."""
        return xxhash.xxh3_128_digest(content_key(path) + os.fsencode("/".join(path.split(os.sep)[-2:])))

    @property
    def own_code(self) -> Sequence[Any]:
        return [self.loader]

    def __call__(self, path: str) -> Loaded:
        key = self.key(path)
        try:
            value = self.loader(self.path_type(path))
            if isinstance(value, Image.Image):
                value.load()  # `Image.open` reads lazily, and would fail only in the first step.
            if value is None:
                raise ValueError("the loader gave None")
        except Exception as error:
            if is_bad_content(error):
                raise BadSample(f"{type(error).__name__}: {error}") from error
            raise
        return value, key, False
