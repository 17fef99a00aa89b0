"""Building on caches that format version 1 wrote. The files under released/ are never written again."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import cachecomp
from tests.support import assert_serves, manifest_of, save_image, shards_of

RELEASED = Path(__file__).with_name("released")
CROP = T.Compose([T.CenterCrop(3), T.ToTensor()])


def write_images(root):
    """The source of the released caches."""
    for number in range(18):
        (root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3) + number
        Image.fromarray(pixels).save(root / "ab"[number % 2] / f"{number:02}.bmp")
    return root


def quarter_turn(image):
    return image.rotate(90)


OWN_STEP = T.Compose([cachecomp.cached(quarter_turn), T.ToTensor()])


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_images(Path("images"))


def test_rows_are_taken_over_until_a_step_needs_the_info_that_they_lack(images, decoded):
    output = Path(shutil.copytree(RELEASED / "1-folder", "cache"))
    before = [path.stat().st_ino for path in shards_of(output)]
    assert_serves(cachecomp.build(ImageFolder(images, CROP), output), ImageFolder(images, CROP))
    assert (manifest_of(output)["format_version"], decoded()) == (2, [])
    assert [path.stat().st_ino for path in shards_of(output)] == before
    save_image(images / "b/new.jpg", 0)
    assert_serves(cachecomp.build(ImageFolder(images, CROP), output), ImageFolder(images, CROP))
    assert decoded() == ["new.jpg"]
    reads_info = ImageFolder(images, T.Compose([T.CenterCrop(3), ImageOps.exif_transpose, lambda image: image.info]))
    assert_serves(cachecomp.build(reads_info, output), reads_info, None)
    assert len(decoded()) == 19


def test_rows_of_a_step_whose_reads_were_not_recorded_are_made_again(images, decoded):
    output = shutil.copytree(RELEASED / "1-own-step", "cache")
    assert_serves(cachecomp.build(ImageFolder(images, OWN_STEP), output), ImageFolder(images, OWN_STEP))
    assert len(decoded()) == 18


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the cache holds a digest of Python 3.11's bytecode")
def test_a_cached_step_is_still_recognised(images):
    assert_serves(cachecomp.open(RELEASED / "1-own-step", transform=OWN_STEP), ImageFolder(images, OWN_STEP))
