"""The hand-written `x[perm[i:j]]` loop over a table in memory."""

import numpy as np
import torch

from benchmarks.contenders.common import Epochs
from benchmarks.workloads import BATCH


def settings(workload):
    return [{"arrays": "torch"}, {"arrays": "numpy"}]


def loader(job, store, arrays):
    x, y = torch.load(job.source / "table.pt")
    x_array, y_array, starts = x.numpy(), y.numpy(), range(0, job.rows, BATCH)

    def with_torch():
        order = torch.randperm(job.rows)
        for start in starts:
            indices = order[start : start + BATCH]
            yield x[indices], y[indices]

    def with_numpy():
        order = np.random.permutation(job.rows)
        for start in starts:
            indices = order[start : start + BATCH]
            yield torch.from_numpy(x_array[indices]), torch.from_numpy(y_array[indices])

    return Epochs(with_torch if arrays == "torch" else with_numpy)
