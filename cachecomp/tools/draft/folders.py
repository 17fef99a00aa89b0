"""Drafting the splits of a recipe for a folder of images."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from cachecomp.errors import CacheError
from cachecomp.sources.images.listing import Listing, classes_in
from cachecomp.text import counted
from cachecomp.tools.draft.image_profile import ImageProfile
from cachecomp.tools.draft.writer import RecipeWriter, to_yaml

PARTS: dict[str, tuple[float, float]] = {"train": (0, 0.8), "val": (0.8, 1)}
FEWEST_TO_SPLIT = 10
_SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation", "dev"), "test": ("test", "testing")}


@dataclass(frozen=True)
class _Split:
    """A folder of images that becomes a split."""

    root: Path
    listing: Listing
    classes: list[str]  # Empty where there are no labels.
    warning: str = ""
    part: tuple[float, float] | None = None


def draft_folder(writer: RecipeWriter, root: Path) -> None:
    """Write the `splits` for a folder: its subfolders that are named like splits, or else parts of the whole."""
    inside = _subfolders(root)
    named = {split: found for split, names in _SPLITS.items() for found in inside[::-1] if found.lower() in names}
    if "train" not in named and len(named) < len(inside):
        named = {}  # A class may well be called "test" or "valid".
    splits = {name: _scan(root / folder) for name, folder in named.items()} or {"train": _scan(root)}
    if unused := named and [name for name in inside if name not in named.values()]:
        writer.warn(0, f"These folders are not used, as they are not named like a split: {to_yaml(unused[:10])}")
    first = next((split for split in splits.values() if split.classes), None)
    for name, split in splits.items():
        if first and (strange := sorted(set(split.classes) - set(first.classes))):
            warning = f"{name} gets no labels: it has the folder {to_yaml(strange[0])}, which {first.root.name} lacks."
            splits[name] = replace(split, classes=[], warning=warning)
    if not first and (table := min(root.glob("*.[ct]sv"), default=None)):
        writer.warn(
            0, f"The images have no class folders. If {table.name} holds their labels, run `init` on that file."
        )
    if first and (empty := sorted(set(range(len(first.classes))) - set(first.listing.labels))):
        writer.build_error = (
            f"{first.root / first.classes[empty[0]]} holds no images, yet would count as a class. Move it."
        )
    profile = ImageProfile.of_files([path for split in splits.values() for path in split.listing.paths])
    if "train" in splits and "val" not in splits and _can_hold_out(splits["train"]):
        whole = splits.pop("train")
        splits = {name: replace(whole, part=part) for name, part in PARTS.items()} | splits

    profile.describe(writer, 0)
    writer.put(0, "splits")
    for name, split in splits.items():
        writer.put(1, name)
        if split.warning and not (split.part and name == "val"):
            writer.warn(2, split.warning)
        labels = f"in {counted(len(split.classes), 'class folder')}" if split.classes else "without labels"
        remark = f"{counted(len(split.listing.paths), 'image')} {labels}."
        writer.put(2, "imagefolder" if split.classes else "images", writer.path(split.root), remark)
        if split.part:
            writer.put(
                2, "part", list(split.part), "There is no validation folder, so a fifth is held out by file name."
            )
        profile.write_reading(writer, 2)
        profile.write_steps(writer, 2, training=name == "train")


def _subfolders(root: Path) -> list[str]:
    try:
        return classes_in(root)
    except CacheError:
        return []


def _scan(root: Path) -> _Split:
    """List a split's images. Its subfolders are classes if most images are in them."""
    try:
        everything = Listing.of(root, None)
    except CacheError as error:
        raise CacheError(f"{error} For a table, name its file.") from None
    numbers = {name: number for number, name in enumerate(_subfolders(root))}
    start = len(os.path.join(root, ""))
    heads = [(path, path[start:].partition(os.sep)[0]) for path in everything.paths]
    within = [(path, numbers[head]) for path, head in heads if head in numbers]
    loose = len(everything.paths) - len(within)
    if loose > len(within):
        return _Split(root, everything, [])
    listing = Listing([path for path, _ in within], [number for _, number in within], [])
    warning = f"Left out: {counted(loose, 'image')} in {root} itself, outside every class folder." if loose else ""
    return _Split(root, listing, list(numbers), warning)


def _can_hold_out(split: _Split) -> bool:
    """Whether a split has enough images to give some to validation."""
    try:
        for part in PARTS.values():
            split.listing.part(split.root, part, seed=0)
    except CacheError:
        return False
    return len(split.listing.paths) >= FEWEST_TO_SPLIT
