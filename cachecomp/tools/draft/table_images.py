"""Images in a table: as a run of pixel columns, or as the names of files."""

import itertools
import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torchvision.datasets.folder import IMG_EXTENSIONS

from cachecomp.sources.table.spelling import read_number
from cachecomp.tools.draft.image_profile import ImageProfile
from cachecomp.tools.draft.survey import Column

_SMALLEST_SIDE = 8
_DIMMEST_WHITE = 64  # Columns that never reach this are more likely counts or flags.
_MOST_ENTRIES = 2000  # Of a folder, when looking for the folders in it.


def pixel_columns(columns: list[Column]) -> tuple[list[Column], list[int], ImageProfile] | None:
    """Find numbered columns of bytes that fill a square. Returns them, their `shape` and the images' profile."""
    for _, alike in itertools.groupby(columns, lambda column: re.sub(r"\d+", "", column.name)):
        run = list(alike)
        # Without a header, the label's name is numbered too. It is the end that has a few small values.
        label_first = len(run[-1].counts or ()) < 2 or (len(run[0].counts or ()) > 1 and run[0].high <= run[-1].high)
        for pixels in (run, run[1:] if label_first else run[:-1]):
            if (
                not all(map(_holds_bytes, pixels))
                or max((column.high for column in pixels), default=0) < _DIMMEST_WHITE
            ):
                continue
            for channels in (1, 3):
                side = math.isqrt(len(pixels) // channels)
                if side >= _SMALLEST_SIDE and channels * side * side == len(pixels):
                    return pixels, *_arranged(pixels, channels, side)
    return None


def _holds_bytes(column: Column) -> bool:
    whole = column.numeric and column.counts is not None and not column.missing and not column.stray
    return whole and column.low >= 0 and column.high <= 255


def _arranged(pixels: list[Column], channels: int, side: int) -> tuple[list[int], ImageProfile]:
    """Work out whether the channels are planar or interleaved. Returns the `shape` and the images' profile."""

    def roughness(images: NDArray[Any]) -> float:
        return float(np.abs(np.diff(images.astype(np.int16), axis=2)).mean())

    spellings = {text for column in pixels for text in column.sample}
    values = {text: int(read_number(text, "," if "," in text else ".", stated=True) or 0) for text in spellings}
    rows = np.array([[values[text] for text in column.sample] for column in pixels], np.uint8).T
    images = rows.reshape(-1, channels, side, side)
    shape = [side, side] if channels == 1 else [3, side, side]
    interleaved = rows.reshape(-1, side, side, channels).transpose(0, 3, 1, 2)
    if roughness(interleaved) < roughness(images):  # In the right order, a pixel resembles the one below it.
        images, shape = interleaved, [side, side, 3]
    profile = ImageProfile("L" if channels == 1 else "RGB", [(side, side)] * len(images), alike=True)
    profile.measure([images])
    return shape, profile


def names_images(column: Column) -> bool:
    """Whether most cells end as image files do."""
    return sum(text.lower().endswith(IMG_EXTENSIONS) for text in column.filled) > len(column.filled) / 2


def find_files(column: Column, table: Path) -> tuple[Path, str, list[str]] | None:
    """Find the folder near the table that has most of a column's files.

    Returns it, the suffix that the names lack, and the paths of the sampled files.
    """
    names = [text.replace("\\", "/") for text in column.filled]
    near = _folders_in(table.parent)
    roots = [table.parent, *near, *(inner for folder in near[:50] for inner in _folders_in(folder))]
    suffixes = [""]
    if names_images(column):
        roots += [table.parent.parent, *_folders_in(table.parent.parent)]
    else:
        suffixes = [".jpg", ".png", ".jpeg", ".JPEG", ".tif"]
    tried = names[:: max(1, len(names) // 8)]

    def fit(place: tuple[Path, str]) -> tuple[int, bool]:
        # test/1.jpg may exist as well as train/1.jpg.
        found = sum(os.path.isfile(os.path.join(place[0], name + place[1])) for name in tried)
        return found, table.name.partition(".")[0].partition("_")[0] in place[0].name

    root, suffix = best = max(itertools.product(roots, suffixes), key=fit)
    if fit(best)[0] <= len(tried) / 2:
        return None
    return root, suffix, list(filter(os.path.isfile, (os.path.join(root, name + suffix) for name in names)))


def _folders_in(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return sorted(Path(entry.path) for entry in itertools.islice(entries, _MOST_ENTRIES) if entry.is_dir())[
                :200
            ]
    except OSError:
        return []
