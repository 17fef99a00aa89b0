"""Reading and replacing the parts of a batch, whatever its structure."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch.nn.utils.rnn import PackedSequence


def members_of(batch: Any) -> dict[Any, Any]:
    """Gives the members of a mapping, list or tuple, by key or place. Anything else has none."""
    if isinstance(batch, Mapping):
        return dict(batch.items())
    if isinstance(batch, list | tuple) and not isinstance(batch, PackedSequence):
        return dict(enumerate(batch))
    return {}


def with_members(batch: Any, changed: Mapping[Any, Any]) -> Any:
    """Makes a container of the same type, with some members replaced."""
    if isinstance(batch, MutableMapping):
        result = copy.copy(batch)
        result.update(changed)
        return result
    if isinstance(batch, Mapping):
        return {**batch, **changed}
    members = [changed.get(place, member) for place, member in enumerate(batch)]
    return getattr(batch, "_make", type(batch))(members)


def map_leaves(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to all that is no container. A sequence of strings counts as one value."""
    if isinstance(batch, PackedSequence):  # Its batch sizes must stay on the host.
        values, sizes, *orders = batch
        return type(batch)(change(values), sizes, *(None if order is None else change(order) for order in orders))
    if isinstance(batch, Mapping) or (isinstance(batch, list | tuple) and any(type(item) is not str for item in batch)):
        return with_members(batch, {key: map_leaves(member, change) for key, member in members_of(batch).items()})
    return change(batch)


def leaves(batch: Any) -> list[Any]:
    """Lists all that the batch holds and that is no container."""
    if isinstance(batch, Mapping | list | tuple):
        return [leaf for member in (batch.values() if isinstance(batch, Mapping) else batch) for leaf in leaves(member)]
    return [batch]
