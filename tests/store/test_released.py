"""Caches that released versions wrote must keep opening. The files under released/ are never written again."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as T

import cachecomp
from tests.support import assert_serves, cli

TRANSFORM = T.Compose([T.Pad(1), T.RandomHorizontalFlip(1.0), T.CenterCrop(3), T.ToTensor()])


def samples():
    def image(n):
        return Image.fromarray(np.arange((2 + n % 2) * 9, dtype=np.uint8).reshape(-1, 3, 3) * (n % 9))

    return [(image(n), n % 3, {"text": "é" * (n % 3), "weight": torch.tensor([n / 4])}) for n in range(18)]


@pytest.mark.parametrize("root", sorted(Path(__file__).with_name("released").iterdir()), ids=lambda root: root.name)
def test_it_opens_whole(root):
    assert_serves(cachecomp.open(root), [(TRANSFORM(image), *rest) for image, *rest in samples()])
    assert cli("verify", root).exit_code == 0
