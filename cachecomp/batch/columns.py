"""Columns: the values of one output for some samples, as the back ends make them and collation takes them."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cachecomp.store.leaf import Leaf
from cachecomp.store.packing import decoder
from cachecomp.store.structure import Node

Column = torch.Tensor | list[Any]  # Stacked rows, or the values themselves where they cannot be stacked.
Columns = dict[str, Any]  # Each output's Column by its name, and an IrregularColumn if any row is irregular.
IRREGULAR = "irregular rows"
ValueOf = Callable[[Node], Any]  # Gives what the columns hold for one row under a node.
_STACKED = {"tensor", "Image", "Mask", "Video", "array", "scalar", "number"}


@dataclass(frozen=True)
class IrregularColumn:
    """The irregular rows among some. It is sparse, since most reads of tiny rows have a few among thousands."""

    positions: list[int]  # Ascending.
    makers: list[Callable[[ValueOf], Any]]  # Each gives a row's finished sample.


def stacks(leaf: Leaf) -> bool:
    """Whether torch's default collation of such values is their rows, stacked."""
    return leaf.kind in _STACKED


def torch_dtype(leaf: Leaf) -> torch.dtype:
    """The dtype of a column of such values."""
    dtype: torch.dtype = getattr(torch, leaf.dtype)
    return dtype


def slice_of(columns: Columns, start: int, stop: int) -> Columns:
    """Views of some consecutive rows."""
    sliced: Columns = {name: column[start:stop] for name, column in columns.items() if name != IRREGULAR}
    if irregular := columns.get(IRREGULAR):
        within = slice(bisect.bisect_left(irregular.positions, start), bisect.bisect_left(irregular.positions, stop))
        if positions := irregular.positions[within]:
            sliced[IRREGULAR] = IrregularColumn([position - start for position in positions], irregular.makers[within])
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
