"""What a sample of images is like, and the transforms that suit them."""

import contextlib
import random
import statistics
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from PIL import Image

from cachecomp.errors import BadSample, CacheError
from cachecomp.sources.images.decode import decode
from cachecomp.text import counted
from cachecomp.tools.draft.writer import RecipeWriter
from cachecomp.tools.pixels import channel_statistics

_MOST_FILES = 500
_MOST_DECODED_PIXELS = 200_000_000
_PHOTO_SIDE = 160  # From this short side, colour images get the pipeline that pretrained models expect.
_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


@dataclass
class ImageProfile:
    """The mode, sizes and channel statistics of a sample of images, and the recipe lines that follow from them."""

    mode: str
    sizes: list[tuple[int, int]]  # Height and width.
    alike: bool = False  # All images, not just the sampled ones, are known to have one size.
    statistics: dict[str, list[float]] = field(default_factory=dict)
    broken: list[str] = field(default_factory=list)
    rotated: int = 0

    @staticmethod
    def of_files(paths: Sequence[str]) -> "ImageProfile":
        """Profile a seeded sample of these files. All its headers are read, but only so many pixels are decoded."""
        sample = random.Random(0).sample(paths, min(len(paths), _MOST_FILES))
        headers = {}
        with warnings.catch_warnings(action="ignore"):
            for path in sample:
                # Whatever is wrong with a file, decoding it tells below.
                with contextlib.suppress(Exception), Image.open(path) as image:
                    headers[path] = image.mode, (image.height, image.width)
            deep = {path for path, (mode, _) in headers.items() if mode.startswith(("I", "F"))}
            grey = all(mode in ("1", "L", "LA") or path in deep for path, (mode, _) in headers.items())
            sizes = [size for _, size in headers.values()]
            grey_mode = "F" if deep else "L"
            profile = ImageProfile(grey_mode if grey else "RGB", sizes)
            profile.alike = len(set(sizes)) == 1 and len(sample) == len(paths)
            allowance, chosen = _MOST_DECODED_PIXELS, []
            for path in sample:
                if path not in headers or allowance > 0 or (path in deep and not grey):
                    height, width = headers[path][1] if path in headers else (0, 0)
                    allowance -= height * width
                    chosen.append(path)
            profile.measure(profile._decoded(chosen))
        if not profile.statistics:
            raise CacheError(f"None of {counted(len(sample), 'image')} can be read. {min(profile.broken)}")
        return profile

    def _decoded(self, paths: list[str]) -> Iterable[NDArray[Any]]:
        for path in paths:
            try:
                decoded = decode(Path(path).read_bytes(), mode=self.mode)
            except BadSample as error:
                self.broken.append(f"{path}: {error}")
            else:
                self.rotated += decoded.rotated
                yield decoded.pixels.transpose(2, 0, 1)[None]

    def measure(self, images: Iterable[NDArray[Any]]) -> None:
        """Set `statistics` from batches of planar images."""
        if found := channel_statistics(images):
            mean, std = ([float(f"{value:.4g}") for value in values] for values in found)
            self.statistics = {"mean": mean, "std": [value or 1.0 for value in std]}

    @property
    def short_side(self) -> int:
        """The median of the images' shorter sides."""
        return statistics.median_low(map(min, self.sizes))

    def describe(self, writer: RecipeWriter, depth: int) -> None:
        """Write a comment on what the images are like, and warn of those that cannot be read."""
        kind = {"RGB": "colour", "L": "grey", "F": "grey, with more than 8 bits"}[self.mode]
        height, width = self.sizes[0]
        size = f"{height}x{width}" if len(set(self.sizes)) == 1 else f"mostly about {self.short_side} on the short side"
        writer.comment(depth, f"Judged by {counted(len(self.sizes), 'image')}: {kind}, {size}.")
        if self.broken:
            count = counted(len(self.broken), "image")
            writer.warn(depth, f"`on_error: skip` is set, as {count} could not be read. {min(self.broken)}")

    def write_reading(self, writer: RecipeWriter, depth: int) -> None:
        """Write the keys that say how a file is decoded."""
        if self.mode != "RGB":
            writer.put(depth, "mode", self.mode, "One channel. RGB gives three, as torchvision's loader does.")
        if self.rotated:
            writer.comment(depth, "exif: true  # Some images are stored on their side; this turns them upright.")

    def write_steps(self, writer: RecipeWriter, depth: int, training: bool) -> None:
        """Write a split's `transforms`: ImageNet's for photographs, and else ones that keep the images' own size."""
        if self.broken:
            writer.put(depth, "on_error", "skip")
        photos = self.mode == "RGB" and self.short_side >= _PHOTO_SIDE
        if photos and training and self.short_side > 256:
            writer.comment(depth, "max_short_side: 256  # Lossy, to save disk: else these are stored at full size.")
        steps = _photo_steps(training) if photos else self._own_size_steps(training)
        if training and self.mode == "RGB":
            steps.append(("RandomHorizontalFlip", {}, "Take it out if mirroring changes the meaning."))
        normal = (_IMAGENET, "ImageNet's.") if photos else (self.statistics, "Of the sample.")
        writer.steps(depth, [*steps, ("ToTensor", {}, ""), ("Normalize", *normal)])

    def _own_size_steps(self, training: bool) -> list[tuple[str, dict[str, Any], str]]:
        steps: list[tuple[str, dict[str, Any], str]] = []
        if len(set(self.sizes)) == 1 and self.short_side <= 256:
            size: Any = list(self.sizes[0])
            if not self.alike:
                steps.append(("Resize", {"size": size}, "In case an image outside the sample has another size."))
        else:
            size = min(self.short_side, 224)
            steps.append(("Resize", {"size": size}, ""))
            if not training:
                steps.append(("CenterCrop", {"size": size}, ""))
        if training:
            steps.append(("RandomCrop", {"size": size, "padding": min(self.short_side, 224) // 8}, _LIVE))
        return steps


_LIVE = "From the first random step on, all run afresh each epoch."


def _photo_steps(training: bool) -> list[tuple[str, dict[str, Any], str]]:
    if training:
        return [("RandomResizedCrop", {"size": 224}, _LIVE)]
    return [("Resize", {"size": 256}, ""), ("CenterCrop", {"size": 224}, "")]
