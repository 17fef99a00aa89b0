"""Finds the datasets that a dataset wraps, and the class names that they have."""

import io
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils import data

from cachecomp.store.leaf import is_plain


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
    """The dataset and all that are under it, each once, outermost first."""
    found, seen = [dataset], {id(dataset)}
    for outer in found:  # The list grows as it is walked.
        for held in wrapped(outer).values():
            for inner in held:
                if id(inner) not in seen:
                    seen.add(id(inner))
                    found.append(inner)
    return found


def is_one_shot(dataset: Any) -> bool:
    """Whether reading a sample uses it up."""
    held = [value for part in nested(dataset) for value in (part, *getattr(part, "__dict__", {}).values())]
    return any(isinstance(value, Iterator | io.IOBase) for value in held)


def class_metadata(dataset: Any) -> dict[str, Any]:
    """A dataset's own `classes` and `class_to_idx`, or else those that all the datasets under it agree on."""
    if own := _classes_of(dataset):
        return own
    found = [classes for classes in map(_classes_of, nested(dataset)) if classes]
    return found[0] if found and all(classes == found[0] for classes in found) else {}


def _classes_of(dataset: Any) -> dict[str, Any]:
    """One dataset's class names and numbers, where they are plain data."""
    classes, numbers = getattr(dataset, "classes", None), getattr(dataset, "class_to_idx", None)
    found: dict[str, Any] = {}
    if isinstance(classes, list | tuple | np.ndarray):
        names = [_python(name) for name in classes]
        if is_plain(names):
            found["classes"] = names
    if isinstance(numbers, Mapping):
        pairs = [[_python(name), _python(number)] for name, number in numbers.items()]
        if all(isinstance(name, str | int) and isinstance(number, int) for name, number in pairs):
            found["class_to_idx"] = pairs
    return found


def _python(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
