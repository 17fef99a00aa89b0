"""What torchvision would be holding at some place in a pipeline, as far as that is the same for every sample."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from cachecomp.kernels.ops import Arithmetic
from cachecomp.store.leaf import Kind


class Unsupported(Exception):
    """The step has no faithful batched form at this place, so torchvision must run it."""


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


class Operation(NamedTuple):
    """Arithmetic that a form mirrors from a library. It is compared with the installed release before it is used."""

    name: str  # As `examples_of` knows it.
    mode: str  # The filter or the padding mode, if it has one.
    backend: Literal["pil", "uint8", "float"]
    v1: bool
    exact: bool


@dataclass
class ImageSpec:
    """Kernels work on uint8 levels throughout; `values` says what each level stands for by now.

    Forms replace attributes and never change one in place, so a shallow copy is a snapshot.
    """

    kind: Kind
    channels: int
    size: tuple[int, int] | None  # None if it varies.
    exact: bool  # Nothing is random, so every bit must be torchvision's.
    # (channels, 256 + painted values). Conversions run on this table in place of the images, which makes them exact.
    values: torch.Tensor = field(init=False)
    scale: float | None = None  # What levels were multiplied by as they became floats; None if divided by 255.
    normalized: tuple[Any, Any] = (0.0, 1.0)  # The last mean and standard deviation.
    rows: int = 0  # How many rows of random numbers the steps so far own.
    operations: tuple[Operation, ...] = ()  # Those that the steps so far mirror.

    def __post_init__(self) -> None:
        self.values = torch.arange(256, dtype=torch.uint8, device="cpu").expand(self.channels, 256)

    @property
    def is_tensor(self) -> bool:
        return self.kind in ("tensor", "Image")

    @property
    def is_float(self) -> bool:
        return self.values.is_floating_point()

    @property
    def painted(self) -> bool:
        """Whether boxes will be painted over the finished image. Only steps that can move those may follow."""
        return self.values.shape[1] > 256

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic.PILLOW if self.kind == "pil" else Arithmetic.FLOAT if self.is_float else Arithmetic.UINT8

    def mirrors(self, name: str, v1: bool, mode: str = "") -> None:
        """Note that the step mirrors this operation, as the back end at this place does it."""
        backend: Any = "pil" if self.kind == "pil" else "float" if self.is_float else "uint8"
        self.operations += (Operation(name, mode, backend, v1, self.exact),)

    def require_pixels(self) -> None:
        """For a step that computes new pixels from old. Halves are too coarse for levels to stand in for them."""
        require(not self.painted and self.values.dtype not in (torch.float16, torch.bfloat16))
        require(self.kind == "pil" or not self.exact)

    def require_colours(self) -> None:
        """For a step that takes the values for light: levels, or floats from 0 to 1."""
        self.require_pixels()
        require(self.channels in (1, 3))
        require(not self.is_float or (self.values - torch.arange(256, device="cpu") / 255).abs().max() < 1e-6)

    def per_channel(self, given: Any) -> torch.Tensor:
        """A fill or erase value as the image would hold it: (channels, 1)."""
        numbers = given if isinstance(given, list | tuple) else [given or 0]
        require(len(numbers) in (1, self.channels) and all(isinstance(number, int | float) for number in numbers))
        if not self.is_float:
            require(all(0 <= number <= 255 and (self.kind == "pil" or number % 1 == 0) for number in numbers))
        exact = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        return exact.to(self.values.dtype).view(-1, 1).expand(self.channels, 1)

    def levels_of(self, value: torch.Tensor) -> tuple[int, ...] | None:
        """The level of each channel that stands for exactly this value, if there is one."""
        found, levels = (self.values[:, :256] == value).max(dim=1)
        return tuple(levels.tolist()) if found.all() else None

    def add_paint(self, values: torch.Tensor) -> slice:
        """Let later conversions act on these values too. Returns their columns in the table."""
        start = self.values.shape[1]
        self.values = torch.cat([self.values, values.to(self.values.dtype).expand(self.channels, -1)], dim=1)
        return slice(start, self.values.shape[1])
