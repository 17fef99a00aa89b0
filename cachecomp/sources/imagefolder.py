"""Folders of images: listed from a recipe, or taken from a torchvision ImageFolder."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from torch.utils import data
from torchvision.datasets import folder

from cachecomp.errors import CacheError, suggest
from cachecomp.sources.files import CustomLoader, Decoder
from cachecomp.sources.source import IndexedSource, Load, Source, digest
from cachecomp.steps.fingerprint import fingerprint
from cachecomp.steps.pipeline import Origin, Pipeline
from cachecomp.steps.recognise import flatten
from cachecomp.store.block import Block
from cachecomp.store.leaf import Leaf
from cachecomp.store.structure import Group


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def classes_in(root: Path) -> list[str]:
    classes = [name for name in _subfolders(root) if not _is_hidden(name)]
    if not classes:
        raise CacheError(f"{root} has no folder for each class. For images without labels, use `images:`.")
    return classes


def _subfolders(root: Path) -> list[str]:
    if not root.is_dir():
        near = suggest(root.name, os.listdir(root.parent)) if root.parent.is_dir() else ""
        raise CacheError(f"There is no folder {root}. Paths are relative to the recipe's file. {near}")
    return sorted(entry.name for entry in os.scandir(root) if entry.is_dir())


@dataclass
class Listing:
    paths: list[str]
    labels: list[Any]
    notes: list[str]

    @staticmethod
    def of(root: Path, classes: Sequence[str] | None) -> "Listing":
        """torchvision's files and order, without hidden folders and macOS's `._` files. No classes: all of `root`."""
        hidden_folders = {name for name in _subfolders(root) if _is_hidden(name)}
        hidden_files, start = [], len(os.path.join(root, ""))

        def is_wanted(path: str) -> bool:
            if not path.lower().endswith(folder.IMG_EXTENSIONS):
                return False
            if os.sep + "." not in path[start - 1 :] and "__MACOSX" not in path:
                return True
            *folders, name = path[start:].split(os.sep)
            if depth := next((depth for depth, each in enumerate(folders, 1) if _is_hidden(each)), 0):
                hidden_folders.add(os.sep.join(folders[:depth]))
            elif name.startswith("._"):
                hidden_files.append(path)
            return not depth and not name.startswith("._")

        numbers = {name: number for number, name in enumerate(classes or [""])}
        samples = folder.make_dataset(root, numbers, is_valid_file=is_wanted, allow_empty=True)
        if not samples:
            raise CacheError(f"{root} holds no images. These endings count: {', '.join(folder.IMG_EXTENSIONS)}.")
        counts = {"hidden folder(s)": len(hidden_folders), "hidden '._' file(s)": len(hidden_files)}
        notes = [f"left out {count} {what}" for what, count in counts.items() if count]
        return Listing([path for path, _ in samples], [label for _, label in samples], notes)

    def part(self, root: Path, part: tuple[float, float], seed: int) -> "Listing":
        """By a hash of each path within the folder, so that a file keeps its side when others come and go."""
        start = len(os.path.join(root, ""))
        hashes = (xxhash.xxh3_64_intdigest(os.fsencode(path[start:].replace(os.sep, "/")), seed) for path in self.paths)
        kept = [row for row, each in enumerate(hashes) if part[0] <= (each >> 11) / 2**53 < part[1]]
        if not kept:
            raise CacheError(f"`part: {list(part)}` selects none of the {len(self.paths)} images in {root}. Widen it.")
        return Listing([self.paths[row] for row in kept], [self.labels[row] for row in kept], self.notes)


def files_rowset(paths: list[str], load: Load) -> IndexedSource:
    method = digest(load.mode, load.exif) if isinstance(load, Decoder) else fingerprint(load.own_code)
    return IndexedSource(paths, load, method)


def unlabelled(listing: Listing, load: Load) -> Source:
    rowsets = {"image": files_rowset(listing.paths, load)}
    return Source("image", [Pipeline((), primary=True)], {}, rowsets=rowsets, notes=listing.notes)


def labelled(listing: Listing, load: Load, facts: dict[str, Any]) -> Source:
    labels = listing.labels
    numbers = np.array(labels, np.int64) if set(map(type, labels)) == {int} else None

    def columns() -> Iterator[dict[str, Block | list[Any]]]:
        yield {"label": labels if numbers is None else Block(numbers)}

    return Source(
        Group("tuple", ("image", "label")),
        [Pipeline((0,), primary=True)],
        {"labels": fingerprint(labels if numbers is None else numbers), "classes": digest(facts)},
        "8-bit" if isinstance(load, Decoder) else "unknown",
        {"image": files_rowset(listing.paths, load)},
        columns,
        {"label": Leaf("number", "int64")},
        lambda: (len(labels), 8 * len(labels)),
        lambda: facts,
        listing.notes,
    )


def _samples(dataset: Any) -> tuple[list[Any], list[Any]]:
    """The (path, label) pairs and the folders under a dataset. No folders if anything else is under it."""
    reads = getattr(type(dataset), "__getitem__", None)
    if reads is folder.DatasetFolder.__getitem__ and type(dataset).__len__ is folder.DatasetFolder.__len__:
        return list(dataset.samples), [dataset]
    if type(dataset) is data.Subset:
        samples, folders = _samples(dataset.dataset)
        return [samples[index] for index in dataset.indices] if folders else [], folders
    parts = [_samples(part) for part in dataset.datasets] if type(dataset) is data.ConcatDataset else []
    if not all(folders for _, folders in parts):
        return [], []
    return [each for samples, _ in parts for each in samples], [each for _, folders in parts for each in folders]


def from_object(dataset: Any, facts: dict[str, Any]) -> Source | None:
    """For an ImageFolder or DatasetFolder, or a Subset or ConcatDataset of such that load and transform alike."""
    samples, folders = _samples(dataset)
    ways = [(each.loader, each.transform, each.target_transform) for each in folders]
    if not samples or (len(ways) > 1 and len({fingerprint(way) for way in ways}) > 1):
        return None
    loader, transform, target_transform = ways[0]
    default = loader in (folder.default_loader, folder.pil_loader)
    if not all(isinstance(path, str | os.PathLike) for path, _ in samples):
        return None
    paths = [str(os.fspath(path)) for path, _ in samples]
    if not default and not os.path.isfile(paths[0]):  # Names in an archive, say, which only the loader understands.
        return None
    listing = Listing(paths, [label for _, label in samples], [])
    source = labelled(
        listing, Decoder() if default else CustomLoader(loader, Path if isinstance(samples[0][0], Path) else str), facts
    )
    origin = Origin.of(transform, [each.transform for each in folders])
    source.pipelines = [Pipeline((0,), live=tuple(flatten(transform)), primary=True, origin=origin)]
    if target_transform is not None:
        origin = Origin.of(target_transform, [each.target_transform for each in folders])
        source.pipelines.append(Pipeline((1,), live=tuple(flatten(target_transform)), origin=origin))
    return source
