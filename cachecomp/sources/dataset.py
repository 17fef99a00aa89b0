"""Any finite torch dataset, map-style or iterable."""

import contextlib
import copy
import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils import data

from cachecomp.errors import BadSample, CacheError
from cachecomp.sources import imagefolder
from cachecomp.sources.source import IndexedSource, Loaded, Source, digest, index_key, is_bad_content
from cachecomp.sources.splitting import CannotSplit, StubbedDataset, Use, content, traced
from cachecomp.sources.wrapping import class_metadata, identity_of, is_one_shot, nested
from cachecomp.steps import rng
from cachecomp.steps.cut import Input
from cachecomp.steps.fingerprint import fingerprint
from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.rng import is_generator
from cachecomp.steps.rng_guard import RngGuard, differs, drew
from cachecomp.store.block import Block
from cachecomp.store.leaf import encode, is_plain
from cachecomp.store.structure import Group, Key

_CHECKED_SAMPLES = 5
_CHECKED_IF_REPEATED = 32  # A transform that is called twice may be made to draw alike, which chance can hide.
_STREAM_ROWS = 64
_END = object()


@dataclass
class Indexed:
    """Reads a dataset whose transforms, if it has `uses` for them, are stubs."""

    dataset: Any
    uses: list[Use]
    original: Any = None  # The dataset with its transforms.

    @property
    def own_code(self) -> Sequence[Any]:
        """The datasets' classes, steps and generators; their data would take long to look through."""
        datasets = nested(self.dataset)
        held = [value for each in datasets for value in getattr(each, "__dict__", {}).values()]
        return [*map(type, datasets), *(value for value in held if callable(value) or is_generator(value))]

    def __call__(self, index: int) -> Loaded:
        try:
            return self.read(lambda: self.dataset[index]), index_key(index), False
        except Exception as error:
            if self.uses and not isinstance(error, CacheError) and self._original_gives(index):
                raise CannotSplit(f"the dataset fails without its transform: {error!r}") from error
            if not isinstance(error, CacheError) and is_bad_content(error):
                raise BadSample(f"{type(error).__name__}: {error}") from error
            raise

    def _original_gives(self, index: int) -> bool:
        with rng.kept(), contextlib.suppress(Exception):
            return self.original[index] is not None
        return False

    def read(self, read: Callable[[], Any]) -> Any:
        sample, uses = traced(read, self.uses)
        if uses != self.uses and sample is not _END:
            raise CannotSplit("the dataset does not transform all samples alike")
        return sample


def from_dataset(dataset: Any, version: str | int | None, split: bool = True) -> Source:
    """`split=False` leaves the dataset's transforms inside it."""
    iterable = isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__getitem__")
    if not hasattr(dataset, "__iter__" if iterable else "__len__"):
        raise CacheError(f"A {type(dataset).__name__} is no dataset: it needs __len__ and __getitem__, or __iter__.")
    if not iterable and not len(dataset):
        raise CacheError("The dataset is empty, so there is nothing to build.")
    facts = class_metadata(dataset)
    if source := imagefolder.from_object(dataset, facts) or _tensors(dataset):
        return source
    load, pipelines, example, obstacle = Indexed(dataset, []), list[Pipeline](), None, None
    try:
        load, pipelines, example = (_split(dataset, iterable) if split else None) or (load, pipelines, example)
    except CannotSplit as error:
        obstacle = str(error)
    identity = identity_of(load.dataset, version)
    source = Source(
        "",
        [],
        {"dataset": identity.digest, "classes": digest(facts)},
        facts=lambda: facts,
        code=identity.code,
        vouched=identity.vouched,
        unsplit_because=obstacle,
    )
    if iterable:
        stream = _stream(load)
        first = next(stream, None)  # Kept for the build: some datasets can be iterated only once.
        if first is None:
            raise CacheError("The dataset is empty, so there is nothing to build.")
        if example is not None and content(example) != content(first[""][0]):
            raise differs("its first sample")
        example, source.columns = first[""][0], lambda: itertools.chain([first], stream)
        source.estimate = lambda: (len(dataset) if hasattr(dataset, "__len__") else None, 0)
    else:
        method = digest({"the dataset": identity.digest}, load.uses)  # As in format version 1, whose rows are reused.
        source.rowsets[""] = IndexedSource(range(len(dataset)), load, method)
        example = _first_readable(load) if example is None else example
    _find_the_image(source, pipelines, example)
    return source


def _split(dataset: Any, iterable: bool) -> tuple[Indexed, list[Pipeline], Any] | None:
    """The dataset without its transforms, those as pipelines, and a sample. None if it has no transform."""
    stripped = StubbedDataset(dataset)
    if not stripped.transforms:
        return None
    if iterable and is_one_shot(dataset):
        raise CannotSplit("the dataset can be read only once")
    checked: list[tuple[Any, list[Use]]] = []

    def check(count: int) -> None:
        for index in [0] if iterable else np.unique(np.linspace(0, len(dataset) - 1, count, dtype=int))[::-1].tolist():
            read = (lambda each: next(iter(each))) if iterable else operator.itemgetter(index)
            try:
                checked.append(stripped.check(dataset, read, len(checked), checked[0][1] if checked else []))
            except CannotSplit:
                raise
            except Exception:  # A bad sample, which the build will name or skip.
                continue

    check(_CHECKED_SAMPLES)
    if checked and len({use.transform for use in checked[0][1]}) < len(checked[0][1]):
        for _ in range(_CHECKED_IF_REPEATED if iterable else -(-_CHECKED_IF_REPEATED // len(dataset))):
            check(_CHECKED_IF_REPEATED)
    if not checked or any(uses != checked[0][1] for _, uses in checked):
        raise CannotSplit("the dataset does not transform all samples alike")
    example, uses = checked[-1]
    return Indexed(stripped.dataset, uses, dataset), stripped.pipelines(uses), example


def _first_readable(load: Indexed) -> Any:
    for index in range(min(len(load.dataset), 100)):
        try:
            return load(index)[0]
        except Exception:  # The build will name or skip it.
            continue
    return None


def _stream(load: Indexed) -> Iterator[dict[str, list[Any]]]:
    watch, samples, done = RngGuard(load.own_code), iter(load.dataset), 0
    first = None
    for wanted in itertools.chain([1], itertools.repeat(_STREAM_ROWS)):  # The first comes alone, for a look at it.
        rows: list[Any] = []
        try:
            while len(rows) < wanted and (sample := load.read(lambda: next(samples, _END))) is not _END:
                rows.append(copy.deepcopy(sample))  # A dataset may fill one buffer again for each sample.
        except CacheError:
            raise
        except Exception as error:
            place = f"sample {done + len(rows)}"
            raise CacheError(f"The dataset failed at {place}: {error!r}. An iterable cannot skip it.") from error
        done += len(rows)
        if watch.saw_a_draw():
            raise drew(f"its way to sample {done}")
        if not rows:
            return _check_again(load, first)
        first = first if done > 1 else rows[0]
        yield {"": rows}
        watch.saw_a_draw()


def _check_again(load: Indexed, first: Any) -> None:
    """Catches a generator that the dataset makes anew for each pass."""
    if first is not None and not is_one_shot(load.dataset):
        again = load.read(lambda: next(iter(load.dataset), _END))
        if again is not _END and content(again) != content(first):
            raise differs("its first sample")


def _find_the_image(source: Source, pipelines: list[Pipeline], example: Any) -> None:
    """Mark the pipelines of the sample's image, adding an empty one if it has none."""
    members: dict[Key, Any] = {}
    if isinstance(example, Mapping) or (isinstance(example, tuple | list) and not is_plain(example)):
        members = dict(example if isinstance(example, Mapping) else enumerate(example))
    annotations = tuple(key for key, value in members.items() if _follows_the_image(value))
    flat = [key for key, value in members.items() if hasattr(value, "getbands") or getattr(value, "ndim", 0) > 1]
    images = [key for key in flat if key not in annotations]
    key = next(iter(images or members), None)
    annotations = tuple(each for each in annotations if each != key)
    first = next((each for each in pipelines if key in each.members or not each.members), None)
    first = first or next((each for each in pipelines if set(each.members) & set(images)), None)
    if first is None:
        pipelines = [first := Pipeline(() if key is None else (key,), annotations=annotations), *pipelines]
    twins = [len(each.members) == 1 and each.live == first.live and each.members[0] in images for each in pipelines]
    source.pipelines = [dataclasses.replace(p, primary=p is first or t) for p, t in zip(pipelines, twins, strict=True)]
    source.given = _input(members[first.members[0]] if first.members else example)
    source.keys, source.annotations = tuple(members), annotations
    alone = {each.members[0] for each in source.pipelines if each.primary and len(each.members) == 1}
    source.can_shrink = not members or (not annotations and bool(alone) and set(images) <= alone)


def _follows_the_image(value: Any) -> bool:
    """Whether it is or holds what v2 transforms move along with an image."""
    if isinstance(value, Mapping | tuple | list):
        return any(map(_follows_the_image, value.values() if isinstance(value, Mapping) else value))
    return type(value).__name__ in ("Mask", "BoundingBoxes", "KeyPoints")


def _input(value: Any) -> Input:
    try:
        leaf, _ = encode(value)
    except (TypeError, OverflowError):
        return "unknown"
    return "wide" if leaf.dtype != "uint8" else "8-bit" if leaf.kind in ("pil", "tensor", "Image") else "unknown"


def _tensors(dataset: Any) -> Source | None:
    """A TensorDataset is copied in bulk."""
    if type(dataset) is not data.TensorDataset:
        return None
    try:
        encoded = {str(place): encode(tensor) for place, tensor in enumerate(dataset.tensors)}
    except TypeError as error:
        raise CacheError(f"Cannot store the TensorDataset: {error}.") from error
    return Source(
        Group("tuple", tuple(encoded)),
        [Pipeline((0,), primary=True)],
        {"tensors": fingerprint(dataset.tensors)},
        _input(dataset.tensors[0][0]),
        columns=lambda: (
            {name: Block(array[start : start + 16384]) for name, (_, array) in encoded.items()}
            for start in range(0, len(dataset), 16384)
        ),
        leaves={name: leaf for name, (leaf, _) in encoded.items()},
        estimate=lambda: (len(dataset), sum(array.nbytes for _, array in encoded.values())),
    )
