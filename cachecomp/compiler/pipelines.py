"""Adds a build's `transform=` to the source's pipelines, and cuts each into cached and live steps."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from cachecomp.errors import CacheError, suggest
from cachecomp.sources.source import Schema, Source
from cachecomp.steps.cut import cut
from cachecomp.steps.pipeline import Origin, Pipeline
from cachecomp.steps.recognise import flatten, is_from_library
from cachecomp.store.structure import Group, member_node


def cut_pipelines(source: Source, transform: Any, max_short_side: int | None) -> list[Pipeline]:
    """The source's pipelines, with the steps that the build adds to them, each cut."""
    schema = source.schema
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
        cached, live = cut(pipeline.live, schema.input if pipeline.primary and not earlier else "unknown")
        if any(other.live for other in earlier):  # Its input is made at load time, so nothing can be stored.
            cached, live = [], list(pipeline.live)
        limit = max_short_side if pipeline.primary else None
        result.append(dataclasses.replace(pipeline, cached=tuple(cached), live=tuple(live), max_short_side=limit))
    if result:
        result[0] = dataclasses.replace(result[0], origin=_with_stored_transforms(result[0].origin, source))
    return result


def pipelines_of(name: str, schema: Schema, pipelines: Sequence[Pipeline]) -> list[Pipeline]:
    """The pipelines that apply to one of the source's fields, with their members counted from that field."""
    if schema.sample == name:
        return list(pipelines)
    return [
        dataclasses.replace(pipeline, members=())
        for pipeline in pipelines
        if pipeline.members and member_node(schema.sample, pipeline.members[0]) == name
    ]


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
                takes_annotations = own.members and not own.keywords
                annotations = (schema.annotations or own.members[1:]) if takes_annotations else ()
                live = tuple(flatten(transform))
                added.append(Pipeline(own.members[:1], live=live, annotations=annotations, origin=Origin.of(transform)))
    # An empty Compose counts, as steps may be put into it later.
    return [pipeline.over(pipeline.live) for pipeline in added if pipeline.origin.transforms]


def _append(pipelines: list[Pipeline], new: Pipeline) -> None:
    """Add a pipeline's steps to the last one for the same members, or else add it after all."""
    places = [place for place, pipeline in enumerate(pipelines) if pipeline.overlaps(new)]
    if places:
        last = pipelines[places[-1]].over(new.live if new.annotations else ())
        is_called_alike = last.members == new.members and not last.keywords
        if is_called_alike and (len(new.members) < 2 or last.annotations):
            origin = dataclasses.replace(last.origin, transforms=last.origin.transforms + new.origin.transforms)
            pipelines[places[-1]] = dataclasses.replace(last, live=last.live + new.live, origin=origin)
            return
    pipelines.append(new)
