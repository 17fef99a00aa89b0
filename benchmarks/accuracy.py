"""`python -m benchmarks.accuracy`: a network learns Fashion-MNIST as well from our loader as from torch's."""

import gzip
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

import click
import numpy as np
import torch
from torch import nn
from torchvision import transforms

import cachecomp
from benchmarks import machine
from benchmarks.contenders import title
from benchmarks.job import Pixels
from benchmarks.report import table
from benchmarks.workloads import BATCH, OURS

SEEDS = 0, 1, 2
PLAIN = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.286], [0.353])])
AUGMENTED = transforms.Compose(
    [
        transforms.RandomResizedCrop(28, scale=(0.7, 1)),
        transforms.RandomHorizontalFlip(),
        transforms.RandomRotation(10),
        PLAIN,
        transforms.RandomErasing(0.25),
    ]
)


def fashion_mnist(folder, split, transform, rows=None):
    def read(kind, header):
        return np.frombuffer(gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes()), np.uint8)[header:]

    pixels = read("images-idx3", 16).reshape(-1, 28, 28)[:rows]
    return Pixels(pixels, range(len(pixels)), read("labels-idx1", 8)[:rows].tolist(), transform)


def network():
    def halving(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    head = nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*halving(1, 16), *halving(16, 32), *head)


def train(loader, epochs):
    model = network()
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, epochs * len(loader))
    for _ in range(epochs):
        for images, labels in loader:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimiser.step()
            schedule.step()
    return model.eval()


def trial(loader, seed, epochs, test):
    torch.manual_seed(seed)
    started = time.perf_counter()
    model = train(loader, epochs)
    seconds = time.perf_counter() - started
    with torch.no_grad():
        right = torch.cat([model(images).argmax(1) == labels for images, labels in test])
    return {"seed": seed, "accuracy": 100 * right.double().mean().item(), "seconds": seconds}


def page(result):
    runs = result["runs"]
    scores = {name: [run["accuracy"] for run in each] for name, each in runs.items()}
    spreads = {name: max(each) - min(each) for name, each in scores.items()}
    gap = abs(mean(scores[OURS]) - mean(scores["torch"]))
    rows = [
        (
            title(name),
            ", ".join(f"{score:.2f}" for score in scores[name]),
            f"{mean(scores[name]):.2f}",
            f"{spreads[name]:.2f}",
            f"{mean(run['seconds'] for run in runs[name]):.1f} s",
        )
        for name in runs
    ]
    parts = (
        "# Accuracy on Fashion-MNIST",
        f"{result['machine']}.",
        f"A two-layer convolutional network, {result['epochs']} epochs of {result['rows']:,} images under "
        "RandomResizedCrop, flip, RandomRotation and RandomErasing. Both are tested on torch's own batches.",
        table(("Loader", "Test accuracy by seed, %", "Mean", "Range", "Wall time of a run"), rows),
        f"The cache took {result['build_seconds']:.1f} s to build, once. The means differ by {gap:.2f} points. "
        f"That is {'within' if gap <= max(spreads.values()) else 'beyond'} the seeds' spread.",
    )
    return "\n\n".join(parts) + "\n"


@click.command()
@click.option("--data", type=click.Path(path_type=Path), default="/usr/share/datasets/fashion-mnist")
@click.option("--results", type=click.Path(path_type=Path), default=machine.RESULTS)
@click.option("--epochs", type=click.IntRange(1), default=3)
@click.option("--rows", type=click.IntRange(BATCH), help="Train on the first images only.")
def main(data, results, epochs, rows):
    """Train one small network through torch's loader and through cachecomp's, with three seeds each."""
    if not (data / "train-images-idx3-ubyte.gz").exists():
        sys.exit(f"Fashion-MNIST is not in {data}. Install Debian's dataset-fashion-mnist, or name its folder: --data.")
    dataset = fashion_mnist(data, "train", AUGMENTED, rows)
    test = list(torch.utils.data.DataLoader(fashion_mnist(data, "t10k", PLAIN), BATCH))
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        cache = cachecomp.build(dataset, folder)
        result = {"build_seconds": time.perf_counter() - started, "epochs": epochs, "rows": len(dataset)}
        # torch's workers need the cores more than the network's second thread does. Both runs get the same.
        torch.set_num_threads(max(1, machine.CORES // 2))
        loaders = {
            "torch": torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, num_workers=machine.CORES),
            OURS: cachecomp.DataLoader(cache, BATCH, shuffle=True),
        }
        train([next(iter(loaders[OURS]))], 2)  # Compiles the kernels, and has torch import its optimisers.
        runs = {name: [trial(loader, seed, epochs, test) for seed in SEEDS] for name, loader in loaders.items()}
    result |= {"machine": machine.description(), "runs": runs}
    results.mkdir(parents=True, exist_ok=True)
    (results / "accuracy.json").write_text(json.dumps(result, indent=1) + "\n")
    (results / "accuracy.md").write_text(page(result))
    click.echo(page(result))


if __name__ == "__main__":
    main()
