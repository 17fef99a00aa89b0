import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import cachecomp
from cachecomp.sources.images import hash_cache
from tests.support import EVAL, assert_serves, cli, flip_a_bit, make_folder, manifest_of, save_image, shards_of


@pytest.fixture(params=["npy", "zarr"])
def rebuild(request, root, tmp_path):
    def rebuild(transform=EVAL, root=root, output=tmp_path / "cache", **options):
        dataset = ImageFolder(root, transform)
        cache = cachecomp.build(dataset, output, **{"format": request.param} | options)
        assert_serves(cache, dataset, batch_size=None)
        return cache

    return rebuild


def inodes(output):
    return [path.stat().st_ino for path in shards_of(output)]


def test_an_unchanged_build_hashes_no_file_and_publishes_nothing(rebuild, decoded, monkeypatch, capsys):
    time.sleep(0.05)
    before = manifest_of(rebuild().path)
    decoded(), capsys.readouterr()
    monkeypatch.setattr(hash_cache, "_hash_all", None)
    assert manifest_of(rebuild().path) == before
    assert decoded() == []
    assert "up to date" in capsys.readouterr().err


@pytest.mark.parametrize("transform", [EVAL, None], ids=["equal", "unequal"])
def test_only_new_and_changed_files_are_decoded(rebuild, root, decoded, transform, capsys):
    rebuild(transform)
    decoded()
    save_image(root / "ant/new.jpg", 100)
    save_image(root / "dog/00004.jpg", 101)
    (root / "cat/00003.jpg").unlink()
    (root / "eel/00005.jpg").rename(root / "cat/moved.jpg")
    assert rebuild(transform).classes[0] == "ant"
    assert decoded() == ["00004.jpg", "new.jpg"]
    said = capsys.readouterr().err
    assert "changed the labels, the classes, the paths, the files" in said
    assert "decode 2 files, keep 58, drop 2" in said


def test_a_replacement_of_the_same_size_and_time_is_caught(rebuild, root, decoded):
    save_image(path := root / "cat/same.bmp", 1, (30, 30))
    time.sleep(0.05)
    before, stat = inodes(rebuild().path), path.stat()
    save_image(path, 2, (30, 30))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    decoded()
    after = inodes(rebuild().path)
    assert decoded() == ["same.bmp"]
    assert sum(one != other for one, other in zip(before, after, strict=True)) == 1


def test_moving_and_copying_decode_nothing(rebuild, root, decoded, tmp_path):
    shutil.copytree(rebuild().path, tmp_path / "copy")
    shutil.copytree(root, tmp_path / "data")
    shutil.rmtree(root)
    decoded()
    assert rebuild(root=tmp_path / "data", output=tmp_path / "copy").paths[0].startswith(str(tmp_path / "data"))
    assert decoded() == []


def test_live_steps_and_formats_change_without_decoding(rebuild, decoded):
    before = inodes(rebuild().path)
    decoded()
    other = T.Compose([*EVAL.transforms[:3], T.Normalize([0.5] * 3, [0.5] * 3)])
    path = rebuild(other).path
    assert inodes(path) == before
    assert_serves(cachecomp.open(path), rebuild(other))
    rebuild(other, format="zarr"), rebuild(other, format="npy")
    assert decoded() == []


def test_a_changed_parameter_rebuilds(rebuild, decoded, capsys):
    rebuild()
    decoded()
    rebuild(T.Compose([T.Resize(21), *EVAL.transforms[1:]]))
    assert len(decoded()) == 60
    assert "changed the cached steps" in capsys.readouterr().err


def test_changed_labels_and_arrays_are_noticed(root, tmp_path, decoded):
    folder, tensors = ImageFolder(root, EVAL), torch.utils.data.TensorDataset(torch.zeros(9))
    cachecomp.build(folder, tmp_path / "a"), cachecomp.build(tensors, tmp_path / "b"), decoded()
    folder.samples[7] = (folder.samples[7][0], 2)
    tensors.tensors[0][4] = 1
    assert_serves(cachecomp.build(folder, tmp_path / "a"), folder)
    assert_serves(cachecomp.build(tensors, tmp_path / "b"), tensors)
    assert decoded() == []


@settings(max_examples=8)
@given(
    edits=st.lists(
        st.lists(st.tuples(st.integers(0, 45), st.sampled_from([0, 1, "broken", None])), max_size=6), max_size=3
    ),
    format=st.sampled_from(["npy", "zarr"]),
)
def test_after_any_edits_it_equals_a_fresh_build(tmp_path_factory, edits, format):
    root, output = make_folder(tmp_path_factory.mktemp("images"), 35, ["a"]), tmp_path_factory.mktemp("cache")
    for round in [[], *edits]:
        for number, content in round:
            (path := root / f"a/{number:05}.jpg").unlink(missing_ok=True)
            if content is not None:
                path.write_text("broken") if content == "broken" else save_image(path, content)
        cache = cachecomp.build(ImageFolder(root), output, format=format, on_error="skip")
        assert_serves(cache, ImageFolder(root, is_valid_file=lambda path: os.path.getsize(path) > 6), None)


def test_losing_most_rows_must_be_forced(rebuild, root):
    path = rebuild().path
    shutil.rmtree(root / "cat"), shutil.rmtree(root / "dog")
    with pytest.raises(cachecomp.CacheError, match=r"20 of its 60.*force"):
        rebuild()
    assert len(cachecomp.open(path)) == 60
    assert len(rebuild(force=True)) == 20


def test_verify_names_a_rotten_shard_and_a_build_repairs_just_that(rebuild, decoded):
    path = rebuild().path
    assert cli("verify", path).exit_code == 0
    before, rotten = inodes(path), shards_of(path)[1]
    flip_a_bit(rotten)
    result = cli("verify", path)
    assert (result.exit_code, result.output.count("damaged: "), str(rotten) in result.output) == (1, 1, True)
    decoded()
    assert [one == other for one, other in zip(before, inodes(rebuild().path), strict=True)] == [
        True,
        False,
        True,
        True,
    ]
    assert len(decoded()) == 16
    assert cli("verify", path).exit_code == 0


@pytest.mark.parametrize("field", ["image", "label"])
def test_a_lost_shard_is_repaired_unasked(rebuild, field):
    shards_of(rebuild().path, field)[0].unlink()
    assert cli("verify", rebuild().path).exit_code == 0


def test_rot_is_never_copied_under_a_new_checksum(rebuild, root):
    flip_a_bit(shards_of(rebuild().path)[2])
    (root / "cat/00000.jpg").unlink()
    assert len(rebuild()) == 59


def test_touching_one_of_two_equal_files_decodes_nothing(rebuild, root, decoded):
    shutil.copy(root / "cat/00000.jpg", root / "cat/twin.jpg")
    time.sleep(0.05)
    rebuild(), decoded()
    (root / "cat/twin.jpg").touch()
    rebuild()
    assert decoded() == []


def test_a_loader_that_reads_the_name_sees_a_rename(root, tmp_path):
    def build():
        dataset = ImageFolder(root, loader=lambda path: path.stem)
        dataset.samples = [(Path(path), label) for path, label in dataset.samples]
        return cachecomp.build(dataset, tmp_path / "cache")[0][0]

    assert build() == "00000"
    (root / "cat/00000.jpg").rename(root / "cat/0.jpg")
    assert build() == "0"
