"""The adapter for the user's own callables, and for whatever else no library's adapter can describe."""

import functools
import numbers
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cachecomp.errors import CacheError
from cachecomp.steps import albumentations, serving
from cachecomp.steps.adapter import Adapter, register_adapter
from cachecomp.steps.registry import USER, StepSpec, register_step
from cachecomp.steps.step import Batching, Step

if TYPE_CHECKING:
    import torch

_BATCH_SIZE = 64  # Where only a device is given.


@dataclass(frozen=True)
class cached:
    """Declares a step of your own deterministic, so that its result may be stored.

    With a `batch_size` or a `device`, the step is given stacked samples, without gradients: a frozen model's features.
    """

    step: Callable[..., Any]
    batch_size: int | None = None
    device: "str | torch.device | None" = None

    def __post_init__(self) -> None:
        if not callable(self.step):
            raise TypeError(f"cached() takes a function or a transform, not {self.step!r}")
        if self.batch_size is not None and (not isinstance(self.batch_size, numbers.Integral) or self.batch_size < 1):
            raise ValueError(f"batch_size must be a positive integer, not {self.batch_size!r}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        batching = _batching(self)
        if batching is None:
            return self.step(*args, **kwargs)
        from cachecomp.steps.batching import BatchRunner, model_of  # Imports torch.

        # For one sample, a model runs where it is. Copying it to the device would take longer.
        return BatchRunner(self.step, batching.device if model_of(self.step) is None else None)(*args, **kwargs)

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
            if batching := _batching(transform):
                args["batched"] = True
            return Step(_name_of(transform.step), USER, args, transform.step, batching)
        if not callable(transform):
            raise TypeError(f"A transform must be callable, but {transform!r} is not. Put a list of steps in Compose.")
        return Step(_name_of(transform), USER, call=transform)

    def restore(self, step: Step) -> Callable[..., Any]:
        if step.call is None:
            raise _no_code(step)
        if step.batching:
            return declared(step)
        if albumentations.is_transform(step.call):
            return albumentations.AcceptingPositional(step.call)
        return step.call

    def same_result(self, stored: Step, step: Step, on_pil: bool) -> bool:
        is_called_alike = stored.args.get("batched") == step.args.get("batched")
        return stored == step or (is_called_alike and stored.call is not None and stored.call is step.call)


def declared(step: Step) -> cached:
    """Return the `cached` that a Step with its code describes."""
    assert step.call is not None
    return cached(step.call, *step.batching or ())


def cached_in(call: Any) -> str | None:
    """Name a `cached()` step that a callable holds. A dataset's `@cached` method is none."""
    from cachecomp.steps.randomness.holdings import Holdings  # Imports torch.

    for value in Holdings([call], by_name=True).objects:
        if isinstance(value, cached) and serving.method_within(value) is None:
            return _name_of(value.step)
    return None


def _batching(step: cached) -> Batching | None:
    if step.batch_size is None and step.device is None:
        return None
    device = f"cuda:{step.device}" if isinstance(step.device, int) else step.device
    return Batching(int(step.batch_size or _BATCH_SIZE), None if device is None else str(device))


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
