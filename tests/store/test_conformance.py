"""What holds for every format."""

import os
import pickle
import shutil

import numpy as np
import pytest
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch.utils import data
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import cachecomp
from cachecomp import tuning
from cachecomp.store import shards
from tests.support import EVAL, assert_same, assert_serves, folder_of, manifest_of, run_python, samples, write_manifest


@pytest.fixture(params=["npy", "zarr"])
def format(request):
    return request.param


def without_cachecomp(root, name):
    """A field's rows, read as docs/format.md says."""
    manifest, folder = manifest_of(root), folder_of(root)

    def read(field):
        paths = [folder / shard["path"] for shard in field["shards"]]
        if manifest["format"] == "npy":
            return [np.load(path) for path in paths]
        if "index" in field:
            return [zarr.open(path.parent, mode="r")[:] for path in paths]
        return [zarr.open(paths[0].parent, mode="r")[:]]

    field = manifest["fields"][name]
    if "index" not in field:
        return list(np.concatenate(read(field)))
    flat = [shard.reshape(-1) for shard in read(field)]
    entries = enumerate(np.concatenate(read(field["index"])))
    return [flat[row // field["shard_rows"]][at : at + np.prod(shape)].reshape(shape) for row, (at, *shape) in entries]


@pytest.mark.parametrize("transform", [None, T.CenterCrop(9)], ids=["unequal", "equal"])
def test_numpy_or_zarr_alone_reads_it(photos, tmp_path, format, transform):
    dataset = ImageFolder(photos, transform)
    cachecomp.build(dataset, tmp_path, format=format)
    assert len(manifest_of(tmp_path)["fields"]["image"]["shards"]) == 3
    assert_same(without_cachecomp(tmp_path, "image"), [np.array(image).transpose(2, 0, 1) for image, _ in dataset])
    assert without_cachecomp(tmp_path, "label") == dataset.targets
    if format == "zarr":
        assert zarr.open(folder_of(tmp_path), mode="r")["label"][:].tolist() == dataset.targets


@settings(max_examples=15)
@given(
    dtype=st.sampled_from(["bool", "uint8", "int16", "int64", "float16", "float64", "complex64"]),
    shapes=st.integers(0, 3).flatmap(
        lambda rank: st.lists(
            arrays.array_shapes(min_dims=rank, max_dims=rank, min_side=0, max_side=3), min_size=1, max_size=3
        )
    ),
    lengths=st.lists(st.integers(1, 20), min_size=3, max_size=3),
    streamed=st.booleans(),
)
def test_any_rows_come_back(tmp_path_factory, format, dtype, shapes, lengths, streamed):
    random, root = np.random.default_rng(0), tmp_path_factory.mktemp("any")
    rows = [
        np.asarray(random.integers(0, 3, s), dtype)
        for s, count in zip(shapes, lengths, strict=False)
        for _ in range(count)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "SHARD_BYTES", 128)
        cache = cachecomp.build(iter(rows) if streamed else rows, root, format=format)
    assert_same(samples(cache), rows)
    assert_same(cache.__getitems__(range(len(rows))), rows)
    assert_same([np.array(row) for row in without_cachecomp(root, "sample")], rows)


@pytest.fixture
def zeros(tmp_path, format):
    cachecomp.build([(np.zeros(4), np.zeros(row % 3)) for row in range(40)], tmp_path / "zeros", format=format)
    return tmp_path / "zeros"


@pytest.mark.parametrize("field", ["0", "1"])
@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 5)], ids=["missing", "short"])
def test_a_lost_shard_is_an_error_never_zeros(zeros, field, harm):
    path = folder_of(zeros) / manifest_of(zeros)["fields"][field]["shards"][1]["path"]
    harm(path)
    with pytest.raises(cachecomp.CacheError, match=str(path)):
        cachecomp.open(zeros)


EDITS = {
    "a path above": lambda m: m["fields"]["0"]["shards"][0].update(path="../../manifest.json"),
    "an absolute path": lambda m: m["fields"]["0"]["shards"][0].update(path="/etc/hostname"),
    "a generation elsewhere": lambda m: m.update(generation="../.."),
    "more rows": lambda m: m.update(rows=41),
    "many more rows": lambda m: m.update(rows=10**12),
    "wider rows": lambda m: m["fields"]["0"].update(shape=[5]),
    "negative sizes": lambda m: m["fields"]["0"].update(shape=[-2, -2]),
    "another dtype": lambda m: m["fields"]["1"]["leaf"].update(dtype="complex128"),
    "objects": lambda m: m["fields"]["0"]["leaf"].update(dtype="object"),
    "longer shards": lambda m: m["fields"]["1"]["shards"][0].update(size=10**6),
    "no index": lambda m: m["fields"]["1"].pop("index"),
    "an absent field": lambda m: m["fields"].pop("0"),
    "a malformed step": lambda m: m["pipelines"][0]["live"].append({"name": "Resize"}),
    "a newer format": lambda m: m.update(format_version=3, fields=None),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_manifest_that_points_outside_the_data_is_refused(zeros, edit):
    manifest = manifest_of(zeros)
    EDITS[edit](manifest)
    write_manifest(zeros, manifest)
    with pytest.raises(cachecomp.CacheError, match="Upgrade" if edit in ("a newer format", "objects") else "Build"):
        cachecomp.open(zeros)


@pytest.mark.parametrize("entry", [(10**9, 1), (-1, 1), (0, -1), (0, 2**62)])
def test_an_offset_outside_its_shard_is_never_followed(zeros, format, entry):
    with open(folder_of(zeros) / manifest_of(zeros)["fields"]["1"]["index"]["shards"][0]["path"], "r+b") as index:
        index.seek(shards.HEADER[format] + 16 * 2)
        index.write(np.array(entry).tobytes())
    cache = cachecomp.open(zeros)
    for read in (lambda: cache[2], lambda: cache.__getitems__([1, 2])):
        with pytest.raises(cachecomp.CacheError, match="row 2"):
            read()


def test_links_out_of_the_cache_are_not_followed(zeros, tmp_path):
    (folder_of(zeros) / "0").rename(tmp_path / "elsewhere")
    (folder_of(zeros) / "0").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(cachecomp.CacheError, match="symbolic link"):
        cachecomp.open(zeros)


@pytest.mark.parametrize("name", ["os.system", "functional", "InterpolationMode", "__class__"])
def test_a_manifest_can_name_no_code(zeros, name):
    manifest = manifest_of(zeros)
    manifest["pipelines"][0]["live"] = [{"name": name, "api": "v2", "args": {}}]
    write_manifest(zeros, manifest)
    with pytest.raises(cachecomp.CacheError, match="not a torchvision transform"):
        cachecomp.open(zeros)[0]


def test_it_can_be_moved_and_reading_writes_nothing(photos, tmp_path, format):
    dataset = ImageFolder(photos, EVAL)
    cachecomp.build(dataset, tmp_path / "a", format=format)
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns(".cachecomp"))
    shutil.rmtree(tmp_path / "a")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert_serves(cachecomp.open(tmp_path / "b"), dataset)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_thousands_of_shards_need_few_descriptors_and_reading_needs_no_torchvision(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "SHARD_BYTES", 16)
    monkeypatch.setattr("cachecomp.store.output.flush", lambda path: None)
    cachecomp.build(data.TensorDataset(torch.arange(2500)), tmp_path / "many")
    assert len(manifest_of(tmp_path / "many")["fields"]["0"]["shards"]) == 2500
    cachecomp.build(ImageFolder(photos, EVAL), tmp_path / "eval")
    code = """
        import resource, sys, cachecomp
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        print(sum(int(rows.sum()) for rows, in cachecomp.DataLoader(cachecomp.open(sys.argv[1]), 99, shuffle=True)))
        list(cachecomp.DataLoader(cachecomp.open(sys.argv[2]), 8))
        print(*{"torchvision", "zarr", "pyarrow", "PIL", "fsspec"} & set(sys.modules))
    """
    assert run_python(code, tmp_path / "many", tmp_path / "eval").split() == [str(sum(range(2500)))]


def test_shard_counts_stay_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "MOST_SHARDS", 4)
    cachecomp.build(list(range(1000)), tmp_path)
    assert len(manifest_of(tmp_path)["fields"]["sample"]["shards"]) == 4


def test_a_generation_outlives_its_readers_and_no_longer(tmp_path, format):
    old = cachecomp.build([1] * 20, tmp_path, format=format)
    pickled, notes = pickle.dumps(old), folder_of(tmp_path) / "notes.txt"
    notes.write_text("mine")
    assert samples(cachecomp.build([2] * 20, tmp_path, format=format)) == [2] * 20
    assert samples(old) == samples(pickle.loads(pickled)) == [1] * 20
    del old
    cachecomp.build([2] * 20, tmp_path, format=format)
    assert list(notes.parent.iterdir()) == [notes]
    with pytest.raises(cachecomp.CacheError, match="rebuilt"):
        pickle.loads(pickled)
