"""A memory-mapped TensorDict, indexed a batch at a time."""

import torch
from tensordict import TensorDict

from benchmarks.contenders.common import Epochs, decoded_batches, finisher, shuffled_batches, worker_counts
from benchmarks.workloads import BATCH

build_settings = worker_counts


def build(job, store, workers):
    stored = None
    for place, images, labels in decoded_batches(job, workers):
        batch = TensorDict(images=images, labels=labels, batch_size=[len(labels)])
        if stored is None:
            stored = batch[0].expand(job.rows).memmap_like(store)
        stored[place] = batch


def settings(workload):
    return [{"gather": "index_select into one buffer"}, {"gather": "indexing"}]


def loader(job, store, gather):
    stored, finish = TensorDict.load_memmap(store), finisher(job.workload)
    images = stored["images"]
    buffer = torch.empty(BATCH, *images.shape[1:], dtype=images.dtype)

    def epoch():
        for indices in shuffled_batches(job.rows):
            if gather == "indexing":
                batch = stored[indices]
                yield finish(batch["images"]), batch["labels"]
            else:
                pixels = torch.index_select(images, 0, indices, out=buffer[: len(indices)])
                yield finish(pixels), stored["labels"][indices]

    return Epochs(epoch)
