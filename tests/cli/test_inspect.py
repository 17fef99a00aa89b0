import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import cachecomp
from cachecomp.tools import pixels, summary
from tests.cli.tool_helpers import run, write_images


def inspected(path, *options):
    return json.loads(run("inspect", path, "--json", *options).stdout)


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    """Unequal sizes, a broken file, and a live step of the user's own."""
    root = tmp_path_factory.mktemp("pets")
    write_images(root / "data" / "cat", 30, lambda number: (10 + number, 20))
    write_images(root / "data" / "two\nlines", 7, (12, 25), seed=1)
    (root / "data" / "cat" / "bad.png").write_bytes(b"no")
    steps = T.Compose([T.Pad(0), T.RandomCrop(8), lambda image: image, T.ToTensor()])
    return cachecomp.build(ImageFolder(root / "data", steps), root / "train", on_error="skip", workers=1)


@pytest.mark.parametrize("at_once", [1 << 17, 100])
def test_mean_and_std_are_those_of_all_pixels_after_totensor(pets, monkeypatch, at_once):
    monkeypatch.setattr(pixels, "_VALUES_AT_ONCE", at_once)
    values = torch.cat([T.ToTensor()(Image.open(path)).flatten(1) for path in pets.paths], 1).double()
    found = inspected(pets.path)["train"]["fields"]["image"]["pixels"]
    assert found["mean"] == pytest.approx(values.mean(1).tolist(), rel=1e-6) and found["sample"] is None
    assert found["std"] == pytest.approx(values.std(1, correction=0).tolist(), rel=1e-6)


def test_it_tells_shapes_classes_steps_and_skipped_files(pets):
    text = run("inspect", pets.path).output
    for fact in ["37 samples", "3 x 10..39 x 20..25", "30  cat", " 7  two\\nlines", "cached  Pad", "bad.png"]:
        assert fact in text
    assert "RandomCrop(8, 8), <lambda> (your own), ToTensor" in text


def test_a_huge_cache_is_sampled_and_says_so(pets, monkeypatch):
    whole = inspected(pets.path)
    monkeypatch.setattr(summary, "EXACT_BYTES", 20_000)
    sampled = inspected(pets.path)
    found = sampled["train"]["fields"]["image"]["pixels"]
    assert 1 < found["sample"]["images"] < 37 and sampled == inspected(pets.path) != whole
    assert found["mean"] == pytest.approx(whole["train"]["fields"]["image"]["pixels"]["mean"], abs=0.02)
    assert f"a sample of {found['sample']['images']} images, seed 0" in run("inspect", pets.path).output
    assert inspected(pets.path, "--exact") == whole


@pytest.mark.parametrize("format", ["npy", "zarr"])
def test_float_images_are_taken_as_stored_and_bare_labels_are_counted(tmp_path, format):
    images = torch.randn(9, 6, 7, 2, dtype=torch.float64) + 1e9
    cachecomp.build(TensorDataset(images, torch.tensor([5] * 8 + [-1])), tmp_path / "c", format=format)
    fields = inspected(tmp_path / "c")["c"]["fields"]
    assert fields["0"]["pixels"]["std"] == pytest.approx(images.std((0, 1, 2), correction=0).tolist())
    assert [(each["name"], each["count"]) for each in fields["1"]["classes"]] == [("-1", 1), ("5", 8)]


def test_a_recipes_output_shows_each_split_with_what_was_fitted(tmp_path):
    (tmp_path / "t.csv").write_text("x,kind,tags,y,fold\n1,a,p q,no,0\n3,b,q,yes,0\n9,a,,yes,1\n")
    (tmp_path / "r.yaml").write_text("""
        output: out
        fields:
          x: {type: number, column: x, standardize: true}
          kind: {type: category, column: kind}
          tags: {type: multilabel, column: tags}
          y: {type: label, column: y}
        splits: {train: {csv: t.csv, where: {fold: 0}}, test: {csv: t.csv, where: {fold: 1}}}""")
    cachecomp.build(tmp_path / "r.yaml")
    found = inspected(tmp_path / "out")
    counts = {
        (split, name): [each["count"] for each in found[split]["fields"][name]["classes"]]
        for split in found
        for name in ("tags", "y")
    }
    assert counts == {
        ("train", "tags"): [1, 2],
        ("train", "y"): [1, 1],
        ("test", "tags"): [0, 0],
        ("test", "y"): [0, 1],
    }
    assert np.allclose(found["test"]["fitted"]["x"]["mean"], 2)
    text = run("inspect", tmp_path / "out").output
    assert text.count("x: mean 2, std 1") == text.count("kind: 2 values: a, b") == 2


def test_a_folder_without_a_cache_gets_a_remedy(tmp_path):
    assert "Build it first" in run("inspect", tmp_path, fails=True).output
