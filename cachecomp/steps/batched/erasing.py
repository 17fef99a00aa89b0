"""RandomErasing."""

import torch

from cachecomp.kernels.ops import NOISE_VALUES, Floats
from cachecomp.steps.batched.base import BatchedTransform, below
from cachecomp.steps.batched.boxes import BOX_DRAWS, Boxes
from cachecomp.steps.image_spec import ImageSpec, require
from cachecomp.steps.stage_builder import Pair, PerSample, StageBuilder


class RandomErasing(BatchedTransform):
    """Overwrites a random box with a value or with normal noise, with the chance `p`."""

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
        self.patch_values = spec.add_patch_values(values.float())  # torchvision holds them as float32.

    def draw(self, numbers: Floats, size: Pair) -> dict[str, PerSample]:
        chosen = numbers[BOX_DRAWS] < self.args["p"]
        # A sample that is not chosen gets an empty box.
        parameters = {name: side * chosen for name, side in self.boxes.draw(numbers, size).items()}
        parameters["key"] = below(numbers[-1], 2.0**53)  # Names the stream of its noise.
        return parameters

    def lower(
        self,
        builder: StageBuilder,
        top: PerSample,
        left: PerSample,
        height: PerSample,
        width: PerSample,
        key: PerSample = 0,
    ) -> None:
        builder.add_patch((top, left), (height, width), self.patch_values, key)
