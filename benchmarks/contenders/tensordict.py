"""A memory-mapped TensorDict, indexed a batch at a time."""

import torch
from tensordict import TensorDict

from benchmarks.contenders.common import Epochs, decoded_batches, finisher, shuffled_batches, worker_counts
from benchmarks.machine import CORES

build_settings = worker_counts


def build(job, store, workers):
    stored = None
    for place, images, labels in decoded_batches(job, workers):
        batch = TensorDict(images=images, labels=labels, batch_size=[len(labels)])
        if stored is None:
            stored = batch[0].expand(job.rows).memmap_like(store)
        stored[place] = batch


def settings(workload):
    tried = ("index_select", CORES), ("index_select", 1), ("indexing", CORES)
    return [{"gather": gather, "threads": threads} for gather, threads in tried]


def loader(job, store, gather, threads):
    torch.set_num_threads(threads)
    stored, finish = TensorDict.load_memmap(store), finisher(job.workload)

    def select(indices):
        return stored.apply(lambda tensor: tensor.index_select(0, indices), batch_size=indices.shape)

    def epoch():
        for batch in map(select if gather == "index_select" else stored.__getitem__, shuffled_batches(job.rows)):
            yield finish(batch["images"]), batch["labels"]

    return Epochs(epoch)
