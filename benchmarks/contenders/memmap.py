"""torch's DataLoader into an npy file, then `memmap[indices]`, alone or on threads."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from benchmarks.contenders.common import Epochs, decoded_batches, finisher, shuffled_batches, worker_counts
from benchmarks.machine import CORES

build_settings = worker_counts


def build(job, store, workers):
    stored, all_labels = None, np.empty(job.rows, np.int64)
    for place, images, labels in decoded_batches(job, workers):
        if stored is None:
            stored = np.lib.format.open_memmap(store / "images.npy", "w+", np.uint8, (job.rows, *images.shape[1:]))
        stored[place], all_labels[place] = images.numpy(), labels.numpy()
    np.save(store / "labels.npy", all_labels)


def settings(workload):
    return [{"threads": 2 * CORES if workload.kind == "cold" else CORES}, {"threads": 1}]


def loader(job, store, threads):
    images, labels = np.load(store / "images.npy", mmap_mode="r"), np.load(store / "labels.npy")
    finish = finisher(job.workload)

    def gather(indices):
        return torch.from_numpy(images[indices.numpy()]), torch.from_numpy(labels[indices.numpy()])

    def ahead(batches):
        with ThreadPoolExecutor(threads) as pool:
            pending = deque()
            for indices in batches:
                pending.append(pool.submit(gather, indices))
                if len(pending) > threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def epoch():
        batches = shuffled_batches(job.rows)
        for pixels, classes in ahead(batches) if threads > 1 else map(gather, batches):
            yield finish(pixels), classes

    return Epochs(epoch)
