"""Steps that change colours, and GaussianBlur."""

import itertools
from collections.abc import Iterable
from typing import ClassVar

import numpy as np

from cachecomp.kernels.ops import Blur, Bools, Channels, Colour, Floats, Ints, Op
from cachecomp.steps.batched.base import BatchedTransform, Sometimes, below, between, bounds, sides
from cachecomp.steps.image_spec import ImageSpec, require
from cachecomp.steps.stage_builder import Pair, PerSample, StageBuilder, columns, either


class Recolouring:
    """Adds colour operations as the back end at one place in a pipeline would do them."""

    def __init__(self, spec: ImageSpec, v1: bool, ops: Iterable[Op]) -> None:
        """`ops` are all that may be added."""
        spec.require_colours()
        for op in ops:
            spec.mirrors(op.name.lower(), v1)
        self.arithmetic = spec.arithmetic

    def add(self, builder: StageBuilder, ops: Ints, amounts: Floats) -> None:
        """Both are (n, k)."""
        builder.add(Colour(ops if builder.active is None else ops * builder.active[:, None], amounts, self.arithmetic))

    def add_one(self, builder: StageBuilder, op: PerSample, amount: PerSample) -> None:
        self.add(builder, columns(builder.count, np.int64, op), columns(builder.count, np.float64, amount))


def lowest_solarized(threshold: float, spec: ImageSpec) -> int:
    values = spec.values[0].double() if spec.kind == "pil" else spec.values[0]
    require(spec.kind == "pil" or ((spec.is_float or threshold >= 0) and threshold <= (1 if spec.is_float else 255)))
    return int((values < threshold).sum())


class ColorJitter(BatchedTransform):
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
    def prepare(self, spec: ImageSpec) -> None:
        self.colours, self.channels = Recolouring(spec, self.v1, [Op.GREY]), self.args["num_output_channels"]
        require(self.channels in (1, 3))
        if self.v1 and spec.is_tensor:  # It never adds channels.
            self.channels = min(self.channels, spec.channels)
        spec.channels, spec.values = self.channels, spec.values[:1].expand(self.channels, -1)

    def lower(self, builder: StageBuilder) -> None:
        if builder.channels == 3:
            self.colours.add_one(builder, Op.GREY, 0)
        if builder.channels != self.channels:
            builder.add(Channels(self.channels), (self.channels, *builder.size))


class _OneOp(Sometimes):
    op: ClassVar[Op]
    amount: float = 0

    def prepare(self, spec: ImageSpec) -> None:
        self.colours = Recolouring(spec, self.v1, [self.op])

    def lower(self, builder: StageBuilder, chosen: Bools) -> None:
        self.colours.add_one(builder, chosen * int(self.op), self.amount)


class RandomGrayscale(_OneOp):
    op = Op.GREY


class RandomInvert(_OneOp):
    op = Op.SOLARIZE


class RandomAutocontrast(_OneOp):
    op = Op.AUTOCONTRAST


class RandomEqualize(_OneOp):
    op = Op.EQUALIZE

    def prepare(self, spec: ImageSpec) -> None:
        super().prepare(spec)
        require(not (self.v1 and spec.is_float))


class RandomPosterize(RandomEqualize):
    op = Op.POSTERIZE

    def prepare(self, spec: ImageSpec) -> None:
        super().prepare(spec)
        self.amount = self.args["bits"]
        require(isinstance(self.amount, int) and 1 <= self.amount <= 8)


class RandomSolarize(_OneOp):
    op = Op.SOLARIZE

    def prepare(self, spec: ImageSpec) -> None:
        super().prepare(spec)
        self.amount = lowest_solarized(self.args["threshold"], spec)


class RandomAdjustSharpness(_OneOp):
    op = Op.SHARPNESS

    def prepare(self, spec: ImageSpec) -> None:
        super().prepare(spec)
        self.amount = self.args["sharpness_factor"]
        require(self.amount >= 0)


class GaussianBlur(BatchedTransform):
    def prepare(self, spec: ImageSpec) -> None:
        self.sigma, (width, height) = bounds(self.args["sigma"]), sides(self.args["kernel_size"])
        self.radius = height // 2, width // 2
        self.draws = int(self.sigma[0] < self.sigma[1])
        spec.require_pixels()
        require(not spec.exact)
        spec.mirrors("blur", self.v1)

    def draw(self, numbers: Floats, size: Pair) -> dict[str, PerSample]:
        return {"sigma": between(numbers[0], self.sigma) if self.draws else np.full(numbers.shape[1], self.sigma[0])}

    def lower(self, builder: StageBuilder, sigma: Floats) -> None:
        height, width = builder.size
        small = (height <= self.radius[0]) | (width <= self.radius[1])
        builder.refuse(small, RuntimeError, "GaussianBlur's kernel reaches further than it can be reflected")
        builder.add(Blur(either(builder.active, sigma, 0.0), self.radius))
