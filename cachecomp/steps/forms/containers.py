"""Steps that hold other steps. Those run on every sample, and leave the ones that were not chosen as they are."""

import copy

import numpy as np

from cachecomp.kernels.ops import Floats
from cachecomp.steps.forms.base import Form, form_of
from cachecomp.steps.sketch import Each, Pair, Sketch
from cachecomp.steps.state import State, require
from cachecomp.steps.step import Step


class Compose(Form):
    def prepare(self, state: State) -> None:
        self.forms = [form_of(step, state) for step in self.args["transforms"]]

    def apply(self, sketch: Sketch, numbers: Floats) -> None:
        for form in self.forms:
            form.apply(sketch, numbers)


class _Branches(Form):
    """Each sample takes one of several lists of steps."""

    draws = 1

    def prepare_branches(self, state: State, branches: list[list[Step]], weights: list[float]) -> None:
        require(len(weights) == len(branches) and min(weights, default=-1) >= 0 and sum(weights) > 0)
        self.limits = np.cumsum(weights)[:-1] / sum(weights)
        self.branches: list[list[Form]] = []
        before, sizes, kinds = copy.copy(state), set(), set()
        for steps in branches:
            state.size, state.kind = before.size, before.kind
            self.branches.append([form_of(step, state) for step in steps])
            sizes.add(state.size)
            kinds.add(state.kind)
            # One table serves every sample, so no branch may convert.
            require(state.is_tensor == before.is_tensor and state.values.dtype == before.values.dtype)
            require(state.values[:, : before.values.shape[1]].equal(before.values))
        state.size = sizes.pop() if len(sizes) == 1 else None
        state.kind = kinds.pop() if len(kinds) == 1 else "tensor"

    def draw(self, numbers: Floats, size: Pair) -> dict[str, Each]:
        return {"branch": self.limits.searchsorted(numbers[0], side="right")}

    def apply(self, sketch: Sketch, numbers: Floats) -> None:
        branch, outer = self.draw(numbers[self.rows], sketch.size)["branch"], sketch.active
        for index, forms in enumerate(self.branches):
            if forms:
                sketch.active = sketch.among_active(branch == index)
                for form in forms:
                    form.apply(sketch, numbers)
                sketch.active = outer


class RandomApply(_Branches):
    def prepare(self, state: State) -> None:
        self.prepare_branches(state, [self.args["transforms"], []], [self.args["p"], 1 - self.args["p"]])


class RandomChoice(_Branches):
    def prepare(self, state: State) -> None:
        branches = [[step] for step in self.args["transforms"]]
        self.prepare_branches(state, branches, [1] * len(branches) if self.args["p"] is None else self.args["p"])
