"""Prepares the launches of the Triton kernels on the host. A *job* is the row of integers that describes one sample."""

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

LINE = 128  # PCIe is fastest in whole lines of this many bytes.
FILL = 256  # The entry of a table that follows those of the levels.
# Where each part of a job for cropping and resizing begins. The parts are, in order:
# - the box's corner, and the bytes between channels and between rows;
# - for each axis, the resized size, the window's start and the flip;
# - what `tabulate` finds;
# - for each erase, ERASE numbers: its box, its key, its first entry in the table, and a mask for the noise.
DOWN, ACROSS, TAPS, ERASES, ERASE = 3, 6, 9, 14, 7

_TILE = 32, 32
_FETCH_BLOCKS, _FETCH_WORDS = 8, 8192  # Enough loads in flight to fill PCIe, on few of the model's multiprocessors.
_COPY_BYTES = 4096


class Spans(NamedTuple):
    """The bytes that are needed of each sample: one span of each channel."""

    starts: Ints  # Of the first channel's.
    planes: Ints  # From one channel's to the next.
    lengths: Ints
    channels: int


class Call(NamedTuple):
    """A Triton kernel's name, its compile-time constants, and how many blocks to launch."""

    name: str
    constants: dict[str, int]
    blocks: int  # For every `samples` samples,
    samples: int = 1
    most: int = 2**31 - 1  # up to this many.

    def grid(self, count: int) -> int:
        """Return the number of blocks for `count` samples."""
        return min(-(-count // self.samples) * self.blocks, self.most)


def fetch_jobs(spans: Spans, counts: Ints) -> tuple[Call, Ints, Spans, list[int]]:
    """Prepare copying spans from pinned host memory to the GPU, in launches of `counts` samples each.

    Return the call, its jobs, where each span will lie in its launch's buffer, and the size of each buffer.
    """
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
    """Prepare stacking rows of `size` bytes. Shards begin on whole lines, so rows are as well aligned as their size."""
    align, width = math.gcd(size, 16), min(_power_of_two(size), _COPY_BYTES)
    rows = min(_COPY_BYTES // width, 256)
    constants = {"SIZE": size, "ALIGN": align, "ROWS": rows, "BYTES": width}
    return Call("copy", constants, -(-size // width), rows), starts // align


def unchanged(shapes: Ints) -> CropResize:
    """Return the CropResize that leaves images of these shapes as they are."""
    size = shapes[:, 1:].copy()
    box = np.concatenate([np.zeros_like(size), size], axis=1)
    return CropResize(box, size, box, np.zeros((len(shapes), 2), np.bool_))


def box_rows(addresses: Ints, shapes: Ints, crop_resize: CropResize, channels: int) -> Spans:
    """Find the rows of each image that its box lies in.

    A box outside its image is refused here, because on a GPU it would end the process.
    """
    spans = np.empty((3, len(addresses)), np.int64)
    if (i := _find_rows(addresses, shapes, crop_resize.box, crop_resize.size, spans)) >= 0:
        box, size = crop_resize.box[i].tolist(), crop_resize.size[i].tolist()
        raise ValueError(
            f"Cannot gather sample {i}, {shapes[i].tolist()} (box {box}, size {size}): "
            f"the box must be inside the image, with sides from 1 to {LONGEST_SIDE} pixels."
        )
    return Spans(spans[0], spans[1], spans[2], channels)


def crop_resize_jobs(
    spans: Spans, shapes: Ints, crop_resize: CropResize, conversion: Conversion | None, erases: Sequence[Erase],
    size: tuple[int, int], channels_last: bool,
) -> tuple[Call, Ints, NDArray[np.int32], NDArray[Any]]:  # fmt: skip
    """Prepare cropping, resizing, converting and erasing images. Return the call, its jobs, the taps and the table.

    `spans` says where the rows of each box lie, counted from the kernel's `base`.
    """
    channels, (height, width) = spans.channels, size
    values = conversion.table if conversion else np.tile(np.arange(256, dtype=np.uint8), (channels, 1))
    fill = list((*crop_resize.fill, 0, 0, 0)[:channels])
    entries = [values, values[np.arange(channels), fill, None]]
    jobs = np.zeros((len(shapes), ERASES + ERASE * len(erases)), np.int64)
    geometry = crop_resize.box, crop_resize.size, crop_resize.window, crop_resize.flip
    resizes = _describe(jobs, spans.starts, spans.planes, shapes, *geometry)
    for at, erase in zip(range(ERASES, jobs.shape[1], ERASE), erases, strict=True):
        jobs[:, at : at + 4], jobs[:, at + 4] = erase.box, erase.keys
        jobs[:, at + 5 : at + 7] = sum(entry.shape[1] for entry in entries), erase.values.shape[1] - 1
        entries.append(erase.values)
    table, taps = np.concatenate(entries, axis=1), np.zeros(1, np.int32)
    if resizes:
        method = resizing(crop_resize.filter, bool(crop_resize.exact))
        taps = tabulate(crop_resize.box, crop_resize.size, method.filter, method.order, jobs[:, TAPS:ERASES])
    constants = {
        "CHANNELS": channels, "HEIGHT": height, "WIDTH": width, "CHANNELS_LAST": int(channels_last),
        "RESIZE": int(resizes),
        "PAD": PAD_MODES[crop_resize.pad_mode], "ERASES": len(erases), "ENTRIES": table.shape[1],
        "NOISY": int(any(erase.values.shape[1] > 1 for erase in erases)), "ROWS": _TILE[0], "COLUMNS": _TILE[1],
    }  # fmt: skip
    return Call("crop_resize", constants, -(-height // _TILE[0]) * -(-width // _TILE[1])), jobs, taps, table


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@gil_kernel
def _find_rows(addresses: Ints, shapes: Ints, box: Ints, size: Ints, spans: Ints) -> int:
    """Fill in the spans of `box_rows`. Return a sample whose box is outside its image, or -1."""
    for i in range(len(addresses)):
        for axis in range(2):
            start, length, resized = box[i, axis], box[i, 2 + axis], size[i, axis]
            if not (0 < length <= LONGEST_SIDE and 0 < resized <= LONGEST_SIDE):
                return i
            if not 0 <= start <= shapes[i, 1 + axis] - length:
                return i
        width = shapes[i, 2]
        spans[0, i] = addresses[i] + box[i, 0] * width
        spans[1, i] = shapes[i, 1] * width
        spans[2, i] = box[i, 2] * width
    return -1


@gil_kernel
def _describe(
    jobs: Ints, starts: Ints, planes: Ints, shapes: Ints, box: Ints, size: Ints, window: Ints, flip: Bools
) -> bool:
    """Write each sample's geometry into its job. Return whether any sample is resized."""
    resizes = False
    for i in range(len(jobs)):
        jobs[i, 0], jobs[i, 1], jobs[i, 2] = starts[i] + box[i, 1], planes[i], shapes[i, 2]
        for axis, at in enumerate((DOWN, ACROSS)):
            jobs[i, at], jobs[i, at + 1], jobs[i, at + 2] = size[i, axis], window[i, axis], flip[i, axis]
            resizes |= box[i, 2 + axis] != size[i, axis]
    return resizes
