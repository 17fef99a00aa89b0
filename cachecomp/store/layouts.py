"""Chooses the layout that suits most of some values, by which all rows of a field are then stored."""

import collections
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from cachecomp.store.packing import UNSTORABLE
from cachecomp.store.structure import Group, flatten_sample, open_container, unflatten_sample

_USUAL_SHARE = 0.75  # A container whose members vary more often than this allows is packed whole.
_MOST_FIELDS = 256  # Of one list, such as a tokenizer's padded offsets. A build has a file open for each field.


def is_blank(value: Any) -> bool:
    """Whether a sample tells nothing of the others' structure, being None or an empty container."""
    return value is None or (isinstance(value, Mapping | tuple | list) and not value)


def may_vary(samples: Sequence[Any]) -> bool:
    """Whether these few samples leave doubt of what is typical: they differ, or hold lists or missing values."""
    if len({_form(sample) for sample in samples}) > 1:
        return True
    opened = [container for sample in samples if (container := open_container(sample))]
    if not opened:
        return any(sample is None or 0 in getattr(sample, "shape", ()) for sample in samples)
    if opened[0][0].type == "list" or not opened[0][1]:
        return True
    return any(map(may_vary, zip(*(members for _, members in opened), strict=True)))


def typical(samples: Sequence[Any]) -> Any:
    """A made-up sample whose layout the most of these fit. Each of its values is the smallest of its kind.

    A member that varies in structure is None in it, since the field for a None is packed, and takes any value.
    """
    return _typical([sample for sample in samples if not is_blank(sample)] or samples, is_root=True)


def _typical(values: Sequence[Any], is_root: bool = False) -> Any:
    forms = list(map(_form, values))
    form, count = collections.Counter(forms).most_common(1)[0]
    alike = [value for value, other in zip(values, forms, strict=True) if other == form]
    if not isinstance(form, Group):
        return min(alike, key=_size)
    if form.type == "list" and not is_root and count < len(values):
        return None  # A list that varies at all is most likely one of any length.
    if form.type == "list" and not is_root and len(flatten_sample(alike[0], "")[1]) > _MOST_FIELDS:
        return None
    # The root keeps its members where it can, since only those have kernels.
    if count < _USUAL_SHARE * len(values) and not (is_root and form.type in ("dict", "tuple", "namedtuple")):
        return None
    members: dict[Any, list[Any]] = {key: [] for key in form.member_keys}
    for value in values if form.type == "dict" else alike:
        if opened := open_container(value):
            group, held = opened
            for key, member in zip(group.member_keys, held, strict=True):
                if key in members:
                    members[key].append(member)
    return unflatten_sample(form, [_typical(found) for found in members.values()])


def _form(value: Any) -> Hashable:
    """What values must share to be stored alike, apart from a container's members."""
    if opened := open_container(value):
        return opened[0]
    try:
        layout, _ = flatten_sample(value, "")
    except UNSTORABLE:  # Writing it will say why.
        return type(value).__name__
    return str(layout.node), tuple(layout.leaves.values()), layout.ranks


def _size(value: Any) -> float:
    """The items in a value. One without any comes last, as kernels might refuse its shape."""
    return sum(array.size for array in flatten_sample(value, "")[1]) or math.inf
