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
    """Return a (count, len(values)) array with one value in each column."""
    table: NDArray[Any] = np.empty((count, len(values)), dtype)
    for column, value in enumerate(values):
        table[:, column] = value
    return table


def either(chosen: Bools | None, value: PerSample, otherwise: PerSample) -> PerSample:
    """Return `value` for the chosen samples and `otherwise` for the rest. None chooses them all."""
    return value if chosen is None else np.where(chosen, value, otherwise)


@dataclass(slots=True)
class _Axis:
    """One direction of the pending CropResize."""

    length: PerSample  # Of the box.
    resized: PerSample  # What the box is resized to.
    extent: PerSample  # The length of the window.
    start: PerSample = 0  # Of the box, in the image.
    offset: PerSample = 0  # Of the window, in the resized box.
    flip: Bools | None = None


@dataclass(slots=True)
class Patch:
    """A box that is overwritten in the finished image, for RandomErasing or for padding whose fill is no level.

    It follows the pixels under it through later crops, pads and flips.
    """

    starts: list[PerSample]
    stops: list[PerSample]
    values: slice  # Columns of ImageSpec.values.
    keys: PerSample  # For noise, the random stream of each sample.


class StageBuilder:
    """Turns the crops, resizes, pads, flips and other work of some samples into as few stages as it can.

    Geometry is merged into a pending CropResize until something does not fit into that. Which stages there are depends
    on the pipeline alone, so a sample's result never depends on the rest of its batch.
    """

    _filter: Filter | None
    _padding: tuple[PadMode, tuple[int, ...]] | None

    def __init__(self, count: int, shape: Shape, exact: bool) -> None:
        self.count = count
        self.channels = shape[0]
        self._exact = exact
        self.active: Bools | None = None  # The samples that the current step applies to; None for all.
        self.stages: list[tuple[Stage, Shape]] = []
        self.patches: list[Patch] = []
        self._begin(shape[1:])

    @property
    def size(self) -> Pair:
        """The height and width of the images at this point."""
        return self._axes[0].extent, self._axes[1].extent

    @property
    def resizes(self) -> bool:
        """Whether the pending CropResize has a resize."""
        return self._filter is not None

    def among_active(self, chosen: PerSample) -> PerSample:
        """Narrow a choice of samples to those that the current step applies to."""
        return chosen if self.active is None else chosen & self.active

    def refuse(self, wrong: PerSample, error: type[Exception], message: str) -> None:
        """Raise what torchvision would, if any sample that the step applies to is `wrong`."""
        if wrong is False:
            return
        wrong = np.asarray(self.among_active(wrong))
        if wrong.any():
            height, width = (np.broadcast_to(side, self.count)[wrong.argmax()] for side in self.size)
            raise error(f"{message}: the image is {height} high and {width} wide at that step.")

    def flip(self, direction: int, chosen: Bools) -> None:
        """Flip the chosen samples: top to bottom for direction 0, left to right for 1."""
        axis = self._axes[direction]
        chosen = self.among_active(chosen)
        axis.flip = chosen if axis.flip is None else axis.flip ^ chosen
        self._changed = True
        for patch in self.patches:
            start, stop = patch.starts[direction], patch.stops[direction]
            patch.starts[direction] = np.where(chosen, axis.extent - stop, start)
            patch.stops[direction] = np.where(chosen, axis.extent - start, stop)

    def crop(self, corner: Pair, size: Pair) -> None:
        """Cut out a box, which must lie inside the image."""
        for direction, axis in enumerate(self._axes):
            start = either(self.active, corner[direction], 0)
            extent = either(self.active, size[direction], axis.extent)
            self._move_patches(direction, start, extent)
            if axis.flip is not None:
                start = np.where(axis.flip, axis.extent - extent - start, start)
            if self._filter or self._padding:
                axis.offset, axis.extent = axis.offset + start, extent
                self._windowed = True
            else:
                axis.start = axis.start + start
                axis.length = axis.resized = axis.extent = extent
        self._changed = True

    def pad(self, before: Pair, after: Pair, mode: PadMode, fill: tuple[int, ...]) -> None:
        """Add margins. `fill` has a level for each channel."""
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
        """Resize to a height and a width."""
        # Smooth filters are symmetric, so a flip may wait until after them. The nearest pixel breaks ties to one side.
        flipped = any(axis.flip is not None for axis in self._axes)
        if self._filter or self._padding or (flipped and filter == "nearest"):
            self._flush()
        for axis, side in zip(self._axes, size, strict=True):
            axis.resized = axis.extent = either(self.active, side, axis.extent)
        self._filter = filter
        self._changed = True

    def add_patch(self, corner: Pair, size: Pair, values: slice, keys: PerSample = 0) -> None:
        """Have a box overwritten at the end, with these columns of `ImageSpec.values`."""
        stops = [start + either(self.active, side, 0) for start, side in zip(corner, size, strict=True)]
        self.patches.append(Patch(list(corner), stops, values, keys))

    def add(self, stage: Stage, shape: Shape | None = None) -> None:
        """Append a stage that is no CropResize. `shape` is that of its result, if it is another."""
        self._flush()
        if shape:
            self.channels = shape[0]
            self._begin(shape[1:])
        self.stages.append((stage, (self.channels, *self.size)))

    def take_crop_resize(self) -> CropResize | None:
        """Return the pending CropResize, or None if it changes nothing, and begin a new one."""
        if not self._changed:
            return None
        y, x = self._axes
        crop_resize = CropResize(
            columns(self.count, np.int64, y.start, x.start, y.length, x.length),
            columns(self.count, np.int64, y.resized, x.resized),
            columns(self.count, np.int64, y.offset, x.offset, y.extent, x.extent),
            columns(self.count, np.bool_, y.flip is not None and y.flip, x.flip is not None and x.flip),
            self._filter or "bilinear",
            self._exact,
            *(self._padding or ("constant", (0,) * self.channels)),
        )
        self._begin(self.size)
        return crop_resize

    def _begin(self, size: Pair) -> None:
        self._axes = _Axis(size[0], size[0], size[0]), _Axis(size[1], size[1], size[1])
        self._filter = None
        self._padding = None
        self._changed = False
        self._windowed = False  # Whether the window differs from the whole resized box.

    def _flush(self) -> None:
        """Make the pending CropResize a stage."""
        if crop_resize := self.take_crop_resize():
            self.stages.append((crop_resize, (self.channels, *self.size)))

    def _move_patches(self, direction: int, origin: PerSample, extent: PerSample) -> None:
        """Shift the patches to a new origin, and clip them to the new extent."""
        for patch in self.patches:
            for edges in (patch.starts, patch.stops):
                edges[direction] = np.minimum(np.maximum(edges[direction] - origin, 0), extent)
