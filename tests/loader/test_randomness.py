import os
import random
import time

import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision import transforms as T
from torchvision.transforms import v2

import cachecomp
from cachecomp.steps import rng
from tests.support import EVAL, TRAIN, assert_same


def noise(image):
    return image + torch.rand(()) + random.random() + np.random.rand()


PIPELINES = {"batched": TRAIN, "per sample": T.Compose([EVAL, noise]), "mixed": T.Compose([TRAIN, noise])}


@pytest.fixture(params=PIPELINES)
def cache(request, photo_cache):
    return photo_cache.with_transform(PIPELINES[request.param])


def images(loader):
    return torch.cat([batch[0] for batch in loader])


def seeded(cache, seed=0, **options):
    torch.manual_seed(seed)
    return cachecomp.DataLoader(cache, 8, **options)


def test_a_seed_reproduces_a_run_with_any_workers(cache):
    runs = [images(seeded(cache, shuffle=True, num_workers=workers)) for workers in (0, None, 1, 2)]
    assert_same(runs[1:], runs[:-1])
    assert not torch.equal(images(seeded(cache, 1)), images(seeded(cache, 2)))


def test_a_generator_alone_reproduces_a_run(cache):
    runs = [images(seeded(cache, seed, generator=torch.Generator().manual_seed(5))) for seed in (1, 2)]
    assert_same(*runs)


def test_batched_draws_do_not_depend_on_the_batch_size(photo_cache):
    runs = []
    for size in (1, 7, 40):
        torch.manual_seed(0)
        runs.append(images(cachecomp.DataLoader(photo_cache.with_transform(TRAIN), size)))
    assert_same(runs[1:], runs[:-1])


@pytest.mark.parametrize("persistent", [False, True])
def test_epochs_ranks_and_repeats_differ(cache, persistent):
    same = data.Subset(cache, [5] * 32)
    seen = []
    for rank in range(2):
        loader = seeded(same, sampler=data.DistributedSampler(same, 2, rank), persistent_workers=persistent)
        seen += [images(loader), images(loader)]
    assert len(torch.cat(seen).unique(dim=0)) >= 62


@pytest.mark.parametrize("workers", [0, None, 2])
def test_loading_does_not_disturb_the_models_numbers(cache, workers):
    def drawn(loader):
        random.seed(0)
        np.random.seed(0)
        return [(torch.rand(()).item(), random.random(), np.random.rand()) for _ in loader]

    ours = drawn(seeded(cache, shuffle=True, num_workers=workers, batch_transform=lambda batch: noise(batch[0])))
    torch.manual_seed(0)
    assert ours == drawn(data.DataLoader(range(40), 8, shuffle=True))


@pytest.mark.parametrize("workers", [0, 2])
def test_under_torchs_loader_draws_follow_its_seed(cache, workers):
    loader = data.DataLoader(data.Subset(cache, [5] * 16), 4, num_workers=workers)
    runs = []
    for seed in (0, 0, 1):
        for seeder in (torch.manual_seed, random.seed, np.random.seed):
            seeder(seed)
        runs.append(images(loader))
    assert_same(runs[0], runs[1])
    assert len(torch.cat(runs[1:]).unique(dim=0)) >= 31


@pytest.mark.parametrize(
    ("before", "kind"),
    [
        ([T.RandomCrop(8)], "Image"),
        ([T.RandomCrop(8), np.asarray], "ndarray"),
        ([v2.ToImage(), v2.RandomCrop(8)], "Image"),
        ([TRAIN], "Tensor"),
    ],
)
def test_an_unknown_step_gets_the_type_that_it_would_have_been_given(photos, photo_cache, before, kind):
    from torchvision.datasets import ImageFolder

    transform = T.Compose([*before, lambda value: f"{type(value).__module__} {type(value).__name__}"])
    names, _ = next(iter(cachecomp.DataLoader(photo_cache.with_transform(transform), 2)))
    assert names == (ImageFolder(photos, transform)[0][0],) * 2
    assert names[0].endswith(kind)


def test_slow_python_moves_to_processes_by_itself(photo_cache):
    cache = photo_cache.with_transform(lambda image: time.sleep(0.001) or os.getpid())
    loader = cachecomp.DataLoader(data.ConcatDataset([cache] * 4), 16)
    if loader.num_workers < 2:
        pytest.skip("one core")
    assert len(set(images(loader).tolist()) - {os.getpid()}) == loader.num_workers


def test_several_views(photo_cache):
    cache = photo_cache.with_transform(lambda image: [TRAIN(image), TRAIN(image)])
    (first, second), labels = next(iter(cachecomp.DataLoader(cache, 8)))
    assert first.shape == second.shape == (8, 3, 16, 16)
    assert labels.shape == (8,)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("mixer", [v2.MixUp, v2.CutMix])
def test_mixing_through_batch_transform(photo_cache, mixer):
    def run():
        return list(seeded(photo_cache.with_transform(EVAL), shuffle=True, batch_transform=mixer(num_classes=3)))

    labels = torch.cat([labels for _, labels in run()])
    torch.testing.assert_close(labels.sum(1), torch.ones(40))
    assert len(labels.unique()) > 5
    assert_same(run(), run())


def test_workers_can_be_spawned(photo_cache):
    cache = photo_cache.with_transform(T.Compose([TRAIN, T.RandomPerspective()]))
    spawned = images(seeded(data.Subset(cache, range(9)), num_workers=1, multiprocessing_context="spawn"))
    assert_same(spawned, images(seeded(data.Subset(cache, range(9)), num_workers=0)))


class HoldsGenerators:
    def __init__(self):
        self.held = np.random.default_rng(), np.random.RandomState(), random.Random(), torch.Generator()

    def __call__(self, image):
        *plain, torchs = self.held
        return torch.tensor([*(each.random() for each in plain), torch.rand((), generator=torchs, dtype=torch.double)])


def test_generators_that_a_step_holds_repeat_in_no_worker_or_epoch(photo_cache):
    cache = photo_cache.with_transform(HoldsGenerators())
    loader = seeded(cache, num_workers=2)
    drawn = torch.cat([images(loader), images(loader)])
    assert len(drawn.unique()) == drawn.numel()
    assert_same(images(seeded(cache, num_workers=0)), drawn[:40])


@pytest.mark.parametrize("normals", [0, 1, 2])
def test_numpys_state_is_kept_with_its_spare_normal(normals):
    np.random.seed(3), np.random.randn(normals)
    expected = np.random.get_state()
    with rng.kept():
        rng.seed_globals(1), np.random.randn()
    assert_same(np.random.get_state(), expected)
