"""Finds the values that stored code reads and that a training loop may change: an epoch, a size, a seed."""

import collections
import functools
import re
import types
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from cachecomp.errors import CacheError
from cachecomp.steps.randomness.epochs import epoch_values
from cachecomp.steps.randomness.holdings import Holdings
from cachecomp.steps.randomness.methods import changed_by, is_own, names_in_all, own_methods
from cachecomp.steps.randomness.patches import ABSENT, Slot
from cachecomp.steps.randomness.watched import Watched, is_number

_EPOCH_VALUE = re.compile(r"_*((cur|curr|current|train|global)_)?epoch(_(id|idx|index|num|number))?", re.IGNORECASE)
_SEEDING = {"default_rng", "RandomState", "Random", "SeedSequence", "Generator", "seed", "manual_seed", "setRNGSeed"}
_SEEDING |= {"seed_everything", "set_seed", "hash", "hashlib", "crc32"}
_MOST_ALIKE = 4  # Objects with an attribute of one name, for it to be a setting.
_MOST_OBJECTS = 8  # The dataset comes first, then what it wraps.
_DEPTH = 4  # Levels of containers that are compared, as in a list of records that hold lists of boxes.


class Settings:
    """Remembers the values that stored code reads and that a setter changes, or that it may make a seed from."""

    _of_caches: ClassVar["weakref.WeakSet[Settings]"] = weakref.WeakSet()

    def __init__(self, dataset: Any, live: Sequence[Any]) -> None:
        """`live` are the transforms that were taken out of the dataset."""
        methods = [getattr(dataset, name) for name in ("__getitem__", "__iter__") if hasattr(type(dataset), name)]
        code = Holdings(methods, by_name=True, skip=live)
        for earlier in list(self._of_caches):
            earlier._release(code.slots)
        settable: set[str] = set()
        for kind in set(map(type, code.objects)):
            for name, method in own_methods(kind):
                if not name.startswith("_") and method not in code.functions:
                    settable |= changed_by(kind, name)
        own = names_in_all(filter(is_own, code.functions))
        seeds = frozenset() if _SEEDING.isdisjoint(own.used) else own.used | own.strings
        # Code that writes into a local variable may be filling in its records, which is no edit of the user's.
        depth = 1 if "" in own.changed else _DEPTH
        # A build fails if a sample reads one of these, unless an earlier read has left the result in a memo.
        unread = set() if _keeps_state(code) else {value.name for value in epoch_values(code)}
        self._watched: list[Watched] = []
        for slot in [*_without_records(code.slots), *_unset_attributes(code)]:
            value = slot.get()
            if slot.name in code.names.changed or callable(value) or isinstance(value, types.ModuleType):
                continue
            if slot.name in unread:
                continue
            is_epoch = _EPOCH_VALUE.fullmatch(str(slot.name))
            if slot.name in settable or ((is_epoch or slot.name in seeds) and _may_be_seed(value)):
                self._watched.append(Watched(slot, depth))
        self._of_caches.add(self)

    def __bool__(self) -> bool:
        return bool(self._watched)

    def check(self, thorough: bool) -> None:
        """Raise if a value is no longer what it was. Large ones are compared in full only if `thorough`."""
        for watched in self._watched:
            if watched.differs(thorough):
                raise CacheError(
                    f"`{watched.slot.name}` was changed after the build, and the dataset's stored code reads it, so "
                    "the cache cannot follow. Undo that, or build the cache again. If the change is for another cache, "
                    "build that before this one is read, or assign it on a `copy.copy(dataset)`. To change it while "
                    "training, put `@cachecomp.cached` on the dataset's loading method `load(self, index)`, and use "
                    "the value in `__getitem__`, which then stays live."
                )

    def _release(self, slots: Sequence[Slot]) -> None:
        """Stop watching what has been changed for a later build, which reads these slots."""
        places = {(id(slot.holder), slot.name) for slot in slots}
        self._watched = [
            watched
            for watched in self._watched
            if (id(watched.slot.holder), watched.slot.name) not in places or not watched.differs(thorough=True)
        ]


def _keeps_state(code: Holdings) -> bool:
    """Tell whether making one sample may leave something for the next."""
    return any(
        slot.name in code.names.changed
        or isinstance(slot.get(), functools.cached_property)
        or hasattr(type(slot.get()), "cache_info")
        for slot in code.slots
    )


def _may_be_seed(value: Any) -> bool:
    """Tell whether it is a number, a table of whole numbers, or yet to be set. Flags and pixels are no seeds."""
    if isinstance(value, bool):
        return False
    if value is None or value is ABSENT or is_number(value):
        return True
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim <= 2 and str(value.dtype).endswith(("int32", "int64"))
    if isinstance(value, list | tuple | dict):
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        return type(first) is int or isinstance(first, np.integer | np.random.SeedSequence)
    return isinstance(value, range | np.random.SeedSequence)


def _without_records(slots: Sequence[Slot]) -> list[Slot]:
    """Leave out the names that many objects have. Those are fields of the data, such as the epoch of an EEG."""
    counts = collections.Counter(slot.name for slot in slots if not isinstance(slot.holder, type))
    return [slot for slot in slots if counts[slot.name] <= _MOST_ALIKE]


def _unset_attributes(code: Holdings) -> list[Slot]:
    """List the attributes that the code reads with a default, its own or a class's, and that an object may be given."""
    slots = []
    for owner in code.objects[:_MOST_OBJECTS]:
        if not hasattr(owner, "__dict__"):
            continue
        names = {
            slot.name
            for slot in code.slots
            if isinstance(slot.holder, type) and isinstance(owner, slot.holder) and is_number(slot.get())
        }
        if code.names.used & {"getattr", "hasattr"} and any(own_methods(type(owner))):
            names |= {name for name in code.names.strings if name.isidentifier() and not hasattr(type(owner), name)}
        slots += [Slot(vars(owner), name) for name in sorted(names - vars(owner).keys())]
    return slots
