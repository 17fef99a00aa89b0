"""What the tests of init, inspect, preview and bench share."""

import numpy as np
from click.testing import CliRunner
from PIL import Image

from cachecomp.cli import main


def run(*args, fails=False):
    """An exception other than click's own, which would be a traceback, fails the test."""
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
    assert (result.exit_code != 0) == fails, result.output
    return result


def write_images(folder, count, size=(32, 32), mode="RGB", seed=0):
    """Noise, as PNG files. `size` is a height and a width, or a function from an image's number to those."""
    folder.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(seed)
    for number in range(count):
        height, width = size(number) if callable(size) else size
        pixels = generator.integers(0, [256, 200, 100], (height, width, 3)).astype(np.uint8)
        Image.fromarray(pixels).convert(mode).save(folder / f"{number}.png", compress_level=0)
