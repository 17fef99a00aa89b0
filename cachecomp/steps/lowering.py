"""From live steps to stages: plain data that says what to do to each sample, whichever device then does it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from cachecomp.kernels.ops import Conversion, CropResize, Erase, Floats, Ints, Stage
from cachecomp.steps.batched import BatchedTransform, Treatment, batched_transform_of
from cachecomp.steps.counter_rng import CounterRng
from cachecomp.steps.image_spec import ImageSpec, Unsupported
from cachecomp.steps.stage_builder import Patch, Shape, StageBuilder, columns
from cachecomp.steps.step import Step
from cachecomp.store.leaf import Leaf, is_planar_image

MOST_CHANNELS = 4  # That the kernels take.


@dataclass(slots=True)
class Lowered:
    """The work for some samples: `stages` in uint8, then one pass of `view` and `conversion`, then `erases`."""

    stages: list[tuple[Stage, Shape]]  # Each with the shape of its result.
    view: CropResize | None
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
            self.batched, self.states = _take(
                steps[:most] if plain and channels <= MOST_CHANNELS else [],
                ImageSpec(leaf.kind, channels, self._stored_size, exact),
            )
            spec = self.states[-1]
            if spec.rows:
                break
        self.channels, self.size, self._rows, self._exact = spec.channels, spec.size, spec.rows, spec.exact
        self.random = spec.rows > 0
        self.leaf = Leaf(spec.kind, _name(spec.values.dtype)) if self.batched else leaf
        self.dtype = dtype if dtype and spec.is_float and len(self.batched) == len(steps) else spec.values.dtype
        self._values = _as_array(spec.values.to(self.dtype))
        self.conversion = self._conversion(spec) if spec.is_float else None

    def lower(self, shapes: Ints, draws: CounterRng) -> Lowered:
        """`shapes` is (n, 3), those of the stored images."""
        builder = self._sketch(shapes, draws.uniform(self._rows))
        erases = [self._erase(patch, builder.count) for patch in builder.patches]
        size = self.size or builder.size
        return Lowered(builder.stages, builder.take_view(), self.conversion, erases, (self.channels, size[0], size[1]))

    def resizes_in_last_pass(self) -> bool:
        """Whether the pass that converts the images also resizes them. That depends on no sample."""
        try:
            return self._sketch(np.empty((0, 3), np.int64), np.empty((self._rows, 0))).resizes
        except Exception:  # The steps refuse every sample, and will say so when they get one.
            return False

    def _sketch(self, shapes: Ints, numbers: Floats) -> StageBuilder:
        height, width = self._stored_size or (shapes[:, 1], shapes[:, 2])
        builder = StageBuilder(len(shapes), (self._stored_channels, height, width), self._exact)
        for batched_step in self.batched:
            batched_step.apply(builder, numbers)
        return builder

    def _erase(self, patch: Patch, count: int) -> Erase:
        (top, left), (bottom, right) = patch.starts, patch.stops
        box = columns(count, np.int64, top, left, bottom - top, right - left)
        return Erase(box, self._values[:, patch.values].copy(), columns(count, np.int64, patch.keys).ravel())

    def _conversion(self, spec: ImageSpec) -> Conversion:
        mean, std = (torch.as_tensor(v, device="cpu").float().expand(spec.channels) for v in spec.normalized)
        table, wide = self._values[:, :256].copy(), _as_array(spec.values[:, :256].float())
        dtype = cast(Any, _name(self.dtype))
        return Conversion(table, dtype, wide, spec.scale is None, spec.scale or 1.0, _as_array(mean), _as_array(std))


def treatments(steps: Sequence[Step], leaf: Leaf, channels: int) -> list[Treatment]:
    """How each live step would run. Once one runs per sample, so do all after it."""
    taken = [batched_step.treatment for batched_step in Lowering(steps, leaf, channels, None).batched]
    return [taken[index] if index < len(taken) else "per sample" for index in range(len(steps))]


def _take(steps: Sequence[Step], spec: ImageSpec) -> tuple[list[BatchedTransform], list[ImageSpec]]:
    """The forms of the leading steps, and the states before, between and after them."""
    batched, states = [], [spec]
    for step in steps:
        after = copy.copy(states[-1])
        try:
            batched.append(batched_transform_of(step, after))
        except Unsupported:
            break
        states.append(after)
    return batched, states


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _as_array(values: torch.Tensor) -> NDArray[Any]:
    """numba has no halves, so they travel as their bits."""
    return (values.view(torch.uint16) if values.element_size() == 2 else values).numpy().copy()
