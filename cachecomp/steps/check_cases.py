"""The cases on which a kernel is compared with its library before it is used.

Each is a step with a fixed outcome, and the call to torchvision that must give the same image.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from cachecomp.kernels.ops import Floats
from cachecomp.steps.image_spec import Operation

_PILLOW_FILTERS = {"nearest": 0, "bilinear": 2, "bicubic": 3}  # torchvision takes these numbers too.


class Tolerance(NamedTuple):
    """How far a result may be from the library's, in levels."""

    most: float
    bias: float  # The mean of the signed errors, which shows another way of rounding.
    outliers: float = 0.0  # The share of values that may be further off than `most`.

    def allows(self, errors: Floats) -> bool:
        """Tell whether these differences from the library's result are acceptable."""
        near = np.abs(errors) <= self.most
        return bool(near.mean() >= 1 - self.outliers and abs(errors[near].mean()) <= self.bias)


_EXACT = Tolerance(0, 0)
_CLOSE = Tolerance(2, 0.2)
_NEAREST_PIXEL = Tolerance(0, 0, outliers=0.01)
_ANY_VALUES = Tolerance(math.inf, math.inf)


class CheckCase(NamedTuple):
    """A step, and the call to torchvision's functional interface that its result is compared with."""

    step: str  # The name of a torchvision step, whose random numbers will all be 0,
    args: dict[str, Any]  # and its arguments.
    function: str  # Of torchvision's functional interface,
    arguments: tuple[Any, ...]  # and what it takes after the image.
    tolerance: Tolerance
    size: tuple[int, int] = (37, 46)  # Of the image.


def cases_for(operation: Operation) -> list[CheckCase]:
    """Return the cases that check an operation."""
    match operation.name:
        case "flip":
            return [
                CheckCase("RandomHorizontalFlip", {"p": 1}, "hflip", (), _EXACT),
                CheckCase("RandomVerticalFlip", {"p": 1}, "vflip", (), _EXACT),
            ]
        case "pad":
            args = {"padding": [1, 2, 3, 4], "fill": 1, "padding_mode": operation.mode}
            return [CheckCase("Pad", args, "pad", tuple(args.values()), _EXACT)]
        case "crop":
            args = {"size": [9, 12], "padding": None, "pad_if_needed": False}
            return [CheckCase("RandomCrop", args, "crop", (0, 0, 9, 12), _EXACT)]
        case "centre crop":  # Each way of rounding an odd margin, in a crop and in the padding of a small image.
            sizes = [32, 43], [34, 41], [40, 51], [42, 49]
            return [CheckCase("CenterCrop", {"size": size}, "center_crop", (size,), _EXACT) for size in sizes]
        case "resize":
            return _resizes(operation)
        case "output size":
            limits = (20, None), (23, None), (20, 22), (20, 23)
            return [
                _resize(operation, size, [shortest], longest, _ANY_VALUES)
                for size in ((37, 46), (46, 37))
                for shortest, longest in limits
            ]
        case "warp":
            return _warps(operation)
        case "blur":
            args = {"kernel_size": [5, 7], "sigma": [1.3, 1.3]}
            return [CheckCase("GaussianBlur", args, "gaussian_blur", tuple(args.values()), _CLOSE)]
    return _colours(operation)


def _resizes(operation: Operation) -> list[CheckCase]:
    tolerance = _EXACT if operation.exact or operation.mode == "nearest" else _CLOSE
    sizes = [((37, 46), [20, 29]), ((37, 46), [50, 61]), ((90, 70), [11, 13])]
    if operation.exact:  # Pillow chooses by the shape which side it resizes first, and rounds in between.
        sizes += [((64, 20), [30, 17]), ((20, 64), [17, 30]), ((1024, 8), [50, 7]), ((37, 46), [20, 61])]
    return [_resize(operation, size, target, None, tolerance) for size, target in sizes]


def _resize(
    operation: Operation, size: tuple[int, int], target: list[int], longest: int | None, tolerance: Tolerance
) -> CheckCase:
    args = {"size": target, "interpolation": operation.mode, "max_size": longest, "antialias": True}
    return CheckCase(
        "Resize", args, "resize", (target, _PILLOW_FILTERS[operation.mode], longest, True), tolerance, size
    )


def _warps(operation: Operation) -> list[CheckCase]:
    tolerance = _NEAREST_PIXEL if operation.mode == "nearest" else _CLOSE
    filter = _PILLOW_FILTERS[operation.mode]
    cases = []
    # Tensors meet the edge in another way when there is no fill. PIL images alone may expand.
    other_edge = (0, True) if operation.backend == "pil" else (None, False)
    for fill, expand in ((1, False), other_edge):
        args = {"degrees": [17, 17], "interpolation": operation.mode, "expand": expand, "center": None, "fill": fill}
        if expand:
            args["degrees"] = [17, 18]
        cases.append(CheckCase("RandomRotation", args, "rotate", (17, filter, expand, None, fill), tolerance))
    args = {"degrees": [17, 17], "translate": [0.1, 0.2], "scale": [1.1, 1.1], "shear": [7, 7, -4, -4]}
    args |= {"interpolation": operation.mode, "center": None, "fill": 1}
    return [*cases, CheckCase("RandomAffine", args, "affine", (17, [-5, -7], 1.1, [7, -4], filter, 1), tolerance)]


def _colours(operation: Operation) -> list[CheckCase]:
    name = operation.name
    match name:
        case "brightness" | "contrast" | "saturation" | "hue":
            amounts = (-0.21, 0.33) if name == "hue" else (0.63, 1.37)
            unused = dict.fromkeys(("brightness", "contrast", "saturation", "hue"))
            return [
                CheckCase("ColorJitter", unused | {name: [amount, amount]}, f"adjust_{name}", (amount,), _CLOSE)
                for amount in amounts
            ]
        case "sharpness":
            args: dict[str, Any] = {"sharpness_factor": 1.37, "p": 1}
            return [CheckCase("RandomAdjustSharpness", args, "adjust_sharpness", (1.37,), _CLOSE)]
        case "grey":
            tolerance = _EXACT if operation.exact else _CLOSE
            return [CheckCase("Grayscale", {"num_output_channels": 1}, "rgb_to_grayscale", (), tolerance)]
        case "posterize":
            tolerance = Tolerance(1, 1) if operation.backend == "float" else _EXACT  # Eighths fall between levels.
            return [CheckCase("RandomPosterize", {"bits": 3, "p": 1}, "posterize", (3,), tolerance)]
        case "solarize":
            threshold = 0.3 if operation.backend == "float" else 77
            return [
                CheckCase("RandomSolarize", {"threshold": threshold, "p": 1}, "solarize", (threshold,), _CLOSE),
                CheckCase("RandomInvert", {"p": 1}, "invert", (), _CLOSE),
            ]
    return [CheckCase(f"Random{name.title()}", {"p": 1}, name, (), _CLOSE)]  # autocontrast and equalize
