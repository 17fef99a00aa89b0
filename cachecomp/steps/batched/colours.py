"""Steps that change colours, and GaussianBlur."""

import itertools
from collections.abc import Iterable
from typing import ClassVar

import numpy as np

from cachecomp.kernels.ops import Blur, Bools, Channels, Colour, Floats, Ints, Op
from cachecomp.steps.batched.base import AppliedByChance, BatchedTransform, below, between, bounds, sides
from cachecomp.steps.image_spec import ImageSpec, require
from cachecomp.steps.stage_builder import Pair, PerSample, StageBuilder, columns, either


class Recolouring:
    """Adds colour operations as the back end at one place in a pipeline would do them."""

    def __init__(self, spec: ImageSpec, v1: bool, ops: Iterable[Op]) -> None:
        """Check that the images can be recoloured. `ops` are all the operations that may be added."""
        spec.require_colours()
        for op in ops:
            spec.follows(op.name.lower(), v1)
        self.arithmetic = spec.arithmetic

    def add(self, builder: StageBuilder, ops: Ints, amounts: Floats) -> None:
        """Add k operations for each of n samples. Both arrays are (n, k)."""
        if builder.active is not None:
            ops = ops * builder.active[:, None]  # The other samples get Op.NONE.
        builder.add(Colour(ops, amounts, self.arithmetic))

    def add_one(self, builder: StageBuilder, op: PerSample, amount: PerSample) -> None:
        """Add one operation for each sample."""
        self.add(builder, columns(builder.count, np.int64, op), columns(builder.count, np.float64, amount))


def lowest_solarized(threshold: float, spec: ImageSpec) -> int:
    """Return the lowest level that solarizing at this threshold inverts."""
    values = spec.values[0]
    if spec.kind == "pil":
        values = values.double()
    elif spec.is_float:
        require(threshold <= 1)
    else:
        require(0 <= threshold <= 255)
    return int((values < threshold).sum())


class ColorJitter(BatchedTransform):
    """Adjusts brightness, contrast, saturation and hue, in a random order."""

    draws = 5
    _OPS: ClassVar = {
        "brightness": Op.BRIGHTNESS,
        "contrast": Op.CONTRAST,
        "saturation": Op.SATURATION,
        "hue": Op.HUE,
    }

    def prepare(self, spec: ImageSpec) -> None:
        used = [name for name in self._OPS if self.args[name]]
        self.colours = Recolouring(spec, self.v1, [self._OPS[name] for name in used])
        self.ops = np.array([self._OPS[name] for name in used], np.int64)
        self.ranges = np.array([bounds(self.args[name]) for name in used]).reshape(-1, 2).T
        self.orders = np.array(list(itertools.permutations(range(len(used)))), np.int64)

    def draw(self, numbers: Floats, size: Pair) -> dict[str, PerSample]:
        order = self.orders[below(numbers[0], len(self.orders))]
        amounts = between(numbers[1 : 1 + len(self.ops)].T, (self.ranges[0][order], self.ranges[1][order]))
        return {"ops": self.ops[order], "amounts": np.ascontiguousarray(amounts)}

    def lower(self, builder: StageBuilder, ops: Ints, amounts: Floats) -> None:
        self.colours.add(builder, ops, amounts)


class Grayscale(BatchedTransform):
    """Replaces the colours with their luminance, in one channel or three."""

    def prepare(self, spec: ImageSpec) -> None:
        self.colours = Recolouring(spec, self.v1, [Op.GREY])
        self.channels = self.args["num_output_channels"]
        require(self.channels in (1, 3))
        if self.v1 and spec.is_tensor:  # It never adds channels.
            self.channels = min(self.channels, spec.channels)
        spec.channels = self.channels
        spec.values = spec.values[:1].expand(self.channels, -1)

    def lower(self, builder: StageBuilder) -> None:
        if builder.channels == 3:
            self.colours.add_one(builder, Op.GREY, 0)
        if builder.channels != self.channels:
            builder.add(Channels(self.channels), (self.channels, *builder.size))


class _OneOp(AppliedByChance):
    """Applies one colour operation with the chance `p`."""

    op: ClassVar[Op]
    amount: float = 0

    def prepare(self, spec: ImageSpec) -> None:
        self.colours = Recolouring(spec, self.v1, [self.op])

    def lower(self, builder: StageBuilder, chosen: Bools) -> None:
        self.colours.add_one(builder, chosen * int(self.op), self.amount)


class RandomGrayscale(_OneOp):
    """Sets every channel to the luminance."""

    op = Op.GREY


class RandomInvert(_OneOp):
    """Inverts the image, by solarizing from level 0."""

    op = Op.SOLARIZE


class RandomAutocontrast(_OneOp):
    """Stretches each channel to the whole range."""

    op = Op.AUTOCONTRAST


class RandomEqualize(_OneOp):
    """Flattens each channel's histogram."""

    op = Op.EQUALIZE

    def prepare(self, spec: ImageSpec) -> None:
        super().prepare(spec)
        require(not (self.v1 and spec.is_float))


class RandomPosterize(_OneOp):
    """Keeps the highest bits of each level."""

    op = Op.POSTERIZE

    def prepare(self, spec: ImageSpec) -> None:
        super().prepare(spec)
        require(not (self.v1 and spec.is_float))
        self.amount = self.args["bits"]
        require(isinstance(self.amount, int) and 1 <= self.amount <= 8)


class RandomSolarize(_OneOp):
    """Inverts the levels from a threshold up."""

    op = Op.SOLARIZE

    def prepare(self, spec: ImageSpec) -> None:
        super().prepare(spec)
        self.amount = lowest_solarized(self.args["threshold"], spec)


class RandomAdjustSharpness(_OneOp):
    """Blends the image with a smoothed copy."""

    op = Op.SHARPNESS

    def prepare(self, spec: ImageSpec) -> None:
        super().prepare(spec)
        self.amount = self.args["sharpness_factor"]
        require(self.amount >= 0)


class GaussianBlur(BatchedTransform):
    """Blurs with a random sigma."""

    def prepare(self, spec: ImageSpec) -> None:
        self.sigma = bounds(self.args["sigma"])
        width, height = sides(self.args["kernel_size"])
        self.radius = height // 2, width // 2
        self.draws = int(self.sigma[0] < self.sigma[1])
        spec.require_pixels()
        require(not spec.exact)
        spec.follows("blur", self.v1)

    def draw(self, numbers: Floats, size: Pair) -> dict[str, PerSample]:
        if not self.draws:
            return {"sigma": np.full(numbers.shape[1], self.sigma[0])}
        return {"sigma": between(numbers[0], self.sigma)}

    def lower(self, builder: StageBuilder, sigma: Floats) -> None:
        height, width = builder.size
        small = (height <= self.radius[0]) | (width <= self.radius[1])
        builder.refuse(small, RuntimeError, "GaussianBlur's kernel reaches further than it can be reflected")
        builder.add(Blur(either(builder.active, sigma, 0.0), self.radius))
