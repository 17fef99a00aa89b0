"""Overwrites boxes of finished images."""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from cachecomp.kernels.cpu.jit import kernel, pointer
from cachecomp.kernels.cpu.random import bits
from cachecomp.kernels.ops import NOISE_VALUES, Erase, Ints, Rows


def erase(images: Rows, stage: Erase, channels_last: bool) -> None:
    """Overwrite each image's box with one value for each channel, or with noise."""
    _erase(images.addresses, images.shapes, stage.box, stage.values, stage.keys, channels_last)


@kernel
def _erase(
    addresses: NDArray[np.uint64], shapes: Ints, boxes: Ints, values: NDArray[Any], keys: Ints, channels_last: bool
) -> None:
    for i in range(len(addresses)):
        channels, height, width = shapes[i, 0], shapes[i, 1], shapes[i, 2]
        top, left, tall, wide = boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3]
        image = numba.carray(pointer(addresses[i]), channels * height * width, values.dtype)
        plane, step = (1, channels) if channels_last else (height * width, 1)
        drawn, noise = 0, np.uint64(0)
        for c in range(channels):
            value = values[c, 0]
            for y in range(top, top + tall):
                start = c * plane + (y * width + left) * step
                if values.shape[1] > 1:
                    for x in range(wide):
                        noise = noise >> np.uint64(16) if drawn & 3 else bits(keys[i], drawn >> 2)
                        image[np.uint64(start + x * step)] = values[c, noise % np.uint64(NOISE_VALUES)]
                        drawn += 1
                elif channels_last:
                    for x in range(wide):
                        image[np.uint64(start + x * step)] = value
                else:
                    for x in range(wide):
                        image[np.uint64(start + x)] = value
