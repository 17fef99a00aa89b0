import pytest
import torch
from torchvision import transforms as T

import cachecomp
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
