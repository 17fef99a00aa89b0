"""Adds a build's `transform=` to the source's pipelines, and cuts each into cached and live steps."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from cachecomp.errors import CacheError, suggest
from cachecomp.sources.source import Schema, Source
from cachecomp.steps.cut import cut, refuse_live_cached
from cachecomp.steps.pipeline import Origin, Pipeline
from cachecomp.steps.randomness.setters import Settings
from cachecomp.steps.recognise import common_start, flatten, is_from_library
from cachecomp.store.nesting import keys_in
from cachecomp.store.structure import Group, MemberKey, member_node


def cut_pipelines(source: Source, transform: Any, max_short_side: int | None) -> list[Pipeline]:
    """The source's pipelines, with the steps that the build adds to them, each cut."""
    schema = source.schema
    if source.cached_methods and transform is not None:
        raise CacheError("A dataset with a @cached method runs its own __getitem__ live. Apply `transform` there.")
    if source.cached_methods and max_short_side:
        raise CacheError(
            "max_short_side would shrink what the @cached method gives, but not the masks or boxes that __getitem__ "
            "adds. Resize the image in that method instead."
        )
    if max_short_side and not schema.can_shrink:
        raise CacheError(
            "max_short_side would shrink the image but not the masks, boxes or other images beside it. "
            "Begin the dataset's pipeline with a v2.Resize of them all instead."
        )
    pipelines = list(schema.pipelines)
    for added in _added_pipelines(schema, transform):
        _append(pipelines, added)
    result: list[Pipeline] = []
    for pipeline in pipelines:
        earlier = [other for other in result if other.overlaps(pipeline)]
        given = schema.input if (pipeline.primary or pipeline.results) and not earlier else "unknown"
        cached, live = cut(pipeline.live, given)
        if any(other.does_work for other in earlier):  # Its input is made at load time, so nothing can be stored.
            cached, live = [], list(pipeline.live)
        limit = max_short_side if pipeline.primary else None
        result.append(dataclasses.replace(pipeline, cached=tuple(cached), live=tuple(live), max_short_side=limit))
    result = [_cut_with_other_readers(place, result, pipelines, schema) for place in range(len(result))]
    for place, pipeline in enumerate(result):
        refuse_live_cached(pipeline.live, _why_none_is_stored(pipeline, result[:place]))
    if result:
        origin = _with_stored_transforms(result[0].origin, source)
        live = [part for pipeline in result for part in (*pipeline.origin.transforms, *pipeline.origin.copies)]
        if not source.cached_methods and (settings := Settings(source.dataset, live)):
            origin = dataclasses.replace(origin, checks=(*origin.checks, settings.check))
        result[0] = dataclasses.replace(result[0], origin=origin)
    return result


def _why_none_is_stored(pipeline: Pipeline, earlier: Sequence[Pipeline]) -> str:
    """Say what keeps a pipeline's deterministic steps live, and what to do about it."""
    live = [step for other in earlier if other.overlaps(pipeline) for step in other.live]
    if live:
        return f"it is given the result of another pipeline, whose {live[0].name} is live. Move it ahead of that"
    return "its input is stored once for several pipelines. Begin them all with it"


def _cut_with_other_readers(place: int, cuts: list[Pipeline], whole: list[Pipeline], schema: Schema) -> Pipeline:
    """Where several pipelines read one stored member, cache only the steps that all of them begin with."""
    pipeline = cuts[place]
    if not pipeline.results or not pipeline.cached or schema.nesting is None:
        return pipeline
    readers = [other for other in cuts if other.results and not set(other.members).isdisjoint(pipeline.members)]
    calls = {(other.members, other.keywords) for other in readers}
    count = 0
    if len(calls) == 1 and set(pipeline.members).isdisjoint(keys_in(schema.nesting)):
        count = len(common_start([other.cached for other in readers]))
    if count == len(pipeline.cached):
        return pipeline
    steps = whole[place].live
    count = len(common_start([pipeline.cached[:count], steps]))
    return dataclasses.replace(pipeline, cached=steps[:count], live=steps[count:])


def pipelines_of(name: str, schema: Schema, pipelines: Sequence[Pipeline]) -> list[Pipeline]:
    """The pipelines that apply to one of the source's fields, with their members counted from that field."""
    if schema.sample == name:
        return _once_for_each_member(pipelines)
    return [
        dataclasses.replace(pipeline, members=())
        for pipeline in pipelines
        if pipeline.members and member_node(schema.sample, pipeline.members[0]) == name
    ]


def _once_for_each_member(pipelines: Sequence[Pipeline]) -> list[Pipeline]:
    """Of the pipelines that read the same members, keep one. Their cached steps are equal, and run on those members."""
    kept: list[Pipeline] = []
    readers: dict[tuple[MemberKey, ...], Pipeline] = {}
    for pipeline in sorted(pipelines, key=lambda pipeline: not pipeline.max_short_side):
        if pipeline.results:
            readers.setdefault(pipeline.members, pipeline)
    for pipeline in pipelines:
        if not pipeline.results or readers[pipeline.members] is pipeline:
            kept.append(dataclasses.replace(pipeline, results=()) if pipeline.results else pipeline)
    return kept


def _with_stored_transforms(origin: Origin, source: Source) -> Origin:
    """Add the transforms that stay inside a dataset or loader, so that the cache notices when they are edited."""
    code = [part for field in source.indexed.values() for part in field.reader.own_code]
    return dataclasses.replace(origin, stored=tuple(filter(is_from_library, code)))


def _added_pipelines(schema: Schema, transform: Any) -> list[Pipeline]:
    """`transform=` as pipelines: one for each key of a dict, or else one for each image."""
    added = []
    if isinstance(transform, Mapping):
        keys = schema.sample.member_keys if isinstance(schema.sample, Group) else schema.member_keys
        for key, steps in transform.items():
            if type(key) not in (int, str) or key not in keys:
                raise CacheError(f"The samples have no member {key!r}. {suggest(key, keys)}")
            added.append(Pipeline((key,), live=tuple(flatten(steps)), origin=Origin.of(steps)))
    else:
        for own in schema.pipelines:
            if own.primary:
                if transform is not None and schema.nesting is not None and own.outputs[0] not in schema.member_keys:
                    raise CacheError(
                        f"Name the member for `transform`, as in {{{schema.member_keys[0]!r}: transform}}."
                    )
                takes_annotations = own.members and not own.keywords
                annotations = (own.results[1:] or schema.annotations or own.members[1:]) if takes_annotations else ()
                pipeline = Pipeline(own.outputs[:1], annotations=annotations, optional=own.optional)
                added.append(dataclasses.replace(pipeline, live=tuple(flatten(transform)), origin=Origin.of(transform)))
    # An empty Compose counts, as steps may be put into it later.
    return [pipeline.over(pipeline.live) for pipeline in added if pipeline.origin.transforms]


def _append(pipelines: list[Pipeline], new: Pipeline) -> None:
    """Add a pipeline's steps to the last one for the same members, or else add it after all."""
    places = [place for place, pipeline in enumerate(pipelines) if pipeline.overlaps(new)]
    if places:
        last = pipelines[places[-1]].over(new.live if new.annotations else ())
        is_called_alike = last.outputs == new.members and not last.keywords and not last.is_operations
        if is_called_alike and (len(new.members) < 2 or last.annotations):
            origin = dataclasses.replace(last.origin, transforms=last.origin.transforms + new.origin.transforms)
            pipelines[places[-1]] = dataclasses.replace(last, live=last.live + new.live, origin=origin)
            return
    pipelines.append(new)
