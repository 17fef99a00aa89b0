"""A built cache has the attributes of its dataset."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as T

import cachecomp
from tests.support import assert_same, make_folder, run_python


def test_a_folders_attributes_follow_the_samples_that_were_kept(tmp_path):
    folder = datasets.ImageFolder(make_folder(tmp_path / "data", 9), T.ToTensor())
    cache = cachecomp.build(folder, tmp_path / "cache")
    for name in ("samples", "imgs", "root", "targets", "classes", "class_to_idx", "extensions", "loader"):
        assert getattr(cache, name) == getattr(folder, name)
    with open(folder.samples[4][0], "wb") as file:
        file.write(b"no image")
    cache = cachecomp.build(folder, tmp_path / "cache", on_error="skip")
    kept = folder.samples[:4] + folder.samples[5:]
    for holder in (cache, pickle.loads(pickle.dumps(cache)), cachecomp.open(cache.path)):
        assert holder.samples == holder.imgs == kept
        assert holder.targets == [label for _, label in kept] == [label for _, label in holder]
    assert not hasattr(cache, "coco")


class Rows(data.Dataset):
    names = ("even", "odd")

    def __init__(self):
        self.targets, self.scale, self.note = torch.arange(10) % 2, 2, None
        self.data = np.arange(20.0).reshape(10, 2)
        self.frame = pd.DataFrame({"weight": np.arange(10.0)})
        self.classes = [("even", "pair"), ("odd",)]
        self.options, self._ids = {"fold": 1}, list(range(100, 110))

    def __len__(self):
        return 10

    def __getitem__(self, index):
        if index == 3:
            raise ValueError("a bad row")
        return self.data[index] * self.scale, int(self.targets[index])

    @property
    def odd_count(self):
        return int(self.targets.sum())

    def id_of(self, index):
        return self._ids[index]

    def annotate(self, note):
        self.note = note


@pytest.fixture
def cache(tmp_path):
    return cachecomp.build(Rows(), tmp_path, on_error="skip")


def test_attributes_keep_their_types_and_are_true_to_the_indices(cache):
    kept = [0, 1, 2, 4, 5, 6, 7, 8, 9]
    assert_same(cache.targets, Rows().targets[kept])
    assert_same(cache.data, Rows().data[kept])
    assert cache.frame.weight[3] == 4
    assert (cache.classes, cache.names, cache.scale) == (Rows().classes, Rows.names, 2)
    assert (cache.odd_count, cache.id_of(3), cache._ids[3]) == (4, 104, 104)
    cache.annotate("decides no sample")
    cache.frame["prediction"] = 0
    for clone in (copy.copy(cache), copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))):
        assert_same((clone.targets, clone.data, clone.scale), (cache.targets, cache.data, 2))
    assert len(list(cachecomp.DataLoader(cache, 9))) == 1


EDITS = {
    "a tensor": lambda cache: cache.targets.zero_(),
    "an array": lambda cache: cache.data.fill(0),
    "a list": lambda cache: cache._ids.reverse(),
    "a dict": lambda cache: cache.options.update(fold=2),
    "a frame": lambda cache: cache.frame.__setitem__("weight", 1.0),
    "an assignment": lambda cache: setattr(cache, "scale", 3),
    "a private assignment": lambda cache: setattr(cache, "_ids", []),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_that_cannot_take_effect_raises(tmp_path, edit):
    cache = cachecomp.build(dataset := Rows(), tmp_path, on_error="skip")
    with pytest.raises((cachecomp.CacheError, AttributeError, TypeError, ValueError), match=r"change|read-only"):
        EDITS[edit](cache)
        next(iter(cachecomp.DataLoader(cache)))
    assert_same([dataset.targets, dataset.data, dataset.options], [Rows().targets, Rows().data, {"fold": 1}])


def test_the_dataset_under_a_subset_cannot_be_edited_unnoticed(tmp_path):
    cache = cachecomp.build(data.Subset(Rows(), [5, 1]), tmp_path)
    assert (cache.indices, cache.dataset.scale) == ([5, 1], 2)
    cache.dataset.scale = 3
    with pytest.raises(cachecomp.CacheError, match="`dataset` was edited"):
        cache[0]


class Validation(data.Dataset):
    def __init__(self):
        self.epoch, self.is_training = 0, False

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index + self.epoch if self.is_training else index

    def set_epoch(self, epoch):
        self.epoch = epoch

    def train(self):
        self.is_training = True


def test_an_epoch_that_no_sample_reads_can_be_set(tmp_path):
    cache = cachecomp.build(Validation(), tmp_path)
    cache.set_epoch(3)
    with pytest.raises(cachecomp.CacheError, match="sets `is_training`"):
        cache.train()
    assert list(cache) == [0, 1, 2, 3]


def test_spawned_workers_have_the_attributes_and_the_cached_methods(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("""
import sys, torch, cachecomp

class Squares(torch.utils.data.Dataset):
    def __init__(self): self.names, self.step = list("abcd"), lambda: None
    def __len__(self): return 4
    def __getitem__(self, index): return index**2

class Named(torch.utils.data.Dataset):
    def __init__(self, inner): self.inner = inner
    def __len__(self): return 4
    def __getitem__(self, index): return self.inner.names[index], self.inner[index]

class Lines(torch.utils.data.Dataset):
    def __init__(self, path): self.path = path
    def __len__(self): return 4
    @cachecomp.cached
    def load(self, index): return open(self.path).read()[index]
    def __getitem__(self, index): return self.load(index), -index

if __name__ == "__main__":
    import os
    open(path := sys.argv[1] + "/lines", "w").write("wxyz")
    parts = [Named(cachecomp.build(Squares(), sys.argv[1] + "/a")), cachecomp.build(Lines(path), sys.argv[1] + "/b")]
    os.remove(path)
    loader = cachecomp.DataLoader(parts[0] + parts[1], 8, num_workers=1, multiprocessing_context="spawn")
    for names, numbers in loader: print("".join(names), numbers.tolist())
""")
    printed = run_python(
        "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]], check=True)", script, tmp_path
    )
    assert printed == "abcdwxyz [0, 1, 4, 9, 0, -1, -2, -3]\n"
