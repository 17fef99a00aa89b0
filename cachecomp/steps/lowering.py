"""From live steps to stages: plain data that says what to do to each sample, whichever device then does it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from cachecomp.kernels.ops import Conversion, Erase, Floats, Ints, Stage, View
from cachecomp.steps.draws import Draws
from cachecomp.steps.forms import Form, Treatment, form_of
from cachecomp.steps.sketch import Patch, Shape, Sketch, columns
from cachecomp.steps.state import NoForm, State
from cachecomp.steps.step import Step
from cachecomp.store.leaf import Leaf, is_planar_image

MOST_CHANNELS = 4  # That the kernels take.


@dataclass(slots=True)
class Lowered:
    """The work for some samples: `stages` in uint8, then one pass of `view` and `conversion`, then `erases`."""

    stages: list[tuple[Stage, Shape]]  # Each with the shape of its result.
    view: View | None
    conversion: Conversion | None
    erases: list[Erase]
    shape: Shape  # Of the finished images. Height and width are ints, or arrays where they may vary.


class Lowering:
    """The longest run of leading steps that has batched forms, for stored images of one kind."""

    def __init__(
        self,
        steps: Sequence[Step],
        leaf: Leaf,
        channels: int,
        size: tuple[int, int] | None,
        dtype: torch.dtype | None = None,
        most: int | None = None,
    ) -> None:
        """`dtype` replaces that of a floating result, if every step is taken. No more than `most` steps are."""
        self.steps = steps
        self._stored_size = size and (int(size[0]), int(size[1]))
        self._stored_channels = channels = int(channels)
        plain = is_planar_image(leaf, (channels, None, None))
        for exact in (False, True):
            self.forms, self.states = _take(
                steps[:most] if plain and channels <= MOST_CHANNELS else [],
                State(leaf.kind, channels, self._stored_size, exact),
            )
            state = self.states[-1]
            if state.rows:
                break
        self.channels, self.size, self._rows, self._exact = state.channels, state.size, state.rows, state.exact
        self.random = state.rows > 0
        self.leaf = Leaf(state.kind, _name(state.values.dtype)) if self.forms else leaf
        self.dtype = dtype if dtype and state.is_float and len(self.forms) == len(steps) else state.values.dtype
        self._values = _as_array(state.values.to(self.dtype))
        self.conversion = self._conversion(state) if state.is_float else None

    def lower(self, shapes: Ints, draws: Draws) -> Lowered:
        """`shapes` is (n, 3), those of the stored images."""
        sketch = self._sketch(shapes, draws.uniform(self._rows))
        erases = [self._erase(patch, sketch.count) for patch in sketch.patches]
        size = self.size or sketch.size
        return Lowered(sketch.stages, sketch.take_view(), self.conversion, erases, (self.channels, size[0], size[1]))

    def resizes_in_last_pass(self) -> bool:
        """Whether the pass that converts the images also resizes them. That depends on no sample."""
        try:
            return self._sketch(np.empty((0, 3), np.int64), np.empty((self._rows, 0))).resizes
        except Exception:  # The steps refuse every sample, and will say so when they get one.
            return False

    def _sketch(self, shapes: Ints, numbers: Floats) -> Sketch:
        height, width = self._stored_size or (shapes[:, 1], shapes[:, 2])
        sketch = Sketch(len(shapes), (self._stored_channels, height, width), self._exact)
        for form in self.forms:
            form.apply(sketch, numbers)
        return sketch

    def _erase(self, patch: Patch, count: int) -> Erase:
        (top, left), (bottom, right) = patch.starts, patch.stops
        box = columns(count, np.int64, top, left, bottom - top, right - left)
        return Erase(box, self._values[:, patch.values].copy(), columns(count, np.int64, patch.keys).ravel())

    def _conversion(self, state: State) -> Conversion:
        mean, std = (torch.as_tensor(v, device="cpu").float().expand(state.channels) for v in state.normalized)
        table, wide = self._values[:, :256].copy(), _as_array(state.values[:, :256].float())
        dtype = cast(Any, _name(self.dtype))
        return Conversion(table, dtype, wide, state.scale is None, state.scale or 1.0, _as_array(mean), _as_array(std))


def treatments(steps: Sequence[Step], leaf: Leaf, channels: int) -> list[Treatment]:
    """How each live step would run. Once one runs per sample, so do all after it."""
    taken = [form.treatment for form in Lowering(steps, leaf, channels, None).forms]
    return [taken[index] if index < len(taken) else "per sample" for index in range(len(steps))]


def _take(steps: Sequence[Step], state: State) -> tuple[list[Form], list[State]]:
    """The forms of the leading steps, and the states before, between and after them."""
    forms, states = [], [state]
    for step in steps:
        after = copy.copy(states[-1])
        try:
            forms.append(form_of(step, after))
        except NoForm:
            break
        states.append(after)
    return forms, states


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _as_array(values: torch.Tensor) -> NDArray[Any]:
    """numba has no halves, so they travel as their bits."""
    return (values.view(torch.uint16) if values.element_size() == 2 else values).numpy().copy()
