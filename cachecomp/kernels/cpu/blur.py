"""Gaussian blur, in place on planar uint8 images."""

import math

import numba
import numpy as np
from numpy.typing import NDArray

from cachecomp.kernels.cpu.jit import helper, kernel, pointer
from cachecomp.kernels.cpu.scratch import thread_scratch
from cachecomp.kernels.ops import Blur, Floats, Ints, Rows

Bytes = NDArray[np.uint8]
Singles = NDArray[np.float32]
f32, u64 = np.float32, np.uint64
_BAND = 2048  # Pixels filtered at a time, so that their sums stay in the nearest cache.
_REACH = 4.0  # Beyond so many sigmas, all the taps together move a pixel by less than a fiftieth of a level.


def blur(images: Rows, stage: Blur) -> None:
    """Blur each image in place, with its own sigma."""
    down, across = stage.radius
    _, height, width = images.shapes.max(axis=0).tolist()
    padded = thread_scratch("stage", (height + 2 * down) * (width + 2 * across))
    sums = np.empty((2, _BAND + width + 2 * across), f32)
    weights = np.empty((2, max(stage.radius) + 1), f32)
    _blur(images.addresses, images.shapes, stage.sigma, down, across, padded, sums, weights)


@kernel
def _blur(
    addresses: NDArray[np.uint64],
    shapes: Ints,
    sigmas: Floats,
    most_down: int,
    most_across: int,
    padded: Bytes,
    sums: Singles,
    weights: Singles,
) -> None:
    """Filter each plane down and then across.

    Both passes run along a band of padded rows as if it were one row, which keeps the loops long.
    """
    for i in range(len(addresses)):
        if not sigmas[i]:
            continue
        channels, height, width = shapes[i, 0], shapes[i, 1], shapes[i, 2]
        image = numba.carray(pointer(addresses[i]), (channels, height * width), np.uint8)
        down, across = _weigh(sigmas[i], most_down, weights[0]), _weigh(sigmas[i], most_across, weights[1])
        stride = width + 2 * across
        band = _BAND // stride + 1
        for c in range(channels):
            plane = image[c]
            _reflect(plane, height, width, down, across, padded)
            for top in range(0, height, band):
                rows = min(band, height - top)
                _convolve(padded, (top + down) * stride, stride, weights[0], down, sums[0], rows * stride)
                _convolve(sums[0], across, 1, weights[1], across, sums[1], rows * stride - 2 * across)
                for y in range(rows):
                    for x in range(width):
                        plane[u64((top + y) * width + x)] = np.int32(sums[1, u64(y * stride + x)] + f32(0.5))


@helper
def _weigh(sigma: float, radius: int, weights: Singles) -> int:
    """Fill in one half of the Gaussian's weights, and return how much of its radius matters."""
    radius = int(min(radius, _REACH * sigma + 0.5))
    total = -1.0
    for tap in range(radius + 1):
        weights[tap] = math.exp(-0.5 * (tap / sigma) ** 2)
        total += 2 * weights[tap]
    for tap in range(radius + 1):
        weights[tap] /= total
    return radius


@helper
def _reflect(plane: Bytes, height: int, width: int, down: int, across: int, padded: Bytes) -> None:
    """Copy a plane into `padded`, with mirrored margins."""
    for y in range(height + 2 * down):
        source = (height - 1 - abs(height - 1 - abs(y - down))) * width
        start = y * (width + 2 * across) + across
        for x in range(width):
            padded[u64(start + x)] = plane[u64(source + x)]
        for x in range(1, across + 1):
            padded[u64(start - x)] = plane[u64(source + x)]
            padded[u64(start + width - 1 + x)] = plane[u64(source + width - 1 - x)]


@helper
def _convolve(
    values: Bytes | Singles, start: int, step: int, weights: Singles, radius: int, out: Singles, count: int
) -> None:
    """Apply symmetric weights at `count` places from `start` on. The taps lie `step` apart."""
    centre = weights[0]
    for j in range(count):
        out[j] = centre * f32(values[u64(start + j)])
    for tap in range(1, radius + 1):
        weight, before, after = weights[tap], start - tap * step, start + tap * step
        for j in range(count):
            out[j] += weight * f32(values[u64(before + j)] + values[u64(after + j)])
