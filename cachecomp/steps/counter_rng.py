"""The random numbers of live steps."""

from dataclasses import dataclass

import numpy as np

from cachecomp.kernels.cpu.random import fill_uniform
from cachecomp.kernels.ops import Floats, Ints


@dataclass(frozen=True, slots=True, eq=False)
class CounterRng:
    """Random numbers for some samples, computed by hashing, with no state.

    Each depends on the seed, its sample's position and its row alone, so batch size and threads change nothing.
    """

    seed: int  # Taken modulo 2**64.
    positions: Ints  # (n,): where each sample comes in the epoch.

    def uniform(self, rows: int) -> Floats:
        """Return (rows, n) numbers in [0, 1). Each draw of each step owns one row."""
        numbers = np.empty((rows, len(self.positions)))
        if rows:
            fill_uniform(np.uint64(int(self.seed) % 2**64), np.ascontiguousarray(self.positions, np.int64), numbers)
        return numbers
