"""The nesting of a finished sample, where that differs from the stored one's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import msgspec

from cachecomp.store.structure import Group, MemberKey, Node, unflatten_sample


class Container(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A tuple, list, dict or namedtuple. Each member is another, or the key of a value that is put in its place."""

    type: Literal["tuple", "list", "dict", "namedtuple"]
    members: "tuple[int | str | Container, ...]"
    keys: tuple[MemberKey, ...] | None = None
    name: str | None = None  # A namedtuple's.

    @property
    def member_keys(self) -> Sequence[MemberKey]:
        """What the user indexes it with to get each member."""
        return self.group(self.members).member_keys

    def group(self, members: Sequence[Any]) -> Group:
        """The same container as a node of stored fields."""
        return Group(self.type, tuple(members), self.keys, self.name)


Nesting = MemberKey | Container


def nest(nesting: Nesting, values: Mapping[Any, Any] | Sequence[Any]) -> Any:
    """Put values in their places."""
    if isinstance(nesting, Container):
        return unflatten_sample(nesting.group(()), [nest(member, values) for member in nesting.members])
    return values[nesting]  # type: ignore[index]


def keys_in(nesting: Nesting) -> list[MemberKey]:
    """The keys of the values in a nesting, in order."""
    if isinstance(nesting, Container):
        return [key for member in nesting.members for key in keys_in(member)]
    return [nesting]


def replace_keys(nesting: Nesting, replacement: Callable[[MemberKey], Nesting]) -> Nesting:
    """Put another key, or a container, in the place of each key."""
    if isinstance(nesting, Container):
        members = tuple(replace_keys(member, replacement) for member in nesting.members)
        return msgspec.structs.replace(nesting, members=members)
    return replacement(nesting)


def own_nesting(sample: Node) -> Container:
    """The nesting that leaves each member of a stored container in its place."""
    assert isinstance(sample, Group)
    return Container(sample.type, tuple(sample.member_keys), sample.keys, sample.name)  # type: ignore[arg-type]
