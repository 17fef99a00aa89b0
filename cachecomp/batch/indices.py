"""Turns whatever a user indexes with into row indices that are safe to hand to a kernel."""

from typing import Any

import numpy as np
import torch

from cachecomp.kernels.ops import Ints


def as_indices(given: Any) -> Ints:
    """Convert a sequence, array or tensor of integers to a flat int64 array. Raises TypeError for anything else."""
    array = given.numpy(force=True) if isinstance(given, torch.Tensor) else np.asarray(given)
    if array.dtype.kind != "i" and array.size:  # numpy makes floats of integers that no one type holds.
        exact = array.ravel().tolist() if hasattr(given, "dtype") else list(given)
        for index in exact:
            if isinstance(index, bool) or not isinstance(index, int | np.integer):
                raise TypeError(f"indices must be integers, not {index!r}")
            if abs(int(index)) >= 2**63:
                raise IndexError(f"index {index} is out of range")
    if array.shape[1:] == (1,):  # As `mask.nonzero()` gives them.
        array = array[:, 0]
    if array.ndim != 1:
        raise TypeError(f"indices must be a flat sequence, not of shape {array.shape}")
    return np.require(array, np.int64, ["C", "W"])


def in_range(indices: Ints, length: int) -> Ints:
    """Check indices against a length, and count negative ones from the end, as a list does."""
    if not len(indices) or indices.view(np.uint64).max() < length:
        return indices
    if (stray := indices[(indices < -length) | (indices >= length)]).size:
        raise out_of_range(stray[0], length)
    return indices % length


def out_of_range(index: int, length: int) -> IndexError:
    """The error for an index that a dataset lacks."""
    return IndexError(f"index {index} is out of range for a dataset of {length} samples")
