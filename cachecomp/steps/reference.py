"""The reference functions that kernels are compared with: torchvision's, or the calls to Pillow and torch under them.

The latter serve where torchvision has not been imported.
"""

import importlib
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps


def torchvision_functions(v1: bool) -> Any:
    """Import torchvision's functional interface."""
    return importlib.import_module(
        "torchvision.transforms.functional" if v1 else "torchvision.transforms.v2.functional"
    )


class PillowFunctions:
    """torchvision's functions for PIL images, as the calls to Pillow that they come down to."""

    posterize = staticmethod(ImageOps.posterize)
    solarize = staticmethod(ImageOps.solarize)
    invert = staticmethod(ImageOps.invert)
    autocontrast = staticmethod(ImageOps.autocontrast)
    equalize = staticmethod(ImageOps.equalize)

    @staticmethod
    def adjust_brightness(image: Image.Image, factor: float) -> Image.Image:
        return ImageEnhance.Brightness(image).enhance(factor)

    @staticmethod
    def adjust_contrast(image: Image.Image, factor: float) -> Image.Image:
        return ImageEnhance.Contrast(image).enhance(factor)

    @staticmethod
    def adjust_saturation(image: Image.Image, factor: float) -> Image.Image:
        return ImageEnhance.Color(image).enhance(factor)

    @staticmethod
    def adjust_sharpness(image: Image.Image, factor: float) -> Image.Image:
        return ImageEnhance.Sharpness(image).enhance(factor)

    @staticmethod
    def adjust_hue(image: Image.Image, turns: float) -> Image.Image:
        hue, saturation, value = image.convert("HSV").split()
        shifted = Image.fromarray(np.asarray(hue) + np.uint8(int(turns * 255) % 256))
        return Image.merge("HSV", (shifted, saturation, value)).convert(image.mode)

    @staticmethod
    def rgb_to_grayscale(image: Image.Image) -> Image.Image:
        return image.convert("L")

    @staticmethod
    def resize(image: Image.Image, size: list[int], interpolation: int, max_size: None, antialias: bool) -> Image.Image:
        return image.resize((size[1], size[0]), interpolation)

    @staticmethod
    def rotate(
        image: Image.Image, angle: float, interpolation: Any, expand: bool, center: None, fill: int
    ) -> Image.Image:
        return image.rotate(angle, interpolation, expand, fillcolor=(fill,) * len(image.getbands()))


class TorchFunctions:
    """Those of torchvision's functions for tensors that come down to one call to torch."""

    @staticmethod
    def resize(
        image: torch.Tensor, size: list[int], interpolation: int, max_size: None, antialias: bool
    ) -> torch.Tensor:
        mode = Image.Resampling(interpolation).name.lower()
        resized: torch.Tensor = torch.nn.functional.interpolate(image[None], size, mode=mode, antialias=antialias)
        return resized[0]
