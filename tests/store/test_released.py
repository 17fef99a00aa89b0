"""Caches that released versions wrote must keep opening. The files under released/ are never written again."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as T

import cachecomp
from tests.support import assert_serves, cli, manifest_of

pytestmark = pytest.mark.usefixtures("node")
RELEASED = sorted(Path(__file__).with_name("released").iterdir())
TRANSFORM = T.Compose([T.Pad(1), T.RandomHorizontalFlip(1.0), T.CenterCrop(3), T.ToTensor()])


def samples():
    def image(n):
        return Image.fromarray(np.arange((2 + n % 2) * 9, dtype=np.uint8).reshape(-1, 3, 3) * (n % 9))

    return [(image(n), n % 3, {"text": "é" * (n % 3), "weight": torch.tensor([n / 4])}) for n in range(18)]


@pytest.mark.parametrize("root", RELEASED, ids=lambda root: root.name)
def test_it_opens_whole(root):
    assert_serves(cachecomp.open(root), [(TRANSFORM(image), *rest) for image, *rest in samples()])
    assert cli("verify", root).exit_code == 0


@pytest.mark.parametrize("harmed", [False, True])
@pytest.mark.parametrize("root", RELEASED, ids=lambda root: root.name)
def test_a_build_goes_on_from_it(root, tmp_path, harmed):
    root = shutil.copytree(root, tmp_path / "cache")
    before = manifest_of(root)
    if harmed:  # Still a valid manifest: only the other copy tells.
        (root / "manifest.json").write_text((root / "manifest.json").read_text().replace('"p": 1.0', '"p": 0.0'))
        assert "differs" in cli("verify", root).output
    options = {key: before[key] for key in ("format", "compression") if key in before}
    cachecomp.build(samples(), root, transform=TRANSFORM, **options)
    after = manifest_of(root)
    assert (after["format_version"], after.get("replaces")) == (2, None if harmed else before["generation"])
    test_it_opens_whole(root)
