"""What several peers need around them to give the same batches."""

import torch

from benchmarks.machine import CORES
from benchmarks.workloads import BATCH, MEAN, STD


class Epochs:
    """Makes a generator function iterable again and again."""

    def __init__(self, epoch):
        self._epoch = epoch

    def __iter__(self):
        return self._epoch()


def worker_counts():
    return [{"workers": CORES}, {"workers": 2 * CORES}]


def shuffled_batches(rows):
    return torch.randperm(rows).split(BATCH)


def decoded_batches(job, workers):
    """Yields (place, uint8 images, labels) in order, from torch's DataLoader."""
    size = 64 if job.workload.data == "photos" else 1024
    for number, (images, labels) in enumerate(torch.utils.data.DataLoader(job.stored(), size, num_workers=workers)):
        yield slice(number * size, number * size + len(labels)), images, labels


def finisher(workload):
    """ToTensor and Normalize on whole batches, into one buffer: a fresh one would cost more than the arithmetic."""
    if not workload.normalises:
        return lambda images: images
    mean, std, buffer = torch.tensor(MEAN).view(3, 1, 1), torch.tensor(STD).view(3, 1, 1), torch.empty(0)

    def finish(images):
        return buffer.resize_(images.shape).copy_(images).sub_(255 * mean).mul_(1 / (255 * std))

    return finish
