"""torch's random permutation for a seed, in half of `randperm`'s time, which is a quarter of an epoch on tiny rows."""

import functools

import numpy as np
import torch

from cachecomp import tuning
from cachecomp.kernels.cpu.shuffle import shuffle
from cachecomp.kernels.ops import Ints

_LONGEST = 2**32 // 20  # From here on, torch draws 64 bits for each swap.


def permutation(length: int, seed: int) -> Ints:
    """Gives what `torch.randperm` gives with a new generator of this seed."""
    if tuning.OWN_SHUFFLE_ROWS <= length < _LONGEST and _agrees_with_torch():
        return _by_kernel(length, seed)
    return _by_torch(length, seed)


def _by_torch(length: int, seed: int) -> Ints:
    return torch.randperm(length, generator=torch.Generator().manual_seed(seed), device="cpu").numpy()


def _by_kernel(length: int, seed: int) -> Ints:
    numbers = torch.empty(length // 2, dtype=torch.int64, device="cpu")
    numbers.random_(-(2**63), None, generator=torch.Generator().manual_seed(seed))
    order = np.arange(length)
    shuffle(numbers.numpy().view(np.uint32), order)
    return order


@functools.cache
def _agrees_with_torch() -> bool:
    """Tells whether the installed torch still shuffles in this way."""
    return np.array_equal(_by_kernel(101, 2**40 + 1), _by_torch(101, 2**40 + 1))
