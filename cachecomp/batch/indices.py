"""Whatever a user indexes with, as row numbers that are safe to hand to a kernel."""

from typing import Any

import numpy as np
import torch

from cachecomp.kernels.ops import Ints


def as_indices(given: Any) -> Ints:
    array = given.numpy(force=True) if isinstance(given, torch.Tensor) else np.asarray(given)
    if array.dtype.kind in "Ou" and array.size and all(isinstance(each, int) for each in array.ravel()[:1].tolist()):
        if not -(2**63) <= array.min() <= array.max() < 2**63:
            raise IndexError(f"index {max(array.min(), array.max(), key=abs)} is out of range")
    elif array.dtype.kind != "i" and array.size:
        raise TypeError(f"indices must be integers, not {array.dtype} such as {array.ravel()[:1].tolist()[0]!r}")
    if array.ndim != 1:
        raise TypeError(f"indices must be a flat sequence, not of shape {array.shape}")
    return np.require(array, np.int64, ["C", "W"])


def in_range(indices: Ints, length: int) -> Ints:
    """Negative indices count from the end, as in a list."""
    if not len(indices) or indices.view(np.uint64).max() < length:
        return indices
    if (stray := indices[(indices < -length) | (indices >= length)]).size:
        raise out_of_range(stray[0], length)
    return indices % length


def out_of_range(index: int, length: int) -> IndexError:
    return IndexError(f"index {index} is out of range for a dataset of {length} samples")
