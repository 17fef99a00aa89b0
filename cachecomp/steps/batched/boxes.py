"""The random boxes of RandomResizedCrop and RandomErasing."""

import math
from typing import Any

import numpy as np

from cachecomp.kernels.cpu.jit import gil_kernel
from cachecomp.kernels.ops import Floats, Ints
from cachecomp.steps.batched.base import bounds
from cachecomp.steps.image_spec import require
from cachecomp.steps.stage_builder import Pair, columns

_TRIES = 10
BOX_DRAWS = 2 + 2 * _TRIES


class Boxes:
    """Draws boxes with a uniform share of the area and a log-uniform aspect, trying again until one fits."""

    def __init__(self, args: dict[str, Any], crop: bool) -> None:
        self.scale, self.ratio = bounds(args["scale"]), bounds(args["ratio"])
        self.crop = crop  # RandomResizedCrop's rules, or else RandomErasing's.
        require(self.scale[0] >= 0 and self.ratio[0] > 0)

    def draw(self, numbers: Floats, size: Pair) -> dict[str, Ints]:
        """Turn BOX_DRAWS numbers for each sample into its box."""
        boxes = np.empty((4, numbers.shape[1]), np.int64)
        _draw(numbers, columns(numbers.shape[1], np.int64, *size), *self.scale, *self.ratio, self.crop, boxes)
        return {"top": boxes[0], "left": boxes[1], "height": boxes[2], "width": boxes[3]}


@gil_kernel
def _draw(
    numbers: Floats, sizes: Ints, least: float, most: float, narrow: float, wide: float, crop: bool, boxes: Ints
) -> None:
    """Fill in each sample's box.

    If no try fits, a crop takes the middle at the nearest allowed aspect, and an erasure is empty.
    """
    low, high = math.log(narrow), math.log(wide)
    for i in range(len(sizes)):
        height, width = sizes[i, 0], sizes[i, 1]
        top = left = h = w = 0
        for attempt in range(_TRIES):
            area = height * width * (least + numbers[2 + 2 * attempt, i] * (most - least))
            aspect = math.exp(low + numbers[3 + 2 * attempt, i] * (high - low))
            one, other = int(np.rint(math.sqrt(area * aspect))), int(np.rint(math.sqrt(area / aspect)))
            if crop:
                h, w = other, one
                fits = 0 < h <= height and 0 < w <= width
            else:
                h, w = one, other
                fits = h < height and w < width
            if fits:
                top, left = int(numbers[0, i] * (height - h + 1)), int(numbers[1, i] * (width - w + 1))
                break
        else:
            h = w = 0
            if crop:
                h = int(np.rint(width / narrow)) if width / height < narrow else height
                w = int(np.rint(height * wide)) if width / height > wide else width
                top, left = (height - h) // 2, (width - w) // 2
        boxes[0, i], boxes[1, i], boxes[2, i], boxes[3, i] = top, left, h, w
