"""Telling cheaply whether the user's objects have been edited in place."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from cachecomp.steps.fingerprint import fingerprint

SMALL = 64  # Entries of a container or array that is looked into, and compared on every read.
_MODULE_PARTS = {"_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"}
MODULE_BOOKKEEPING = vars(torch.nn.Module()).keys() - _MODULE_PARTS


class AttributeSnapshot:
    """Remembers the attributes under some objects, so that `differs` can tell whether any was edited.

    It holds their attribute dicts and containers beside shallow copies of them. One `==` then compares them all in C,
    mostly by identity, which is quick enough to do for each sample.
    """

    def __init__(self, roots: Iterable[Any], enters: Callable[[Any], bool], quick_containers: int) -> None:
        """Copy what is under `roots`, looking into the objects for which `enters` is true.

        Containers after the first `quick_containers` count as large.
        """
        self._small: list[Any] = []
        self._large: list[Any] = []
        self._small_arrays: list[Any] = []
        self._large_arrays: list[Any] = []
        seen: dict[int, Any] = {}
        queue = collections.deque(roots)
        while queue:
            value = queue.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                queue.extend(self._visit(value, enters, quick=len(self._small) < quick_containers))
        self._small_copies = [container.copy() for container in self._small]
        self._large_copies = [container.copy() for container in self._large]
        self._numbers = [array.tolist() for array in self._small_arrays]
        self._digests = list(map(fingerprint, self._large_arrays))

    def _visit(self, value: Any, enters: Callable[[Any], bool], quick: bool) -> Iterable[Any]:
        """Note one value, and return those that it holds."""
        if isinstance(value, torch.Tensor | np.ndarray):
            arrays = self._small_arrays if quick and _is_small(value) else self._large_arrays
            arrays.append(value)
        elif isinstance(value, list | dict | set):
            containers = self._small if quick and len(value) <= SMALL else self._large
            containers.append(value)
            if len(value) <= SMALL:
                return value.values() if isinstance(value, dict) else value
        elif isinstance(value, tuple) and len(value) <= SMALL:
            return value
        elif not enters(value):
            return ()
        elif isinstance(attributes := getattr(value, "__dict__", None), dict):
            containers = self._small if quick else self._large
            containers.append(attributes)
            return [held for name, held in attributes.items() if name not in MODULE_BOOKKEEPING]
        return ()

    def differs(self, thorough: bool = False) -> bool:
        """Tell whether anything has changed. Large containers and arrays are compared only if `thorough`."""
        try:
            if self._small != self._small_copies:
                return True
            if self._numbers and self._numbers != [array.tolist() for array in self._small_arrays]:
                return True
            if not thorough:
                return False
            return self._large != self._large_copies or self._digests != list(map(fingerprint, self._large_arrays))
        except (ValueError, RuntimeError):  # An array was replaced, and comparing arrays gives no single answer.
            return True


def _is_small(array: Any) -> bool:
    """Tell whether an array's `tolist()` is cheap, and equal each time: NaN is not."""
    if isinstance(array, torch.Tensor) and not (array.is_cpu and array.layout == torch.strided):
        return False
    return bool(np.prod(array.shape) <= SMALL and array.tolist() == array.tolist())
