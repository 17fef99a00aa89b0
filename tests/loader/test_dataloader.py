import copy
import gc
import inspect
import multiprocessing
import os
import pickle
import signal
import subprocess
import threading
import time

import pytest
import torch
from torch.utils import data
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import cachecomp
from tests.support import EVAL, TRAIN, assert_same, python, wait_for


def workers_alive():
    return [
        each for each in threading.enumerate() if each.name.startswith("cachecomp")
    ] + multiprocessing.active_children()


def test_it_takes_all_of_torchs_arguments_in_their_order():
    ours, theirs = (inspect.signature(kind).parameters for kind in (cachecomp.DataLoader, data.DataLoader))
    assert list(ours)[: len(theirs)] == list(theirs)
    assert [name for name in theirs if ours[name].default != theirs[name].default] == ["num_workers"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"shuffle": True, "sampler": [0]},
        {"batch_size": 2, "batch_sampler": [[0]]},
        {"drop_last": True, "batch_sampler": [[0]]},
        {"batch_size": None, "drop_last": True},
        {"batch_size": 0},
        {"num_workers": -1},
        {"timeout": -1},
        {"num_workers": 0, "prefetch_factor": 2},
        {"num_workers": 0, "persistent_workers": True},
        {"num_workers": 0, "timeout": 1},
        {"num_workers": 1, "prefetch_factor": 0},
    ],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # torch's half-made iterator.
def test_wrong_arguments_raise_what_torch_raises(numbers, arguments):
    with pytest.raises((ValueError, AssertionError)) as theirs:
        iter(data.DataLoader(numbers[0], **arguments))
    with pytest.raises(theirs.type):
        iter(cachecomp.DataLoader(numbers[1], **arguments))
    del theirs
    gc.collect()


@pytest.mark.parametrize(
    "arguments", [{"dtype": torch.int8}, {"memory_format": "nhwc"}, {"placement": "gpu"}, {"worker_type": "fibre"}]
)
def test_wrong_arguments_of_our_own_are_named(numbers, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        cachecomp.DataLoader(numbers[1], **arguments)


@pytest.mark.parametrize("workers", [0, None, 2])
@pytest.mark.parametrize("collate_fn", [None, data.default_collate, list])
@pytest.mark.parametrize("batch_size", [1, 16])
def test_batches_are_torchs(photos, photo_cache, workers, collate_fn, batch_size):
    theirs = data.DataLoader(ImageFolder(photos, EVAL), batch_size, collate_fn=collate_fn)
    ours = cachecomp.DataLoader(
        photo_cache.with_transform(EVAL), batch_size, num_workers=workers, collate_fn=collate_fn
    )
    assert len(ours) == len(iter(ours)) == len(theirs)
    assert_same(list(ours), list(theirs))


@pytest.mark.parametrize("transform", [None, EVAL, T.ToTensor()])
def test_without_batching_samples_come_singly(photos, photo_cache, transform):
    theirs = data.DataLoader(ImageFolder(photos, transform), None)
    assert_same(list(cachecomp.DataLoader(photo_cache.with_transform(transform), None)), list(theirs))


@pytest.mark.parametrize(("transform", "error"), [(None, TypeError), (T.ToTensor(), RuntimeError)])
def test_what_torch_cannot_collate_fails_alike(photo_cache, transform, error):
    with pytest.raises(error, match=r"default_collate|equal size"):
        next(iter(cachecomp.DataLoader(photo_cache.with_transform(transform), 4)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("transform", [EVAL, T.Compose([EVAL, torch.neg])], ids=["fused", "per sample"])
def test_dtype_and_memory_format(photos, photo_cache, dtype, memory_format, transform):
    ours = cachecomp.DataLoader(photo_cache.with_transform(transform), 16, dtype=dtype, memory_format=memory_format)
    for batch, (images, labels) in zip(ours, data.DataLoader(ImageFolder(photos, transform), 16), strict=True):
        assert_same(batch, [images.to(dtype), labels])
        assert batch[0].is_contiguous(memory_format=memory_format)


def test_dtype_leaves_targets_their_precision_and_needs_floats(tmp_path, photo_cache):
    cache = cachecomp.build(data.TensorDataset(torch.rand(9, 3), torch.rand(9)), tmp_path)
    assert [each.dtype for each in next(iter(cachecomp.DataLoader(cache, 4, dtype=torch.half)))] == [
        torch.half,
        torch.float,
    ]
    raw = photo_cache.with_transform(T.Compose([T.CenterCrop(8), T.PILToTensor()]))
    with pytest.raises(ValueError, match="floating-point"):
        next(iter(cachecomp.DataLoader(raw, 4, dtype=torch.half)))


def test_subsets_and_concatenations_are_gathered_whole(photos, photo_cache, tmp_path):
    other = T.Compose([T.Resize((16, 16)), T.ToTensor()])
    folders = [ImageFolder(photos, each) for each in (EVAL, EVAL, EVAL, other)]
    caches = [cachecomp.build(folder, tmp_path / str(number)) for number, folder in enumerate(folders[:2])]
    caches += [photo_cache.with_transform(EVAL), photo_cache.with_transform(other)]

    def arrangements(a, b, c, d):
        first, second = data.random_split(a, [0.7, 0.3], torch.Generator().manual_seed(0))
        nested = data.Subset(data.ConcatDataset([second, b, data.Subset(d, torch.tensor([-1, 3]))]), range(1, 54, 2))
        return [first, a + b, a + a, data.ConcatDataset([c, a, d, b]), nested]

    for ours, theirs in zip(arrangements(*caches), arrangements(*folders), strict=True):
        loaders = [
            kind(each, 9, shuffle=True, generator=torch.Generator().manual_seed(1))
            for kind, each in ((cachecomp.DataLoader, ours), (data.DataLoader, theirs))
        ]
        assert "by the CPU's kernels" in loaders[0].explain()
        assert_same(*map(list, loaders))


def test_changes_between_epochs_are_seen(photos, photo_cache):
    cache = photo_cache.with_transform(EVAL)
    subset = data.Subset(cache, [0, 1, 2])
    loader = cachecomp.DataLoader(subset, 3)
    list(loader)
    subset.indices[1] = 39
    cache.transform = smaller = T.Compose([T.CenterCrop(4), T.ToTensor()])
    assert_same(list(loader), list(data.DataLoader(data.Subset(ImageFolder(photos, smaller), [0, 39, 2]), 3)))


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(10))


class Doubled(data.Subset):
    def __getitem__(self, index):
        return super().__getitem__(index)[0] * 2

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def test_other_datasets_behave_as_under_torch(numbers):
    dataset, cache = numbers
    for other in (dataset, Stream(), Doubled(cache, range(9)), data.ConcatDataset([cache, dataset])):
        assert_same(list(cachecomp.DataLoader(other, 4)), list(data.DataLoader(other, 4)))
    assert_same(list(cachecomp.DataLoader(Stream(), 4, prefetch_factor=2)), list(data.DataLoader(Stream(), 4)))


@pytest.mark.parametrize("stray", [40, -41, 2**40, 2**63, 2**70])
@pytest.mark.parametrize("workers", [0, None])
def test_an_index_out_of_range_is_an_index_error(photo_cache, stray, workers):
    with pytest.raises(IndexError, match="out of range"):
        list(cachecomp.DataLoader(photo_cache.with_transform(EVAL), 2, sampler=[0, stray], num_workers=workers))


def test_a_subset_cannot_be_left_through_its_own_indices(numbers):
    for dataset in (data.Subset(numbers[1], [53]) + numbers[1], data.Subset(numbers[1], [])):
        with pytest.raises(IndexError):
            list(cachecomp.DataLoader(dataset, sampler=[0]))
    with pytest.raises(TypeError, match="integers"):
        list(cachecomp.DataLoader(numbers[1], sampler=[0.5]))


def test_an_error_comes_at_its_batch_and_the_epoch_can_go_on(photo_cache):
    batches = iter(cachecomp.DataLoader(photo_cache.with_transform(EVAL), 1, sampler=[39, 99, 0]))
    assert next(batches)[1] == 2
    with pytest.raises(IndexError):
        next(batches)
    assert [int(label) for _, label in batches] == [0]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "collate_fn": list}], ids=["threads", "processes"])
def test_break_and_errors_leave_nothing_running(photo_cache, options):
    gc.collect()
    wait_for(lambda: not [each for each in threading.enumerate() if each.name.startswith("cachecomp")])
    before = workers_alive()
    gc.disable()
    try:
        loader = cachecomp.DataLoader(photo_cache.with_transform(TRAIN), 2, sampler=[0, 1] * 500 + [99], **options)
        for _ in loader:
            assert len(workers_alive()) > len(before)
            break
        wait_for(lambda: workers_alive() == before)
        failing = cachecomp.DataLoader(loader.dataset, 2, sampler=[99] + [0] * 500, **options)
        try:
            list(failing)
        except IndexError:
            failing = None
        assert failing is None
        wait_for(lambda: workers_alive() == before)
    finally:
        gc.enable()


def test_two_iterators_are_independent(photo_cache):
    loader = cachecomp.DataLoader(photo_cache.with_transform(EVAL), 3)
    for one, other in zip(loader, loader, strict=True):
        assert_same(one, other)


def test_ctrl_c_ends_the_process(photo_cache):
    code = """
        import cachecomp, itertools, sys
        from tests.support import TRAIN
        cache = cachecomp.open(sys.argv[1], transform=TRAIN)
        for number, _ in enumerate(cachecomp.DataLoader(cache, 64, sampler=itertools.cycle(range(40)))):
            if number == 3:
                print(flush=True)
    """
    with subprocess.Popen(python(code, photo_cache.path), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate(timeout=30)[1]


def test_timeout(photo_cache):
    slow = photo_cache.with_transform(T.Compose([EVAL, lambda image: time.sleep(1) or image]))
    with pytest.raises(RuntimeError, match="timed out"):
        next(iter(cachecomp.DataLoader(slow, timeout=0.1)))


@pytest.mark.parametrize("transform", [EVAL, T.Compose([EVAL, torch.neg])], ids=["fused", "per sample"])
def test_worker_init_fn_runs_in_workers_only(photo_cache, tmp_path, transform):
    def note(number):
        torch.manual_seed(number)
        (tmp_path / f"{number} {len(data.get_worker_info().dataset)} {os.getpid() == parent}").touch()

    parent, seed = os.getpid(), torch.initial_seed()
    loader = cachecomp.DataLoader(photo_cache.with_transform(transform), 8, num_workers=2, worker_init_fn=note)
    assert len(list(loader)) == 5
    assert sorted(os.listdir(tmp_path)) == ["0 40 False", "1 40 False"]
    assert torch.initial_seed() == seed


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is memory to pin")
def test_pin_memory_without_a_gpu_warns_as_torch_does(numbers):
    with pytest.warns(UserWarning, match="no accelerator is found") as theirs:
        expected = list(data.DataLoader(numbers[0], 8, pin_memory=True))
    with pytest.warns(UserWarning, match="no accelerator is found") as ours:
        assert_same(list(cachecomp.DataLoader(numbers[1], 8, pin_memory=True)), expected)
    assert [str(each.message) for each in ours] == [str(each.message) for each in theirs]


def test_a_used_loader_can_be_pickled_and_copied(photo_cache):
    loader = cachecomp.DataLoader(photo_cache.with_transform(EVAL), 8)
    expected = list(loader)
    assert_same(list(pickle.loads(pickle.dumps(loader))), expected)
    assert_same(list(copy.deepcopy(loader)), expected)


@pytest.mark.parametrize("workers", [0, None])
def test_a_collate_fn_runs_when_its_batch_is_taken(numbers, workers):
    buffer = torch.empty(4, dtype=torch.int64)
    loader = cachecomp.DataLoader(
        numbers[1],
        4,
        drop_last=True,
        num_workers=workers,
        collate_fn=lambda b: torch.stack([n for n, _ in b], out=buffer),
    )
    assert [index for batch in loader for index in batch.tolist()] == list(range(52))


def test_indices_from_nonzero(photos, photo_cache):
    chosen = (torch.tensor(photo_cache.targets) == 1).nonzero()[:5]
    expected = list(data.DataLoader(data.Subset(ImageFolder(photos, EVAL), chosen), 2))
    for kind in (cachecomp.DataLoader, data.DataLoader):
        assert_same(list(kind(data.Subset(photo_cache.with_transform(EVAL), chosen), 2)), expected)


def test_a_worker_init_fn_can_set_the_transform_of_its_process(photo_cache):
    def init(_):
        data.get_worker_info().dataset.transform = lambda image: 2

    loader = cachecomp.DataLoader(photo_cache.with_transform(lambda image: 1), 40, num_workers=1, worker_init_fn=init)
    assert next(iter(loader))[0].unique().tolist() == [2]


def test_a_look_under_inference_mode_leaves_later_batches_trainable(numbers):
    batches = iter(cachecomp.DataLoader(numbers[1], 4))
    with torch.inference_mode():
        next(batches)
    assert not next(batches)[1].is_inference()
