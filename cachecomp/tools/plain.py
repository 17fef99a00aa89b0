"""A recipe's split as one would load it without a cache: Pillow and torchvision, a sample at a time."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils import data
from torchvision.datasets.folder import pil_loader

from cachecomp.cache import Cache, generation_of, pipelines_of
from cachecomp.recipe.recipe import Recipe
from cachecomp.recipe.sources import RecipeSources
from cachecomp.sources.images.readers import ImageDecoder
from cachecomp.sources.source import Source
from cachecomp.steps.pipeline import Pipeline
from cachecomp.store.block import Block
from cachecomp.store.leaf import Leaf
from cachecomp.store.packing import decoder
from cachecomp.store.structure import builder

_MOST_BYTES = 256 << 20  # Of a table's columns in memory.


def plain_dataset(recipe: Recipe, name: str, cache: Cache) -> data.Dataset[Any]:
    """The cache's samples, made from their sources. Of a large table it may have only the first."""
    transform = recipe.transform(name)
    images = [Pipeline(each.members[:1]) for each in pipelines_of(cache) if each.primary and transform]
    finish = _Finish(images, transform)
    dataset = recipe.dataset(name) if recipe.splits[name].dataset else _Parsed(RecipeSources(recipe).open(name))
    if isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__getitem__"):
        return _Stream(dataset, finish)
    if not images and not generation_of(cache).manifest.skipped:
        return dataset
    skipped = {each.index for each in generation_of(cache).manifest.skipped}
    return _Indexed(dataset, [row for row in range(len(dataset)) if row not in skipped], finish)


@dataclass
class _Finish:
    images: list[Pipeline]
    transform: Any

    def __call__(self, sample: Any) -> Any:
        for image in self.images:
            sample = image.apply([self.transform], sample)
        return sample


class _Indexed(data.Dataset[Any]):
    def __init__(self, dataset: Any, rows: list[int], finish: _Finish) -> None:
        self._dataset, self._rows, self._finish = dataset, rows, finish

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._finish(self._dataset[self._rows[index]])


class _Stream(data.IterableDataset[Any]):
    def __init__(self, dataset: Any, finish: _Finish) -> None:
        self._dataset, self._finish = dataset, finish

    def __iter__(self) -> Iterator[Any]:
        return map(self._finish, self._dataset)


class _Parsed(data.Dataset[Any]):
    """Labels and a table's columns are in memory. Image files are opened when they are asked for."""

    def __init__(self, source: Source) -> None:
        self._sample = source.schema.sample
        blocks: dict[str, list[Block]] = defaultdict(list)
        size = 0
        for chunk in source.partitions():
            for name, block in chunk.items():
                assert isinstance(block, Block)
                blocks[name].append(block)
                size += block.data.nbytes
            if size > _MOST_BYTES:
                break
        self._columns = {name: _column(each, source.schema.leaves[name]) for name, each in blocks.items()}
        for name, files in source.indexed.items():
            assert isinstance(files.reader, ImageDecoder)
            self._columns[name] = files.items, functools.partial(_open, files.reader.mode, files.reader.exif)

    def __len__(self) -> int:
        return min(len(values) for values, _ in self._columns.values())

    def __getitem__(self, index: int) -> Any:
        return self._read(index)

    @functools.cached_property
    def _read(self) -> Callable[[int], Any]:
        def field(name: str) -> Callable[[int], Any]:
            values, load = self._columns[name]
            return (lambda row: load(values[row])) if load else values.__getitem__

        return builder(self._sample, field)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_read"}


def _column(blocks: list[Block], leaf: Leaf) -> tuple[Sequence[Any] | Any, Callable[[Any], Any] | None]:
    if leaf.kind == "text":
        return [text for block in blocks for text in block.texts()], None
    rows = np.concatenate([block.data for block in blocks])
    if leaf.kind == "pil":
        return rows, functools.partial(_from_pixels, leaf)
    return rows.tolist() if leaf.kind == "number" else torch.from_numpy(rows), None


def _from_pixels(leaf: Leaf, planes: Any) -> Any:
    return decoder(leaf)(planes)


def _open(mode: str, exif: bool, path: str) -> Any:
    if mode == "RGB" and not exif:
        return pil_loader(path)
    with Image.open(path) as image:
        return (ImageOps.exif_transpose(image) if exif else image).convert(mode)
