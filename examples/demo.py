"""The whole job on a small folder of drawn shapes: build it, train on it, and time it against loading on the fly."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

import cachecomp

COLOURS = {"red": (200, 40, 40), "green": (40, 170, 60), "blue": (50, 70, 210), "yellow": (220, 200, 40)}
RECIPE = """\
output: cache
splits:
  train:
    imagefolder: images
    part: [0, 0.85]
    transforms:
      - RandomResizedCrop: {size: 128, scale: [0.4, 1]}
      - RandomHorizontalFlip
      - ToTensor
      - Normalize: &colours {mean: [0.5, 0.5, 0.5], std: [0.25, 0.25, 0.25]}
  val:
    imagefolder: images
    part: [0.85, 1]
    transforms:
      - Resize: {size: 146}
      - CenterCrop: {size: 128}
      - ToTensor
      - Normalize: *colours
"""


def draw_images(root, count=1000):
    """JPEGs about the size of ImageNet's: a disc of one of four colours on a mottled ground."""
    random = np.random.default_rng(0)
    for number in range(count):
        name, size = list(COLOURS)[number % 4], tuple(random.integers(330, 500, 2).tolist())
        image = Image.fromarray(random.integers(60, 200, (90, 90, 3), np.uint8)).resize(size)
        ImageDraw.Draw(image).circle((random.uniform(0.35, 0.65, 2) * size).tolist(), 70, COLOURS[name])
        (root / name).mkdir(parents=True, exist_ok=True)
        image.save(root / name / f"{number:04}.jpg", quality=90)


def train(cache):
    torch.manual_seed(0)
    train, val = cachecomp.open(cache / "train"), cachecomp.open(cache / "val")
    model = nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(16, 4))
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    loader = cachecomp.DataLoader(train, batch_size=64, shuffle=True)
    for epoch in range(1, 4):
        for images, labels in loader:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimiser.step()
        right = sum((model(images).argmax(1) == labels).sum() for images, labels in cachecomp.DataLoader(val, 64))
        print(f"epoch {epoch}: {right / len(val):.0%} of the validation images right", flush=True)


def command(*words):
    print("\n$ cachecomp", *words, flush=True)
    subprocess.run([sys.executable, "-m", "cachecomp", *words], check=True)


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "demo")
    if not (recipe := folder / "shapes.yaml").exists():
        print(f"Drawing images in {folder / 'images'}", flush=True)
        draw_images(folder / "images")
        recipe.write_text(RECIPE)
    command("build", recipe)
    print("\nTraining from the cache. The first run also compiles the kernels.", flush=True)
    train(folder / "cache")
    command("bench", recipe, "--split", "train", "--seconds", "8")
