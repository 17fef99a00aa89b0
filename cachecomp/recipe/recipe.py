"""A recipe file, checked as a whole."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cachecomp.errors import CacheError, suggest
from cachecomp.recipe.schema import Split, TopLevel, parse_field, parse_split
from cachecomp.recipe.steps import imported, pipeline
from cachecomp.recipe.yaml_document import YamlDocument
from cachecomp.sources.table import Table
from cachecomp.sources.tabular import open_table
from cachecomp.steps.adapters.torchvision import compose
from cachecomp.store.location import Location, location, within


class Recipe:
    """The splits of a recipe, with their paths resolved and their steps made. `RecipeSources` opens their data."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._document = document = YamlDocument(Path(path).expanduser())
        self._top = top = document.convert(document.data, TopLevel, ())
        self.folder = document.path.absolute().parent.resolve()
        self.output = location(top.output, self.folder)
        self.format, self.compression, self.fit_on = top.format, top.compression, top.fit_on
        self.fields = {name: parse_field(document, name, data) for name, data in top.fields.items()}
        self.splits = {name: parse_split(document, name, top, self.fields) for name in top.splits}
        self._steps = {
            name: pipeline(document, ("splits", name, "transforms"), split.transforms or [])
            for name, split in self.splits.items()
        }
        if top.compression and top.format != "zarr":
            raise document.error(("compression",), "only Zarr is compressed: add `format: zarr`")
        if top.fit_on is not None and top.fit_on not in self.splits:
            raise document.error(("fit_on",), f"there is no split {top.fit_on!r}. {suggest(top.fit_on, self.splits)}")
        if (top.fields or top.sample) and not any(split.csv for split in self.splits.values()):
            raise document.error(("fields" if top.fields else "sample",), "this goes with a `csv` split")
        self._peeked: dict[str, Any] = {}

    def location(self, name: str) -> Location:
        """Where a split's cache is."""
        return within(self.output, name)

    def error(self, name: str, message: str) -> CacheError:
        """An error that points to a split."""
        return self._document.error(("splits", name), message)

    def transform(self, name: str) -> Any:
        """A split's `transforms` as one Compose, or None if it has none."""
        steps = self._steps[name]
        return compose(steps) if steps else None

    def root(self, name: str) -> Path:
        """The folder of a split of images."""
        split = self.splits[name]
        return Path(os.path.normpath(self.folder / os.path.expanduser(split.imagefolder or split.images or "")))

    def depends_on(self, name: str) -> tuple[str, ...]:
        """The files and folders that a split is said to depend on."""
        given = self.splits[name].depends_on
        listed = [given] if isinstance(given, str) else given
        paths = tuple(os.path.normpath(self.folder / os.path.expanduser(path)) for path in listed)
        for path in paths:
            if not os.path.exists(path):
                problem = f"there is no file or folder {path}. Paths are relative to the recipe"
                raise self._document.error(("splits", name, "depends_on"), problem)
        return paths

    def sample(self, name: str) -> tuple[str, ...] | None:
        """The fields of a table's samples, where those are tuples."""
        return self.splits[name].sample or self._top.sample

    def table(self, name: str, fields: Sequence[str]) -> Table:
        """Open some fields of a split's table."""
        return open_table(self.fields, self.splits[name], self.fit_table, self.folder, fields)

    @property
    def fit_table(self) -> Split:
        """The table that vocabularies and statistics come from."""
        tables = [name for name, split in self.splits.items() if split.csv]
        chosen = next((name for name in (self.fit_on, "train") if name in tables), None)
        if chosen is None and len(tables) > 1:
            return Split()  # A field that needs fitting then asks for `fit_on`.
        return self.splits[chosen or tables[0]]

    def peek_dataset(self, name: str) -> Any:
        """A split's dataset, for a look at its attributes. `dataset` gives the same one next, as making it is slow."""
        self._peeked[name] = self.dataset(name)
        return self._peeked[name]

    def dataset(self, name: str) -> Any:
        """Make the dataset that a split names."""
        if name in self._peeked:
            return self._peeked.pop(name)
        split, place = self.splits[name], ("splits", name, "dataset")
        factory = imported(self._document, place, split.dataset or "")
        try:
            return factory(**split.args) if callable(factory) else factory
        except Exception as error:
            raise self._document.error(place, f"{split.dataset} failed: {error!r}") from error
