"""Compressed caches, and a real S3 server on loopback."""

import multiprocessing
import os
import pickle

import numpy as np
import pytest
import zarr
from torchvision.datasets import ImageFolder

import cachecomp
from cachecomp import tuning
from cachecomp.store import remote
from tests.support import (
    EVAL,
    ZSTD,
    assert_serves,
    cli,
    folder_of,
    make_folder,
    save_image,
    shards_of,
)

EVERY_PLACE = pytest.mark.parametrize("place", ["s3", "s3 zstd", "folder zstd"], indirect=True)


@pytest.fixture
def fetched(monkeypatch):
    """The shards that were downloaded."""
    paths, download = [], remote.Remote._download
    monkeypatch.setattr(
        remote.Remote, "_download", lambda self, path, to: paths.append(path) or download(self, path, to)
    )
    return paths


@EVERY_PLACE
def test_a_node_fetches_once_and_notices_changes(place, node, fetched, tmp_path):
    (url, options, files), root = place, make_folder(tmp_path / "images", 60)
    assert_serves(cachecomp.build(ImageFolder(root, EVAL), url, **options), ImageFolder(root, EVAL))
    assert fetched == []
    node("reader")
    assert_serves(old := cachecomp.open(url), ImageFolder(root, EVAL))
    assert len(fetched) == len(set(fetched)) > 4
    fetched.clear()
    assert_serves(pickle.loads(pickle.dumps(cachecomp.open(url))), old)
    assert (fetched, str(old.path)) == ([], url)
    for seed in (100, 101, 102):
        node("builder"), save_image(root / "eel/00059.jpg", seed)
        cachecomp.build(ImageFolder(root, EVAL), url, **options)
    node("reader")
    assert_serves(cachecomp.open(url), ImageFolder(root, EVAL))
    assert len([path for path in fetched if "/image/" in path]) == 1
    assert not np.array_equal(old[59][0], cachecomp.open(url)[59][0])
    assert len(files.glob(f"{url}/generations/*/manifest.json")) <= 2


@EVERY_PLACE
def test_another_node_builds_on_what_is_there(place, node, photos, capsys):
    url, options, _ = place
    cachecomp.build(ImageFolder(photos), url, **options)
    node("second")
    assert_serves(cachecomp.build(ImageFolder(photos), url, **options), ImageFolder(photos), None)
    assert "up to date" in capsys.readouterr().err


@pytest.mark.parametrize("repairer", ["builder", "second"])
@EVERY_PLACE
def test_damage_is_named_and_repaired(place, node, photos, repairer):
    (url, options, files), dataset = place, ImageFolder(photos, EVAL)
    cachecomp.build(dataset, url, **options)
    path = max(each for each in files.glob(f"{url}/generations/*/image/*") if not each.endswith("json"))
    data = bytearray(files.cat_file(path))
    data[400] ^= 1
    files.pipe_file(path, bytes(data))
    node("reader")
    with pytest.raises(cachecomp.CacheError, match=f"{path} is missing or fails its checksum"):
        cachecomp.open(url)
    assert path.rpartition("generations")[2] in cli("verify", url).output
    node(repairer)
    cachecomp.build(dataset, url, **options)
    assert cli("verify", url).exit_code == 0
    node("reader")
    assert_serves(cachecomp.open(url), dataset)


def test_a_broken_transfer_resumes_where_it_stopped(s3, node, photos, monkeypatch):
    url, dataset = "s3://caches/broken", ImageFolder(photos, EVAL)
    cachecomp.build(dataset, url)
    node("reader")
    ranges, cat_file, broken = [], s3.cat_file, True

    def unreliable(path, **span):
        if span and "image/00001" in path:
            if broken and span["start"] >= 8000:
                raise ConnectionResetError
            ranges.append(span["start"])
        return cat_file(path, **span)

    monkeypatch.setattr(tuning, "DOWNLOAD_RANGE_BYTES", 4000)
    monkeypatch.setattr(remote, "_ATTEMPTS", 2)
    monkeypatch.setattr(s3, "cat_file", unreliable)
    with pytest.raises(cachecomp.CacheError, match="it resumes"):
        cachecomp.open(url)
    broken = False
    assert_serves(cachecomp.open(url), dataset)
    assert ranges == [0, 4000, 8000, 12000]


def test_an_interrupted_upload_leaves_the_old_cache_and_resumes(s3, node, photos, monkeypatch):
    url, pipe_file, sent = "s3://caches/interrupted", s3.pipe_file, []
    cachecomp.build(ImageFolder(photos), url)
    with monkeypatch.context() as patch:
        patch.setattr(s3, "pipe_file", lambda path, data: 1 / 0 if "image/00002" in path else pipe_file(path, data))
        with pytest.raises(cachecomp.CacheError, match="it resumes"):
            cachecomp.build(ImageFolder(photos, EVAL), url)
    node("reader")
    assert_serves(cachecomp.open(url), ImageFolder(photos), None)
    node("builder")
    monkeypatch.setattr(s3, "pipe_file", lambda path, data: sent.append(path) or pipe_file(path, data))
    cachecomp.build(ImageFolder(photos, EVAL), url)
    assert [path[-9:] for path in sent if "/image/" in path] == ["00002.npy"]
    node("reader")
    assert_serves(cachecomp.open(url), ImageFolder(photos, EVAL))


def test_processes_of_one_node_share_one_copy(node, photos, tmp_path, monkeypatch):
    cachecomp.build(ImageFolder(photos, EVAL), tmp_path / "zstd", **ZSTD)
    node("reader")
    download = remote.Remote._download

    def noted(self, path, target):
        with open(tmp_path / "log", "a") as log:
            print(path, file=log)
        return download(self, path, target)

    monkeypatch.setattr(remote.Remote, "_download", noted)
    ranks = [
        multiprocessing.get_context("fork").Process(target=cachecomp.open, args=[tmp_path / "zstd"]) for _ in range(3)
    ]
    assert [rank.start() for rank in ranks] and [rank.join() or rank.exitcode for rank in ranks] == [0] * 3
    paths = (tmp_path / "log").read_text().split()
    assert len(paths) == len(set(paths)) > 0


def test_zarr_alone_reads_a_compressed_cache(node, tmp_path):
    rows = [(np.full((50, 50), n), np.arange(n)) for n in range(40)]
    cachecomp.build(rows, tmp_path / "cache", format="zarr")
    plain = sum(map(os.path.getsize, shards_of(tmp_path / "cache", "0")))
    cachecomp.build(rows, tmp_path / "cache", **ZSTD)
    group = zarr.open(folder_of(tmp_path / "cache"), mode="r")
    assert np.array_equal(group["0"][:], [square for square, _ in rows])
    assert np.array_equal(group["1/00001"][:], np.concatenate([ramp for _, ramp in rows[16:32]]))
    assert sum(map(os.path.getsize, shards_of(tmp_path / "cache", "0"))) < plain / 20
    assert_serves(cachecomp.build(rows, tmp_path / "cache"), rows, None)


def test_a_recipe_builds_to_a_url_but_not_over_other_peoples_objects(s3, node, photos, tmp_path):
    s3.pipe_file("caches/theirs/train/thesis.tex", b"mine")
    for name, code in (("ours", 0), ("theirs", 1)):
        (tmp_path / "recipe.yaml").write_text(
            f"output: s3://caches/{name}\nsplits:\n  train:\n    imagefolder: {photos}"
        )
        assert cli("build", tmp_path / "recipe.yaml").exit_code == code
    assert s3.find("caches/theirs") == ["caches/theirs/train/thesis.tex"]
    assert len(cachecomp.open("s3://caches/ours/train")) == 40
    with pytest.raises(cachecomp.CacheError, match="no cache at s3://caches/ours"):
        cachecomp.open("s3://caches/ours")


def test_a_missing_back_end_is_named(node):
    with pytest.raises(cachecomp.CacheError, match="gcsfs"):
        cachecomp.open("gs://bucket/cache")


def test_a_compressed_generation_outlives_its_readers(node, tmp_path):
    old = cachecomp.build([1] * 9, tmp_path / "cache", **ZSTD)
    cachecomp.build([2] * 9, tmp_path / "cache", **ZSTD)
    assert list(pickle.loads(pickle.dumps(old))) == [1] * 9
