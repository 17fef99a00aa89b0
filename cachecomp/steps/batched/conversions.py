"""Steps that change the type or the scale of an image. They touch no pixel: they run on the table of values."""

import torch

from cachecomp.steps.batched.base import BatchedTransform
from cachecomp.steps.image_spec import ImageSpec, require

_DTYPES = ("uint8", "float16", "bfloat16", "float32", "float64")


class Identity(BatchedTransform):
    """Changes nothing. The conversions derive from it, since they too give the kernels no work."""

    treatment = "fused"


class ToTensor(Identity):
    """Turns a PIL image or an array into floats from 0 to 1. v2's lets a tensor through."""

    def prepare(self, spec: ImageSpec) -> None:
        if spec.is_tensor:
            require(not self.v1)
        else:
            spec.kind = "tensor"
            spec.values = spec.values.to(torch.get_default_dtype()).div(255)


class PILToTensor(Identity):
    """Turns a PIL image into a uint8 tensor."""

    def prepare(self, spec: ImageSpec) -> None:
        require(spec.kind == "pil" or not self.v1)
        if spec.kind == "pil":
            spec.kind = "tensor"


class ToImage(Identity):
    """Turns any image into a `tv_tensors.Image`."""

    def prepare(self, spec: ImageSpec) -> None:
        spec.kind = "Image"


class ToPureTensor(Identity):
    """Turns a `tv_tensors.Image` into a plain tensor."""

    def prepare(self, spec: ImageSpec) -> None:
        if spec.kind == "Image":
            spec.kind = "tensor"


class ToPILImage(Identity):
    """Turns a uint8 tensor or array into a PIL image."""

    def prepare(self, spec: ImageSpec) -> None:
        require(not spec.is_float and (spec.kind != "pil" or not self.v1))
        require(self.args.get("mode") in (None, ("L", "LA", "RGB", "RGBA")[spec.channels - 1]))
        spec.kind = "pil"


class ToDtype(Identity):
    """Changes a tensor's dtype. It also serves ConvertImageDtype, which has no `scale` argument and always scales."""

    def prepare(self, spec: ImageSpec) -> None:
        require(spec.is_tensor and self.args["dtype"] in _DTYPES)
        dtype = getattr(torch, self.args["dtype"])
        require(dtype.is_floating_point or not spec.is_float)
        values = spec.values.to(dtype)
        if dtype.is_floating_point and not spec.is_float:
            if self.v1:
                values = values / 255.0
            else:
                spec.scale = 1 / 255 if self.args.get("scale", True) else 1.0
                values = values * spec.scale
        spec.values = values


class Normalize(Identity):
    """Subtracts a mean and divides by a standard deviation."""

    def prepare(self, spec: ImageSpec) -> None:
        require(spec.is_float)
        mean, std = spec.per_channel(self.args["mean"]), spec.per_channel(self.args["std"])
        require(std.all())
        spec.values = (spec.values - mean) / std
        spec.normalized = mean[:, 0], std[:, 0]
