"""A `cached()` step is stored, or it is an error that says why."""

import json

import pytest
import torch
from torch.utils import data
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import cachecomp
from cachecomp import cached
from cachecomp.compiler import pipelines
from tests.support import assert_same, assert_serves, manifest_of, samples

SMALL = T.Resize((8, 8))


def mirror(image):
    return T.functional.hflip(image)


def unknown(image):
    return image


class Twice:
    """Keeps state, so it is not opened."""

    def __init__(self, transform):
        self.transform, self.calls = transform, 0

    def __call__(self, image):
        self.calls += 1
        return self.transform(image), self.transform(image)


@pytest.mark.parametrize(
    ("steps", "why"),
    [
        ([T.RandomCrop(4), cached(mirror)], "after RandomCrop, which is random"),
        ([unknown, SMALL, cached(mirror)], "after unknown, which is not known to be deterministic"),
        ([T.FiveCrop(4), cached(mirror)], "after FiveCrop, which would multiply the size"),
        ([T.RandomApply([cached(mirror)])], "inside RandomApply"),
        ([v2.RandomChoice([SMALL, v2.Compose([SMALL, cached(mirror)])])], "inside RandomChoice"),
        ([T.Lambda(cached(mirror)), T.RandomCrop(4), T.RandomOrder([cached(mirror)])], "inside (Lambda|RandomOrder)"),
        ([Twice(T.Compose([cached(mirror), T.RandomCrop(4)]))], "inside Twice"),
    ],
)
def test_a_build_says_why(photos, tmp_path, steps, why):
    with pytest.raises(cachecomp.CacheError, match=rf"cached\(mirror\) cannot be stored: it (comes|is) {why}"):
        cachecomp.build(ImageFolder(photos, T.Compose(steps)), tmp_path)


class Pairs(data.Dataset):
    def __init__(self, transforms):
        self.transforms = transforms

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.transforms(torch.full((1, 8, 8), index), torch.ones(1, 8, 8))


def test_after_another_live_pipeline(tmp_path):
    with pytest.raises(cachecomp.CacheError, match="another pipeline, whose RandomCrop is live"):
        cachecomp.build(Pairs(v2.RandomCrop(4)), tmp_path, transform={1: cached(mirror)})


def test_a_built_cache_takes_no_further_cached_step(photos, tmp_path):
    cache = cachecomp.build(ImageFolder(photos, steps := T.Compose([SMALL, T.ToTensor()])), tmp_path)
    for later in ([SMALL, cached(mirror)], [SMALL, T.RandomApply([cached(mirror)])], [SMALL, Twice(cached(mirror))]):
        for give in (cache.with_transform, lambda t: setattr(cache, "transform", t)):
            with pytest.raises(cachecomp.CacheError, match=r"cached\(mirror\) is not among the steps"):
                give(T.Compose(later))
        with pytest.raises(cachecomp.CacheError, match="Build a cache for this pipeline"):
            cachecomp.open(tmp_path, transform=T.Compose(later))
    steps.transforms.append(cached(mirror))
    with pytest.raises(cachecomp.CacheError, match=r"cached\(mirror\) is not among the steps"):
        cache[0]


@pytest.mark.parametrize("tail", [[], [T.Normalize([0.1] * 3, [2] * 3)], [T.CenterCrop(4)]])
def test_after_a_conversion_it_is_stored(photos, tmp_path, tail):
    dataset = ImageFolder(
        photos, T.Compose([SMALL, T.ToTensor(), T.Normalize([0.5] * 3, [0.2] * 3), cached(mirror), *tail])
    )
    cachecomp.build(dataset, tmp_path)
    assert_serves(cachecomp.open(tmp_path), dataset)  # It has no code, so the step cannot be live.


@pytest.mark.parametrize("last", [cached(mirror), T.RandomApply([cached(mirror)], 1)])
def test_a_cache_that_was_built_with_a_live_one_still_opens(photos, tmp_path, monkeypatch, last):
    dataset = ImageFolder(photos, T.Compose([SMALL, unknown, last, T.ToTensor()]))
    with monkeypatch.context() as patch:  # As the first release did.
        patch.setattr(pipelines, "refuse_live_cached", lambda *args: None)
        cachecomp.build(dataset, tmp_path)
    assert "mirror" not in json.dumps(manifest_of(tmp_path)["pipelines"][0]["cached"])
    cache = cachecomp.open(tmp_path, transform=dataset.transform)
    assert_same(samples(cache), samples(dataset))
    dataset.transform.transforms.append(T.CenterCrop(2))
    assert_same(samples(cache), samples(dataset))
