"""Steps that only move pixels: flips, pads and crops."""

from typing import Any, get_args

from cachecomp.kernels.ops import Bools, Floats, PadMode
from cachecomp.steps.batched.base import AppliedByChance, BatchedTransform, below, sides
from cachecomp.steps.image_spec import ImageSpec, require
from cachecomp.steps.sizes import centred
from cachecomp.steps.stage_builder import Pair, PerSample, StageBuilder


class RandomHorizontalFlip(AppliedByChance):
    """Flips left to right, with the chance `p`."""

    treatment = "fused"
    direction = 1

    def prepare(self, spec: ImageSpec) -> None:
        spec.follows("flip", self.v1)

    def lower(self, builder: StageBuilder, chosen: Bools) -> None:
        builder.flip(self.direction, chosen)


class RandomVerticalFlip(RandomHorizontalFlip):
    """Flips top to bottom, with the chance `p`."""

    direction = 0


class _Border:
    """Adds padding of one mode and fill."""

    def __init__(self, spec: ImageSpec, v1: bool, mode: Any = "constant", fill: Any = 0) -> None:
        require(mode in get_args(PadMode) and (mode == "constant" or not spec.has_patches))
        if spec.is_tensor and isinstance(fill, list | tuple):
            require(not v1 and (mode == "constant" or len(fill) == 1))
        spec.follows("pad", v1, mode)
        value = spec.per_channel(fill)
        levels = spec.levels_of(value)
        self.mode = mode
        self.levels = levels or (0,) * spec.channels
        self.is_tensor = spec.is_tensor
        # A fill that no level stands for, such as 0 after Normalize, becomes patches on the finished image.
        self.patch_values = spec.add_patch_values(value) if levels is None and mode == "constant" else None

    def add(self, builder: StageBuilder, before: Pair, after: Pair) -> None:
        """Pad with these margins: `before` is (top, left) and `after` is (bottom, right)."""
        if all(isinstance(margin, int) and not margin for margin in (*before, *after)):
            return
        size = builder.size
        if self.is_tensor and self.mode in ("reflect", "symmetric"):  # Unlike numpy, torch mirrors only once.
            error, skipped = (RuntimeError, 1) if self.mode == "reflect" else (IndexError, 0)
            for side, margin in zip(size * 2, (*before, *after), strict=True):
                builder.refuse(margin > side - skipped, error, f"Too much {self.mode} padding")
        builder.pad(before, after, self.mode, self.levels)
        if self.patch_values:
            height, width = builder.size
            builder.add_patch((0, 0), (before[0], width), self.patch_values)
            builder.add_patch((0, 0), (height, before[1]), self.patch_values)
            builder.add_patch((before[0] + size[0], 0), (after[0], width), self.patch_values)
            builder.add_patch((0, before[1] + size[1]), (height, after[1]), self.patch_values)


def _margins(padding: Any) -> tuple[Pair, Pair]:
    """Read torchvision's `padding` argument as (top, left) and (bottom, right)."""
    numbers = list(padding) if isinstance(padding, list | tuple) else [padding]
    require(len(numbers) in (1, 2, 4) and all(isinstance(number, int) and number >= 0 for number in numbers))
    left, top, right, bottom = (numbers * 4)[:4]
    return (top, left), (bottom, right)


def _shortfall(size: Pair, wanted: Pair) -> Pair:
    """Return by how much each side is shorter than wanted, or 0."""
    down, across = wanted[0] - size[0], wanted[1] - size[1]
    return down * (down > 0), across * (across > 0)


class Pad(BatchedTransform):
    """Adds fixed margins."""

    treatment = "fused"

    def prepare(self, spec: ImageSpec) -> None:
        self.before, self.after = _margins(self.args["padding"])
        self.border = _Border(spec, self.v1, self.args["padding_mode"], self.args["fill"])
        if spec.size:
            spec.size = _padded(spec.size, self.before, self.after)

    def lower(self, builder: StageBuilder) -> None:
        self.border.add(builder, self.before, self.after)


def _padded(size: Pair, before: Pair, after: Pair) -> Pair:
    return size[0] + before[0] + after[0], size[1] + before[1] + after[1]


class CenterCrop(BatchedTransform):
    """Cuts out the middle, after padding an image that is too small."""

    treatment = "fused"

    def prepare(self, spec: ImageSpec) -> None:
        self.size = spec.size = sides(self.args["size"])
        self.border = _Border(spec, self.v1)
        spec.follows("centre crop", self.v1)

    def lower(self, builder: StageBuilder) -> None:
        down, across = _shortfall(builder.size, self.size)
        self.border.add(builder, (down // 2, across // 2), ((down + 1) // 2, (across + 1) // 2))
        height, width = builder.size
        builder.crop((centred(height - self.size[0]), centred(width - self.size[1])), self.size)


class RandomCrop(BatchedTransform):
    """Pads if asked to, and cuts out a box at a random place."""

    treatment = "fused"
    draws = 2

    def prepare(self, spec: ImageSpec) -> None:
        self.size = spec.size = sides(self.args["size"])
        self.before, self.after = _margins(self.args["padding"] or 0)
        pads = self.args["padding"] is not None or self.args["pad_if_needed"]
        self.border = _Border(spec, self.v1, self.args["padding_mode"], self.args["fill"]) if pads else None
        spec.follows("crop", self.v1)

    def _extra(self, padded: Pair) -> Pair:
        """Return what `pad_if_needed` adds: the whole shortfall, on both sides."""
        return _shortfall(padded, self.size) if self.args["pad_if_needed"] else (0, 0)

    def draw(self, numbers: Floats, size: Pair) -> dict[str, PerSample]:
        padded = _padded(size, self.before, self.after)
        extra = self._extra(padded)
        height, width = _padded(padded, extra, extra)
        return {
            "top": below(numbers[0], height - self.size[0] + 1),
            "left": below(numbers[1], width - self.size[1] + 1),
        }

    def lower(self, builder: StageBuilder, top: PerSample, left: PerSample) -> None:
        if self.border:
            extra = self._extra(_padded(builder.size, self.before, self.after))
            if self.v1 and self.border.mode in ("reflect", "symmetric"):  # v1 mirrors its first padding again.
                self.border.add(builder, self.before, self.after)
                self.border.add(builder, extra, extra)
            else:
                self.border.add(builder, _padded(extra, self.before, (0, 0)), _padded(extra, self.after, (0, 0)))
        height, width = builder.size
        small = (height < self.size[0]) | (width < self.size[1])
        builder.refuse(small, ValueError, f"Required crop size {self.size} is larger than the image")
        builder.crop((top, left), self.size)
