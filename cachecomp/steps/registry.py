"""What cachecomp knows about each step, by library and name. The adapters fill this registry."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Args = dict[str, Any]
USER = "user"  # The library of every step that no adapter can describe.
OPERATION = "operation"  # The library of what code does to a transform's result, such as `.long()`.


@dataclass(frozen=True)
class StepSpec:
    """The facts about one kind of step. The defaults describe a random step that runs per sample."""

    deterministic: bool = False  # So its result may be stored.
    multiplies: bool = False  # It makes several images of one, which is not worth storing.
    differs_by_backend: bool = False  # On tensors, torchvision's v1 and v2 compute it differently.
    takes_arrays: bool = False  # It accepts a numpy image of (height, width, channels).
    sets_size: bool = False  # Its `size` argument decides the size of its result.

    conversion: bool = False  # It changes the type or scale of an image, each value by itself.
    scales: bool = False  # It may turn 8-bit values into wider ones.
    makes_tensor: bool = False  # It turns a PIL image into a tensor.
    makes_pil: bool = False

    # Set if the step takes the arguments of torchvision's Resize, CenterCrop or Normalize and gives the same result.
    equivalent: Literal["resize", "center crop", "normalize"] | None = None

    # Given the step's arguments: whether a PIL image that goes through it still has its `info`.
    keeps_info: Callable[[Args], bool] = lambda args: True
    # Turns the transform's attributes into its constructor's arguments, where the two differ.
    to_arguments: Callable[[Args], Args] = dict
    # Its BatchedTransform, or that class's "module:name". Those modules import torch and numba, which adapters may not.
    batched: type | str | None = None


_SPECS: dict[tuple[str, str], StepSpec] = {}
_UNKNOWN = StepSpec()


def register_step(library: str, name: str, spec: StepSpec) -> None:
    """Add a step to the registry. Libraries may share a name, but no entry can be overwritten."""
    if (library, name) in _SPECS:
        raise ValueError(f"The step {name!r} of {library!r} is registered already.")
    _SPECS[library, name] = spec


def spec_of(library: str, name: str) -> StepSpec:
    """Look a step up. One that is not registered gets the defaults, which are always safe."""
    return _SPECS.get((library, name), _UNKNOWN)


def registered_steps() -> dict[tuple[str, str], StepSpec]:
    """Return a copy of the registry."""
    return dict(_SPECS)
