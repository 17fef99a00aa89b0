"""Turns a closing `Views` step into one pipeline for each view, so that each can run in kernels."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from cachecomp.steps.adapters.views import branches_of, is_views
from cachecomp.steps.pipeline import Pipeline
from cachecomp.store.nesting import Nesting, own_nesting, replace_keys
from cachecomp.store.structure import Group, MemberKey, Node, member_node

_WHOLE = "sample"


class Expanded(NamedTuple):
    """A stored sample, what runs on it, and how the results are nested."""

    sample: Node
    pipelines: list[tuple[int, Pipeline]]  # Each with the position of the one that it came from.
    nesting: Nesting | None


def expand_views(sample: Node, pipelines: Sequence[Pipeline], nesting: Nesting | None) -> Expanded:
    """Expand all views that nothing else follows, and that no random step comes before."""
    todo = list(enumerate(pipelines))
    done: list[tuple[int, Pipeline]] = []
    while todo:
        position, pipeline = todo.pop(0)
        is_stored = all(member_node(sample, key) is not None for key in pipeline.members) or nesting is not None
        if not is_stored or not _can_expand(pipeline, [other for _, other in done], [other for _, other in todo]):
            done.append((position, pipeline))
            continue
        if not pipeline.members:
            sample, nesting = Group("dict", (sample,), (_WHOLE,)), _WHOLE
            pipeline = dataclasses.replace(pipeline, members=(_WHOLE,))
        views, nesting = _expand(pipeline, own_nesting(sample) if nesting is None else nesting)
        todo[:0] = [(position, view) for view in views]
    return Expanded(sample, done, nesting)


def _can_expand(pipeline: Pipeline, earlier: Sequence[Pipeline], later: Sequence[Pipeline]) -> bool:
    if not pipeline.live or not is_views(pipeline.live[-1]) or len(pipeline.members) > 1 or pipeline.keywords:
        return False
    if any(other.does_work and other.overlaps(pipeline) for other in (*earlier, *later)):
        return False
    return all(step.is_deterministic for step in pipeline.live[:-1])


def _expand(pipeline: Pipeline, nesting: Nesting) -> tuple[list[Pipeline], Nesting]:
    """Give a pipeline for each view, and the nesting with the views in the place of the pipeline's result."""
    branches, inner = branches_of(pipeline.live[-1])
    (result,) = pipeline.outputs

    def key_of(number: MemberKey) -> str:
        return f"{result!r}, view {number}"

    views = [
        dataclasses.replace(pipeline, live=pipeline.live[:-1] + steps, results=(key_of(number),))
        for number, steps in enumerate(branches)
    ]
    return views, replace_keys(nesting, lambda key: replace_keys(inner, key_of) if key == result else key)
