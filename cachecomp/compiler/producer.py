"""From an item of the source to the arrays that are stored for it: loading, then the cached steps."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cachecomp.compiler.fused import Fused
from cachecomp.errors import BadSample, CacheError
from cachecomp.sources.files import Decoder, OwnLoader, in_bursts
from cachecomp.sources.source import Load, Loaded, index_key
from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.restore import restore
from cachecomp.steps.watch import Watch, differs, drew
from cachecomp.store.leaf import Leaf, planar
from cachecomp.store.structure import Layout, dissect, member_node

_RUN_AGAIN_EVERY = 64
Arrays = list[NDArray[Any]]


class Row(NamedTuple):
    key: bytes
    rotated: bool
    arrays: Arrays  # One for each field of the layout.
    fault: str | None = None  # Why it is skipped.


@dataclass
class Producer:
    name: str
    load: Load
    pipelines: Sequence[Pipeline]
    skip: bool
    layout: Layout | None = None  # That of the first row, which all must share.
    shares_process: bool = False  # Other threads, such as a cluster worker's own, may draw random numbers.

    def __getstate__(self) -> dict[str, Any]:
        pipelines = [pipeline.for_building() for pipeline in self.pipelines]
        return {name: getattr(self, name) for name in self.__dataclass_fields__} | {"pipelines": pipelines}

    @functools.cached_property
    def own_code(self) -> list[Any]:
        return [*self.load.own_code, *(step.call for each in self.pipelines for step in each.cached if step.call)]

    @functools.cached_property
    def fused(self) -> Fused | None:
        if isinstance(self.load, Decoder) and self.load.mode in ("RGB", "L") and len(self.pipelines) == 1:
            fused = Fused(self.pipelines[0].cached, self.pipelines[0].max_short_side)
            return fused if fused.covers_all else None
        return None

    @functools.cached_property
    def _calls(self) -> list[tuple[Pipeline, list[Callable[..., Any]]]]:
        calls = [
            [functools.partial(_shrink, each.max_short_side or 0)] * bool(each.max_short_side)
            + [*map(restore, each.cached)]
            for each in self.pipelines
        ]
        return [(pipeline, each) for pipeline, each in zip(self.pipelines, calls, strict=True) if each]

    @functools.cached_property
    def watch(self) -> Watch | None:
        return Watch(self.own_code) if self.own_code else None

    def rows(self, items: Sequence[Any], name_of: Callable[[Any], str]) -> Iterator[Row]:
        watch = self.watch
        if watch:
            watch.saw_a_draw()
        contents = in_bursts(items) if isinstance(self.load, Decoder) else itertools.repeat(None)
        for number, (item, content) in enumerate(zip(items, contents, strict=False)):
            row = self._row(item, name_of, content)
            if watch and number % _RUN_AGAIN_EVERY == 0 and not row.fault:
                first = [(array.shape, array.tobytes()) for array in row.arrays]
                if first != [(array.shape, array.tobytes()) for array in self._row(item, name_of).arrays]:
                    raise drew(name_of(item)) if watch.saw_a_draw() else differs(name_of(item))
            yield row
        if watch and watch.saw_a_draw():  # Looking after each row would cost as much as a small row does.
            for item in items:
                if self._row(item, name_of) and watch.saw_a_draw() and self._row(item, name_of) and watch.saw_a_draw():
                    raise drew(name_of(item))
            if not self.shares_process:
                raise drew(f"some sample from {name_of(items[0])} to {name_of(items[-1])}")

    def _row(self, item: Any, name_of: Callable[[Any], str], content: bytes | None = None) -> Row:
        try:
            load: Callable[..., Loaded] = self.load
            value, key, rotated = load(item, content) if content else load(item)
        except BadSample as error:
            if self.skip:
                return Row(
                    self.load.key(item) if isinstance(self.load, Decoder | OwnLoader) else index_key(item),
                    False,
                    [],
                    str(error),
                )
            remedy = "Mend or remove it, or set on_error to skip."
            raise CacheError(f"Cannot load {name_of(item)}: {str(error).rstrip('.')}. {remedy}") from error.__cause__
        except CacheError as error:
            raise type(error)(f"{name_of(item)}: {error}") from error.__cause__
        except Exception as error:
            raise CacheError(f"Cannot read {name_of(item)}: {error!r}. Mend that, and the build resumes.") from error
        if self.fused and (array := self.fused(value)) is not None:
            self.layout = self.layout or Layout(self.name, {self.name: Leaf("pil", "uint8")}, (3,))
            return Row(key, rotated, [array])
        return Row(key, rotated, self._dissect(self.transformed(value, name_of(item)), name_of(item)))

    def transformed(self, value: Any, where: str) -> Any:
        if isinstance(self.load, Decoder):
            from PIL import Image

            value = Image.fromarray(value[..., 0] if value.shape[2] == 1 else value)
        elif self._calls:
            value = copy.deepcopy(value)  # A step may work in place, and the value may be the dataset's own.
        try:
            for pipeline, calls in self._calls:
                value = pipeline.apply(calls, value)
        except Exception as error:
            raise CacheError(
                f"A cached step failed on {where}: {error!r}. Check its arguments and its place."
            ) from error
        return value

    def _dissect(self, value: Any, where: str) -> Arrays:
        try:
            layout, arrays = dissect(value, self.name)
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
