"""What the Triton kernels are told: a row of integers for each sample, and Pillow's weights. Made on the host."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cachecomp.kernels.cpu.jit import kernel
from cachecomp.kernels.cpu.simd import signed, typed
from cachecomp.kernels.cpu.taps import LONGEST_SIDE, Axis, height_first, make_taps, most_taps, resizing, taps_bytes
from cachecomp.kernels.cpu.window import PAD_MODES
from cachecomp.kernels.ops import Conversion, Erase, Ints, View

LINE = 128  # The bus is fastest in whole lines of this many bytes.
FILL = 256  # The entry of a table that follows those of the levels.
# A job of `view`: the box's corner, the bytes between channels and between rows, and whether the height is resized
# first. For each axis: the resized size, the window's start, the flip, where the taps are, and how many.
# For each erase: its box, its key, its first entry in the table, and a mask for the noise.
DOWN, ACROSS, ERASES, ERASE = 4, 9, 14, 7

_TILE = 32, 32
_FETCH_BLOCKS, _FETCH_WORDS = 8, 8192  # Enough loads in flight to fill the bus, on few of the model's multiprocessors.
_COPY_BYTES = 4096


class Spans(NamedTuple):
    """The bytes that are needed of each sample: one span of each channel."""

    starts: Ints  # Of the first channel's.
    planes: Ints  # From one channel's to the next.
    lengths: Ints
    channels: int


class Call(NamedTuple):
    """A kernel with its constants."""

    name: str
    constants: dict[str, int]
    blocks: int  # For every `samples` samples,
    samples: int = 1
    most: int = 2**31 - 1  # up to this many.

    def grid(self, count: int) -> int:
        return min(-(-count // self.samples) * self.blocks, self.most)


def fetch_jobs(spans: Spans, counts: Ints) -> tuple[Call, Ints, Spans, list[int]]:
    """Also where the spans will lie in the buffer of their piece, of `counts` samples each, and each buffer's size."""
    # A span keeps its place within a line, and so is moved in whole aligned words.
    pitches = spans.lengths + LINE + (spans.planes - spans.lengths) % LINE
    slots = np.concatenate([[0], np.cumsum((pitches * spans.channels // LINE + 2) * LINE)])
    bounds = slots[np.concatenate([[0], np.cumsum(counts)])]
    targets = slots[:-1] - np.repeat(bounds[:-1], counts) + spans.starts % LINE
    planes = _power_of_two(spans.channels)
    constants = {"CHANNELS": spans.channels, "PLANES": planes, "WORDS": _FETCH_WORDS // planes, "num_warps": 8}
    jobs = np.stack([*spans[:3], targets, pitches], axis=1)
    fetched = Spans(targets, pitches, spans.lengths, spans.channels)
    return Call("fetch", constants, 1, most=_FETCH_BLOCKS), jobs, fetched, np.diff(bounds).tolist()


def copy_jobs(starts: Ints, size: int) -> tuple[Call, Ints]:
    """Shards begin on whole lines, so rows are as well aligned as their size."""
    align, width = math.gcd(size, 16), min(_power_of_two(size), _COPY_BYTES)
    rows = min(_COPY_BYTES // width, 256)
    constants = {"SIZE": size, "ALIGN": align, "ROWS": rows, "BYTES": width}
    return Call("copy", constants, -(-size // width), rows), starts // align


def whole(shapes: Ints) -> View:
    """The view that changes nothing."""
    box = np.concatenate([np.zeros_like(shapes[:, 1:]), shapes[:, 1:]], axis=1)
    return View(box, shapes[:, 1:], box, np.zeros((len(shapes), 2), np.bool_))


def box_rows(addresses: Ints, shapes: Ints, view: View, channels: int) -> Spans:
    """The rows of each image that its box lies in. A stray box is refused here: on a GPU it would end the process."""
    corners, sides = view.box[:, :2], view.box[:, 2:]
    stray = (corners < 0) | (sides < 1) | (corners + sides > shapes[:, 1:]) | (view.size < 1)
    if (stray := stray | (np.maximum(sides, view.size) > LONGEST_SIDE)).any():
        i = stray.any(axis=1).argmax()
        raise ValueError(
            f"Cannot gather sample {i}, {shapes[i].tolist()} (box {view.box[i].tolist()}, size {view.size[i].tolist()})"
            f": the box must be inside the image, with sides from 1 to {LONGEST_SIDE} pixels."
        )
    heights, widths = shapes[:, 1], shapes[:, 2]
    return Spans(addresses + corners[:, 0] * widths, heights * widths, sides[:, 0] * widths, channels)


def view_jobs(
    spans: Spans, widths: Ints, view: View, conversion: Conversion | None, erases: Sequence[Erase],
    size: tuple[int, int], channels_last: bool,
) -> tuple[Call, Ints, NDArray[np.int32], NDArray[Any]]:  # fmt: skip
    """Also the taps and the table. `spans` says where the rows of each box lie, counted from the kernel's `base`."""
    channels, (height, width) = spans.channels, size
    levels = conversion.table if conversion else np.tile(np.arange(256, dtype=np.uint8), (channels, 1))
    entries = [levels, levels[np.arange(channels), list((*view.fill, 0, 0, 0)[:channels]), None]]
    jobs = np.zeros((len(widths), ERASES + ERASE * len(erases)), np.int64)
    jobs[:, 0], jobs[:, 1], jobs[:, 2] = spans.starts + view.box[:, 1], spans.planes, widths
    for axis, at in enumerate((DOWN, ACROSS)):
        jobs[:, at], jobs[:, at + 1], jobs[:, at + 2] = view.size[:, axis], view.window[:, axis], view.flip[:, axis]
    for at, erase in zip(range(ERASES, jobs.shape[1], ERASE), erases, strict=True):
        jobs[:, at : at + 4], jobs[:, at + 4] = erase.box, erase.keys
        jobs[:, at + 5 : at + 7] = sum(each.shape[1] for each in entries), erase.values.shape[1] - 1
        entries.append(erase.values)
    table, taps = np.concatenate(entries, axis=1), np.zeros(1, np.int32)
    if resizes := bool((view.box[:, 2:] != view.size).any()):
        # Weights depend on the two lengths alone, and samples share few pairs of those.
        pairs, which = np.unique((view.box[:, 2:] << 32 | view.size).ravel(), return_inverse=True)
        how = resizing(view.filter, bool(view.exact))
        taps = _add_taps(jobs, pairs, which, how.filter, how.order)
    tall, wide = (height, width * channels) if channels_last else (channels * height, width)
    constants = {
        "CHANNELS": channels, "HEIGHT": height, "WIDTH": width, "MIXED": int(channels_last), "RESIZE": int(resizes),
        "PAD": PAD_MODES[view.pad_mode], "ERASES": len(erases), "ENTRIES": table.shape[1],
        "NOISY": int(any(erase.values.shape[1] > 1 for erase in erases)), "ROWS": _TILE[0], "COLUMNS": _TILE[1],
    }  # fmt: skip
    return Call("view", constants, -(-tall // _TILE[0]) * -(-wide // _TILE[1])), jobs, taps, table


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@kernel
def _add_taps(jobs: Ints, pairs: Ints, which: Ints, filter: int, order: int) -> NDArray[np.int32]:
    """For each pair of lengths: every resized pixel's first tap, then its weights, tap by tap."""
    axes = [Axis(pair >> 32, pair & 0xFFFFFFFF, 0, pair & 0xFFFFFFFF) for pair in pairs]
    room = most = used = 0
    for axis in axes:
        room, most = room + axis.size * (1 + most_taps(axis, filter)), max(most, taps_bytes(axis, filter))
    table, found = np.empty(room + most // 4 + 4, np.int32), np.empty((len(pairs), 2), np.int64)
    scratch = (signed(table.ctypes.data) + 4 * room + 7) & -8
    for k, axis in enumerate(axes):
        taps = make_taps(axis, filter, scratch)
        starts, weights, entry = typed(taps.starts, np.int32), typed(taps.weights, np.int32), table[used:]
        for i in range(axis.size):
            entry[i] = starts[i] + taps.origin
        entry = entry[axis.size :]
        for i in range(axis.size * taps.taps):
            entry[i] = weights[i]
        found[k, 0], found[k, 1] = used, taps.taps
        used += axis.size * (1 + taps.taps)
    for i in range(len(jobs)):
        down, across = which[2 * i], which[2 * i + 1]
        jobs[i, 3] = height_first(axes[down], axes[across], order)
        jobs[i, DOWN + 3], jobs[i, DOWN + 4] = found[down, 0], found[down, 1]
        jobs[i, ACROSS + 3], jobs[i, ACROSS + 4] = found[across, 0], found[across, 1]
    return table[:used]
