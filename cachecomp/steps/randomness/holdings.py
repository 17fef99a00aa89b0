"""Finds what the user's code holds: its random generators, its objects, and the places where it keeps values."""

import collections
import contextlib
import functools
import gc
import itertools
import logging
import sys
import threading
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from cachecomp.steps import albumentations, rng
from cachecomp.steps.code_names import CodeNames, names_in
from cachecomp.steps.packages import release_of
from cachecomp.steps.randomness.patches import Slot

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_INERT = (torch.Tensor, np.generic, logging.Logger, threading.Thread, types.CodeType, types.FrameType)
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)
_MANY = 128  # Of a larger container, only some entries are looked into, unless those lead to a generator.
_LIBRARY_DEPTH = 8  # Steps through a library's objects in a row. Through a pool or a trainer, they lead everywhere.
# Python or torch calls these without the code naming them.
_IMPLICIT = ("__call__", "forward", "__getitem__", "__getitems__", "__iter__", "__next__", "__getattr__")


class Holdings:
    """All that some functions and objects refer to, found without running or copying any of it."""

    def __init__(
        self, roots: Iterable[Any], by_name: bool = False, previous: "Holdings | None" = None, skip: Iterable[Any] = ()
    ) -> None:
        """With `by_name`, only the attributes and methods that the code names are followed. Those in `skip` are not.

        What a `previous` walk learnt of large containers is used again.
        """
        self.generators: list[Any] = []  # Without the global ones, and those that only deterministic code draws from.
        self.objects: list[Any] = []  # The user's own, and others that have attributes.
        self.slots: list[Slot] = []  # The attributes, variables and entries that the user's own code has.
        self.dicts: list[dict[Any, Any]] = []  # The small ones.
        self.functions: list[types.FunctionType] = []
        self.names = CodeNames()  # What those functions mention.
        self._by_name = by_name
        self._examples: dict[tuple[int, int], list[Any]] = previous._examples if previous else {}
        self._seen: dict[int, Any] = {id(value): value for value in (*rng.global_instances(), *skip)}
        self._namespaces: list[tuple[Any, Mapping[str, Any], set[str]]] = []  # Each with the names not yet followed.
        self._queue: collections.deque[tuple[Any, int]] = collections.deque()
        for root in roots:
            if isinstance(root, types.MethodType) and id(root.__self__) not in self._seen:
                self._seen[id(root.__self__)] = root.__self__
                self._visit_object(root.__self__, 0, is_used_whole=False)
            self._push([root])
        self._walk()

    def _walk(self) -> None:
        while self._queue:
            while self._queue:
                self._visit(*self._queue.popleft())
            for holder, namespace, left in self._namespaces:
                named = sorted(name for name in left if name in self.names.used or name in self.names.strings)
                left.difference_update(named)
                self._take(holder, namespace, named)
            for name in sorted(self.names.used & sys.modules.keys()):  # A function may import it as it runs.
                if name != "__main__" and not release_of(name):
                    self._push([sys.modules[name]])

    def _push(self, values: Iterable[Any], depth: int = 0) -> None:
        for value in values:
            if type(value) not in _PLAIN and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._queue.append((value, depth))

    def _take(self, holder: Any, namespace: Mapping[str, Any], names: Collection[str]) -> None:
        """Follow some entries of a namespace. Its `holder` is None if it is a library's."""
        if holder is not None:
            self.slots += [Slot(holder, name) for name in names]
        self._push([namespace.get(name) for name in names])

    def _open(self, holder: Any, namespace: Mapping[str, Any], by_name: bool) -> None:
        """Follow a namespace's entries, either now or once some code is found to name them."""
        names = [name for name in list(namespace) if isinstance(name, str)]
        if by_name:
            self._namespaces.append((holder, namespace, set(names)))
        else:
            self._take(holder, namespace, names)

    def _visit(self, value: Any, depth: int) -> None:
        kind = type(value)  # A proxy may answer `isinstance` for something else, or load it first.
        if rng.has_state(value):
            self.generators.append(value)
        elif kind is types.FunctionType:
            self._visit_function(value, depth)
        elif kind is types.MethodType:
            self._push([value.__func__, value.__self__], depth)
        elif issubclass(kind, types.ModuleType):
            self._visit_module(value)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif issubclass(kind, np.ndarray):
            if value.dtype == object:
                self._visit_entries(value, np.asarray(value).reshape(-1), depth)
        elif not issubclass(kind, _INERT) and depth < _LIBRARY_DEPTH:
            if issubclass(kind, dict):
                self._visit_dict(value, depth)
            elif issubclass(kind, _CONTAINERS):
                self._visit_entries(value, value, depth)
            if kind is not dict and kind not in _CONTAINERS:
                self._visit_object(value, depth)

    def _visit_function(self, function: types.FunctionType, depth: int) -> None:
        cells = list(map(Slot, function.__closure__ or (), function.__code__.co_freevars))
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        held = [*(cell.get() for cell in cells), *defaults, *vars(function).values()]
        module = function.__globals__.get("__name__")
        if _is_ours(module) or (release_of(module) and not self._by_name):
            self._push(held, depth + 1)  # It may be a decorator around a function of the user's.
            self._push_generators(function.__globals__.get(name) for name in function.__code__.co_names)
            return
        names = names_in(function.__code__)
        self.functions.append(function)
        self.names = self.names.joined(names)
        self._push(held)
        if not release_of(module):
            self.slots += cells
            self._take(function.__globals__, function.__globals__, sorted(names.globals & function.__globals__.keys()))

    def _visit_module(self, module: types.ModuleType) -> None:
        members = vars(module)
        if release_of(module.__name__):
            self._push_generators(list(members.values()))
        else:
            self._open(members, {name: members[name] for name in list(members) if name[:2] != "__"}, by_name=True)

    def _visit_class(self, kind: type) -> None:
        self._push(kind.__bases__)
        if _is_ours(kind.__module__) or kind in (object, torch.nn.Module):
            return
        if not release_of(str(kind.__module__)):
            self._open(kind, vars(kind), self._by_name)
        elif self._by_name:
            self._open(None, vars(kind), by_name=True)
        else:
            self._push_generators(vars(kind).values())

    def _visit_object(self, value: Any, depth: int, is_used_whole: bool = True) -> None:
        kind = type(value)
        if _is_library(kind) and albumentations.is_deterministic(value):
            return
        attributes = _attributes(value)
        if attributes or not _is_library(kind):
            self.objects.append(value)
        self._push([kind])
        if not _is_library(kind) or kind.__module__ in ("types", "argparse"):
            self._open(attributes, attributes, self._by_name)
            depth = 0
        elif _is_ours(kind.__module__) and self._by_name:
            self._push([attributes.get("step")], depth)  # Of `cached`. The code behind a Cache is not the user's here.
        else:
            self._push(list(attributes.values()), depth + 1)
        if self._by_name and issubclass(kind, torch.nn.Module):
            self._push(attributes.get("_modules", {}).values(), depth)
        if is_used_whole:
            self._push([vars(base).get(name) for base in kind.__mro__[:-1] for name in _IMPLICIT], depth)
        if _is_ours(kind.__module__):  # A recorder holds the transform that it stands for, which is not run.
            return
        has_hidden_parts = not attributes or hasattr(kind, "__slots__") or kind is functools.partial
        if (has_hidden_parts or not self._by_name) and not issubclass(kind, (dict, *_CONTAINERS)):
            # Slots, and what a compiled method, a memo or an iterator holds.
            self._push([part for part in gc.get_referents(value) if part is not attributes], depth + 1)

    def _visit_dict(self, value: dict[Any, Any], depth: int) -> None:
        if dict.__contains__(value, "__builtins__"):  # A function's globals, of which it names only some.
            return
        if len(value) <= _MANY:
            self.dicts.append(value)
            if not depth:
                self.slots += [Slot(value, key) for key in list(value) if self._is_named(key)]
        self._visit_entries(value, dict.values(value), depth)

    def _is_named(self, key: Any) -> bool:
        return not self._by_name or key in self.names.strings or key in self.names.used

    def _visit_entries(self, container: Any, entries: Any, depth: int) -> None:
        """Follow a container's entries. Of a large one, that is a few and one of each type, or else all."""
        if len(entries) > _MANY:
            key = id(container), len(entries)
            if key not in self._examples:
                examples = [
                    *itertools.islice(entries, 4),
                    *dict(zip(map(type, entries), entries, strict=False)).values(),
                ]
                self._examples[key] = examples  # Set first, since an entry may hold the container.
                inner = Holdings(examples, previous=self, skip=[container, *self.objects])
                if inner.generators:
                    self._examples[key] = list(entries)
            entries = self._examples[key]
        self._push(list(entries), depth)

    def _push_generators(self, values: Iterable[Any]) -> None:
        self._push([value for value in values if rng.has_state(value)])


def _attributes(value: Any) -> dict[str, Any]:
    """Return an object's `__dict__`, without running a `__getattr__` of its own."""
    if isinstance(value, threading.local):
        return vars(value)
    with contextlib.suppress(AttributeError):
        if type(attributes := object.__getattribute__(value, "__dict__")) is dict:
            return attributes
    return {}


def _is_library(kind: type) -> bool:
    """Tell whether a class and all its bases are a library's."""
    return all(release_of(str(base.__module__)) for base in kind.__mro__)


def _is_ours(module: Any) -> bool:
    return str(module).partition(".")[0] == "cachecomp"
