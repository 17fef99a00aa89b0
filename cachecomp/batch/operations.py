"""Runs the plain operations that follow a pipeline, such as `.float()` or `.permute(1, 2, 0)`, on whole columns."""

import math
from collections.abc import Callable, Sequence

import torch

from cachecomp import tuning
from cachecomp.batch.buffers import Allocate
from cachecomp.batch.columns import as_values, torch_dtype
from cachecomp.steps.adapters.operations import ELEMENTWISE, REARRANGING
from cachecomp.steps.restore import restore
from cachecomp.steps.step import Step
from cachecomp.store.leaf import Leaf, encode

_TENSORS = ("tensor", "Image", "Mask", "Video")
OnRows = Callable[[torch.Tensor], torch.Tensor]


class ColumnOperations:
    """The leading operations among some steps that can run on many rows at once: `taken` of them, perhaps none.

    It learns what each does from a made-up row. Afterwards rows are of type `leaf`, and have `shape`.
    """

    def __init__(self, steps: Sequence[Step], leaf: Leaf, shape: Sequence[int | None]) -> None:
        self.leaf, self.shape = leaf, tuple(side or 0 for side in shape)
        self._calls: list[OnRows] = []
        self._copies = False  # Whether any makes new numbers or moves them. `.float()` on floats does not.
        self._is_elementwise = True
        for step in steps:
            if not (step.is_operation and self.leaf.kind in _TENSORS and self.shape and all(self.shape)):
                break
            try:
                if not self._add(step):
                    break
            except Exception:  # It will raise on a real sample, as it did in the dataset.
                break
        self.taken = len(self._calls)

    def run(self, column: torch.Tensor, allocate: Allocate) -> torch.Tensor:
        """Apply the operations to stacked rows, which they may change."""
        if not self._copies:
            return self._apply(column)
        shape, dtype = (len(column), *self.shape), torch_dtype(self.leaf)
        fits = self._is_elementwise and (column.shape, column.dtype) == (shape, dtype)
        result = column if fits else allocate(shape, dtype)
        rows = max(1, tuning.STAGE_CHUNK_BYTES * len(column) // max(1, result.nbytes))
        for start in range(0, len(column), rows):  # What is in between stays in the CPU's cache.
            result[start : start + rows] = self._apply(column[start : start + rows])
        return result

    def _apply(self, rows: torch.Tensor) -> torch.Tensor:
        for call in self._calls:
            rows = call(rows)
        return rows

    def _add(self, step: Step) -> bool:
        """Take one more step, if it has a form for many rows."""
        operation = restore(step)
        row = torch.ones(self.shape, dtype=torch_dtype(self.leaf), device="cpu")
        result = operation(as_values([row], self.leaf)[0])
        leaf, array = encode(result)
        if leaf.kind not in _TENSORS:
            return False
        if step.name in ELEMENTWISE and array.shape == self.shape:
            call = operation
        elif step.name in REARRANGING and leaf.dtype == self.leaf.dtype:
            call = _rearranging(operation, self.shape)
            self._is_elementwise = False
        else:
            return False
        is_same_memory = result.data_ptr() == row.data_ptr() and result.is_contiguous()
        self._copies |= not is_same_memory or result.numel() != row.numel()
        self._calls.append(call)
        self.leaf, self.shape = leaf, array.shape
        return True


def _rearranging(operation: OnRows, shape: tuple[int, ...]) -> OnRows:
    """Find where an operation takes each number of a row from, and give a function that does so for many rows."""
    size = math.prod(shape)
    places = torch.arange(size, device="cpu")
    moved = operation(places.view(shape))

    def by_strides(rows: torch.Tensor) -> torch.Tensor:
        rows = rows.contiguous()
        offset = rows.storage_offset() + moved.storage_offset()
        return rows.as_strided((len(rows), *moved.shape), (size, *moved.stride()), offset)

    def by_index(rows: torch.Tensor) -> torch.Tensor:
        return rows.reshape(len(rows), size).index_select(1, moved.reshape(-1)).view(len(rows), *moved.shape)

    is_view = moved.untyped_storage().data_ptr() == places.untyped_storage().data_ptr()
    return by_strides if is_view else by_index
