"""The GPU table: `python -m benchmarks.gpu --images FOLDER`. Without a GPU, `--dry-run` only shows that it runs."""

import argparse
import functools
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils import data
from torchvision import models
from torchvision import transforms as T

import cachecomp

SIDE = 256
AUGMENT = [
    T.RandomResizedCrop(224),
    T.RandomHorizontalFlip(),
    T.ToTensor(),
    T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
]
PLACEMENTS = ("staged", "mapped", "resident")


class Photos(data.Dataset):
    """Some JPEGs over and over."""

    def __init__(self, paths, rows, transform):
        self.paths, self.rows, self.transform = paths, rows, transform

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index % len(self.paths)]).convert("RGB")), index % 1000


class Squares(data.Dataset):
    """The same, decoded and resized only once each, so that the cache is quick to build."""

    def __init__(self, paths, rows):
        self.images, self.rows = [Image.open(path).convert("RGB").resize((SIDE, SIDE)) for path in paths], rows

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        return self.images[index % len(self.images)], index % 1000


class Bench:
    """The cache and the options of one run. Most methods time one row of the table."""

    def __init__(self, options, work):
        self.options, self.device, self.work = options, torch.device("cpu" if options.dry_run else "cuda"), work
        self.paths = sorted(p for p in options.images.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))[:1000]
        if not self.paths:
            raise SystemExit(f"There are no JPEGs under {options.images}.")
        self.squares = Squares(self.paths[: options.rows], options.rows)
        self.cache = cachecomp.build(self.squares, work / "cache").with_transform(T.Compose(AUGMENT))

    def wait(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def pinned(self, tensor):
        return tensor.pin_memory() if self.device.type == "cuda" else tensor

    def measure(self, epoch, step=lambda batch: None):
        """Samples a second and busy cores: medians of the epochs after the first. `epoch()` yields whole batches."""
        rates, cores = [], []
        for _ in range(1 + self.options.epochs):
            self.wait()
            started, used, count = time.perf_counter(), time.process_time(), 0
            for batch in epoch():
                step(batch)
                count += self.options.batch
            busy = time.process_time() - used  # Before the wait, which spins.
            self.wait()
            seconds = time.perf_counter() - started
            rates.append(count / seconds)
            cores.append(busy / seconds)
        return statistics.median(rates[1:]), statistics.median(cores[1:])

    def loader(self, placement, batches, **options):
        sampler = data.RandomSampler(self.cache, num_samples=batches * self.options.batch)
        placement = "auto" if self.options.dry_run else placement
        return cachecomp.DataLoader(
            self.cache, self.options.batch, sampler=sampler, device=self.device, placement=placement, **options
        )

    def report(self, path, measure, references=()):
        """Print a row of the table, with its ratios to `references`, pairs of a name and a rate. Returns its rate."""
        try:
            rate, cores = measure()
        except (cachecomp.CacheError, RuntimeError) as error:  # The other rows may still run.
            print(f"| {path} | not run: {error} | | |", flush=True)
            return None
        ratios = "; ".join(f"{name} {rate / other:.2f}x" for name, other in references if other)
        print(f"| {path} | {rate:,.0f} | {'' if cores is None else f'{cores:.1f}'} | {ratios} |", flush=True)
        return rate

    def on_the_fly(self):
        workers = len(os.sched_getaffinity(0))
        photos = Photos(self.paths, self.options.batch * workers * 3, T.Compose([T.Resize((SIDE, SIDE)), *AUGMENT]))
        pin = self.device.type == "cuda"
        loader = data.DataLoader(
            photos, self.options.batch, shuffle=True, num_workers=workers, persistent_workers=True, pin_memory=pin
        )
        return self.measure(lambda: (images.to(self.device, non_blocking=True) for images, _ in loader))[0], None

    def memmap(self):
        rows, batch = min(self.options.rows, 8192), self.options.batch
        stored = np.lib.format.open_memmap(self.work / "rows.npy", "w+", np.uint8, (rows, 3, SIDE, SIDE))
        for row in range(rows):
            stored[row] = np.asarray(self.squares[row][0]).transpose(2, 0, 1)
        stored.flush()

        def epoch():
            for indices in np.random.permutation(rows)[: rows // batch * batch].reshape(-1, batch):
                yield self.pinned(torch.from_numpy(stored[indices])).to(self.device, non_blocking=True)

        return self.measure(epoch)

    def pcie(self):
        block = self.pinned(torch.zeros((self.options.batch, 3, SIDE, SIDE), dtype=torch.uint8))
        return self.measure(
            lambda: (block.to(self.device, non_blocking=True, copy=True) for _ in range(self.options.batches))
        )

    def placed(self, placement, dtype, memory_format):
        batches = self.options.batches * (10 if placement == "resident" else 1)
        return self.measure(self.loader(placement, batches, dtype=dtype, memory_format=memory_format).__iter__)

    def training(self):
        """A function that times ResNet-18 on the batches of a placement, or with None on one that is there already."""
        torch.backends.cudnn.benchmark = True
        model = models.resnet18().to(self.device, memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

        def step(batch):
            with torch.autocast(self.device.type, torch.bfloat16, enabled=not self.options.dry_run):
                loss = torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        def train(placement):
            steps, dtype = self.options.steps, None if self.options.dry_run else torch.bfloat16
            loader = self.loader(placement or "staged", steps, dtype=dtype, memory_format=torch.channels_last)
            if placement:
                return self.measure(loader.__iter__, step)
            batch = next(iter(loader))
            return self.measure(lambda: itertools.repeat(batch, steps), step)

        return train


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True, help="a folder with JPEGs, at any depth")
    parser.add_argument("--work", type=Path, help="where the cache is built, and removed again; best on a local disk")
    parser.add_argument("--dry-run", action="store_true", help="a tiny run on the CPU, whose figures mean nothing")
    for name, default in {"rows": 20_480, "batch": 256, "batches": 400, "steps": 60, "epochs": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if options.dry_run:
        vars(options).update(rows=8, batch=2, batches=2, steps=1, epochs=1)
    elif not torch.cuda.is_available():
        raise SystemExit("There is no CUDA device. --dry-run needs none.")
    with tempfile.TemporaryDirectory(dir=options.work) as work:
        bench = Bench(options, Path(work))
        report = bench.report
        gpu = "a dry run on the CPU" if options.dry_run else torch.cuda.get_device_name()
        print(f"{gpu}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}; batch {options.batch}\n")
        print("| Path | Samples a second | Busy cores | Times the rate of |\n|---|---|---|---|")
        references = [
            ("torch", report("torch on the fly from JPEG", bench.on_the_fly)),
            ("memmap", report("`memmap[indices]`, `.pin_memory()`, `.to()`; no transform", bench.memmap)),
            ("PCIe", report("PCIe's limit: one pinned block", bench.pcie)),
        ]
        outputs = (torch.float32, torch.contiguous_format), (torch.bfloat16, torch.channels_last)
        for placement, (dtype, memory_format) in itertools.product(PLACEMENTS, outputs):
            path = f'`"{placement}"`, {dtype}, {memory_format}'.replace("torch.", "")
            report(path, functools.partial(bench.placed, placement, dtype, memory_format), references)
        train = bench.training()
        alone = report("ResNet-18 in bfloat16, batch already on the GPU", lambda: train(None))
        for placement in PLACEMENTS:
            report(f'ResNet-18 fed by `"{placement}"`', functools.partial(train, placement), [("no loading", alone)])


if __name__ == "__main__":
    main()
