"""The step that makes several views of one image, each with steps of its own."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from cachecomp.errors import CacheError
from cachecomp.steps.adapter import Adapter, adapter_of, register_adapter
from cachecomp.steps.registry import StepSpec, register_step
from cachecomp.steps.step import Step
from cachecomp.store.nesting import Container, keys_in, nest

LIBRARY = "cachecomp"


def views_step(branches: Sequence[Sequence[Step]], nesting: Container) -> Step:
    """Describe views. The keys in `nesting` are the numbers of the branches."""
    steps = [step for branch in branches for step in branch]
    lengths = [len(branch) for branch in branches]
    places = msgspec.json.decode(msgspec.json.encode(nesting))
    return Step("Views", LIBRARY, {"transforms": steps, "lengths": lengths, "nesting": places})


def is_views(step: Step) -> bool:
    """Tell whether `views_step` made a step."""
    return (step.api, step.name) == (LIBRARY, "Views")


def branches_of(step: Step) -> tuple[list[tuple[Step, ...]], Container]:
    """The inverse of `views_step`."""
    try:
        steps = iter(step.args["transforms"])
        branches = [tuple(itertools.islice(steps, length)) for length in step.args["lengths"]]
        nesting = msgspec.convert(step.args["nesting"], Container)
        if keys_in(nesting) != list(range(len(branches))):
            raise ValueError("its nesting does not hold each view once")
    except (KeyError, TypeError, ValueError) as error:
        raise CacheError(f"The manifest holds malformed views ({error!r}). Build the cache again.") from None
    return branches, nesting


class Views:
    """Makes the views of one sample."""

    def __init__(self, step: Step) -> None:
        self.step = step
        branches, self._nesting = branches_of(step)
        self._branches = [[adapter_of(part).restore(part) for part in branch] for branch in branches]

    def __call__(self, image: Any) -> Any:
        views = []
        for calls in self._branches:
            view = image.clone() if hasattr(image, "clone") else copy.deepcopy(image)  # A step may work in place.
            for call in calls:
                view = call(view)
            views.append(view)
        return nest(self._nesting, views)


class ViewsAdapter(Adapter):
    """The adapter for `Views`."""

    library = LIBRARY

    def owns(self, value: Any) -> bool:
        return type(value) is Views

    def describe(self, transform: Any) -> Step:
        step: Step = transform.step
        return step

    def restore(self, step: Step) -> Callable[..., Any]:
        return Views(step)


register_adapter(ViewsAdapter())
register_step(LIBRARY, "Views", StepSpec(multiplies=True))
