"""Columns: the values of one output for some samples, as the back ends make them and collation takes them."""

from collections.abc import Sequence
from typing import Any

import torch

from cachecomp.store.leaf import Leaf, decoder

Column = torch.Tensor | list[Any]  # Stacked rows, or the values themselves where they cannot be stacked.
Columns = dict[str, Column]  # By the output's name.
_STACKED = {"tensor", "Image", "Mask", "Video", "array", "scalar", "number"}


def stacks(leaf: Leaf) -> bool:
    """Whether torch's default collation of such values is their rows, stacked."""
    return leaf.kind in _STACKED


def torch_dtype(leaf: Leaf) -> torch.dtype:
    """The dtype of a column of such values."""
    dtype: torch.dtype = getattr(torch, leaf.dtype)
    return dtype


def values(column: Column, leaf: Leaf) -> list[Any]:
    """Split a column into the values that its samples hold."""
    if isinstance(column, list):
        return column
    if leaf.kind == "number":
        return column.tolist()
    if leaf.kind == "tensor":
        return list(column.unbind())
    return as_values(column.unbind(), leaf)


def as_values(rows: Sequence[torch.Tensor], leaf: Leaf) -> list[Any]:
    """Turn rows into the values that samples hold, such as PIL images or numpy arrays."""
    decode = decoder(leaf)
    return [decode((row.view(torch.uint16) if row.dtype == torch.bfloat16 else row).numpy()) for row in rows]
