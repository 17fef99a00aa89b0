"""FFCV in raw mode. Its batches have the common shape but keep its channels-last strides, which saves it a pass."""

import functools

import numpy as np
from ffcv import transforms
from ffcv.fields import IntField, RGBImageField, decoders
from ffcv.loader import Loader, OrderOption
from ffcv.writer import DatasetWriter

from benchmarks.contenders.common import Epochs, finisher, worker_counts
from benchmarks.machine import CORES
from benchmarks.workloads import BATCH, FLIP, MEAN, STD

build_settings = worker_counts


def build(job, store, workers):
    fields = {"image": RGBImageField(write_mode="raw"), "label": IntField()}
    page = 1 << (23 if job.workload.stored or job.workload.data != "photos" else 26)  # It must hold any one image.
    writer = DatasetWriter(str(store / "data.beton"), fields, page, workers)
    writer.from_indexed_dataset(job.dataset(job.transform(live=False)))


def settings(workload):
    if not workload.normalises:
        return [{"workers": CORES}, {"workers": 1}]
    tried = [{"workers": CORES, "normalise": method} for method in ("NormalizeImage", "torch")]
    if workload.data != "photos":
        tried.append({"workers": 1, "normalise": "NormalizeImage"})
    return tried


def loader(job, store, workers, normalise=None):
    live = dict(job.workload.live)
    if crop := live.get("RandomResizedCrop"):
        image = [decoders.RandomResizedCropRGBImageDecoder((crop["size"], crop["size"]))]
    else:
        image = [decoders.SimpleRGBImageDecoder()]
    if crop := live.get("RandomCrop"):
        image.append(transforms.RandomTranslate(crop["padding"]))
    if FLIP in job.workload.live:
        image.append(transforms.RandomHorizontalFlip())
    if normalise == "NormalizeImage":
        image.append(transforms.NormalizeImage(255 * np.array(MEAN), 255 * np.array(STD), np.float32))
    pipelines = {
        "image": [*image, transforms.ToTensor(), transforms.ToTorchImage()],
        "label": [decoders.IntDecoder(), transforms.ToTensor(), transforms.Squeeze(1)],
    }
    batches = Loader(
        str(store / "data.beton"), BATCH, workers, True, OrderOption.RANDOM, pipelines=pipelines, drop_last=False
    )
    # It would allocate its buffers anew for each epoch: nothing on ImageNet, but much on epochs as short as these.
    batches.graph.allocate_memory = functools.cache(batches.graph.allocate_memory)
    if normalise != "torch":
        return batches
    finish = finisher(job.workload)
    return Epochs(lambda: ((finish(images), labels) for images, labels in batches))
