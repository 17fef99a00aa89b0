"""A workload at one size, and its source as the torch dataset that a user would have."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks.workloads import WORKLOADS

TOKENS = 128


@dataclass(frozen=True)
class Job:
    name: str
    rows: int
    sources: Path

    @property
    def workload(self):
        return WORKLOADS[self.name]

    @property
    def source(self):
        return self.sources / f"{self.workload.data}-{self.rows}"

    def transform(self, live=True):
        from torchvision import transforms

        steps = self.workload.stored + (self.workload.live if live else ())
        return transforms.Compose([getattr(transforms, name)(**arguments) for name, arguments in steps])

    def dataset(self, transform=None):
        if self.workload.data == "table":
            kind = Rows if self.workload.kind.startswith("program") else torch.utils.data.TensorDataset
            return kind(*torch.load(self.source / "table.pt"))
        if self.workload.data.startswith("pixels"):
            pixels = np.load(self.source / "pixels.npy")
            which = labels(len(pixels), self.rows).tolist()
            return Pixels(pixels, which, which, transform)
        from torchvision.datasets import ImageFolder

        return ImageFolder(self.source, transform)

    def stored(self):
        """(uint8 CHW tensor, label) after the steps that a peer applies once."""
        from torchvision import transforms

        if self.workload.memory_limit:  # Only its size matters, and tensors are built much sooner.
            pixels = self.dataset()
            images = torch.from_numpy(pixels.pixels).permute(0, 3, 1, 2).contiguous()
            return torch.utils.data.TensorDataset(images[pixels.which], torch.tensor(pixels.targets))
        return self.dataset(transforms.Compose([self.transform(live=False), transforms.PILToTensor()]))

    def texts(self):
        return (self.source / "distinct.txt").read_text("utf-8").split("\n")

    def tokenizer(self):
        from tokenizers import Padding, Tokenizer, Truncation

        tokenizer = Tokenizer.from_file(self.source / "tokenizer.json")
        tokenizer.padding, tokenizer.truncation = Padding("right", 0, length=TOKENS), Truncation(TOKENS)
        return tokenizer.compile()


def labels(distinct, rows):
    """Sources repeat a few distinct samples, sorted by class. A label says which one, so any batch can be checked."""
    return np.arange(rows) * distinct // rows


class Rows(torch.utils.data.Dataset):
    """Two tensors behind a class of one's own."""

    def __init__(self, inputs, targets):
        self.inputs, self.targets = inputs, targets

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return self.inputs[index], self.targets[index]


class Pixels(torch.utils.data.Dataset):
    """Decoded images in memory, served as torchvision's CIFAR10 serves them."""

    def __init__(self, pixels, which, targets, transform):
        self.pixels, self.which, self.targets, self.transform = pixels, which, targets, transform

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        from PIL import Image

        image = Image.fromarray(self.pixels[self.which[index]])
        return (self.transform(image) if self.transform else image), self.targets[index]
