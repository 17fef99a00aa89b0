"""Irregular rows: those that do not fit the layout of their field, such as a None or a dict with a key more.

Such a row's fields hold the members that do fit, and zeros in the place of the others. A *patch*, in an extra field,
has the rest. So regular rows are stored and read as if there were no others.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from cachecomp.store.leaf import Leaf
from cachecomp.store.packing import undecodable, unpack
from cachecomp.store.structure import ContainerType, Group, MemberKey, Node, member_node, unflatten_sample

PATCHES = Leaf("bytes", "uint8")


class ContainerPatch(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """A container as the row has it, with a patch for each member."""

    type: ContainerType
    members: "tuple[bytes | ContainerPatch | None, ...]"
    keys: tuple[MemberKey, ...] | None = None
    name: str | None = None

    @property
    def group(self) -> Group:
        """The container as a node, whose members are still to be named."""
        return Group(self.type, ("",) * len(self.members), self.keys, self.name)

    @property
    def by_key(self) -> "dict[MemberKey, Patch]":
        return dict(zip(self.group.member_keys, self.members, strict=True))


# None: the value is as the fields in its place hold it. Bytes: it is this packed value instead.
Patch = bytes | ContainerPatch | None
_DECODER = msgspec.msgpack.Decoder(Patch)


def patches_name(field: str) -> str:
    """The name of the extra field that holds the patches for one of the source's fields."""
    return f"patches {field}".strip()


def encode_patch(patch: Patch) -> bytes:
    """A patch as it is stored. That of a regular row is empty."""
    return b"" if patch is None else msgspec.msgpack.encode(patch)


def decode_patch(data: bytes | memoryview, node: Node) -> Patch:
    """The inverse of `encode_patch`. Raises CacheError unless it is a patch for this node."""
    if not len(data):
        return None
    try:
        patch: Patch = _DECODER.decode(data)
        _check(patch, node)
    except (msgspec.MsgspecError, ValueError, TypeError, RecursionError) as error:
        raise undecodable(error) from None
    return patch


def _check(patch: Patch, node: Node | None) -> None:
    if isinstance(patch, bytes):
        return
    if node is None:
        raise ValueError("it refers to a member that is not stored")
    if patch is not None:
        unflatten_sample(patch.group, patch.members)  # It raises for keys or a name that no such container has.
        for key, member in patch.by_key.items():
            _check(member, member_node(node, key))


def patched(patch: Patch, node: Node | None, value_of: Callable[[Node], Any]) -> Any:
    """A row's value, given a function to what its fields hold under any node."""
    if isinstance(patch, bytes):
        return unpack(patch)
    assert node is not None
    if patch is None:
        return value_of(node)
    members = [patched(member, member_node(node, key), value_of) for key, member in patch.by_key.items()]
    return unflatten_sample(patch.group, members)
