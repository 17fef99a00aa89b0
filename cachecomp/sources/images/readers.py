"""Readers of image files: torchvision's default loader made quicker, and a `loader` of the user's own."""

import dataclasses
import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import Image

from cachecomp import tuning
from cachecomp.errors import BadSample
from cachecomp.sources.files import content_key, in_bursts, read, stat_signature
from cachecomp.sources.images.decode import Decoded, decode, decode_file
from cachecomp.sources.images.fast_resize import ResizeCropFastPath
from cachecomp.sources.images.pillow_setup import PillowSetup
from cachecomp.sources.source import Encoded, EncodedRun, GaveNone, Loaded, RowReader, as_bad_sample, is_bad_content
from cachecomp.steps.pipeline import Pipeline
from cachecomp.store.image_info import INFO, info_name
from cachecomp.store.leaf import Leaf
from cachecomp.store.structure import Layout
from cachecomp.text import size_text

_LARGEST_FILE = 4 << 30


@dataclass
class ImageDecoder(RowReader):
    """Gives the PIL images of torchvision's default loader, and flags those that have an EXIF rotation."""

    mode: str = "RGB"
    exif: bool = False  # Whether to apply the rotation.
    is_patched: bool = field(default_factory=lambda: PillowSetup.current().is_patched)
    applies_steps: bool = False
    shares_values: bool = False
    _fast_path: tuple[ResizeCropFastPath, Layout] | None = None

    def key(self, path: str) -> bytes:
        """Hash the file's content. A file past the limit is refused whatever it holds, so it is not read."""
        if (size := os.path.getsize(path)) > _LARGEST_FILE:
            return xxhash.xxh3_128_digest(f"a file of {size} bytes".encode())
        return content_key(path)

    def read(self, partition: Sequence[str]) -> Iterator[Loaded]:
        for path, data in zip(partition, in_bursts(partition), strict=True):
            try:
                decoded, key = self._decode(path, data)
            except BadSample as fault:
                yield Loaded(None, self.key(path), fault=fault)
            else:
                yield Loaded(self._value(decoded), key, decoded.rotated)

    def read_runs(self, partition: Sequence[str], layout: Layout) -> Iterator[Loaded | EncodedRun]:
        if self._fast_path is None or self._fast_path[1] != layout:
            yield from self.read(partition)
            return
        fast_path = self._fast_path[0]
        run, size = EncodedRun([], ([], [])), 0
        for path, data in zip(partition, in_bursts(partition), strict=True):
            other: Loaded | None = None
            try:
                decoded, key = self._decode(path, data)
                if decoded.rotated or (pixels := fast_path(decoded.pixels)) is None:
                    other = Loaded(self._value(decoded), key, decoded.rotated)
            except BadSample as fault:
                other = Loaded(None, self.key(path), fault=fault)
            except Exception:
                yield run  # So that the error is put down to the right file.
                raise
            if other is None:
                assert pixels is not None
                run.keys.append(key)
                run.columns[0].append(pixels)
                run.columns[1].append(_as_array(decoded.info))
                size += pixels.size + len(decoded.info)
            if other or size > tuning.PENDING_ROW_BYTES:
                yield run
                run, size = EncodedRun([], ([], [])), 0
            if other:
                yield other
        yield run

    def with_steps(self, name: str, pipelines: Sequence[Pipeline], reference: Callable[[Any], Any]) -> RowReader:
        if self.mode not in ("RGB", "L") or len(pipelines) != 1:
            return self
        fast_path = ResizeCropFastPath(pipelines[0].cached, pipelines[0].max_short_side)
        if not (fast_path.covers_all and fast_path.agrees_with(reference)):
            return self
        layout = Layout(name, {name: Leaf("pil", "uint8"), info_name(name): INFO}, (3, 1))
        return dataclasses.replace(self, applies_steps=True, _fast_path=(fast_path, layout))

    def _decode(self, path: str, data: bytes | None) -> tuple[Decoded, bytes]:
        if data is None:
            data = read(path)
        if data is not None:
            decoded = decode(data, mode=self.mode, exif=self.exif, is_patched=self.is_patched)
            return decoded, xxhash.xxh3_128_digest(data)
        if (size := os.path.getsize(path)) > _LARGEST_FILE:
            raise BadSample(
                f"The file takes {size_text(size)}, and the limit for an image is 4 GiB. If it is an image, give the "
                "dataset a `loader=` of your own."
            )
        key = content_key(path)
        with open(path, "rb") as file:
            return decode_file(file, mode=self.mode, exif=self.exif, is_patched=self.is_patched), key

    def _value(self, decoded: Decoded) -> Encoded | Image.Image:
        if self._fast_path:
            fast_path, layout = self._fast_path
            if (pixels := fast_path(decoded.pixels)) is not None:
                return Encoded(layout, [pixels, _as_array(decoded.info)])
        return decoded.to_pil()


@functools.lru_cache(1)
def _as_array(info: bytes) -> NDArray[np.uint8]:
    """View an image's `info`, which is mostly that of the image before it."""
    return np.frombuffer(info, np.uint8)


@dataclass
class CustomLoader(RowReader):
    """Calls the `loader` of an ImageFolder or DatasetFolder, where that is not torchvision's default."""

    loader: Callable[[Any], Any]
    path_type: Callable[[str], Any] = str  # As the dataset lists them.

    @property
    def own_code(self) -> Sequence[Any]:
        return [self.loader]

    def key(self, path: str) -> bytes:
        """Hash the file's content, name and folder, all of which a loader sees. Folders further up may move."""
        status = os.stat(path)
        # Hashing a huge file would take long, so it is known by what `stat` says, and is made again if it is copied.
        content = stat_signature(path, status, time.time_ns()) if status.st_size > _LARGEST_FILE else b""
        name = os.fsencode("/".join(path.split(os.sep)[-2:]))
        return xxhash.xxh3_128_digest((content or content_key(path)) + name)

    def read(self, partition: Sequence[str]) -> Iterator[Loaded]:
        return map(self._load, partition)

    def _load(self, path: str) -> Loaded:
        key = self.key(path)
        try:
            value = self.loader(self.path_type(path))
            if isinstance(value, Image.Image):
                value.load()  # `Image.open` reads lazily, and would fail only in the first step.
        except Exception as error:
            if is_bad_content(error):
                return Loaded(None, key, fault=as_bad_sample(error))
            raise
        if value is None:  # As `cv2.imread` gives for a bad file.
            return Loaded(None, key, fault=GaveNone("the loader gave None"))
        return Loaded(value, key)
