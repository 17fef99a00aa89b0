"""Infers a dataset's schema from one of its samples: which member is the image, and what goes with it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from cachecomp.sources.datasets.splitting import SplitDataset
from cachecomp.sources.source import Schema
from cachecomp.steps.cut import Input
from cachecomp.steps.pipeline import Pipeline
from cachecomp.store.layouts import is_blank
from cachecomp.store.leaf import encode
from cachecomp.store.nesting import keys_in
from cachecomp.store.structure import MemberKey, open_container


def infer_schema(example: Any, split: SplitDataset) -> Schema:
    """The schema of a dataset that stores such samples, before the pipelines that were taken out of it."""
    members = _members(example)
    annotations = [key for key, value in members.items() if _is_annotation(value)]
    images = [key for key, value in members.items() if _is_image(value) and key not in annotations]
    image_key = next(iter(images or members), None)
    beside = tuple(key for key in annotations if key != image_key)

    pipelines = list(split.pipelines)
    main = _pipeline_of(image_key, images, [pipeline for pipeline in pipelines if pipeline.origin.transforms])
    if main is None:
        main = Pipeline(() if image_key is None else (image_key,), annotations=beside, optional=image_key is not None)
        pipelines = [main, *pipelines]
    marked = []
    for pipeline in pipelines:
        takes_image = len(pipeline.members) == 1 or (pipeline.members and pipeline.keywords == main.keywords != ())
        is_another_view = bool(takes_image) and pipeline.members[0] in images and _are_alike(pipeline, main)
        marked.append(dataclasses.replace(pipeline, primary=pipeline is main or is_another_view))

    resizable = {pipeline.members[0] for pipeline in marked if pipeline.primary and len(pipeline.members) == 1}
    if split.nesting is not None:  # An image that is also given as it is must keep its size.
        resizable -= {pipeline.members[0] for pipeline in marked if pipeline.results} & set(keys_in(split.nesting))
    return Schema(
        sample="",
        pipelines=marked,
        input=input_of(members.get(main.members[0]) if main.members else example),
        member_keys=tuple(members) if split.nesting is None else tuple(keys_in(split.nesting)),
        annotations=beside,
        can_shrink=not members or (not beside and bool(resizable) and set(images) <= resizable),
        nesting=split.nesting,
        unsplit_because=split.unsplit_because,
    )


def fullest(samples: Sequence[Any]) -> Any:
    """The sample that tells most of a dataset. Others may be None, lack their boxes, or have an unusual image."""

    def rank(sample: Any) -> tuple[int, ...]:
        values = list(_members(sample).values()) or [sample]
        images = list(filter(_is_image, values))
        in_8_bits = [image for image in images if input_of(image) == "8-bit"]
        present = [value for value in values if not is_blank(value)]
        return sum(map(_is_annotation, values)), len(images), len(in_8_bits), len(present)

    return max(samples, key=rank, default=None)


def _are_alike(one: Pipeline, other: Pipeline) -> bool:
    """Whether two pipelines are uses of one transform, which an assignment would replace for both."""
    return bool(one.origin.transforms) and list(map(id, one.origin.transforms)) == list(
        map(id, other.origin.transforms)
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
    if opened := open_container(sample):
        group, values = opened
        return dict(zip(group.member_keys, values, strict=True))
    return {}


def _pipeline_of(
    image_key: MemberKey | None, images: Sequence[MemberKey], pipelines: Sequence[Pipeline]
) -> Pipeline | None:
    """The first pipeline that is given the image, or failing that any image. A dataset's `transform` comes first."""
    pipelines = sorted(pipelines, key=lambda pipeline: not pipeline.primary)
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
