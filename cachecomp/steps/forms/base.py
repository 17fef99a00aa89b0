"""The batched form of a step: when it applies, what it draws, and what it asks of the kernels."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from cachecomp.kernels.ops import Floats, Ints
from cachecomp.steps.sketch import Each, Pair, Sketch
from cachecomp.steps.state import NoForm, State, require
from cachecomp.steps.step import Step

Treatment = Literal["fused", "batched", "per sample"]
_FORMS: dict[str, type["Form"]] = {}


class Form:
    """A subclass is the form of the torchvision class of the same name."""

    treatment: ClassVar[Treatment] = "batched"
    takes_arrays: ClassVar[bool] = False
    draws = 0  # How many random numbers each sample needs.

    def __init_subclass__(cls) -> None:
        _FORMS[cls.__name__] = cls

    def __init__(self, step: Step, state: State) -> None:
        self.args, self.v1 = step.args, step.api == "v1"
        require(state.kind != "pixels" or self.takes_arrays)
        if self.v1 and state.kind == "Image":
            state.kind = "tensor"
        self.prepare(state)
        self.rows = slice(state.rows, state.rows + self.draws)
        state.rows += self.draws

    def prepare(self, state: State) -> None:
        """Advance `state` past the step, or raise NoForm."""

    def draw(self, numbers: Floats, size: Pair) -> dict[str, Each]:
        """Turn (draws, n) uniform numbers into each sample's parameters, with torchvision's distributions."""
        return {}

    def lower(self, sketch: Sketch, *args: Any, **parameters: Any) -> None:
        """Add the step, with the parameters that were drawn, to the sketch."""

    def apply(self, sketch: Sketch, numbers: Floats) -> None:
        self.lower(sketch, **self.draw(numbers[self.rows], sketch.size))


class Sometimes(Form):
    """A step whose only draw is whether it applies."""

    draws = 1

    def draw(self, numbers: Floats, size: Pair) -> dict[str, Each]:
        return {"chosen": numbers[0] < self.args["p"]}


def form_of(step: Step, state: State) -> Form:
    if step.api == "user" or step.name not in _FORMS:
        raise NoForm
    return _FORMS[step.name](step, state)


def between(numbers: Floats, bounds: Sequence[Each]) -> Floats:
    result: Floats = bounds[0] + numbers * (bounds[1] - bounds[0])
    return result


def below(numbers: Floats, limit: Each) -> Ints:
    """Integers from 0 up to, but not including, `limit`."""
    result: Ints = (numbers * limit).astype(np.int64)
    return result


def bounds(given: Any) -> tuple[float, float]:
    """A range that torch would draw from."""
    require(isinstance(given, list | tuple) and len(given) == 2 and given[0] <= given[1])
    return float(given[0]), float(given[1])


def sides(given: Any) -> tuple[int, int]:
    """A size in pixels, given as one number or two."""
    numbers = given if isinstance(given, list | tuple) else [given]
    require(len(numbers) in (1, 2) and all(isinstance(number, int) and number > 0 for number in numbers))
    return numbers[0], numbers[-1]
