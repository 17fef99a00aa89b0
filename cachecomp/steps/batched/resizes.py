"""Resize and RandomResizedCrop."""

from typing import Any, get_args

import numpy as np

from cachecomp.kernels.ops import Filter, Floats
from cachecomp.steps.batched.base import BatchedTransform, sides
from cachecomp.steps.batched.boxes import BOX_DRAWS, Boxes
from cachecomp.steps.image_spec import ImageSpec, require
from cachecomp.steps.sizes import resized
from cachecomp.steps.stage_builder import Pair, PerSample, StageBuilder


def pillow_filter(name: Any, spec: ImageSpec) -> Filter:
    """Return the kernels' filter for an `interpolation` of a PIL image, or raise Unsupported."""
    chosen: Filter = "nearest" if name in ("nearest-exact", "nearest_exact") else name
    # Pillow premultiplies alpha before it blends pixels.
    require(chosen == "nearest" or (chosen in get_args(Filter) and spec.channels in (1, 3)))
    return chosen


def resize_filter(batched_step: BatchedTransform, spec: ImageSpec) -> Filter:
    """Return the kernels' filter for a resizing step, or raise Unsupported."""
    spec.require_pixels()
    name: Filter = batched_step.args["interpolation"]
    if spec.kind == "pil":
        name = pillow_filter(name, spec)
    else:
        # torch's "nearest" picks other pixels. On floats, bicubic overshoots the range that levels can hold.
        require(name == "bilinear" or (name == "bicubic" and not spec.is_float))
        require(batched_step.args["antialias"] is True)
    spec.follows("resize", batched_step.v1, name)
    return name


class Resize(BatchedTransform):
    """Resizes to a fixed size, or by the shorter side."""

    treatment = "fused"

    def prepare(self, spec: ImageSpec) -> None:
        self.filter = resize_filter(self, spec)
        size = self.args["size"]
        self.longest = self.args["max_size"]
        self.fixed = sides(size) if isinstance(size, list | tuple) and len(size) == 2 else None
        self.shortest = None if size is None else sides(size)[0]
        if self.longest is not None:
            require(not self.fixed and isinstance(self.longest, int) and self.longest > (self.shortest or 0))
        require(self.shortest or self.longest)
        if not self.fixed:
            spec.follows("output size", self.v1, self.filter)
        size = self.fixed or (spec.size and self._target(spec.size))
        spec.size = size if size and all(size) else None  # An empty result is refused when it is lowered.

    def _target(self, size: Pair) -> Pair:
        return resized(size, self.shortest, self.longest)

    def lower(self, builder: StageBuilder) -> None:
        size = self.fixed or self._target(builder.size)
        if self.longest:
            builder.refuse((size[0] < 1) | (size[1] < 1), ValueError, f"max_size={self.longest} leaves no pixels")
        builder.resize(size, self.filter)


class RandomResizedCrop(BatchedTransform):
    """Cuts out a random box and resizes it to a fixed size."""

    treatment = "fused"
    draws = BOX_DRAWS

    def prepare(self, spec: ImageSpec) -> None:
        self.filter = resize_filter(self, spec)
        self.boxes = Boxes(self.args, crop=True)
        self.size = spec.size = sides(self.args["size"])
        self.is_tensor = spec.is_tensor
        spec.follows("crop", self.v1)
        self.can_be_empty = self.boxes.ratio[0] >= 2 or self.boxes.ratio[1] <= 0.5  # The fall-back, on a sliver.

    def draw(self, numbers: Floats, size: Pair) -> dict[str, PerSample]:
        return self.boxes.draw(numbers, size)

    def lower(
        self, builder: StageBuilder, top: PerSample, left: PerSample, height: PerSample, width: PerSample
    ) -> None:
        if self.can_be_empty:
            if self.is_tensor:
                builder.refuse(height * width == 0, RuntimeError, "No box has RandomResizedCrop's ratio")
            height, width = np.maximum(height, 1), np.maximum(width, 1)
        builder.crop((top, left), (height, width))
        builder.resize(self.size, self.filter)
