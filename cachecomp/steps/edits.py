"""All pipelines of one cache, kept in step with the transforms that the user can assign and edit."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cachecomp.errors import CacheError, suggest
from cachecomp.steps.pipeline import Origin, Pipeline
from cachecomp.steps.tracking import TrackedPipeline, check_order
from cachecomp.store.manifest import Manifest
from cachecomp.store.nesting import keys_in
from cachecomp.store.structure import Group, MemberKey, field_names, member_node


class EditTracker:
    """Follows edits to a cache's transforms, and raises for those that cannot take effect."""

    fixed: tuple[Pipeline, ...] | None  # The pipelines, while the user holds nothing that `current` would check.

    def __init__(self, manifest: Manifest, pipelines: Sequence[Pipeline]) -> None:
        self._manifest = manifest
        self._guards: dict[str, Callable[[bool], None]] = {}
        self._track([self._tracked_pipeline(pipeline) for pipeline in pipelines])

    def current(self, thorough: bool = False) -> tuple[Pipeline, ...]:
        """Gives the pipelines as they are now: the same tuple for as long as nothing is edited.

        Large containers and arrays are compared only if `thorough`, since this runs for each sample.
        """
        for check in self._guards.values():
            check(thorough)
        for tracked in self._editable:
            if tracked.update(thorough):
                self._edited = True  # It stays so if a later check raises.
        if self._edited:
            self._track(self._tracked)
        return self._pipelines

    def guard(self, name: str, check: Callable[[bool], None]) -> None:
        """Has every later read call `check(thorough)`, which raises if something that was handed out is edited."""
        self._guards = self._guards | {name: check}
        self.fixed = None

    def assign(self, transform: Any) -> None:
        """Replaces the whole pipeline of the input, or with a mapping those of the members that it names."""
        tracked = list(self._tracked)
        if not isinstance(transform, Mapping):
            self._track([old.replaced(transform) if old.pipeline.primary else old for old in tracked])
            return
        sample, nesting = self._manifest.sample, self._manifest.nesting
        keys = list(sample.member_keys) if isinstance(sample, Group) and sample.is_container else []
        if nesting is not None:
            keys = [*keys_in(nesting), *(old.pipeline.outputs[0] for old in tracked)]
        for key, given in transform.items():
            if key not in keys or type(key) not in (int, str):
                raise CacheError(f"The samples have no member {key!r} to transform. {suggest(key, keys)}")
            chosen = [old for old in tracked if _is_assigned_by(key, old.pipeline)]
            if len(chosen) > 1:
                raise CacheError(f"The member {key!r} has several pipelines. Change the dataset, and build again.")
            if not chosen:
                chosen = [self._tracked_pipeline(Pipeline((key,)))]
                tracked += chosen
            tracked = [old.replaced(given) if old is chosen[0] else old for old in tracked]
        self._track(tracked)

    def transform(self) -> Any:
        """Gives the input's whole pipeline, as an object whose edits are followed."""
        return self._whole([tracked for tracked in self._tracked if tracked.pipeline.primary])

    def target_transform(self) -> Any:
        """Gives the second member's whole pipeline, likewise."""
        secondary = [tracked for tracked in self._tracked if not tracked.pipeline.primary]
        return self._whole([tracked for tracked in secondary if _is_assigned_by(1, tracked.pipeline)])

    def portable(self) -> tuple[list[Pipeline], list[Origin]]:
        """Gives the pipelines and their transforms in a form to pickle, without the code of cached steps."""
        pipelines = [pipeline.without_cached_code() for pipeline in self.current(thorough=True)]
        return pipelines, [tracked.portable_origin() for tracked in self._tracked]

    def follow(self, origins: Sequence[Origin]) -> None:
        """Follows the unpickled transforms that `portable` gave."""
        pairs = zip(self._pipelines, origins, strict=True)
        self._track([self._tracked_pipeline(dataclasses.replace(old, origin=origin)) for old, origin in pairs])

    def __copy__(self) -> "EditTracker":
        other = object.__new__(EditTracker)
        vars(other).update(vars(self))
        other._keep(list(map(copy.copy, self._tracked)))  # Each must notice an edit for itself.
        return other

    def _track(self, tracked: list[TrackedPipeline]) -> None:
        pipelines = tuple(one.pipeline for one in tracked)
        check_order(pipelines)
        self._pipelines = pipelines
        self._keep(tracked)
        self._edited = False

    def _keep(self, tracked: list[TrackedPipeline]) -> None:
        self._tracked = tracked
        self._editable = [one for one in tracked if one.can_change]
        self.fixed = None if self._editable or self._guards else self._pipelines

    def _tracked_pipeline(self, pipeline: Pipeline) -> TrackedPipeline:
        sample = self._manifest.sample
        names = field_names(member_node(sample, pipeline.members[0] if pipeline.members else None) or sample)
        return TrackedPipeline(pipeline, on_pil=all(self._manifest.fields[name].leaf.kind == "pil" for name in names))

    def _whole(self, chosen: list[TrackedPipeline]) -> Any:
        """Gives one transform through which the chosen pipelines, as far as they are alike, can be edited."""
        if not chosen:
            return None
        first = chosen[0]
        if first.origin.wrapper is not None and first.pipeline.primary:
            return first.origin.wrapper
        if len(first.origin.transforms) == 1:
            return first.whole()
        self.current()
        whole = first.whole()
        if whole is not None:
            steps = first.pipeline.cached, first.pipeline.live
            alike = [one for one in chosen if (one.pipeline.cached, one.pipeline.live) == steps]
            self._keep([one.through(whole) if one in alike else one for one in self._tracked])
        return whole


def _is_assigned_by(key: MemberKey, pipeline: Pipeline) -> bool:
    """Tell whether `{key: transform}` stands for a pipeline. One for several members counts while it lacks its code."""
    if pipeline.is_operations or pipeline.outputs[:1] != (key,):
        return False
    return len(pipeline.outputs) == 1 or any(step.lacks_code for step in pipeline.live)
