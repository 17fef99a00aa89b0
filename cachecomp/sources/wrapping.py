"""Datasets within datasets, and what can be told of them without reading a sample."""

import io
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from cachecomp.sources.keys import digest
from cachecomp.steps.fingerprint import fingerprint
from cachecomp.store.leaf import is_plain

# torchvision's datasets whose samples are wholly given by the arrays that they hold.
_IN_MEMORY = {"CIFAR10", "MNIST", "QMNIST", "SEMEION", "STL10", "SVHN", "USPS"}


def wrapped(dataset: Any) -> dict[str, list[Any]]:
    """The datasets that one holds, by attribute."""
    found = {}
    for name, value in getattr(dataset, "__dict__", {}).items():
        if name == "dataset" or isinstance(value, data.Dataset):
            found[name] = [value]
        elif isinstance(value, list) and value and (name == "datasets" or isinstance(value[0], data.Dataset)):
            found[name] = value
    return found


def nested(dataset: Any) -> list[Any]:
    """The dataset, and all that are under it."""
    found = {id(dataset): dataset}
    for each in (queue := [dataset]):
        for inner in (inner for held in wrapped(each).values() for inner in held if id(inner) not in found):
            queue.append(found.setdefault(id(inner), inner))
    return queue


def is_one_shot(dataset: Any) -> bool:
    """Whether reading a sample uses it up."""
    held = [value for each in nested(dataset) for value in (each, *getattr(each, "__dict__", {}).values())]
    return any(isinstance(value, Iterator | io.IOBase) for value in held)


class Identity(NamedTuple):
    """What a dataset is known by."""

    digest: str
    code: list[Any]  # The steps and loaders that it holds.
    is_complete: bool  # If not, the digest tells two datasets apart, but not whether the data of one has changed.


def identity_of(dataset: Any, version: str | int | None) -> Identity:
    """Identify a dataset without reading a sample."""
    code: list[Any] = []
    known: list[Any] = []
    datasets = nested(dataset)
    places = {id(each): place for place, each in enumerate(datasets)}
    for each in datasets:
        held, inner = getattr(each, "__dict__", {}), wrapped(each)
        owner = next((kind for kind in type(each).__mro__ if "__getitem__" in vars(kind)), type(each))
        in_memory = owner.__module__.startswith("torchvision.datasets") and owner.__name__ in _IN_MEMORY
        # Each is listed once, so say where it is used.
        used = [places[id(part)] for parts in inner.values() for part in parts]
        known += [len(each) if hasattr(each, "__len__") else None, used]
        if type(each) in (list, tuple, np.ndarray, torch.Tensor, data.TensorDataset):
            known.append(each)
        elif type(each).__module__ == "cachecomp.cache":
            known.append(each.__reduce__()[1][1:])  # Its generation and steps.
        elif in_memory or type(each) in (data.Subset, data.ConcatDataset):
            known.append((owner, {key: held[key] for key in held if key != "root" and key not in inner}))
            code += _steps_in(held).values()
        elif version is None:
            return Identity(_fingerprint_if_possible(dataset), [], is_complete=False)
        else:  # The version vouches for the data and the class; the steps that it holds we can see for ourselves.
            known.append((type(each).__qualname__, _steps_in(held)))
            code += [*_steps_in(held).values(), *(value for key, value in held.items() if key == "loader")]
    return Identity(digest(fingerprint(known), version), [step for step in code if _does_work(step)], is_complete=True)


def _fingerprint_if_possible(dataset: Any) -> str:
    try:
        return fingerprint(dataset)
    except Exception:  # Any attribute at all is looked into, and an equal digest would only spare a second build.
        return uuid.uuid4().hex


def _steps_in(attributes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if "transform" in key or _is_torchvisions(value)}


def _does_work(step: Any) -> bool:
    """False for the stubs of transforms that were taken out, and for torchvision's pair of them."""
    is_stub = type(step).__module__.startswith("cachecomp.sources") or type(step).__name__ == "StandardTransform"
    return callable(step) and not is_stub


def _is_torchvisions(value: Any) -> bool:
    return callable(value) and type(value).__module__.startswith("torchvision.")


def class_metadata(dataset: Any) -> dict[str, Any]:
    """The names of the classes, where the datasets underneath agree on them."""
    found = []
    for each in nested(dataset):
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
