"""The CPU back end, which makes one output's column from fetched rows with the numba kernels."""

from cachecomp.batch.buffers import Allocate
from cachecomp.batch.columns import Column, as_values, stacks, torch_dtype
from cachecomp.batch.outputs import Fetched
from cachecomp.batch.plan import PlannedOutput
from cachecomp.kernels.cpu.rows import copy_equal
from cachecomp.store.leaf import decoder


def make_column(output: PlannedOutput, fetched: Fetched, allocate: Allocate) -> Column:
    """Run the output's program on the rows, or copy them if it has none."""
    field, indices, rows, _ = fetched
    if output.program:
        images = output.program.run(rows, fetched.draws_for(output), allocate)
        if output.program.keeps_info and field.has_info:
            column = as_values(list(images), output.leaf)
            field.attach_info(column, indices, transformed=True)
            return column
        return as_values(images, output.leaf) if isinstance(images, list) else images
    if field.equal_rows and stacks(output.leaf):
        stacked = allocate((len(indices), *field.shape), torch_dtype(output.leaf))  # type: ignore[arg-type]
        copy_equal(rows.addresses, field.row_bytes, stacked.data_ptr())
        return stacked
    block = field.copy(rows)
    if output.leaf.kind == "text":
        return block.texts()
    column = list(map(decoder(output.leaf), block.rows()))
    field.attach_info(column, indices)
    return column
