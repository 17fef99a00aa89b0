"""Which members of a cache's samples are the model's input images, as far as its schema and pipelines tell."""

from collections.abc import Sequence

from cachecomp.steps.pipeline import Pipeline
from cachecomp.store.leaf import is_image
from cachecomp.store.manifest import FieldRecord, Manifest
from cachecomp.store.nesting import Container, Nesting, keys_in
from cachecomp.store.structure import Group, MemberKey, member_node

IMAGE_NAMES = ("image", "images", "img", "imgs", "pixel_values")


def image_keys(manifest: Manifest, pipelines: Sequence[Pipeline]) -> tuple[MemberKey | None, ...]:
    """The keys of the input images; None stands for a whole sample. Empty where only a batch can tell.

    An image beside the first may be a target, so it counts only where it is another view.
    """
    sample = manifest.sample
    if manifest.nesting is not None:
        return _keys_of_views(manifest.nesting, pipelines)
    if not (isinstance(sample, Group) and sample.is_container):
        return (None,) if _image_field(manifest, None) else ()
    primary = [pipeline.members[0] for pipeline in pipelines if pipeline.primary and pipeline.members]
    candidates = [key for key in sample.member_keys if key in IMAGE_NAMES] or primary
    if not candidates or not (first := _image_field(manifest, candidates[0])):
        return ()
    keys = [candidates[0]]
    for pipeline in pipelines:
        if len(pipeline.members) != 1 or pipeline.members[0] in keys:
            continue
        if field := _image_field(manifest, pipeline.members[0]):
            same_pixels = pipeline.primary and _checksums(field) == _checksums(first)
            if same_pixels or _is_augmented(pipeline):
                keys.append(pipeline.members[0])
    return tuple(keys)


def _keys_of_views(nesting: Nesting, pipelines: Sequence[Pipeline]) -> tuple[MemberKey | None, ...]:
    """The members of a finished sample that are or hold the input, or another view of it."""
    views = {pipeline.outputs[0] for pipeline in pipelines if pipeline.primary or _is_augmented(pipeline)}
    if not isinstance(nesting, Container):
        return ()
    members = zip(nesting.member_keys, nesting.members, strict=True)
    return tuple(key for key, member in members if not views.isdisjoint(keys_in(member)))


def _image_field(manifest: Manifest, key: MemberKey | None) -> FieldRecord | None:
    """The field of a member, if that member is one image."""
    node = member_node(manifest.sample, key)
    if not isinstance(node, str):
        return None
    field = manifest.fields[node]
    return field if is_image(field.leaf, field.shape) else None


def _checksums(field: FieldRecord) -> list[str]:
    return [shard.checksum for shard in field.shards]


def _is_augmented(pipeline: Pipeline) -> bool:
    """Whether it has random steps of its own. A target has none, or it would not stay aligned with the input."""
    return any(step.is_random for step in pipeline.live)
