"""Another provider of shards, and another reader of rows, serve every way of reading a cache."""

import gc
import threading
import weakref
import zlib

import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision.datasets import ImageFolder

import cachecomp
from cachecomp import tuning
from cachecomp.cache import Cache
from cachecomp.kernels.ops import Rows
from cachecomp.store.concat import ConcatField
from cachecomp.store.field_reader import FieldReader
from cachecomp.store.generation import Generation
from cachecomp.store.providers import Lease
from cachecomp.tools.summary import summarise
from tests.gpu.conftest import gpu, standin  # noqa: F401 (fixtures)
from tests.support import EVAL, TRAIN, assert_same, assert_serves


def spoil(arrays):
    for array in arrays:
        array[...] = 0x55


class Copies:
    """Reads only the shards that are asked for, and spoils each as soon as its last lease has ended."""

    class Held:
        def __init__(self, data):
            self.data = data
            weakref.finalize(self, spoil, [data])

    def __init__(self, folder, record, header):
        self.folder, self.record, self.header = folder, record, header
        self.held, self.lock = weakref.WeakValueDictionary(), threading.Lock()

    def acquire(self, indices):
        with self.lock:
            numbers = {int(index) // self.record.shard_rows for index in indices}
            held = {number: self.held.get(number) or self.load(number) for number in numbers}
            self.held.update(held)
        lease = Lease(self.record, {number: shard.data for number, shard in held.items()})
        lease.held = held
        return lease

    def load(self, number):
        shard = self.record.shards[number]
        return self.Held(np.fromfile(self.folder / shard.path, np.uint8, shard.size, offset=self.header))


class Evicting(Generation):
    def provider(self, record):
        provider = Copies(self.folder, record, self.header)
        vars(self).setdefault("providers", []).append(provider)
        return provider


class Inflating(FieldReader):
    """Keeps each row compressed, and has only the two methods that a reader must have."""

    def __init__(self, raw):
        super().__init__(raw.leaf, raw.shape, raw.rows, raw.size, raw.equal_rows)
        rows = raw.whole().rows()
        self.packed = [zlib.compress(row.tobytes()) for row in rows]
        self.all_shapes = np.array([row.shape for row in rows], np.int64)

    def shapes(self, indices):
        return self.all_shapes[indices]

    def fetch(self, indices):
        arrays = [np.frombuffer(zlib.decompress(self.packed[index]), np.uint8).copy() for index in indices]
        owner = np.empty(0)
        weakref.finalize(owner, spoil, arrays)
        return Rows(np.array([array.ctypes.data for array in arrays], np.uint64), self.shapes(indices), owner)


class Decoding(Generation):
    def reader(self, record):
        return Inflating(super().reader(record))


@pytest.fixture(params=[Evicting, Decoding])
def plugged(request, photo_cache, monkeypatch):
    monkeypatch.setattr(tuning, "READ_AHEAD_FIELD_BYTES", 0)
    return Cache(request.param(photo_cache.path, photo_cache._manifest))


def seeded(dataset, **options):
    return cachecomp.DataLoader(dataset, 6, generator=torch.Generator().manual_seed(0), **options)


def test_samples_batches_and_tools_are_the_same(plugged, photos, photo_cache):
    assert_serves(plugged, ImageFolder(photos), batch_size=None)
    assert_same(plugged.__getitems__([39, 2]), photo_cache.__getitems__([39, 2]))
    assert_serves(plugged.with_transform(EVAL), ImageFolder(photos, EVAL))
    assert (plugged.targets, plugged.paths) == (photo_cache.targets, photo_cache.paths)
    assert summarise(plugged) == summarise(photo_cache)


def test_so_are_concatenations_with_random_steps(plugged, photo_cache):
    first, second = photo_cache.with_transform(TRAIN), photo_cache.with_transform(TRAIN)
    ours = seeded(data.ConcatDataset([first, plugged.with_transform(TRAIN)]), shuffle=True)
    assert_same(list(ours), list(seeded(data.ConcatDataset([first, second]), shuffle=True)))


def test_no_lease_outlives_its_read(photo_cache):
    generation = Evicting(photo_cache.path, photo_cache._manifest)
    cache = Cache(generation).with_transform(TRAIN)
    gc.disable()
    try:
        kept = cache[3], cache[:20], list(seeded(cache, num_workers=0))
        assert kept and not any(provider.held for provider in generation.providers)
    finally:
        gc.enable()


@pytest.mark.parametrize("placement", ["auto", "staged"])
def test_a_gpu_reads_through_them_too(gpu, plugged, photo_cache, placement):  # noqa: F811
    options = {"sampler": [39, 0, 17], "device": "cuda", "placement": placement}
    loader = seeded(plugged.with_transform(EVAL), **options)
    assert_same(gpu.batches(loader), list(seeded(photo_cache.with_transform(EVAL), sampler=[39, 0, 17])))
    in_place = placement == "auto" and isinstance(plugged._generation, Evicting)
    assert loader.placed.name == ("resident" if in_place else "staged")


def test_concatenated_readers_give_the_shapes_and_rows_of_their_parts(plugged, photos, photo_cache):
    field = ConcatField([cache._generation.fields["image"] for cache in (photo_cache, plugged)])
    indices, dataset = np.array([79, 3, 40, 39]), ImageFolder(photos)
    images = [np.asarray(dataset[index % 40][0]).transpose(2, 0, 1) for index in indices]
    assert field.shapes(indices).tolist() == [list(image.shape) for image in images]
    assert_same(field.read(indices).rows(), images)
