"""Finds where stored code counts its calls, and moves each count on, to see whether a sample would change later."""

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from cachecomp.steps.randomness.holdings import Holdings
from cachecomp.steps.randomness.patches import Slot

_LATE_COUNTS = (720_720_000 - 1, 720_720_000, 1_000_003)  # Either side of a multiple of most periods, and a prime.
_LARGEST = 1 << 24  # Entries of a table of counts. A larger one is a memo, and slow to copy.
_MOST_ENTRIES = 4  # Of one table that are moved on, and of a cycle's different values.
_LONGEST_CYCLE = 100_000


class Counters:
    """The numbers that the code holds, singly or in the tables that it changes, as they were at one moment."""

    def __init__(self, holdings: Holdings) -> None:
        self._before: list[tuple[Slot, Any]] = []
        self._iterators: list[Slot] = []
        for slot in holdings.slots:
            value = slot.get()
            if type(value) in (itertools.count, itertools.cycle):
                self._iterators.append(slot)
            elif _is_count(value):
                self._before.append((slot, value))
            elif slot.name in holdings.names.changed and (table := _table(value)) is not None:
                self._before.append((slot, table.copy()))

    def have_moved(self) -> bool:
        """Tell whether any may have moved since. An iterator does not show that."""
        return bool(self._iterators) or any(_moved(slot, before) for slot, before in self._before)

    def later(self, run: Callable[[], Any]) -> Generator[str, None, None]:
        """Give each count that has moved some later values in turn, and yield its name while it has one.

        `run` makes a sample, which shows whether an iterator is used.
        """
        for slot, counts in [(slot, _moved(slot, before)) for slot, before in self._before]:
            for get, put, sign in counts:
                with _restoring(get, put) as count:
                    for late in _LATE_COUNTS:
                        put(_fitted(sign * late, count))
                        yield slot.name
        for slot in self._iterators:
            with _restoring(slot.get, slot.set) as iterator:
                taken: list[Any] = []
                slot.set(_noting(iterator, taken))
                run()
                for advanced in _later_iterators(iterator) if taken else ():
                    slot.set(advanced)
                    yield slot.name


def _is_count(value: Any) -> bool:
    """Tell whether it is a whole number. Any other may be a time, which the code would wait for if it were moved on."""
    if type(value) is float or isinstance(value, np.floating):
        return float(value).is_integer()
    return type(value) is int or isinstance(value, np.integer)


def _table(value: Any) -> Any:
    """Return a list, a dict or an array through which a value's entries can be read and set, or None."""
    if isinstance(value, torch.Tensor):
        with contextlib.suppress(TypeError, RuntimeError):  # It is on a device, or numpy lacks its dtype.
            value = value.numpy()
    if isinstance(value, np.ndarray):
        return value if value.dtype.kind in "iuf" and value.size <= _LARGEST else None
    return value if isinstance(value, list | dict) and len(value) <= _LARGEST else None


def _moved(slot: Slot, before: Any) -> list[tuple[Callable[[], Any], Callable[[Any], None], int]]:
    """List the numbers in a slot that have moved: how to read each, how to set it, and its direction."""
    now = slot.get()
    if _is_count(before):
        return [(slot.get, slot.set, sign)] if (sign := _direction(before, now)) else []
    table = _table(now)
    keys: Any = ()
    if isinstance(table, np.ndarray) and isinstance(before, np.ndarray) and table.shape == before.shape:
        keys = map(tuple, np.argwhere((table > before) | (table < before)))
    elif isinstance(table, list) and isinstance(before, list):
        keys = itertools.compress(itertools.count(), map(operator.is_not, table, before))
    elif isinstance(table, dict) and isinstance(before, dict):
        keys = [key for key, entry in table.items() if before.get(key, entry) is not entry]
    signs = ((key, _direction(before[key], table[key])) for key in keys)
    moved = itertools.islice(((key, sign) for key, sign in signs if sign), _MOST_ENTRIES)
    return [(partial(table.__getitem__, key), partial(table.__setitem__, key), sign) for key, sign in moved]


def _direction(before: Any, now: Any) -> int:
    if not (_is_count(before) and _is_count(now)):
        return 0
    return int(now > before) - int(now < before)


def _fitted(late: int, count: Any) -> Any:
    """Return a late count in the type of the present one, with room for some more calls."""
    if isinstance(count, np.integer):
        limits = np.iinfo(count.dtype)
        late = max(limits.min + 1, min(late, limits.max - 2))
    elif isinstance(count, np.floating):
        late = int(math.copysign(min(abs(late), float(np.finfo(count.dtype).max) / 2), late))
    return type(count)(late)


@contextlib.contextmanager
def _restoring(get: Callable[[], Any], put: Callable[[Any], None]) -> Iterator[Any]:
    value = get()
    try:
        yield value
    finally:
        put(value)


def _noting(iterator: Iterator[Any], taken: list[Any]) -> Iterator[Any]:
    for value in iterator:
        taken.append(value)
        yield value


def _later_iterators(iterator: Iterator[Any]) -> list[Iterator[Any]]:
    """Return iterators that begin where a count or a cycle would be later."""
    if type(iterator) is itertools.count:
        start, following = next(iterator), next(iterator)
        return [itertools.count(late * (following - start), following - start) for late in _LATE_COUNTS]
    different = list({id(value): value for value in itertools.islice(iterator, _LONGEST_CYCLE)}.values())
    chosen = different[:: math.ceil(len(different) / _MOST_ENTRIES)] + different[-1:]
    return [itertools.repeat(value) for value in chosen]
