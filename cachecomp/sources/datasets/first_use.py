"""Catches randomness that a dataset uses only on its first sample, as in `if self.seed is None: self.seed = ...`.

Under torch's loader, each epoch's workers would do that anew. A build reads some samples before its rows are guarded.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

from cachecomp.sources.datasets.cached_methods import CachedMethodReader, LoadedResults
from cachecomp.sources.datasets.reader import DatasetReader
from cachecomp.sources.datasets.traced import TRACING_RULES, content
from cachecomp.sources.source import RowReader
from cachecomp.sources.wrapping import nested
from cachecomp.steps import rng
from cachecomp.steps.randomness.guard import Finding, RngGuard, StoredCode
from cachecomp.steps.randomness.holdings import Holdings

_SMALL = 64  # Entries. A larger container holds data, and is not filled by the first sample.
_RANDOM_WORDS = ("rand", "rng", "seed", "uuid", "secrets", "generator")


class FirstUse:
    """Keeps a shallow copy of a map-style dataset as it was before any sample was read."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        code = Holdings([dataset.__getitem__], by_name=True)
        self._generators = code.generators
        may_draw = code.generators or any(word in name.lower() for name in code.names.used for word in _RANDOM_WORDS)
        self._unused = _copied(dataset) if may_draw else dataset

    @contextlib.contextmanager
    def keeping_generators(self) -> Iterator[None]:
        """Leave the dataset's generators as they were, whatever samples are read in the block."""
        with rng.kept(self._generators):
            yield

    def check(self, reader: RowReader) -> None:
        """Read the first sample of fresh copies under a guard, if reading has changed the dataset."""
        assert isinstance(reader, DatasetReader)
        if self._unused is self._dataset or _state(self._unused) == _state(self._dataset):
            return

        def again(is_made_up: bool) -> Any:
            fresh = self._on_fresh_copy(reader)
            try:
                return content(next(fresh.read([0])).value)
            except Exception:  # The build will name or skip a bad sample. A copy may also be unable to open its files.
                return None

        guard = RngGuard(StoredCode(reader.entry_points, reader.own_code))
        try:
            with guard.watching():
                first = guard.call(lambda: again(False))
                if guard.seen.sites:
                    guard.review(lambda: first, again)
                if guard.drew_from_globals() or guard.moved_held():
                    guard.find_draws([again])
        except Finding as finding:
            raise finding.refusal("sample 0", reader.remedy) from None

    def _on_fresh_copy(self, reader: DatasetReader) -> DatasetReader:
        """Return a reader like this one, of the dataset as it was."""
        dataset, traced = _copied(self._unused), reader.traced
        if isinstance(reader, CachedMethodReader):
            copies = dict(zip(map(id, nested(self._dataset)), nested(dataset), strict=False))
            first = reader.original.parts[0]
            part = dataclasses.replace(first, dataset=copies.get(id(first.dataset), first.dataset))
            return CachedMethodReader(LoadedResults([part]))
        if traced:
            substitution = TRACING_RULES[traced.rule].substitution(dataset)
            traced = dataclasses.replace(traced, original=dataset, substitution=substitution)
        return dataclasses.replace(reader, original=dataset, traced=traced)


def _copied(dataset: Any) -> Any:
    """Copy a dataset, the datasets under it and their small containers. One that would close a file is shared."""
    copies = {}
    for part in nested(dataset):
        if hasattr(part, "__dict__") and not hasattr(part, "__del__"):
            with contextlib.suppress(TypeError):  # It derives from a built-in type.
                copies[id(part)] = part, object.__new__(type(part))

    def replaced(value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)][1]
        if not _is_small(value):
            return value
        if isinstance(value, list):
            return [copies[id(entry)][1] if id(entry) in copies else entry for entry in value]
        return copy.copy(value)

    for part, other in copies.values():
        vars(other).update({name: replaced(value) for name, value in vars(part).items()})
    return replaced(dataset) if id(dataset) in copies else dataset


def _is_small(value: Any) -> bool:
    return type(value) in (list, dict, set) and len(value) <= _SMALL


def _state(dataset: Any) -> list[Any]:
    """Describe the attributes well enough to tell whether one was set or filled."""
    parts = nested(dataset)
    datasets = set(map(id, parts))
    return [
        (name, len(value) if type(value) in (list, dict, set) else id(value))
        for part in parts
        for name, value in getattr(part, "__dict__", {}).items()
        if id(value) not in datasets
    ]
