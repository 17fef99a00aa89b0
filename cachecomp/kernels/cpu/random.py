"""Counter-based random numbers: SplitMix64, which can jump to any place in any stream."""

from typing import Any

import numpy as np

from cachecomp.kernels.cpu.jit import gil_kernel, helper
from cachecomp.kernels.ops import Floats, Ints


@helper
def bits(key: Any, counter: Any) -> Any:
    """Return the 64 random bits at `counter` in the stream that `key` names."""
    z = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@gil_kernel
def fill_uniform(seed: np.uint64, positions: Ints, out: Floats) -> None:
    """Fill column i of `out` with the first numbers, in [0, 1), of the stream of the sample at `positions[i]`."""
    epoch = bits(seed, 0)  # Mixed first, or seeds a multiple of the increment apart would share their streams.
    for row in range(out.shape[0]):
        for i in range(len(positions)):
            out[row, i] = np.int64(bits(bits(epoch, positions[i]), row) >> np.uint64(11)) * 2.0**-53
