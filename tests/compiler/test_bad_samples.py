import errno
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps
from torch.utils import data
from torchvision.datasets import ImageFolder

import cachecomp
from tests.support import EVAL, assert_same, assert_serves, manifest_of


@pytest.fixture
def broken(root):
    (root / "cat/00003.jpg").write_bytes((root / "cat/00003.jpg").read_bytes()[:900])
    (root / "eel/00002.jpg").write_bytes(b"")
    return root


@pytest.mark.parametrize("loader", [{}, {"loader": Image.open}], ids=["default", "own"])
def test_bad_files_fail_by_name_or_are_skipped_and_recorded(broken, tmp_path, loader, capsys):
    dataset, output = ImageFolder(broken, EVAL, **loader), tmp_path / "cache"
    with pytest.raises(cachecomp.CacheError, match=r"cat/00003\.jpg.*on_error"):
        cachecomp.build(dataset, output, workers=1)
    cache = cachecomp.build(dataset, output, on_error="skip")
    kept = [row for row in range(60) if row not in (1, 40)]
    assert cache.source_indices.tolist() == kept
    assert_serves(cache, data.Subset(dataset, kept))
    assert list(zip(cache.paths, cache.targets, strict=True)) == [dataset.samples[row] for row in kept]
    assert [each["name"] for each in manifest_of(output)["skipped"]] == [dataset.samples[row][0] for row in (1, 40)]
    assert "skipped 2 samples" in capsys.readouterr().err
    with pytest.raises(cachecomp.CacheError, match=r"00003\.jpg|00002\.jpg"):
        cachecomp.build(dataset, output)


def test_a_skipped_file_is_tried_again_only_once_it_changes(broken, tmp_path, decoded):
    def build():
        decoded()
        return len(cachecomp.build(ImageFolder(broken, EVAL), tmp_path / "cache", on_error="skip")), decoded()

    build()
    assert build() == (58, [])
    Image.new("RGB", (30, 30)).save(broken / "eel/00002.jpg")
    assert build() == (59, ["00002.jpg"])


def test_io_errors_and_faulty_steps_are_never_skipped(root, tmp_path):
    def flaky(path):
        if path.endswith("00004.jpg"):
            raise OSError(errno.EIO, "Input/output error")
        return Image.open(path)

    with pytest.raises(cachecomp.CacheError, match=r"00004\.jpg.*Input/output"):
        cachecomp.build(ImageFolder(root, loader=flaky), tmp_path / "a", on_error="skip")
    with pytest.raises(cachecomp.CacheError, match=r"cached step failed.*ZeroDivision"):
        cachecomp.build(ImageFolder(root, cachecomp.cached(lambda image: 1 / 0)), tmp_path / "b", on_error="skip")
    dataset = ImageFolder(root)
    (root / "dog/00004.jpg").unlink()
    with pytest.raises(cachecomp.CacheError, match=r"00004\.jpg: No such file"):
        cachecomp.build(dataset, tmp_path / "c", on_error="skip")


def test_skipping_everything_is_an_error(root, tmp_path):
    for path in root.rglob("*.jpg"):
        path.write_text(path.name)
    with pytest.raises(cachecomp.CacheError, match="Every sample was skipped"):
        cachecomp.build(ImageFolder(root), tmp_path / "cache", on_error="skip")


def test_what_was_sized_for_the_source_is_refused(broken, tmp_path):
    source = ImageFolder(broken, EVAL)
    cache = cachecomp.build(source, tmp_path / "cache", on_error="skip")
    samplers = [
        data.WeightedRandomSampler([1.0] * 60, 5),
        data.RandomSampler(source),
        data.DistributedSampler(source, 2, 0),
    ]
    for sampler in [*samplers, data.SubsetRandomSampler(range(50, 60)), [59]]:
        with pytest.raises(cachecomp.CacheError, match=r"made for 60 samples.*source_indices"):
            cachecomp.DataLoader(cache, sampler=sampler)
    with pytest.raises(cachecomp.CacheError, match="Subset"):
        cachecomp.DataLoader(data.Subset(cache, range(30, 60)))
    assert len(list(cachecomp.DataLoader(cache, sampler=data.WeightedRandomSampler([1.0] * 58, 60)))) == 60


def test_pillows_limit_on_pixels_is_a_named_refusal(root, tmp_path, monkeypatch):
    Image.new("RGB", (200, 200)).save(root / "dog/vast.jpg")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 5000)
    with pytest.raises(cachecomp.CacheError, match=r"vast\.jpg.*pixels"):
        cachecomp.build(ImageFolder(root), tmp_path / "cache")


def is_deep(path):
    return Image.open(path).mode[0] in "IF"


def test_odd_images_come_out_as_imagefolder_gives_them(real_images, tmp_path, capsys):
    shutil.copytree(real_images / "odd-images", root := tmp_path / "odd", copy_function=shutil.copyfile)
    root.joinpath("formats").chmod(0o755)
    shutil.copyfile(root / "pngsuite/basn6a08.png", root / "formats/really_a_png.JPEG")
    for transform in (None, EVAL):
        dataset = ImageFolder(root, transform, is_valid_file=lambda path: not is_deep(path))
        assert_serves(cachecomp.build(dataset, tmp_path / "cache"), dataset, None)
    assert "EXIF rotation is ignored, as in torchvision, on 2 images" in capsys.readouterr().err
    with pytest.raises(cachecomp.CacheError, match=r"16.*\.(png|tif).*mode"):
        cachecomp.build(ImageFolder(root), tmp_path / "deep", workers=1)
    shallow = ImageFolder(root, is_valid_file=lambda path: not is_deep(path) and not path.endswith(".gif"))
    assert_serves(cachecomp.build(ImageFolder(root), tmp_path / "deep", on_error="skip"), shallow, None)


@pytest.mark.parametrize(
    ("names", "option", "expected"),
    [
        ("exif/*", "exif: true", lambda image: ImageOps.exif_transpose(image).convert("RGB")),
        ("exif/*", "mode: L", lambda image: image.convert("L")),
        ("formats/16bit*", "mode: I;16", lambda image: Image.fromarray(np.asarray(image).astype(np.uint16))),
        ("formats/16bit*", "mode: F", lambda image: Image.fromarray(np.asarray(image).astype(np.float32))),
    ],
)
def test_exif_and_mode(real_images, tmp_path, names, option, expected):
    (tmp_path / "in").mkdir()
    paths = [shutil.copy(path, tmp_path / "in") for path in sorted((real_images / "odd-images").glob(names))]
    (tmp_path / "recipe.yaml").write_text(f"output: out\nsplits:\n  all:\n    images: in\n    {option}\n")
    assert_same(list(cachecomp.build(tmp_path / "recipe.yaml")["all"]), [expected(Image.open(path)) for path in paths])
