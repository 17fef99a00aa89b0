import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import cachecomp
from cachecomp.loader import permutation
from tests.support import assert_same


class Lazy(data.Sampler):
    """Draws from the global generator as it goes."""

    def __iter__(self):
        return (int(torch.randint(53, ())) for _ in range(30))

    def __len__(self):
        return 30


class Eager(data.Sampler):
    """Draws, and counts, each time that it is asked for an iterator."""

    asked = 0

    def __iter__(self):
        self.asked += 1
        return iter(torch.randperm(53)[self.asked :].numpy())

    def __len__(self):
        return 52


SAMPLERS = {
    "sequential": lambda ds, g: data.SequentialSampler(ds),
    "random": lambda ds, g: data.RandomSampler(ds, generator=g),
    "fewer": lambda ds, g: data.RandomSampler(ds, num_samples=20, generator=g),
    "twice": lambda ds, g: data.RandomSampler(ds, num_samples=106, generator=g),
    "more": lambda ds, g: data.RandomSampler(ds, num_samples=120, generator=g),
    "replacement": lambda ds, g: data.RandomSampler(ds, True, 75, generator=g),
    "weighted": lambda ds, g: data.WeightedRandomSampler(np.arange(53) + 1.0, 40, generator=g),
    "weighted once": lambda ds, g: data.WeightedRandomSampler(np.arange(53) + 1.0, 40, False, generator=g),
    "subset": lambda ds, g: data.SubsetRandomSampler(list(range(5, 50, 2)), generator=g),
    "subset of array": lambda ds, g: data.SubsetRandomSampler(np.arange(5, 50), generator=g),
    "distributed": lambda ds, g: data.DistributedSampler(ds, 4, 1, seed=3),
    "blocks": lambda ds, g: cachecomp.BlockShuffleSampler(ds, 4, 3),
    "list": lambda ds, g: [3, 3, -1, 0, 52, 7, -53],
    "tensor": lambda ds, g: torch.tensor([4, 2, 9]),
    "empty": lambda ds, g: [],
    "lazy": lambda ds, g: Lazy(),
    "eager": lambda ds, g: Eager(),
}


def history(kind, dataset, sampler, batching, size, drop_last, seeded, seed, stop=None, **options):
    """Three epochs, each with the states that it leaves in the generators."""
    torch.manual_seed(seed)
    generator = torch.Generator().manual_seed(seed + 1) if seeded else None
    chosen = SAMPLERS[sampler](dataset, generator) if sampler else None
    if batching == "batch_sampler" and sampler:
        options["batch_sampler"] = data.BatchSampler(chosen, size, drop_last)
    else:
        options |= {"sampler": chosen} if sampler else {"shuffle": True}
        options |= {"batch_size": None} if batching == "none" else {"batch_size": size, "drop_last": drop_last}
    loader = kind(dataset, generator=generator, **options)
    events = [len(loader)]
    for epoch in range(3):
        if hasattr(chosen, "set_epoch"):
            chosen.set_epoch(epoch)
        events += [list(itertools.islice(loader, stop)), torch.get_rng_state(), generator and generator.get_state()]
    return events


SETTINGS = {
    "batching": st.sampled_from(["batch_size", "batch_sampler", "none"]),
    "size": st.integers(1, 60),
    "drop_last": st.booleans(),
    "seeded": st.booleans(),
    "seed": st.integers(0, 2**32),
}


@settings(max_examples=250)
@given(sampler=st.sampled_from([None, *SAMPLERS]), **SETTINGS)
def test_without_workers_order_and_generators_are_torchs(numbers, **settings):
    dataset, cache = numbers
    ours = history(cachecomp.DataLoader, cache, num_workers=0, **settings)
    assert_same(ours, history(data.DataLoader, dataset, **settings))


@pytest.mark.parametrize("sampler", [None, *SAMPLERS])
@settings(max_examples=3)
@given(persistent_workers=st.booleans(), workers=st.sampled_from([None, 1, 2]), **SETTINGS)
def test_with_workers_order_and_generators_are_those_of_torch_with_one(numbers, sampler, workers, **settings):
    dataset, cache = numbers
    ours = history(cachecomp.DataLoader, cache, sampler, num_workers=workers, **settings)
    assert_same(ours, history(data.DataLoader, dataset, sampler, num_workers=1, **settings))


@pytest.mark.parametrize("stop", [1, 3, 4, 5, 6])
@pytest.mark.parametrize("workers", [0, 1])
def test_leaving_an_epoch_early_leaves_the_generator_as_torch_does(numbers, stop, workers):
    dataset, cache = numbers
    arguments = (None, "batch_size", 10, False, True, 0, stop)
    ours = history(cachecomp.DataLoader, cache, *arguments, num_workers=workers)
    assert_same(ours, history(data.DataLoader, dataset, *arguments, num_workers=workers))


@pytest.mark.parametrize("batches", [[[1, 2, 3], [4], [5, 5]], [np.array([1, 2]), torch.tensor([7, 8, 9])]])
def test_batches_of_ones_own(numbers, batches):
    dataset, cache = numbers
    ours = list(cachecomp.DataLoader(cache, batch_sampler=batches))
    assert_same(ours, list(data.DataLoader(dataset, batch_sampler=batches)))


def test_lists_of_indices_without_batching_give_batches(numbers):
    dataset, cache = numbers
    sampler = data.BatchSampler(range(53), 8, False)
    ours = list(cachecomp.DataLoader(cache, None, sampler=sampler))
    assert_same(ours, list(data.DataLoader(dataset, None, sampler=sampler)))


@pytest.mark.parametrize("endless", [itertools.cycle(range(53)), data.RandomSampler(range(53), True, 10**15)])
def test_an_endless_sampler_is_not_run_to_its_end(numbers, endless):
    assert len(list(itertools.islice(cachecomp.DataLoader(numbers[1], 8, sampler=endless), 50))) == 50


def test_without_workers_an_adaptive_sampler_is_asked_no_earlier_than_by_torch(numbers):
    wanted = [0]
    seen = []
    for index, _ in cachecomp.DataLoader(numbers[1], 1, sampler=(wanted[0] for _ in range(5)), num_workers=0):
        seen.append(int(index))
        wanted[0] += 2
    assert seen == [0, 2, 4, 6, 8]


@pytest.mark.parametrize("length", [20_000, 20_001])
def test_a_long_shuffle_is_torchs(tmp_path, length):
    dataset = data.TensorDataset(torch.arange(length))
    cache, orders = cachecomp.build(dataset, tmp_path), []
    for kind, source in ((cachecomp.DataLoader, cache), (data.DataLoader, dataset)):
        torch.manual_seed(length)
        orders.append(list(kind(source, 5000, shuffle=True)))
    assert_same(*orders)
    assert permutation._agrees_with_torch()
