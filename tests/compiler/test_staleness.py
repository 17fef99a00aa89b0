"""Whatever a cached step or a loader can reach, a change to it must reach the cache."""

import functools
import glob
import importlib
import json
import multiprocessing
import os
import posix
import shutil
import sqlite3
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import GifImagePlugin, Image, ImageFile, PngImagePlugin
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import cachecomp
from cachecomp import cached
from cachecomp.compiler import spot_check
from tests.support import EVAL, assert_serves, flip_a_bit, make_folder, manifest_of, save_image, shards_of


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_folder(tmp_path / "images", 20, size=(8, 8), suffix=".png")


@pytest.fixture
def no_spot_check(monkeypatch):
    """So that a change has to be noticed by itself."""
    monkeypatch.setattr(spot_check, "choose", lambda candidates: iter(()))


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """A function that writes a module of the user's own, and imports it anew."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    before = set(sys.modules)

    def write(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        return importlib.reload(sys.modules[name]) if name in sys.modules else importlib.import_module(name)

    yield write
    for name in set(sys.modules) - before:
        if str(getattr(sys.modules[name], "__file__", None)).startswith(str(tmp_path)):
            del sys.modules[name]


def build(dataset, **options):
    """Builds and checks the cache, and returns the name of its generation."""
    assert_serves(cache := cachecomp.build(dataset, "cache", **options), dataset, None)
    return manifest_of(cache.path)["generation"]


def assert_noticed(dataset, change, **options):
    first = build(dataset, **options)
    assert build(dataset, **options) == first
    change()
    second = build(dataset, **options)
    assert first != second == build(dataset, **options)


def with_step(root, step):
    return ImageFolder(root, T.Compose([T.PILToTensor(), cached(step)]))


@pytest.mark.usefixtures("no_spot_check")
@pytest.mark.parametrize(
    "body",
    [
        "return x + read(settings)",
        "return x + getattr(settings, NAME)",
        "return x + vars(settings)[NAME]",
        "return x + settings.__dict__[NAME]",
        "return x + sum(each.GAIN for each in [settings])",
        "import settings as late; return x + late.GAIN",
        "from settings import GAIN; return x + GAIN",
        "return x + importlib.import_module('settings').GAIN",
        "return x + sys.modules['settings'].GAIN",
        "return x + globals()['settings'].GAIN",
        "return x + eval('settings.' + NAME)",
    ],
)
def test_a_module_that_is_passed_on_or_searched(root, modules, body):
    settings = modules("settings", "GAIN = 1")
    source = f"import importlib, sys, settings\nNAME = 'GAIN'\ndef read(c): return c.GAIN\ndef step(x):\n    {body}"
    assert_noticed(with_step(root, modules("own_step", source).step), lambda: setattr(settings, "GAIN", 2))


def test_an_edit_that_a_step_cannot_reach_redoes_nothing(root, modules):
    modules("settings", "GAIN = 1\nOTHER = 1")
    dataset = with_step(root, modules("own_step", "import settings\ndef step(x): return x + settings.GAIN").step)
    first = build(dataset)
    modules("settings", "GAIN = 1\nOTHER = 2")
    assert build(dataset) == first


@pytest.mark.usefixtures("no_spot_check")
@pytest.mark.parametrize("change", ["version", "version of a requirement", "source"])
def test_an_installed_package(root, tmp_path, monkeypatch, modules, change):
    def install(distribution, version, package, requires=""):
        (info := site / f"{distribution}.dist-info").mkdir(parents=True, exist_ok=True)
        (info / "METADATA").write_text(f"Name: {distribution}\nVersion: {version}\n{requires}")
        (info / "top_level.txt").write_text(package)

    site = tmp_path / "site-packages"
    install("Own_Tools", "1.0", "owntools", "Requires-Dist: own-base>=1\n")
    install("own_base", "1.0", "ownbase")
    (site / "owntools.py").write_text("def lighten(x): return x + 1")
    monkeypatch.syspath_prepend(site)
    changes = {
        "version": lambda: install("Own_Tools", "1.1", "owntools", "Requires-Dist: own-base>=1\n"),
        "version of a requirement": lambda: install("own_base", "1.1", "ownbase"),
        "source": lambda: (site / "owntools.py").write_text("def lighten(x): return 1 + x"),
    }
    assert_noticed(with_step(root, importlib.import_module("owntools").lighten), changes[change])


@functools.cache
def memoised_gain():
    return int(Path("gain.txt").read_text())


def in_a_pool():
    with ThreadPoolExecutor(1) as pool:
        return int(pool.submit(Path("gain.txt").read_text).result())


READS = {
    "open": lambda x: x + int(Path("gain.txt").read_text()),
    "numpy": lambda x: x + int(np.loadtxt("gain.txt")),
    "memoised": lambda x: x + memoised_gain(),
    "exists": lambda x: x + os.path.exists("more/flag"),
    "a glob": lambda x: x + len(glob.glob("more/flag")),
    "access": lambda x: x + os.access("more/flag", os.R_OK),
    "a database": lambda x: x + sqlite3.connect("gain.db").execute("pragma user_version").fetchone()[0],
    "in a pool": lambda x: x + in_a_pool(),
    "a package's data": lambda x: x + int(Path("site-packages/gain.txt").resolve().read_text()),
    "a package's setting": lambda x: x + np.OWN_GAIN,
    "all variables": lambda x: x + int(dict.fromkeys(os.environ, 1).get("OWN_OFFSET", 0)),
    "a listing": lambda x: x + len(list(Path("more").glob("*"))),
    "a variable": lambda x: x + int(os.environ["OWN_GAIN"]),
    "an unset variable": lambda x: x + int(os.getenv("OWN_OFFSET", "0")),
}


@pytest.mark.usefixtures("no_spot_check")
@pytest.mark.parametrize("read", READS)
def test_what_a_step_reads(root, monkeypatch, read):
    def set_gain(gain):
        for folder in (".", "site-packages"):
            Path(folder, "gain.txt").write_text(str(gain))
        monkeypatch.setenv("OWN_GAIN", str(gain)), monkeypatch.setattr(np, "OWN_GAIN", gain, raising=False)
        sqlite3.connect("gain.db").execute(f"pragma user_version={gain}").connection.close()

    def change():
        set_gain(2), Path("more/flag").touch(), monkeypatch.setenv("OWN_OFFSET", "2")

    Path("more").mkdir(), Path("site-packages").mkdir(), set_gain(1)
    dataset = with_step(root, READS[read])
    dataset[0]  # As users do; a memo is then filled before the build.
    stat = os.stat
    assert_noticed(dataset, change)
    assert os.stat is stat


@pytest.mark.usefixtures("no_spot_check")
def test_what_a_step_on_a_streamed_column_reads(root):
    Path("gain.txt").write_text("1")
    for gain in (1, 2):
        Path("gain.txt").write_text(str(gain))
        cache = cachecomp.build(torch.utils.data.TensorDataset(torch.zeros(5)), "c", transform=cached(READS["open"]))
        assert cache[:][0].tolist() == [gain] * 5


@functools.singledispatch
def dispatched(x):
    return x + 1


def test_code_that_holds_more_than_python_is_up_to_date_or_says_why(root, capsys):
    def with_profile(image):
        image.info["icc_profile"] = str(time.time_ns()).encode()  # As a new sRGB profile has.
        return image

    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(torch.nn.Conv2d(3, 1, 1).requires_grad_(False))
    dataset = ImageFolder(root, T.Compose([cached(with_profile), T.ToTensor(), cached(dispatched), cached(scripted)]))
    assert_noticed(dataset, lambda: scripted.bias.add_(1))
    dataset = ImageFolder(root, cached(with_profile))
    assert build(dataset) == build(dataset)
    hidden = (number for number in range(3))
    dataset = with_step(root, lambda x: hidden and x)
    assert build(dataset) != build(dataset)
    assert "cannot be looked into and so is run again each time (it holds a generator)" in capsys.readouterr().err


def test_the_value_of_a_variable_is_not_written(root, monkeypatch):
    monkeypatch.setenv("OWN_TOKEN", "hunter2-secret")
    build(with_step(root, lambda x: x + len(os.environ["OWN_TOKEN"])))
    assert not any(b"hunter2" in path.read_bytes() for path in Path("cache").rglob("*") if path.is_file())


def with_sidecar(path):
    sidecar = Path(path).with_suffix(".json")
    return json.loads(sidecar.read_text()) if sidecar.exists() else 0


@pytest.mark.usefixtures("no_spot_check")
@pytest.mark.parametrize("format", ["npy", "zarr"])
def test_a_file_beside_one_row(root, format):
    dataset, sidecar = ImageFolder(root, loader=with_sidecar), root / "dog/00013.json"
    assert_noticed(dataset, lambda: sidecar.write_text("1"), format=format)
    save_image(root / "cat/new.png", 0)  # What the kept rows read must outlast a build that does not make them.
    assert_noticed(dataset := ImageFolder(root, loader=with_sidecar), lambda: sidecar.write_text("2"), format=format)
    shutil.copytree(root, "copy")
    Path("copy/dog/00013.json").write_text("3")
    assert build(ImageFolder("copy", loader=with_sidecar), format=format)


def test_a_steps_own_logs_and_temporary_files_are_no_change(root):
    def step(image):
        with open("calls.log", "a") as log, tempfile.TemporaryDirectory() as folder:
            log.write("called\n")
            warnings.warn("This makes Python read the script.", stacklevel=1)
            image.save(f"{folder}/image.png")
            return Image.open(f"{folder}/image.png").convert("L")

    dataset = ImageFolder(root, cached(step))
    with pytest.warns(UserWarning, match="script"):
        assert build(dataset) == build(dataset)


@pytest.mark.usefixtures("no_spot_check")
def test_a_killed_build_does_not_resume_from_other_reads(root):
    def step(x):
        if x.equal(last) and posix.access("fail", os.F_OK):
            raise KeyboardInterrupt
        return READS["open"](x)

    last = ImageFolder(root, T.PILToTensor())[17][0]
    Path("gain.txt").write_text("1"), Path("fail").touch()
    with pytest.raises(KeyboardInterrupt):
        build(with_step(root, step), workers=1)
    assert list(Path("cache").glob(".cachecomp/staging/*/group.msgpack"))
    Path("gain.txt").write_text("2"), Path("fail").unlink()
    assert build(with_step(root, step), workers=1)


@pytest.mark.usefixtures("no_spot_check")
def test_pillows_switches_and_plugins(root, monkeypatch):
    class Darker(PngImagePlugin.PngImageFile):
        def load_end(self):
            super().load_end()
            self.im = self.im.point(list(range(128)) * 6, None)

    dataset = ImageFolder(root, EVAL)
    always = GifImagePlugin.LoadingStrategy.RGB_ALWAYS
    assert_noticed(dataset, lambda: monkeypatch.setattr(GifImagePlugin, "LOADING_STRATEGY", always))
    assert_noticed(dataset, lambda: monkeypatch.setitem(Image.OPEN, "PNG", (Darker, Image.OPEN["PNG"][1])))


@pytest.mark.usefixtures("no_spot_check")
def test_a_patch_to_pillow(root, monkeypatch):
    def turn_by(angle, convert=Image.Image.convert):
        monkeypatch.setattr(Image.Image, "convert", lambda *args: convert(*args).rotate(angle))

    turn_by(0)
    assert_noticed(ImageFolder(root), lambda: turn_by(90))


@pytest.mark.usefixtures("no_spot_check")
def test_skipping_follows_pillows_limits(root, monkeypatch, decoded):
    def length():
        return len(cachecomp.build(ImageFolder(root), "cache", on_error="skip", workers=1))

    (text := PngImagePlugin.PngInfo()).add_text("note", "x" * 1_200_000, zip=True)
    Image.new("RGB", (8, 8)).save(root / "cat/noted.png", pnginfo=text)
    save_image(cut := root / "dog/cut.png", 0, (40, 40))
    cut.write_bytes(cut.read_bytes()[:-900])
    assert length() == 20
    decoded()
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 10 << 20)
    assert length() == 21
    assert decoded() == ["noted.png"]
    for lenient in (True, False):
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
        assert length() == 21 + lenient


def hidden():
    """Reads a file natively, by a name that no string holds."""
    return torch.from_file("neddih"[::-1], size=20, dtype=torch.uint8).tolist()


class Rows:
    """Its data is out of any sight but that of making a row again."""

    def __init__(self, shift=0):
        self.shift = shift

    def __len__(self):
        return 20

    def __getitem__(self, index):
        value = hidden()[index]
        return 100 // value + self.shift


class RowStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(hidden())


def test_a_skipped_sample_of_a_dataset_with_a_version_is_tried_again(root):
    for first, length in ((0, 19), (0, 19), (1, 20)):
        Path("hidden").write_bytes(bytes([first] + [1] * 19))
        assert len(cachecomp.build(Rows(), "cache", version=1, on_error="skip")) == length


@pytest.mark.parametrize("dataset", [Rows(), RowStream()], ids=["map-style", "iterable"])
def test_rows_that_come_out_otherwise_are_all_made_again(root, dataset, capsys):
    for value in (1, 2):
        Path("hidden").write_bytes(bytes([value] * 20))
        assert (
            list(cachecomp.build(dataset, "cache", version=1))
            == [value if type(dataset) is RowStream else 100 // value] * 20
        )
    assert "made again to check it (sample" in capsys.readouterr().err


def test_a_read_that_python_cannot_see_is_caught_by_the_rows(root):
    def step(x):
        return x + torch.from_file("gain", size=1, dtype=torch.uint8)

    Path("gain").write_bytes(b"\1")
    assert_noticed(with_step(root, step), lambda: Path("gain").write_bytes(b"\2"))


def test_a_dataset_with_a_version_needs_no_source_once_it_is_built(root):
    Path("hidden").write_bytes(bytes([1] * 20))
    cachecomp.build(Rows(), "cache", version=1)
    Path("hidden").unlink()
    assert list(cachecomp.build(Rows(), "cache", version=1)) == [100] * 20


def test_rot_that_a_remade_row_shows_redoes_only_its_shard(root, monkeypatch, decoded):
    dataset = ImageFolder(root)
    build(dataset), decoded()
    flip_a_bit(shards_of(Path("cache"))[1])
    monkeypatch.setattr(spot_check, "choose", lambda candidates: candidates[16:].tolist())
    build(dataset)
    assert len(decoded()) == 4


class Share(Rows):
    def __getitem__(self, index):
        time.sleep(0.02)
        return index + self.shift + int(os.environ["OWN_RANK"])


@pytest.mark.parametrize("told_by", ["an attribute", "a variable"])
def test_a_rank_that_waited_gets_its_own_dataset(root, told_by):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(2)

    def rank(number):
        os.environ["OWN_RANK"] = str(number if told_by == "a variable" else 0)
        dataset = Share(number if told_by == "an attribute" else 0)
        barrier.wait()
        assert list(cachecomp.build(dataset, "cache")) == list(range(number, number + 20))

    ranks = [context.Process(target=rank, args=[number]) for number in range(2)]
    for process in ranks:
        process.start()
    assert [process.join() or process.exitcode for process in ranks] == [0, 0]
