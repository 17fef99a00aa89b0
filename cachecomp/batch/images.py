"""Runs the live steps of an image field on the CPU, for many samples at once."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cachecomp import tuning
from cachecomp.batch.buffers import Allocate
from cachecomp.batch.selfcheck import first_disagreement
from cachecomp.kernels.cpu.erase import erase
from cachecomp.kernels.cpu.gather import gather
from cachecomp.kernels.cpu.scratch import thread_scratch
from cachecomp.kernels.cpu.stages import IN_PLACE
from cachecomp.kernels.ops import Conversion, CropResize, Rows
from cachecomp.steps.counter_rng import CounterRng
from cachecomp.steps.lowering import MOST_CHANNELS, Lowered, Lowering
from cachecomp.steps.stage_builder import Shape, columns
from cachecomp.steps.step import Step
from cachecomp.store.leaf import Leaf

Images = torch.Tensor | list[torch.Tensor]


class ImageProgram:
    """Runs the leading steps of a pipeline in kernels: the first `taken` of them, which may be none.

    After those steps, torchvision would hold a value of type `leaf`, whose `size` is None if it varies.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        leaf: Leaf,
        channels: int,
        size: tuple[int, int] | None,
        *,
        dtype: torch.dtype | None = None,
        channels_last: bool = False,
        self_check: bool = True,
    ) -> None:
        """The arguments are those of `Lowering`. `self_check` stops before a step whose kernel fails the check."""
        lowering = Lowering(steps, leaf, channels, size, dtype, channels_last)
        # With fewer steps none may be random any more, and then the rest are checked again, to be exact.
        while self_check and (limit := first_disagreement(lowering)) is not None:
            lowering = Lowering(steps, leaf, channels, size, dtype, channels_last, limit)
        self.lowering = lowering
        self.taken = len(lowering.batched)
        self.leaf = lowering.leaf
        self.size = lowering.size
        self.random = lowering.random
        self.channels_last = lowering.channels_last
        self.keeps_info = self.leaf.kind == "pil" and all(step.keeps_info for step in steps[: self.taken])

    def run(self, rows: Rows, draws: CounterRng, allocate: Allocate) -> Images:
        """Transform the rows into an (n, channels, height, width) tensor or, if `size` is None, a list of images."""
        work = self.lowering.lower(rows.shapes, draws)
        result, out = self._allocate(len(rows.addresses), work.shape, allocate)
        if work.stages:
            self._run_stages(rows, work, out, work.conversion, self.channels_last)
        elif work.shape[0] > MOST_CHANNELS:
            gather(_as_one_plane(rows), None, _as_one_plane(out))
        else:
            gather(rows, work.crop_resize, out, work.conversion, self.channels_last)
        for stage in work.erases:
            erase(out, stage, self.channels_last)
        return result

    def run_in_uint8(self, rows: Rows, work: Lowered, allocate: Allocate) -> tuple[torch.Tensor, Rows]:
        """Run the stages and the last crop, but leave converting and erasing to a GPU. Sizes must come out equal."""
        count = len(rows.addresses)
        block = allocate((count, *work.shape), torch.uint8)
        out = Rows(_spaced(block.data_ptr(), math.prod(work.shape), count), columns(count, np.int64, *work.shape))
        self._run_stages(rows, work, out, None, False)
        return block, out

    @property
    def has_stages(self) -> bool:
        """Whether the steps take more than one pass."""
        return self.lowering.has_stages()

    def _allocate(self, count: int, shape: Shape, allocate: Allocate) -> tuple[Images, Rows]:
        """Allocate the result, and return it both as the user will see it and as the kernels write it."""
        shapes = columns(count, np.int64, *shape)
        dtype = self.lowering.dtype
        if self.size:
            if self.channels_last:
                block = allocate((count, *self.size, shape[0]), dtype)
                result: Images = block.permute(0, 3, 1, 2)
            else:
                result = block = allocate((count, *shape), dtype)
            addresses = _spaced(block.data_ptr(), shape[0] * shape[1] * shape[2] * dtype.itemsize, count)
        else:
            lengths = shapes.prod(axis=1)
            block = allocate((int(lengths.sum()),), dtype)
            result = [
                part.view(h, w, c).permute(2, 0, 1) if self.channels_last else part.view(c, h, w)
                for part, (c, h, w) in zip(block.split(lengths.tolist()), shapes.tolist(), strict=True)
            ]
            addresses = (block.data_ptr() + (lengths.cumsum() - lengths) * dtype.itemsize).astype(np.uint64)
        return result, Rows(addresses, shapes, block)

    def _run_stages(
        self, rows: Rows, work: Lowered, out: Rows, conversion: Conversion | None, channels_last: bool
    ) -> None:
        """Run all stages and the last pass, on a few samples at a time.

        Each sample has a slot in two buffers. A CropResize copies it from one to the other; other stages work in place.
        """
        count = len(rows.addresses)
        stages: list[tuple[Any, Any]] = [(stage, columns(count, np.int64, *shape)) for stage, shape in work.stages]
        if not isinstance(stages[0][0], CropResize):
            stages.insert(0, (None, rows.shapes))
        slot = -(-_largest(rows, work) // 64) * 64
        chunk = max(1, min(count, tuning.STAGE_CHUNK_BYTES // slot))
        buffers = [_spaced(thread_scratch(name, chunk * slot).ctypes.data, slot, chunk) for name in ("even", "odd")]
        for start in range(0, count, chunk):
            part = slice(start, start + chunk) if chunk < count else None
            images = _part(rows, part)
            for whole, shapes in stages:
                stage = _part(whole, part)
                shapes = shapes[start : start + chunk]
                if stage is None or isinstance(stage, CropResize):
                    buffers.reverse()
                    source = images
                    images = Rows(buffers[0][: len(shapes)], shapes)
                    gather(source, stage, images)
                else:
                    IN_PLACE[type(stage)](images, stage)
                    images.shapes = shapes
            gather(images, _part(work.crop_resize, part), _part(out, part), conversion, channels_last)


def _largest(rows: Rows, work: Lowered) -> int:
    """The bytes of the largest intermediate image."""
    sizes = [channels * height * width for _, (channels, height, width) in work.stages]
    if not isinstance(work.stages[0][0], CropResize):
        sizes.append(rows.shapes[:, 0] * rows.shapes[:, 1] * rows.shapes[:, 2])
    return max(1, *(size if isinstance(size, int) else int(size.max(initial=0)) for size in sizes))


def _as_one_plane(rows: Rows) -> Rows:
    """The same images with their channels one under the other, for more channels than the kernels take."""
    channels, height, width = rows.shapes.T
    return Rows(rows.addresses, columns(len(width), np.int64, 1, channels * height, width))


def _spaced(address: int, stride: int, count: int) -> Any:
    """The addresses of `count` consecutive slots."""
    return np.arange(address, address + stride * count, stride, dtype=np.uint64)


def _part(whole: Any, part: slice | None) -> Any:
    """A stage, or Rows, for only some of its samples."""
    if part is None or whole is None:
        return whole
    values = (getattr(whole, name) for name in whole.__dataclass_fields__)
    return type(whole)(*(value[part] if isinstance(value, np.ndarray) else value for value in values))
