"""Taking the pipeline out of a dataset, so that its random steps can stay live."""

import contextvars
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from cachecomp.errors import CacheError
from cachecomp.sources.source import sample_arrays
from cachecomp.sources.wrapping import wrapped
from cachecomp.steps import rng
from cachecomp.steps.fingerprint import fingerprint, held_generators
from cachecomp.steps.pipeline import Origin, Pipeline
from cachecomp.steps.recognise import flatten
from cachecomp.steps.restore import restore
from cachecomp.store.structure import Key, flatten_sample

_NAMES = ("transform", "transforms", "target_transform")
_Call = tuple["_Stub", tuple[str, ...], list[Any], list[int]]
_calls: contextvars.ContextVar[list[_Call]] = contextvars.ContextVar("calls")


class CannotSplit(CacheError):
    """The dataset does more with its transforms than apply them, last, to members of each sample."""


class Use(NamedTuple):
    transform: int
    members: tuple[Key, ...]
    keywords: tuple[str, ...]


@dataclass(frozen=True)
class _Stub:
    """Stands in for a transform: changes nothing, and notes what it was given."""

    number: int

    def __call__(self, *args: Any, **named: Any) -> Any:
        values = [*args, *named.values()]
        if any(stub == self for stub, *_ in _calls.get()):  # A second view must be told from the first.
            values = [copy.copy(value) for value in values]
        values = list(map(_read_only, values))
        _calls.get().append((self, tuple(named), values, [_changes(value) for value in values]))
        if named:
            return dict(zip(named, values, strict=True))
        return values[0] if len(values) == 1 else tuple(values)


def _read_only(value: Any) -> Any:
    """So that a dataset which goes on to change its transform's result fails, rather than changing the input."""
    if isinstance(value, np.ndarray):
        (value := value.view()).flags.writeable = False
    return value


def _changes(value: Any) -> int:
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0


def traced(read: Callable[[], Any], expected: Sequence[Use]) -> tuple[Any, list[Use]]:
    """A sample of a stripped dataset, and the members that its transforms were meant for."""
    calls: list[_Call] = []
    token = _calls.set(calls)
    try:
        sample = read()
    finally:
        _calls.reset(token)
    held = (
        sample.items() if isinstance(sample, Mapping) else enumerate(sample) if isinstance(sample, tuple | list) else ()
    )
    members, uses = list(held), []
    for number, (stub, keywords, values, changes) in enumerate(calls):
        # Small integers are shared, so a label may be the very object that an index is.
        likely = expected[number].members if number < len(expected) else ()
        members.sort(key=lambda member: member[0] not in likely)
        keys = [next((key for key, member in members if member is value), None) for value in values]
        if changes != list(map(_changes, values)):
            raise CannotSplit("the dataset changes what its transform gives")
        if len(values) == 1 and values[0] is sample:
            keys = []
        elif None in keys or len(set(keys)) < len(keys):
            raise CannotSplit("the dataset changes what its transform gives")
        uses.append(Use(stub.number, tuple(key for key in keys if key is not None), keywords))
    return sample, uses


class StubbedDataset:
    """A copy of a dataset with stubs in place of its transforms. The original is left as it is."""

    def __init__(self, dataset: Any) -> None:
        self.transforms: list[Any] = []
        self._digests: list[str] = []
        self._copies: dict[int, list[Any]] = {}  # Transforms that equal an earlier one, by its number.
        self._entered: set[int] = set()
        self.dataset, _ = self._strip(dataset)

    def _strip(self, holder: Any) -> tuple[Any, set[int]]:
        held = getattr(holder, "__dict__", {})
        changes: dict[str, Any] = {}
        numbers: set[int] = set()
        for name, value in held.items():
            if type(value).__name__ == "StandardTransform":  # torchvision's pair of transform and target_transform.
                changes[name], within = self._strip(value)
                numbers |= within
            elif callable(value) and (name in _NAMES or type(value).__name__ == "Compose"):
                changes[name] = self._stub(value)
                numbers.add(changes[name].number)
        self._entered.add(id(holder))
        for name, inner in {} if numbers else wrapped(holder).items():
            parts = [(part, set()) if id(part) in self._entered else self._strip(part) for part in inner]
            if any(each != parts[0][1] for _, each in parts):
                raise CannotSplit("the concatenated datasets have different transforms: build a cache of each")
            changes[name] = [part for part, _ in parts] if inner is held[name] else parts[0][0]
            numbers |= parts[0][1]
        self._entered.remove(id(holder))
        if not numbers:
            return holder, numbers
        stripped = object.__new__(type(holder))
        # A dataset that memoises its samples must not get untransformed ones from the copy.
        vars(stripped).update({k: copy.copy(v) if isinstance(v, dict | list | set) else v for k, v in held.items()})
        vars(stripped).update(changes)
        return stripped, numbers

    def _stub(self, transform: Any) -> _Stub:
        if not any(transform is each for each in self.transforms):
            digest = fingerprint(transform)
            if digest in self._digests:
                number = self._digests.index(digest)
                self._copies.setdefault(number, []).append(transform)
                return _Stub(number)
            self._digests.append(digest)
            self.transforms.append(transform)
        return _Stub(next(number for number, each in enumerate(self.transforms) if each is transform))

    def pipelines(self, uses: list[Use]) -> list[Pipeline]:
        pipelines = []
        for use in uses:
            transform = self.transforms[use.transform]
            origin = Origin.of(transform, self._copies.get(use.transform, ()))
            pipelines.append(Pipeline(use.members, (), tuple(flatten(transform)), keywords=use.keywords, origin=origin))
        return pipelines

    def check(
        self, original: Any, read: Callable[[Any], Any], seed: int, likely: Sequence[Use]
    ) -> tuple[Any, list[Use]]:
        """The untransformed sample and its uses, provided that under one seed the parts give the original's sample.

        An error of the original's own is raised as it is.
        """
        generators = held_generators(self.transforms)
        with rng.kept(generators):
            rng.seed_globals(seed)
            expected = read(original)
        with rng.kept(generators):
            rng.seed_globals(seed)
            try:
                bare, uses = traced(lambda: read(self.dataset), likely)
                sample = copy.deepcopy(bare)
                for pipeline in self.pipelines(uses):
                    sample = pipeline.apply([restore(step) for step in pipeline.live], sample)
                same = content(sample) == content(expected)
            except Exception as error:
                raise CannotSplit(f"the dataset fails without its transform: {error!r}") from error
        if not same:
            raise CannotSplit("the parts do not give the dataset's samples")
        return bare, uses


def content(sample: Any) -> Any:
    """A sample's structure and bytes, in a form that can be compared."""
    layout, arrays = flatten_sample(sample, "")
    return layout, [(array.shape, array.tobytes()) for array in sample_arrays(layout, arrays).values()]
