"""A recipe's set of splits is whole or absent."""

import contextlib
import errno
import itertools
import os
import shutil
import signal
import sys

import pytest
from PIL import Image

import cachecomp
from cachecomp.tools.bench import bench_recipe
from tests.support import cli, forked, manifest_of

pytestmark = pytest.mark.usefixtures("no_flush", "node")
OLD, NEW = ["green", "red"], ["blue", "green", "red"]
ZSTD = "format: zarr\ncompression: zstd"


class Project:
    def __init__(self, root, output=None, options=""):
        self.root, self.output, self.options = root, output or root / "out", options
        self.add(*OLD)

    def add(self, *colours):
        for split, colour in itertools.product(("train", "val", "test"), colours):
            (self.root / split / colour).mkdir(parents=True)
            Image.new("RGB", (4, 4), colour).save(self.root / split / colour / "0.png")

    def recipe(self, splits=("train", "val")):
        path = self.root / f"{'-'.join(splits)}.yaml"
        lines = [f"  {name}: {{imagefolder: {name}}}" for name in splits]
        if not path.exists():
            path.write_text("\n".join([f"output: {self.output}", self.options, "splits:", *lines]))
        return path

    def build(self, splits=("train", "val")):
        return cachecomp.build(self.recipe(splits), workers=1)

    def classes(self, split):
        try:
            cache = cachecomp.open(f"{self.output}/{split}")
        except cachecomp.CacheError as error:
            assert "There is no cache" in str(error)
            return None
        for image, label in cache:
            assert image.getpixel((0, 0)) == Image.new("RGB", (1, 1), cache.classes[label]).getpixel((0, 0))
        return cache.classes

    def both(self):
        return self.classes("train"), self.classes("val")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def killed_at(step, work):
    """Run `work` in a process that is killed just before its nth rename. False if it had fewer."""

    def run():
        steps = itertools.count()

        def count(event, arguments):
            if event == "os.rename" and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(count)
        work()

    (process := forked(run)).join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


@pytest.mark.parametrize(
    ("options", "before"), [("", OLD), ("", None), (ZSTD, OLD)], ids=["rebuild", "first build", "compressed"]
)
def test_a_kill_at_any_rename_leaves_all_old_or_all_new(tmp_path, made, monkeypatch, options, before):
    project, seen = Project(tmp_path / "work", options=options), []
    monkeypatch.setenv("CACHECOMP_HOME", str(project.root / "out-home"))
    if before:
        project.build()
    project.add("blue")
    for folder in project.root.glob("out*"):
        shutil.copytree(folder, tmp_path / "saved" / folder.name)
    step = 0
    while killed_at(step, project.build):
        seen.append(project.both())
        assert seen[-1] in [(before, before), (NEW, NEW)]
        finished = len(list(project.root.glob("out*/**/generations/*/manifest.json")))
        made()
        project.build()
        assert made() == 0 or (seen[-1] == (before, before) and finished < (8 if options else 4 if before else 2))
        assert project.both() == (NEW, NEW)
        assert cli("verify", project.output).exit_code == 0
        assert len(list(project.output.glob("*/generations/*"))) == 2
        for folder in project.root.glob("out*"):
            shutil.rmtree(folder)
        for folder in tmp_path.glob("saved/*"):
            shutil.copytree(folder, project.root / folder.name)
        step += 1 if seen[-1] == (NEW, NEW) or not options else 4  # Most of those only store one more file.
    assert seen.count((NEW, NEW)) >= 2 and (before, before) in seen


def test_a_bad_file_in_the_last_split_changes_nothing_and_loses_nothing(place, tmp_path, made):
    url, options, _ = place
    project = Project(tmp_path, url, ZSTD if options else "")
    project.build()
    project.add("blue")
    (tmp_path / "val/blue/1.png").write_text("not an image")
    with pytest.raises(cachecomp.CacheError, match=r"1\.png"):
        project.build()
    assert project.both() == (OLD, OLD)
    (tmp_path / "val/blue/1.png").unlink(), made()
    project.build()
    assert (project.both(), made()) == ((NEW, NEW), len(NEW))


@contextlib.contextmanager
def stopped_between_the_splits(monkeypatch):
    from cachecomp.store.target import Target

    def publish(self, manifest, real=Target.publish):
        if self.files.name == "val":
            raise OSError(errno.ENOSPC, "No space left on device")
        real(self, manifest)

    with monkeypatch.context() as patch, pytest.raises(cachecomp.CacheError):
        patch.setattr(Target, "publish", publish)
        yield


def test_other_nodes_honour_a_commit_that_was_cut_short(place, node, tmp_path, monkeypatch, made):
    url, options, _ = place
    project = Project(tmp_path, url, ZSTD if options else "")
    project.build()
    project.add("blue")
    with stopped_between_the_splits(monkeypatch):
        project.build()
    node("other"), made()
    assert project.both() == (NEW, NEW)
    project.build()
    assert (project.both(), made()) == ((NEW, NEW), 0)


def test_a_read_only_set_is_up_to_date_even_so(project, monkeypatch):
    project.build()
    project.add("blue")
    with stopped_between_the_splits(monkeypatch):
        project.build()

    def refuse(*args, **named):
        raise OSError(errno.EROFS, "Read-only file system")

    before = {path: path.stat().st_mtime_ns for path in project.output.rglob("*")}
    monkeypatch.setattr("pathlib.Path.mkdir", refuse)
    assert [cache.classes for cache in project.build().values()] == [NEW, NEW]
    assert {path: path.stat().st_mtime_ns for path in project.output.rglob("*")} == before


def test_a_split_that_is_left_behind_is_refused_once_the_labels_change(project, tmp_path):
    project.build(("train", "val", "test"))
    assert "test: not in this recipe" in cli("build", project.recipe()).output
    assert project.classes("test") == OLD
    project.add("blue")
    for _ in range(2):
        project.build()
        with pytest.raises(cachecomp.CacheError, match="older build"):
            cachecomp.open(project.output / "test")
    assert "older build" in cli("verify", project.output).output
    assert cachecomp.open(shutil.copytree(project.output / "test", tmp_path / "moved")).classes == OLD
    project.build(("train", "val", "test"))
    assert project.classes("test") == NEW


def test_a_split_put_back_from_an_older_build_is_refused(project, tmp_path):
    project.build()
    shutil.copytree(project.output / "val", tmp_path / "backup")
    project.add("blue")
    project.build()
    shutil.rmtree(project.output / "val"), shutil.move(tmp_path / "backup", project.output / "val")
    with pytest.raises(cachecomp.CacheError, match="older build"):
        cachecomp.open(project.output / "val")
    project.build()
    assert project.both() == (NEW, NEW)


def test_other_caches_may_share_the_output(project, tmp_path):
    from torchvision.datasets import ImageFolder

    project.build()
    other = Project(tmp_path / "other", project.output)
    other.add("white")
    other.build(("test",))
    project.add("blue")
    project.build()
    assert (project.both(), other.classes("test")) == ((NEW, NEW), [*OLD, "white"])
    cachecomp.build(ImageFolder(other.root / "val"), project.output / "val")
    assert project.classes("val") == [*OLD, "white"]


@pytest.mark.parametrize("path", [".cachecomp-splits/splits.json", "val/manifest.json"])
def test_damage_to_the_set_is_caught_and_mended(project, made, path):
    project.build(), made()
    if "val" in path:
        (project.output / path).unlink()
    else:
        (project.output / path).write_text("{}")
    assert cli("verify", project.output).exit_code == 1
    project.build()
    assert (cli("verify", project.output).exit_code, made()) == (0, 0)


def test_ranks_that_list_the_splits_in_either_order_all_finish(project):
    orders = [("train", "val"), ("val", "train")] * 2
    for order in orders:
        project.recipe(order)
    ranks = [forked(lambda order=order: project.build(order)) for order in orders]
    try:
        assert [rank.join(120) or rank.exitcode for rank in ranks] == [0] * 4
    finally:
        for rank in ranks:
            rank.kill()
    assert "replaces" not in manifest_of(project.output / "val")


def test_timing_one_split_keeps_the_set_whole(project, monkeypatch):
    project.build()
    project.add("blue")
    monkeypatch.setattr("cachecomp.tools.timing.cores", lambda: 1)
    assert [result.split for result in bench_recipe(project.recipe(), ["train"], seconds=0.01)] == ["train"]
    assert project.both() == (NEW, NEW)
