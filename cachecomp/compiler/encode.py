"""From an item of the source to the arrays that are stored for it: loading, then the cached steps."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cachecomp.compiler.fused import ResizeCropFastPath
from cachecomp.compiler.recorder import Recorder, hooks_installed
from cachecomp.errors import BadSample, CacheError
from cachecomp.sources.decode import Decoded
from cachecomp.sources.files import CustomLoader, Decoder, in_bursts
from cachecomp.sources.source import Load, Loaded, index_key
from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.restore import restore
from cachecomp.steps.rng_guard import RngGuard, differs, drew
from cachecomp.steps.sizes import resized
from cachecomp.store.image_info import INFO, info_name
from cachecomp.store.leaf import Leaf, planar
from cachecomp.store.structure import Layout, flatten_sample, member_node

_RUN_AGAIN_EVERY = 64
_MOST_ASPECT, _MOST_RESIZED_PIXELS = 16, 1 << 27
_PIL = Leaf("pil", "uint8")
Arrays = list[NDArray[Any]]


class LoadFailed(CacheError):
    """The source could not give a row."""


class StepFailed(CacheError):
    """A cached step raised an error."""


def name_of(item: Any) -> str:
    """What messages call a row: its file, or its index."""
    return item if isinstance(item, str) else f"sample {item}"


class Row(NamedTuple):
    key: bytes
    rotated: bool
    arrays: Arrays  # One for each field of the layout.
    fault: str | None = None  # Why it is skipped.


@dataclass
class AtHand:
    """Loads values that are in memory already, by their place in the stream."""

    values: Sequence[Any] = ()
    start: int = 0
    own_code: Sequence[Any] = ()

    def __call__(self, item: int) -> Loaded:
        return self.values[item - self.start], b"", False


@dataclass
class SampleEncoder:
    name: str
    load: Load
    pipelines: Sequence[Pipeline]
    skip: bool
    layout: Layout | None = None  # That of the first row, which all must share.
    shares_process: bool = False  # Other threads, such as a cluster worker's own, may draw random numbers.
    may_fuse: bool = False  # Whether `Fused` was found to agree with the installed libraries.

    def __getstate__(self) -> dict[str, Any]:
        pipelines = [pipeline.for_building() for pipeline in self.pipelines]
        return {name: getattr(self, name) for name in self.__dataclass_fields__} | {"pipelines": pipelines}

    @functools.cached_property
    def own_code(self) -> list[Any]:
        return [*self.load.own_code, *(step.call for each in self.pipelines for step in each.cached if step.call)]

    @property
    def fused(self) -> ResizeCropFastPath | None:
        return self._fused if self.may_fuse else None

    @functools.cached_property
    def _fused(self) -> ResizeCropFastPath | None:
        if isinstance(self.load, Decoder) and self.load.mode in ("RGB", "L") and len(self.pipelines) == 1:
            fused = ResizeCropFastPath(self.pipelines[0].cached, self.pipelines[0].max_short_side)
            return fused if fused.covers_all else None
        return None

    def enable_fusing(self) -> None:
        """Use `Fused` from now on, if it covers the cached steps and gives the same pixels."""
        if self._fused and not self.may_fuse:
            self.may_fuse = self._fused.agrees_with(lambda image: self.transformed(image, "a test image"))

    @functools.cached_property
    def _calls(self) -> list[tuple[Pipeline, list[Callable[..., Any]]]]:
        calls = [
            [functools.partial(_shrink, each.max_short_side or 0)] * bool(each.max_short_side)
            + [*map(restore, each.cached)]
            for each in self.pipelines
        ]
        return [(pipeline, each) for pipeline, each in zip(self.pipelines, calls, strict=True) if each]

    @functools.cached_property
    def watch(self) -> RngGuard | None:
        return RngGuard(self.own_code) if self.own_code else None

    def rows(self, items: Sequence[Any], recorder: Recorder) -> Iterator[Row]:
        """Make the rows of some items. The recorder learns what the user's code reads meanwhile."""
        if self.watch is None:
            contents = in_bursts(items) if isinstance(self.load, Decoder) else itertools.repeat(None)
            yield from map(self._row, items, itertools.repeat(recorder), contents)
            return
        with hooks_installed():
            yield from self._watched_rows(items, recorder, self.watch)

    def _watched_rows(self, items: Sequence[Any], recorder: Recorder, watch: RngGuard) -> Iterator[Row]:
        watch.saw_a_draw()
        for number, item in enumerate(items):
            row = self._row(item, recorder)
            if number % _RUN_AGAIN_EVERY == 0 and not row.fault:
                first = [(array.shape, array.tobytes()) for array in row.arrays]
                if first != [(array.shape, array.tobytes()) for array in self._row(item, recorder).arrays]:
                    raise drew(name_of(item)) if watch.saw_a_draw() else differs(name_of(item))
            yield row
        if watch.saw_a_draw():  # Looking after each row would cost as much as a small row does.
            for item in items:
                if all(self._row(item, recorder) and watch.saw_a_draw() for _ in range(2)):
                    raise drew(name_of(item))
            if not self.shares_process:
                raise drew(f"some sample from {name_of(items[0])} to {name_of(items[-1])}")

    def _row(self, item: Any, recorder: Recorder, content: bytes | None = None) -> Row:
        try:
            if isinstance(self.load, Decoder):
                value, key, rotated = self.load(item, content)
            else:  # A dataset's files are what its `version` vouches for.
                value, key, rotated = recorder.call(self.load, item, files=isinstance(item, str), own_path=item)
            self._refuse_extreme_aspect(value)
        except BadSample as error:
            if self.skip:
                key = self.load.key(item) if isinstance(self.load, Decoder | CustomLoader) else index_key(item)
                return Row(key, False, [], str(error))
            remedy = "Mend or remove it, or set on_error to skip."
            raise LoadFailed(f"Cannot load {name_of(item)}: {str(error).rstrip('.')}. {remedy}") from error.__cause__
        except CacheError as error:
            raise type(error)(f"{name_of(item)}: {error}") from error.__cause__
        except Exception as error:
            raise LoadFailed(f"Cannot read {name_of(item)}: {error!r}. Mend that, and the build resumes.") from error
        if self.may_fuse and (pixels := self._fused_pixels(value, item)) is not None:
            self.layout = self.layout or Layout(self.name, {self.name: _PIL, info_name(self.name): INFO}, (3, 1))
            return Row(key, rotated, [pixels, np.frombuffer(value.info, np.uint8)])
        return Row(key, rotated, self.encode(value, name_of(item), recorder))

    def _fused_pixels(self, decoded: Decoded, item: Any) -> NDArray[np.uint8] | None:
        assert self._fused is not None
        try:
            return self._fused(decoded.pixels)
        except (ValueError, MemoryError) as error:
            raise StepFailed(f"Cannot resize {name_of(item)}: {error} Mend or remove it.") from error

    @functools.cached_property
    def _short_side(self) -> int | None:
        """What the first step that changes the image's size makes its short side, if that step keeps the aspect."""
        for step in (step for each in self.pipelines if each.primary for step in each.cached + each.live):
            if step.api != "user" and "size" in step.args:
                sides = np.ravel(step.args["size"]).tolist()
                keeps_aspect = step.name == "Resize" and len(sides) == 1 and not step.args.get("max_size")
                return sides[0] if keeps_aspect else None
        return None

    def _refuse_extreme_aspect(self, value: Any) -> None:
        """A sliver of an image is a small file, but resizing its short side would take all memory."""
        if self._short_side is None:
            return
        image = value[0] if type(value) is tuple and value else value
        if isinstance(image, Decoded):
            height, width = image.pixels.shape[:2]
        elif isinstance(image, Image.Image):
            width, height = image.size
        else:
            return
        if max(height, width) > _MOST_ASPECT * min(height, width) > 0:
            tall, wide = resized((height, width), self._short_side, None)
            if tall * wide > max(height * width, _MOST_RESIZED_PIXELS):
                raise BadSample(
                    f"Resize({self._short_side}) would turn this {width:,}x{height:,} image into {wide:,}x{tall:,}, "
                    f"and the limit is {_MOST_RESIZED_PIXELS:,} pixels. Resize's max_size would avoid that."
                )

    def encode(self, value: Any, where: str, recorder: Recorder) -> Arrays:
        """Run the cached steps on a loaded value, and turn the result into an array for each field."""
        if self._calls and self.own_code:
            return self._dissect(recorder.call(self.transformed, value, where), where)
        return self._dissect(self.transformed(value, where), where)

    def transformed(self, value: Any, where: str) -> Any:
        if isinstance(value, Decoded):
            value = value.to_pil()
        elif self._calls:
            value = copy.deepcopy(value)  # A step may work in place, and the value may be the dataset's own.
        try:
            for pipeline, calls in self._calls:
                value = pipeline.apply(calls, value)
        except Exception as error:
            raise StepFailed(
                f"A cached step failed on {where}: {error!r}. Check its arguments and its place."
            ) from error
        return value

    def _dissect(self, value: Any, where: str) -> Arrays:
        try:
            layout, arrays = flatten_sample(value, self.name)
        except (TypeError, OverflowError, OSError) as error:
            raise CacheError(
                f"Cannot store {where}: {error}. Samples may hold tensors, arrays, PIL images, numbers and strings, "
                "in tuples, lists and dicts."
            ) from error
        for pipeline in self.pipelines:
            name = member_node(layout.node, pipeline.members[0] if pipeline.members else None)
            if pipeline.takes_pixels and isinstance(name, str) and layout.leaves[name] == Leaf("array", "uint8"):
                place = list(layout.leaves).index(name)
                if arrays[place].ndim == 3 and arrays[place].shape[2] <= 4:
                    layout.leaves[name], arrays[place] = Leaf("pixels", "uint8"), planar(arrays[place])
        self.expect(layout, where)
        return arrays

    def expect(self, layout: Layout, where: str) -> None:
        self.layout = self.layout or layout
        if layout != self.layout:
            raise CacheError(
                f"Samples must agree in structure and types, but {where} is {layout} and others are {self.layout}. "
                "Convert them to one form, in the dataset or in a cached() step."
            )


def _shrink(limit: int, image: Any) -> Any:
    from torchvision.transforms.v2 import functional

    is_array = isinstance(image, np.ndarray)
    pixels = functional.to_image(image) if is_array else image
    if min(functional.get_size(pixels)) <= limit:
        return image
    shrunk = functional.resize(pixels, [limit])
    return shrunk.numpy().transpose(1, 2, 0).reshape(*shrunk.shape[1:], *image.shape[2:]) if is_array else shrunk
