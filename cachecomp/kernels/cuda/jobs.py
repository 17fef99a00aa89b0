"""What the Triton kernels are told: a row of integers for each sample. Made on the host."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cachecomp.kernels.cpu.jit import gil_kernel
from cachecomp.kernels.cpu.taps import LONGEST_SIDE, resizing
from cachecomp.kernels.cpu.window import PAD_MODES
from cachecomp.kernels.cuda.weights import tabulate
from cachecomp.kernels.ops import Bools, Conversion, CropResize, Erase, Ints

LINE = 128  # The bus is fastest in whole lines of this many bytes.
FILL = 256  # The entry of a table that follows those of the levels.
# A job of `view`: the box's corner, and the bytes between channels and between rows. For each axis: the resized size,
# the window's start, and the flip. What `tabulate` finds. For each erase: its box, its key, its first entry in the
# table, and a mask for the noise.
DOWN, ACROSS, TAPS, ERASES, ERASE = 3, 6, 9, 14, 7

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


def whole(shapes: Ints) -> CropResize:
    """The view that changes nothing."""
    size = shapes[:, 1:].copy()
    box = np.concatenate([np.zeros_like(size), size], axis=1)
    return CropResize(box, size, box, np.zeros((len(shapes), 2), np.bool_))


def box_rows(addresses: Ints, shapes: Ints, view: CropResize, channels: int) -> Spans:
    """The rows of each image that its box lies in. A stray box is refused here: on a GPU it would end the process."""
    spans = np.empty((3, len(addresses)), np.int64)
    if (i := _find_rows(addresses, shapes, view.box, view.size, spans)) >= 0:
        raise ValueError(
            f"Cannot gather sample {i}, {shapes[i].tolist()} (box {view.box[i].tolist()}, size {view.size[i].tolist()})"
            f": the box must be inside the image, with sides from 1 to {LONGEST_SIDE} pixels."
        )
    return Spans(spans[0], spans[1], spans[2], channels)


def view_jobs(
    spans: Spans, shapes: Ints, view: CropResize, conversion: Conversion | None, erases: Sequence[Erase],
    size: tuple[int, int], channels_last: bool,
) -> tuple[Call, Ints, NDArray[np.int32], NDArray[Any]]:  # fmt: skip
    """Also the taps and the table. `spans` says where the rows of each box lie, counted from the kernel's `base`."""
    channels, (height, width) = spans.channels, size
    levels = conversion.table if conversion else np.tile(np.arange(256, dtype=np.uint8), (channels, 1))
    entries = [levels, levels[np.arange(channels), list((*view.fill, 0, 0, 0)[:channels]), None]]
    jobs = np.zeros((len(shapes), ERASES + ERASE * len(erases)), np.int64)
    resizes = _describe(jobs, spans.starts, spans.planes, shapes, view.box, view.size, view.window, view.flip)
    for at, erase in zip(range(ERASES, jobs.shape[1], ERASE), erases, strict=True):
        jobs[:, at : at + 4], jobs[:, at + 4] = erase.box, erase.keys
        jobs[:, at + 5 : at + 7] = sum(each.shape[1] for each in entries), erase.values.shape[1] - 1
        entries.append(erase.values)
    table, taps = np.concatenate(entries, axis=1), np.zeros(1, np.int32)
    if resizes:
        how = resizing(view.filter, bool(view.exact))
        taps = tabulate(view.box, view.size, how.filter, how.order, jobs[:, TAPS:ERASES])
    constants = {
        "CHANNELS": channels, "HEIGHT": height, "WIDTH": width, "CHANNELS_LAST": int(channels_last),
        "RESIZE": int(resizes),
        "PAD": PAD_MODES[view.pad_mode], "ERASES": len(erases), "ENTRIES": table.shape[1],
        "NOISY": int(any(erase.values.shape[1] > 1 for erase in erases)), "ROWS": _TILE[0], "COLUMNS": _TILE[1],
    }  # fmt: skip
    return Call("view", constants, -(-height // _TILE[0]) * -(-width // _TILE[1])), jobs, taps, table


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@gil_kernel
def _find_rows(addresses: Ints, shapes: Ints, box: Ints, size: Ints, spans: Ints) -> int:
    """Returns a sample whose box is stray, or -1."""
    for i in range(len(addresses)):
        for axis in range(2):
            start, length, resized = box[i, axis], box[i, 2 + axis], size[i, axis]
            if not (0 < length <= LONGEST_SIDE and 0 < resized <= LONGEST_SIDE):
                return i
            if not 0 <= start <= shapes[i, 1 + axis] - length:
                return i
        width = shapes[i, 2]
        spans[0, i], spans[1, i], spans[2, i] = (
            addresses[i] + box[i, 0] * width,
            shapes[i, 1] * width,
            box[i, 2] * width,
        )
    return -1


@gil_kernel
def _describe(
    jobs: Ints, starts: Ints, planes: Ints, shapes: Ints, box: Ints, size: Ints, window: Ints, flip: Bools
) -> bool:
    """Returns whether any sample is resized."""
    resizes = False
    for i in range(len(jobs)):
        jobs[i, 0], jobs[i, 1], jobs[i, 2] = starts[i] + box[i, 1], planes[i], shapes[i, 2]
        for axis, at in enumerate((DOWN, ACROSS)):
            jobs[i, at], jobs[i, at + 1], jobs[i, at + 2] = size[i, axis], window[i, axis], flip[i, axis]
            resizes |= box[i, 2 + axis] != size[i, axis]
    return resizes
