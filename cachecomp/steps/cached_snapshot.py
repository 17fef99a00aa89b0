"""Telling whether a value that a cached step reads has been edited, which the stored rows would not show."""

import collections
import contextlib
import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from cachecomp.steps.code_names import CodeNames, contents_of, methods_reached, names_in
from cachecomp.steps.fingerprint import fingerprint
from cachecomp.steps.packages import release_of
from cachecomp.steps.recognise import is_from_library
from cachecomp.steps.snapshot import MODULE_BOOKKEEPING, SMALL, AttributeSnapshot

_QUICK_CONTAINERS = 16  # The step may be a whole model, of which only the top is compared on every read.
_QUICK_VALUES = 32
_CALLS = ("__call__", "forward")
_ABSENT = object()


class CachedStepSnapshot:
    """Remembers the attributes and variables that a cached step's code names, and what they hold.

    Whatever the step changes as it runs, such as a memo or a counter, is left out.
    """

    def __init__(self, step: Any) -> None:
        names = CodeNames()
        while (walk := _Walk(step, names)).names != names:  # Code that is found late may name what was passed early.
            names = walk.names
        self._lookups = walk.lookups
        self._values = [lookup() for lookup in walk.lookups]
        self._contents = AttributeSnapshot(walk.containers, lambda value: False, _QUICK_CONTAINERS)
        # Held weakly, since a global model is often deleted to free its memory once the cache is built.
        self._models = weakref.WeakKeyDictionary({model: CachedStepSnapshot(model) for model in walk.global_models})

    def differs(self, thorough: bool = False) -> bool:
        """Tell whether anything has changed. All but the first values are compared only if `thorough`."""
        for place, lookup in enumerate(self._lookups if thorough else self._lookups[:_QUICK_VALUES]):
            if (value := lookup()) is not self._values[place]:
                if not _are_equal(value, self._values[place]):
                    return True
                self._values[place] = value
        if thorough and any(snapshot.differs(thorough) for snapshot in self._models.values()):
            return True
        return self._contents.differs(thorough)


class _Walk:
    """Finds the values that a step can read, given the names that its code is known to mention."""

    def __init__(self, step: Any, names: CodeNames) -> None:
        self.names = names
        self.lookups: list[Callable[[], Any]] = []  # Each gives the present value of an attribute or variable.
        self.containers: list[Any] = []  # Those that count as a whole, and arrays.
        self.global_models: list[torch.nn.Module] = []
        self._is_model = isinstance(step, torch.nn.Module)
        self._packages = {_package(step), _package(getattr(step, "__self__", step))} - {"builtins"}
        seen: dict[int, Any] = {}
        queue = collections.deque([step])
        while queue:
            value = queue.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                queue.extend(self._visit(value))

    def _visit(self, value: Any) -> Iterable[Any]:
        """Note one value, and return those that it holds."""
        if isinstance(value, types.FunctionType):
            return self._visit_function(value)
        if isinstance(value, functools.partial):
            return value.func, *value.args, *value.keywords.values()
        if isinstance(value, types.MethodType):
            if value.__name__ in _CALLS:
                return [value.__self__]
            self.names = self.names.joined(CodeNames(frozenset([value.__name__])))
            return self._visit_object(value.__self__, is_called=False)
        if isinstance(value, type | types.ModuleType):
            return self._visit_namespace(value)
        if isinstance(value, torch.Tensor | np.ndarray | list | tuple | set | dict):
            return self._visit_container(value)
        return self._visit_object(value, callable(value)) if self._can_be_edited(value) else ()

    def _can_be_edited(self, value: Any) -> bool:
        """Leave out loggers, pools and the like, which change by themselves."""
        if callable(value) or dataclasses.is_dataclass(value) or is_from_library(value):
            return True
        return _package(value) in {"types", "argparse", *self._packages} or not release_of(type(value).__module__)

    def _visit_container(self, value: Any) -> Iterable[Any]:
        if isinstance(value, collections.defaultdict):  # Reading fills it.
            return ()
        is_small = isinstance(value, list | tuple | set | dict) and len(value) <= SMALL
        names = self.names.strings | self.names.used if hasattr(type(value), "__getattr__") else self.names.strings
        if is_small and isinstance(value, dict) and (keys := value.keys() & names):
            return self._watch(value, keys)  # Options, of which the step may need only some.
        self.containers.append(value)
        if not is_small:
            return ()
        return list(value.values() if isinstance(value, dict) else value)

    def _visit_function(self, function: types.FunctionType) -> list[Any]:
        """Watch the globals and enclosing variables of a function of the user's."""
        if release_of(function.__globals__.get("__name__")):
            return [vars(function).get("__wrapped__")]  # A library's decorator may wrap the user's function.
        names = names_in(function.__code__)
        self.names = self.names.joined(names)
        held = self._watch_data(function.__globals__, names.globals)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name not in self.names.changed:
                held.append(value := contents_of(cell, _ABSENT))
                if not callable(value):
                    self.lookups.append(functools.partial(contents_of, cell, value))
        return held

    def _visit_namespace(self, value: type | types.ModuleType) -> list[Any]:
        """Watch the named members of a class or module of the user's."""
        if release_of(value.__module__ if isinstance(value, type) else value.__name__):
            return []
        members = self._watch_data(vars(value), {name for name in self.names.used if not name.startswith("__")})
        return [*members, *value.__bases__] if isinstance(value, type) else members

    def _visit_object(self, value: Any, is_called: bool) -> list[Any]:
        """Watch an object's named attributes, or all if none is named. Return them with the methods that may run."""
        kind, attributes = type(value), getattr(value, "__dict__", {})
        is_module = isinstance(value, torch.nn.Module)
        calls = ["forward" if is_module else "__call__"] if is_called else []
        # A library's methods are followed only from the call: any common name would lead into all of them.
        is_library_call = is_called and release_of(kind.__module__)
        methods = methods_reached(kind, calls if is_library_call else [*calls, *self.names.used])
        own_names = functools.reduce(CodeNames.joined, [names_in(method.__code__) for method in methods], CodeNames())
        self.names = self.names.joined(own_names)
        # An attribute of the class counts too: the instance can be given one that hides it.
        named = {name for name in self.names.used if name in attributes or hasattr(kind, name)}
        watched = named or set(attributes)
        watched -= {name for name in watched if isinstance(getattr(kind, name, None), functools.cached_property)}
        held = [*methods, kind]
        if is_module:
            watched -= MODULE_BOOKKEEPING | {"_modules", "_parameters", "_buffers"}
            watched |= own_names.used & {"training"}
            for parts in (value._modules, value._parameters, value._buffers):
                parts = parts if isinstance(parts, dict) else dict(parts.items())  # TorchScript wraps them.
                held += self._watch(parts, parts.keys() if is_called else parts.keys() & self.names.used)
            if is_called:
                self.containers += [value._modules, value._forward_hooks, value._forward_pre_hooks]
        return self._watch(attributes, watched) + held

    def _watch_data(self, namespace: Mapping[str, Any], names: Iterable[str]) -> list[Any]:
        """Watch the entries that are no code, which a notebook may define anew, and return all that are no models."""
        present = {name: namespace[name] for name in sorted(names) if name in namespace}
        code = [value for value in present.values() if callable(value)]
        models = [value for value in code if isinstance(value, torch.nn.Module)]
        if not self._is_model:  # Models could name one another without end.
            self.global_models += models
        data = self._watch(namespace, [name for name, value in present.items() if not callable(value)])
        return data + [value for value in code if not isinstance(value, torch.nn.Module)]

    def _watch(self, namespace: Mapping[str, Any], names: Iterable[str]) -> list[Any]:
        """Watch some entries of a namespace, and return their values. Deleting one is no edit."""
        values = {name: namespace.get(name, _ABSENT) for name in sorted(names) if name not in self.names.changed}
        self.lookups += [functools.partial(namespace.get, name, value) for name, value in values.items()]
        return list(values.values())


def _are_equal(one: Any, other: Any) -> bool:
    """Compare by content, so that an equal array or a model's buffer on another device is no edit."""
    if one is _ABSENT or other is _ABSENT:
        return False
    with contextlib.suppress(ValueError, RuntimeError):  # Comparing arrays gives no single answer.
        if not isinstance(one, torch.Tensor | np.ndarray) and one == other:
            return True
    return fingerprint(one) == fingerprint(other)


def _package(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]
