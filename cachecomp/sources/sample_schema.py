"""Infers a dataset's schema from one of its samples: which member is the image, and what goes with it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from cachecomp.sources.source import Schema
from cachecomp.steps.cut import Input
from cachecomp.steps.pipeline import Pipeline
from cachecomp.store.leaf import encode, is_plain
from cachecomp.store.structure import MemberKey


def infer_schema(example: Any, pipelines: Sequence[Pipeline], unsplit_because: str | None) -> Schema:
    """The schema of a dataset with such samples, before the pipelines that were taken out of it."""
    members = _members(example)
    annotations = [key for key, value in members.items() if _is_annotation(value)]
    images = [key for key, value in members.items() if _is_image(value) and key not in annotations]
    image_key = next(iter(images or members), None)
    beside = tuple(key for key in annotations if key != image_key)

    main = _pipeline_of(image_key, images, pipelines)
    if main is None:
        main = Pipeline(() if image_key is None else (image_key,), annotations=beside)
        pipelines = [main, *pipelines]
    marked = []
    for pipeline in pipelines:
        is_another_view = len(pipeline.members) == 1 and pipeline.members[0] in images and pipeline.live == main.live
        marked.append(dataclasses.replace(pipeline, primary=pipeline is main or is_another_view))

    resizable = {pipeline.members[0] for pipeline in marked if pipeline.primary and len(pipeline.members) == 1}
    return Schema(
        sample="",
        pipelines=marked,
        input=input_of(members[main.members[0]] if main.members else example),
        member_keys=tuple(members),
        annotations=beside,
        can_shrink=not members or (not beside and bool(resizable) and set(images) <= resizable),
        unsplit_because=unsplit_because,
    )


def input_of(value: Any) -> Input:
    """What a pipeline that is given this value starts from."""
    try:
        leaf, _ = encode(value)
    except (TypeError, OverflowError):
        return "unknown"
    if leaf.dtype != "uint8":
        return "wide"
    return "8-bit" if leaf.kind in ("pil", "tensor", "Image") else "unknown"


def _members(sample: Any) -> dict[MemberKey, Any]:
    if isinstance(sample, Mapping):
        return dict(sample)
    if isinstance(sample, tuple | list) and not is_plain(sample):
        return dict(enumerate(sample))
    return {}


def _pipeline_of(
    image_key: MemberKey | None, images: Sequence[MemberKey], pipelines: Sequence[Pipeline]
) -> Pipeline | None:
    """The first pipeline that is given the image, or failing that any image."""
    for pipeline in pipelines:
        if image_key in pipeline.members or not pipeline.members:
            return pipeline
    return next((pipeline for pipeline in pipelines if set(pipeline.members) & set(images)), None)


def _is_image(value: Any) -> bool:
    return hasattr(value, "getbands") or getattr(value, "ndim", 0) > 1


def _is_annotation(value: Any) -> bool:
    """Whether it is or holds what v2 transforms move along with an image."""
    if isinstance(value, Mapping):
        return any(map(_is_annotation, value.values()))
    if isinstance(value, tuple | list):
        return any(map(_is_annotation, value))
    return type(value).__name__ in ("Mask", "BoundingBoxes", "KeyPoints")
