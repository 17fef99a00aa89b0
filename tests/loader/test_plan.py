"""`explain()` and `worker_type`: where batches are made can be read and chosen, and changes no batch."""

import logging
import os
import random
import threading
import time

import pytest
import torch
from torch.utils import data
from torchvision import transforms as T

import cachecomp
from cachecomp import machine
from cachecomp.steps import rng
from tests.support import EVAL, TRAIN, assert_same


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 2)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)


def noisy(image):
    return image + torch.rand(()) + random.random()


def process_id(_):
    return os.getpid()


@pytest.mark.parametrize(
    ("transform", "options", "expected"),
    [
        (EVAL, {}, ["ToTensor on 0: fused", "Workers: 2 threads, up to 4 reads ahead"]),
        (EVAL, {"num_workers": 0}, ["Workers: the calling thread, because num_workers=0"]),
        (EVAL, {"collate_fn": list}, ["2 threads", "In Python: collate_fn, on the calling thread"]),
        (EVAL, {"collate_fn": list, "num_workers": 1}, ["Workers: 1 process", "collate_fn, in the processes"]),
        (EVAL, {"worker_init_fn": print}, ["2 threads", "worker_init_fn: tried first"]),
        (EVAL, {"dtype": torch.half, "batch_transform": len}, ["torch.float16", "run batch_transform"]),
        (T.Compose([EVAL, noisy]), {}, ["noisy on 0: per sample", "2 threads or 2 processes"]),
        (T.Compose([EVAL, noisy]), {"num_workers": 2}, ["Workers: 2 processes, because steps run per sample"]),
    ],
)
def test_explain_tells_what_runs_where(photo_cache, transform, options, expected):
    text = cachecomp.DataLoader(photo_cache.with_transform(transform), 4, **options).explain()
    assert [part for part in expected if part not in text] == []


def test_explain_tells_why_torch_loads_a_dataset(numbers, photo_cache):
    dataset, cache = numbers
    assert "the calling thread, because rows under 256 bytes" in cachecomp.DataLoader(cache).explain()
    assert "torch's own loader, because TensorDataset is no" in cachecomp.DataLoader(cache + dataset).explain()
    mixed = cachecomp.DataLoader(cache + photo_cache, num_workers=2).explain()
    assert "differ in structure" in mixed
    assert "Workers: 2 processes" in mixed


def test_explain_changes_nothing(photo_cache):
    calls = []
    cache = photo_cache.with_transform(T.Compose([TRAIN, lambda image: calls.append(1) or noisy(image)]))

    def epochs(explains):
        torch.manual_seed(0)
        loader, batches = cachecomp.DataLoader(cache, 20, shuffle=True, worker_type="thread"), []
        for batch in (batch for _ in range(2) for batch in loader):
            batches.append(batch)
            if explains:
                before = list(map(rng.get_state, rng.global_generators())), loader.state_dict(), len(calls)
                loader.explain()
                assert (list(map(rng.get_state, rng.global_generators())), loader.state_dict(), len(calls)) == before
        return batches

    assert_same(epochs(explains=True), epochs(explains=False))


def test_the_timed_choice_is_logged_and_explained(numbers, caplog):
    slow = data.Subset(numbers[1].with_transform(lambda _: time.sleep(0.004) or os.getpid()), range(6))
    loader = cachecomp.DataLoader(slow)
    with caplog.at_level(logging.INFO, "cachecomp"):
        assert [int(pid) == os.getpid() for pid, _ in loader] == [True] * 2 + [False] * 4
    assert "Executor: process, because a batch took" in caplog.text
    assert "Workers: 2 processes, because a batch took" in loader.explain()
    assert os.getpid() not in [int(pid) for pid, _ in loader]


@pytest.mark.parametrize("transform", [TRAIN, T.Compose([TRAIN, noisy])], ids=["fused", "per sample"])
def test_the_worker_type_changes_no_batch(photo_cache, transform):
    def epoch(worker_type):
        torch.manual_seed(0)
        return list(cachecomp.DataLoader(photo_cache.with_transform(transform), 8, True, worker_type=worker_type))

    expected = epoch("auto")
    assert_same(epoch("thread"), expected)
    assert_same(epoch("process"), expected)


def test_the_worker_type_takes_effect(numbers):
    for dataset in numbers:
        loader = cachecomp.DataLoader(dataset, 53, collate_fn=process_id, worker_type="process")
        assert list(loader) != [os.getpid()]
    loader = cachecomp.DataLoader(numbers[1], 8, collate_fn=process_id, num_workers=1)
    loader.worker_type = "thread"
    before = set(threading.enumerate())
    batches = iter(loader)
    assert next(batches) == os.getpid()
    assert set(threading.enumerate()) - before


def edits_the_transform(_):
    data.get_worker_info().dataset.transform = float


@pytest.mark.parametrize(
    ("cached", "options", "why"),
    [
        (True, {"worker_type": "process", "num_workers": 0}, "needs num_workers > 0"),
        (True, {"worker_type": "thread", "num_workers": 0}, "needs num_workers > 0"),
        (True, {"worker_type": "thread", "multiprocessing_context": "fork"}, "starts no processes"),
        (True, {"worker_type": "thread", "worker_init_fn": print, "collate_fn": list}, "could see"),
        (True, {"worker_type": "thread", "worker_init_fn": edits_the_transform}, "changes the dataset"),
        (False, {"worker_type": "thread"}, "torch's loader has no threads"),
    ],
)
def test_a_worker_type_that_cannot_be_had_is_refused(numbers, cached, options, why):
    with pytest.raises(ValueError, match=why):
        iter(cachecomp.DataLoader(numbers[cached], 8, **options))
