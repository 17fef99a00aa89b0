"""Turns each split of a recipe into a source."""

import dataclasses
from pathlib import Path
from typing import Any

from cachecomp.errors import CacheError
from cachecomp.recipe.classes import ClassNumbers
from cachecomp.recipe.recipe import Recipe
from cachecomp.sources.datasets.source import from_dataset
from cachecomp.sources.imagefolder import ImageSource, LabelledImageSource
from cachecomp.sources.images.listing import Listing, classes_in
from cachecomp.sources.images.readers import ImageDecoder
from cachecomp.sources.source import Source
from cachecomp.sources.tabular import TableSource


class RecipeSources:
    """Opens a recipe's splits, so that a class has the same number in all of them."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._classes = ClassNumbers(recipe)

    def dataset(self, name: str) -> Any:
        """The dataset that a split names."""
        self._classes.check_dataset(name)
        return self.recipe.dataset(name)

    def open(self, name: str) -> Source:
        """The source of one split."""
        recipe, split = self.recipe, self.recipe.splits[name]
        if split.dataset:
            return from_dataset(self.dataset(name), split.version)
        if split.csv:
            followed = self._classes.of_table(name)
            return TableSource(recipe.fields, split, recipe.fit_table, recipe.folder, recipe.sample(name), followed)
        try:
            return self._folder(name)
        except CacheError as error:
            raise recipe.error(name, str(error)) from None

    def _folder(self, name: str) -> Source:
        split, root, output = self.recipe.splits[name], self.recipe.root(name), self.recipe.output
        if split.imagefolder and isinstance(output, Path) and output.is_relative_to(root):
            raise CacheError(f"The output lies within {root}, where it would count as a class. Put it elsewhere")
        folders = classes_in(root) if split.imagefolder else []
        listing = Listing.of(root, folders or None)
        empty = set(range(len(folders))) - set(listing.labels)
        if empty and (split.omit or self._classes.is_fit_folder(name)):
            raise CacheError(f"{root / folders[min(empty)]} holds no images, yet would count as a class. Remove it")
        if split.part:
            listing = listing.part(root, split.part, split.seed)
        reader = ImageDecoder(split.mode, split.exif)
        if not folders or split.omit:
            return ImageSource(listing, reader)
        numbers, classes = self._classes.of_folder(name, folders)
        listing = dataclasses.replace(listing, labels=[numbers[label] for label in listing.labels])
        return LabelledImageSource(listing, reader, classes)
