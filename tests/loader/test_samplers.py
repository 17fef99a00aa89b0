import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachecomp import BlockShuffleSampler


@given(st.integers(1, 3000), st.integers(1, 70), st.integers(1, 20), st.integers(1, 5), st.booleans())
def test_replicas_share_the_dataset_evenly(length, block, window, replicas, drop_last):
    samplers = [
        BlockShuffleSampler(range(length), block, window, replicas, rank, 0, drop_last) for rank in range(replicas)
    ]
    shares = [list(sampler) for sampler in samplers]
    each = length // replicas if drop_last else -(-length // replicas)
    assert [len(share) for share in shares] == [len(sampler) for sampler in samplers] == [each] * replicas
    seen = {index for share in shares for index in share}
    assert seen <= set(range(length))
    assert len(seen) == min(length, each * replicas)


def test_the_order_follows_seed_and_epoch():
    def order(seed, epoch):
        sampler = BlockShuffleSampler(range(1000), 8, 16, seed=seed)
        sampler.set_epoch(epoch)
        return tuple(sampler)

    assert order(0, 1) == order(0, 1)
    assert len({order(0, 0), order(0, 1), order(1, 0)}) == 3


def test_only_one_window_of_blocks_is_in_use_at_a_time():
    order = BlockShuffleSampler(range(64 * 4096), 64, 256).order()
    assert [len(np.unique(window // 64)) for window in order.reshape(16, -1)] == [256] * 16


@pytest.mark.parametrize("replicas", [1, 8])
def test_batches_of_a_folder_sorted_by_class_mix_nearly_as_in_a_full_shuffle(replicas):
    labels = np.arange(1_281_167) // 1282

    def classes_in_a_batch(order):
        return np.mean([len(set(batch)) for batch in labels[order[: 256 * 600]].reshape(-1, 256)])

    blocks = classes_in_a_batch(BlockShuffleSampler(labels, num_replicas=replicas, rank=0).order())
    assert blocks > 0.95 * classes_in_a_batch(np.random.default_rng(0).permutation(len(labels)))
