"""Steps that only move pixels: flips, pads and crops."""

from typing import Any, get_args

from cachecomp.kernels.ops import Bools, Floats, PadMode
from cachecomp.steps.forms.base import Form, Sometimes, below, sides
from cachecomp.steps.sizes import centred
from cachecomp.steps.sketch import Each, Pair, Sketch
from cachecomp.steps.state import State, require


class RandomHorizontalFlip(Sometimes):
    treatment = "fused"
    direction = 1

    def prepare(self, state: State) -> None:
        state.mirrors("flip", self.v1)

    def lower(self, sketch: Sketch, chosen: Bools) -> None:
        sketch.flip(self.direction, chosen)


class RandomVerticalFlip(RandomHorizontalFlip):
    direction = 0


class _Border:
    """What padding is made of."""

    def __init__(self, state: State, v1: bool, mode: Any = "constant", fill: Any = 0) -> None:
        require(mode in get_args(PadMode) and (mode == "constant" or not state.painted))
        if state.is_tensor and isinstance(fill, list | tuple):
            require(not v1 and (mode == "constant" or len(fill) == 1))
        state.mirrors("pad", v1, mode)
        value = state.per_channel(fill)
        levels = state.levels_of(value)
        self.mode, self.levels, self.is_tensor = mode, levels or (0,) * state.channels, state.is_tensor
        # A fill that no level stands for, such as 0 after Normalize, is painted on afterwards.
        self.paint = state.add_paint(value) if levels is None and mode == "constant" else None

    def add(self, sketch: Sketch, before: Pair, after: Pair) -> None:
        if all(isinstance(margin, int) and not margin for margin in (*before, *after)):
            return
        size = sketch.size
        if self.is_tensor and self.mode in ("reflect", "symmetric"):  # Unlike numpy, torch mirrors only once.
            error, spare = (RuntimeError, 1) if self.mode == "reflect" else (IndexError, 0)
            for side, margin in zip(size * 2, (*before, *after), strict=True):
                sketch.refuse(margin > side - spare, error, f"Too much {self.mode} padding")
        sketch.pad(before, after, self.mode, self.levels)
        if self.paint:
            height, width = sketch.size
            sketch.paint((0, 0), (before[0], width), self.paint)
            sketch.paint((0, 0), (height, before[1]), self.paint)
            sketch.paint((before[0] + size[0], 0), (after[0], width), self.paint)
            sketch.paint((0, before[1] + size[1]), (height, after[1]), self.paint)


def _margins(padding: Any) -> tuple[Pair, Pair]:
    numbers = list(padding) if isinstance(padding, list | tuple) else [padding]
    require(len(numbers) in (1, 2, 4) and all(isinstance(number, int) and number >= 0 for number in numbers))
    left, top, right, bottom = (numbers * 4)[:4]
    return (top, left), (bottom, right)


def _shortfall(size: Pair, wanted: Pair) -> Pair:
    down, across = wanted[0] - size[0], wanted[1] - size[1]
    return down * (down > 0), across * (across > 0)


class Pad(Form):
    treatment = "fused"

    def prepare(self, state: State) -> None:
        self.before, self.after = _margins(self.args["padding"])
        self.border = _Border(state, self.v1, self.args["padding_mode"], self.args["fill"])
        if state.size:
            state.size = _padded(state.size, self.before, self.after)

    def lower(self, sketch: Sketch) -> None:
        self.border.add(sketch, self.before, self.after)


def _padded(size: Pair, before: Pair, after: Pair) -> Pair:
    return size[0] + before[0] + after[0], size[1] + before[1] + after[1]


class CenterCrop(Form):
    treatment = "fused"

    def prepare(self, state: State) -> None:
        self.size = state.size = sides(self.args["size"])
        self.border = _Border(state, self.v1)
        state.mirrors("centre crop", self.v1)

    def lower(self, sketch: Sketch) -> None:
        down, across = _shortfall(sketch.size, self.size)
        self.border.add(sketch, (down // 2, across // 2), ((down + 1) // 2, (across + 1) // 2))
        height, width = sketch.size
        sketch.crop((centred(height - self.size[0]), centred(width - self.size[1])), self.size)


class RandomCrop(Form):
    treatment = "fused"
    draws = 2

    def prepare(self, state: State) -> None:
        self.size = state.size = sides(self.args["size"])
        self.before, self.after = _margins(self.args["padding"] or 0)
        pads = self.args["padding"] is not None or self.args["pad_if_needed"]
        self.border = _Border(state, self.v1, self.args["padding_mode"], self.args["fill"]) if pads else None
        state.mirrors("crop", self.v1)

    def _extra(self, padded: Pair) -> Pair:
        """What `pad_if_needed` adds: the whole shortfall, on both sides."""
        return _shortfall(padded, self.size) if self.args["pad_if_needed"] else (0, 0)

    def draw(self, numbers: Floats, size: Pair) -> dict[str, Each]:
        padded = _padded(size, self.before, self.after)
        extra = self._extra(padded)
        height, width = _padded(padded, extra, extra)
        return {
            "top": below(numbers[0], height - self.size[0] + 1),
            "left": below(numbers[1], width - self.size[1] + 1),
        }

    def lower(self, sketch: Sketch, top: Each, left: Each) -> None:
        if self.border:
            extra = self._extra(_padded(sketch.size, self.before, self.after))
            if self.v1 and self.border.mode in ("reflect", "symmetric"):  # v1 mirrors its first padding again.
                self.border.add(sketch, self.before, self.after)
                self.border.add(sketch, extra, extra)
            else:
                self.border.add(sketch, _padded(extra, self.before, (0, 0)), _padded(extra, self.after, (0, 0)))
        height, width = sketch.size
        small = (height < self.size[0]) | (width < self.size[1])
        sketch.refuse(small, ValueError, f"Required crop size {self.size} is larger than the image")
        sketch.crop((top, left), self.size)
