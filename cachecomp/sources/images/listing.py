"""Lists the images in a folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from cachecomp.errors import CacheError, suggest
from cachecomp.kernels.ops import Ints


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def classes_in(root: Path) -> list[str]:
    """The names of the class folders, in torchvision's order."""
    classes = [name for name in _subfolders(root) if not _is_hidden(name)]
    if not classes:
        raise CacheError(f"{root} has no folder for each class. For images without labels, use `images:`.")
    return classes


def _subfolders(root: Path) -> list[str]:
    if not root.is_dir():
        near = suggest(root.name, os.listdir(root.parent)) if root.parent.is_dir() else ""
        raise CacheError(f"There is no folder {root}. Paths are relative to the recipe's file. {near}")
    return sorted(entry.name for entry in os.scandir(root) if entry.is_dir())


@dataclass(frozen=True)
class Listing:
    """Image files with their labels."""

    paths: list[str]
    labels: list[Any]
    notes: list[str]  # What was left out, in words.
    indices: Ints | None = None  # For a part of a folder, each file's place in the whole.

    @staticmethod
    def of(root: Path, classes: Sequence[str] | None) -> "Listing":
        """List the files of the class folders, or of all of `root`, as torchvision does but without hidden ones."""
        from torchvision.datasets import folder  # It takes a second, which other sources are spared.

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
        """Select a share of the files by a hash of their paths, so that each keeps its side as others come and go."""
        start = len(os.path.join(root, ""))
        hashes = (xxhash.xxh3_64_intdigest(os.fsencode(path[start:].replace(os.sep, "/")), seed) for path in self.paths)
        kept = [row for row, each in enumerate(hashes) if part[0] <= (each >> 11) / 2**53 < part[1]]
        if not kept:
            raise CacheError(f"`part: {list(part)}` selects none of the {len(self.paths)} images in {root}. Widen it.")
        paths, labels = [self.paths[row] for row in kept], [self.labels[row] for row in kept]
        return Listing(paths, labels, self.notes, np.array(kept, np.int64))
