"""From a Step back to something that can be called."""

from collections.abc import Callable
from typing import Any

from cachecomp.steps.adapter import adapter_of
from cachecomp.steps.step import Step


def restore(step: Step) -> Callable[..., Any]:
    """Return the transform that a Step describes. This imports the step's library."""
    return adapter_of(step).restore(step)
