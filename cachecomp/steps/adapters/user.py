"""The adapter for the user's own callables, and for whatever else no library's adapter can describe."""

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cachecomp.errors import CacheError
from cachecomp.steps import albumentations, serving
from cachecomp.steps.adapter import Adapter, register_adapter
from cachecomp.steps.registry import USER, StepSpec, register_step
from cachecomp.steps.step import Step


@dataclass(frozen=True)
class cached:
    """Declares a step of your own deterministic, so that its result may be stored."""

    step: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.step):
            raise TypeError(f"cached() takes a function or a transform, not {self.step!r}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.step(*args, **kwargs)

    def __get__(self, dataset: Any, owner: type | None = None) -> Any:
        """In a class, it is a loading method whose results a cache can answer."""
        function = serving.method_within(self)
        if function is None or dataset is None:
            return self
        return types.MethodType(serving.served(function), dataset)


@dataclass(frozen=True)
class MissingCode:
    """Stands in `cache.transform` for a step of the user's own whose code the cache does not have."""

    step: Step

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise _no_code(self.step)


class UserAdapter(Adapter):
    """Keeps a callable as it is. A cached one is also described by a fingerprint of its code."""

    library = USER

    def owns(self, value: Any) -> bool:
        """No class is its own: it takes what the other adapters leave."""
        return False

    def describe(self, transform: Any) -> Step:
        if isinstance(transform, MissingCode):
            return transform.step
        if isinstance(transform, cached):
            from cachecomp.steps.fingerprint import fingerprint  # Imports torch.

            args = {"cached": True, "code": fingerprint(transform.step)}
            return Step(_name_of(transform.step), USER, args, transform.step)
        if not callable(transform):
            raise TypeError(f"A transform must be callable, but {transform!r} is not. Put a list of steps in Compose.")
        return Step(_name_of(transform), USER, call=transform)

    def restore(self, step: Step) -> Callable[..., Any]:
        if step.call is None:
            raise _no_code(step)
        if albumentations.is_transform(step.call):
            return albumentations.AcceptingPositional(step.call)
        return step.call

    def same_result(self, stored: Step, step: Step, on_pil: bool) -> bool:
        return stored == step or (stored.call is not None and stored.call is step.call)


def _name_of(call: Any) -> str:
    if isinstance(call, functools.partial):
        return _name_of(call.func)
    return str(getattr(call, "__name__", type(call).__name__))


def _no_code(step: Step) -> CacheError:
    return CacheError(f"A cache holds no code, so {step} cannot be called. Open it with `transform=`.")


USER_ADAPTER = UserAdapter()
register_adapter(USER_ADAPTER)
# A step that the user names so is most likely given an image. The guess decides only the order of the stored axes.
for _name in ("ToTensor", "ToImage", "ToPILImage"):
    register_step(USER, _name, StepSpec(takes_arrays=True))
