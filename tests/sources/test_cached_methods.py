"""`@cachecomp.cached` on a loading method: its results are stored, and the dataset's own code stays live."""

import copy
import pickle
import random
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms as T

import cachecomp
from tests.support import assert_same, make_folder, manifest_of, samples


class Mosaics(data.Dataset):
    """Joins an image with a random other one, retries, and adds noise that follows the epoch."""

    def __init__(self, root, repeats=1):
        self.files, self.repeats, self.epoch = sorted(root.glob("*/*.png")), repeats, 0
        self.transform = T.Compose([T.RandomCrop(12), T.ToTensor()])

    def __len__(self):
        return int(len(self.files) * self.repeats)

    def set_epoch(self, epoch):
        self.epoch = epoch

    @cachecomp.cached
    def load(self, index):
        return Image.open(self.files[index]).convert("RGB"), index % len(self.files)

    def __getitem__(self, index):
        index %= len(self.files)
        image, label = self.load(index)
        other, _ = self.load(index=random.choice([index - 1, len(self.files) - 1]))
        while (left := self.transform(image))[0, 0, 0] < 0.2:
            pass
        noise = np.random.default_rng([self.epoch, index]).random()
        return torch.cat([left, self.transform(other)], 2), label, noise


@pytest.fixture
def root(tmp_path):
    return make_folder(tmp_path / "data", 12, suffix=".png")


def epoch(loader, dataset, **options):
    torch.manual_seed(0)
    random.seed(0)
    return list(loader(dataset, 5, shuffle=True, **options))


@pytest.mark.parametrize("repeats", [1, 3, 0.5])
def test_batches_are_the_datasets_own_without_its_files(root, tmp_path, repeats):
    dataset = Mosaics(root, repeats)
    expected = [epoch(data.DataLoader, dataset, num_workers=count) for count in (0, 2)]
    cache = cachecomp.build(dataset, tmp_path / "cache")
    assert (len(cache), manifest_of(tmp_path / "cache")["rows"]) == (len(dataset), 12)
    shutil.rmtree(root)
    for count, batches in zip((0, 2), expected, strict=True):
        assert_same(epoch(cachecomp.DataLoader, cache, num_workers=count), batches)
        assert_same(epoch(data.DataLoader, cache, num_workers=count), batches)
    assert cache[1:4][1].tolist() == [1, 2, 3]
    assert "cached method" in cachecomp.DataLoader(cache).explain()
    with pytest.raises(FileNotFoundError):
        dataset.load(0)  # Outside the cache, it is the plain method.


def test_the_epoch_and_the_transform_can_be_set_on_either_object(root, tmp_path):
    cache = cachecomp.build(dataset := Mosaics(root), tmp_path / "cache")
    for number, holder in enumerate((cache, dataset), 1):
        holder.set_epoch(number)
        holder.transform = T.Compose([T.RandomCrop(number + 5), T.ToTensor()])
        image, _, noise = cache[4]
        assert (image.shape[1], noise) == (number + 5, np.random.default_rng([number, 4]).random())
    other = cache.with_transform(T.Compose([T.RandomCrop(3), T.ToTensor()]))
    shutil.rmtree(root)
    for clone, side in ((other, 3), (cache, 7), (copy.deepcopy(cache), 7), (pickle.loads(pickle.dumps(other)), 3)):
        assert clone[0][0].shape[1] == side
    assert cache.load(3)[1] == 3


def test_only_what_the_method_reads_is_frozen(root, tmp_path):
    cache = cachecomp.build(dataset := Mosaics(root), tmp_path / "cache")
    with pytest.raises(AttributeError, match="cached method"):
        cache.files = dataset.files[::-1]
    assert cache[2][1] == 2
    dataset.files.reverse()
    with pytest.raises(cachecomp.CacheError, match="load reads was edited"):
        cache[2]
    with pytest.raises(cachecomp.CacheError, match="Apply `transform` there"):
        cachecomp.build(dataset, tmp_path / "cache", transform=T.ToTensor())


def test_it_is_rebuilt_for_what_the_method_reads_and_for_nothing_else(root, tmp_path):
    def generation(dataset):
        cachecomp.build(dataset, tmp_path / "cache")
        return manifest_of(tmp_path / "cache")["generation"]

    first, other = generation(Mosaics(root)), Mosaics(root)
    other.epoch, other.transform = 5, T.ToTensor()
    assert generation(other) == first
    Image.new("RGB", (20, 20), "white").save(other.files[7])
    assert generation(other) != first
    assert cachecomp.open(tmp_path / "cache")[7][0].size == (20, 20)


class Forgiving(Mosaics):
    def __getitem__(self, index):
        try:
            return self.load(index)[1], self.size(index)
        except OSError:
            return self[index + 1]

    @cachecomp.cached
    def size(self, index):
        return Image.open(self.files[index]).size


def test_several_methods_and_datasets_with_a_bad_file(root, tmp_path):
    parts = [Forgiving(root), Forgiving(make_folder(tmp_path / "more", 5, suffix=".png", seed=50))]
    parts[0].files[3].write_bytes(b"no image")
    dataset = data.Subset(data.ConcatDataset(parts), [16, 3, 0, 12, 11])
    expected = samples(dataset)
    cache = cachecomp.build(dataset, tmp_path / "cache", on_error="skip")
    shutil.rmtree(root)
    shutil.rmtree(tmp_path / "more")
    assert_same(samples(cache), expected)


class Unaligned(data.Dataset):
    def __init__(self, root):
        self.files = sorted(root.glob("*/*.png"))
        self.left, self.right = self.files[:3], self.files[3:]

    def __len__(self):
        return len(self.right)

    @cachecomp.cached
    def load_left(self, index):
        return Image.open(self.left[index]).convert("RGB")

    @cachecomp.cached
    def load_right(self, index):
        return Image.open(self.right[index]).convert("L"), index

    def __getitem__(self, index):
        return self.load_left(index % len(self.left)), self.load_right(index)


def test_methods_of_different_lengths_are_both_stored_whole(root, tmp_path):
    expected = samples(dataset := Unaligned(root))
    with pytest.raises(cachecomp.CacheError, match="Resize the image in that method"):
        cachecomp.build(dataset, tmp_path / "cache", max_short_side=8)
    cache = cachecomp.build(dataset, tmp_path / "cache")
    shutil.rmtree(root)
    assert_same(samples(cache), expected)


@pytest.mark.parametrize("load", [lambda self, key: {100: 1}[key], lambda self, path: path, lambda self, a, b: a])
def test_a_method_that_takes_no_index_is_refused(root, tmp_path, load):
    with pytest.raises(cachecomp.CacheError, match="must take an index alone"):
        cachecomp.build(type("ById", (Batched,), {"load": cachecomp.cached(load)})(), tmp_path / "cache")


class Batched(data.Dataset):
    def __len__(self):
        return 20

    def load(self, index):
        return torch.full((2,), float(index))

    def __getitem__(self, index):
        return self.load(index)

    def __getitems__(self, indices):
        return [self.load(index) - min(indices) for index in indices]


class CachedBatched(Batched):
    load = cachecomp.cached(Batched.load)


def test_what_getitems_adds_is_refused_with_a_remedy_that_works(tmp_path):
    with pytest.raises(cachecomp.CacheError, match=r"__getitems__.*@cachecomp\.cached"):
        cachecomp.build(data.Subset(Batched(), range(9)), tmp_path)
    cache = cachecomp.build(CachedBatched(), tmp_path)
    assert_same(list(cachecomp.DataLoader(cache, 6)), list(data.DataLoader(Batched(), 6)))
