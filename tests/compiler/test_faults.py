"""Builds that are killed, interrupted, starved and raced, in real processes."""

import collections
import itertools
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import cachecomp
from cachecomp import tuning
from cachecomp.store.shards import ShardWriter
from tests.support import (
    EVAL,
    assert_same,
    assert_serves,
    cli,
    forked,
    make_folder,
    manifest_of,
    python,
    shards_of,
    wait_for,
)

OTHER = T.Compose([T.Resize((12, 12)), T.ToTensor()])


def staged(output):
    return list(output.glob(".cachecomp/staging/group-*/group.msgpack"))


@pytest.mark.parametrize("format", ["npy", "zarr"])
def test_a_kill_at_any_moment_leaves_the_old_cache_or_the_new(root, tmp_path, format):
    datasets, output = [ImageFolder(root, EVAL), ImageFolder(root, OTHER)], tmp_path / "cache"
    cachecomp.build(datasets[1], output, format=format)
    started = time.perf_counter()
    forked(lambda: cachecomp.build(datasets[0], output, format=format)).join()
    seconds, moments = time.perf_counter() - started, random.Random(0)
    for _ in range(12):
        current = int(cachecomp.open(output)[0][0].shape[-1] == 12)
        assert_serves(cachecomp.open(output), datasets[current], None)
        build = forked(lambda new=datasets[1 - current]: cachecomp.build(new, output, format=format))
        time.sleep(moments.uniform(0.3, 1.1) * seconds)
        build.kill(), build.join()
    assert_serves(cachecomp.build(datasets[0], output, format=format), datasets[0])
    assert len(os.listdir(output / "generations")) == 1
    assert not (output / ".cachecomp/staging").exists()


def test_the_next_build_resumes_losing_only_the_shard_in_flight(root, tmp_path, decoded):
    def die_in_the_third_shard():
        finished, finish = itertools.count(), ShardWriter.finish
        # Each shard is two files: its pixels and its info.
        ShardWriter.finish = lambda *args: os.kill(os.getpid(), 9) if next(finished) == 2 * 2 + 1 else finish(*args)
        cachecomp.build(ImageFolder(root), tmp_path / "cache", workers=1)

    forked(die_in_the_third_shard).join()
    assert len(staged(tmp_path / "cache")) == 2
    with pytest.raises(cachecomp.CacheError, match="no cache"):
        cachecomp.open(tmp_path / "cache")
    assert_serves(cachecomp.build(ImageFolder(root), tmp_path / "cache"), ImageFolder(root), None)
    assert len(decoded()) == 60 - 32


SLOW_BUILD = """
    import cachecomp, os, sys, time
    from torchvision.datasets import ImageFolder
    root, output, notes = sys.argv[1:]

    class Slow:
        def __call__(self, image):
            open(f"{notes}/{os.getpid()}", "w").close()
            time.sleep(0.1)
            return image

    cachecomp.build(ImageFolder(root, cachecomp.cached(Slow())), output, workers=2)
"""


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(state.strip()) and "Z" not in state


@pytest.mark.parametrize("fault", ["Ctrl-C", "a worker is killed", "the parent is killed"])
def test_workers_end_with_their_build(tmp_path, fault):
    root, output, notes = make_folder(tmp_path / "images", 200), tmp_path / "cache", tmp_path / "notes"
    notes.mkdir()
    cachecomp.build(ImageFolder(root, EVAL), output)
    with subprocess.Popen(
        python(SLOW_BUILD, root, output, notes), stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as build:
        wait_for(lambda: staged(output) and len(os.listdir(notes)) == 3)
        workers = {int(name) for name in os.listdir(notes)} - {build.pid}
        if fault == "Ctrl-C":
            os.killpg(build.pid, signal.SIGINT)
        else:
            os.kill(min(workers) if "worker" in fault else build.pid, signal.SIGKILL)
        said = build.communicate(timeout=60)[1]
    assert build.returncode != 0
    assert ("A worker died" in said) == ("worker" in fault)
    wait_for(lambda: not any(map(is_running, workers)))
    assert staged(output)
    assert_serves(cachecomp.build(ImageFolder(root, EVAL), output), ImageFolder(root, EVAL))


def test_lambdas_run_in_workers_with_the_values_that_they_have_here(root, tmp_path, monkeypatch, executed):
    (tmp_path / "own_steps.py").write_text("ANGLE = 0\ndef turn(image):\n    return image.rotate(ANGLE)\n")
    monkeypatch.syspath_prepend(tmp_path)
    import own_steps

    monkeypatch.setitem(sys.modules, "own_steps", own_steps)
    own_steps.ANGLE = 90

    def imports_late(image):
        import own_steps as late

        return late.turn(image)

    steps = [cachecomp.cached(lambda image: own_steps.turn(image)), cachecomp.cached(imports_late)]
    dataset = ImageFolder(root, T.Compose(steps))
    assert_serves(cachecomp.build(dataset, tmp_path / "cache", workers=2), dataset, None)
    assert executed[0][1].indexed["image"].executors == ["processes"]


def test_every_way_of_running_gives_the_same_bytes(root, tmp_path, monkeypatch, executed):
    def shards(name, **options):
        cache = cachecomp.build(ImageFolder(root, EVAL), tmp_path / name, **options)
        assert executed[-1][1].indexed["image"].executors == [name]
        return [path.read_bytes() for path in shards_of(cache.path)]

    expected = shards("inline", workers=1)
    with ThreadPoolExecutor(3) as executor:
        assert shards("given", executor=executor) == expected
    for name, quickest_for_threads in (("threads", 0), ("processes", 1000)):
        monkeypatch.setattr(tuning, "THREADED_ROW_SECONDS", quickest_for_threads)
        assert shards(name, workers=3) == expected


def test_what_cannot_be_pickled_is_built_here(root, tmp_path, capsys):
    with open(root / "cat/00000.jpg", "rb") as handle:
        dataset = ImageFolder(root, cachecomp.cached(lambda image: handle and image))
        assert_serves(cachecomp.build(dataset, tmp_path / "cache", workers=2), dataset, None)
    assert "building in this process" in capsys.readouterr().err


def test_too_little_space_stops_before_any_work(root, tmp_path, monkeypatch, executed):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: collections.namedtuple("Usage", "free")(30_000))
    with pytest.raises(cachecomp.CacheError, match=r"needs about 50 kB.*30 kB free.*max_short_side"):
        cachecomp.build(ImageFolder(root, EVAL), tmp_path / "cache")
    assert not executed and not staged(tmp_path / "cache")


def test_a_disk_that_fills_up_is_a_message(root, tmp_path):
    def starved():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        with pytest.raises(cachecomp.CacheError, match="disk is full"):
            cachecomp.build(ImageFolder(root), tmp_path / "cache")

    cachecomp.build(ImageFolder(root, EVAL), tmp_path / "cache")
    (process := forked(starved)).join()
    assert process.exitcode == 0
    assert_serves(cachecomp.open(tmp_path / "cache"), ImageFolder(root, EVAL))


class WithoutVersion:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        time.sleep(0.02)
        return index


@pytest.mark.parametrize("is_folder", [True, False])
def test_of_ranks_that_build_at_once_one_works(root, tmp_path, is_folder):
    dataset, barrier = (
        ImageFolder(root, EVAL) if is_folder else WithoutVersion(),
        multiprocessing.get_context("fork").Barrier(4),
    )

    def rank():
        barrier.wait()
        cache = cachecomp.build(dataset, tmp_path / "cache")
        (tmp_path / f"saw {cache._manifest.generation}").touch()
        assert len(cache) == len(dataset)

    ranks = [forked(rank) for _ in range(4)]
    assert [process.join() or process.exitcode for process in ranks] == [0] * 4
    assert [path.name for path in tmp_path.glob("saw *")] == [f"saw {manifest_of(tmp_path / 'cache')['generation']}"]


def test_a_running_reader_goes_on_through_rebuilds(root, tmp_path):
    batches = iter(cachecomp.DataLoader(cachecomp.build(ImageFolder(root, EVAL), tmp_path / "cache"), 4, num_workers=0))
    first = next(batches)
    for transform in (OTHER, None):
        forked(lambda transform=transform: cachecomp.build(ImageFolder(root, transform), tmp_path / "cache")).join()
    assert cachecomp.open(tmp_path / "cache")[0][0].mode == "RGB"
    assert_same([first, *batches], list(cachecomp.DataLoader(ImageFolder(root, EVAL), 4)))


@pytest.mark.parametrize("names", [["thesis.tex"], ["manifest.json"], ["generations/a", "manifest.json"]])
def test_an_output_with_someone_elses_files_is_refused_untouched(root, tmp_path, names):
    for name in names:
        (tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "out" / name).write_text("{}")
    (tmp_path / "recipe.yaml").write_text("{output: out, splits: {train: {imagefolder: images}}}")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(cachecomp.CacheError, match="did not write"):
        cachecomp.build(ImageFolder(root), tmp_path / "out")
    assert "did not write" in cli("build", tmp_path / "recipe.yaml").output
    assert sorted(tmp_path.rglob("*")) == before
