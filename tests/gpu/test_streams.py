import gc
import itertools
import pickle

import pytest
import torch
from torch.utils import data
from torchvision import transforms as T

import cachecomp
from cachecomp import tuning
from cachecomp.batch import buffers
from cachecomp.loader import postprocess
from tests.support import EVAL, assert_same

LARGE = T.Compose([T.Resize((96, 96)), T.ToTensor()])
CROP = T.Compose([T.CenterCrop(16), T.ToTensor()])


@pytest.mark.parametrize("side_leads", [False, True])
@pytest.mark.parametrize("how", ["resident", "mapped", "staged", "collate_fn"])
def test_batches_stay_valid_while_the_consumers_stream_lags(gpu, photo_cache, monkeypatch, how, side_leads):
    monkeypatch.setattr(tuning, "LAUNCH_BYTES", 1)
    if side_leads and hasattr(gpu.cuda, "side"):
        gpu.cuda.side.prompt = True
    cache, slow = data.Subset(photo_cache.with_transform(CROP), range(0, 40, 5)), gpu.new_stream(slow=True)
    options = (
        {"collate_fn": lambda samples: data.default_collate(samples)} if how == "collate_fn" else {"placement": how}
    )
    with gpu.on(slow):
        seen = [[gpu.later(each) for each in batch] for batch in cachecomp.DataLoader(cache, device="cuda", **options)]
    gpu.finish(slow)
    assert_same([[each.cpu() for each in batch] for batch in seen], list(cachecomp.DataLoader(cache)))


def test_each_batch_is_ready_for_the_stream_that_takes_it(gpu, numbers):
    batches, streams, seen = iter(cachecomp.DataLoader(numbers[1], 27, device="cuda")), [], []
    for _ in range(2):  # Both batches come from one transfer.
        streams.append(gpu.new_stream(slow=True))
        with gpu.on(streams[-1]):
            seen.append(gpu.later(next(batches)[0]))
    for stream in reversed(streams):
        gpu.finish(stream)
    assert torch.cat(seen).tolist() == list(range(53))


def test_kept_batches_are_never_overwritten_and_writing_never_reaches_the_cache(gpu, photo_cache):
    cache = data.Subset(photo_cache.with_transform(CROP), range(4))
    loader = cachecomp.DataLoader(cache, 2, device="cuda", placement="resident")
    kept = list(loader)
    for images, labels in loader:
        images.fill_(-1), labels.fill_(-1)
    assert_same([gpu.host(kept), gpu.batches(loader)], [list(cachecomp.DataLoader(cache, 2))] * 2)


def test_work_runs_ahead_but_a_lagging_consumer_does_not_fill_the_gpu(standin, photo_cache, monkeypatch):
    monkeypatch.setattr(tuning, "LAUNCH_BYTES", 1)
    cuda, slow = standin.cuda, standin.new_stream(slow=True)
    loader = cachecomp.DataLoader(photo_cache.with_transform(CROP), sampler=range(12), device="cuda")
    with standin.on(slow):
        for number, (images, _) in enumerate(loader, 1):
            assert cuda.launches.count("crop_resize") == min(number + 1, 12)
            standin.later(images)
            assert len(slow.queue) <= 7  # Three batches to wait for and to read, and the reading of a fourth.


def test_running_out_of_memory_loses_no_other_batch(standin, photo_cache, monkeypatch):
    monkeypatch.setattr(tuning, "LAUNCH_BYTES", 1)
    batches = iter(cachecomp.DataLoader(photo_cache.with_transform(CROP), sampler=[0, 1, 2, 20, 39], device="cuda"))
    next(batches)
    with monkeypatch.context() as full:
        full.setattr(standin.cuda, "free", -(10**9))
        next(batches)
    with pytest.raises(torch.OutOfMemoryError):
        next(batches)
    assert [int(label) for _, label in batches] == [1, 2]


def test_memory_is_unregistered_after_its_kernels_and_before_it_is_unmapped(standin, photo_cache):
    cache, cuda = photo_cache.with_transform(CROP), standin.cuda
    gc.disable()
    try:
        first, second = (cachecomp.DataLoader(cache, 2, device="cuda", placement="mapped") for _ in range(2))
        assert first.placed.name == "mapped"
        shards = set(cuda.registered)
        with standin.on(standin.new_stream(slow=True)):
            batches = iter(second)
            next(batches)
        del first, second
        assert set(cuda.registered) == shards != set()
        assert cuda.side.queue
        del batches
        assert not cuda.registered
    finally:
        gc.enable()


@pytest.mark.parametrize("placement", ["resident", "mapped"])
def test_two_loaders_share_a_cache_and_one_outlives_the_other(gpu, photo_cache, placement):
    caches = [cachecomp.open(photo_cache.path, transform=each) for each in (EVAL, CROP)]
    first, second = (cachecomp.DataLoader(c, 2, sampler=[0, 39], device="cuda", placement=placement) for c in caches)
    expected = [list(cachecomp.DataLoader(each, 2, sampler=[0, 39])) for each in caches]
    assert_same([gpu.batches(first), gpu.batches(second)], expected)
    del first
    gc.collect()
    assert_same([gpu.batches(second), gpu.batches(pickle.loads(pickle.dumps(second)))], expected[1:] * 2)


def test_forked_workers_read_a_cache_that_is_pinned(gpu, photo_cache):
    cache = photo_cache.with_transform(CROP)
    loaders = [cachecomp.DataLoader(cache, 2, sampler=[0, 39], device="cuda", placement="mapped")]
    expected = gpu.batches(loaders[0])
    forked = data.DataLoader(cache, 2, sampler=[0, 39], num_workers=1, worker_init_fn=lambda _: loaders.clear())
    assert_same([list(forked), gpu.batches(loaders[0])], [expected] * 2)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_a_pinned_batch_may_be_dropped_while_its_copy_is_pending(photo_cache):
    cache, copies = photo_cache.with_transform(T.Compose([T.Resize((256, 256)), T.ToTensor()])), []
    for batch in cachecomp.DataLoader(cache, 2, pin_memory=True):
        assert all(each.is_pinned() for each in batch)
        torch.cuda._sleep(20_000_000)
        copies.append([each.to("cuda", non_blocking=True) for each in batch])
    assert_same([[each.cpu() for each in batch] for batch in copies], list(cachecomp.DataLoader(cache, 2)))


def test_pin_memory_gathers_straight_into_torchs_pinned_memory(photo_cache, monkeypatch):
    made = []
    monkeypatch.setattr(postprocess, "can_pin", lambda: True)
    monkeypatch.setattr(
        buffers, "pinned", lambda shape, dtype: made.append(torch.empty(shape, dtype=dtype)) or made[-1]
    )
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)  # As for one that is pinned already.
    batches = list(cachecomp.DataLoader(photo_cache.with_transform(LARGE), 8, pin_memory=True, num_workers=0))
    storages = [
        {each.untyped_storage().data_ptr() for each in tensors} for tensors in (itertools.chain(*batches), made)
    ]
    assert storages[0] == storages[1]


@pytest.mark.parametrize("placement", ["resident", "staged"])
def test_batches_of_one_launch_have_storages_of_their_own(gpu, photo_cache, placement):
    cache = data.Subset(photo_cache.with_transform(CROP), range(6))
    options = {"dtype": torch.bfloat16, "memory_format": torch.channels_last}
    batches = list(cachecomp.DataLoader(cache, 2, device="cuda", placement=placement, **options))
    tensors = list(itertools.chain(*batches))
    assert [tensor.untyped_storage().nbytes() for tensor in tensors] == [tensor.nbytes for tensor in tensors]
    assert all(images.is_contiguous(memory_format=torch.channels_last) for images, _ in batches)
    assert_same(gpu.host(batches), list(cachecomp.DataLoader(cache, 2, **options)))


def test_an_edit_reaches_the_kernel_and_a_target_keeps_its_precision(gpu, tmp_path):
    pixels = torch.arange(2 * 48, dtype=torch.uint8).view(2, 3, 4, 4)
    steps = [T.Compose([T.ConvertImageDtype(torch.float32), T.Normalize(0.0, 1.0)]) for _ in range(2)]
    cache = cachecomp.build(data.TensorDataset(pixels, pixels + 1), tmp_path, transform=dict(enumerate(steps)))
    loader = cachecomp.DataLoader(cache, 2, device="cuda", placement="resident", dtype=torch.half)
    for std in (1.0, 3.0):
        steps[0].transforms[1].std = std
        assert_same(gpu.batches(loader), [[steps[0](pixels).half(), steps[1](pixels + 1)]])
