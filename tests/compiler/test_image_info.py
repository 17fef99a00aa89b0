"""What a value holds besides its numbers is kept, or refused."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageOps
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import cachecomp
from cachecomp import cached
from tests.support import assert_same, assert_serves, make_folder, manifest_of, samples, save_image

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.fixture
def root(tmp_path):
    root = make_folder(tmp_path / "images", 20, ["a"], (12, 16))
    image = Image.fromarray(np.random.default_rng(0).integers(0, 2, (12, 16, 3), np.uint8) * 255)
    for orientation, suffix in ((6, "jpg"), (3, "png"), (8, "webp")):
        (exif := Image.Exif())[0x0112] = orientation
        image.save(root / f"a/turned.{suffix}", exif=exif, icc_profile=PROFILE, dpi=(300, 300))
    image.save(root / "a/keyed.png", transparency=(255, 0, 0))
    image.convert("P").save(root / "a/palette.png", transparency=0)
    image.save(root / "a/scan.tif", dpi=(72.5, 72.5))
    image.save(root / "a/noted.jpg", comment="hello", progressive=True)
    return root


def by_profile(image):
    if "icc_profile" not in image.info:
        return ImageOps.invert(image)
    return ImageCms.profileToProfile(image, io.BytesIO(image.info["icc_profile"]), io.BytesIO(PROFILE))


STEPS = [ImageOps.exif_transpose, by_profile, lambda image: image.convert("RGBA")]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("place", ["cached", "live", "after a stored step", "after a kernel", "given later"])
def test_steps_that_read_info_give_imagefolders_pixels(root, tmp_path, step, place):
    before = {"after a stored step": [T.CenterCrop(10)], "after a kernel": [T.RandomHorizontalFlip(1)]}.get(place, [])
    transform = T.Compose([*before, cached(step) if place == "cached" else step, T.ToTensor()])
    cachecomp.build(ImageFolder(root, T.ToTensor() if place == "given later" else transform), tmp_path / "cache")
    assert_serves(cachecomp.open(tmp_path / "cache", transform=transform), ImageFolder(root, transform), 1)


@pytest.mark.parametrize("format", ["npy", "zarr"])
@pytest.mark.parametrize("loader", [{}, {"loader": Image.open}], ids=["default", "own"])
def test_info_comes_back_whole_also_from_copied_rows(root, tmp_path, format, loader):
    (root / "a/palette.png").unlink()  # With `Image.open` its mode would differ from the others'.
    for _ in range(2):
        dataset = ImageFolder(root, **loader)
        cache = cachecomp.build(dataset, tmp_path / "cache", format=format)
        expected = [image.copy().info for image, _ in dataset]
        assert [image.info for image, _ in cache] == expected
        assert [image.info for image, _ in cache.__getitems__(range(len(cache)))] == expected
        save_image(root / "a/0.png", 0)


def test_images_without_info_store_none_until_one_has_some(tmp_path):
    root = make_folder(tmp_path / "images", 40, ["a"], suffix=".png")
    assert "image.info" not in manifest_of(cachecomp.build(ImageFolder(root), tmp_path / "cache").path)["extras"]
    Image.new("RGB", (4, 4)).save(root / "a/last.png", transparency=(0, 0, 0))
    infos = [image.info for image, _ in cachecomp.build(ImageFolder(root), tmp_path / "cache")]
    assert infos == [{}] * 40 + [{"transparency": (0, 0, 0)}]


def test_an_applied_orientation_is_not_applied_again(root, tmp_path):
    (tmp_path / "r.yaml").write_text("{output: cache, splits: {all: {images: images, exif: true}}}")
    cache = cachecomp.build(tmp_path / "r.yaml")["all"]
    assert_same(samples(cache.with_transform(ImageOps.exif_transpose)), samples(cache))
    assert cache[cache.paths.index(str(root / "a/turned.jpg"))].size == (12, 16)


def test_a_palette_keeps_its_alpha_and_info(tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 6, 4), np.uint8)).quantize(8)
    image.info["dpi"] = (72, 72)
    stored = cachecomp.build([image], tmp_path)[0]
    assert_same(stored.convert("RGBA"), image.convert("RGBA"))
    assert stored.info == image.info


class Placed(torch.Tensor):
    """As MONAI's MetaTensor: numbers, and where they lie."""


def placed():
    tensor = torch.zeros(2, 2).as_subclass(Placed)
    tensor.affine = torch.eye(4)
    return tensor


@pytest.mark.parametrize(
    ("dataset", "lost"),
    [
        ([{"image": placed()}], "affine"),
        (torch.utils.data.TensorDataset(placed()), "affine"),
        ([np.ma.masked_less(np.arange(3.0), 1)], "_"),
    ],
)
def test_a_subclass_with_state_is_refused(tmp_path, dataset, lost):
    with pytest.raises(cachecomp.CacheError, match=rf"would lose its attributes \({lost}.*Return"):
        cachecomp.build(dataset, tmp_path)


@pytest.mark.parametrize("before", [[], [T.RandomHorizontalFlip(1)]])
def test_a_live_step_sees_the_format_and_arrays_that_a_loader_left(tmp_path, before):
    def load(path):
        image = Image.open(path)
        image.info["box"] = np.arange(4, dtype=np.int16).reshape(2, 2)
        return image

    def describe(image):
        return str(image.format), image.info["box"], str(sorted(image.info))

    dataset = ImageFolder(
        make_folder(tmp_path / "images", 4, ["a"], (12, 16)), T.Compose([*before, describe]), None, load
    )
    assert_serves(cachecomp.build(dataset, tmp_path / "cache"), dataset)
