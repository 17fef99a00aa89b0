"""Steps that change colours, and GaussianBlur."""

import itertools
from collections.abc import Iterable
from typing import ClassVar

import numpy as np

from cachecomp.kernels.ops import Blur, Bools, Channels, Colour, Floats, Ints, Op
from cachecomp.steps.forms.base import Form, Sometimes, below, between, bounds, sides
from cachecomp.steps.sketch import Each, Pair, Sketch, columns, either
from cachecomp.steps.state import State, require


class Recolouring:
    """Adds colour operations as the back end at one place in a pipeline would do them."""

    def __init__(self, state: State, v1: bool, ops: Iterable[Op]) -> None:
        """`ops` are all that may be added."""
        state.require_colours()
        for op in ops:
            state.mirrors(op.name.lower(), v1)
        self.arithmetic = state.arithmetic

    def add(self, sketch: Sketch, ops: Ints, amounts: Floats) -> None:
        """Both are (n, k)."""
        sketch.add(Colour(ops if sketch.active is None else ops * sketch.active[:, None], amounts, self.arithmetic))

    def add_one(self, sketch: Sketch, op: Each, amount: Each) -> None:
        self.add(sketch, columns(sketch.count, np.int64, op), columns(sketch.count, np.float64, amount))


def lowest_solarized(threshold: float, state: State) -> int:
    values = state.values[0].double() if state.kind == "pil" else state.values[0]
    require(state.kind == "pil" or ((state.is_float or threshold >= 0) and threshold <= (1 if state.is_float else 255)))
    return int((values < threshold).sum())


class ColorJitter(Form):
    draws = 5
    _OPS: ClassVar = {
        "brightness": Op.BRIGHTNESS,
        "contrast": Op.CONTRAST,
        "saturation": Op.SATURATION,
        "hue": Op.HUE,
    }

    def prepare(self, state: State) -> None:
        used = [name for name in self._OPS if self.args[name]]
        self.colours = Recolouring(state, self.v1, [self._OPS[name] for name in used])
        self.ops = np.array([self._OPS[name] for name in used], np.int64)
        self.ranges = np.array([bounds(self.args[name]) for name in used]).reshape(-1, 2).T
        self.orders = np.array(list(itertools.permutations(range(len(used)))), np.int64)

    def draw(self, numbers: Floats, size: Pair) -> dict[str, Each]:
        order = self.orders[below(numbers[0], len(self.orders))]
        amounts = between(numbers[1 : 1 + len(self.ops)].T, (self.ranges[0][order], self.ranges[1][order]))
        return {"ops": self.ops[order], "amounts": np.ascontiguousarray(amounts)}

    def lower(self, sketch: Sketch, ops: Ints, amounts: Floats) -> None:
        self.colours.add(sketch, ops, amounts)


class Grayscale(Form):
    def prepare(self, state: State) -> None:
        self.colours, self.channels = Recolouring(state, self.v1, [Op.GREY]), self.args["num_output_channels"]
        require(self.channels in (1, 3))
        if self.v1 and state.is_tensor:  # It never adds channels.
            self.channels = min(self.channels, state.channels)
        state.channels, state.values = self.channels, state.values[:1].expand(self.channels, -1)

    def lower(self, sketch: Sketch) -> None:
        if sketch.channels == 3:
            self.colours.add_one(sketch, Op.GREY, 0)
        if sketch.channels != self.channels:
            sketch.add(Channels(self.channels), (self.channels, *sketch.size))


class _OneOp(Sometimes):
    op: ClassVar[Op]
    amount: float = 0

    def prepare(self, state: State) -> None:
        self.colours = Recolouring(state, self.v1, [self.op])

    def lower(self, sketch: Sketch, chosen: Bools) -> None:
        self.colours.add_one(sketch, chosen * int(self.op), self.amount)


class RandomGrayscale(_OneOp):
    op = Op.GREY


class RandomInvert(_OneOp):
    op = Op.SOLARIZE


class RandomAutocontrast(_OneOp):
    op = Op.AUTOCONTRAST


class RandomEqualize(_OneOp):
    op = Op.EQUALIZE

    def prepare(self, state: State) -> None:
        super().prepare(state)
        require(not (self.v1 and state.is_float))


class RandomPosterize(RandomEqualize):
    op = Op.POSTERIZE

    def prepare(self, state: State) -> None:
        super().prepare(state)
        self.amount = self.args["bits"]
        require(isinstance(self.amount, int) and 1 <= self.amount <= 8)


class RandomSolarize(_OneOp):
    op = Op.SOLARIZE

    def prepare(self, state: State) -> None:
        super().prepare(state)
        self.amount = lowest_solarized(self.args["threshold"], state)


class RandomAdjustSharpness(_OneOp):
    op = Op.SHARPNESS

    def prepare(self, state: State) -> None:
        super().prepare(state)
        self.amount = self.args["sharpness_factor"]
        require(self.amount >= 0)


class GaussianBlur(Form):
    def prepare(self, state: State) -> None:
        self.sigma, (width, height) = bounds(self.args["sigma"]), sides(self.args["kernel_size"])
        self.radius = height // 2, width // 2
        self.draws = int(self.sigma[0] < self.sigma[1])
        state.require_pixels()
        require(not state.exact)
        state.mirrors("blur", self.v1)

    def draw(self, numbers: Floats, size: Pair) -> dict[str, Each]:
        return {"sigma": between(numbers[0], self.sigma) if self.draws else np.full(numbers.shape[1], self.sigma[0])}

    def lower(self, sketch: Sketch, sigma: Floats) -> None:
        height, width = sketch.size
        small = (height <= self.radius[0]) | (width <= self.radius[1])
        sketch.refuse(small, RuntimeError, "GaussianBlur's kernel reaches further than it can be reflected")
        sketch.add(Blur(either(sketch.active, sigma, 0.0), self.radius))
