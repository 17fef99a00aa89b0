"""RandomRotation and RandomAffine."""

import math
from typing import Any, Literal

import numpy as np

from cachecomp.kernels.cpu.jit import gil_kernel, helper
from cachecomp.kernels.ops import Floats, Ints, Warp
from cachecomp.steps.batched.base import BatchedTransform, between, bounds
from cachecomp.steps.batched.resizes import pillow_filter
from cachecomp.steps.image_spec import ImageSpec, Unsupported, require
from cachecomp.steps.stage_builder import Pair, PerSample, StageBuilder, columns


class Warping:
    """Adds affine warps as the back end at one place in a pipeline would do them."""

    def __init__(self, args: dict[str, Any], spec: ImageSpec, v1: bool) -> None:
        spec.require_pixels()
        self.filter = args["interpolation"] if spec.is_tensor else pillow_filter(args["interpolation"], spec)
        require(spec.kind == "pil" or self.filter in ("nearest", "bilinear"))
        self.edge: Literal["sharp", "fade", "mask"] = "sharp"
        if spec.is_tensor:
            self.edge = "fade" if args["fill"] is None else "mask"
            require(self.filter == "nearest" or not spec.values[:, 0].any())  # It blends with 0, as level 0.
        if (fill := spec.levels_of(spec.per_channel(args["fill"]))) is None:
            raise Unsupported
        self.fill = fill
        spec.follows("warp", v1, self.filter)

    def add(
        self,
        builder: StageBuilder,
        *,
        angle: PerSample,
        translate: Pair = (0, 0),
        scale: PerSample = 1,
        shear: Pair = (0, 0),
        center: Any = None,
        chosen: PerSample = True,
        expand: bool = False,
    ) -> None:
        """Add a warp, given the arguments of torchvision's `affine`: pairs are (x, y), angles degrees clockwise."""
        height, width = builder.size
        center = center or (width / 2, height / 2)
        motions = columns(builder.count, np.float64, angle, *translate, scale, *shear, *center)
        chosen = columns(builder.count, np.bool_, builder.among_active(chosen)).ravel()
        size = columns(builder.count, np.int64, height, width)
        matrix = np.empty((builder.count, 6))
        _invert(motions, chosen, expand, matrix, size)
        stage = Warp(chosen, matrix, size, self.filter, self.fill, self.edge)
        builder.add(stage, (builder.channels, size[:, 0], size[:, 1]) if expand else None)


@gil_kernel
def _invert(motions: Floats, chosen: Any, expand: bool, matrix: Floats, size: Ints) -> None:
    """Compute the matrix that maps each pixel of the result back to the image, and with `expand` the result's size.

    It undoes a shear along x, one along y, a turn and a scaling, all about the centre, and then a shift.
    """
    for i in range(len(motions)):
        angle, dx, dy, scale, shear_x, shear_y, cx, cy = motions[i]
        # Rounded, so that right angles move whole pixels.
        cos, sin = round(math.cos(math.radians(angle)), 15), round(math.sin(math.radians(angle)), 15)
        lean_x, lean_y = math.tan(math.radians(shear_x)), math.tan(math.radians(shear_y))
        d, e = (lean_y * cos - sin) / scale, (lean_y * sin + cos) / scale
        a, b = cos / scale + lean_x * d, sin / scale + lean_x * e
        c, f = cx - a * (cx + dx) - b * (cy + dy), cy - d * (cx + dx) - e * (cy + dy)
        if expand and chosen[i]:
            height, width = size[i, 0], size[i, 1]
            size[i, 0], size[i, 1] = _span(d * width, e * height, f), _span(a * width, b * height, c)
            dx, dy = (size[i, 1] - width) / 2, (size[i, 0] - height) / 2
            c, f = c - a * dx - b * dy, f - d * dx - e * dy
        matrix[i, 0], matrix[i, 1], matrix[i, 2], matrix[i, 3], matrix[i, 4], matrix[i, 5] = a, b, c, d, e, f


@helper
def _span(across: float, down: float, offset: float) -> int:
    """Count the whole pixels that the four corners cover along one axis."""
    return math.ceil(max(across, 0) + max(down, 0) + offset) - math.floor(min(across, 0) + min(down, 0) + offset)


class RandomRotation(BatchedTransform):
    """Turns the image by a random angle."""

    draws = 1

    def prepare(self, spec: ImageSpec) -> None:
        self.warps = Warping(self.args, spec, self.v1)
        self.degrees = bounds(self.args["degrees"])
        if self.args["expand"]:
            # Each back end sizes the result in its own way, and Pillow treats right angles apart.
            require(spec.kind == "pil" and self.degrees[0] < self.degrees[1])
            spec.size = None

    def draw(self, numbers: Floats, size: Pair) -> dict[str, PerSample]:
        return {"angle": between(numbers[0], self.degrees)}

    def lower(self, builder: StageBuilder, angle: Floats) -> None:
        self.warps.add(builder, angle=-angle, center=self.args["center"], expand=bool(self.args["expand"]))


class RandomAffine(BatchedTransform):
    """Turns, shifts, scales and shears the image by random amounts."""

    draws = 6

    def prepare(self, spec: ImageSpec) -> None:
        self.warps = Warping(self.args, spec, self.v1)
        across, down = self.args["translate"] or (0, 0)
        shear = [*(self.args["shear"] or ()), 0, 0, 0, 0]
        ranges = self.args["degrees"], (-across, across), (-down, down), self.args["scale"] or (1, 1)
        self.ranges = np.array([bounds(given) for given in (*ranges, shear[:2], shear[2:4])]).T[:, :, None]

    def draw(self, numbers: Floats, size: Pair) -> dict[str, PerSample]:
        angle, across, down, scale, shear_x, shear_y = between(numbers, (self.ranges[0], self.ranges[1]))
        dx, dy = np.rint(across * size[1]), np.rint(down * size[0])
        return {"angle": angle, "dx": dx, "dy": dy, "scale": scale, "shear_x": shear_x, "shear_y": shear_y}

    def lower(
        self,
        builder: StageBuilder,
        angle: PerSample,
        dx: PerSample,
        dy: PerSample,
        scale: PerSample,
        shear_x: PerSample,
        shear_y: PerSample,
    ) -> None:
        center = self.args["center"]
        self.warps.add(builder, angle=angle, translate=(dx, dy), scale=scale, shear=(shear_x, shear_y), center=center)
