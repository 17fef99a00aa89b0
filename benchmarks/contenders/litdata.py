"""LitData on a local folder, with uncompressed uint8 tensors."""

import functools
import os

import litdata

from benchmarks.contenders.common import Epochs, finisher, worker_counts
from benchmarks.machine import CORES
from benchmarks.workloads import BATCH

build_settings = worker_counts


def _sample(dataset, index):
    return dataset[index]


def build(job, store, workers):
    os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = str(store.parent / "litdata-chunks")
    os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = str(store.parent / "litdata-data")
    litdata.optimize(
        functools.partial(_sample, job.stored()),
        list(range(job.rows)),
        str(store),
        chunk_size=BATCH,  # So that the workers get equal shares, in whole batches.
        num_workers=workers,
        start_method="fork",  # Its default, spawn, imports torch again in each worker.
        verbose=False,
    )


def settings(workload):
    return [{"workers": 0}, {"workers": CORES}]


def loader(job, store, workers):
    dataset = litdata.StreamingDataset(str(store), shuffle=True, drop_last=False)
    batches = litdata.StreamingDataLoader(
        dataset, batch_size=BATCH, num_workers=workers, persistent_workers=workers > 0
    )
    finish = finisher(job.workload)
    return Epochs(lambda: ((finish(images), labels) for images, labels in batches))
