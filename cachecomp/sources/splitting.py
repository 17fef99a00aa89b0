"""Takes the transforms out of a dataset, so that their random steps can stay live.

A copy of the dataset gets stubs in their place. What it passes to a stub is what is stored, provided that the stub's
result goes into the sample untouched.
"""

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
from cachecomp.store.structure import MemberKey, flatten_sample

_NAMES = ("transform", "transforms", "target_transform")


class CannotSplit(CacheError):
    """The dataset does more with its transforms than apply them, last, to members of each sample."""


class Use(NamedTuple):
    """One call of a transform as a sample is made."""

    transform: int  # Its number in `StubbedDataset.transforms`.
    members: tuple[MemberKey, ...]  # Those of the sample that it gave; none for the whole sample.
    keywords: tuple[str, ...]  # The names that it was called with, if any.


class _Call(NamedTuple):
    """What a stub was given."""

    transform: int
    keywords: tuple[str, ...]
    values: list[Any]
    versions: list[int]  # By which an edit in place shows.


_calls: contextvars.ContextVar[list[_Call]] = contextvars.ContextVar("calls")


@dataclass(frozen=True)
class _Stub:
    """Stands in for a transform: changes nothing, and notes what it was given."""

    number: int

    def __call__(self, *args: Any, **named: Any) -> Any:
        values = [*args, *named.values()]
        if any(call.transform == self.number for call in _calls.get()):  # A second view must be told from the first.
            values = [copy.copy(value) for value in values]
        values = list(map(_read_only, values))
        _calls.get().append(_Call(self.number, tuple(named), values, list(map(_version, values))))
        if named:
            return dict(zip(named, values, strict=True))
        return values[0] if len(values) == 1 else tuple(values)


def _read_only(value: Any) -> Any:
    """Give a read-only view of an array, so that a dataset which edits its transform's result fails."""
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def _version(value: Any) -> int:
    """How often a tensor has been changed in place."""
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0


def traced(read: Callable[[], Any], expected: Sequence[Use]) -> tuple[Any, list[Use]]:
    """Read one sample of a stubbed dataset, and tell which members each transform was meant for."""
    calls: list[_Call] = []
    token = _calls.set(calls)
    try:
        sample = read()
    finally:
        _calls.reset(token)
    members: list[tuple[MemberKey, Any]] = []
    if isinstance(sample, Mapping):
        members = list(sample.items())
    elif isinstance(sample, tuple | list):
        members = list(enumerate(sample))
    uses = []
    for number, call in enumerate(calls):
        # Small integers are shared, so a label may be the very object that an index is. Try the expected ones first.
        likely = expected[number].members if number < len(expected) else ()
        members.sort(key=lambda member: member[0] not in likely)
        uses.append(Use(call.transform, _members_given(call, sample, members), call.keywords))
    return sample, uses


def _members_given(call: _Call, sample: Any, members: list[tuple[MemberKey, Any]]) -> tuple[MemberKey, ...]:
    """The keys of the members that are the very values which a stub returned."""
    if call.versions == list(map(_version, call.values)):
        if len(call.values) == 1 and call.values[0] is sample:
            return ()
        found = [next((key for key, member in members if member is value), None) for value in call.values]
        keys = tuple(key for key in found if key is not None)
        if len(set(keys)) == len(call.values):
            return keys
    raise CannotSplit("the dataset changes what its transform gives")


class StubbedDataset:
    """A copy of a dataset with stubs in place of its transforms. The original is left as it is."""

    def __init__(self, dataset: Any) -> None:
        self.transforms: list[Any] = []
        self._digests: list[str] = []
        self._copies: dict[int, list[Any]] = {}  # Transforms that equal an earlier one, by its number.
        self._entered: set[int] = set()
        self.dataset, _ = self._strip(dataset)

    def _strip(self, holder: Any) -> tuple[Any, set[int]]:
        """Copy an object with stubs in it. Returns the copy, and the numbers of the transforms that it had."""
        attributes = getattr(holder, "__dict__", {})
        replaced: dict[str, Any] = {}
        numbers: set[int] = set()
        for name, value in attributes.items():
            if type(value).__name__ == "StandardTransform":  # torchvision's pair of transform and target_transform.
                replaced[name], within = self._strip(value)
                numbers |= within
            elif callable(value) and (name in _NAMES or type(value).__name__ == "Compose"):
                replaced[name] = self._stub(value)
                numbers.add(replaced[name].number)
        if not numbers:
            replaced, numbers = self._strip_inner_datasets(holder)
        if not numbers:
            return holder, numbers
        stripped = object.__new__(type(holder))
        for name, value in attributes.items():
            # A dataset that memoises its samples must not get untransformed ones from the copy.
            vars(stripped)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
        vars(stripped).update(replaced)
        return stripped, numbers

    def _strip_inner_datasets(self, holder: Any) -> tuple[dict[str, Any], set[int]]:
        """Strip the datasets that a wrapper holds. Returns its attributes to replace, and the transforms' numbers."""
        replaced: dict[str, Any] = {}
        numbers: set[int] = set()
        self._entered.add(id(holder))
        for name, inner in wrapped(holder).items():
            parts = [(part, set()) if id(part) in self._entered else self._strip(part) for part in inner]
            if any(found != parts[0][1] for _, found in parts):
                raise CannotSplit("the concatenated datasets have different transforms: build a cache of each")
            is_list = inner is vars(holder)[name]
            replaced[name] = [part for part, _ in parts] if is_list else parts[0][0]
            numbers |= parts[0][1]
        self._entered.remove(id(holder))
        return replaced, numbers

    def _stub(self, transform: Any) -> _Stub:
        """The stub for a transform. Equal transforms, such as those of concatenated datasets, share one."""
        for number, known in enumerate(self.transforms):
            if known is transform:
                return _Stub(number)
        digest = fingerprint(transform)
        if digest in self._digests:
            number = self._digests.index(digest)
            self._copies.setdefault(number, []).append(transform)
            return _Stub(number)
        self._digests.append(digest)
        self.transforms.append(transform)
        return _Stub(len(self.transforms) - 1)

    def pipelines(self, uses: list[Use]) -> list[Pipeline]:
        """The pipeline for each use of a transform."""
        pipelines = []
        for use in uses:
            transform = self.transforms[use.transform]
            origin = Origin.of(transform, self._copies.get(use.transform, ()))
            pipelines.append(Pipeline(use.members, (), tuple(flatten(transform)), keywords=use.keywords, origin=origin))
        return pipelines

    def check(
        self, original: Any, read: Callable[[Any], Any], seed: int, likely: Sequence[Use]
    ) -> tuple[Any, list[Use]]:
        """Check that, under one seed, the stubbed dataset and the pipelines give the original's sample.

        Returns the untransformed sample and its uses. An error of the original's own is raised as it is.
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
