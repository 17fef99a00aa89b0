"""Writes loader checkpoints, and the batches that follow them, with the installed release: `write.py FILE`."""

import random
import sys
import tempfile

import torch
from torch.utils import data
from torchvision import transforms as T

import cachecomp

EPOCHS = 3
OPTIONS = {
    "shuffle": lambda cache: {"shuffle": True},
    "no workers": lambda cache: {"shuffle": True, "num_workers": 0},
    "persistent": lambda cache: {"shuffle": True, "persistent_workers": True},
    "distributed": lambda cache: {"sampler": data.DistributedSampler(cache, 2, 1)},
    "generator": lambda cache: {"shuffle": True, "generator": torch.Generator().manual_seed(5)},
}


def noisy(label):
    return label + random.randrange(100) * 100


def shifted(batch):
    return [batch[0], batch[1] + torch.randint(100, ()) * 10_000]


def build(folder):
    """Draws in a kernel and in a step that runs per sample."""
    images = torch.arange(14 * 16, dtype=torch.uint8).view(14, 1, 4, 4)
    transform = {0: T.Compose([T.RandomCrop(2), T.RandomHorizontalFlip()]), 1: noisy}
    return cachecomp.build(data.TensorDataset(images, torch.arange(14)), folder, transform=transform)


def make_loader(cache, name):
    return cachecomp.DataLoader(cache, 3, batch_transform=shifted, **OPTIONS[name](cache))


def train(loader, first_epoch=0, note=lambda *where: None):
    """Returns the batches as lists."""
    batches = []
    for epoch in range(first_epoch, EPOCHS):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for number, (images, labels) in enumerate(loader, 1):
            batches.append([images.flatten().tolist(), labels.tolist()])
            if epoch == 1 and number in (2, len(loader)):
                note(epoch, len(batches))
        if epoch == 1:
            note(epoch + 1, len(batches))
    return batches


def record(cache, name):
    torch.manual_seed(11)
    loader, checkpoints = make_loader(cache, name), []
    batches = train(loader, note=lambda epoch, done: checkpoints.append((epoch, done, loader.state_dict())))
    return {"batches": batches, "checkpoints": checkpoints}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.save({name: record(build(folder), name) for name in OPTIONS}, sys.argv[1])
