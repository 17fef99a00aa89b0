"""Pillow's resizing weights, for the GPU. They depend on two lengths alone, and a batch has few pairs of those."""

import numpy as np
from numpy.typing import NDArray

from cachecomp.kernels.cpu.jit import helper, kernel
from cachecomp.kernels.cpu.simd import signed, typed
from cachecomp.kernels.cpu.taps import Axis, height_first, make_taps, most_taps, taps_bytes
from cachecomp.kernels.ops import Ints


@helper
def _distinct(box: Ints, size: Ints) -> tuple[list[Axis], Ints]:
    """List the different axes, and which of them each sample has. It hashes, since sorting would cost far more."""
    axes, which = [Axis(0, 0, 0, 0)][:0], np.empty_like(size)
    slots = np.full(4 * len(size), -1, np.int32)
    for i in range(len(size)):
        for side in range(2):
            axis = Axis(box[i, 2 + side], size[i, side], 0, size[i, side])
            slot = ((axis.length * 0x9E3779B1 + axis.size * 0x85EBCA6B) & 0xFFFFFFFF) * len(slots) >> 32
            while slots[slot] >= 0 and axes[slots[slot]] != axis:
                slot = (slot + 1) % len(slots)
            if slots[slot] < 0:
                slots[slot] = len(axes)
                axes.append(axis)
            which[i, side] = slots[slot]
    return axes, which


@kernel
def tabulate(box: Ints, size: Ints, filter: int, order: int, found: Ints) -> NDArray[np.int32]:
    """Make a table with an entry for each pair of lengths: every resized pixel's first tap, then the weights.

    A row of `found` becomes: for each axis, its entry and how many taps; then whether the height is resized first.
    """
    axes, which = _distinct(box, size)
    room = most = used = 0
    for axis in axes:
        room, most = room + axis.size * (1 + most_taps(axis, filter)), max(most, taps_bytes(axis, filter))
    table, entries = np.empty(room + most // 4 + 4, np.int32), np.empty((len(axes), 2), np.int64)
    scratch = (signed(table.ctypes.data) + 4 * room + 7) & -8
    for k, axis in enumerate(axes):
        taps = make_taps(axis, filter, scratch)
        starts, weights, entry = typed(taps.starts, np.int32), typed(taps.weights, np.int32), table[used:]
        for i in range(axis.size):
            entry[i] = starts[i] + taps.origin
        entry = entry[axis.size :]
        for i in range(axis.size * taps.taps):
            entry[i] = weights[i]
        entries[k, 0], entries[k, 1] = used, taps.taps
        used += axis.size * (1 + taps.taps)
    for i in range(len(found)):
        for side in range(2):
            found[i, 2 * side], found[i, 2 * side + 1] = entries[which[i, side], 0], entries[which[i, side], 1]
        found[i, 4] = height_first(axes[which[i, 0]], axes[which[i, 1]], order)
    return table[:used]
