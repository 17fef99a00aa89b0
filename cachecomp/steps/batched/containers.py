"""Steps that hold other steps. Those run on every sample, and leave the ones that were not chosen as they are."""

import copy

import numpy as np

from cachecomp.kernels.ops import Floats
from cachecomp.steps.batched.base import BatchedTransform, batched_transform_of
from cachecomp.steps.image_spec import ImageSpec, require
from cachecomp.steps.stage_builder import Pair, PerSample, StageBuilder
from cachecomp.steps.step import Step


class Compose(BatchedTransform):
    """Runs its steps in turn. It occurs only inside another container, since `flatten` opens the rest."""

    def prepare(self, spec: ImageSpec) -> None:
        self.batched = [batched_transform_of(step, spec) for step in self.args["transforms"]]

    def apply(self, builder: StageBuilder, numbers: Floats) -> None:
        for batched_step in self.batched:
            batched_step.apply(builder, numbers)


class _Branches(BatchedTransform):
    """Sends each sample through one of several lists of steps."""

    draws = 1

    def prepare_branches(self, spec: ImageSpec, branches: list[list[Step]], weights: list[float]) -> None:
        """Prepare each branch from the same image, and leave in `spec` what is true after all of them."""
        require(len(weights) == len(branches) and min(weights, default=-1) >= 0 and sum(weights) > 0)
        self.limits = np.cumsum(weights)[:-1] / sum(weights)
        self.branches: list[list[BatchedTransform]] = []
        before = copy.copy(spec)
        sizes, kinds = set(), set()
        for steps in branches:
            spec.size, spec.kind = before.size, before.kind
            self.branches.append([batched_transform_of(step, spec) for step in steps])
            sizes.add(spec.size)
            kinds.add(spec.kind)
            # One table serves every sample, so no branch may convert.
            require(spec.is_tensor == before.is_tensor and spec.values.dtype == before.values.dtype)
            require(spec.values[:, : before.values.shape[1]].equal(before.values))
        spec.size = sizes.pop() if len(sizes) == 1 else None
        spec.kind = kinds.pop() if len(kinds) == 1 else "tensor"

    def draw(self, numbers: Floats, size: Pair) -> dict[str, PerSample]:
        return {"branch": self.limits.searchsorted(numbers[0], side="right")}

    def apply(self, builder: StageBuilder, numbers: Floats) -> None:
        branch = self.draw(numbers[self.rows], builder.size)["branch"]
        outer = builder.active
        for index, batched in enumerate(self.branches):
            if batched:
                builder.active = builder.among_active(branch == index)
                for batched_step in batched:
                    batched_step.apply(builder, numbers)
                builder.active = outer


class RandomApply(_Branches):
    """Runs all its steps with the chance `p`, or else none."""

    def prepare(self, spec: ImageSpec) -> None:
        self.prepare_branches(spec, [self.args["transforms"], []], [self.args["p"], 1 - self.args["p"]])


class RandomChoice(_Branches):
    """Runs one of its steps."""

    def prepare(self, spec: ImageSpec) -> None:
        branches = [[step] for step in self.args["transforms"]]
        weights = [1] * len(branches) if self.args["p"] is None else self.args["p"]
        self.prepare_branches(spec, branches, weights)
