"""Describes the image that torchvision would hold at some place in a pipeline, as far as all samples agree."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from cachecomp.kernels.ops import Arithmetic
from cachecomp.store.leaf import Kind

Backend = Literal["pil", "uint8", "float"]
_BACKENDS: dict[Arithmetic, Backend] = {Arithmetic.PILLOW: "pil", Arithmetic.UINT8: "uint8", Arithmetic.FLOAT: "float"}


class Unsupported(Exception):
    """The step has no faithful batched transform at this place, so its library must run it per sample."""


def require(condition: object) -> None:
    """Raise Unsupported unless the condition holds."""
    if not condition:
        raise Unsupported


class Operation(NamedTuple):
    """A library's arithmetic that a kernel follows. It is compared with the installed release before it is used."""

    name: str  # As `cases_for` knows it.
    mode: str  # The filter or the padding mode, if it has one.
    backend: Backend
    v1: bool
    exact: bool


@dataclass
class ImageSpec:
    """The type, channels, size and scale of the images between two steps.

    Kernels work on uint8 values, called levels, throughout. `values` says what each level stands for by now. Batched
    transforms replace attributes and never change one in place, so a shallow copy keeps the state at one place.
    """

    kind: Kind
    channels: int
    size: tuple[int, int] | None  # None if it varies.
    exact: bool  # Nothing is random, so every bit must be torchvision's.
    # (channels, 256 + patch values). Conversions run on this table in place of the images, which makes them exact.
    values: torch.Tensor = field(init=False)
    scale: float | None = None  # What levels were multiplied by as they became floats; None if divided by 255.
    normalized: tuple[Any, Any] = (0.0, 1.0)  # The last mean and standard deviation.
    draws: int = 0  # How many random numbers the steps so far take for each sample.
    operations: tuple[Operation, ...] = ()  # Those that the steps so far follow.

    def __post_init__(self) -> None:
        self.values = torch.arange(256, dtype=torch.uint8, device="cpu").expand(self.channels, 256)

    @property
    def is_tensor(self) -> bool:
        """Whether the image is a tensor, not a PIL image or a numpy array."""
        return self.kind in ("tensor", "Image")

    @property
    def is_float(self) -> bool:
        """Whether it has been converted to floats."""
        return self.values.is_floating_point()

    @property
    def has_patches(self) -> bool:
        """Whether boxes will be overwritten in the finished image. Only steps that can move those may follow."""
        return self.values.shape[1] > 256

    @property
    def arithmetic(self) -> Arithmetic:
        """The back end that torchvision would use for it."""
        if self.kind == "pil":
            return Arithmetic.PILLOW
        return Arithmetic.FLOAT if self.is_float else Arithmetic.UINT8

    def follows(self, name: str, v1: bool, mode: str = "") -> None:
        """Note that the step follows this operation of its library, so that the two are compared before use."""
        self.operations += (Operation(name, mode, _BACKENDS[self.arithmetic], v1, self.exact),)

    def require_pixels(self) -> None:
        """Decline a step that computes new pixels from old ones, unless doing so on levels is close enough.

        It is not on float16 or bfloat16, which round more coarsely, nor on tensors whose result must be exact.
        """
        require(not self.has_patches and self.values.dtype not in (torch.float16, torch.bfloat16))
        require(self.kind == "pil" or not self.exact)

    def require_colours(self) -> None:
        """Decline a step that takes values for brightness, unless they are levels or floats from 0 to 1."""
        self.require_pixels()
        require(self.channels in (1, 3))
        require(not self.is_float or (self.values - torch.arange(256, device="cpu") / 255).abs().max() < 1e-6)

    def per_channel(self, given: Any) -> torch.Tensor:
        """Return a fill or erase value as the image would hold it, in the shape (channels, 1)."""
        numbers = given if isinstance(given, list | tuple) else [given or 0]
        require(len(numbers) in (1, self.channels) and all(isinstance(number, int | float) for number in numbers))
        if not self.is_float:
            require(all(0 <= number <= 255 and (self.kind == "pil" or number % 1 == 0) for number in numbers))
        exact = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        return exact.to(self.values.dtype).view(-1, 1).expand(self.channels, 1)

    def levels_of(self, value: torch.Tensor) -> tuple[int, ...] | None:
        """Return the level of each channel that stands for exactly this value, or None if there is none."""
        found, levels = (self.values[:, :256] == value).max(dim=1)
        return tuple(levels.tolist()) if found.all() else None

    def add_patch_values(self, values: torch.Tensor) -> slice:
        """Append a patch's values to the table, so that later conversions act on them. Return their columns."""
        start = self.values.shape[1]
        self.values = torch.cat([self.values, values.to(self.values.dtype).expand(self.channels, -1)], dim=1)
        return slice(start, self.values.shape[1])
