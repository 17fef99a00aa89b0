"""The nesting of a sample: which fields it is made of, and how they are put together again."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from cachecomp.store.composite import CompositeType, from_parts, named_tuple, parts_of
from cachecomp.store.image_info import INFO, info_name, pack_image_info, restore_image_info
from cachecomp.store.leaf import Leaf, encode, is_plain
from cachecomp.store.packing import PACKED, decoder, is_other_array, pack

MemberKey = int | str
ContainerType = Literal["tuple", "list", "dict", "namedtuple"]


class Group(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A part of a sample that has members: a container, or a composite value that is stored in several fields."""

    type: Literal[ContainerType, CompositeType]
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
    """How one value is stored: its nesting, and the type and rank of each field."""

    node: Node
    leaves: dict[str, Leaf]
    ranks: tuple[int, ...]  # How many dimensions each field has.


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
        leaf, array = _encode(value)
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


def _encode(value: Any) -> tuple[Leaf, NDArray[Any]]:
    is_large_int = type(value) is int and not -(2**63) <= value < 2**63
    if value is None or isinstance(value, list | Mapping) or is_large_int or is_other_array(value):
        return PACKED, np.frombuffer(pack(value), np.uint8)
    return encode(value)


def _as_group(value: Any) -> tuple[Group, Sequence[Any]] | None:
    """A value's group, whose members have no names yet, and their values. None for a value that fills one field."""
    if composite := parts_of(value):
        kind, parts = composite
        return Group(kind, ("",) * len(parts), tuple(parts)), list(parts.values())
    return open_container(value)


def open_container(value: Any, plain_lists: bool = False) -> tuple[Group, Sequence[Any]] | None:
    """A container's group, whose members have no names yet, and their values.

    None for any other value, and for containers that are packed whole: a dict with keys other than strings and
    integers, and without `plain_lists` a list of plain data.
    """
    if isinstance(value, Mapping):
        if all(type(key) in (int, str) for key in value):
            return Group("dict", ("",) * len(value), tuple(value)), list(value.values())
    elif isinstance(value, tuple):
        if fields := getattr(value, "_fields", None):
            return Group("namedtuple", ("",) * len(value), fields, type(value).__name__), value
        return Group("tuple", ("",) * len(value)), value
    elif isinstance(value, list) and (plain_lists or not is_plain(value)):
        return Group("list", ("",) * len(value)), value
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
            return named_tuple(group.name, group.keys, *members)
    return from_parts(group.type, dict(zip(map(str, group.keys or ()), members, strict=True)))


def value_of(layout: Layout, arrays: Sequence[NDArray[Any]], node: Node) -> Any:
    """The inverse of `flatten_sample`, for the part of the value under a node of its layout."""
    named = dict(zip(layout.leaves, arrays, strict=True))

    def field(name: str) -> Any:
        value = decoder(layout.leaves[name])(np.array(named[name], order="C"))
        if layout.leaves[name].kind == "pil":
            restore_image_info(value, named[info_name(name)].tobytes())
        return value

    return builder(node, lambda name: lambda row: field(name))(0)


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


def key_of_field(sample: Node, name: str) -> MemberKey | None:
    """The key of the member that a field is, or None if it is the whole sample. The inverse of `member_node`."""
    return sample.member_keys[sample.members.index(name)] if isinstance(sample, Group) else None
