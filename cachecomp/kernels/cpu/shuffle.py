"""The Fisher-Yates shuffle."""

import numpy as np
from numpy.typing import NDArray

from cachecomp.kernels.cpu.jit import gil_kernel
from cachecomp.kernels.ops import Ints


@gil_kernel
def shuffle(halves: NDArray[np.uint32], order: Ints) -> None:
    """Shuffle `order` in place, by the halves of random 64-bit numbers. Of each number, the upper half counts first."""
    for i in range(np.uint64(len(order) - 1)):
        j = np.uint64(i) + np.uint64(halves[np.uint64(i) ^ np.uint64(1)] % np.uint32(len(order) - i))
        order[np.uint64(i)], order[j] = order[j], order[np.uint64(i)]
