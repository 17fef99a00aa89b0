import io
import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision import transforms as T

import cachecomp
from cachecomp.batch.reader import BatchReader
from tests.support import TRAIN, assert_same, run_python


class Shuffles(data.Sampler):
    """Has a generator of its own, uses a global one too, and saves nothing."""

    def __init__(self):
        self.own = np.random.default_rng(0)

    def __iter__(self):
        return (int(index + random.randrange(2)) for index in self.own.permutation(39))


class Counts(data.Sampler):
    passes = 0

    def __iter__(self):
        self.passes += 1
        yield from (index * self.passes % 40 for index in range(30))

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


OPTIONS = {
    "shuffle": lambda cache: {"shuffle": True},
    "no workers": lambda cache: {"shuffle": True, "num_workers": 0},
    "generator": lambda cache: {"shuffle": True, "generator": torch.Generator().manual_seed(random.getrandbits(30))},
    "persistent": lambda cache: {"shuffle": True, "persistent_workers": True},
    "weighted": lambda cache: {"sampler": data.WeightedRandomSampler([1.0] * 40, 40, generator=torch.Generator())},
    "distributed": lambda cache: {"sampler": data.DistributedSampler(cache, 2, 1)},
    "blocks": lambda cache: {"sampler": cachecomp.BlockShuffleSampler(cache, 4, 2)},
    "own sampler": lambda cache: {"sampler": Shuffles()},
    "own sampler, no workers": lambda cache: {"sampler": Shuffles(), "num_workers": 0},
    "stateful sampler": lambda cache: {"sampler": Counts()},
    "batch transform": lambda cache: {"batch_transform": lambda batch: [batch[0] + torch.rand(()), batch[1]]},
}


def saved(loader):
    file = io.BytesIO()
    torch.save(loader.state_dict(), file)
    return file.getvalue()


def train(loader, first_epoch, checkpoints=None):
    """Two epochs and a bit, with a checkpoint at every point where one could be taken."""
    batches, note = (
        [],
        (lambda epoch: None)
        if checkpoints is None
        else lambda epoch: checkpoints.append((epoch, len(batches), saved(loader))),
    )
    for epoch in range(first_epoch, 3):
        note(epoch)
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        iterator = iter(loader)
        note(epoch)
        for batch in iterator:
            batches.append(batch)
            note(epoch)
    return batches


def check_resume(make):
    checkpoints = []
    expected = train(make(), 0, checkpoints)
    for epoch, done, state in checkpoints:
        torch.manual_seed(done)
        random.seed(done)
        loader = make()
        loader.load_state_dict(torch.load(io.BytesIO(state)))
        assert_same(train(loader, epoch), expected[done:])


@pytest.mark.parametrize("options", OPTIONS)
def test_resuming_from_every_step_gives_the_same_batches(photo_cache, options):
    cache = photo_cache.with_transform(TRAIN)
    check_resume(lambda: cachecomp.DataLoader(cache, 9, **OPTIONS[options](cache)))


def test_resuming_with_steps_that_run_per_sample(photo_cache):
    cache = photo_cache.with_transform(T.Compose([TRAIN, lambda image: image + torch.rand(())]))
    check_resume(lambda: cachecomp.DataLoader(cache, 20, shuffle=True, num_workers=0))


def test_resuming_a_dataset_that_is_no_cache(numbers):
    check_resume(lambda: cachecomp.DataLoader(numbers[0], 20, shuffle=True))


def test_a_new_process_goes_on(photo_cache, tmp_path):
    loader = cachecomp.DataLoader(photo_cache.with_transform(TRAIN), 8, shuffle=True)
    batches = iter(loader)
    next(batches), next(batches)
    torch.save(loader.state_dict(), tmp_path / "state")
    code = """
        import cachecomp, sys, torch
        from tests.support import TRAIN
        loader = cachecomp.DataLoader(cachecomp.open(sys.argv[1], transform=TRAIN), 8, shuffle=True, num_workers=1)
        loader.load_state_dict(torch.load(sys.argv[2]))
        torch.save([*loader, *loader], sys.argv[2])
    """
    run_python(code, photo_cache.path, tmp_path / "state")
    assert_same(torch.load(tmp_path / "state"), [*batches, *loader])


def test_skipped_rows_are_not_read(numbers, monkeypatch):
    loader = cachecomp.DataLoader(numbers[1], 10)
    batches = iter(loader)
    for _ in range(4):
        next(batches)
    loader.load_state_dict(loader.state_dict())
    read, gather = [], BatchReader.gather
    monkeypatch.setattr(BatchReader, "gather", lambda self, rows, *rest: read.extend(rows) or gather(self, rows, *rest))
    list(loader)
    assert read == list(range(40, 53))


def test_a_state_of_another_loader_is_refused(numbers):
    state = cachecomp.DataLoader(numbers[1], 10).state_dict()
    with pytest.raises(ValueError, match="'batch_size': 10"):
        cachecomp.DataLoader(numbers[1], 5).load_state_dict(state)
    with pytest.raises(ValueError, match="another sampler or generator"):
        cachecomp.DataLoader(numbers[1], 10, generator=torch.Generator()).load_state_dict(state)


@pytest.mark.parametrize("workers", [0, None])
@pytest.mark.parametrize("seeded", [False, True])
def test_other_draws_and_iterators_do_not_spoil_the_state(numbers, workers, seeded):
    def make():
        return cachecomp.DataLoader(
            numbers[1], 5, True, num_workers=workers, generator=torch.Generator() if seeded else None
        )

    batches = iter(loader := make())
    torch.rand(3, generator=loader.generator)
    next(batches), next(iter(loader)), next(batches)
    (resumed := make()).load_state_dict(loader.state_dict())
    expected = [*batches, *loader]
    assert_same([*resumed, *resumed], expected)


def test_persistent_workers_over_a_dataset_that_is_no_cache(numbers):
    check_resume(lambda: cachecomp.DataLoader(numbers[0], 30, shuffle=True, num_workers=1, persistent_workers=True))


def test_a_state_of_a_later_release_is_refused(numbers):
    loader = cachecomp.DataLoader(numbers[1], 10)
    with pytest.raises(ValueError, match="version 2"):
        loader.load_state_dict(loader.state_dict() | {"version": 2})
