"""From the user's transform objects to a flat list of Steps."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from cachecomp.steps import albumentations
from cachecomp.steps.adapter import adapters_owning
from cachecomp.steps.adapters.user import USER_ADAPTER, MissingCode, cached
from cachecomp.steps.adapters.views import views_step
from cachecomp.steps.step import Step
from cachecomp.steps.tracing.graph import operation_step
from cachecomp.steps.tracing.trace import Call, Value
from cachecomp.steps.tracing.wrappers import TracedWrapper, trace_wrapper
from cachecomp.store.nesting import Container, keys_in

Reads = list[tuple[Callable[[], Any], Any]]


def flatten(transform: Any, inputs: int = 1, keywords: Sequence[str] = (), reads: Reads | None = None) -> list[Step]:
    """Return the steps of a transform that is called with so many values, in the order in which they run.

    Containers such as Compose are opened, and so are callables that only hold and call them. What those read is added
    to `reads`. Whatever else no library's adapter can describe becomes a step of the user's own.
    """
    if transform is None:
        return []
    parts = parts_of(transform)
    if parts is not None:
        return [step for part in parts for step in flatten(part, inputs, keywords, reads)]
    for adapter in adapters_owning(transform):
        if step := adapter.describe(transform):
            return [step]
    steps = _open_wrapper(transform, inputs, keywords, [] if reads is None else reads)
    return [USER_ADAPTER.describe(transform)] if steps is None else steps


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


def is_pipeline(value: Any) -> bool:
    """Tell whether a value is known to be a transform, whatever it is called."""
    if isinstance(value, type) or not callable(value):
        return False
    if type(value) is torch.nn.Sequential:
        return any(map(is_pipeline, value))
    return is_from_library(value) or albumentations.is_transform(value) or type(value).__name__ == "Compose"


def _open_wrapper(wrapper: Any, inputs: int, keywords: Sequence[str], reads: Reads) -> list[Step] | None:
    """Give the steps that a wrapper stands for, or None if it is more than a chain of pipelines or several views."""
    if not callable(wrapper) or isinstance(wrapper, cached | MissingCode) or albumentations.is_transform(wrapper):
        return None
    traced = trace_wrapper(wrapper, inputs, keywords)
    if traced is None or any(part is wrapper for part in traced.transforms):
        return None
    opener = _Opener(traced)
    steps = opener.one_value() if inputs == 1 and not keywords else opener.several_values(inputs, tuple(keywords))
    if steps is None:
        return None
    parts = [part for step in steps for part in step.walk() if not part.is_operation and "lengths" not in part.args]
    unknown = [part for part in parts if part.is_user and not albumentations.is_transform(part.call)]
    if len(unknown) == len(parts) or (unknown and not traced.ignores_none):
        return None
    reads += [*traced.reads, *opener.reads]
    return steps


class _Opener:
    """Turns a wrapper's trace into steps."""

    def __init__(self, traced: TracedWrapper) -> None:
        self._traced = traced
        self.reads: Reads = []

    def several_values(self, count: int, keywords: tuple[str, ...]) -> list[Step] | None:
        """The steps of a wrapper that passes all its arguments through each transform, as it got them."""
        values = tuple(Value(-1, number) for number in range(count))
        steps = []
        for number, call in enumerate(self._traced.calls):
            if not isinstance(call.target, int) or (call.inputs, call.keywords) != (values, keywords):
                return None
            steps += flatten(self._traced.transforms[call.target], count, keywords, self.reads)
            values = tuple(Value(number, place) for place in range(count))
        expected = Container("dict" if keywords else "tuple", tuple(range(count)), keywords or None)
        return steps if self._traced.returned == (expected, values) else None

    def one_value(self) -> list[Step] | None:
        """The steps of a wrapper that takes one image, and gives one result or several views."""
        nesting, values = self._traced.returned
        chains = [self._chain(value) for value in values]
        if not chains or None in chains:
            return None
        branches = [chain or [] for chain in chains]
        trunk = common_start(branches)
        if not isinstance(nesting, Container):
            return self._steps(trunk)
        branches = [branch[len(trunk) :] for branch in branches]
        numbers = [number for branch in branches for number in branch]
        if len(set(numbers)) < len(numbers) or keys_in(nesting) != list(range(len(branches))):
            return None  # Some views share a random step that the others lack.
        views = [self._steps(branch) for branch in branches]
        if not all(any(not step.is_operation for step in view) for view in views):
            return None
        if any(view[0].args.get("inplace") for view in views):
            return None  # It changes the image for the other views too.
        # What all views begin with is done once, and so can be stored.
        shared = common_start(views, lambda step: step.is_deterministic)
        return [*self._steps(trunk), *shared, views_step([view[len(shared) :] for view in views], nesting)]

    def _chain(self, value: Value) -> list[int] | None:
        """The numbers of the calls that lead from the argument to a value, if each takes one value."""
        numbers: list[int] = []
        while value.call >= 0:
            call = self._traced.calls[value.call]
            if len(call.inputs) > 1 or (call.keywords and not self._takes_image(call)):
                return None
            numbers.insert(0, value.call)
            (value,) = call.inputs
        return numbers

    def _takes_image(self, call: Call) -> bool:
        """Whether it is a call of Albumentations by keyword, which as a step is called with the image alone."""
        transform = self._traced.transforms[call.target] if isinstance(call.target, int) else None
        return call.keywords == ("image",) and albumentations.is_transform(transform)

    def _steps(self, numbers: Sequence[int]) -> list[Step]:
        steps = []
        for target in (self._traced.calls[number].target for number in numbers):
            if isinstance(target, int):
                steps += flatten(self._traced.transforms[target], reads=self.reads)
            else:
                steps.append(operation_step(target))
        return steps


def common_start(
    sequences: Sequence[Sequence[Any]], is_allowed: Callable[[Any], bool] = lambda item: True
) -> list[Any]:
    """The leading items that are equal in all sequences, up to the first that is not allowed."""
    common = []
    for items in zip(*sequences, strict=False):
        if any(item != items[0] for item in items) or not is_allowed(items[0]):
            break
        common.append(items[0])
    return common
