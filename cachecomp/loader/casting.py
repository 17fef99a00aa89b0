"""Giving the model's input in a batch its `dtype` and `memory_format`. Targets are left as they are."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from cachecomp.batch.inputs import IMAGE_NAMES
from cachecomp.errors import suggest
from cachecomp.loader.nested import leaves, map_leaves, members_of, with_members
from cachecomp.store.structure import MemberKey

Dtypes = torch.dtype | Mapping[MemberKey, torch.dtype] | None
Change = Callable[[torch.Tensor], torch.Tensor]
_TARGET_TYPES = ("Mask", "BoundingBoxes", "KeyPoints")
_TARGET_NAMES = ("target", "targets", "label", "labels", "y", "mask", "masks", "depth", "gt")


class _Ambiguous(Exception):
    """Nothing tells which of these members is the input."""

    def __init__(self, keys: Iterable[Any]) -> None:
        self.keys = list(keys)


@dataclass(frozen=True)
class Cast:
    """Applies `dtype` and `memory_format` to a batch. What a kernel wrote in that form is not copied again."""

    dtype: Dtypes
    memory_format: torch.memory_format | None
    images: tuple[MemberKey | None, ...] = ()  # As `image_keys` gives them.
    own_collate: bool = False  # The batch need not be laid out as the samples are.
    batched: bool = True

    @property
    def has_work(self) -> bool:
        """Whether a dtype or a memory format was asked for."""
        return bool(self.dtype or self.memory_format)

    def fused_dtypes(self) -> dict[MemberKey | None, torch.dtype]:
        """Gives the members that a kernel may write in their final dtype, which leaves nothing to do for them here."""
        if self.own_collate or not self.batched or self.dtype is None:
            return {}
        if isinstance(self.dtype, Mapping):
            return dict(self.dtype.items())
        return dict.fromkeys(self.images, self.dtype)

    def fused_channels_last(self) -> tuple[MemberKey | None, ...]:
        """Gives the members that a kernel may write with their channels last."""
        fused = self.memory_format == torch.channels_last and self.batched and not self.own_collate
        return self.images if fused else ()

    def __call__(self, batch: Any) -> Any:
        if self.own_collate and _is_list_of_samples(batch):
            cast_sample = Cast(self.dtype, self.memory_format, self.images)
            return [cast_sample(sample) for sample in batch]
        if isinstance(self.dtype, Mapping):
            batch = _cast_named(batch, self.dtype)
        elif self.dtype:
            batch = self._cast_inputs(batch, self.dtype)
        if self.memory_format:
            try:
                batch = self._map_inputs(batch, self._laid_out)
            except _Ambiguous:  # A layout changes no value, so it is safe to give it to all.
                batch = _map_tensors(batch, self._laid_out)
        return batch

    def _cast_inputs(self, batch: Any, dtype: torch.dtype) -> Any:
        def cast(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.dtype == torch.uint8 and _looks_like_images(tensor):
                raise ValueError(f"dtype={dtype} needs floating-point images, and these are uint8. End with ToTensor.")
            return tensor.to(dtype) if tensor.is_floating_point() else tensor

        try:
            return self._map_inputs(batch, cast)
        except _Ambiguous as error:
            raise ValueError(
                f"dtype={dtype} is for the model's input, but nothing tells which of the members {error.keys} that is. "
                f"Name the members to cast, as in dtype={{key: {dtype}}}, or cast nested ones in batch_transform."
            ) from None

    def _laid_out(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.memory_format == torch.channels_last and tensor.ndim != 4:
            return tensor
        return tensor.contiguous(memory_format=self.memory_format or torch.contiguous_format)

    def _map_inputs(self, batch: Any, change: Change) -> Any:
        """Applies `change` to the tensors of the model's input."""
        members = members_of(batch)
        if not members or None in self.images:
            return _map_within(batch, change)
        keys = [key for key in self.images if key in members]
        if self.own_collate:
            keys = [key for key in keys if any(map(_looks_like_images, leaves(members[key])))]
        keys = keys or _guess_inputs(batch, members, has_image=bool(self.images))
        return with_members(batch, {key: _map_within(members[key], change) for key in keys})


def _guess_inputs(batch: Any, members: dict[Any, Any], has_image: bool) -> list[Any]:
    """Picks the keys of the input, where the schema does not tell them. It may still tell that there is an image."""
    if isinstance(batch, Mapping):
        return _inputs_of_dict(members)
    in_colour = [key for key, member in members.items() if _is_in_colour(member)]
    first = leaves(members[0])
    if len(in_colour) != 1 or any(map(_looks_like_images, first)):
        return [0]
    if has_image:
        return in_colour
    if any(map(_is_float, first)):
        return [0]
    # Integers come first. A label for each sample is a target, but token ids may be the input for an image.
    if any(isinstance(leaf, torch.Tensor) and leaf.ndim > members[in_colour[0]].ndim - 3 for leaf in first):
        raise _Ambiguous(members)
    return in_colour


def _inputs_of_dict(members: Mapping[Any, Any]) -> list[Any]:
    """Picks the members that are named as images or input images, or else the only image in colour, targets aside."""
    if named := [key for key in members if key in IMAGE_NAMES]:
        return named
    images = [key for key, member in members.items() if _looks_like_images(member) and key not in _TARGET_NAMES]
    if named := [key for key in images if key in ("input", "inputs")]:
        return named
    if len(images) == 1 and _is_in_colour(members[images[0]]):
        return images
    raise _Ambiguous(members)


def _map_within(member: Any, change: Change) -> Any:
    """Changes an input's tensors: its images if it holds any, as a list of views does, and else all.

    A dict may hold targets as well, as where a step makes both from one image.
    """
    if isinstance(member, Mapping) and (
        any(key in IMAGE_NAMES for key in member) or sum(map(_is_float, leaves(member))) > 1
    ):
        return with_members(member, {key: _map_within(member[key], change) for key in _inputs_of_dict(member)})
    has_images = any(map(_looks_like_images, leaves(member)))

    def change_input(tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor).__name__ in _TARGET_TYPES or (has_images and not _looks_like_images(tensor)):
            return tensor
        return change(tensor)

    return _map_tensors(member, change_input)


def _cast_named(batch: Any, dtypes: Mapping[MemberKey, torch.dtype]) -> Any:
    members = members_of(batch)
    changed = {}
    for key, dtype in dtypes.items():
        if key not in members:
            raise ValueError(f"dtype names the member {key!r}, which the batch lacks. {suggest(key, members)}")
        if not any(map(_is_float, leaves(members[key]))):
            raise ValueError(f"dtype names the member {key!r}, which holds no floating-point tensor.")
        changed[key] = _cast_floats(members[key], dtype)
    return with_members(batch, changed)


def _cast_floats(member: Any, dtype: torch.dtype) -> Any:
    return map_leaves(member, lambda leaf: leaf.to(dtype) if _is_float(leaf) else leaf)


def _map_tensors(value: Any, change: Change) -> Any:
    return map_leaves(value, lambda leaf: change(leaf) if isinstance(leaf, torch.Tensor) else leaf)


def _is_list_of_samples(batch: Any) -> bool:
    """Whether a `collate_fn` has left the samples as they were, as `list` does."""
    if type(batch) is not list or not batch:
        return False
    if all(isinstance(sample, Mapping) for sample in batch):
        return all(sample.keys() == batch[0].keys() for sample in batch)
    if not all(isinstance(sample, tuple | list) for sample in batch):
        return False
    # Unlike the rows of `zip(*samples)`, samples are alike in the kinds of their members.
    kinds = [[(type(member), getattr(member, "ndim", None)) for member in sample] for sample in batch]
    return all(kind == kinds[0] for kind in kinds) and (len(batch) != 2 or len(set(kinds[0])) > 1)


def _looks_like_images(value: Any) -> bool:
    """Whether it is a tensor of one or more images with their channels first."""
    return isinstance(value, torch.Tensor) and value.ndim >= 3 and value.shape[-3] <= 4


def _is_in_colour(value: Any) -> bool:
    return _looks_like_images(value) and value.shape[-3] == 3


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
