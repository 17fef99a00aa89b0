"""The nesting of a sample: which fields it is made of, and how they are put together again."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from cachecomp.store.image_info import INFO, info_name, pack_image_info, restore_image_info
from cachecomp.store.leaf import Leaf, encode, is_plain

MemberKey = int | str


class Group(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A part of a sample that has members: a container, or (the last three types) a value stored in several fields."""

    type: Literal["tuple", "list", "dict", "namedtuple", "BoundingBoxes", "KeyPoints", "palette image"]
    members: "tuple[str | Group, ...]"
    keys: tuple[MemberKey, ...] | None = None
    name: str | None = None  # A namedtuple's.

    @property
    def is_container(self) -> bool:
        """Whether the user sees its members."""
        return self.type in ("tuple", "list", "dict", "namedtuple")

    @property
    def member_keys(self) -> Sequence[MemberKey]:
        """What the user indexes it with to get each member."""
        if self.type == "dict":
            return self.keys or ()
        return range(len(self.members))


Node = str | Group  # A str names a field.


class Layout(msgspec.Struct, frozen=True):
    """How one value is stored: its nesting, and the type and rank of each field. All rows must have the same."""

    node: Node
    leaves: dict[str, Leaf]
    ranks: tuple[int, ...]  # How many dimensions each field has.

    def __str__(self) -> str:
        ranks = dict(zip(self.leaves, self.ranks, strict=True))
        return str(outline(self.node, lambda name: f"{ranks[name]}-d {self.leaves[name]}")).replace("'", "")


def flatten_sample(value: Any, name: str) -> tuple[Layout, list[NDArray[Any]]]:
    """Split a value into its layout, with fields named after `name`, and an array for each field.

    Each PIL image is followed by a field for its `info`, which the layout's node does not name.
    """
    leaves: dict[str, Leaf] = {}
    arrays = []

    def visit(value: Any, name: str) -> Node:
        if opened := _as_group(value):
            group, members = opened
            names = [f"{name}.{key}" if name else str(key) for key in group.keys or range(len(members))]
            return msgspec.structs.replace(group, members=tuple(map(visit, members, names)))
        name = name or "sample"
        leaf, array = encode(value)
        while name in leaves or (leaf.kind == "pil" and info_name(name) in leaves):
            name += "_"
        leaves[name] = leaf
        arrays.append(array)
        if leaf.kind == "pil":
            leaves[info_name(name)] = INFO
            arrays.append(np.frombuffer(pack_image_info(value), np.uint8))
        return name

    node = visit(value, name)
    return Layout(node, leaves, tuple(array.ndim for array in arrays)), arrays


def _as_group(value: Any) -> tuple[Group, Sequence[Any]] | None:
    """A value's group, still without members, and those members' values. None for a value that fills one field."""
    kind: Any = type(value).__name__
    if isinstance(value, Mapping):
        if not all(type(key) in (int, str) for key in value):
            raise TypeError("a dict whose keys are not strings or integers cannot be stored")
        return Group("dict", (), tuple(value)), list(value.values())
    if isinstance(value, tuple):
        fields = getattr(value, "_fields", None)
        if fields:
            return Group("namedtuple", (), fields, kind), value
        return Group("tuple", ()), value
    if isinstance(value, list) and not is_plain(value):
        return Group("list", ()), value
    if kind in ("BoundingBoxes", "KeyPoints") and hasattr(value, "canvas_size"):
        settings = {"canvas_size": list(map(int, value.canvas_size))}
        if kind == "BoundingBoxes":
            settings |= {"format": value.format.name, "clamping_mode": value.clamping_mode}
        return Group(kind, (), ("data", *settings)), [value.numpy(force=True), *settings.values()]
    if hasattr(value, "getpalette") and value.mode == "P":
        mode = value.palette.mode if value.palette else "RGB"
        members = [np.asarray(value), bytes(value.getpalette(mode) or ()), mode, pack_image_info(value)]
        return Group("palette image", (), ("data", "palette", "mode", "info")), members
    return None


def unflatten_sample(group: Group, members: Sequence[Any]) -> Any:
    """Put the values of a group's members together again."""
    match group.type:
        case "tuple":
            return tuple(members)
        case "list":
            return list(members)
        case "dict":
            return dict(zip(group.keys or (), members, strict=True))
        case "namedtuple":
            return _named(group.name, group.keys, *members)
        case "palette image":
            return _palette_image(**dict(zip(map(str, group.keys or ()), members, strict=True)))
    from torchvision import tv_tensors

    settings = dict(zip(map(str, group.keys or ()), members, strict=True))
    return getattr(tv_tensors, group.type)(**settings | {"canvas_size": tuple(settings["canvas_size"])})


def _palette_image(
    data: NDArray[Any], palette: bytes, mode: str = "RGB", info: bytes = b"", transparency: Sequence[Any] = (None,)
) -> Any:
    """Rebuild a PIL image of mode P. Format version 1 has `transparency`, in a list, for `mode` and `info`."""
    from PIL import Image

    image = Image.fromarray(data)
    image.putpalette(palette, mode)
    restore_image_info(image, info)
    if transparency[0] is not None:
        image.info["transparency"] = transparency[0]
    return image


def _named(name: str | None, keys: tuple[MemberKey, ...] | None, *members: Any) -> Any:
    return _named_type(name, keys)(*members)


@functools.cache
def _named_type(name: Any, keys: Any) -> Any:
    """A stand-in for the user's namedtuple, which opening a cache must not import."""
    base = collections.namedtuple(name, keys, rename=True)  # type: ignore[misc]
    return type(name, (base,), {"__slots__": (), "__reduce__": lambda self: (_named, (name, keys, *self))})


def builder(node: Node, field: Callable[[str], Callable[[int], Any]]) -> Callable[[int], Any]:
    """Make a function from a row's index to its sample, given a function to its value for each field."""
    if isinstance(node, str):
        return field(node)
    members = [builder(member, field) for member in node.members]
    if node.type == "tuple" and len(members) == 2:  # By far the most usual, and a third quicker this way.
        first, second = members
        return lambda row: (first(row), second(row))
    if node.type == "dict":
        items = list(zip(node.member_keys, members, strict=True))
        return lambda row: {key: member(row) for key, member in items}
    return lambda row: unflatten_sample(node, [member(row) for member in members])


def outline(node: Node, field: Callable[[str], Any]) -> Any:
    """The nesting in dicts and tuples alone, for messages."""
    if isinstance(node, str):
        return field(node)
    members = [outline(member, field) for member in node.members]
    return dict(zip(node.keys, members, strict=True)) if node.keys else tuple(members)


def field_names(node: Node) -> list[str]:
    """The fields under a node, in order."""
    if isinstance(node, str):
        return [node]
    return [name for member in node.members for name in field_names(member)]


def substitute(node: Node, nodes: Mapping[str, Node]) -> Node:
    """Replace the fields that `nodes` names."""
    if isinstance(node, str):
        return nodes.get(node, node)
    return msgspec.structs.replace(node, members=tuple(substitute(member, nodes) for member in node.members))


def member_node(node: Node, key: MemberKey | None) -> Node | None:
    """The part of a sample under a key; the key None means all of it."""
    if key is None:
        return node
    if isinstance(node, Group) and node.is_container and key in node.member_keys:
        return node.members[node.member_keys.index(key)]
    return None
