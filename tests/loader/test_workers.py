import os
import resource
import time

import pytest
import torch
from torch.utils import data
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import cachecomp
from cachecomp import machine
from tests.support import EVAL, assert_same

SETTINGS = {"offset": 0}


def cropping():
    return T.Compose([T.CenterCrop(8), T.ToTensor()])


def test_an_error_in_worker_init_fn_is_raised(numbers):
    def broken(_):
        raise RuntimeError("no such licence")

    with pytest.raises(RuntimeError, match="no such licence"):
        list(cachecomp.DataLoader(numbers[1], 8, num_workers=1, worker_init_fn=broken))


def test_a_worker_init_fn_can_edit_a_fused_step(photo_cache):
    def init(_):
        data.get_worker_info().dataset.dataset.transform.transforms[0].size = (4, 4)

    cache = photo_cache.with_transform(cropping())
    loader = cachecomp.DataLoader(data.Subset(cache, [0, 1]), 2, num_workers=1, worker_init_fn=init)
    assert [images.shape[-1] for _ in range(2) for images, _ in loader] == [4, 4]
    assert cache[0][0].shape[-1] == 8


def test_steps_follow_the_default_dtype_of_their_process(photos, photo_cache):
    def init(_):
        torch.set_default_dtype(torch.float64)

    cache, folder = photo_cache.with_transform(cropping()), ImageFolder(photos, cropping())
    expected = list(data.DataLoader(folder, 20, num_workers=1, worker_init_fn=init))
    assert_same(list(cachecomp.DataLoader(cache, 20, num_workers=1, worker_init_fn=init)), expected)
    loader = cachecomp.DataLoader(cache, 20)
    assert next(iter(loader))[0].dtype == cache[0][0].dtype == torch.float32
    try:
        init(0)
        assert_same([*loader, cache[0]], [*expected, folder[0]])
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_worker_init_fn_can_edit_a_subset(numbers):
    def init(_):
        data.get_worker_info().dataset.indices[0] = 7

    loader = cachecomp.DataLoader(data.Subset(numbers[1], torch.arange(2)), 2, num_workers=1, worker_init_fn=init)
    assert next(iter(loader))[0].tolist() == [7, 1]


def test_a_step_sees_the_globals_that_worker_init_fn_sets(photo_cache):
    cache = photo_cache.with_transform({0: EVAL, 1: lambda label: label + SETTINGS["offset"]})
    loader = cachecomp.DataLoader(cache, 40, num_workers=1)
    loader.worker_init_fn = lambda _: SETTINGS.update(offset=10)
    assert next(iter(loader))[1].tolist() == [label + 10 for label in cache.targets]


class Tagged:
    tag = 0

    def __call__(self, image):
        return image.size[0], self.tag, os.getpid()


def test_persistent_workers_last_until_a_step_is_edited(photo_cache):
    transform = T.Compose([T.CenterCrop(8), Tagged()])
    cache = photo_cache.with_transform(transform)
    loader = cachecomp.DataLoader(cache, sampler=[0], num_workers=1, persistent_workers=True)

    def epoch():
        ((seen, _),) = loader
        return list(map(int, seen))

    assert epoch() == epoch()
    transform.transforms[0].size = (4, 4)
    assert epoch()[:2] == [4, 0]
    transform.transforms[1].tag = 1
    assert epoch()[:2] == [4, 1]
    loader.collate_fn = len
    assert list(loader) == [1]


def test_batches_may_overtake_a_slow_one(numbers, tmp_path):
    def first_waits(index):
        while index == 0 and not (tmp_path / "go").exists():
            time.sleep(0.005)
        return index

    batches = iter(
        loader := cachecomp.DataLoader(numbers[1].with_transform(first_waits), 27, num_workers=2, in_order=False)
    )
    assert next(batches)[0][0] == 27
    (tmp_path / "go").touch()
    with pytest.raises(ValueError, match="between epochs"):
        loader.state_dict()
    assert [int(indices[0]) for indices, _ in batches] == [0]
    assert loader.state_dict()["progress"]["finished"]


def test_automatic_workers_go_on_when_shared_memory_runs_out(numbers, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 2)

    def step(index):
        time.sleep(0.001)
        if index >= 28 and data.get_worker_info():  # From here on, no file can grow, and shared memory is one.
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        return index, torch.rand(()), data.get_worker_info() is not None

    def epoch(**options):
        torch.manual_seed(0)
        return [batch[0] for batch in cachecomp.DataLoader(numbers[1].with_transform(step), 4, **options)]

    ours = epoch()
    assert_same([batch[:2] for batch in ours], [batch[:2] for batch in epoch(num_workers=0)])
    assert [bool(batch[2][0]) for batch in ours] == [False] * 2 + [True] * 5 + [False] * 7
    with pytest.raises(RuntimeError, match="too large"):
        epoch(num_workers=1)
