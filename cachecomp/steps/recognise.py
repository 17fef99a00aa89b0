"""From the user's transform objects to a flat list of Steps."""

from typing import Any

import torch

from cachecomp.steps.adapter import adapters_owning
from cachecomp.steps.adapters.user import USER_ADAPTER
from cachecomp.steps.step import Step


def flatten(transform: Any) -> list[Step]:
    """Return the steps of a transform, in the order in which they run.

    Containers such as Compose are opened. What no library's adapter can describe becomes a step of the user's own.
    """
    if transform is None:
        return []
    parts = parts_of(transform)
    if parts is not None:
        return [step for part in parts for step in flatten(part)]
    for adapter in adapters_owning(transform):
        if step := adapter.describe(transform):
            return [step]
    return [USER_ADAPTER.describe(transform)]


def parts_of(transform: Any) -> list[Any] | None:
    """Return the transforms that a container such as Compose runs in turn, or None for anything else."""
    if type(transform) is torch.nn.Sequential:
        return list(transform)
    for adapter in adapters_owning(transform):
        parts = adapter.parts_of(transform)
        if parts is not None:
            return parts
    return None


def is_from_library(value: Any) -> bool:
    """Tell whether the value's class belongs to a library that has an adapter."""
    return bool(adapters_owning(value))
