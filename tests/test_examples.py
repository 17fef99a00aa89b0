import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

import cachecomp
from tests.support import assert_same, make_folder

EXAMPLES = Path(__file__).parents[1] / "examples"


def first_batches(name, folder):
    caches = cachecomp.build(shutil.copy(EXAMPLES / name, folder))
    return {split: next(iter(cachecomp.DataLoader(cache, 4))) for split, cache in caches.items()}


def shapes(batch):
    return [tuple(each.shape) for each in (batch.values() if isinstance(batch, dict) else batch)]


def test_imagenet(real_images, tmp_path):
    for split in ("train", "val"):
        (tmp_path / "data/imagenet" / split).mkdir(parents=True)
        (tmp_path / "data/imagenet" / split / "group0").symlink_to(real_images / "imagenet/group0")
    batches = first_batches("imagenet.yaml", tmp_path)
    assert shapes(batches["train"]) == shapes(batches["val"]) == [(4, 3, 224, 224), (4,)]


@pytest.mark.parametrize(
    ("recipe", "file", "saved_as", "expected"),
    [
        ("table.yaml", "titanic.csv", "titanic.csv", [(4, 4), (4, 3), (4,)]),
        ("pixels.yaml", "mnist_kaggle_50.csv", "mnist.csv", [(4, 1, 28, 28), (4,)]),
    ],
)
def test_tables(real_data, tmp_path, recipe, file, saved_as, expected):
    (tmp_path / "data").mkdir()
    shutil.copy(real_data / "tables" / file, tmp_path / "data" / saved_as)
    assert shapes(first_batches(recipe, tmp_path)["train"]) == expected


def test_text(real_data, tmp_path):
    (tmp_path / "data").mkdir()
    shutil.copy(real_data / "sentiment/sentiment.test.data", tmp_path / "data/reviews.tsv")
    model = {"type": "WordLevel", "vocab": {"[UNK]": 0, "[PAD]": 1}, "unk_token": "[UNK]"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (tmp_path / "data/tokenizer.json").write_text(json.dumps(tokenizer))
    batch = first_batches("text.yaml", tmp_path)["val"]
    assert (list(batch["tokens"]), shapes(batch["tokens"])) == (["input_ids", "attention_mask"], [(4, 128)] * 2)


def test_photos(tmp_path):
    make_folder(tmp_path / "data", 20, ["photos"]), make_folder(tmp_path / "data", 5, ["unlabelled"])
    rows = [f"{n:05},{['sky', 'sea sky', 'land'][n % 3]},{n % 5}" for n in range(20)]
    (tmp_path / "data/photos.csv").write_text("\n".join(["id,tags,fold", *rows]))
    batches = first_batches("photos.yaml", tmp_path)
    assert shapes(batches["train"]) == shapes(batches["val"]) == [(4, 3, 224, 224), (4, 3)]
    assert batches["test"].shape == (4, 3, 224, 224)


def test_dataset(tmp_path, cifar, monkeypatch):
    (tmp_path / "work").mkdir(), (tmp_path / "work/data").symlink_to(tmp_path)
    monkeypatch.chdir(tmp_path / "work")
    assert shapes(first_batches("dataset.yaml", tmp_path / "work")["train"]) == [(4, 3, 32, 32), (4,)]


def test_training_that_is_stopped_and_resumed_ends_with_the_same_weights(tmp_path, monkeypatch):
    make_folder(tmp_path / "images", 12)
    split = "{imagefolder: images, transforms: [{RandomResizedCrop: 32}, ToTensor]}"
    (tmp_path / "small.yaml").write_text(f"{{output: cache, splits: {{train: {split}, val: {split}}}}}")
    cachecomp.build(tmp_path / "small.yaml")

    def train(name, *more):
        options = ["--model", "shufflenet_v2_x0_5", "--epochs", 2, "--batch-size", 6, "--checkpoint", tmp_path / name]
        monkeypatch.setattr(sys, "argv", list(map(str, ["train", tmp_path / "cache", *options, *more])))
        runpy.run_path(str(EXAMPLES / "train_imagenet.py"), run_name="__main__")
        return torch.load(tmp_path / name)

    assert train("stopped.pt", "--max-steps", 1)["schedule"]["last_epoch"] == 1
    assert_same(train("stopped.pt")["model"], train("whole.pt")["model"])
