"""From live steps to stages: plain data that says what to do to each sample, whichever device then does it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from cachecomp.kernels.ops import Conversion, CropResize, Erase, Floats, Ints, Stage
from cachecomp.steps.batched import BatchedTransform, batched_transform_of
from cachecomp.steps.counter_rng import CounterRng
from cachecomp.steps.image_spec import ImageSpec, Unsupported
from cachecomp.steps.stage_builder import Patch, Shape, StageBuilder, columns
from cachecomp.steps.step import Step
from cachecomp.store.leaf import Leaf, is_planar_image

MOST_CHANNELS = 4  # That the kernels take.


@dataclass(slots=True)
class Lowered:
    """The work for some samples: `stages` in uint8, then one pass of `crop_resize` and `conversion`, then `erases`."""

    stages: list[tuple[Stage, Shape]]  # Each with the shape of its result.
    crop_resize: CropResize | None
    conversion: Conversion | None
    erases: list[Erase]
    shape: Shape  # Of the finished images. Height and width are ints, or arrays where they may vary.


class Lowering:
    """The longest run of leading steps that have batched transforms, for stored images of one kind.

    It is made once for a pipeline; `lower` then turns each batch's random numbers into work for the kernels.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        leaf: Leaf,
        channels: int,
        size: tuple[int, int] | None,
        dtype: torch.dtype | None = None,
        channels_last: bool = False,
        limit: int | None = None,
    ) -> None:
        """Take no more than `limit` steps. `size` is None if the stored sizes differ.

        `dtype` and `channels_last` apply only if every step is taken, or a later step would be given other values.
        """
        self.steps = steps
        self._stored_size = (int(size[0]), int(size[1])) if size else None
        self._stored_channels = channels = int(channels)
        candidates = steps[:limit] if is_planar_image(leaf, (channels, None, None)) else []
        # `specs` describes the image before, between and after the batched steps.
        self.batched, self.specs = _take(candidates, ImageSpec(leaf.kind, channels, self._stored_size, exact=False))
        self.random = self.specs[-1].draws > 0
        if not self.random:  # Then every bit must be torchvision's, which not every kernel can promise.
            self.batched, self.specs = _take(candidates, ImageSpec(leaf.kind, channels, self._stored_size, exact=True))
        self._result = result = self.specs[-1]
        self.channels = result.channels
        self.size = result.size
        self.leaf = Leaf(result.kind, _name(result.values.dtype)) if self.batched else leaf
        is_complete = len(self.batched) == len(steps)
        self.dtype = dtype if dtype and is_complete and result.is_float else result.values.dtype
        self.channels_last = channels_last and is_complete and channels <= MOST_CHANNELS
        self._values = _as_array(result.values.to(self.dtype))
        self.conversion = self._conversion(result) if result.is_float else None

    def lower(self, shapes: Ints, draws: CounterRng) -> Lowered:
        """Draw each sample's parameters, and return the work. `shapes` is (n, 3), those of the stored images."""
        builder = self._build(shapes, draws.uniform(self._result.draws))
        erases = [self._erase(patch, builder.count) for patch in builder.patches]
        size = self.size or builder.size
        return Lowered(
            builder.stages, builder.take_crop_resize(), self.conversion, erases, (self.channels, size[0], size[1])
        )

    def resizes_in_last_pass(self) -> bool:
        """Whether the pass that converts the images also resizes them. That depends on no sample."""
        builder = self._build_for_no_sample()
        return builder is not None and builder.resizes

    def has_stages(self) -> bool:
        """Whether the steps take more than one pass. That depends on no sample."""
        builder = self._build_for_no_sample()
        return builder is None or bool(builder.stages)

    def _build_for_no_sample(self) -> StageBuilder | None:
        try:
            return self._build(np.empty((0, 3), np.int64), np.empty((self._result.draws, 0)))
        except Exception:  # The steps refuse every sample, and will say so when they get one.
            return None

    def _build(self, shapes: Ints, numbers: Floats) -> StageBuilder:
        height, width = self._stored_size or (shapes[:, 1], shapes[:, 2])
        builder = StageBuilder(len(shapes), (self._stored_channels, height, width), self._result.exact)
        for batched_step in self.batched:
            batched_step.apply(builder, numbers)
        return builder

    def _erase(self, patch: Patch, count: int) -> Erase:
        (top, left), (bottom, right) = patch.starts, patch.stops
        box = columns(count, np.int64, top, left, bottom - top, right - left)
        return Erase(box, self._values[:, patch.values].copy(), columns(count, np.int64, patch.keys).ravel())

    def _conversion(self, spec: ImageSpec) -> Conversion:
        """The tables and constants by which the last pass turns uint8 values into floats."""
        mean, std = (torch.as_tensor(given, device="cpu").float().expand(spec.channels) for given in spec.normalized)
        table = self._values[:, :256].copy()
        wide = _as_array(spec.values[:, :256].float())
        dtype = cast(Any, _name(self.dtype))
        return Conversion(table, dtype, wide, spec.scale is None, spec.scale or 1.0, _as_array(mean), _as_array(std))


def _take(steps: Sequence[Step], spec: ImageSpec) -> tuple[list[BatchedTransform], list[ImageSpec]]:
    """The batched transforms of the leading steps that have one, and the specs before, between and after them."""
    batched, specs = [], [spec]
    for step in steps:
        after = copy.copy(specs[-1])
        try:
            batched.append(batched_transform_of(step, after))
        except Unsupported:
            break
        specs.append(after)
    return batched, specs


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _as_array(values: torch.Tensor) -> NDArray[Any]:
    """Copy a tensor to numpy. numba has no 16-bit floats, so those are passed as their bits."""
    return (values.view(torch.uint16) if values.element_size() == 2 else values).numpy().copy()
