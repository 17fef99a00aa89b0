import io
import itertools
import subprocess
import sys
import warnings

import numpy as np
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps
from torchvision.datasets.folder import pil_loader

from cachecomp.errors import BadSample, CacheError
from cachecomp.sources.images.decode import decode
from cachecomp.sources.images.jpeg import decode_common_jpeg


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def saved(pixels, format="JPEG", mode=None, **options):
    file, image = io.BytesIO(), Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(file, format, **options)
    return file.getvalue()


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def assert_as_pillow(data, mode="RGB"):
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = np.atleast_3d(Image.open(io.BytesIO(data)).convert(mode))
        except Exception:
            with pytest.raises(BadSample):
                decode(data, mode=mode)
        else:
            assert np.array_equal(decode(data, mode=mode).pixels, expected)


JPEGS = [
    saved(noise(19, 27, 3), mode=mode, **options)
    for mode, options in [
        ("RGB", {}),
        ("RGB", {"progressive": True}),
        ("RGB", {"keep_rgb": True}),
        ("RGB", {"restart_marker_blocks": 1, "subsampling": 1}),
        ("RGB", {"exif": oriented(6), "icc_profile": b"x" * 20, "comment": "hello"}),
        ("L", {}),
        ("L", {"progressive": True}),
        ("CMYK", {}),
    ]
] + [simplejpeg.encode_jpeg(noise(19, 27, 4), colorspace="CMYK")]


def test_real_files_are_torchvisions(real_images):
    paths = [*(real_images / "imagenet").glob("*/*"), *(real_images / "odd-images").glob("*/*")]
    assert len(paths) > 70
    for path in paths:
        with Image.open(path) as image:
            deep = np.array(image) if image.mode.startswith("I") else None
        if deep is not None and deep.max() > 255:
            with pytest.raises(CacheError, match=r'mode: "I;16".*loader=') as refusal:
                decode(path.read_bytes())
            assert isinstance(refusal.value, BadSample)
            for mode, dtype in [("I;16", np.uint16), ("F", np.float32)]:
                pixels = decode(path.read_bytes(), mode=mode).pixels
                assert pixels.dtype == dtype and np.array_equal(pixels, deep[..., None]), path
        else:
            assert np.array_equal(decode(path.read_bytes()).pixels, pil_loader(path)), path


@pytest.mark.parametrize("mode", ["L", "RGBA"])
def test_other_modes_are_pillows(real_images, mode):
    paths = [path for path in (real_images / "odd-images").glob("*/*") if "16" not in path.name]
    for data in JPEGS + [path.read_bytes() for path in paths]:
        assert_as_pillow(data, mode)


@pytest.mark.parametrize("subsampling", ["444", "422", "420", "440", "411", "Gray"])
def test_every_subsampling_and_tiny_size_is_pillows(subsampling):
    for shape in itertools.product([1, 2, 3, 4, 5, 8, 9, 17, 33], repeat=2):
        data = simplejpeg.encode_jpeg(noise(*shape, 3), colorsubsampling=subsampling)
        assert decode_common_jpeg(data, "RGB")
        assert_as_pillow(data)


@pytest.mark.parametrize("lenient", [False, True])
def test_truncated_files_fare_as_in_pillow(lenient, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    for data in [*JPEGS, saved(noise(19, 27, 3), "PNG")]:
        for end in [*range(0, len(data), 23), len(data) - 2, len(data) - 1]:
            assert_as_pillow(data[:end])
            assert_as_pillow(data[:end] + b"\xff\xd9")


@settings(max_examples=400)
@given(st.sampled_from(JPEGS), st.integers(0, 2**32))
def test_damaged_files_fare_as_in_pillow(data, seed):
    rng, damaged = np.random.default_rng(seed), bytearray(data)
    at = rng.integers(len(data))
    damaged[at : at + rng.integers(3)] = rng.bytes(rng.integers(3))
    assert_as_pillow(bytes(damaged))


@pytest.mark.parametrize(
    ("data", "cause"), [(b"", "empty"), (b"<html>", "not an image"), (JPEGS[0][:-40], "truncated")]
)
def test_a_bad_file_names_the_cause(data, cause):
    with pytest.raises(BadSample, match=cause):
        decode(data)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_the_pixel_limit_is_pillows(format, monkeypatch):
    data = saved(noise(20, 20, 3), format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 199)
    with pytest.raises(BadSample, match="MAX_IMAGE_PIXELS"):
        decode(data)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 200)
    with pytest.warns(Image.DecompressionBombWarning):
        decode(data)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    assert decode(data).pixels.shape == (20, 20, 3)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(9))
def test_orientation_is_reported_and_applied_on_request(format, orientation):
    data = saved(noise(9, 14, 3), format, exif=oriented(orientation))
    assert_as_pillow(data)
    upright = decode(data, exif=True)
    assert decode(data).rotated == upright.rotated == (orientation > 1)
    assert np.array_equal(upright.pixels, ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


def test_damaged_exif_spoils_nothing():
    data = saved(noise(9, 14, 3), exif=b"Exif\0\0nonsense")
    assert_as_pillow(data)
    assert not decode(data, exif=True).rotated


@pytest.mark.parametrize(
    ("values", "mode"), [(np.float32([[0.5, 1]]), "L"), (np.int32([[-1, 9]]), "RGB"), (np.int32([[70000, 0]]), "I;16")]
)
def test_deep_values_are_never_lost(values, mode):
    with pytest.raises(CacheError, match="mode: F"):
        decode(saved(values, "TIFF"), mode=mode)
    assert np.array_equal(decode(saved(values, "TIFF"), mode="F").pixels[..., 0], values)


def test_a_deep_file_that_fits_is_pillows():
    assert_as_pillow(saved(noise(5, 5).astype(np.uint16), "PNG"))


def test_deep_colour_is_not_passed_off_as_deep_grey(real_images):
    with pytest.raises(CacheError, match="only 8 bits"):
        decode((real_images / "odd-images/pngsuite/basn2c16.png").read_bytes(), mode="I;16")


@pytest.mark.parametrize("format", ["PNG", "WEBP", "GIF", "JPEG"])
def test_deep_modes_keep_the_levels_of_shallow_files(format):
    data = saved(noise(5, 5), format)
    assert np.array_equal(decode(data, mode="I;16").pixels, decode(data, mode="L").pixels)
    assert_as_pillow(data, "F")


def test_an_unknown_mode_is_refused():
    with pytest.raises(CacheError, match="Did you mean 'RGB'"):
        decode(JPEGS[0], mode="rgb")


def test_lack_of_memory_is_no_bad_sample(monkeypatch):
    def fail(*_):
        raise MemoryError

    data = saved(noise(5, 5), "PNG")
    monkeypatch.setattr(Image.core, "new", fail)
    with pytest.raises(MemoryError):
        decode(data)


def test_decoding_imports_neither_torch_nor_numba():
    code = "import sys, cachecomp.sources.images.decode; assert not {'torch', 'numba'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
