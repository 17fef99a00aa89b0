"""A folder of images as a source: listed from a recipe, or taken from a torchvision ImageFolder."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils import data

from cachecomp.kernels.ops import Ints
from cachecomp.sources.images.field import ImageFiles
from cachecomp.sources.images.listing import Listing
from cachecomp.sources.images.readers import CustomLoader, ImageDecoder
from cachecomp.sources.keys import digest
from cachecomp.sources.source import Schema, Source, SourceFingerprint, StreamPartition
from cachecomp.sources.wrapping import class_metadata
from cachecomp.steps.fingerprint import fingerprint
from cachecomp.steps.pipeline import Origin, Pipeline
from cachecomp.steps.recognise import flatten
from cachecomp.store.block import Block
from cachecomp.store.leaf import Leaf
from cachecomp.store.structure import Group

_METHODS = ("__getitem__", "__getitems__", "__len__")


class ImageSource(Source):
    """Images without labels. A sample is the image alone."""

    def __init__(self, listing: Listing, reader: ImageDecoder | CustomLoader) -> None:
        self.schema = Schema("image", [Pipeline((), primary=True)])
        self.indexed = {"image": ImageFiles(listing.paths, reader)}
        self.notes, self._listing = listing.notes, listing

    def fingerprint(self) -> SourceFingerprint:
        if self._listing.indices is None:
            return SourceFingerprint({})
        return SourceFingerprint({"source_indices": digest(self._listing.indices.tobytes())})

    def indices(self) -> Iterable[Ints] | None:
        return None if self._listing.indices is None else [self._listing.indices]


class LabelledImageSource(ImageSource):
    """Samples of an image and its label."""

    def __init__(
        self,
        listing: Listing,
        reader: ImageDecoder | CustomLoader,
        classes: dict[str, Any],
        pipelines: Sequence[Pipeline] = (Pipeline((0,), primary=True),),
    ) -> None:
        """`classes` has the manifest's `classes` and `class_to_idx`."""
        super().__init__(listing, reader)
        self.schema = Schema(
            sample=Group("tuple", ("image", "label")),
            pipelines=pipelines,
            leaves={"label": Leaf("number", "int64")},
            input="8-bit" if isinstance(reader, ImageDecoder) else "unknown",
        )
        self._classes = classes
        are_integers = set(map(type, listing.labels)) == {int}
        self._labels = np.array(listing.labels, np.int64) if are_integers else listing.labels

    def fingerprint(self) -> SourceFingerprint:
        own = {"labels": fingerprint(self._labels), "classes": digest(self._classes)}
        return SourceFingerprint(own | super().fingerprint().digests)

    def partitions(self) -> Iterator[StreamPartition]:
        yield {"label": self._labels if isinstance(self._labels, list) else Block(self._labels)}

    def estimate(self) -> tuple[int, int]:
        return len(self._labels), 8 * len(self._labels)

    def metadata(self) -> dict[str, Any]:
        return self._classes


def from_object(dataset: Any) -> Source | None:
    """The source of an ImageFolder or DatasetFolder, or of a Subset or ConcatDataset of such that are alike.

    Returns None for any other dataset.
    """
    folder = sys.modules.get("torchvision.datasets.folder")  # Importing it takes a second.
    if folder is None:
        return None
    samples, folders = _samples_and_folders(dataset, folder.DatasetFolder)
    ways = [(part.loader, part.transform, part.target_transform) for part in folders]
    if not samples or (len(ways) > 1 and len({fingerprint(way) for way in ways}) > 1):
        return None
    if not all(issubclass(kind, str | os.PathLike) for kind in {type(path) for path, _ in samples}):
        return None
    loader, transform, target_transform = ways[0]
    paths = [path if type(path) is str else str(os.fspath(path)) for path, _ in samples]
    reader: ImageDecoder | CustomLoader
    if loader in (folder.default_loader, folder.pil_loader):
        reader = ImageDecoder()
    elif os.path.isfile(paths[0]):
        reader = CustomLoader(loader, Path if isinstance(samples[0][0], Path) else str)
    else:  # Names in an archive, say, which only the loader understands.
        return None
    origin = Origin.of(transform, [part.transform for part in folders])
    pipelines = [Pipeline((0,), live=tuple(flatten(transform)), primary=True, origin=origin)]
    if target_transform is not None:
        origin = Origin.of(target_transform, [part.target_transform for part in folders])
        pipelines.append(Pipeline((1,), live=tuple(flatten(target_transform)), origin=origin))
    listing = Listing(paths, [label for _, label in samples], [])
    source = LabelledImageSource(listing, reader, class_metadata(dataset), pipelines)
    source.dataset = dataset
    return source


def _samples_and_folders(dataset: Any, base: type) -> tuple[list[Any], list[Any]]:
    """The (path, label) pairs and the DatasetFolders under a dataset. Both are empty if anything else is under it."""
    kind = type(dataset)
    if all(getattr(kind, name, None) is getattr(base, name, None) for name in _METHODS):
        return list(dataset.samples), [dataset]
    if kind is data.Subset:
        samples, folders = _samples_and_folders(dataset.dataset, base)
        if folders:
            return [samples[index] for index in dataset.indices], folders
    if kind is data.ConcatDataset:
        parts = [_samples_and_folders(part, base) for part in dataset.datasets]
        if all(folders for _, folders in parts):
            return [pair for pairs, _ in parts for pair in pairs], [one for _, folders in parts for one in folders]
    return [], []
