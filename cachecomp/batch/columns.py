"""Columns: the values of one output for some samples, as the back ends make them and collation takes them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from cachecomp.store.leaf import Leaf
from cachecomp.store.packing import decoder
from cachecomp.store.structure import Node

Column = torch.Tensor | list[Any]  # Stacked rows, or the values themselves where they cannot be stacked.
Columns = dict[str, Column]  # By the output's name.
# A column that is there only if some row is irregular. It has None for a regular row, and for another a function that
# takes a `ValueOf` and returns the finished sample.
IRREGULAR = "irregular rows"
ValueOf = Callable[[Node], Any]  # Gives what the columns hold for one row under a node.
_STACKED = {"tensor", "Image", "Mask", "Video", "array", "scalar", "number"}


def stacks(leaf: Leaf) -> bool:
    """Whether torch's default collation of such values is their rows, stacked."""
    return leaf.kind in _STACKED


def torch_dtype(leaf: Leaf) -> torch.dtype:
    """The dtype of a column of such values."""
    dtype: torch.dtype = getattr(torch, leaf.dtype)
    return dtype


def slice_of(columns: Columns, start: int, stop: int) -> Columns:
    """Views of some consecutive rows."""
    sliced = {name: column[start:stop] for name, column in columns.items()}
    if IRREGULAR in sliced and not any(sliced[IRREGULAR]):
        del sliced[IRREGULAR]
    return sliced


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
