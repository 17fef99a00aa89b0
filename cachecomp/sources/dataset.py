"""Any finite torch dataset, map-style or iterable."""

import copy
import dataclasses
import itertools
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils import data

from cachecomp.errors import BadSample, CacheError
from cachecomp.sources import imagefolder
from cachecomp.sources.source import UNVOUCHED, Loaded, RowSet, Source, digest, index_key, is_bad_content
from cachecomp.sources.splitting import CannotSplit, Stripped, Use, traced
from cachecomp.steps.cut import Input
from cachecomp.steps.fingerprint import fingerprint
from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.rng import is_generator
from cachecomp.steps.watch import Watch, drew
from cachecomp.store.block import Block
from cachecomp.store.leaf import encode, is_plain
from cachecomp.store.structure import Group, Key

_CHECKED_SAMPLES = 3
_STREAM_ROWS = 64
# torchvision's datasets whose samples are wholly given by the arrays that they hold.
_IN_MEMORY = {"CIFAR10", "MNIST", "QMNIST", "SEMEION", "STL10", "SVHN", "USPS"}
_END = object()


@dataclass
class Indexed:
    """Reads a dataset whose transforms, if it has `uses` for them, are stubs."""

    dataset: Any
    uses: list[Use]

    @property
    def own_code(self) -> Sequence[Any]:
        """The datasets' classes, steps and generators; their data would take long to look through."""
        nested = _nested(self.dataset)
        held = [value for each in nested for value in getattr(each, "__dict__", {}).values()]
        return [*map(type, nested), *(value for value in held if callable(value) or is_generator(value))]

    def __call__(self, index: int) -> Loaded:
        try:
            return self.read(lambda: self.dataset[index]), index_key(index), False
        except Exception as error:
            if not isinstance(error, CacheError) and is_bad_content(error):
                raise BadSample(f"{type(error).__name__}: {error}") from error
            raise

    def read(self, read: Callable[[], Any]) -> Any:
        sample, uses = traced(read)
        if uses != self.uses and sample is not _END:
            raise CannotSplit("the dataset does not transform all samples alike")
        return sample


def _nested(dataset: Any) -> list[Any]:
    held = getattr(dataset, "__dict__", {})
    inner = [held["dataset"]] if "dataset" in held else held.get("datasets")
    return [dataset, *(each for part in (inner if isinstance(inner, list) else ()) for each in _nested(part))]


def from_dataset(dataset: Any, version: str | int | None, split: bool = True) -> Source:
    """`split=False` leaves the dataset's transforms inside it."""
    iterable = isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__getitem__")
    if not hasattr(dataset, "__iter__" if iterable else "__len__"):
        raise CacheError(f"A {type(dataset).__name__} is no dataset: it needs __len__ and __getitem__, or __iter__.")
    if not iterable and not len(dataset):
        raise CacheError("The dataset is empty, so there is nothing to build.")
    facts = _facts(dataset)
    if source := imagefolder.from_object(dataset, facts) or _tensors(dataset):
        return source
    load, pipelines, example = (_split(dataset, iterable) if split else None) or (Indexed(dataset, []), [], None)
    identity = _identity(load.dataset, version)
    source = Source("", [], identity | {"the classes": digest(facts)}, facts=lambda: facts)
    if iterable:
        stream = _stream(load)
        first = next(stream, None)  # Kept for the build: some datasets can be iterated only once.
        if first is None:
            raise CacheError("The dataset is empty, so there is nothing to build.")
        example, source.columns = first[""][0], lambda: itertools.chain([first], stream)
        source.estimate = lambda: (len(dataset) if hasattr(dataset, "__len__") else None, 0)
    else:
        source.rowsets[""] = RowSet(range(len(dataset)), load, digest(identity, load.uses))
        example = _first_readable(load) if example is None else example
    source.pipelines, source.given = _with_primary(pipelines, example)
    return source


def _split(dataset: Any, iterable: bool) -> tuple[Indexed, list[Pipeline], Any] | None:
    """The dataset without its transforms, those as pipelines, and a sample. None where that would change samples."""
    checked = []
    try:
        stripped = Stripped(dataset)
        if not stripped.transforms:
            return None
        if iterable:
            checked.append(stripped.check(lambda: next(iter(dataset)), lambda: next(iter(stripped.dataset)), 0))
        for index in (
            [] if iterable else np.unique(np.linspace(0, len(dataset) - 1, _CHECKED_SAMPLES, dtype=int)).tolist()
        ):
            try:
                checked.append(stripped.check(lambda i=index: dataset[i], lambda i=index: stripped.dataset[i], index))  # type: ignore[misc]
            except CannotSplit:
                raise
            except Exception:  # A bad sample, which the build will name or skip.
                continue
    except (CannotSplit, StopIteration):
        return None
    if not checked or any(uses != checked[0][1] for _, uses in checked):
        return None
    example, uses = checked[0]
    return Indexed(stripped.dataset, uses), stripped.pipelines(uses), example


def _first_readable(load: Indexed) -> Any:
    for index in range(min(len(load.dataset), 100)):
        try:
            return load(index)[0]
        except Exception:  # The build will name or skip it.
            continue
    return None


def _stream(load: Indexed) -> Iterator[dict[str, list[Any]]]:
    watch, samples, done = Watch(load.own_code), iter(load.dataset), 0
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
            return
        yield {"": rows}
        watch.saw_a_draw()


def _with_primary(pipelines: list[Pipeline], example: Any) -> tuple[list[Pipeline], Input]:
    """Mark the pipelines of the sample's image, adding an empty one if it has none."""
    members: dict[Key, Any] = {}
    if isinstance(example, Mapping) or (isinstance(example, tuple | list) and not is_plain(example)):
        members = dict(example if isinstance(example, Mapping) else enumerate(example))
    images = [key for key, value in members.items() if hasattr(value, "getbands") or getattr(value, "ndim", 0) > 1]
    key = next(iter(images or members), None)
    first = next((each for each in pipelines if key in each.members or not each.members), None)
    first = first or next((each for each in pipelines if set(each.members) & set(images)), None)
    if first is None:
        pipelines = [first := Pipeline(() if key is None else (key,)), *pipelines]
    twins = [len(each.members) == 1 and each.live == first.live and each.members[0] in images for each in pipelines]
    marked = [dataclasses.replace(p, primary=p is first or twin) for p, twin in zip(pipelines, twins, strict=True)]
    return marked, _input(members[first.members[0]] if first.members else example)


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
    encoded = {str(place): encode(tensor) for place, tensor in enumerate(dataset.tensors)}
    return Source(
        Group("tuple", tuple(encoded)),
        [Pipeline((0,), primary=True)],
        {"the tensors": fingerprint(dataset.tensors)},
        _input(dataset.tensors[0][0]),
        columns=lambda: (
            {name: Block(array[start : start + 16384]) for name, (_, array) in encoded.items()}
            for start in range(0, len(dataset), 16384)
        ),
        leaves={name: leaf for name, (leaf, _) in encoded.items()},
        estimate=lambda: (len(dataset), sum(array.nbytes for _, array in encoded.values())),
    )


def _identity(dataset: Any, version: str | int | None) -> dict[str, str]:
    known: list[Any] = []
    for each in _nested(dataset):
        held = getattr(each, "__dict__", {})
        owner = next((kind for kind in type(each).__mro__ if "__getitem__" in vars(kind)), type(each))
        in_memory = owner.__module__.startswith("torchvision.datasets") and owner.__name__ in _IN_MEMORY
        if type(each) in (list, tuple, np.ndarray, data.TensorDataset) or type(each).__name__ == "Tensor":
            known.append(each)
        elif in_memory or type(each) in (data.Subset, data.ConcatDataset):
            known.append((owner, {key: held[key] for key in held if key not in ("root", "dataset", "datasets")}))
        elif version is None:
            return {UNVOUCHED: uuid.uuid4().hex}
        else:  # The version vouches for the data and the class; the steps that it holds we can see for ourselves.
            steps = {key: value for key, value in held.items() if "transform" in key}
            known.append((type(each).__qualname__, len(each) if hasattr(each, "__len__") else None, steps))
    return {"the dataset": digest(fingerprint(known), version)}


def _facts(dataset: Any) -> dict[str, Any]:
    """The names of the classes, where the datasets underneath agree on them."""
    found = []
    for each in _nested(dataset):
        classes, numbers = getattr(each, "classes", None), getattr(each, "class_to_idx", None)
        facts: dict[str, Any] = {}
        if isinstance(classes, list | tuple | np.ndarray) and is_plain(names := [_python(name) for name in classes]):
            facts["classes"] = names
        if isinstance(numbers, Mapping) and all(isinstance(_python(number), int) for number in numbers.values()):
            pairs = [[_python(name), _python(number)] for name, number in numbers.items()]
            facts |= {"class_to_idx": pairs} if all(isinstance(name, str | int) for name, _ in pairs) else {}
        if facts and each is dataset:
            return facts
        found += [facts] if facts else []
    return found[0] if found and all(facts == found[0] for facts in found) else {}


def _python(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
