"""The base class of batched transforms, and helpers for their arguments and random parameters."""

import functools
import pkgutil
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from cachecomp.kernels.ops import Floats, Ints
from cachecomp.steps.adapters.torchvision import V1
from cachecomp.steps.image_spec import ImageSpec, Unsupported, require
from cachecomp.steps.stage_builder import Pair, PerSample, StageBuilder
from cachecomp.steps.step import Step

Treatment = Literal["fused", "batched", "per sample"]
_import_class = functools.cache(pkgutil.resolve_name)


class BatchedTransform:
    """Runs one step on many images at once, by telling the kernels what to do.

    A subclass overrides up to three methods. `prepare` runs once. `draw` and `lower` run for each group of samples, on
    any thread, and so must not change the object. `StepSpec.batched` ties the class to a step.
    """

    treatment: ClassVar[Treatment] = "batched"  # Or "fused", if it needs no pass of its own.
    draws = 0  # How many random numbers each sample needs.

    def __init__(self, step: Step, spec: ImageSpec) -> None:
        self.args = step.args
        self.v1 = step.api == V1  # torchvision's two APIs differ in details.
        require(spec.kind != "pixels" or step.spec.takes_arrays)
        if self.v1 and spec.kind == "Image":  # v1 returns plain tensors.
            spec.kind = "tensor"
        self.prepare(spec)
        self.rows = slice(spec.draws, spec.draws + self.draws)
        spec.draws += self.draws

    def prepare(self, spec: ImageSpec) -> None:
        """Check the arguments against the image, and advance `spec` past the step; or raise Unsupported."""

    def draw(self, numbers: Floats, size: Pair) -> dict[str, PerSample]:
        """Turn (draws, n) uniform numbers into each sample's parameters, with torchvision's distributions."""
        return {}

    def lower(self, builder: StageBuilder, *args: Any, **parameters: Any) -> None:
        """Add the step's work to the builder. The parameters that `draw` returned come as keywords."""

    def apply(self, builder: StageBuilder, numbers: Floats) -> None:
        """Draw the parameters from this step's rows of the pipeline's random numbers, and lower the step."""
        self.lower(builder, **self.draw(numbers[self.rows], builder.size))


class AppliedByChance(BatchedTransform):
    """A step whose only draw is whether it applies."""

    draws = 1

    def draw(self, numbers: Floats, size: Pair) -> dict[str, PerSample]:
        return {"chosen": numbers[0] < self.args["p"]}


def batched_transform_of(step: Step, spec: ImageSpec) -> BatchedTransform:
    """Make the step's batched transform and advance `spec` past it, or raise Unsupported."""
    registered = step.spec.batched
    if registered is None:
        raise Unsupported
    kind = _import_class(registered) if isinstance(registered, str) else registered
    batched: BatchedTransform = kind(step, spec)
    return batched


def between(numbers: Floats, bounds: Sequence[PerSample]) -> Floats:
    """Map uniform numbers to a range."""
    result: Floats = bounds[0] + numbers * (bounds[1] - bounds[0])
    return result


def below(numbers: Floats, limit: PerSample) -> Ints:
    """Map uniform numbers to the integers from 0 up to, but not including, `limit`."""
    result: Ints = (numbers * limit).astype(np.int64)
    return result


def bounds(given: Any) -> tuple[float, float]:
    """Read an argument that is a range, or raise Unsupported."""
    require(isinstance(given, list | tuple) and len(given) == 2 and given[0] <= given[1])
    return float(given[0]), float(given[1])


def sides(given: Any) -> tuple[int, int]:
    """Read an argument that is a size in pixels, as one number or two, or raise Unsupported."""
    numbers = given if isinstance(given, list | tuple) else [given]
    require(len(numbers) in (1, 2) and all(isinstance(number, int) and number > 0 for number in numbers))
    return numbers[0], numbers[-1]
