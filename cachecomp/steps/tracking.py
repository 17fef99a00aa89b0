"""Keeps a cache's pipelines up to date with the transform objects, which the user can edit after the build."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import torch

from cachecomp.errors import CacheError
from cachecomp.steps.adapters.torchvision import compose
from cachecomp.steps.adapters.user import MissingCode, cached, declared
from cachecomp.steps.cached_snapshot import CachedStepSnapshot
from cachecomp.steps.pipeline import Origin, Pipeline
from cachecomp.steps.recognise import Reads, flatten, is_from_library, parts_of
from cachecomp.steps.restore import restore
from cachecomp.steps.snapshot import AttributeSnapshot
from cachecomp.steps.step import Step

_BUILD_AGAIN = "Its results are stored, so undo the edit or build the cache again."


class TrackedPipeline:
    """A pipeline that follows edits to its transforms, and raises for those that would change the stored rows."""

    _stored: list[tuple[Any, CachedStepSnapshot]]

    def __init__(self, pipeline: Pipeline, on_pil: bool, previous: "TrackedPipeline | None" = None) -> None:
        """Start tracking. `on_pil` says that the stored values are PIL images.

        What `previous` remembers of the cached steps still counts, so an edit cannot hide behind an assignment.
        """
        self.origin = pipeline.origin
        self._on_pil = on_pil
        self.pipeline = dataclasses.replace(pipeline, origin=Origin())
        self._snapshot = self._take_snapshot()
        known = {id(step): snapshot for step, snapshot in previous._stored} if previous else {}
        stored = [*self.origin.stored, *(step.call for step in pipeline.cached if step.call is not None)]
        self._stored = [(step, known.get(id(step)) or CachedStepSnapshot(step)) for step in stored]

    @property
    def can_change(self) -> bool:
        """Whether there is any object that the user could edit."""
        return bool(self.origin.transforms or self._stored or self.origin.checks)

    def _take_snapshot(self) -> AttributeSnapshot:
        transforms = [*self.origin.transforms, *self.origin.copies]
        self._reads: Reads = []  # Of the wrappers that were opened, which no longer run.
        for transform in transforms:
            self._flatten(transform, self._reads)
        return AttributeSnapshot([*transforms, *(value for _, value in self._reads)], _is_described, sys.maxsize)

    def _flatten(self, transform: Any, reads: Reads | None = None) -> list[Step]:
        pipeline = self.pipeline
        inputs = 1 if pipeline.annotations else len(pipeline.members) or 1
        return flatten(transform, inputs, pipeline.keywords, reads)

    def update(self, thorough: bool = False) -> bool:
        """Take over any edits, and tell whether there were some. `thorough` also compares large attributes."""
        for check in self.origin.checks:
            check(thorough)
        for step, snapshot in self._stored:
            if snapshot.differs(thorough):
                name = getattr(step, "__name__", type(step).__name__)
                raise CacheError(f"The cached step {name} or a value that it reads was edited. {_BUILD_AGAIN}")
        if not self._snapshot.differs(thorough) and all(get() is value for get, value in self._reads):
            return False
        if any(self._flatten(copy) != self._flatten(self.origin.transforms[0]) for copy in self.origin.copies):
            raise CacheError(
                "One of several equal transforms was edited after the build, but the cache runs them as one. "
                "Edit them all alike, or build the cache again."
            )
        steps = [step for transform in self.origin.transforms for step in self._flatten(transform)]
        try:
            self.pipeline = self.pipeline.continued(steps, self._on_pil)
        except CacheError as error:
            raise CacheError(f"A cached step was edited or moved after the build. {_BUILD_AGAIN} {error}") from None
        self._snapshot = self._take_snapshot()
        return True

    def replaced(self, transform: Any) -> "TrackedPipeline":
        """Return a copy whose live steps are those of `transform`, which must begin with the cached steps."""
        if self.origin.wrapper is not None:
            raise CacheError(
                "This dataset's transform was traced together with its __getitem__, so it cannot be replaced. Change "
                "the dataset, and build again."
            )
        pipeline = self.pipeline.continued(self._flatten(transform), self._on_pil)
        return self._with(pipeline, Origin.of(transform))

    def through(self, transform: Any) -> "TrackedPipeline":
        """Return a copy with the same steps, which follows edits to `transform` from now on."""
        return self._with(self.pipeline, Origin((transform,)))

    def _with(self, pipeline: Pipeline, origin: Origin) -> "TrackedPipeline":
        origin = dataclasses.replace(origin, stored=self.origin.stored, checks=self.origin.checks)
        return TrackedPipeline(dataclasses.replace(pipeline, origin=origin), self._on_pil, self)

    def whole(self) -> Any:
        """Return the pipeline as one transform: the user's own if there is one, else a new Compose, or None."""
        if len(self.origin.transforms) == 1:
            return self.origin.transforms[0]
        parts = list(self.origin.transforms) or list(map(_restored, self.pipeline.cached + self.pipeline.live))
        return compose(parts) if parts else None

    def portable_origin(self) -> Origin:
        """Return the transforms to pickle, so that a copy of the cache follows those copied along with it."""
        stored = {id(step.call): step for step in self.pipeline.cached if step.call is not None}
        return Origin(tuple(_without_cached_code(transform, stored) for transform in self.origin.transforms))


def check_order(pipelines: Sequence[Pipeline]) -> None:
    """Refuse live steps that would have to run before the cached steps of a later pipeline."""
    for place, pipeline in enumerate(pipelines):
        for later in pipelines[place + 1 :]:
            if pipeline.live and later.cached and pipeline.overlaps(later):
                raise CacheError(
                    f"The step {pipeline.live[0]} would have to run before the cached step {later.cached[0]}. "
                    "Take it out, or build the cache again."
                )


def _restored(step: Step) -> Any:
    """Return a transform that flattens to this step again."""
    if step.lacks_code:
        return MissingCode(step)
    if step.call is not None and step.is_deterministic:
        return declared(step)
    return restore(step) if step.call is None else step.call


def _without_cached_code(transform: Any, stored: dict[int, Step]) -> Any:
    """Return a transform with its cached steps' code left out. A cached lambda could not be pickled."""
    if isinstance(transform, cached) and id(transform.step) in stored:
        return MissingCode(dataclasses.replace(stored[id(transform.step)], call=None))
    parts = parts_of(transform) or []
    portable = [_without_cached_code(part, stored) for part in parts]
    if all(new is old for new, old in zip(portable, parts, strict=True)):
        return transform
    return compose(portable)


def _is_described(value: Any) -> bool:
    """Tell whether Steps copy the value's attributes. The user's own steps are called as they are, edits and all."""
    return is_from_library(value) or type(value) in (torch.nn.Sequential, torch.nn.ModuleList)
