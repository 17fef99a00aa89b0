"""Adds a build's `transform=` to the source's pipelines, and cuts each into cached and live steps."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from cachecomp.errors import CacheError, suggest
from cachecomp.sources.source import Source
from cachecomp.steps.cut import cut
from cachecomp.steps.pipeline import Origin, Pipeline
from cachecomp.steps.recognise import flatten, is_torchvisions
from cachecomp.store.structure import Group


def cut_pipelines(source: Source, transform: Any, max_short_side: int | None) -> list[Pipeline]:
    """The source's pipelines, with the steps that the build adds to them, each cut."""
    if max_short_side and not source.can_shrink:
        raise CacheError(
            "max_short_side would shrink the image but not the masks, boxes or other images beside it. "
            "Begin the dataset's pipeline with a v2.Resize of them all instead."
        )
    result: list[Pipeline] = []
    for pipeline in _with_added_steps(source, transform):
        earlier = [each for each in result if each.overlaps(pipeline)]
        given = source.given if pipeline.primary and not earlier else "unknown"
        cached, live = ([], list(pipeline.live)) if any(each.live for each in earlier) else cut(pipeline.live, given)
        limit = max_short_side if pipeline.primary else None
        result.append(dataclasses.replace(pipeline, cached=tuple(cached), live=tuple(live), max_short_side=limit))
    if result:
        result[0] = dataclasses.replace(result[0], origin=_with_stored_transforms(result[0].origin, source))
    return result


def _with_stored_transforms(origin: Origin, source: Source) -> Origin:
    """Adds the transforms that stay inside a dataset or loader, so that the cache notices when they are edited."""
    code = [each for rowset in source.rowsets.values() for each in rowset.load.own_code]
    return dataclasses.replace(origin, stored=tuple(filter(is_torchvisions, code)))


def _with_added_steps(source: Source, transform: Any) -> list[Pipeline]:
    pipelines = list(source.pipelines)
    keys = source.sample.member_keys if isinstance(source.sample, Group) else source.keys
    added = []
    for key, each in transform.items() if isinstance(transform, Mapping) else ():
        if type(key) not in (int, str) or key not in keys:
            raise CacheError(f"The samples have no member {key!r}. {suggest(key, keys)}")
        added.append(Pipeline((key,), live=tuple(flatten(each)), origin=Origin.of(each)))
    for own in [each for each in pipelines if each.primary and not isinstance(transform, Mapping)]:
        beside = () if not own.members or own.keywords else source.annotations or own.members[1:]
        steps = tuple(flatten(transform))
        added.append(Pipeline(own.members[:1], live=steps, annotations=beside, origin=Origin.of(transform)))
    # An empty Compose counts, as steps may be put into it later.
    for new in [each.over(each.live) for each in added if each.origin.transforms]:
        place = max((n for n, each in enumerate(pipelines) if each.overlaps(new)), default=None)
        last = None if place is None else pipelines[place].over(new.live if new.annotations else ())
        joins = last and (last.members, last.keywords) == (new.members, ())
        if place is not None and last and joins and (len(new.members) < 2 or last.annotations):
            origin = dataclasses.replace(last.origin, transforms=last.origin.transforms + new.origin.transforms)
            pipelines[place] = dataclasses.replace(last, live=last.live + new.live, origin=origin)
        else:
            pipelines.append(new)
    return pipelines
