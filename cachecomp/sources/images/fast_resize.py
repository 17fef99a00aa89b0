"""Runs the usual cached steps, Resize then CenterCrop, straight from decoded pixels and without torch."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cachecomp.kernels.ops import Filter
from cachecomp.steps.aspect import ORDINARY_ASPECT
from cachecomp.steps.sizes import centred, resized
from cachecomp.steps.step import Step
from cachecomp.store.leaf import planar

_SMALL = 64 * 64  # Pixels that numpy makes planar in less time than a worker would need to load the kernel.
_LARGEST_CHECKED = 512
_MOST_REMEMBERED = 4096
Size = tuple[int, int]
Geometry = tuple[Size, tuple[int, int, int, int]]  # What an image is resized to, and the crop's box in that.


class ResizeCropFastPath:
    """Gives exactly Pillow's pixels, but computes only those that the crop keeps."""

    def __init__(self, steps: Sequence[Step], max_short_side: int | None) -> None:
        rest = list(steps)
        self._resize = rest.pop(0).args if rest and rest[0].is_resize and _has_valid_size(rest[0]) else None
        self._crop = rest.pop(0).args["size"] if rest and rest[0].is_center_crop and _has_valid_size(rest[0]) else None
        self._max_short_side = max_short_side
        self._filter: Any = self._resize["interpolation"] if self._resize else "bilinear"
        self._has_steps = bool(self._resize or self._crop or max_short_side)
        self.covers_all = not rest and self._filter in get_args(Filter)
        self._geometries: dict[Size, Geometry | None] = {}

    def agrees_with(self, reference: Callable[[Image.Image], Any]) -> bool:
        """Whether it gives the installed libraries' pixels on a few images, which it shrinks and enlarges."""
        if not self._has_steps:
            return True
        sizes = [self._max_short_side, self._crop, self._resize and self._resize["size"]]
        side = min(max(int(np.max(size)) for size in sizes if size), _LARGEST_CHECKED)
        shapes = [(side * 3 // 2 + 1, side * 2 + 2, 3), (side * 7 // 3 + 3, side + 2, 3), (side // 2 + 2, side + 1, 1)]
        for shape in shapes:
            pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
            if (ours := self(pixels)) is not None:
                theirs = reference(Image.fromarray(pixels if shape[2] == 3 else pixels[..., 0]))
                if not np.array_equal(ours, planar(np.asarray(theirs))):
                    logging.getLogger(__name__).info("The fused resize differs from torchvision's, so it is not used")
                    return False
        return True

    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8] | None:
        """Resize and crop to planar pixels. Returns None for a sliver, or if the crop would pad, which is rare."""
        height, width, _ = pixels.shape
        if height > ORDINARY_ASPECT * width or width > ORDINARY_ASPECT * height:
            return None
        if height * width <= _SMALL and not self._has_steps:
            return pixels.transpose(2, 0, 1)
        if self._max_short_side and min(height, width) > self._max_short_side:
            size = resized((height, width), self._max_short_side, None)
            shrunk = _resize_window(pixels, size, (0, 0, *size), "bilinear")
            if not self._resize and not self._crop:
                return shrunk
            pixels, (height, width) = np.ascontiguousarray(shrunk.transpose(1, 2, 0)), size
        if (geometry := self._geometry(height, width)) is None:
            return None
        size, window = geometry
        if height * width <= _SMALL and size == (height, width) == window[2:]:
            return pixels.transpose(2, 0, 1)
        return _resize_window(pixels, size, window, self._filter)

    def _geometry(self, height: int, width: int) -> Geometry | None:
        if (geometry := self._geometries.get((height, width))) is None:
            geometry = self._compute_geometry(height, width)
            if len(self._geometries) < _MOST_REMEMBERED:
                self._geometries[height, width] = geometry
        return geometry

    def _compute_geometry(self, height: int, width: int) -> Geometry | None:
        size = (height, width)
        if self._resize:
            sides = np.ravel(self._resize["size"]).tolist()
            size = (sides[0], sides[1]) if len(sides) == 2 else resized(size, sides[0], self._resize["max_size"])
        kept = self._crop or size
        if not (0 < kept[0] <= size[0] and 0 < kept[1] <= size[1]):
            return None
        return size, (centred(size[0] - kept[0]), centred(size[1] - kept[1]), kept[0], kept[1])


def _resize_window(*arguments: Any) -> NDArray[np.uint8]:
    """Call the kernel, which is imported only now since small images need no numba."""
    from cachecomp.kernels.cpu.resample import resize_window

    return resize_window(*arguments)


def _has_valid_size(step: Step) -> bool:
    """Whether torchvision would accept the step's `size` and `max_size`."""
    sides, longest = np.ravel(step.args["size"]).tolist(), step.args.get("max_size")
    return all(type(side) is int for side in sides) and (longest is None or (len(sides) == 1 and longest > sides[0]))
