"""Every interface on inputs that nothing was tuned to, beside torch on the original dataset.

python -m benchmarks.wide [WORD ...] runs the cases whose names hold one of the words, or all and saves the table.
"""

import contextlib
import functools
import io
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import cachecomp
from benchmarks.machine import CORES, RESULTS, description
from cachecomp import tuning
from cachecomp.tools.timing import measure

SECONDS = 0.8
PLAIN = T.Compose([T.ToTensor(), T.Normalize([0.5], [0.25])])


def picture(seed, side, mode):
    return (
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (side // 4, side // 4, 3), np.uint8))
        .resize((side, side))
        .convert(mode)
    )


class InMemory(data.Dataset):
    """As torchvision's MNIST and CIFAR10: nothing is left to decode, so this is the hardest to beat."""

    def __init__(self, rows, side, mode, transform):
        self.pixels = np.stack([picture(seed, side, mode) for seed in range(64)])
        self.rows, self.transform = rows, transform

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.pixels[index % 64])), index % 10


def augmented(side, *more):
    return T.Compose([T.RandomCrop(side, padding=4), T.RandomHorizontalFlip(), *more, PLAIN])


class Every3rd(data.Sampler):
    def __init__(self, dataset):
        self.indices = range(0, len(dataset), 3)

    def __iter__(self):
        yield from self.indices

    def __len__(self):
        return len(self.indices)


SAMPLERS = {
    "sequential": data.SequentialSampler,
    "with replacement": lambda each: data.RandomSampler(each, True),
    "weighted": lambda each: data.WeightedRandomSampler(torch.ones(len(each)), len(each)),
    "subset": lambda each: data.SubsetRandomSampler(list(range(0, len(each), 2))),
    "distributed": lambda each: data.DistributedSampler(each, 2, 0),
    "block shuffle": cachecomp.BlockShuffleSampler,
    "one's own": Every3rd,
}


class Cases:
    def __init__(self, work):
        self.work, self.numbers = work, itertools.count()

    def built(self, dataset, **options):
        with contextlib.redirect_stderr(io.StringIO()):
            return dataset, cachecomp.build(dataset, self.work / str(next(self.numbers)), **options)

    def folder(self, rows, side):
        if not (root := self.work / f"images-{side}").exists():
            (root / "a").mkdir(parents=True)
            for number in range(rows):
                path = root / f"a/{number}.jpg"
                picture(number, side, "RGB").save(path, quality=90) if number < 32 else os.link(
                    root / f"a/{number % 32}.jpg", path
                )
        return root

    @functools.cached_property
    def datasets(self):
        def table(rows):
            return data.TensorDataset(torch.rand(rows, 20), torch.randint(9, (rows,)))

        def in_thousands(dataset):
            with mock.patch.object(tuning, "SHARD_BYTES", 1 << 12):
                return self.built(dataset)

        def grey(rows=40_000, *more):
            return InMemory(rows, 28, "L", augmented(28, *more))

        makers = {
            "28x28 grey": lambda: self.built(grey()),
            "512x512 JPEG": lambda: self.built(
                ImageFolder(self.folder(2048, 512), T.Compose([T.RandomHorizontalFlip(), T.PILToTensor()]))
            ),
            "table": lambda: self.built(table(100_000)),
            "text": lambda: self.built([(f"review number {n} " * (n % 9), n % 2) for n in range(40_000)]),
            "28x28 grey, a Lambda": lambda: self.built(grey(40_000, T.Lambda(lambda image: image))),
            "28x28 grey, only a Lambda": lambda: self.built(
                InMemory(40_000, 28, "L", lambda image: torch.tensor(np.array(image)))
            ),
            "28x28 grey, Zarr": lambda: self.built(grey(), format="zarr"),
            "28x28 grey, 2,500 shards": lambda: in_thousands(grey()),
            "28x28 grey, ten times the rows": lambda: self.built(grey(400_000)),
            "table, 3,000 shards": lambda: in_thousands(table(100_000)),
            "table, ten times the rows": lambda: self.built(table(1_000_000)),
        }
        return {name: functools.cache(make) for name, make in makers.items()}

    def __iter__(self):
        """Names, each with a function that gives our rate and torch's."""
        for name, pair in self.datasets.items():
            is_main = "," not in name
            for size in (1, 32, 1024) if is_main or "Lambda" in name else (256,):
                size = min(size, 256) if "512" in name else size
                yield f"{name}: loader, batch {size}", functools.partial(loaders, pair, size)
            if is_main:
                yield (
                    f"{name}: loader, own collate_fn",
                    functools.partial(loaders, pair, 32, collate_fn=lambda b: data.default_collate(b)),
                )
                yield f"{name}: loader, no batching", functools.partial(loaders, pair, None)
                yield (
                    f"{name}: torch's loader over the Cache",
                    functools.partial(loaders, pair, 32, kind=data.DataLoader),
                )
                yield f"{name}: cache[i]", functools.partial(indexing, pair)
            for label, sampler in SAMPLERS.items() if name in ("28x28 grey", "table") else ():
                yield f"{name}: loader, sampler {label}", functools.partial(loaders, pair, 256, sampler=sampler)
        yield "28x28 grey: build()", lambda: self.building(InMemory(40_000, 28, "L", PLAIN))
        yield (
            "512x512 JPEG: build()",
            lambda: self.building(ImageFolder(self.folder(2048, 512), T.Compose([T.Resize(100), PLAIN]))),
        )
        yield "512x512 JPEG: cachecomp build, with start-up", self.command

    def building(self, dataset):
        """Against one epoch on the fly."""
        started = time.perf_counter()
        self.built(dataset)
        return len(dataset) / (time.perf_counter() - started), on_the_fly(dataset, 256)

    def command(self):
        (recipe := self.work / "recipe.yaml").write_text(
            f"{{output: cli, splits: {{a: {{imagefolder: {self.folder(2048, 512)}, transforms: [Resize: 100]}}}}}}"
        )
        plain = (
            "import sys, torch, torchvision as tv; t = tv.transforms; steps = t.Compose([t.Resize(100), t.ToTensor()]);"
            f"list(torch.utils.data.DataLoader(tv.datasets.ImageFolder(sys.argv[1], steps), 64, num_workers={CORES}))"
        )
        rates = []
        for words in (["-m", "cachecomp", "build", recipe], ["-c", plain, self.folder(2048, 512)]):
            started = time.perf_counter()
            subprocess.run([sys.executable, *words], check=True, capture_output=True)
            rates.append(2048 / (time.perf_counter() - started))
        return rates


def rate(kind, dataset, size, sampler=None, **options):
    loader = kind(dataset, size, sampler is None or None, sampler and sampler(dataset), **options)
    next(iter(loader))
    workers = options.get("num_workers", 0)
    return measure(loader, SECONDS, samples=len(loader.sampler), batch_size=size or 1, workers=workers).per_second


def on_the_fly(dataset, size, **options):
    return max(rate(data.DataLoader, dataset, size, num_workers=workers, **options) for workers in (0, CORES))


def loaders(pair, size, kind=cachecomp.DataLoader, **options):
    dataset, cache = pair()
    ours = on_the_fly(cache, size, **options) if kind is data.DataLoader else rate(kind, cache, size, **options)
    return ours, on_the_fly(dataset, size, **options)


def indexing(pair):
    rates = []
    for each in reversed(pair()):
        order = np.random.default_rng(0).permutation(len(each)).tolist()
        samples = type("Samples", (), {"__iter__": lambda _, each=each, order=order: map(each.__getitem__, order)})()
        rates.append(measure(samples, SECONDS, samples=len(each), batch_size=1, workers=16).per_second)
    return rates


def main(words):
    lines = ["| Case | cachecomp | torch | Ratio |", "|---|---|---|---|"]
    with tempfile.TemporaryDirectory() as work:
        for name, run in Cases(Path(work)):
            if not words or any(word in name for word in words):
                ours, theirs = run()
                lines.append(f"| {name} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f} |")
                print(lines[-1], flush=True)
    if not words:
        head = (
            "# Other inputs and interfaces\n\nWritten by `python -m benchmarks.wide`. Samples a second, over "
            f"{SECONDS} s after start-up. torch runs on the original dataset, with the better of 0 and {CORES} workers;"
            f" builds are set against one of its epochs.\n\n{description()}.\n\n"
        )
        RESULTS.mkdir(exist_ok=True)
        (RESULTS / "wide.md").write_text(head + "\n".join(lines) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
