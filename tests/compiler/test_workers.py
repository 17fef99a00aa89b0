"""One worker, many, or a cluster's: all give the caller's bytes."""

import os
import warnings
from pathlib import Path

import loky
import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, PngImagePlugin
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import cachecomp
from cachecomp import cached
from cachecomp.compiler import task, toolchain
from tests.support import EVAL, assert_serves, make_folder


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    """A worker that was started beforehand, in a folder with other files of the same names."""
    folder = tmp_path_factory.mktemp("elsewhere")
    make_folder(folder / "images", 60, seed=1000)
    (folder / "gain.txt").write_text("9")
    with loky.ProcessPoolExecutor(1, initializer=os.chdir, initargs=[folder], env={"OWN_GAIN": "9"}) as pool:
        assert pool.submit(os.getcwd).result() == str(folder)
        yield pool
        assert pool.submit(os.getcwd).result() == str(folder)


@pytest.fixture
def build(elsewhere, root, tmp_path, monkeypatch, capsys):
    def build(dataset, by_worker=True, **options):
        cache = cachecomp.build(dataset, "cache", executor=elsewhere, **options)
        assert ("in this process" not in capsys.readouterr().err) == by_worker
        return cache

    monkeypatch.chdir(tmp_path)
    return build


def test_relative_paths_and_variables_are_the_callers(build, monkeypatch):
    def step(x):
        return x + int(Path("gain.txt").read_text()) + int(os.environ["OWN_GAIN"])

    Path("gain.txt").write_text("1"), monkeypatch.setenv("OWN_GAIN", "2")
    for dataset in (ImageFolder("images", EVAL), ImageFolder("images", T.Compose([T.PILToTensor(), cached(step)]))):
        assert_serves(build(dataset), dataset, None)


def test_a_variable_that_only_one_row_reads(build, monkeypatch):
    def load(path):
        return os.environ["OWN_GAIN"] if path.endswith("00022.jpg") else ""

    monkeypatch.setenv("OWN_GAIN", "2")
    dataset = ImageFolder("images", loader=load)
    assert_serves(build(dataset, by_worker=False), dataset)


def test_state_that_no_worker_is_given_has_the_caller_make_all_rows(build):
    layer = torch.nn.Linear(4, 4).requires_grad_(False)
    dataset = ImageFolder("images", T.Compose([T.CenterCrop(4), T.ToTensor(), cached(lambda x: layer(x).float())]))
    with torch.autocast("cpu"):
        assert_serves(build(dataset, by_worker=False), dataset, None)


def test_torchs_dtype_and_threads_are_the_callers(build):
    def standardize(x):
        return (x - x.mean())[:, :4, :4], torch.get_num_threads()

    dataset = ImageFolder("images", T.Compose([T.Resize((200, 200)), T.ToTensor(), cached(standardize)]))
    threads = torch.get_num_threads()
    try:
        torch.set_default_dtype(torch.float64), torch.set_num_threads(3)
        assert_serves(build(dataset), dataset, None)
    finally:
        torch.set_default_dtype(torch.float32), torch.set_num_threads(threads)


def test_pillows_limits_and_warnings_are_the_callers(build, monkeypatch):
    (text := PngImagePlugin.PngInfo()).add_text("note", "x" * 1_200_000, zip=True)
    Image.new("RGB", (8, 8)).save("images/dog/00001.png", pnginfo=text)
    Image.new("RGB", (60, 60)).save("images/dog/00002.png")
    (
        monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 10 << 20),
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 3000),
    )
    with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
        cache = build(dataset := ImageFolder("images"), on_error="skip")
    assert {path for path, _ in dataset.samples} - set(cache.paths) == {"images/dog/00002.png"}


def test_a_plugin_reaches_the_worker_and_does_not_stay(build, elsewhere, monkeypatch):
    class Plain(ImageFile.ImageFile):
        format = "OWN"

        def _open(self):
            self._size, self._mode = (2, 2), "L"
            self.tile = [ImageFile._Tile("raw", (0, 0, 2, 2), 3, "L")]

    Image.init()
    monkeypatch.setattr(Image, "ID", [*Image.ID, "OWN"])
    monkeypatch.setitem(Image.OPEN, "OWN", (Plain, lambda start: start.startswith(b"OWN")))
    Path("images/dog/00001.png").write_bytes(b"OWN1234")
    assert_serves(build(dataset := ImageFolder("images")), dataset, None)
    assert not elsewhere.submit(eval, "'OWN' in __import__('PIL.Image').Image.OPEN").result()


def test_a_patched_pillow_is_used_as_it_is(build, monkeypatch):
    def mirrored(*args, original=Image.open):
        return original(*args).transpose(Image.Transpose.FLIP_LEFT_RIGHT)

    monkeypatch.setattr(Image, "open", mirrored)
    assert_serves(build(dataset := ImageFolder("images", EVAL), by_worker=False), dataset)


def test_other_releases_on_a_worker_are_refused(build, monkeypatch):
    monkeypatch.setattr(toolchain, "package_versions", lambda packages: {"pillow": "1.0"})
    with pytest.raises(cachecomp.CacheError, match=r"worker has pillow \d+.*started with 1\.0"):
        build(ImageFolder("images"))


def test_a_resize_that_changed_is_left_to_the_library(root, tmp_path, monkeypatch):
    resize = T.functional.resize
    monkeypatch.setattr(T.functional, "resize", lambda *args: resize(*args).point(lambda level: level ^ 1))
    dataset = ImageFolder(root, EVAL)
    assert_serves(cachecomp.build(dataset, tmp_path / "cache"), dataset)


def test_a_decoder_that_changed_is_left_to_pillow(root, tmp_path, monkeypatch):
    import simplejpeg

    from cachecomp.sources.images import jpeg

    decode = simplejpeg.decode_jpeg
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda *args, **named: decode(*args, **named) ^ np.uint8(1))
    jpeg._agrees_with_pillow.cache_clear()
    try:
        assert_serves(cachecomp.build(dataset := ImageFolder(root, EVAL), tmp_path / "cache", workers=1), dataset)
    finally:
        jpeg._agrees_with_pillow.cache_clear()


def test_a_worker_that_only_decodes_and_resizes_does_not_import_torch(tmp_path):
    dataset = ImageFolder(make_folder(tmp_path / "images", 40), EVAL)
    with loky.ProcessPoolExecutor(1, initializer=task.follow_parent, initargs=[os.getpid()]) as pool:
        assert_serves(cachecomp.build(dataset, tmp_path / "cache", executor=pool), dataset)
        modules = pool.submit(eval, "list(__import__('sys').modules)", {}).result()
    assert "simplejpeg" in modules
    assert "torch" not in modules
