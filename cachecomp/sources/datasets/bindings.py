"""The variables outside a dataset that its traced code reads. The cache could not follow a change to one."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from cachecomp.errors import CacheError
from cachecomp.steps.fingerprint import fingerprint


class _Binding(NamedTuple):
    name: str
    get: Callable[[], Any]
    is_transform: bool  # Or leads to one. Otherwise it is a number or a text.


class Bindings:
    """Remembers globals, enclosing variables, and the entries of settings and wrappers."""

    def __init__(self) -> None:
        self._bindings: list[_Binding] = []
        self._values: list[Any] = []

    def add(self, name: str, get: Callable[[], Any], is_transform: bool) -> None:
        """Remember a variable, if it holds a transform, a number or a text."""
        value = get()
        if is_transform or isinstance(value, int | float | str | None):
            self._bindings.append(_Binding(name, get, is_transform))
            self._values.append(value)

    def add_entry(self, holder: Mapping[Any, Any], key: Any, is_transform: bool) -> None:
        """Remember a dict's entry. Deleting it is no change."""
        self.add(str(key), functools.partial(holder.get, key, holder[key]), is_transform)

    def keep(self, constants: frozenset[str]) -> None:
        """Forget the numbers and texts other than these."""
        kept = [place for place, one in enumerate(self._bindings) if one.is_transform or one.name in constants]
        self._bindings = [self._bindings[place] for place in kept]
        self._values = [self._values[place] for place in kept]

    def __bool__(self) -> bool:
        return bool(self._bindings)

    def check(self, thorough: bool) -> None:
        """Raise if a variable has been given another value. An equal one, as from a notebook's cell, is none."""
        for place, binding in enumerate(self._bindings):
            if (value := binding.get()) is not self._values[place]:
                if fingerprint(value) != fingerprint(self._values[place]):
                    raise CacheError(
                        f"`{binding.name}`, which the dataset reads, was changed after the build, and the cache cannot "
                        "follow that. Undo the change, or build again."
                    )
                self._values[place] = value
