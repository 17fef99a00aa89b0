"""Steps that change the type or the scale of an image. They touch no pixel: they run on the table of values."""

import torch

from cachecomp.steps.forms.base import Form
from cachecomp.steps.state import State, require

_DTYPES = ("uint8", "float16", "bfloat16", "float32", "float64")


class Identity(Form):
    treatment = "fused"


class ToTensor(Identity):
    takes_arrays = True

    def prepare(self, state: State) -> None:
        if state.is_tensor:
            require(not self.v1)
        else:
            state.kind, state.values = "tensor", state.values.to(torch.get_default_dtype()).div(255)


class PILToTensor(Identity):
    def prepare(self, state: State) -> None:
        require(state.kind == "pil" or not self.v1)
        if state.kind == "pil":
            state.kind = "tensor"


class ToImage(Identity):
    takes_arrays = True

    def prepare(self, state: State) -> None:
        state.kind = "Image"


class ToPureTensor(Identity):
    def prepare(self, state: State) -> None:
        if state.kind == "Image":
            state.kind = "tensor"


class ToPILImage(Identity):
    takes_arrays = True

    def prepare(self, state: State) -> None:
        require(not state.is_float and (state.kind != "pil" or not self.v1))
        require(self.args.get("mode") in (None, ("L", "LA", "RGB", "RGBA")[state.channels - 1]))
        state.kind = "pil"


class ToDtype(Identity):
    def prepare(self, state: State) -> None:
        require(state.is_tensor and self.args["dtype"] in _DTYPES)
        dtype = getattr(torch, self.args["dtype"])
        require(dtype.is_floating_point or not state.is_float)
        values = state.values.to(dtype)
        if dtype.is_floating_point and not state.is_float:
            if self.v1:
                values = values / 255.0
            else:
                state.scale = 1 / 255 if self.args.get("scale", True) else 1.0
                values = values * state.scale
        state.values = values


class ConvertImageDtype(ToDtype):
    """It has no `scale` argument, and always scales."""


class Normalize(Identity):
    def prepare(self, state: State) -> None:
        require(state.is_float)
        mean, std = state.per_channel(self.args["mean"]), state.per_channel(self.args["std"])
        require(std.all())
        state.values, state.normalized = (state.values - mean) / std, (mean[:, 0], std[:, 0])
