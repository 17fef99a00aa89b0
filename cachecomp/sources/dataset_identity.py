"""Identifies a torch dataset without reading a sample."""

import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data

from cachecomp.sources.keys import digest
from cachecomp.sources.source import SourceFingerprint
from cachecomp.sources.wrapping import nested, wrapped
from cachecomp.steps.fingerprint import fingerprint
from cachecomp.steps.recognise import is_from_library

# torchvision's datasets whose samples are wholly given by the arrays that they hold.
_IN_MEMORY = {"CIFAR10", "MNIST", "QMNIST", "SEMEION", "STL10", "SVHN", "USPS"}


def identity_of(dataset: Any, version: str | int | None, taken_out: Sequence[Any] = ()) -> SourceFingerprint:
    """Hash what decides a dataset's samples, as the digest "dataset". The objects in `taken_out` decide nothing."""
    known: list[Any] = []
    code: list[Any] = []
    parts = nested(dataset)
    places = {id(part): place for place, part in enumerate(parts)}
    for part in parts:
        attributes, inner = getattr(part, "__dict__", {}), wrapped(part)
        attributes = {key: value for key, value in attributes.items() if all(value is not t for t in taken_out)}
        attributes.pop("transforms" if type(attributes.get("transforms")).__name__ == "StandardTransform" else "", None)
        owner = next((kind for kind in type(part).__mro__ if "__getitem__" in vars(kind)), type(part))
        in_memory = owner.__module__.startswith("torchvision.datasets") and owner.__name__ in _IN_MEMORY
        known.append(len(part) if hasattr(part, "__len__") else None)
        known.append([places[id(held)] for datasets in inner.values() for held in datasets])  # Each is listed once.
        if type(part) in (list, tuple, np.ndarray, torch.Tensor, data.TensorDataset):
            known.append(part)
        elif type(part).__module__ == "cachecomp.cache":
            known.append(part.__reduce__()[1][1:])  # Its generation and steps.
        elif in_memory or type(part) in (data.Subset, data.ConcatDataset):
            known.append((owner, {key: attributes[key] for key in attributes if key != "root" and key not in inner}))
            code += _steps_in(attributes).values()
        elif version is None:
            return SourceFingerprint({"dataset": _fingerprint_if_possible(dataset)}, [], is_complete=False)
        else:  # The version stands for the data and the class; the steps that it holds we can see for ourselves.
            known.append((type(part).__qualname__, _steps_in(attributes)))
            code += [*_steps_in(attributes).values(), attributes.get("loader")]
    return SourceFingerprint(
        {"dataset": digest(fingerprint(known), version)}, list(filter(_does_work, code)), is_complete=True
    )


def _fingerprint_if_possible(dataset: Any) -> str:
    try:
        return fingerprint(dataset)
    except Exception:  # Any attribute at all is looked into, and an equal digest would only spare a second build.
        return uuid.uuid4().hex


def _steps_in(attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes that are transforms, by their name or their type."""
    return {
        key: value
        for key, value in attributes.items()
        if "transform" in key or (callable(value) and is_from_library(value))
    }


def _does_work(step: Any) -> bool:
    """False for the stubs of transforms that were taken out, and for torchvision's pair of them."""
    is_stub = type(step).__module__.startswith("cachecomp.sources") or type(step).__name__ == "StandardTransform"
    return callable(step) and not is_stub
