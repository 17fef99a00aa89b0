"""An edit to a cache or its transforms takes effect as it would on the original dataset, or raises."""

import collections
import copy
import functools
import gc
import json
import operator
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import cachecomp
from tests.support import assert_same, assert_serves, make_folder, samples


class Scale:
    def __init__(self):
        self.factor, self.table, self.weights = 1.0, {"offsets": [0.0]}, np.zeros(1000)

    def __call__(self, value):
        return value * self.factor + self.table["offsets"][0] + self.weights[500]


def pipeline():
    """Its results are the same each time, although all but the Resize stays live."""
    return T.Compose(
        [
            T.Resize((12, 12)),
            T.RandomHorizontalFlip(0),
            T.CenterCrop(8),
            T.Compose([]),
            T.RandomApply([T.RandomVerticalFlip(1)], 1),
            T.ToTensor(),
            nn.Sequential(T.Normalize([0.0] * 3, torch.ones(3))),
        ]
    )


EDITS = {
    "size": lambda steps: setattr(steps[2], "size", (6, 6)),
    "size as a number": lambda steps: setattr(steps[2], "size", 5),
    "chance": lambda steps: setattr(steps[1], "p", 1),
    "replace": lambda steps: operator.setitem(steps, 2, T.CenterCrop(3)),
    "append": lambda steps: steps.append(torch.neg),
    "insert": lambda steps: steps.insert(1, T.RandomInvert(1)),
    "pop": lambda steps: steps.pop(2),
    "empty nested Compose": lambda steps: steps[3].transforms.append(T.Pad(1)),
    "in RandomApply": lambda steps: setattr(steps[4].transforms[0], "p", 0),
    "into RandomApply": lambda steps: steps[4].transforms.append(T.RandomInvert(1)),
    "into Sequential": lambda steps: steps[6].append(T.CenterCrop(2)),
    "in a list": lambda steps: operator.setitem(steps[6][0].mean, 1, 0.5),
    "in a tensor": lambda steps: steps[6][0].std.mul_(2),
    "another tensor": lambda steps: setattr(steps[6][0], "std", torch.full((3,), 4.0)),
    "hook": lambda steps: steps[6][0].register_forward_hook(lambda step, given, result: -result),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("few"), 6)


@pytest.fixture(scope="module")
def path(folder, tmp_path_factory):
    return cachecomp.build(ImageFolder(folder, pipeline()), tmp_path_factory.mktemp("edits")).path


def assert_close(ours, theirs):
    """Kernels may differ from torchvision in the last bits where a step is random."""
    torch.testing.assert_close(list(ours), list(theirs), rtol=0, atol=1e-5)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_to_a_live_step_takes_effect(folder, path, edit):
    dataset = ImageFolder(folder, pipeline())
    cache = cachecomp.build(dataset, path)
    assert cache.transform is dataset.transform
    sibling = copy.copy(cache)
    loaders = [cachecomp.DataLoader(cache, 4), data.DataLoader(sibling, 4)]
    loaders.append(cachecomp.DataLoader(data.Subset(cache + sibling, [0, 7, 2, 9, 4, 11]), 4))
    before = list(loaders[0])
    for loader in loaders[1:]:
        assert_same(list(loader), before)
    EDITS[edit](dataset.transform.transforms)
    expected = list(data.DataLoader(dataset, 4))
    assert not torch.equal(expected[0][0], before[0][0])
    assert_close(samples(cache), samples(dataset))
    for loader in loaders:
        assert_close(loader, expected)


def by_build(folder, path, transform):
    return cachecomp.build(ImageFolder(folder, transform.transforms[0]), path, transform=transform.transforms[1])


@pytest.mark.parametrize("make", [by_build, lambda _, path, transform: cachecomp.open(path, transform=transform)])
def test_steps_that_were_added_or_given_again_can_be_edited(folder, path, make):
    added = T.Compose([])
    whole = T.Compose([pipeline(), added])
    cache = make(folder, path, whole)
    cache[0]
    added.transforms.append(torch.neg)
    assert_close(samples(cache), samples(ImageFolder(folder, whole)))
    cache.transform.transforms.append(torch.neg)
    assert_close(samples(cache), samples(ImageFolder(folder, pipeline())))


def test_an_opened_cache_is_edited_through_its_transform(path):
    cache = cachecomp.open(path)
    loader = cachecomp.DataLoader(cache, 6)
    for side in (8, 4, 10):
        loader.dataset.transform.transforms[2].size = (side, side)
        assert next(iter(loader))[0].shape == (6, 3, side, side)
        assert pickle.loads(pickle.dumps(cache))[0][0].shape == (3, side, side)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_follows_the_step_that_was_copied_with_it(folder, tmp_path, duplicate):
    crop = v2.RandomCrop(8)
    transform = v2.Compose([cachecomp.cached(lambda image: image.rotate(90)), crop, v2.PILToTensor()])
    cache = cachecomp.build(ImageFolder(folder, transform), tmp_path)
    other_crop, other = duplicate((crop, cache))
    other_crop.size = (4, 4)
    assert (cache[0][0].shape, other[0][0].shape) == ((3, 8, 8), (3, 4, 4))
    opened = cachecomp.open(tmp_path)
    opened.transform.transforms[1].size = (5, 5)
    assert opened[0][0].shape == (3, 5, 5)


def test_a_target_transform_can_be_edited(folder, tmp_path):
    dataset = ImageFolder(folder, pipeline(), T.Compose([]))
    cache = cachecomp.build(dataset, tmp_path)
    cache.target_transform.transforms.append(lambda label: label + 10)
    assert [label for _, label in cache] == [label for _, label in dataset] == [10, 10, 11, 11, 12, 12]


@pytest.mark.parametrize(
    "edit",
    [
        lambda steps: setattr(steps[0], "size", (14, 14)),
        lambda steps: steps.pop(0),
        lambda steps: steps.insert(0, T.RandomInvert()),
    ],
)
def test_an_edit_to_the_cached_steps_raises_until_it_is_undone(path, edit):
    cache = cachecomp.open(path)
    expected = cache[0]
    edit(cache.transform.transforms)
    for read in (lambda: cache[0], lambda: cache[:2], lambda: iter(cachecomp.DataLoader(cache))):
        with pytest.raises(cachecomp.CacheError, match="build the cache again"):
            read()
    cache.transform.transforms = pipeline().transforms
    assert_same(cache[0], expected)


@pytest.mark.parametrize("wrap", [lambda step: step, lambda step: step.__call__, functools.partial])
@pytest.mark.parametrize(
    "edit",
    [
        lambda step: setattr(step, "factor", 2.0),
        lambda step: operator.setitem(step.table["offsets"], 0, 1.0),
        lambda step: operator.setitem(step.weights, 500, 1.0),
    ],
)
def test_an_edit_to_a_cached_object_raises(tmp_path, wrap, edit):
    transform = cachecomp.cached(wrap(step := Scale()))
    caches = [cachecomp.build(data.TensorDataset(torch.ones(3, 2)), tmp_path, transform=transform)]
    caches.append(cachecomp.open(tmp_path, transform=transform))
    edit(step)
    for cache in caches:
        with pytest.raises(cachecomp.CacheError, match="was edited"):
            iter(cachecomp.DataLoader(cache))
        with pytest.raises(cachecomp.CacheError, match="cached step"):
            iter(cachecomp.DataLoader(cache.with_transform(transform)))


SHIFT = 0.0


class Module:
    """Owns a step, as a Lightning data module does."""

    factor = 2.0

    def __init__(self):
        self.options, self.cache, self.calls, self.memo, self.seen = {"offset": 1.0, "epoch": 0}, None, 0, {}, []

    def shifted(self, value):
        return value + SHIFT + self.options["offset"]

    def step(self, value):
        self.calls += 1
        self.seen.append(None)
        self.memo[len(value)] = True
        return self.shifted(value) * self.factor


def built_with(step, path):
    return cachecomp.build(data.TensorDataset(torch.ones(3, 2)), path, transform=cachecomp.cached(step), workers=1)


@pytest.mark.parametrize("step_of", [lambda owner: owner.step, lambda owner: lambda value: owner.step(value)])
@pytest.mark.parametrize("edited", ["attribute of the class", "entry", "global"])
def test_only_an_edit_to_what_a_cached_function_reads_raises(tmp_path, monkeypatch, step_of, edited):
    owner = Module()
    owner.cache = cache = built_with(step_of(owner), tmp_path)
    owner.trainer, owner.options["epoch"] = object(), 1
    expected = owner.step(torch.ones(2))
    owner.step(torch.ones(5))
    assert_same(next(iter(cachecomp.DataLoader(cache)))[0][0], expected)
    if edited == "global":
        monkeypatch.setitem(globals(), "SHIFT", 1.0)
    elif edited == "entry":
        owner.options["offset"] = 2.0
    else:
        owner.factor = 3.0
    with pytest.raises(cachecomp.CacheError, match="was edited"):
        iter(cachecomp.DataLoader(cache))


def test_assigning_a_variable_that_a_cached_function_encloses_raises(tmp_path):
    factor = 2
    cache = built_with(lambda value: value * factor, tmp_path)
    factor = 3
    with pytest.raises(cachecomp.CacheError, match="was edited"):
        cache[0]


SCRIPT = """
import argparse, functools, torch
from torchvision import transforms as T
args, MEAN, MEMO = argparse.Namespace(gain=2.0, bias=1.0, epoch=0), torch.ones(2), {}
VOCABULARY = {"get": 1.0, **{str(number): 1.0 for number in range(100)}}
class Options(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]
options = Options(factor=1.0, epoch=0)
class Settings:
    scale = 1.0
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.trainer = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), None
    @functools.cached_property
    def zero(self):
        return torch.zeros(2)
    def encode(self, value):
        return self.body(value) + self.zero
    def forward(self, value):
        return self.head(self.encode(value))
model, normalise = Model().requires_grad_(False), T.Normalize([0.0], [1.0])
def helper(value, options):
    memo = MEMO
    memo[len(memo)] = True
    return value + options.bias
@torch.no_grad()
def step(value):
    value = helper(value, args) * args.gain * Settings.scale * VOCABULARY.get(str(7)) - MEAN + 0 * len(MEMO)
    return normalise(model(value * options.factor)[None, None])
"""


@pytest.mark.parametrize(
    ("step", "code", "is_edit"),
    [
        *[("step", code, False) for code in ["args.epoch = 1", "MEAN = torch.ones(2)", "del model", "model.train()"]],
        *[("step", code, True) for code in ["args.bias = 0.5", "MEAN = torch.zeros(2)", "Settings.scale = 2.0"]],
        *[("step", code, True) for code in ["model.head.bias += 1", "normalise.std = [2.0]", "VOCABULARY['7'] = 2.0"]],
        ("step", "options['epoch'] = 1", False),
        ("step", "options['factor'] = 2.0", True),
        ("model", "model.trainer = object()", False),
        ("model.encode", "model.head.bias += 1", False),
        ("model.encode", "model.body.bias += 1", True),
    ],
)
def test_what_counts_as_an_edit_in_a_script(tmp_path, step, code, is_edit):
    exec(SCRIPT, script := {"__name__": "__main__"})
    cache = built_with(eval(step, script), tmp_path)
    expected = eval(step, script)(torch.ones(2))
    exec(code, script)
    if is_edit:
        with pytest.raises(cachecomp.CacheError, match="was edited"):
            iter(cachecomp.DataLoader(cache))
    else:
        assert_same(next(iter(cachecomp.DataLoader(cache)))[0][0], expected)


def test_a_cache_does_not_keep_a_global_model_alive(tmp_path):
    exec(SCRIPT, script := {"__name__": "__main__"})
    cache, weight = built_with(script["step"], tmp_path), weakref.ref(script["model"].body.weight)
    del script["model"]
    gc.collect()
    assert weight() is None
    assert len(cache) == 3


def test_the_mode_of_a_cached_model_counts_only_where_it_is_used(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout().eval()).requires_grad_(False)
    cache = built_with(model, tmp_path)
    assert_same(cache[0][0], model.eval()(torch.ones(2)))
    model.train()
    with pytest.raises(cachecomp.CacheError, match="was edited"):
        cache[0]
    model.eval()[0].weight += 1
    with pytest.raises(cachecomp.CacheError, match="was edited"):
        iter(cachecomp.DataLoader(cache))


class Own(data.Dataset):
    def __init__(self, after=lambda image: image):
        self.transform, self.after = T.Compose([T.CenterCrop(4), T.ConvertImageDtype(torch.float32)]), after

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.after(self.transform(torch.full((1, 8, 8), index, dtype=torch.uint8))), index


def test_an_edit_to_a_transform_that_stayed_inside_its_dataset_raises(tmp_path):
    dataset = Own(after=torch.flatten)
    cache = cachecomp.build(dataset, tmp_path, workers=1)
    assert_serves(cache, dataset)
    dataset.transform.transforms[0].size = (2, 2)
    with pytest.raises(cachecomp.CacheError, match="build the cache again"):
        cache[0]


@pytest.mark.parametrize("kind", ["own", "folder"])
def test_equal_transforms_of_concatenated_datasets_must_be_edited_alike(folder, tmp_path, kind):
    parts = [Own() if kind == "own" else ImageFolder(folder, pipeline()) for _ in range(2)]
    cache = cachecomp.build(data.ConcatDataset(parts), tmp_path, workers=1)
    parts[1].transform.transforms.append(torch.neg)
    with pytest.raises(cachecomp.CacheError, match="all alike"):
        cache[0]
    parts[0].transform.transforms.append(torch.neg)
    assert_close(samples(cache), samples(data.ConcatDataset(parts)))


@pytest.mark.parametrize("name", ["targets", "paths"])
def test_stored_lists_read_as_lists_and_refuse_edits(path, name):
    values = getattr(cachecomp.open(path), name)
    plain = list(values)
    edits = [(operator.setitem, 0, 1), (operator.setitem, slice(2), []), (operator.delitem, 0), (operator.iadd, [1])]
    edits += [(operator.imul, 2), (operator.methodcaller("insert", 0, 1),), (operator.methodcaller("extend", [1]),)]
    edits += [(operator.methodcaller(method),) for method in ("sort", "reverse", "pop", "clear")]
    edits += [(operator.methodcaller(method, plain[0]),) for method in ("append", "remove")]
    for edit, *arguments in edits:
        with pytest.raises(TypeError, match="build again"):
            edit(values, *arguments)
    assert isinstance(values, list)
    assert values == plain == np.array(values).tolist() == json.loads(json.dumps(values))
    assert collections.Counter(values) == collections.Counter(plain)
    for other in (copy.copy(values), copy.deepcopy(values), pickle.loads(pickle.dumps(values)), values[:]):
        assert (type(other), other) == (list, plain)


@pytest.mark.parametrize("name", ["targets", "paths", "fitted", "loader", "root", "labels", "train", "_labels"])
def test_other_attributes_cannot_be_assigned(path, name):
    cache = cachecomp.open(path)
    with pytest.raises(AttributeError, match="build again"):
        setattr(cache, name, None)
    with pytest.raises(AttributeError):
        delattr(cache, name)


def test_what_describes_a_cache(path):
    cache = cachecomp.open(path)
    cache._is_accelerate_prepared = True
    cache.classes[0] = "kitten"
    assert pickle.loads(pickle.dumps(cache)).classes == ["kitten", "dog", "eel"]
    with pytest.raises(ValueError, match="read-only"):
        cache.source_indices[0] = 1
    cache.fitted["x"] = {}
    with pytest.raises(cachecomp.CacheError, match="fitted"):
        cache[0]


def test_the_classes_take_a_type_argument(path):
    assert cachecomp.Cache[int].__origin__ is cachecomp.Cache
    assert len(list(cachecomp.DataLoader[int](cachecomp.open(path)))) == 6
