"""RandomErasing."""

import torch

from cachecomp.kernels.ops import NOISE_VALUES, Floats
from cachecomp.steps.batched.base import BatchedTransform, below
from cachecomp.steps.batched.boxes import BOX_DRAWS, Boxes
from cachecomp.steps.image_spec import ImageSpec, require
from cachecomp.steps.stage_builder import Pair, PerSample, StageBuilder


class RandomErasing(BatchedTransform):
    treatment = "fused"
    draws = BOX_DRAWS + 2

    def prepare(self, spec: ImageSpec) -> None:
        require(spec.is_tensor or not self.v1)
        self.boxes = Boxes(self.args, crop=False)
        if self.args["value"] in ("random", None):
            require(spec.is_float)
            shares = (torch.arange(NOISE_VALUES, dtype=torch.float64, device="cpu") + 0.5) / NOISE_VALUES
            values = torch.special.ndtri(shares)
        else:
            values = spec.per_channel(self.args["value"])
        self.paint = spec.add_paint(values.float())  # torchvision holds them as float32.

    def draw(self, numbers: Floats, size: Pair) -> dict[str, PerSample]:
        box, chosen = self.boxes.draw(numbers, size), numbers[BOX_DRAWS] < self.args["p"]
        return {**{name: side * chosen for name, side in box.items()}, "key": below(numbers[-1], 2.0**53)}

    def lower(
        self,
        builder: StageBuilder,
        top: PerSample,
        left: PerSample,
        height: PerSample,
        width: PerSample,
        key: PerSample = 0,
    ) -> None:
        builder.paint((top, left), (height, width), self.paint, key)
