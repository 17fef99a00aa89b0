"""The CPU back end, which makes one output's column from fetched rows with the numba kernels."""

import torch

from cachecomp.batch.buffers import Allocate
from cachecomp.batch.columns import Column, as_values, stacks, torch_dtype
from cachecomp.batch.outputs import Fetched
from cachecomp.batch.plan import PlannedOutput
from cachecomp.kernels.cpu.rows import copy_equal
from cachecomp.store.leaf import Leaf
from cachecomp.store.packing import decoder


def make_column(output: PlannedOutput, fetched: Fetched, allocate: Allocate) -> Column:
    """Run the output's program on the rows, or copy them if it has none, and then its operations."""
    if output.operations is None:
        return _make(output, output.leaf, fetched, allocate)
    column = _make(output, output.program.leaf if output.program else fetched.field.leaf, fetched, allocate)
    assert isinstance(column, torch.Tensor)
    return output.operations.run(column, allocate)


def _make(output: PlannedOutput, leaf: Leaf, fetched: Fetched, allocate: Allocate) -> Column:
    field, indices, rows, _ = fetched
    if output.program:
        images = output.program.run(rows, fetched.draws_for(output), allocate)
        if output.program.keeps_info and field.has_info:
            column = as_values(list(images), leaf)
            field.attach_info(column, indices, transformed=True)
            return column
        return as_values(images, leaf) if isinstance(images, list) else images
    if field.equal_rows and stacks(leaf):
        stacked = allocate((len(indices), *field.shape), torch_dtype(leaf))  # type: ignore[arg-type]
        copy_equal(rows.addresses, field.row_bytes, stacked.data_ptr())
        return stacked
    block = field.copy(rows)
    if leaf.kind == "text":
        return block.texts()
    column = list(map(decoder(leaf), block.rows()))
    field.attach_info(column, indices)
    return column
