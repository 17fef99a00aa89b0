"""A dataset without cached steps is written a run of samples at a time, with the same results and errors."""

import random

import numpy as np
import pytest
import torch

import cachecomp
from cachecomp import tuning
from tests.support import assert_same, manifest_of, samples

ROWS = 3000


class Made(torch.utils.data.Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return self.make(index)


def test_a_buffer_that_is_filled_again_for_each_sample(tmp_path):
    buffer = np.zeros((3, 2))
    tensor, listed = torch.from_numpy(buffer), [0]

    def fill(index):
        buffer[:], listed[0] = index, index
        return {"tensor": tensor[: 1 + index % 3], "strided": tensor.T, "array": buffer[0], "list": listed}

    cache = cachecomp.build(Made(fill), tmp_path, workers=1)
    for index, sample in enumerate(cache.__getitems__(range(ROWS))):
        assert_same(sample, fill(index))


def test_tensors_that_numpy_cannot_view(tmp_path):
    def make(index):
        plain = torch.full((2,), float(index))
        return plain.requires_grad_(index % 7 == 1), torch.complex(plain, plain).detach().conj()

    assert_same(samples(cachecomp.build(Made(make), tmp_path, workers=1))[:99], [make(index) for index in range(99)])


@pytest.mark.parametrize("bad", [(0, 63, 64, 65, 700, ROWS - 1), range(100, 300)], ids=["scattered", "together"])
def test_bad_samples_within_runs(tmp_path, bad):
    def make(index):
        if index in bad:
            raise ValueError("no good")
        return index, None if index == 701 else 0.5

    with pytest.raises(cachecomp.CacheError, match=r"sample \d+: ValueError: no good"):
        cachecomp.build(Made(make), tmp_path / "raises", workers=1)
    cache = cachecomp.build(Made(make), tmp_path / "skips", on_error="skip", workers=1)
    good = [index for index in range(ROWS) if index not in bad]
    assert samples(cache) == list(map(make, good))
    assert cache.source_indices.tolist() == good


def test_a_fault_of_the_machine_within_a_run_is_not_skipped(tmp_path):
    def make(index):
        if index == 1001:
            raise OSError(5, "the disk")
        return index

    with pytest.raises(cachecomp.CacheError, match="Cannot read sample 1001"):
        cachecomp.build(Made(make), tmp_path, on_error="skip", workers=1)


def test_one_random_sample_within_a_run_is_named(tmp_path):
    for number, draw in enumerate([random.random, lambda: np.random.default_rng().random()]):
        dataset = Made(lambda index, draw=draw: draw() if index == 1001 else 0.5)
        with pytest.raises(cachecomp.CacheError, match="sample 1001"):
            cachecomp.build(dataset, tmp_path / str(number), workers=1)


def test_samples_that_seed_their_own_generator_are_stored(tmp_path):
    def make(index):
        return np.random.default_rng(index).random() if index % 50 == 7 else 0.5

    assert samples(cachecomp.build(Made(make), tmp_path, workers=1)) == list(map(make, range(ROWS)))


@pytest.mark.parametrize(("seconds", "shards"), [(1.0, 1), (0.0, 47)], ids=["quick", "slow"])
def test_only_quick_rows_share_few_shards(tmp_path, monkeypatch, seconds, shards):
    monkeypatch.setattr(tuning, "TINY_ROW_SECONDS", seconds)
    cachecomp.build(Made(float), tmp_path, workers=1)
    assert len(manifest_of(tmp_path)["fields"]["sample"]["shards"]) == shards
