import ctypes
import mmap
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cachecomp.kernels.cpu import convert
from cachecomp.kernels.cpu import gather as kernels
from cachecomp.kernels.cpu.gather import gather
from cachecomp.kernels.ops import Conversion, CropResize, Rows

MEAN, STD = (0.485, 0.456, 0.406, 0.5), (0.229, 0.224, 0.225, 0.5)
FILL = (7, 130, 255, 41)
mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def fenced(array, at_end):
    """A copy that touches an unreadable page at one end."""
    inner = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for page in (0, mmap.PAGESIZE + inner):
        assert mprotect(memory.ctypes.data + page, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (inner - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def rows_of(arrays, shapes=None):
    shapes = np.array(shapes or [array.shape for array in arrays]).reshape(-1, 3)
    return Rows(np.array([array.ctypes.data for array in arrays], np.uint64), shapes, arrays)


def noise(shape, seed=0):
    rng = np.random.default_rng(seed)
    return rng.integers(0, 256, shape, np.uint8) if seed % 2 else rng.integers(0, 2, shape, np.uint8) * 255


def conversion_of(dtype, channels=3, divide=True, mean=MEAN, std=STD):
    mean, std, levels = torch.tensor(mean[:channels]), torch.tensor(std[:channels]), torch.arange(256.0)
    wide = ((levels / 255 if divide else levels * (1 / 255)) - mean[:, None]) / std[:, None]
    table = wide.to(getattr(torch, dtype))
    table = table.view(torch.uint16) if table.itemsize == 2 else table
    return Conversion(table.numpy(), dtype, wide.numpy(), divide, 1 / 255, mean.numpy(), std.numpy())


def crop_resize_of(samples, **options):
    box, size, window, flip = (np.array(part) for part in zip(*samples, strict=True))
    return CropResize(box, size, window, flip, fill=FILL, **options)


def reference(image, crop_resize, i):
    (top, left, height, width), size, (y, x, rows, columns) = (
        crop_resize.box[i].tolist(),
        crop_resize.size[i],
        crop_resize.window[i],
    )
    pads = [(max(0, -y), max(0, y + rows - size[0])), (max(0, -x), max(0, x + columns - size[1]))]
    planes = []
    for plane, fill in zip(image, FILL, strict=False):
        box = Image.fromarray(plane).crop((left, top, left + width, top + height))
        resized = np.asarray(box.resize(size[::-1].tolist(), Image.Resampling[crop_resize.filter.upper()]))
        options = {"constant_values": fill} if crop_resize.pad_mode == "constant" else {}
        planes.append(np.pad(resized, pads, crop_resize.pad_mode, **options)[max(y, 0) :, max(x, 0) :][:rows, :columns])
    return np.flip(np.stack(planes), [axis + 1 for axis in range(2) if crop_resize.flip[i, axis]])


def check(images, crop_resize, conversion=None, channels_last=False, tolerance=0):
    expected = [image if crop_resize is None else reference(image, crop_resize, i) for i, image in enumerate(images)]
    shapes = [image.shape for image in expected]
    if conversion:
        expected = [np.take_along_axis(conversion.table[:, None], image.astype(int), 2) for image in expected]
    if channels_last:
        expected = [image.transpose(1, 2, 0) for image in expected]
    for at_end in (False, True):
        results = [fenced(np.full(image.shape, 99, image.dtype), at_end) for image in expected]
        sources = rows_of([fenced(image, at_end) for image in images])
        gather(sources, crop_resize, rows_of(results, shapes), conversion, channels_last)
        for result, wanted in zip(results, expected, strict=True):
            if tolerance:
                assert np.abs(result.astype(int) - wanted).max() <= tolerance
            else:
                assert result.tobytes() == wanted.tobytes()


@st.composite
def batches(draw, resize):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    channels, images, samples = draw(st.integers(1, 4)), [], []

    def sides():
        return rng.integers(1, rng.choice([4, 40, 140], 2))

    for _ in range(4):
        box = sides()
        size = np.where(resize & (rng.random(2) < 0.8), sides(), box)
        corner, margin = rng.integers(0, 5, (2, 2)) * rng.integers(0, 2)
        images.append(noise((channels, *(corner + box + margin)), rng.integers(100)))
        window = [(0, 0, *size), (*rng.integers(-9, size), *sides()), (*rng.integers(-150, 150, 2), *sides())]
        samples.append(((*corner, *box), size, window[rng.integers(3)], rng.random(2) < 0.4))
    return images, samples


pad_modes = st.sampled_from(["constant", "edge", "reflect", "symmetric"])


@given(batches(resize=False), pad_modes, st.booleans())
def test_crops_pads_and_flips_are_numpys(batch, pad_mode, channels_last):
    check(batch[0], crop_resize_of(batch[1], pad_mode=pad_mode), channels_last=channels_last)


@settings(max_examples=150)
@given(batches(resize=True), pad_modes, st.sampled_from(["nearest", "bilinear", "bicubic"]), st.booleans())
def test_resizing_is_pillows(batch, pad_mode, filter, exact):
    crop_resize = crop_resize_of(batch[1], pad_mode=pad_mode, filter=filter, exact=exact)
    check(batch[0], crop_resize, tolerance=0 if exact or filter == "nearest" else 2)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    ("shape", "size"),
    [((3000, 9), (50, 40)), ((9, 3000), (40, 50)), ((600, 600), (1, 1)), ((1, 1), (300, 300)), ((770, 760), (65, 65))],
)
def test_extreme_scales_are_pillows(shape, size, exact):
    crop_resize = crop_resize_of([((0, 0, *shape), size, (0, 0, *size), (False, False))] * 2, exact=exact)
    check([noise((1, *shape), seed) for seed in range(2)], crop_resize, tolerance=0 if exact else 2)


def test_inexact_resizing_keeps_flat_colours():
    images = [np.full((1, 90, 333), level, np.uint8) for level in (0, 1, 128, 254, 255)]
    check(images, crop_resize_of([((0, 0, 90, 333), (120, 31), (0, 0, 120, 31), (False, False))] * 5))


@pytest.mark.parametrize("filter", ["bilinear", "bicubic"])
@pytest.mark.parametrize("side", [64, 224, 390])
def test_inexact_resizing_keeps_the_brightness(filter, side):
    crop_resize = crop_resize_of([((0, 0, 300, 300), (side, side), (0, 0, side, side), (False, False))], filter=filter)
    image, result = noise((1, 300, 300), 1), np.zeros((1, side, side), np.uint8)
    gather(rows_of([image]), crop_resize, rows_of([result]))
    assert abs(result.mean() - reference(image, crop_resize, 0).mean()) < 0.05


def test_a_window_wider_than_a_band():
    check([noise((2, 3, 5000))], crop_resize_of([((0, 0, 3, 5000), (3, 5000), (-1, -7, 5, 5100), (True, True))]))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("dtype", "channels_last"),
    [("float32", False), ("float32", True), ("float16", True), ("bfloat16", True), ("float64", False), (None, False)],
)
def test_conversion_gives_the_tables_bits(dtype, channels_last, stream, monkeypatch):
    monkeypatch.setattr(kernels, "_STREAM_FROM", 0 if stream else 1 << 40)
    for channels in (1, 2, 3, 4):
        images = [noise((channels, *shape), 1) for shape in [(1, 1), (5, 13), (32, 32), (67, 101)]]
        for options in ({}, {"divide": False}, {"mean": (0.0,) * 4, "std": (1.0,) * 4}):
            check(images, None, dtype and conversion_of(dtype, channels, **options), channels_last)


def test_conversion_follows_a_crop_and_resize():
    crop_resize = crop_resize_of([((3, 4, 90, 80), (90, 80), (-4, 2, 96, 96), (False, True))])
    check([noise((3, 100, 100), 1)], crop_resize, conversion_of("float32"))


def test_a_table_that_no_formula_gives_is_looked_up():
    conversion = conversion_of("float32")
    conversion.table[2, 200] = np.nextafter(conversion.table[2, 200], np.float32(9))
    check([noise((3, 64, 64), 1)], None, conversion)


@pytest.mark.skipif(not convert._has_half_floats(), reason="needs a CPU with half floats and fused multiply-add")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_imagenets_normalisation_is_computed(dtype):
    assert convert.formula_for(conversion_of(dtype), True)[0] != convert._LOOK_UP


@pytest.mark.parametrize(
    ("box", "size", "window", "cause"),
    [
        ((0, 0, 9, 8), (8, 8), (0, 0, 8, 8), "box is not inside"),
        ((0, -1, 8, 8), (8, 8), (0, 0, 8, 8), "box is not inside"),
        ((2**63 - 1, 0, 8, 8), (8, 8), (0, 0, 8, 8), "box is not inside"),
        ((0, 0, 0, 8), (8, 8), (0, 0, 8, 8), "sides must be"),
        ((0, 0, 8, 8), (8, 2**40), (0, 0, 8, 8), "sides must be"),
        ((0, 0, 8, 8), (8, 8), (2**62, 0, 8, 8), "sides must be"),
        ((0, 0, 8, 8), (8, 8), (0, 0, 8, 9), "another shape"),
    ],
)
def test_bad_geometry_is_refused_before_any_write(box, size, window, cause):
    good = ((0, 0, 8, 8), (8, 8), (0, 0, 8, 8), (False, False))
    out = np.zeros((2, 3, 8, 8), np.uint8)
    with pytest.raises(ValueError, match=f"sample 1.*{cause}"):
        gather(
            rows_of([noise((3, 8, 8))] * 2), crop_resize_of([good, (box, size, window, good[3])]), rows_of(list(out))
        )
    assert not out.any()


def test_arguments_that_do_not_fit_are_refused():
    grey, five = rows_of([noise((1, 8, 8))]), rows_of([noise((5, 8, 8))])
    with pytest.raises(ValueError, match="channels"):
        gather(grey, None, grey, conversion_of("float32"))
    with pytest.raises(ValueError, match="channels"):
        gather(five, None, five)
    with pytest.raises(ValueError, match="for 1 images"):
        gather(grey, None, rows_of([]))


def test_a_cpu_without_extensions_gives_the_same():
    chosen = "test_resizing_is_pillows or (tables_bits and float16)"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", chosen]
    done = subprocess.run(command, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
