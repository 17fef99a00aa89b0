"""RandomErasing."""

import torch

from cachecomp.kernels.ops import NOISE_VALUES, Floats
from cachecomp.steps.forms.base import Form, below
from cachecomp.steps.forms.boxes import BOX_DRAWS, Boxes
from cachecomp.steps.sketch import Each, Pair, Sketch
from cachecomp.steps.state import State, require


class RandomErasing(Form):
    treatment = "fused"
    draws = BOX_DRAWS + 2

    def prepare(self, state: State) -> None:
        require(state.is_tensor or not self.v1)
        self.boxes = Boxes(self.args, crop=False)
        if self.args["value"] in ("random", None):
            require(state.is_float)
            shares = (torch.arange(NOISE_VALUES, dtype=torch.float64, device="cpu") + 0.5) / NOISE_VALUES
            values = torch.special.ndtri(shares)
        else:
            values = state.per_channel(self.args["value"])
        self.paint = state.add_paint(values.float())  # torchvision holds them as float32.

    def draw(self, numbers: Floats, size: Pair) -> dict[str, Each]:
        box, chosen = self.boxes.draw(numbers, size), numbers[BOX_DRAWS] < self.args["p"]
        return {**{name: side * chosen for name, side in box.items()}, "key": below(numbers[-1], 2.0**53)}

    def lower(self, sketch: Sketch, top: Each, left: Each, height: Each, width: Each, key: Each = 0) -> None:
        sketch.paint((top, left), (height, width), self.paint, key)
