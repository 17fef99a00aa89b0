"""Tells whether a value that stored code reads is still what it was."""

import math
from typing import Any

import numpy as np
import torch

from cachecomp.steps.fingerprint import fingerprint
from cachecomp.steps.randomness.patches import ABSENT, Slot

_SMALL = 64  # Entries of a list or array that are compared on every read.
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})


class Watched:
    """A slot, with the value that it had."""

    def __init__(self, slot: Slot, depth: int) -> None:
        """`depth` is how many levels of containers are compared by their entries."""
        self.slot = slot
        self._value = slot.get()
        self._start = _start_of(self._value)
        self._whole = _remembered(self._value, depth)

    def differs(self, thorough: bool) -> bool:
        """Tell whether the value has changed. An edit within a large one is only found if `thorough`."""
        value = self.slot.get()
        if value is ABSENT:
            return False
        if value is self._value and not thorough:
            return bool(_start_of(value) != self._start)
        try:
            if not self._whole == value:  # noqa: SIM201  An array would answer `!=` for each entry.
                return True
        except (ValueError, RuntimeError):  # An array has taken a number's place.
            return True
        self._value, self._start = value, _start_of(value)
        return False


def is_number(value: Any) -> bool:
    """Tell whether it is one number, in any of the forms that an epoch or a seed is kept in."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return math.prod(value.shape) == 1
    return isinstance(value, int | float | np.number) or is_shared(value)


def is_shared(value: Any) -> bool:
    """Tell whether it is a `multiprocessing.Value`, through which persistent workers learn of a change."""
    return type(value).__name__ == "Synchronized" or type(value).__module__ == "ctypes"


def _start_of(value: Any) -> Any:
    """Describe as much of a value as is cheap enough for every read."""
    if is_shared(value):
        return repr(getattr(value, "value", None))
    if isinstance(value, torch.Tensor | np.ndarray) and value.ndim <= 1:
        return value.shape, repr(value.reshape(-1)[:_SMALL].tolist())
    if isinstance(value, list):
        return len(value), [entry if type(entry) in _PLAIN else _Identity(entry) for entry in value[:_SMALL]]
    return None


class _Identity:
    """Equal to an object itself, and to another _Identity of it."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return (other._value if isinstance(other, _Identity) else other) is self._value

    __hash__ = None  # type: ignore[assignment]


class _Content:
    """Equal to whatever has the content that an array or a number had."""

    def __init__(self, value: Any) -> None:
        self._kind, self._digest = type(value), self._digest_of(value)

    def __eq__(self, other: object) -> bool:
        return type(other) is self._kind and self._digest_of(other) == self._digest

    __hash__ = None  # type: ignore[assignment]

    @staticmethod
    def _digest_of(value: Any) -> str:
        return _start_of(value) if is_shared(value) else fingerprint(value)


def _remembered(value: Any, depth: int) -> Any:
    """Return something that is equal to the value for as long as that is unchanged. Python compares it quickly."""
    if type(value) in _PLAIN or isinstance(value, np.number | range):
        return value if value == value else _Content(value)
    if is_shared(value) or (depth and _is_array_in_memory(value)):
        return _Content(value)
    if depth and isinstance(value, list | tuple):
        kind = list if isinstance(value, list) else tuple
        if _PLAIN.issuperset(map(type, value)):
            return kind(value)
        return kind(_remembered(entry, depth - 1) for entry in value)
    if depth and type(value) is dict:
        return {key: _remembered(entry, depth - 1) for key, entry in value.items()}
    if depth and type(value) is set:
        return set(value)
    return _Identity(value)


def _is_array_in_memory(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not (value.is_meta or value.is_quantized or value.is_nested)
    return type(value) is np.ndarray and not value.dtype.hasobject and not isinstance(value.base, np.memmap)
