import multiprocessing
import pickle
import types

import pytest
import torch
from torch.utils import data

import cachecomp
from cachecomp.recipe.recipe import Recipe
from cachecomp.tools import timing
from cachecomp.tools.bench import Result, bench_recipe
from cachecomp.tools.plain import plain_dataset
from cachecomp.tools.timing import Comparison, Rate
from tests.cli.tool_helpers import run, write_images

RECIPE = """
output: out
fields:
  photo: {type: image, column: file, root: pets/cat}
  dots: {type: image, columns: "p*", shape: [2, 2]}
  x: {type: number, column: x, standardize: true}
  note: {type: text, column: file}
  label: {type: label, column: label}
splits:
  folder: {imagefolder: pets, on_error: skip, transforms: &steps [{Resize: {size: [8, 8]}}, ToTensor]}
  flat: {images: pets/cat, mode: L, transforms: *steps}
  table: {csv: t.csv, transforms: *steps}
  own: {dataset: "bench_datasets:tensors", transforms: [{Resize: {size: [8, 8]}}]}
  stream: {dataset: "bench_datasets:Stream", version: 1}
  unequal: {images: pets/cat, transforms: [ToTensor]}
"""
DATASETS = """
import torch
from torch.utils import data

def tensors():
    return data.TensorDataset(torch.arange(6 * 81.0).reshape(6, 1, 9, 9), torch.arange(6))

class Stream(data.IterableDataset):
    def __iter__(self):
        return (torch.full((3,), number) for number in range(20))
"""
SPLITS = ["folder", "flat", "table", "own", "stream", "unequal"]


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    root = tmp_path_factory.mktemp("bench")
    write_images(root / "pets" / "cat", 8, lambda number: (10 + number, 12))
    write_images(root / "pets" / "dog", 4)
    (root / "pets" / "dog" / "0-bad.png").write_bytes(b"no")
    rows = "".join(f"{row}.png,{row},9,200,3,{row / 2},{'ab'[row % 2]}\n" for row in range(8))
    (root / "t.csv").write_text("file,p1,p2,p3,p4,x,label\n" + rows)
    (root / "bench_datasets.py").write_text(DATASETS)
    (root / "r.yaml").write_text(RECIPE)
    return root / "r.yaml"


@pytest.fixture(scope="module")
def caches(recipe):
    return cachecomp.build(recipe, workers=1)


@pytest.fixture(autouse=True)
def _two_cores(monkeypatch):
    monkeypatch.setattr(timing, "cores", lambda: 2)


@pytest.mark.parametrize("split", SPLITS)
def test_both_sides_give_the_same_samples(recipe, caches, split):
    dataset = plain_dataset(Recipe(recipe), split, caches[split])
    next(iter(dataset))
    dataset = pickle.loads(pickle.dumps(dataset))  # As for workers that are not forked.
    theirs, ours = (list(data.DataLoader(each)) for each in (dataset, caches[split]))
    assert [each.pop("note") for each in theirs if split == "table"] == [
        e.pop("note") for e in ours if split == "table"
    ]
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0)


def test_every_kind_of_split_is_timed_and_leaves_no_worker(recipe, caches):
    before = set(multiprocessing.active_children())
    results = {result.split: result for result in bench_recipe(recipe, seconds=0.04)}
    assert {name: result.samples for name, result in results.items()} == {n: len(c) for n, c in caches.items()}
    assert [name for name, result in results.items() if not result.comparison.stacked] == ["unequal"]
    found = results["folder"].comparison
    assert [rate.workers for rate in found.tried] == [0, 1, 2]
    assert found.on_the_fly.per_second == max(rate.per_second for rate in found.tried)
    assert set(multiprocessing.active_children()) <= before


def test_it_builds_only_the_split_and_admits_an_estimate_the_second_time(recipe, tmp_path):
    mine = recipe.with_name("second.yaml")
    mine.write_text(RECIPE.replace("output: out", f"output: {tmp_path / 'out'}"))
    first, second = (run("bench", mine, "--split", "flat", "--seconds", 0.04).stdout for _ in range(2))
    assert [each.name for each in (tmp_path / "out").iterdir()] == ["flat"]
    assert all(word in first for word in ["on the fly", "cached", "speed-up", "build", "break-even"])
    assert "estimate" not in first and "estimate" in second


def test_the_rate_counts_short_batches_and_leaves_out_the_start(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    class Loader:
        def __iter__(self):
            for size in (4, 4, 2):
                clock.now += size / 8 if clock.now else 100
                yield size

    rate = timing.measure(Loader(), 10, samples=10, batch_size=4, workers=2)
    assert rate.per_second == 8 and 5 <= rate.seconds <= 6


def test_the_report_does_its_sums_and_marks_what_is_extrapolated():
    slow, fast = Rate(200, 2, 2), Rate(5000, 5, 2)
    text = "\n".join(Result("train", 1000, Comparison(slow, fast, (slow,), 64, True), 20, False).lines())
    assert "100 samples/s, 10 s an epoch (extrapolated from 200 samples)" in text
    assert "1,000 samples/s, 1 s an epoch\n" in text and "10.0x" in text and "epoch 3," in text
    assert "never" in "".join(Result("train", 1000, Comparison(fast, slow, (fast,), 64, True), 20, False).lines())


def test_failures_name_their_cause(recipe):
    assert "Did you mean 'folder'" in run("bench", recipe, "--split", "foldr", fails=True).output
    mine = recipe.with_name("small.yaml")
    mine.write_text("output: small\nsplits: {train: {images: pets, on_error: skip, transforms: [RandomCrop: 11]}}")
    assert "crop" in run("bench", mine, "--seconds", 0.04, fails=True).output.splitlines()[-1].lower()
