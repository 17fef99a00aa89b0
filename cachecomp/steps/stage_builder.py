"""Collects the stages for some samples, merging neighbouring crops, resizes, pads and flips into one CropResize."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecomp.kernels.ops import Bools, CropResize, Filter, PadMode, Stage

# A number for each sample: an array, or one Python number for them all, which costs nothing to compute with.
PerSample = Any
Pair = tuple[PerSample, PerSample]  # Vertical, horizontal.
Shape = tuple[int, PerSample, PerSample]


def columns(count: int, dtype: type, *values: PerSample) -> NDArray[Any]:
    table: NDArray[Any] = np.empty((count, len(values)), dtype)
    for column, value in enumerate(values):
        table[:, column] = value
    return table


def either(chosen: Bools | None, value: PerSample, otherwise: PerSample) -> PerSample:
    return value if chosen is None else np.where(chosen, value, otherwise)


@dataclass(slots=True)
class _Axis:
    """One direction of the CropResize in the making."""

    length: PerSample
    resized: PerSample
    extent: PerSample
    start: PerSample = 0
    offset: PerSample = 0
    flip: Bools | None = None


@dataclass(slots=True)
class Patch:
    """A box to be painted at the end. It follows the pixels under it through later crops, pads and flips."""

    starts: list[PerSample]
    stops: list[PerSample]
    values: slice  # Columns of ImageSpec.values.
    keys: PerSample


class StageBuilder:
    """Which stages there are depends on the pipeline alone, so a sample's result never depends on its companions."""

    _filter: Filter | None
    _padding: tuple[PadMode, tuple[int, ...]] | None

    def __init__(self, count: int, shape: Shape, exact: bool) -> None:
        self.count, self.channels, self._exact = count, shape[0], exact
        self.active: Bools | None = None  # The samples that the current step applies to; None for all.
        self.stages: list[tuple[Stage, Shape]] = []
        self.patches: list[Patch] = []
        self._begin(shape[1:])

    @property
    def size(self) -> Pair:
        return self._axes[0].extent, self._axes[1].extent

    @property
    def resizes(self) -> bool:
        """Whether the CropResize in the making has a resize."""
        return self._filter is not None

    def among_active(self, chosen: PerSample) -> PerSample:
        return chosen if self.active is None else chosen & self.active

    def refuse(self, wrong: PerSample, error: type[Exception], message: str) -> None:
        """Raise what torchvision would, if any sample that the step applies to is `wrong`."""
        if wrong is not False and (wrong := np.asarray(self.among_active(wrong))).any():
            height, width = (np.broadcast_to(side, self.count)[wrong.argmax()] for side in self.size)
            raise error(f"{message}: the image is {height} high and {width} wide at that step.")

    def flip(self, direction: int, chosen: Bools) -> None:
        axis, chosen = self._axes[direction], self.among_active(chosen)
        axis.flip = chosen if axis.flip is None else axis.flip ^ chosen
        self._changed = True
        for patch in self.patches:
            start, stop = patch.starts[direction], patch.stops[direction]
            patch.starts[direction] = np.where(chosen, axis.extent - stop, start)
            patch.stops[direction] = np.where(chosen, axis.extent - start, stop)

    def crop(self, corner: Pair, size: Pair) -> None:
        """The box must lie inside the image."""
        for direction, axis in enumerate(self._axes):
            start, extent = either(self.active, corner[direction], 0), either(self.active, size[direction], axis.extent)
            self._move_patches(direction, start, extent)
            if axis.flip is not None:
                start = np.where(axis.flip, axis.extent - extent - start, start)
            if self._filter or self._padding:
                axis.offset, axis.extent, self._windowed = axis.offset + start, extent, True
            else:
                axis.start = axis.start + start
                axis.length = axis.resized = axis.extent = extent
        self._changed = True

    def pad(self, before: Pair, after: Pair, mode: PadMode, fill: tuple[int, ...]) -> None:
        if self._windowed:
            self._flush()
        for direction, axis in enumerate(self._axes):
            first, last = either(self.active, before[direction], 0), either(self.active, after[direction], 0)
            axis.offset = -first if axis.flip is None else np.where(axis.flip, -last, -first)
            axis.extent = axis.extent + first + last
            self._move_patches(direction, -first, axis.extent)
        self._padding = mode, fill
        self._changed = self._windowed = True

    def resize(self, size: Pair, filter: Filter) -> None:
        # Smooth filters are symmetric, so a flip may wait until after them. The nearest pixel breaks ties to one side.
        flipped = any(axis.flip is not None for axis in self._axes)
        if self._filter or self._padding or (flipped and filter == "nearest"):
            self._flush()
        for axis, side in zip(self._axes, size, strict=True):
            axis.resized = axis.extent = either(self.active, side, axis.extent)
        self._filter, self._changed = filter, True

    def paint(self, corner: Pair, size: Pair, values: slice, keys: PerSample = 0) -> None:
        stops = [start + either(self.active, side, 0) for start, side in zip(corner, size, strict=True)]
        self.patches.append(Patch(list(corner), stops, values, keys))

    def add(self, stage: Stage, shape: Shape | None = None) -> None:
        """Append a stage that is no CropResize. `shape` is that of its result, if it is another."""
        self._flush()
        if shape:
            self.channels = shape[0]
            self._begin(shape[1:])
        self.stages.append((stage, (self.channels, *self.size)))

    def take_view(self) -> CropResize | None:
        """The geometry since the last stage."""
        if not self._changed:
            return None
        y, x = self._axes
        view = CropResize(
            columns(self.count, np.int64, y.start, x.start, y.length, x.length),
            columns(self.count, np.int64, y.resized, x.resized),
            columns(self.count, np.int64, y.offset, x.offset, y.extent, x.extent),
            columns(self.count, np.bool_, y.flip is not None and y.flip, x.flip is not None and x.flip),
            self._filter or "bilinear",
            self._exact,
            *(self._padding or ("constant", (0,) * self.channels)),
        )
        self._begin(self.size)
        return view

    def _begin(self, size: Pair) -> None:
        self._axes = _Axis(size[0], size[0], size[0]), _Axis(size[1], size[1], size[1])
        self._filter = None
        self._padding = None
        self._changed = self._windowed = False

    def _flush(self) -> None:
        if view := self.take_view():
            self.stages.append((view, (self.channels, *self.size)))

    def _move_patches(self, direction: int, origin: PerSample, extent: PerSample) -> None:
        for patch in self.patches:
            for edges in (patch.starts, patch.stops):
                edges[direction] = np.minimum(np.maximum(edges[direction] - origin, 0), extent)
