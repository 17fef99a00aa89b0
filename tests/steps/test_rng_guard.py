"""Randomness in stored code is refused wherever it comes from, and deterministic code that looks alike is not."""

import collections
import copy
import datetime
import functools
import itertools
import multiprocessing
import os
import random
import secrets
import tempfile
import threading
import time
import types
import uuid
from concurrent.futures import ThreadPoolExecutor
from os import getpid, urandom
from random import seed as python_seed
from time import time as now

import albumentations as A
import cv2
import loky
import numba
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from cv2 import randu
from numpy.random import default_rng
from torch import Generator, initial_seed
from torch.utils import data
from torch.utils.data import get_worker_info
from torchvision import datasets
from torchvision import transforms as T

import cachecomp
from cachecomp import cached
from cachecomp.steps.randomness.guard import IsRandom
from tests.support import assert_serves

ODD = 77  # A sample that neither the probe nor the second runs choose.


class Noisy(data.Dataset):
    """Draws on one sample, and never lets that change the result."""

    def __init__(self, draw, **attributes):
        self.draw = draw
        vars(self).update(attributes)

    def __len__(self):
        return 100

    def __getitem__(self, index):
        if index == ODD:
            self.draw(self, index)
        return index


class Stream(data.IterableDataset):
    def __init__(self, draw, **attributes):
        self.draw = draw
        vars(self).update(attributes)

    def __iter__(self):
        for index in range(100):
            if index == ODD:
                self.draw(self, index)
            yield index


class Made(Noisy):
    def __getitem__(self, index):
        return self.draw(self, index)


class Slotted:
    __slots__ = ("generator",)

    def __init__(self):
        self.generator = default_rng(0)


class Shared:
    generator = random.Random(0)


MODULE_GENERATOR = np.random.RandomState(0)


@functools.cache
def memoised_generator():
    return default_rng(0)


def lazily(make, draw):
    def run(self, index):
        if not hasattr(self, "made"):
            self.made = make()
        draw(self.made)

    return run


def counted(seed_of):
    def run(self, index):
        self.calls = getattr(self, "calls", 0) + 1
        default_rng(seed_of(self.calls)).random()

    return run


def forked(self, index):
    with torch.random.fork_rng():
        torch.rand(1)


def restoring(get, draw, put):
    def run(self, index):
        state = get()
        draw()
        put(state)

    return run


def torch_unseeded(self, index):
    generator = torch.Generator()
    generator.seed()
    torch.rand(1, generator=generator)


def seeded_by_the_day(self, index):
    from datetime import date

    random.Random(date.today().day).random()


def worker(name):
    info = get_worker_info()
    return getattr(info, name) if info else 0


def rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


@numba.njit
def compiled_draw():
    return np.random.rand()


def held():
    return {
        "nested": types.SimpleNamespace(parts=[{"a": (Slotted(),)}]),
        "queue": collections.deque([torch.Generator()]),
        "bits": np.random.PCG64(0),
        "sequence": np.random.SeedSequence(0),
        "normal": scipy.stats.norm(),
        "method": functools.partial(default_rng(0).integers, 9),
        "noise": (generator.random() for generator in itertools.repeat(random.Random(0))),
        "count": itertools.count(),
        "own": np.random.RandomState(0),
        "own_torch": torch.Generator(),
    }


RANDOM = {
    "nested": (lambda self, n: self.nested.parts[0]["a"][0].generator.random(), "holds"),
    "deque": (lambda self, n: torch.rand(1, generator=self.queue[0]), "holds"),
    "class attribute": (lambda self, n: Shared.generator.random(), "holds"),
    "module": (lambda self, n: MODULE_GENERATOR.rand(), "holds"),
    "closure": (functools.partial(lambda generator, self, n: generator.random(), default_rng(0)), "holds"),
    "memoised": (lambda self, n: memoised_generator().random(), "holds"),
    "bound method": (lambda self, n: self.method(), "holds"),
    "iterator": (lambda self, n: next(self.noise), "holds"),
    "bit generator": (lambda self, n: np.random.Generator(self.bits).random(), "holds"),
    "seed sequence": (lambda self, n: default_rng(self.sequence.spawn(1)[0]).random(), "holds"),
    "scipy": (lambda self, n: self.normal.rvs(), "global"),
    "lazy numpy": (lazily(lambda: default_rng(0), lambda made: made.random()), "holds"),
    "lazy python": (lazily(lambda: random.Random(0), lambda made: made.random()), "holds"),
    "lazy torch": (lazily(lambda: torch.Generator(), lambda made: torch.rand(1, generator=made)), "holds"),
    "default_rng": (lambda self, n: default_rng().random(), "without a seed"),
    "PCG64": (lambda self, n: np.random.Generator(np.random.PCG64()).random(), "without a seed"),
    "RandomState": (lambda self, n: np.random.RandomState(None).rand(), "without a seed"),
    "RandomState twice": (lambda self, n: [np.random.RandomState(s).rand() for s in (None, n)], "without a seed"),
    "Random": (lambda self, n: random.Random().random(), "without a seed"),
    "reseeded from entropy": (lambda self, n: (np.random.seed(), np.random.rand()), "without a seed"),
    "Generator.seed": (torch_unseeded, "changes each time"),
    "torch.seed": (lambda self, n: torch.seed(), r"torch\.seed"),
    "SystemRandom": (lambda self, n: random.SystemRandom().random(), "entropy"),
    "os.urandom": (lambda self, n: os.urandom(1), "entropy"),
    "urandom": (lambda self, n: urandom(1), "entropy"),
    "secrets": (lambda self, n: secrets.randbelow(9), "entropy"),
    "uuid4": (lambda self, n: uuid.uuid4(), "entropy"),
    "counter": (counted(lambda calls: calls), "changes each time"),
    "slow counter": (counted(lambda calls: calls // 1000), "count of its calls"),
    "itertools.count": (lambda self, n: random.Random(next(self.count)).random(), "changes each time"),
    "initial_seed": (lambda self, n: default_rng(initial_seed()).random(), "initial_seed"),
    "worker seed": (lambda self, n: default_rng(worker("seed")).random(), r"get_worker_info\(\)\.seed"),
    "time": (lambda self, n: np.random.RandomState(int(time.time()) // 3600).rand(), "the time"),
    "imported time": (lambda self, n: Generator().manual_seed(int(now()) // 3600), "the time"),
    "date": (lambda self, n: random.Random(datetime.date.today().toordinal()).random(), "the time"),
    "time as a default": (lambda self, n, clock=time.time: default_rng(int(clock()) // 3600).random(), "the time"),
    "date, imported late": (seeded_by_the_day, "the time"),
    "pid": (lambda self, n: default_rng([getpid(), n]).random(), "the process id"),
    "held, by pid": (lambda self, n: self.own_torch.manual_seed(os.getpid()), "the process id"),
    "rank": (lambda self, n: default_rng([rank(), n]).random(), "the rank"),
    "RANK": (lambda self, n: default_rng(int(os.environ.get("RANK", 0)) + n).random(), "the rank"),
    "OpenCV": (lambda self, n: cv2.randn(np.zeros(3), 0, 1), "OpenCV"),
    "imported OpenCV": (lambda self, n: randu(np.zeros(3), 0, 1), "OpenCV"),
    "numba": (lambda self, n: compiled_draw(), "global"),
    "fork_rng": (forked, "global"),
    "numpy restored": (restoring(np.random.get_state, np.random.rand, np.random.set_state), "global"),
    "python restored": (restoring(random.getstate, random.random, random.setstate), "global"),
    "drawn, then seeded": (lambda self, n: (random.random(), python_seed(n)), "global"),
    "seeded from a draw": (lambda self, n: torch.Generator().manual_seed(random.getrandbits(9)), "global"),
    "global, by time": (lambda self, n: np.random.seed(int(time.time()) // 3600), "the time|global"),
    "on a thread": (
        lambda self, n: ThreadPoolExecutor(1).submit(os.urandom, 1).result() and default_rng().random(),
        "",
    ),
    "albumentations": (lambda self, n: A.HorizontalFlip()(image=np.zeros((2, 2), np.uint8)), "without a seed"),
}


def process_state():
    functions = [os.urandom, os.getpid, time.time, torch.Generator, cv2.randn, random._urandom, urandom, now, Generator]
    functions += [random.Random.seed.__code__, get_worker_info.__code__, datetime, torch.random.default_generator]
    states = [random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()]
    return functions, np.random.get_bit_generator(), states, os.environ.get("RANK")


@pytest.mark.parametrize("name", RANDOM)
def test_a_draw_on_one_sample_that_changes_nothing_is_refused(tmp_path, name):
    draw, source = RANDOM[name]
    dataset, before = Noisy(draw, **held()), process_state()
    with pytest.raises(IsRandom, match=rf"sample {ODD}, .*({source}).*@cachecomp\.cached"):
        cachecomp.build(dataset, tmp_path)
    assert process_state() == before
    assert dataset.nested.parts[0]["a"][0].generator.random() == default_rng(0).random()


def test_one_of_many_generators_is_watched(tmp_path):
    records = [{"generator": default_rng(n)} for n in range(200)]
    with pytest.raises(IsRandom, match=f"sample {ODD}, from a generator that it holds"):
        cachecomp.build(Noisy(lambda self, n: self.records[n]["generator"].random(), records=records), tmp_path)


@pytest.mark.parametrize(
    "name", [name for name in RANDOM if name not in ("on a thread", "iterator", "itertools.count")]
)
def test_the_same_is_refused_in_an_iterable(tmp_path, name):
    draw, source = RANDOM[name]
    attributes = {key: value for key, value in held().items() if key not in ("noise", "count")}
    with pytest.raises(IsRandom, match=rf"({source}).*__iter__"):
        cachecomp.build(Stream(draw, **attributes), tmp_path)


def handle_for_each_worker(self, index):
    info = get_worker_info()
    key = info.id if info else None
    if key not in self.handles:
        self.handles[key] = np.arange(100)
    return self.handles[key][index] + default_rng(index).random()


def handle_for_each_process(self, index):
    if getattr(self, "pid", None) != os.getpid():
        self.pid, self.handle = os.getpid(), np.arange(100)
    return self.handle[index] + default_rng(index).random()


def timed(self, index):
    started = time.perf_counter()
    value = np.random.RandomState(index).rand()
    self.calls = getattr(self, "calls", 0) + 1
    self.log = f"{datetime.datetime.now()}: {self.calls} took {time.perf_counter() - started}"
    return value


def through_a_file(self, index):
    with tempfile.NamedTemporaryFile() as file:
        np.save(file, index)
        file.seek(0)
        return np.load(file)


def seeded_in_a_fork(self, index):
    with torch.random.fork_rng():
        torch.manual_seed(index)
        return torch.rand(2)


def kept_for_the_sample(self, index):
    self.latest = default_rng(index)
    return self.latest.random()


def memoised_table(self, index):
    if not hasattr(self, "table"):
        self.table = np.random.RandomState(0).rand(100)
    return self.table[index]


@numba.njit
def compiled_with_random(index):
    if index < 0:
        np.random.seed(index)
        random.seed(index)
    return index * 2


def pixels(index):
    return np.full((6, 6, 3), index, np.uint8)


DETERMINISTIC = {
    "RandomState": lambda self, n: np.random.RandomState([n, 1]).rand(),
    "default_rng": lambda self, n: default_rng(np.random.SeedSequence(n).spawn(2)[1]).random(),
    "Random": lambda self, n: random.Random(f"sample {n}").random(),
    "Generator": lambda self, n: torch.rand(2, generator=Generator().manual_seed(n)),
    "isinstance": lambda self, n: isinstance(self.own_torch, torch.Generator),
    "global numpy": lambda self, n: np.random.seed(n) or np.random.randn(),
    "global python": lambda self, n: python_seed(n) or random.random(),
    "global torch": lambda self, n: torch.manual_seed(n) and torch.rand(2),
    "fork_rng": seeded_in_a_fork,
    "held and seeded": lambda self, n: self.own.seed(n) or self.own.rand(),
    "held torch": lambda self, n: torch.rand(2, generator=self.own_torch.manual_seed(n)),
    "copied": lambda self, n: copy.deepcopy(self.own).rand() + copy.deepcopy(Shared.generator).random(),
    "kept": kept_for_the_sample,
    "memo": memoised_table,
    "never drawn from": lambda self, n: default_rng() and random.Random() and n,
    "OpenCV": lambda self, n: cv2.setRNGSeed(n) or cv2.randu(np.zeros(3), 0, 1),
    "pandas": lambda self, n: pd.Series(range(9)).sample(2, random_state=n).to_numpy(),
    "scipy": lambda self, n: self.normal.rvs(random_state=n),
    "worker's handle": handle_for_each_worker,
    "process's handle": handle_for_each_process,
    "timing": timed,
    "tempfile": through_a_file,
    "a library's entropy": lambda self, n: multiprocessing.util.get_temp_dir() and threading.Thread().name and n,
    "numba": lambda self, n: compiled_with_random(n),
    "albumentations": lambda self, n: (self.fixed[0](image=pixels(n))["image"] / pixels(n + 1).max(), n),
    "albumentations, anew": lambda self, n: A.Compose([A.Resize(3, 3)])(image=pixels(n))["image"],
}


@pytest.mark.parametrize("name", DETERMINISTIC)
def test_what_only_looks_random_is_stored(tmp_path, name):
    def make():
        return Made(DETERMINISTIC[name], handles={}, fixed=[A.Compose([A.Resize(3, 3), A.Normalize()])], **held())

    dataset, before = make(), process_state()
    cache = cachecomp.build(dataset, tmp_path)
    assert process_state() == before
    assert dataset.own.rand() == np.random.RandomState(0).rand()
    assert set(dataset.handles) <= {None}
    assert getattr(dataset, "pid", os.getpid()) == os.getpid()
    assert_serves(cache, make())


def test_fake_data_is_stored(tmp_path):
    dataset = datasets.FakeData(70, (3, 8, 8), transform=T.ToTensor())
    assert_serves(cachecomp.build(dataset, tmp_path / "a"), dataset)
    cache = cachecomp.build(datasets.FakeData(9, (3, 8, 8), transform=T.RandomCrop(4)), tmp_path / "b")
    assert len({cache[0][0].tobytes() for _ in range(20)}) > 1


class SeededStream(data.IterableDataset):
    def __init__(self, seed):
        self.seed, self.passes = seed, 0

    def __iter__(self):
        self.passes += 1
        info = get_worker_info()
        self.generator = default_rng(self.seed(self))
        for index in range(info.id if info else 0, 150, info.num_workers if info else 1):
            yield index + (self.generator.random() < 1e-9)


def test_an_iterable_may_seed_itself_with_a_constant_but_not_by_its_passes(tmp_path):
    assert list(cachecomp.build(SeededStream(lambda self: 0), tmp_path / "a")) == list(range(150))
    with pytest.raises(IsRandom, match="draws random numbers"):
        cachecomp.build(SeededStream(lambda self: self.passes), tmp_path / "b")


def buffered(self, index):
    if not self.buffer:
        self.buffer.extend(self.own.rand(1000))
    return index + (self.buffer.pop() < 1e-9)


def every_thousandth(self, index):
    self.calls += 1
    return -index - 1 if self.calls % 1000 == 0 else index


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (every_thousandth, "count of its calls, `calls`"),
        (lambda self, n: n + int(time.time()) // 86400, "depends on the time"),
        (lambda self, n: default_rng(n * worker("id")).random() < 1e-9, "depends on the worker"),
    ],
)
def test_samples_that_drift_are_refused(tmp_path, make, message):
    with pytest.raises(IsRandom, match=message):
        cachecomp.build(Made(make, calls=0), tmp_path)


def test_numbers_that_are_drawn_ahead_are_refused(tmp_path):
    with pytest.raises(IsRandom, match="draws random numbers"):
        cachecomp.build(Made(buffered, buffer=[], own=np.random.RandomState(0)), tmp_path)


@pytest.mark.parametrize(
    "seed", [lambda: secrets.randbits(32), lambda: worker("seed"), os.getpid, lambda: random.getrandbits(32)]
)
def test_a_seed_that_is_chosen_on_first_use_is_refused(tmp_path, seed):
    def make(self, index):
        if self.seed is None:
            self.seed = seed()
        return self.transform(pixels(index) + (default_rng([self.seed, index]).random() < 1e-9)), index

    with pytest.raises(IsRandom, match="draws random numbers on sample 0"):
        cachecomp.build(data.Subset(Made(make, seed=None, transform=T.ToTensor()), range(9)), tmp_path)


def test_a_transform_that_is_seeded_by_the_index_gives_the_same_samples(tmp_path):
    def make(self, index):
        with torch.random.fork_rng():
            torch.manual_seed(index)
            return self.transform(torch.arange(64.0).view(1, 8, 8)), index

    dataset = Made(make, transform=T.RandomCrop(4))
    assert_serves(cachecomp.build(dataset, tmp_path), dataset)


def test_a_seed_that_is_meant_for_the_live_steps_is_not_dropped(tmp_path):
    dataset = Made(lambda self, n: torch.manual_seed(n) and torch.arange(64.0).view(1, 8, 8))
    with pytest.raises(IsRandom, match="live steps would then draw"):
        cachecomp.build(dataset, tmp_path, transform=T.RandomCrop(4))


def test_each_kind_of_code_is_given_its_own_remedy(photos, tmp_path):
    def unseeded(value):
        return value if default_rng().random() < 2 else None

    def load(path):
        return datasets.folder.default_loader(path)

    for dataset, transform, remedy in [
        (Made(lambda self, n: np.ones(2)), cached(unseeded), r"out of cached\(\)"),
        (Made(lambda self, n: unseeded(np.ones(2))), cached(np.negative), r"@cachecomp\.cached"),
        (datasets.ImageFolder(photos, loader=lambda path: unseeded(load(path))), None, "out of the `loader`"),
        (datasets.ImageFolder(photos, loader=load), cached(unseeded), r"jpg, from .*out of cached\(\)"),
        (data.TensorDataset(torch.ones(9, 2)), cached(unseeded), r"sample 0, .*out of cached\(\)"),
    ]:
        with pytest.raises(IsRandom, match=remedy):
            cachecomp.build(dataset, tmp_path, transform=transform)


def test_executors_are_watched_too(tmp_path):
    for executor in (ThreadPoolExecutor(2), loky.ProcessPoolExecutor(1)):
        with executor:
            with pytest.raises(IsRandom, match=f"sample {ODD}"):
                cachecomp.build(Noisy(lambda self, n: random.Random().random()), tmp_path / "a", executor=executor)
            dataset = Made(lambda self, n: np.random.RandomState(n).rand())
            assert_serves(cachecomp.build(dataset, tmp_path / type(executor).__name__, executor=executor), dataset)


class Curriculum(data.Dataset):
    """Its samples change only from the hundredth epoch."""

    def __init__(self):
        self.options = types.SimpleNamespace(size=2)

    def set_epoch(self, epoch):
        self._grow(4 if epoch >= 100 else 2)

    def _grow(self, size):
        self.options.size = size

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return np.full(self.options.size, index)


class SharedEpoch(Curriculum):
    def __init__(self):
        self.shared = multiprocessing.Value("i", 0)

    def set_epoch(self, epoch):
        self.shared.value = epoch

    def __getitem__(self, index):
        return index + self.shared.value


class Logged(Curriculum):
    def set_epoch(self, epoch):
        self.epoch = epoch


class Step:
    epoch = 0

    def __call__(self, value):
        return value * (self.epoch < 100)


def test_what_depends_on_the_epoch_is_refused(tmp_path):
    for dataset in (Curriculum(), data.Subset(Curriculum(), [1]), SharedEpoch()):
        with pytest.raises(IsRandom, match=r"depends on the epoch.*set_epoch changes.*@cachecomp\.cached"):
            cachecomp.build(dataset, tmp_path)
    recordings = Made(lambda self, n: self.records[n]["epoch"], records=[{"epoch": n} for n in range(100)])
    assert_serves(cachecomp.build(recordings, tmp_path / "eeg"), recordings)
    dataset = Logged()
    dataset.set_epoch(0)
    assert_serves(cachecomp.build(dataset, tmp_path), dataset)


class Loading(data.Dataset):
    """Its `__getitem__` is random and follows the epoch, as the remedy allows."""

    def __init__(self, draw=lambda self: 0):
        self.draw, self.epoch, self.seed, self.generator = draw, 0, None, default_rng(0)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 9

    @cached
    def load(self, index):
        return range(9)[index] + (self.draw(self) > 2)

    def __getitem__(self, index):
        return self.load(index), self.epoch, self.generator.random()


def test_a_cached_method_is_watched_and_the_rest_is_not(tmp_path):
    def seeded_once(self):
        self.seed = self.seed or secrets.randbits(32)
        return default_rng(self.seed).random()

    for draw in (lambda self: self.generator.random(), lambda self: self.epoch, seeded_once):
        with pytest.raises(IsRandom, match="out of the `@cached` method"):
            cachecomp.build(Loading(draw), tmp_path)
    cache = cachecomp.build(Loading(), tmp_path)
    cache.set_epoch(3)
    assert cache[4][:2] == (4, 3)
    assert cache[4] != cache[4]


def test_a_pipeline_that_is_called_by_keyword_can_be_shrunk(tmp_path):
    dataset = Made(lambda self, n: (self.transform(image=pixels(n))["image"], n), transform=A.HorizontalFlip())
    assert cachecomp.build(dataset, tmp_path, max_short_side=3)[5][0].tolist() == pixels(5)[:3, :3].tolist()


class Jitter:
    def __init__(self):
        self.strength = 0

    def set_strength(self, strength):
        self.strength = strength

    def __call__(self, value):
        return value + self.strength


class WithDefault(data.Dataset):
    lap = 0

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return default_rng([self.lap, index]).random()


class Growing(data.Dataset):
    def __init__(self):
        self.size, self.order, self.name, self.transform = 2, list(range(9)), "", Jitter()

    def set_size(self, size):
        self.size = size

    def reshuffle(self):
        random.Random(0).shuffle(self.order)

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return self.transform(np.full(self.size, self.order[index])), index


@pytest.mark.parametrize(
    ("make", "change", "name"),
    [
        (Growing, lambda dataset: dataset.set_size(3), "size"),
        (Growing, Growing.reshuffle, "order"),
        (
            lambda: Made(lambda self, n: default_rng(getattr(self, "lap", 0)).random()),
            lambda d: setattr(d, "lap", 1),
            "lap",
        ),
        (WithDefault, lambda dataset: setattr(dataset, "lap", 1), "lap"),
        (
            lambda: Made(lambda self, n: default_rng([self.lap, n]).random(), lap=0),
            lambda d: setattr(d, "lap", 1),
            "lap",
        ),
        (lambda: Stream(lambda self, n: default_rng(self.lap).random(), lap=0), lambda d: setattr(d, "lap", 1), "lap"),
    ],
)
def test_a_setting_or_seed_that_is_changed_after_the_build_raises(tmp_path, make, change, name):
    cache = cachecomp.build(dataset := make(), tmp_path)
    loader = cachecomp.DataLoader(cache, 3)
    list(loader)
    change(dataset)
    for read in (lambda: cache[0], lambda: list(loader)):
        with pytest.raises(cachecomp.CacheError, match=rf"`{name}` was changed.*@cachecomp\.cached"):
            read()


def test_what_the_stored_code_does_not_read_may_be_changed(tmp_path):
    cache = cachecomp.build(dataset := Growing(), tmp_path)
    dataset.name = "renamed"
    dataset.transform.set_strength(5)
    assert_serves(cache, dataset)


def test_the_hooks_are_gone_while_an_error_is_kept(tmp_path):
    before = process_state()
    with pytest.raises(cachecomp.CacheError, match=f"Cannot store sample {ODD}") as kept:
        cachecomp.build(Made(lambda self, n: n), tmp_path, transform=cached(lambda n: object() if n == ODD else n))
    assert kept.traceback
    assert process_state() == before


def restoring_directly(self, index):
    state = torch.default_generator.get_state()
    is_rare = torch.rand(()) < 1e-9
    torch.default_generator.set_state(state)
    return is_rare


def from_the_device(self, index):
    with open("/dev/urandom", "rb") as device:
        return device.read(8) == bytes(8)


@pytest.mark.parametrize("make", [restoring_directly, from_the_device])
def test_draws_that_no_hook_sees_are_read_from_the_code(tmp_path, make):
    with pytest.raises(IsRandom, match=r"default_generator|/dev/urandom"):
        cachecomp.build(Made(make), tmp_path)


class Splits(data.Dataset):
    def __init__(self):
        self.rows, self.gain, self.transform = list(range(200)), 1, None

    def use_validation_rows(self):
        self.rows = list(range(200, 300))

    def set_gain(self, gain):
        self.gain = gain

    def set_transform(self, transform):
        self.transform = transform

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        value = np.full((1, 1), self.rows[index] * self.gain)
        return self.transform(value) if self.transform else value


def test_one_object_makes_several_caches(tmp_path):
    train = cachecomp.build(data.Subset(dataset := Splits(), range(9)), tmp_path / "train")
    dataset.use_validation_rows()
    dataset.set_transform(T.ToTensor())
    with pytest.raises(cachecomp.CacheError, match=r"copy\.copy\(dataset\)"):
        train[0]
    validation = cachecomp.build(dataset, tmp_path / "validation")
    assert (train[1].item(), validation[1].item()) == (1, 201)
    assert next(iter(cachecomp.DataLoader(train, 3))).flatten().tolist() == [0, 1, 2]
    copy.copy(dataset).set_gain(3)
    assert train[1].item() == 1
    dataset.set_gain(2)  # No build has taken this change.
    for cache in (train, validation):
        with pytest.raises(cachecomp.CacheError, match="`gain` was changed"):
            cache[0]


def test_a_flag_is_no_seed(tmp_path):
    dataset = Made(lambda self, n: (self.verbose and print(n)) or default_rng(n).random(), verbose=False)
    cache = cachecomp.build(dataset, tmp_path)
    dataset.verbose = True
    assert cache[3] == default_rng(3).random()


@pytest.mark.parametrize("kind", [np.array, list, tuple, torch.tensor, lambda seeds: dict(enumerate(seeds))])
def test_a_table_of_seeds_is_watched(tmp_path, kind):
    dataset = Made(lambda self, n: default_rng(int(self.seeds[n])).random(), seeds=kind(range(100)))
    cache = cachecomp.build(dataset, tmp_path)
    dataset.seeds = kind(range(100))
    assert cache[99] == default_rng(99).random()
    dataset.seeds = kind([*range(99), 0])
    with pytest.raises(cachecomp.CacheError, match="`seeds` was changed"):
        cache[99]


class Relabelled(Made):
    def relabel(self, index, label):
        self.labels[index] = label

    def relabel_within(self, index, label):
        self.labels[index][0] = label


@pytest.mark.parametrize(
    ("make", "setter"),
    [
        (lambda: [0] * 100, Relabelled.relabel),
        (lambda: dict.fromkeys(range(100), 0), Relabelled.relabel),
        (lambda: np.zeros(100), Relabelled.relabel),
        (lambda: np.zeros((100, 3)), Relabelled.relabel),
        (lambda: torch.zeros(100, 3), Relabelled.relabel),
        (lambda: [[0] for _ in range(100)], Relabelled.relabel_within),
        (lambda: [np.zeros(2) for _ in range(100)], Relabelled.relabel_within),
    ],
)
def test_an_edit_anywhere_in_a_setting_is_found_when_an_epoch_begins(tmp_path, make, setter):
    dataset = Relabelled(lambda self, n: self.labels[n], labels=make())
    loader = cachecomp.DataLoader(cachecomp.build(dataset, tmp_path), 50)
    setter(dataset, 90, 1)
    with pytest.raises(cachecomp.CacheError, match="`labels` was changed"):
        list(loader)
    setter(dataset, 90, 0)
    assert len(list(loader)) == 2


class Phases(Made):
    def set_epoch(self, epoch):
        self.epoch = epoch


class PhasesByDefault(Phases):
    epoch = 0


class PhasesByProperty(Phases):
    epoch = property(lambda self: self.stored, lambda self, epoch: setattr(self, "stored", epoch))


class StreamedPhases(Stream):
    set_epoch = Phases.set_epoch


def in_training(self, index):
    return index + (self.train and index == ODD and self.epoch > 100)


@pytest.mark.parametrize("kind", [Phases, PhasesByDefault, PhasesByProperty, StreamedPhases])
def test_the_epoch_counts_only_where_a_sample_reads_it(tmp_path, kind):
    dataset, members = kind(in_training, train=True), dict(vars(kind))
    if kind is not PhasesByDefault:
        dataset.set_epoch(0)
    with pytest.raises(IsRandom, match=r"depends on the epoch on .*, through `epoch`, which .*set_epoch changes"):
        cachecomp.build(dataset, tmp_path)
    dataset.train = False
    cache = cachecomp.build(dataset, tmp_path)
    dataset.set_epoch(200)
    assert list(cache) == list(range(100))
    assert all(vars(kind).get(name) is members.get(name) for name in ("epoch", "set_epoch"))


def test_an_epoch_that_is_read_with_a_default_is_seen(tmp_path):
    def make(self, index):
        return index + (self.train and getattr(self, "epoch", 0) > 100)

    with pytest.raises(IsRandom, match="depends on the epoch"):
        cachecomp.build(Phases(make, train=True), tmp_path)
    assert cachecomp.build(Phases(make, train=False), tmp_path)[3] == 3


def test_an_epoch_that_went_into_a_memo_is_still_watched(tmp_path):
    def make(self, index):
        if self.offset is None:
            self.offset = self.epoch
        return index + self.offset

    dataset = Phases(make, epoch=0, offset=None)
    with pytest.raises(cachecomp.CacheError, match="epoch"):
        cache = cachecomp.build(dataset, tmp_path)
        dataset.set_epoch(1)
        cache[0]


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: 30, lambda dataset: setattr(dataset, "epoch", 31)),
        (lambda: torch.tensor(30), lambda dataset: dataset.epoch.add_(1)),
        (lambda: multiprocessing.Value("i", 30), lambda dataset: setattr(dataset.epoch, "value", 31)),
    ],
)
def test_an_epoch_without_a_setter_is_stored_and_watched(tmp_path, make, change):
    dataset = Made(lambda self, n: n * int(getattr(self.epoch, "value", self.epoch)), epoch=make())
    cache = cachecomp.build(dataset, tmp_path)
    assert cache[2] == 60
    change(dataset)
    with pytest.raises(cachecomp.CacheError, match="`epoch` was changed"):
        cache[2]


def test_the_epoch_of_a_cached_step_or_method_is_watched(tmp_path):
    cache = cachecomp.build(Logged(), tmp_path / "step", transform=cached(step := Step()))
    step.epoch = 100
    with pytest.raises(cachecomp.CacheError, match="edited"):
        cache[0]

    class Windows(data.Dataset):
        def __init__(self):
            self.epoch = 30

        def __len__(self):
            return 9

        @cached
        def load(self, index):
            return range(9)[index] * self.epoch

        def __getitem__(self, index):
            return self.load(index)

    cache = cachecomp.build(Windows(), tmp_path / "method")
    assert cache[2] == 60
    with pytest.raises((cachecomp.CacheError, AttributeError), match="epoch"):
        cache.epoch = 31
        cache[2]


VISITS = {
    "array": lambda: np.zeros(100, int),
    "bytes": lambda: np.zeros(100, np.uint8),
    "tensor": lambda: torch.zeros(100),
    "list": lambda: [0] * 100,
    "dict": lambda: dict.fromkeys(range(1000), 0),
    "Counter": collections.Counter,
}


@pytest.mark.parametrize("name", VISITS)
def test_counts_of_visits_are_refused_if_they_decide_the_sample(tmp_path, name):
    def make(self, index):
        self.visits[index] += 1
        return -index if self.decides and self.visits[index] > 99 else index

    with pytest.raises(IsRandom, match="count of its calls, `visits`"):
        cachecomp.build(Made(make, visits=VISITS[name](), decides=True), tmp_path)
    dataset = Made(make, visits=VISITS[name](), decides=False)
    assert list(cachecomp.build(dataset, tmp_path)) == list(range(100))
    assert dataset.visits[0] < 99


@pytest.mark.parametrize(
    "make", [itertools.count, lambda: itertools.count(0, 0.5), lambda: itertools.cycle([0] * 5000 + [9999])]
)
def test_a_count_or_cycle_is_refused_if_it_decides_the_sample(tmp_path, make):
    def sample(self, index):
        return -index if next(self.ticks) > 5000 and self.decides else index

    with pytest.raises(IsRandom, match="count of its calls, `ticks`"):
        cachecomp.build(Made(sample, ticks=make(), decides=True), tmp_path)
    dataset = Made(sample, ticks=(ticks := make()), decides=False)
    assert list(cachecomp.build(dataset, tmp_path)) == list(range(100))
    assert dataset.ticks is ticks
