"""The interface between a library's transform objects and Steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from cachecomp.errors import CacheError
from cachecomp.steps.step import Step


class Adapter(ABC):
    """Recognises, describes and restores the transforms of one library."""

    library: str  # The first half of its keys in the registry, and the `api` of its Steps. Manifests store it.
    steps_take_annotations = False  # Whether its steps are called with masks and boxes beside the image.

    @abstractmethod
    def owns(self, value: Any) -> bool:
        """Tell whether the value's class is the library's, without importing the library."""

    def parts_of(self, transform: Any) -> list[Any] | None:
        """Return the transforms that one of its own runs in turn, or None if it is no such container."""
        return None

    @abstractmethod
    def describe(self, transform: Any) -> Step | None:
        """Return one of its own transforms as a Step, or None if restoring that would not give the same transform."""

    @abstractmethod
    def restore(self, step: Step) -> Callable[..., Any]:
        """Make the transform that a Step describes. The Step may come from a manifest, so its name is not trusted."""

    def takes_annotations(self, call: Any) -> bool:
        """Tell whether a callable follows the library's convention of taking masks and boxes beside the image."""
        return False

    def same_result(self, stored: Step, step: Step, on_pil: bool) -> bool:
        """Tell whether `step` gives what the library's `stored` step gave. `on_pil`: they are given PIL images."""
        return stored == step


_ADAPTERS: dict[str, Adapter] = {}


def register_adapter(adapter: Adapter) -> None:
    """Add a library's adapter."""
    if adapter.library in _ADAPTERS:
        raise ValueError(f"The library {adapter.library!r} has an adapter already.")
    _ADAPTERS[adapter.library] = adapter


def adapter_of(step: Step) -> Adapter:
    """Return the adapter of a step's library."""
    if step.api not in _ADAPTERS:
        raise CacheError(
            f"The step {step.name!r} is from {step.api!r}, a library that this release of cachecomp does not know. "
            "Upgrade cachecomp, or build the cache again."
        )
    return _ADAPTERS[step.api]


def adapters_owning(value: Any) -> list[Adapter]:
    """Return the adapters of the library that defines the value's class."""
    return [adapter for adapter in _ADAPTERS.values() if adapter.owns(value)]


def call_takes_annotations(call: Any) -> bool:
    """Tell whether a callable is to be given masks and boxes beside the image."""
    return any(adapter.takes_annotations(call) for adapter in _ADAPTERS.values())


def step_takes_annotations(step: Step) -> bool:
    """Tell the same of a Step, without restoring it."""
    if step.is_user:
        return call_takes_annotations(step.call)
    return adapter_of(step).steps_take_annotations
