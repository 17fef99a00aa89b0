"""The memmap with a hand-tuned gather: a copy into one buffer, which the next batch overwrites.

It shows how near a loop with no guarantees comes to the speed of memory.
"""

import numpy as np
import torch

from benchmarks.contenders.common import Epochs, shuffled_batches
from benchmarks.machine import CORES
from benchmarks.workloads import BATCH

BUILDER = "memmap"


def settings(workload):
    return [{"threads": CORES}, {"threads": 1}]


def loader(job, store, threads):
    torch.set_num_threads(threads)
    images, labels = (torch.from_numpy(np.load(store / f"{name}.npy", mmap_mode="c")) for name in ("images", "labels"))
    buffer = torch.empty(BATCH, *images.shape[1:], dtype=images.dtype)

    def epoch():
        for indices in shuffled_batches(job.rows):
            yield torch.index_select(images, 0, indices, out=buffer[: len(indices)]), labels[indices]

    return Epochs(epoch)
