import gc
import sys

import pytest
import torch
from torchvision import transforms as T

import cachecomp
from cachecomp.loader.nested import leaves
from tests.support import assert_same

LARGE = T.Compose([T.Resize((256, 256)), T.ToTensor()])
HOLDERS = {
    "itself": (lambda batch: batch, lambda held: held),
    "a view": (lambda batch: batch[1:, :, ::2], lambda held: held),
    "detached": (lambda batch: batch.detach(), lambda held: held),
    "numpy": (lambda batch: batch.numpy()[0].T, torch.from_numpy),
    "dlpack": (lambda batch: torch.from_dlpack(batch), lambda held: held),
    "its storage": (lambda batch: batch.untyped_storage(), lambda held: torch.empty(0).set_(held)),
    "autograd": (lambda batch: batch * torch.ones((), requires_grad=True), lambda held: held.grad_fn._saved_self),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_batch_is_not_overwritten_while_anything_refers_to_it(photo_cache, holder):
    hold, look = HOLDERS[holder]
    loader = cachecomp.DataLoader(photo_cache.with_transform(LARGE), 8, shuffle=True)
    held = hold(next(iter(loader))[0])
    before = look(held).clone()
    for _ in range(4):
        for images, _ in loader:
            images.fill_(-1)
    assert torch.equal(look(held), before)


def test_dropped_batches_are_recycled(photo_cache):
    loader = cachecomp.DataLoader(photo_cache.with_transform(LARGE), 8, num_workers=0)
    addresses, fence = set(), []
    for _ in range(4):
        for images, _ in loader:
            addresses.add(images.data_ptr())
            fence.append(torch.empty_like(images))  # Would take the address of memory that was merely freed.
    assert len(addresses) <= 3


def test_writing_to_batches_and_samples_never_reaches_the_cache(numbers):
    dataset, cache = numbers
    for batch in (*cachecomp.DataLoader(cache, 8), cache[3], cache[:], *cache.__getitems__([1, 2])):
        for tensor in batch:
            tensor.zero_()
    assert_same(cache[:], list(dataset[:]))


def test_changing_a_batch_does_not_spoil_the_graph_of_its_neighbour(numbers):
    (_, first), (_, second), *_ = cachecomp.DataLoader(numbers[1], 4)
    weight = torch.ones(2, requires_grad=True)
    loss = (first * weight).sum()
    second.mul_(2)
    loss.backward()
    assert torch.equal(weight.grad, first.sum(0))


READS = {
    "batches": lambda cache: cachecomp.DataLoader(cache, 4),
    "channels last": lambda cache: cachecomp.DataLoader(cache, 4, memory_format=torch.channels_last),
    "a step beside": lambda cache: cachecomp.DataLoader(cache.with_transform({1: float}), 4),
    "samples": lambda cache: cachecomp.DataLoader(cache, None),
    "lists of samples": lambda cache: cachecomp.DataLoader(cache, 4, collate_fn=list),
    "index lists": lambda cache: cachecomp.DataLoader(cache, None, sampler=[[0, 1], [2, 3]]),
    "getitems": lambda cache: cache.__getitems__([0, 1, 2]),
    "slices": lambda cache: [cache[:3], cache[[4]], cache[5]],
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("side", [4, 80])
def test_each_tensor_has_a_storage_of_its_own(photo_cache, read, side):
    cache = photo_cache.with_transform(T.Compose([T.Resize((side, side)), T.ToTensor()]))
    tensors = [leaf for leaf in leaves(list(READS[read](cache))) if torch.is_tensor(leaf)]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors) > 2
    assert [tensor.untyped_storage().nbytes() for tensor in tensors] == [tensor.nbytes for tensor in tensors]
    before = [tensor.clone() for tensor in tensors]
    tensors[0].share_memory_().zero_()
    assert_same(tensors[1:], before[1:])


@pytest.mark.parametrize("batch_size", [4, None])
def test_a_small_batch_can_be_resized(numbers, batch_size):
    first, *others = cachecomp.DataLoader(numbers[1], batch_size)
    first[1].resize_(500, 2).zero_()
    assert_same(others, list(torch.utils.data.DataLoader(numbers[0], batch_size))[1:])


def test_dropping_batches_and_iterators_runs_no_python(photo_cache):
    """Ctrl-C is raised in whichever line runs next, and is lost if that belongs to a finalizer."""
    loader = cachecomp.DataLoader(photo_cache.with_transform(LARGE), 8, num_workers=2)
    held = [iterator := iter(loader), next(iterator)]
    del iterator
    lines = []

    def trace(frame, event, argument):
        if event == "line":
            lines.append(frame.f_code.co_qualname)
        return trace

    gc.collect()
    before = sys.gettrace()
    sys.settrace(trace)
    held.clear()
    sys.settrace(before)
    assert lines == []
