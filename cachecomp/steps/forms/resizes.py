"""Resize and RandomResizedCrop."""

from typing import Any, get_args

import numpy as np

from cachecomp.kernels.ops import Filter, Floats
from cachecomp.steps.forms.base import Form, sides
from cachecomp.steps.forms.boxes import BOX_DRAWS, Boxes
from cachecomp.steps.sizes import resized
from cachecomp.steps.sketch import Each, Pair, Sketch
from cachecomp.steps.state import State, require


def pillow_filter(name: Any, state: State) -> Filter:
    chosen: Filter = "nearest" if name in ("nearest-exact", "nearest_exact") else name
    # Pillow premultiplies alpha before it blends pixels.
    require(chosen == "nearest" or (chosen in get_args(Filter) and state.channels in (1, 3)))
    return chosen


def _filter(form: Form, state: State) -> Filter:
    state.require_pixels()
    name: Filter = form.args["interpolation"]
    if state.kind == "pil":
        name = pillow_filter(name, state)
    else:
        # torch's "nearest" picks other pixels. On floats, bicubic overshoots the range that levels can hold.
        require(name == "bilinear" or (name == "bicubic" and not state.is_float))
        require(form.args["antialias"] is True)
    state.mirrors("resize", form.v1, name)
    return name


class Resize(Form):
    treatment = "fused"

    def prepare(self, state: State) -> None:
        self.filter = _filter(self, state)
        size, self.longest = self.args["size"], self.args["max_size"]
        self.fixed = sides(size) if isinstance(size, list | tuple) and len(size) == 2 else None
        self.shortest = None if size is None else sides(size)[0]
        if self.longest is not None:
            require(not self.fixed and isinstance(self.longest, int) and self.longest > (self.shortest or 0))
        require(self.shortest or self.longest)
        if not self.fixed:
            state.mirrors("output size", self.v1, self.filter)
        size = self.fixed or (state.size and self._target(state.size))
        state.size = size if size and all(size) else None  # An empty result is refused when it is lowered.

    def _target(self, size: Pair) -> Pair:
        return resized(size, self.shortest, self.longest)

    def lower(self, sketch: Sketch) -> None:
        size = self.fixed or self._target(sketch.size)
        if self.longest:
            sketch.refuse((size[0] < 1) | (size[1] < 1), ValueError, f"max_size={self.longest} leaves no pixels")
        sketch.resize(size, self.filter)


class RandomResizedCrop(Form):
    treatment = "fused"
    draws = BOX_DRAWS

    def prepare(self, state: State) -> None:
        self.filter, self.boxes = _filter(self, state), Boxes(self.args, crop=True)
        self.size = state.size = sides(self.args["size"])
        self.is_tensor = state.is_tensor
        state.mirrors("crop", self.v1)
        self.can_be_empty = self.boxes.ratio[0] >= 2 or self.boxes.ratio[1] <= 0.5  # The fall-back, on a sliver.

    def draw(self, numbers: Floats, size: Pair) -> dict[str, Each]:
        return self.boxes.draw(numbers, size)

    def lower(self, sketch: Sketch, top: Each, left: Each, height: Each, width: Each) -> None:
        if self.can_be_empty:
            if self.is_tensor:
                sketch.refuse(height * width == 0, RuntimeError, "No box has RandomResizedCrop's ratio")
            height, width = np.maximum(height, 1), np.maximum(width, 1)
        sketch.crop((top, left), (height, width))
        sketch.resize(self.size, self.filter)
