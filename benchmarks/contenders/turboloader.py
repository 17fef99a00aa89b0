"""TurboLoader's raw loader, on a file of the same pixels that the other peers store."""

import itertools

import numpy as np
import torch
import turboloader
from turboloader.tbl import TblRawImageLoader

from benchmarks.contenders.common import Epochs, decoded_batches, worker_counts
from benchmarks.workloads import BATCH, FLIP, MEAN, STD

build_settings = worker_counts


def build(job, store, workers):
    writer = turboloader.TblWriterV2(str(store / "images.tbl"), enable_compression=False)
    all_labels = np.empty(job.rows, np.int64)
    for place, images, labels in decoded_batches(job, workers):
        all_labels[place] = labels.numpy()
        for image in images.permute(0, 2, 3, 1).numpy():
            writer.add_sample(image.tobytes(), turboloader.SampleFormat.RAW_U8, image.shape[1], image.shape[0])
    writer.finalize()
    np.save(store / "labels.npy", all_labels)


def settings(workload):
    return [{"prefetch": 2}, {"prefetch": 0}]


def loader(job, store, prefetch):
    options = {"mean": MEAN, "std": STD, "prefetch_batches": prefetch, "hflip_prob": 0.5 * (FLIP in job.workload.live)}
    if crop := dict(job.workload.live).get("RandomResizedCrop"):
        options |= {"train_aug": True, "image_size": crop["size"]}
    batches, labels = TblRawImageLoader(store / "images.tbl", BATCH, **options), np.load(store / "labels.npy")
    epochs = itertools.count()

    def epoch():
        batches.set_epoch(next(epochs))
        for images, about in batches:
            yield torch.from_numpy(images), torch.from_numpy(labels[about["indices"]])

    return Epochs(epoch)
