"""The last touches to a batch, whatever its structure: dtype, memory format, pinning and device."""

import copy
import warnings
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from cachecomp.steps import rng


@dataclass
class Delivery:
    dtype: torch.dtype | None
    channels_last: bool
    pin: bool
    device: torch.device | None
    transform: Callable[[Any], Any] | None
    generators: Sequence[torch.Generator]  # The device's, which the transform may draw from.
    seed: int | None  # None for a dataset that is no cache: the transform then draws as a training loop would.

    def __call__(self, batch: Any, number: int) -> Any:
        if self.dtype or self.channels_last:
            batch = shaped(batch, self.dtype, self.channels_last)
        if self.device:
            batch = map_leaves(batch, lambda leaf: leaf.to(self.device) if hasattr(leaf, "to") else leaf)
        if self.transform and self.seed is None:
            batch = self.transform(batch)
        elif self.transform and self.seed is not None:
            with rng.kept(self.generators):
                rng.seed_globals(seed := rng.mix(self.seed, -number))
                for generator in self.generators:
                    generator.manual_seed(seed)
                batch = self.transform(batch)
        if self.pin:
            batch = map_leaves(batch, lambda leaf: leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf)
        return batch


def map_leaves(batch: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(batch, MutableMapping):
        changed = copy.copy(batch)
        changed.update({key: map_leaves(each, change) for key, each in batch.items()})
        return changed
    if isinstance(batch, Mapping):
        return {key: map_leaves(each, change) for key, each in batch.items()}
    if isinstance(batch, PackedSequence):  # Its batch sizes must stay on the host.
        values, sizes, *orders = batch
        return type(batch)(change(values), sizes, *(each if each is None else change(each) for each in orders))
    if isinstance(batch, list | tuple) and not all(type(each) is str for each in batch):
        members = [map_leaves(each, change) for each in batch]
        return getattr(batch, "_make", type(batch))(members)
    return change(batch)


def shaped(batch: Any, dtype: torch.dtype | None, channels_last: bool) -> Any:
    """`dtype` is for the model's input: the images, or failing those the feature rows. Targets keep their precision."""
    ranks: list[int] = []
    map_leaves(batch, lambda leaf: ranks.append(leaf.ndim) if _is_float(leaf) else None)
    if dtype and not ranks:
        raise ValueError(f"dtype={dtype} needs a floating-point tensor, and the batch has none. End with ToTensor.")
    least = min(max(ranks, default=0), 3)

    def shape(leaf: Any) -> Any:
        if dtype and _is_float(leaf) and leaf.ndim >= least:
            leaf = leaf.to(dtype)
        if channels_last and isinstance(leaf, torch.Tensor) and leaf.ndim == 4:
            leaf = leaf.contiguous(memory_format=torch.channels_last)
        return leaf

    return map_leaves(batch, shape)


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point()


def can_pin() -> bool:
    """Warns as torch does where it cannot."""
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if accelerator is None or accelerator.type == "mps":
        reason = "not supported on MPS now," if accelerator else "no accelerator is found, then"
        warnings.warn(
            f"'pin_memory' argument is set as true but {reason} device pinned memory won't be used.", stacklevel=2
        )
        return False
    return True
