"""The Triton kernels. They move bits and add integers, so their results are the same on every device.

Each reads one row of `jobs` for a sample, from row `first` on. `jobs.py` writes those rows.
"""

# mypy: ignore-errors
import triton
import triton.language as tl

from cachecomp.kernels.cpu.taps import PRECISION
from cachecomp.kernels.cpu.window import PAD_MODES
from cachecomp.kernels.cuda import jobs as layout

_PRECISION, _HALF = tl.constexpr(PRECISION), tl.constexpr(1 << (PRECISION - 1))
_CONSTANT, _REFLECT, _SYMMETRIC = (tl.constexpr(PAD_MODES[mode]) for mode in ("constant", "reflect", "symmetric"))
_LINE, _FILL = tl.constexpr(layout.LINE), tl.constexpr(layout.FILL)
_DOWN, _ACROSS, _TAPS = map(tl.constexpr, (layout.DOWN, layout.ACROSS, layout.TAPS))
_ERASES, _ERASE = tl.constexpr(layout.ERASES), tl.constexpr(layout.ERASE)
# The axis that Triton lays a warp along where it cannot tell which addresses are neighbours. Only speed depends on it.
_WARP_AXIS = tl.constexpr(0 if triton.__version__.startswith("3.6.") else 1)


@triton.jit(do_not_specialize=["first", "count"])
def fetch(out, jobs, first, count, CHANNELS: tl.constexpr, PLANES: tl.constexpr, WORDS: tl.constexpr):
    """Copy a span of each channel over PCIe, in aligned 16-byte loads. A few blocks take turns at the samples."""
    channel = tl.arange(0, PLANES)
    sample = tl.program_id(0)
    while sample < count:
        job = jobs + (first + sample) * 5
        start, length = tl.load(job) + channel * tl.load(job + 1), tl.load(job + 2)
        read = tl.multiple_of((start // _LINE * _LINE).to(tl.pointer_type(tl.int32)), 16)
        written = out + (tl.load(job + 3) + channel * tl.load(job + 4)) // _LINE * (_LINE // 4)
        words = tl.where(channel < CHANNELS, (start % _LINE + length + 15) // 16, 0) * 4
        done = length * 0
        while done * (WORDS * 4) < length + _LINE:
            word = (done * WORDS + tl.arange(0, WORDS))[None, :]
            wanted = word < words[:, None]
            tl.store(written[:, None] + word, tl.load(read[:, None] + word, mask=wanted), mask=wanted)
            done += 1
        sample += tl.num_programs(0)


@triton.jit(do_not_specialize=["first", "count"])
def copy(
    out, base, jobs, first, count, SIZE: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr, BYTES: tl.constexpr
):
    """Stack rows of SIZE bytes. A job is a row's distance from `base`, in units of ALIGN."""
    parts: tl.constexpr = (SIZE + BYTES - 1) // BYTES
    program = tl.program_id(0).to(tl.int64)
    row = program // parts * ROWS + tl.arange(0, ROWS)
    byte = (program % parts * BYTES + tl.arange(0, BYTES))[None, :]
    read = base + tl.load(jobs + first + row, mask=row < count, other=0) * ALIGN
    wanted = (row < count)[:, None] & (byte < SIZE)
    tl.store(out + row[:, None] * SIZE + byte, tl.load(read[:, None] + byte, mask=wanted), mask=wanted)


@triton.jit
def _number(job):
    return tl.load(job).to(tl.int32)


@triton.jit
def _shown(axis, place, WANTED: tl.constexpr, PAD: tl.constexpr):
    """Find the pixel of the resized box that appears at each place of the window, and whether that is no padding."""
    size = _number(axis)
    at = _number(axis + 1) + tl.where(_number(axis + 2) != 0, WANTED - 1 - place, place)
    inside = (at >= 0) & (at < size)
    if PAD == _REFLECT:
        period = tl.maximum(2 * size - 2, 1)
        at = tl.abs(at) % period
        at = tl.minimum(at, period - at)
    if PAD == _SYMMETRIC:
        at = tl.maximum(at, -1 - at) % (2 * size)
        at = tl.minimum(at, 2 * size - 1 - at)
    return tl.minimum(tl.maximum(at, 0), size - 1), inside


@triton.jit
def _level(total):
    """Turn a fixed-point sum into a level."""
    return tl.minimum(tl.maximum(total >> _PRECISION, 0), 255)


@triton.jit
def _blend(corner, inner, inner_size, inner_taps, inner_step, outer, outer_size, outer_taps, outer_step):
    """Run Pillow's two passes for each pixel: along the inner axis, rounded to a level, and then along the outer."""
    total = tl.full(corner.shape, _HALF, tl.int32)
    i = outer_taps * 0
    while i < outer_taps:
        part = tl.full(corner.shape, _HALF, tl.int32)
        j = inner_taps * 0
        while j < inner_taps:
            levels = tl.load(corner + (i * outer_step + j * inner_step)).to(tl.int32)
            j += 1
            part += levels * tl.load(inner + j * inner_size)
        i += 1
        total += _level(part) * tl.load(outer + i * outer_size)
    return _level(total)


@triton.jit
def _noise(key, number):
    """Return 16 bits of the stream that `cpu.random.bits` gives."""
    z = key.to(tl.uint64) + ((number >> 2) + 1).to(tl.uint64) * tl.full((1, 1), 0x9E3779B97F4A7C15, tl.uint64)
    z = (z ^ (z >> 30)) * tl.full((1, 1), 0xBF58476D1CE4E5B9, tl.uint64)
    z = (z ^ (z >> 27)) * tl.full((1, 1), 0x94D049BB133111EB, tl.uint64)
    return ((z ^ (z >> 31)) >> ((number & 3) * 16).to(tl.uint64)).to(tl.int32)


@triton.jit
def _erased(entry, erase, channel, y, x, NOISY: tl.constexpr):
    """Replace the table entries of the pixels that lie in an erased box."""
    y, x, tall, wide = y - _number(erase), x - _number(erase + 1), _number(erase + 2), _number(erase + 3)
    value = _number(erase + 5)
    if NOISY:
        value += _noise(tl.load(erase + 4), (channel * tall + y) * wide + x) & _number(erase + 6)
    return tl.where((y >= 0) & (y < tall) & (x >= 0) & (x < wide), value, entry)


# Wide stores would spread each warp's loads over several rows, so the alignment of `out` is kept from the compiler.
@triton.jit(do_not_specialize=["first"], do_not_specialize_on_alignment=["out"])
def crop_resize(
    out, base, jobs, taps, table, first,
    CHANNELS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    RESIZE: tl.constexpr,
    PAD: tl.constexpr, ERASES: tl.constexpr, NOISY: tl.constexpr, ENTRIES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Crop, resize, pad, flip, convert and erase a tile of ROWS by COLUMNS pixels.

    Each value is one of its channel's ENTRIES in `table`: that of a level, of the fill, or of an erased pixel.
    """
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tiles: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS * across
    sample, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    job = jobs + (first + sample) * (_ERASES + ERASES * _ERASE)
    image, plane, stride = base + tl.load(job), tl.load(job + 1), tl.load(job + 2)
    out += sample.to(tl.int64) * (CHANNELS * HEIGHT * WIDTH)
    lane = tl.expand_dims(tl.arange(0, COLUMNS), 1 - _WARP_AXIS)
    y = tl.expand_dims(tile // across * ROWS + tl.arange(0, ROWS), _WARP_AXIS)
    # Whatever lies beyond the window still shows a real pixel, so that no load needs a mask.
    top, in_rows = _shown(job + _DOWN, y, HEIGHT, PAD)
    if RESIZE:
        down, along = taps + tl.load(job + _TAPS), taps + tl.load(job + _TAPS + 2)
        height, row_taps = _number(job + _DOWN), _number(job + _TAPS + 1)
        width, column_taps = _number(job + _ACROSS), _number(job + _TAPS + 3)
        rows = image + tl.load(down + top) * stride
    else:
        rows = image + top * stride

    for turn in range(CHANNELS):  # Either way, a warp writes values that are neighbours.
        if CHANNELS_LAST:
            column = (tile % across * CHANNELS + turn) * COLUMNS + lane
            channel, x = column % CHANNELS, column // CHANNELS
            written = out + (y * (WIDTH * CHANNELS) + column)
        else:
            channel, x = turn, tile % across * COLUMNS + lane
            written = out + ((channel * HEIGHT + y) * WIDTH + x)
        left, in_columns = _shown(job + _ACROSS, x, WIDTH, PAD)
        if RESIZE:
            corner = rows + (channel * plane + tl.load(along + left))
            if _number(job + _TAPS + 4) != 0:
                entry = _blend(corner, down + top, height, row_taps, stride, along + left, width, column_taps, 1)
            else:
                entry = _blend(corner, along + left, width, column_taps, 1, down + top, height, row_taps, stride)
        else:
            entry = tl.load(rows + (channel * plane + left)).to(tl.int32)
        if PAD == _CONSTANT:
            entry = tl.where(in_rows & in_columns, entry, _FILL)
        for erase in tl.static_range(ERASES):
            entry = _erased(entry, job + _ERASES + erase * _ERASE, channel, y, x, NOISY)
        tl.store(written, tl.load(table + channel * ENTRIES + entry), mask=(y < HEIGHT) & (x < WIDTH))
