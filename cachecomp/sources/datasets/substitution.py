"""Copies a dataset with recorders in place of its transforms, wherever its code finds them.

That may be in its attributes, in those of the objects that it holds, or in the globals and closures of its functions.
Only what leads to a recorder is copied, and the original is left as it is.
"""

import argparse
import collections
import copy
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import Dataset

from cachecomp.sources.datasets.bindings import Bindings
from cachecomp.steps.code_names import CodeNames, names_in
from cachecomp.steps.copies import blank_object
from cachecomp.steps.fingerprint import fingerprint
from cachecomp.steps.packages import release_of
from cachecomp.steps.tracing.functions import names_only_called, variable_getter, variables_of, with_variables
from cachecomp.steps.tracing.placeholder import Recorder, recording

Rule = Callable[[Any, str], bool]  # Whether a callable of this name is taken for a transform.
_ENTRIES = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
_DEEPEST = 16
_LONGEST = 64  # A longer container holds data, unless it holds datasets.
_CONTAINERS = (dict, collections.OrderedDict, list, tuple)


class Substitution:
    """The copy of a dataset, and the transforms that were taken out of it."""

    def __init__(self, dataset: Any, is_transform: Rule, opens: Rule, merges: bool = False) -> None:
        """A transform for which `opens` is true is replaced as a whole only if it holds no other.

        With `merges`, equal transforms of the same name share a recorder.
        """
        self.opened: list[Any] = []  # The transforms that were looked into.
        self.bindings = Bindings()
        self.code_names = CodeNames()  # Of the functions that were met.
        self.has_callables = False
        self._merges = merges
        self.transforms: list[list[Any]] = []  # For each recorder: equal transforms, as in concatenated datasets.
        self.names: list[set[str]] = []  # For each recorder: what it is called.
        self._is_transform, self._opens = is_transform, opens
        self._done: dict[int, tuple[Any, Any]] = {}  # Holds each original, so that its id is not used again.
        self._recorders: dict[int, int] = {}  # By the transform's id.
        self._met = 0  # How often a recorder was given out.
        self.dataset = self._object(dataset, 0)

    def _visit(self, value: Any, name: str, depth: int) -> Any:
        """Give a value, or a copy of it with recorders inside, or a recorder."""
        if depth > _DEEPEST or isinstance(value, int | float | str | bytes | type | types.ModuleType | None):
            return value
        self.has_callables |= callable(value) and not isinstance(value, types.BuiltinFunctionType)
        is_transform = id(value) in self._recorders or (callable(value) and self._is_transform(value, name))
        if is_transform and not self._opens(value, name):
            return self._recorder(value, name)
        before = self._met
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # For a cycle.
            self._done[id(value)] = value, self._copy(value, depth + 1)
        elif self._done[id(value)][1] is not value and id(value) not in self._recorders:
            self._met += 1
        if is_transform and self._met == before:
            return self._recorder(value, name)
        if is_transform:
            self.opened.append(value)
        return self._done[id(value)][1]

    def _copy(self, value: Any, depth: int) -> Any:
        if type(value) in _CONTAINERS:
            return self._container(value, depth)
        if isinstance(value, types.FunctionType):
            return value if release_of(value.__globals__.get("__name__")) else self._function(value, depth)
        if isinstance(value, types.MethodType):
            holder = self._visit(value.__self__, "", depth)
            function = self._visit(value.__func__, "", depth)
            is_same = holder is value.__self__ and function is value.__func__
            return value if is_same or type(holder) is Recorder else types.MethodType(function, holder)
        if type(value) is functools.partial:
            parts = value.func, value.args, value.keywords
            function, args, named = copied = self._container(parts, depth)
            return value if copied is parts else functools.partial(function, *args, **named)
        return self._object(value, depth) if _may_hold_transforms(value) else value

    def _container(self, value: Any, depth: int) -> Any:
        pairs: Iterable[tuple[Any, Any]] = value.items() if isinstance(value, dict) else enumerate(value)
        if len(value) > _LONGEST and not (isinstance(value, list) and isinstance(value[0], Dataset)):
            return value
        before = self._met
        changed = self._changed(pairs, depth)
        for key in value if isinstance(value, dict) else ():
            self.bindings.add_entry(value, key, key in changed and self._met > before)
        if not changed:
            return value
        if isinstance(value, dict):
            return type(value)({**value, **changed})
        return type(value)(changed.get(place, member) for place, member in enumerate(value))

    def _changed(self, pairs: Iterable[tuple[Any, Any]], depth: int) -> dict[Any, Any]:
        """The substitutes for those values that have one."""
        return {key: new for key, value in pairs if (new := self._visit(value, str(key), depth)) is not value}

    def _function(self, function: types.FunctionType, depth: int) -> types.FunctionType:
        """Substitute a function's variables, and let its calls of numpy and torch take placeholders."""
        names = names_in(function.__code__)
        self.code_names = self.code_names.joined(names)
        changed = {}
        for name, value in variables_of(function).items():
            before = self._met
            if (other := self._variable(name, value, function.__code__, depth)) is not value:
                changed[name] = other
            self.bindings.add(name, variable_getter(function, name, value), self._met > before)
        defaults = self._visit(function.__defaults__, "", depth)
        if not changed and defaults is function.__defaults__:
            return function
        return with_variables(function, changed, defaults)

    def _variable(self, name: str, value: Any, code: types.CodeType, depth: int) -> Any:
        """Substitute what some code knows by a name."""
        if name in names_only_called(code) and (wrapper := recording(value)):
            return wrapper
        if name in names_in(code).changed and isinstance(value, dict | list | set):
            return self._own_copy(value)
        is_own_class = isinstance(value, type) and not release_of(value.__module__) and name != "__class__"
        if (is_own_class or isinstance(value, types.ModuleType)) and depth <= _DEEPEST:
            return self._namespace(value, code, depth)
        return self._visit(value, name, depth)

    def _namespace(self, value: Any, code: types.CodeType, depth: int) -> Any:
        """Substitute the members that some code names, of a module or of a class of settings."""
        is_library = isinstance(value, types.ModuleType) and release_of(value.__name__)
        changed = {}
        for name in sorted(names_in(code).used & vars(value).keys()):
            member, before = vars(value)[name], self._met
            if is_library:
                is_submodule = isinstance(member, types.ModuleType) and member.__name__.startswith(f"{value.__name__}.")
                if not (is_submodule or recording(member)):
                    continue
            elif isinstance(value, type) and hasattr(member, "__get__"):  # A method needs its class.
                continue
            if (other := self._variable(name, member, code, depth + 1)) is not member:
                changed[name] = other
            if not is_library:
                self.bindings.add_entry(vars(value), name, self._met > before)
        return _Namespace(value, changed) if changed else value

    def _object(self, value: Any, depth: int) -> Any:
        """Substitute an object's attributes and methods. The methods go in a subclass."""
        kind, attributes = type(value), getattr(value, "__dict__", None)
        if not isinstance(attributes, dict):
            return value
        self._done[id(value)] = value, value
        before = self._met
        changed = self._changed(attributes.items(), depth)
        if not hasattr(kind, "__getitem__") and not hasattr(kind, "__iter__"):  # A dataset may be used again, changed.
            for name in attributes:
                self.bindings.add_entry(attributes, name, name in changed and self._met > before)
        if self._met == before and release_of(kind.__module__):
            return value
        members = {}
        for name, member in _members_reached(kind).items():
            if name not in attributes and (new := self._class_member(name, member, depth)) is not member:
                members[name] = new
        if self._met == before:
            return value
        other = blank_object(kind, members)
        for name, old in attributes.items():
            if isinstance(old, types.MethodType) and old.__self__ is value:
                changed[name] = types.MethodType(self._visit(old.__func__, "", depth), other)
            vars(other)[name] = changed[name] if name in changed else self._own_copy(old)
        return other

    def _class_member(self, name: str, member: Any, depth: int) -> Any:
        if isinstance(member, types.FunctionType):
            return self._function(member, depth)
        if isinstance(member, staticmethod | classmethod):
            function = self._visit(member.__func__, "", depth)
            return member if function is member.__func__ else type(member)(function)
        if isinstance(member, property):
            getter = self._visit(member.fget, "", depth)
            return member if getter is member.fget else member.getter(getter)
        if hasattr(type(member), "__get__"):
            return member
        new = self._visit(member, name, depth)
        return self._own_copy(member) if new is member else new

    def _own_copy(self, value: Any) -> Any:
        """Copy a container, so that code which memoises its samples leaves no placeholder in the original's."""
        if not isinstance(value, dict | list | set):
            return value
        if self._done.get(id(value), (value, value))[1] is value:
            self._done[id(value)] = value, copy.copy(value)
        return self._done[id(value)][1]

    def _recorder(self, transform: Any, name: str) -> Recorder:
        if id(transform) not in self._recorders:
            number = self._number_of_equal(transform, name) if self._merges else len(self.transforms)
            if number == len(self.transforms):
                self.transforms.append([])
                self.names.append(set())
            self.transforms[number].append(transform)
            self._recorders[id(transform)] = number
        number = self._recorders[id(transform)]
        self.names[number].add(name)
        self._met += 1
        return Recorder(number, transform)

    def _number_of_equal(self, transform: Any, name: str) -> int:
        for number, (known, *_) in enumerate(self.transforms):
            if (
                name in self.names[number]
                and type(known) is type(transform)
                and fingerprint(known) == fingerprint(transform)
            ):
                return number
        return len(self.transforms)


class _Namespace:
    """Stands in for a module or class, some of whose members are replaced."""

    def __init__(self, original: Any, members: dict[str, Any]) -> None:
        vars(self).update(members, __original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["__original"], name)

    def __call__(self, *args: Any, **named: Any) -> Any:
        return vars(self)["__original"](*args, **named)


def _may_hold_transforms(value: Any) -> bool:
    """Leave out the objects of libraries, such as frames and loggers, unless they are datasets or can be called."""
    kind = type(value)
    if callable(value) or isinstance(value, Dataset | types.SimpleNamespace | argparse.Namespace):
        return True
    return not release_of(kind.__module__) or hasattr(kind, "__getitems__")


def _members_reached(kind: type) -> dict[str, Any]:
    """The methods and other attributes of a class that making a sample may use."""
    found: dict[str, Any] = {}
    pending = list(_ENTRIES)
    while pending:
        name = pending.pop()
        owner = next((base for base in kind.__mro__ if name in vars(base)), object)
        if name in found or owner.__module__.startswith(("builtins", "torch.nn.", "typing")) or name == "__dict__":
            continue
        found[name] = member = vars(owner)[name]
        function = getattr(member, "__func__", getattr(member, "fget", member))
        if isinstance(function, types.FunctionType):
            pending += sorted(names_in(function.__code__).used)
    return found
