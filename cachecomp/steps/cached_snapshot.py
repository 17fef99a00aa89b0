"""Telling whether a value that a cached step reads has been edited, which the stored rows would not show."""

import collections
import contextlib
import dataclasses
import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from cachecomp.steps.fingerprint import instructions_of
from cachecomp.steps.packages import release_of
from cachecomp.steps.recognise import is_from_library
from cachecomp.steps.snapshot import MODULE_BOOKKEEPING, AttributeSnapshot

_QUICK_CONTAINERS = 16  # The step may be a whole model, of which only the top is compared on every read.
_QUICK_VALUES = 32
_CALLS = ("__call__", "forward")
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
_MUTATORS = ("setdefault", "append", "add", "update", "extend", "pop", "popitem", "clear")
_ABSENT = object()


class _Names(NamedTuple):
    """The attributes, variables and string constants that some code mentions, and those that it changes."""

    used: frozenset[str]
    changed: frozenset[str]


class CachedStepSnapshot(AttributeSnapshot):
    """Remembers a cached step's settings: its attributes, and the variables that its functions name.

    Whatever the step changes as it runs, such as a memo or a counter, is no setting. Of an object that is not called
    itself, such as the owner of a method, only the attributes that the code names count.
    """

    def __init__(self, step: Any) -> None:
        self._packages = {"__main__", _package(step), _package(getattr(step, "__self__", step))} - {"builtins"}
        self._used: set[str] = set()
        self._changed: set[str] = set()
        self._lookups: list[Callable[[], Any]] = []
        super().__init__([step], self._can_be_edited, _QUICK_CONTAINERS)
        self._values = [lookup() for lookup in self._lookups]

    def differs(self, thorough: bool = False) -> bool:
        count = None if thorough else _QUICK_VALUES
        try:
            return [lookup() for lookup in self._lookups[:count]] != self._values[:count] or super().differs(thorough)
        except (ValueError, RuntimeError):  # An array was replaced, and comparing arrays gives no single answer.
            return True

    def _can_be_edited(self, value: Any) -> bool:
        """Leave out loggers, pools and the like, which change by themselves."""
        if callable(value) or dataclasses.is_dataclass(value) or _package(value) in ("types", "argparse"):
            return True
        return is_from_library(value) or _package(value) in self._packages

    def _visit(self, value: Any, enters: Callable[[Any], bool], quick: bool) -> Iterable[Any]:
        if isinstance(value, collections.defaultdict | type | types.ModuleType):  # Reading a defaultdict fills it.
            return ()
        if isinstance(value, types.FunctionType):
            return self._visit_function(value)
        if isinstance(value, types.MethodType):
            if value.__name__ in _CALLS:
                return [value.__self__]
            self._used.add(value.__name__)
            return self._visit_object(value.__self__, is_called=False)
        if isinstance(value, dict) and (keys := value.keys() & self._used):
            return self._watch(value, keys)
        is_object = hasattr(value, "__dict__") and not isinstance(value, functools.partial | torch.Tensor | dict | list)
        if is_object and enters(value):
            return self._visit_object(value, callable(value))
        return super()._visit(value, enters, quick)

    def _visit_function(self, function: types.FunctionType) -> list[Any]:
        """Watch the globals and enclosing variables of a function of the user's."""
        if release_of(function.__globals__.get("__name__")):
            return []
        self._packages.add(str(function.__module__).partition(".")[0])
        self._note(_names_in(function.__code__))
        loaded = {op.argval for op in instructions_of(function.__code__) if op.opname == "LOAD_GLOBAL"}
        scope = {name: function.__globals__[name] for name in sorted(loaded & function.__globals__.keys())}
        # A notebook defines its functions anew, and a model may be deleted to free its memory.
        held = self._watch(function.__globals__, [name for name, value in scope.items() if not callable(value)])
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            scope[name] = value = _contents(cell, _ABSENT)
            if not callable(value) and name not in self._changed:
                self._lookups.append(functools.partial(_contents, cell, value))
                held.append(value)
        return held + [value for value in scope.values() if isinstance(value, types.FunctionType | types.MethodType)]

    def _visit_object(self, value: Any, is_called: bool) -> list[Any]:
        """Watch an object's attributes, and return them with the methods that may run."""
        attributes = getattr(value, "__dict__", {})
        calls = _CALLS[1:] if isinstance(value, torch.nn.Module) else _CALLS
        methods = _methods_reached(type(value), calls if is_called else self._used)
        found = [_names_in(method.__code__) for method in methods]
        for names in found:
            self._note(names)
        # An attribute of the class counts too: the instance can be given one that hides it.
        named = {name for name in self._used if name in attributes or hasattr(type(value), name)}
        watched = named | attributes.keys() if is_called or not named else named
        if isinstance(value, torch.nn.Module):
            watched -= MODULE_BOOKKEEPING
            if any("training" in names.used for names in found):
                watched.add("training")
        return self._watch(attributes, watched) + methods

    def _note(self, names: _Names) -> None:
        self._used |= names.used
        self._changed |= names.changed

    def _watch(self, namespace: dict[str, Any], names: Iterable[str]) -> list[Any]:
        """Watch some entries of a namespace, and return their values. Deleting one is no edit."""
        values = {name: namespace.get(name, _ABSENT) for name in sorted(names) if name not in self._changed}
        self._lookups += [functools.partial(namespace.get, name, value) for name, value in values.items()]
        return list(values.values())


def _methods_reached(kind: type, names: Iterable[str]) -> list[types.FunctionType]:
    """The methods and properties of a class with these names, and those that they name in turn."""
    methods: dict[str, types.FunctionType] = {}
    queue = sorted(names)
    while queue:
        name = queue.pop()
        member = inspect.getattr_static(kind, name, None)
        member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if isinstance(member, types.FunctionType) and name not in methods and name not in vars(object):
            methods[name] = member = inspect.unwrap(member)
            queue += sorted(_names_in(member.__code__).used)
    return list(methods.values())


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> _Names:
    used = {constant for constant in code.co_consts if isinstance(constant, str)}
    changed = set()
    starting_at: dict[Any, str] = {}  # The latest name of an expression that starts at a line and column.
    for op in instructions_of(code):
        start = op.positions and (op.positions.lineno, op.positions.col_offset)
        if op.opname in _STORES:
            changed.add(op.argval)
        elif (op.opname == "STORE_SUBSCR" or op.argval in _MUTATORS) and start in starting_at:
            changed.add(starting_at[start])  # As in `self.memo[key] = …` and `self.seen.append(…)`.
        elif op.opcode in dis.hasname or op.opname == "LOAD_DEREF":
            used.add(op.argval)
            starting_at[start] = op.argval
    return _Names(frozenset(used), frozenset(changed))


def _contents(cell: types.CellType, default: Any) -> Any:
    with contextlib.suppress(ValueError):  # The cell is empty.
        return cell.cell_contents
    return default


def _package(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]
