"""`dtype` and `memory_format` are for the model's input, and never for targets."""

import pytest
import torch
from torch.utils import data
from torchvision import transforms as T

import cachecomp
from cachecomp.loader.nested import leaves
from tests.support import EVAL, assert_same

HALF = torch.bfloat16
FLOATS = T.Compose([T.ConvertImageDtype(torch.float32)])
AUGMENTED = T.Compose([T.RandomHorizontalFlip(1), T.ConvertImageDtype(torch.float32)])


def values(*shape):
    return torch.linspace(0.1, 208_500, torch.Size(shape).numel()).view(shape)


def pixels(seed):
    return torch.randint(256, (3, 4, 5), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)


class Made(data.Dataset):
    def __init__(self, sample, transform=None):
        self.sample, self.transform = sample, transform

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return self.sample(self.transform, index)


def assert_casts(ours, theirs, places):
    """Of the batches' tensors, those at `places` are cast and the others are untouched."""
    for one, other in zip(ours, theirs, strict=True):
        expected = [leaf.to(HALF) if place in places else leaf for place, leaf in enumerate(leaves(other))]
        assert_same(leaves(one), expected)
        assert type(one) is type(other)


SAMPLES = {
    "a price": ((values(7), values(1)), [0]),
    "features and a heat map": ((values(7), values(1, 4, 4)), [0]),
    "token ids": ((torch.ones(9, dtype=torch.int64), values(1)), []),
    "depth": ((values(3, 4, 5), values(1, 4, 5)), [0]),
    "an image as target": ((values(1, 4, 5), values(3, 4, 5)), [0]),
    "boxes": ((values(3, 4, 5), {"boxes": values(2, 4)}), [0]),
    "the label first": ((1, values(3, 4, 5)), [1]),
    "views": (([values(3, 4, 5), values(3, 2, 2)], values(3)), [0, 1]),
    "named": ({"depth": values(1, 4, 5), "image": values(1, 4, 5)}, [1]),
    "one in colour": ({"y": values(1, 4, 5), "x": values(3, 4, 5)}, [1]),
    "a grey input": ({"input": values(1, 4, 5), "target": values(3, 4, 5)}, [0]),
    "alone": (values(7), [0]),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_the_input_among_floats(tmp_path, name):
    sample, places = SAMPLES[name]
    dataset = [sample] * 5
    for source in (dataset, cachecomp.build(dataset, tmp_path, workers=1)):
        for size in (2, None):
            assert_casts(cachecomp.DataLoader(source, size, dtype=HALF), data.DataLoader(dataset, size), places)


IMAGES = {
    "an image as target": (lambda t, n: (t(pixels(n)), t(pixels(n + 9))), FLOATS, [0]),
    "two views": (lambda t, n: (t(pixels(n)), t(pixels(n)), values(3)), FLOATS, [0, 1]),
    "an augmented pair": (lambda t, n: (t(pixels(n)), t(pixels(n + 9)), values(3)), AUGMENTED, [0, 1]),
    "the target first": (lambda t, n: (values(2), t(pixels(n))), FLOATS, [1]),
    "a dict": (lambda t, n: {"x": t(pixels(n)), "y": values(3, 4, 5)}, FLOATS, [0]),
    "a dict of two": (lambda t, n: {"mask": t(pixels(n + 9)), "image": t(pixels(n))}, FLOATS, [1]),
}


@pytest.mark.parametrize("name", IMAGES)
def test_the_input_among_stored_images(tmp_path, name):
    sample, transform, places = IMAGES[name]
    cache = cachecomp.build(Made(sample, transform), tmp_path, workers=1)
    ours = list(cachecomp.DataLoader(cache, 2, dtype=HALF, memory_format=torch.channels_last))
    assert_casts(ours, cachecomp.DataLoader(cache, 2), places)
    tensors = leaves(ours[0])
    assert [place for place, leaf in enumerate(tensors) if not leaf.is_contiguous()] == places


def mixed(samples):
    images, labels = data.default_collate(samples)
    return labels.float().softmax(0), images


@pytest.mark.parametrize(
    ("collate_fn", "places"),
    [(list, [0, 2]), (lambda samples: tuple(zip(*samples, strict=True)), [0, 1]), (lambda s: mixed(s)[::-1], [0])],
    ids=["samples", "zipped", "soft labels"],
)
def test_with_a_collate_fn_of_ones_own(tmp_path, collate_fn, places):
    dataset = Made(lambda t, n: (t(pixels(n)), values(2, 4)), FLOATS)
    cache = cachecomp.build(dataset, tmp_path, workers=1)
    ours = cachecomp.DataLoader(cache, 2, drop_last=True, collate_fn=collate_fn, dtype=HALF)
    assert_casts(ours, data.DataLoader(dataset, 2, drop_last=True, collate_fn=collate_fn), places)


def test_a_collate_fn_that_moves_the_image(tmp_path):
    cache = cachecomp.build(Made(lambda t, n: (t(pixels(n)), n), FLOATS), tmp_path, workers=1)
    ours = cachecomp.DataLoader(cache, 2, collate_fn=mixed, dtype=HALF)
    assert_casts(ours, data.DataLoader(cache, 2, collate_fn=mixed), [1])


def test_members_are_named_where_there_is_no_image(tmp_path):
    dataset = [{"price": values(1), "features": values(7), "kind": 3}] * 5
    cache = cachecomp.build(dataset, tmp_path, workers=1)
    assert_casts(cachecomp.DataLoader(cache, 2, dtype={"features": HALF}), data.DataLoader(dataset, 2), [1])
    for dtype, message in ((HALF, "Name the members"), ({"feature": HALF}, "'features'"), ({"kind": HALF}, "no float")):
        with pytest.raises(ValueError, match=message):
            next(iter(cachecomp.DataLoader(cache, 2, dtype=dtype)))


@pytest.mark.parametrize(
    "sample",
    [
        {"sketch": values(1, 4, 5), "target": values(3, 4, 5)},
        {"grey": values(1, 4, 5), "colour": values(3, 4, 5)},
        {"tokens": torch.ones(9, dtype=torch.int64), "target": values(3, 4, 5)},
        (torch.ones(9, dtype=torch.int64), values(3, 4, 5)),
        ({"features": values(7), "price": values(1)}, 1),
    ],
    ids=["a target in colour", "two images", "named token ids", "token ids", "nested"],
)
@pytest.mark.parametrize("size", [2, None])
def test_an_input_that_could_be_a_target_is_not_guessed(sample, size):
    with pytest.raises(ValueError, match="Name the members"):
        next(iter(cachecomp.DataLoader([sample] * 2, size, dtype=HALF)))


def test_a_target_that_a_live_step_makes_keeps_its_precision(photo_cache):
    cache = photo_cache.with_transform(T.Compose([EVAL, lambda image: {"input": image, "depth": image[:1] * 208_500}]))
    assert_casts(cachecomp.DataLoader(cache, 20, dtype=HALF), data.DataLoader(cache, 20), [0])


def test_a_named_member_is_cast_in_its_kernel(tmp_path):
    cache = cachecomp.build(Made(IMAGES["an image as target"][0], FLOATS), tmp_path, workers=1)
    assert_casts(cachecomp.DataLoader(cache, 2, dtype={1: HALF}), cachecomp.DataLoader(cache, 2), [1])


def test_options_that_are_assigned_later_count(tmp_path):
    dataset = Made(lambda t, n: (t(pixels(n)), n), FLOATS)
    loader = cachecomp.DataLoader(cachecomp.build(dataset, tmp_path, workers=1), 2, dtype=torch.half)
    list(loader)
    loader.dtype, loader.memory_format, loader.batch_sampler.batch_size = torch.double, torch.channels_last, 5
    images, _ = next(iter(loader))
    assert_same(images, data.default_collate([dataset[n][0] for n in range(5)]).double())
    assert images.is_contiguous(memory_format=torch.channels_last)
    loader.dtype, loader.memory_format, loader.device = None, None, "meta"
    images, _ = next(iter(loader))
    assert (images.dtype, images.is_contiguous(), images.is_meta) == (torch.float, True, True)
    loader.collate_fn, loader.batch_transform = len, str
    assert list(loader) == ["5"]
    loader.dtype = torch.int8
    with pytest.raises(ValueError, match="dtype"):
        iter(loader)
