"""Gathering from concatenated caches whose shapes or steps differ, so that each has a plan of its own.

Caches that share a plan need no merging: one `BatchReader` reads them all.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cachecomp.batch.buffers import Allocate
from cachecomp.batch.columns import IRREGULAR, Column, Columns, IrregularColumn, values
from cachecomp.batch.reader import BatchReader
from cachecomp.kernels.ops import Ints
from cachecomp.steps.counter_rng import CounterRng
from cachecomp.store.concat import partition
from cachecomp.store.leaf import Leaf


def gather_concatenated(
    readers: Sequence[BatchReader], ends: Ints, indices: Ints, draws: CounterRng, allocate: Allocate
) -> Columns:
    """Gather from readers whose rows end at `ends`. Their plans must have outputs of the same names and leaves."""
    if len(readers) == 1:
        return readers[0].gather(indices, draws, allocate)
    all_positions, gathered = [], []
    for part, positions, own in partition(indices, ends):
        all_positions.append(positions)
        gathered.append(readers[part].gather(own, CounterRng(draws.seed, draws.positions[positions]), allocate))
    merged: Columns = {
        output.name: _merge([columns[output.name] for columns in gathered], all_positions, output.leaf, allocate)
        for output in readers[0].plan.outputs
    }
    makers: dict[int, Any] = {}
    for columns, positions in zip(gathered, all_positions, strict=True):
        if irregular := columns.get(IRREGULAR):
            makers.update(zip(positions[irregular.positions].tolist(), irregular.makers, strict=True))
    if makers:
        merged[IRREGULAR] = IrregularColumn(sorted(makers), [makers[position] for position in sorted(makers)])
    return merged


def _merge(parts: list[Column], all_positions: list[Ints], leaf: Leaf, allocate: Allocate) -> Column:
    """One column that has each part's rows at that part's positions. It is stacked if their shapes agree."""
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]
    if len(tensors) < len(parts) or len({part.shape[1:] for part in tensors}) > 1:
        listed = [value for part in parts for value in values(part, leaf)]
        return [listed[position] for position in np.argsort(np.concatenate(all_positions)).tolist()]
    merged = allocate((sum(map(len, all_positions)), *tensors[0].shape[1:]), tensors[0].dtype)
    for positions, part in zip(all_positions, tensors, strict=True):
        if merged.is_cpu and merged.dtype != torch.bfloat16:  # numpy starts no threads of its own.
            merged.numpy()[positions] = part.numpy()
        else:
            merged[positions] = part
    return merged
