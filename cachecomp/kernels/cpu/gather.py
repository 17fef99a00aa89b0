"""The fused gather: read, crop, resize, pad, flip and convert each sample in one pass."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecomp.kernels.cpu.convert import Formula, formula_for
from cachecomp.kernels.cpu.jit import gil_kernel, helper, no_alloc_kernel
from cachecomp.kernels.cpu.pages import fault_in
from cachecomp.kernels.cpu.resample import Pixels, resize, scratch_bytes
from cachecomp.kernels.cpu.simd import allocate, finish_streaming, release, signed
from cachecomp.kernels.cpu.taps import LONGEST_SIDE, Axis, Resizing, resizing
from cachecomp.kernels.cpu.window import (
    INTERLEAVING_BYTES,
    PAD_MODES,
    OutputPlanes,
    WindowAxis,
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
    rows: Rows,
    crop_resize: CropResize | None,
    out: Rows,
    conversion: Conversion | None = None,
    channels_last: bool = False,
) -> None:
    """Write each image of `rows` to its place in `out`, cropped, resized and converted on the way.

    Channels are resized each on its own: a fourth is not taken for alpha.
    """
    n = len(rows.addresses)
    sources, shapes = _c_array(rows.addresses, _UINT64, (n,)), _c_array(rows.shapes, _INT64, (n, 3))
    targets, out_shapes = _c_array(out.addresses, _UINT64, (n,)), _c_array(out.shapes, _INT64, (n, 3))
    geometry = None
    if crop_resize is not None:
        box, size = _c_array(crop_resize.box, _INT64, (n, 4)), _c_array(crop_resize.size, _INT64, (n, 2))
        geometry = (box, size, _c_array(crop_resize.window, _INT64, (n, 4)), _c_array(crop_resize.flip, _BOOL, (n, 2)))
    channels = 0 if conversion is None else len(conversion.table)
    fault, i, levels, resizes = _check_shapes(shapes, out_shapes, geometry, channels)
    if fault:
        seen = ""
        if geometry:
            seen = " (box {}, size {}, window {})".format(*(part[i].tolist() for part in geometry))
        given, wanted = shapes[i].tolist(), out_shapes[i].tolist()
        raise ValueError(f"Cannot gather sample {i}, {given}{seen}, into {wanted}: {_FAULTS[fault]}.")
    formula = formula_for(conversion, channels_last)
    stream = levels * formula[3].itemsize >= _STREAM_FROM
    # numba compiles the kernel for None apart, so each layout is compiled only when it is needed.
    interleave = True if channels_last else None
    if crop_resize is None or geometry is None:
        done = _gather_whole(sources, shapes, targets, interleave, formula, stream)
    else:
        method = resizing(crop_resize.filter, bool(crop_resize.exact)) if resizes else None
        fill = int.from_bytes(bytes(map(int, crop_resize.fill[:4])), "little")
        mode = PAD_MODES[crop_resize.pad_mode]
        done = _gather_cropped(sources, shapes, targets, geometry, method, mode, fill, interleave, formula, stream)
    if not done:
        raise MemoryError("No memory for the scratch of a gather.")


def _c_array(array: NDArray[Any], dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Check an array's shape, and make it writable, C-contiguous and of this dtype.

    numba would compile the kernel anew for any other kind of array.
    """
    if array.shape != shape:
        raise ValueError(f"Expected an array of the shape {shape} for {shape[0]} images, not {array.shape}.")
    return array if array.dtype is dtype and array.flags.carray else np.array(array, dtype, order="C")


@gil_kernel
def _check_shapes(
    shapes: Ints, out_shapes: Ints, geometry: Geometry | None, channels: int
) -> tuple[int, int, int, bool]:
    """Check that no sample would be read or written out of bounds.

    Return the first fault (an index into _FAULTS, or 0) and its sample, then the number of levels to write, and whether
    anything is resized.
    """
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
    """Map the pages of some rows of sample `i`, so that they can be prefetched."""
    width, plane = shapes[i, 2], shapes[i, 1] * shapes[i, 2]
    if plane > _SMALL_PLANE:
        for channel in range(shapes[i, 0]):
            fault_in(signed(sources[i]) + channel * plane + top * width, rows * width)


@helper
def _output(
    target: int, pixels: int, stream: bool, sources: Addresses, shapes: Ints, i: int, top: int, rows: int
) -> OutputPlanes:
    """Describe an output, during whose writing some rows of sample `i` are prefetched."""
    width = shapes[i, 2]
    ahead = rows * width if rows * width <= _LARGEST_AHEAD else 0
    return OutputPlanes(signed(target), pixels, stream, signed(sources[i]) + top * width, shapes[i, 1] * width, ahead)


@no_alloc_kernel
def _gather_whole(
    sources: Addresses, shapes: Ints, targets: Addresses, channels_last: bool | None, formula: Formula, stream: bool
) -> bool:
    """Convert whole images. Return False if there is no memory for the scratch."""
    scratch = allocate(INTERLEAVING_BYTES)
    if not scratch:
        return False
    for i in range(len(sources)):
        total, following = shapes[i, 1] * shapes[i, 2], min(i + 1, len(sources) - 1)
        if total:
            _fault_in_rows(sources, shapes, following, 0, shapes[following, 1])
            out = _output(targets[i], total, stream, sources, shapes, following, 0, shapes[following, 1])
            source = Pixels(signed(sources[i]), shapes[i, 0], total, shapes[i, 2], 1)
            write_planes(out, source, 0, total, channels_last, formula, scratch)
    finish_streaming()
    release(scratch)
    return True


@helper
def _window_axis(geometry: Geometry, i: int, axis: int, mode: int) -> tuple[WindowAxis, Axis]:
    """Return sample `i`'s window along one axis, and the part of the resize that it shows."""
    box, size, window, flip = geometry
    shown = WindowAxis(size[i, axis], window[i, axis], window[i, 2 + axis], flip[i, axis])
    first, wanted = shown_range(shown, mode)
    return shown, Axis(box[i, 2 + axis], shown.size, first, wanted)


@no_alloc_kernel
def _gather_cropped(
    sources: Addresses,
    shapes: Ints,
    targets: Addresses,
    geometry: Geometry,
    method: Resizing | None,
    mode: int,
    fill: int,
    channels_last: bool | None,
    formula: Formula,
    stream: bool,
) -> bool:
    """Crop, resize, pad, flip and convert images. Return False if there is no memory for the scratch."""
    box, scratch, room = geometry[0], 0, 0
    for i in range(len(sources)):
        channels, height, width = shapes[i, 0], shapes[i, 1], shapes[i, 2]
        source = Pixels(signed(sources[i]) + box[i, 0] * width + box[i, 1], channels, height * width, width, 1)
        rows, down = _window_axis(geometry, i, 0, mode)
        columns, across = _window_axis(geometry, i, 1, mode)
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
        write_window(out, source, rows, columns, mode, fill, channels_last, formula, scratch)
    finish_streaming()
    release(scratch)
    return True
