"""The fused gather: read, crop, resize, pad, flip and convert each sample in one pass."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecomp.kernels.cpu.convert import Formula, formula
from cachecomp.kernels.cpu.jit import gil_kernel, helper, no_alloc_kernel
from cachecomp.kernels.cpu.pages import fault_in
from cachecomp.kernels.cpu.resample import Pixels, resize, scratch_bytes
from cachecomp.kernels.cpu.simd import allocate, finish_streaming, release, signed
from cachecomp.kernels.cpu.taps import LONGEST_SIDE, Axis, Resizing, resizing
from cachecomp.kernels.cpu.window import (
    MIXING_BYTES,
    PAD_MODES,
    Cut,
    OutputPlanes,
    shown_range,
    window_bytes,
    write_planes,
    write_window,
)
from cachecomp.kernels.ops import Conversion, CropResize, Ints, Rows

Addresses = NDArray[np.uint64]
Geometry = tuple[Ints, Ints, Ints, NDArray[np.bool_]]  # A CropResize's box, size, window and flip.

_STREAM_FROM = 8 << 20  # Output bytes beyond which the CPU's caches would not keep them anyway.
_LARGEST_AHEAD = 1 << 20  # Bytes of a plane beyond which a prefetched sample would not stay in them either.
_SMALL_PLANE = 2048  # Few such samples are the first on their pages, so mapping them ahead gains nothing.
_INT64, _UINT64, _BOOL = np.dtype(np.int64), np.dtype(np.uint64), np.dtype(np.bool_)
_FAULTS = (
    "",
    "it needs 1 to 4 channels, as many as the conversion has",
    "the output has another shape",
    "the box is not inside the image",
    f"sides must be from 1 to {LONGEST_SIDE} pixels",
)


def gather(
    rows: Rows, view: CropResize | None, out: Rows, conversion: Conversion | None = None, channels_last: bool = False
) -> None:
    """Write each image of `rows`, seen through `view` and converted, to its place in `out`.

    Channels are resized each on its own: a fourth is not taken for alpha.
    """
    n = len(rows.addresses)
    sources, shapes = _plain(rows.addresses, _UINT64, (n,)), _plain(rows.shapes, _INT64, (n, 3))
    targets, out_shapes = _plain(out.addresses, _UINT64, (n,)), _plain(out.shapes, _INT64, (n, 3))
    geometry = None
    if view is not None:
        box, size = _plain(view.box, _INT64, (n, 4)), _plain(view.size, _INT64, (n, 2))
        geometry = (box, size, _plain(view.window, _INT64, (n, 4)), _plain(view.flip, _BOOL, (n, 2)))
    channels = 0 if conversion is None else len(conversion.table)
    fault, i, levels, resizes = _survey(shapes, out_shapes, geometry, channels)
    if fault:
        seen = " (box {}, size {}, window {})".format(*(part[i].tolist() for part in geometry)) if geometry else ""
        given, wanted = shapes[i].tolist(), out_shapes[i].tolist()
        raise ValueError(f"Cannot gather sample {i}, {given}{seen}, into {wanted}: {_FAULTS[fault]}.")
    how = formula(conversion, channels_last)
    stream = levels * how[3].itemsize >= _STREAM_FROM
    mixed = True if channels_last else None  # numba compiles the two apart, each only when it is needed.
    if view is None or geometry is None:
        done = _gather_whole(sources, shapes, targets, mixed, how, stream)
    else:
        method = resizing(view.filter, bool(view.exact)) if resizes else None
        fill = int.from_bytes(bytes(map(int, view.fill[:4])), "little")
        done = _gather_views(
            sources, shapes, targets, geometry, method, PAD_MODES[view.pad_mode], fill, mixed, how, stream
        )
    if not done:
        raise MemoryError("No memory for the scratch of a gather.")


def _plain(array: NDArray[Any], dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """numba compiles anew for each dtype and layout, and for read-only arrays."""
    if array.shape != shape:
        raise ValueError(f"Expected an array of the shape {shape} for {shape[0]} images, not {array.shape}.")
    return array if array.dtype is dtype and array.flags.carray else np.array(array, dtype, order="C")


@gil_kernel
def _survey(shapes: Ints, out_shapes: Ints, geometry: Geometry | None, channels: int) -> tuple[int, int, int, bool]:
    """The first fault and its sample; else the number of levels to write, and whether anything is resized."""
    levels, resizes = 0, False
    for i in range(len(shapes)):
        if not 1 <= shapes[i, 0] <= 4 or (channels and channels != shapes[i, 0]):
            return 1, i, 0, False
        if out_shapes[i, 0] != shapes[i, 0]:
            return 2, i, 0, False
        for axis in range(2):
            side = wanted = shapes[i, 1 + axis]
            if geometry is not None:
                box, size, window, _ = geometry
                length, resized, wanted = box[i, 2 + axis], size[i, axis], window[i, 2 + axis]
                if not (0 < length <= LONGEST_SIDE and 0 < resized <= LONGEST_SIDE and wanted <= LONGEST_SIDE):
                    return 4, i, 0, False
                if side < 0 or not -LONGEST_SIDE <= window[i, axis] <= LONGEST_SIDE:
                    return 4, i, 0, False
                if not 0 <= box[i, axis] <= side - length:
                    return 3, i, 0, False
                resizes |= length != resized
            if wanted < 0 or out_shapes[i, 1 + axis] != wanted:
                return 2, i, 0, False
        levels += out_shapes[i, 0] * out_shapes[i, 1] * out_shapes[i, 2]
    return 0, 0, levels, resizes


@helper
def _fault_in_rows(sources: Addresses, shapes: Ints, i: int, top: int, rows: int) -> None:
    """Map some rows of sample `i`, so that they can be prefetched."""
    width, plane = shapes[i, 2], shapes[i, 1] * shapes[i, 2]
    if plane > _SMALL_PLANE:
        for channel in range(shapes[i, 0]):
            fault_in(signed(sources[i]) + channel * plane + top * width, rows * width)


@helper
def _output(
    target: int, pixels: int, stream: bool, sources: Addresses, shapes: Ints, i: int, top: int, rows: int
) -> OutputPlanes:
    """An output that prefetches some rows of sample `i`."""
    width = shapes[i, 2]
    ahead = rows * width if rows * width <= _LARGEST_AHEAD else 0
    return OutputPlanes(signed(target), pixels, stream, signed(sources[i]) + top * width, shapes[i, 1] * width, ahead)


@no_alloc_kernel
def _gather_whole(
    sources: Addresses, shapes: Ints, targets: Addresses, mixed: bool | None, how: Formula, stream: bool
) -> bool:
    scratch = allocate(MIXING_BYTES)
    if not scratch:
        return False
    for i in range(len(sources)):
        total, following = shapes[i, 1] * shapes[i, 2], min(i + 1, len(sources) - 1)
        if total:
            _fault_in_rows(sources, shapes, following, 0, shapes[following, 1])
            out = _output(targets[i], total, stream, sources, shapes, following, 0, shapes[following, 1])
            source = Pixels(signed(sources[i]), shapes[i, 0], total, shapes[i, 2], 1)
            write_planes(out, source, 0, total, mixed, how, scratch)
    finish_streaming()
    release(scratch)
    return True


@helper
def _cut(geometry: Geometry, i: int, axis: int, mode: int) -> tuple[Cut, Axis]:
    box, size, window, flip = geometry
    cut = Cut(size[i, axis], window[i, axis], window[i, 2 + axis], flip[i, axis])
    first, wanted = shown_range(cut, mode)
    return cut, Axis(box[i, 2 + axis], cut.size, first, wanted)


@no_alloc_kernel
def _gather_views(
    sources: Addresses,
    shapes: Ints,
    targets: Addresses,
    geometry: Geometry,
    method: Resizing | None,
    mode: int,
    fill: int,
    mixed: bool | None,
    how: Formula,
    stream: bool,
) -> bool:
    box, scratch, room = geometry[0], 0, 0
    for i in range(len(sources)):
        channels, height, width = shapes[i, 0], shapes[i, 1], shapes[i, 2]
        source = Pixels(signed(sources[i]) + box[i, 0] * width + box[i, 1], channels, height * width, width, 1)
        rows, down = _cut(geometry, i, 0, mode)
        columns, across = _cut(geometry, i, 1, mode)
        if rows.wanted == 0 or columns.wanted == 0:
            continue
        following, pixels = min(i + 1, len(sources) - 1), rows.wanted * columns.wanted
        if i == 0:
            _fault_in_rows(sources, shapes, i, box[i, 0], box[i, 2])
        _fault_in_rows(sources, shapes, following, box[following, 0], box[following, 2])
        needed = own = window_bytes(columns.wanted)
        if method is not None:
            needed += scratch_bytes(channels, source.step, down, across, method)
        if needed > room:
            release(scratch)
            room = needed + needed // 2
            scratch = allocate(room)
            if not scratch:
                return False
        if method is not None:  # noqa: SIM102 (numba leaves out a branch on None only if it stands alone)
            if down.length != down.size or across.length != across.size:
                part = resize(source, down, across, method, scratch + own)
                corner = part.address - down.first * part.stride - across.first
                source = Pixels(corner, channels, part.plane, part.stride, 1)
        out = _output(targets[i], pixels, stream, sources, shapes, following, box[following, 0], box[following, 2])
        write_window(out, source, rows, columns, mode, fill, mixed, how, scratch)
    finish_streaming()
    release(scratch)
    return True
