"""The last touches to a batch, whatever its structure: dtype, memory format, pinning and device."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cachecomp.loader.casting import Cast
from cachecomp.loader.nested import map_leaves
from cachecomp.steps import rng


@dataclass(frozen=True)
class Postprocess:
    """Casts a batch, moves it, runs `batch_transform` on it and pins it, as far as each is asked for."""

    cast: Cast
    transform: Callable[[Any], Any] | None
    pin: bool = False
    device: torch.device | None = None
    generators: Sequence[torch.Generator] = ()  # The device's, which the transform may draw from.
    seed: int | None = None  # None for a dataset that is no cache: the transform then draws as a training loop would.

    @property
    def has_work(self) -> bool:
        """Whether it does anything to a batch."""
        return bool(self.cast.has_work or self.pin or self.device) or self.transform is not None

    def __call__(self, batch: Any, number: int) -> Any:
        """Finishes the epoch's `number`th batch."""
        if self.cast.has_work:
            batch = self.cast(batch)
        if self.device:
            batch = map_leaves(batch, lambda leaf: leaf.to(self.device) if hasattr(leaf, "to") else leaf)
        if self.transform and self.seed is None:
            batch = self.transform(batch)
        elif self.transform and self.seed is not None:
            with rng.kept(self.generators):
                seed = rng.mix(self.seed, -number)
                rng.seed_globals(seed)
                for generator in self.generators:
                    generator.manual_seed(seed)
                batch = self.transform(batch)
        if self.pin:
            batch = map_leaves(batch, lambda leaf: leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf)
        return batch


def can_pin() -> bool:
    """Tells whether there is pinned memory, and warns as torch does where there is none."""
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if accelerator is None or accelerator.type == "mps":
        reason = "not supported on MPS now," if accelerator else "no accelerator is found, then"
        warnings.warn(
            f"'pin_memory' argument is set as true but {reason} device pinned memory won't be used.", stacklevel=2
        )
        return False
    return True
