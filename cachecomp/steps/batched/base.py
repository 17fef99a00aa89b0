"""The batched form of a step: when it applies, what it draws, and what it asks of the kernels."""

import pkgutil
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from cachecomp.kernels.ops import Floats, Ints
from cachecomp.steps.image_spec import ImageSpec, Unsupported, require
from cachecomp.steps.stage_builder import Pair, PerSample, StageBuilder
from cachecomp.steps.step import Step

Treatment = Literal["fused", "batched", "per sample"]


class BatchedTransform:
    """A subclass is the form of the torchvision class of the same name."""

    treatment: ClassVar[Treatment] = "batched"
    draws = 0  # How many random numbers each sample needs.

    def __init__(self, step: Step, spec: ImageSpec) -> None:
        self.args, self.v1 = step.args, step.api == "v1"
        require(spec.kind != "pixels" or step.spec.takes_arrays)
        if self.v1 and spec.kind == "Image":
            spec.kind = "tensor"
        self.prepare(spec)
        self.rows = slice(spec.rows, spec.rows + self.draws)
        spec.rows += self.draws

    def prepare(self, spec: ImageSpec) -> None:
        """Advance `state` past the step, or raise Unsupported."""

    def draw(self, numbers: Floats, size: Pair) -> dict[str, PerSample]:
        """Turn (draws, n) uniform numbers into each sample's parameters, with torchvision's distributions."""
        return {}

    def lower(self, builder: StageBuilder, *args: Any, **parameters: Any) -> None:
        """Add the step, with the parameters that were drawn, to the sketch."""

    def apply(self, builder: StageBuilder, numbers: Floats) -> None:
        self.lower(builder, **self.draw(numbers[self.rows], builder.size))


class Sometimes(BatchedTransform):
    """A step whose only draw is whether it applies."""

    draws = 1

    def draw(self, numbers: Floats, size: Pair) -> dict[str, PerSample]:
        return {"chosen": numbers[0] < self.args["p"]}


def batched_transform_of(step: Step, spec: ImageSpec) -> BatchedTransform:
    """Make the step's batched transform and advance `spec` past it, or raise Unsupported."""
    registered = step.spec.batched
    if registered is None:
        raise Unsupported
    kind = pkgutil.resolve_name(registered) if isinstance(registered, str) else registered
    batched: BatchedTransform = kind(step, spec)
    return batched


def between(numbers: Floats, bounds: Sequence[PerSample]) -> Floats:
    result: Floats = bounds[0] + numbers * (bounds[1] - bounds[0])
    return result


def below(numbers: Floats, limit: PerSample) -> Ints:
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
