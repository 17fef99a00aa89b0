import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from cachecomp.kernels.cpu.resample import resize_window

sides = st.one_of(st.integers(1, 5), st.integers(1, 200))


@settings(max_examples=300)
@given(st.tuples(sides, sides, st.sampled_from([1, 3])), st.tuples(sides, sides), st.data())
def test_any_window_is_pillows(shape, size, data):
    filter = data.draw(st.sampled_from(["nearest", "bilinear", "bicubic"]))
    top, left = (data.draw(st.integers(0, side - 1)) for side in size)
    height, width = (size[0] - data.draw(st.integers(top, size[0] - 1)), size[1] - left)
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    image = Image.fromarray(pixels if shape[2] == 3 else pixels[..., 0])
    resized = np.atleast_3d(image.resize(size[::-1], Image.Resampling[filter.upper()])).transpose(2, 0, 1)
    result = resize_window(pixels, size, (top, left, height, width), filter)
    assert np.array_equal(result, resized[:, top : top + height, left : left + width])


def test_imagenet_is_torchvisions(real_images):
    for path in sorted((real_images / "imagenet").glob("*/*")):
        image = Image.open(path).convert("RGB")
        resized = transforms.Resize(256)(image)
        size = resized.size[::-1]
        window = (*(round((side - 224) / 2) for side in size), 224, 224)
        result = resize_window(np.asarray(image), size, window, "bilinear")
        assert np.array_equal(result.transpose(1, 2, 0), transforms.CenterCrop(224)(resized)), path


@pytest.mark.parametrize("window", [(-1, 0, 4, 4), (0, 5, 4, 4), (0, 0, 0, 4), (0, 0, 9, 4)])
def test_a_window_outside_the_image_is_refused(window):
    with pytest.raises(ValueError, match="not inside"):
        resize_window(np.zeros((16, 16, 3), np.uint8), (8, 8), window, "bilinear")


def test_deep_pixels_are_refused():
    with pytest.raises(ValueError, match="uint16"):
        resize_window(np.zeros((16, 16, 1), np.uint16), (8, 8), (0, 0, 8, 8), "bilinear")
