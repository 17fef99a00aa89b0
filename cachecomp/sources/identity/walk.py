"""Hashes a dataset's attributes and code, and notes what else its samples may rest on."""

import collections
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from cachecomp.sources.identity import bulk, huggingface, kinds
from cachecomp.sources.identity.accesses import Accesses, accesses_of
from cachecomp.sources.identity.data_walk import SCALARS, DataWalk
from cachecomp.sources.identity.handles import handle_of, is_instance, position_of
from cachecomp.sources.identity.own_state import CONSTRUCTORS, SEARCHES, OwnState, functions_of, is_empty
from cachecomp.sources.identity.readers import NATIVE_READERS
from cachecomp.sources.identity.settings import Settings
from cachecomp.sources.identity.uses import ORDER
from cachecomp.steps.packages import release_of
from cachecomp.steps.rng import is_generator

# Methods that run without being named: by Python, and by torch's and torchvision's base classes.
_ENTRIES = {"__call__", "__enter__", "__get__", "__getattr__", "__getitem__", "__getitems__", "__iter__", "__len__"}
_ENTRIES |= {"__missing__", "__next__", "forward"}
MANY_HOLDERS = 1000  # Objects and functions. Those that come later are taken for records.
_BUILT_FROM_A_SET = "_key2func"  # Of Albumentations' transforms. Its order differs between processes.


@dataclass(frozen=True)
class Part:
    """Some attributes and methods of an object, with all that they name in turn. The rest of it does not count."""

    instance: Any
    names: Collection[str]


@dataclass(frozen=True)
class _Member:
    """A method of a class, or a member of a `Part`, that is hashed once it is known whether any code names it."""

    place: int  # Tells classes of one name apart.
    owner: type | Part
    name: str
    value: Any


class GraphWalk(DataWalk):
    """One pass over an object graph."""

    def __init__(self, masked: Iterable[Any], state: OwnState | None, hashed: dict[int, tuple[Any, bytes]]) -> None:
        """`state` is what an earlier pass has learnt, and `hashed` the plain data that it need not read again."""
        super().__init__(masked, hashed)
        self._state = state
        self.reading: dict[types.CodeType, bool] = {}  # The code that makes samples, and whether it is the user's.
        self.own = Accesses()  # Of all the user's code that was hashed.
        self.others = Accesses()  # Of the part of that which may run, though nothing names it.
        self.holders: list[tuple[Any, Mapping[str, Any]]] = []  # Objects and functions, with what each holds by name.
        self.memos: list[tuple[Any, str]] = []  # Where the dataset keeps what it has read: a holder, and a name.
        self.digests: dict[int, bytes] = collections.defaultdict(bytes)  # Of what each holder holds, by its id.
        self.files: set[str] = set()  # Those of open handles.
        self.lazy_files: set[str] = set()  # Those of handles in memos, which are not hashed.
        self.packages: set[str] = set()
        self.reads_unseen = False
        self._named = set(_ENTRIES)
        self._classes: dict[type, bytes] = {}
        self._ordinary: set[type] = set()  # Classes whose objects are hashed by their attributes.
        self._of_parts: set[type] = set()
        self._constructed: set[type] = set()
        self._waiting: list[_Member] = []
        self._is_reading = True
        self._running: set[types.CodeType] = set()  # All code that may run.
        self._settings = Settings()
        self._sets: list[tuple[str, Any]] = []  # Each with the name under which it is held.
        self._streams: list[Any] = []  # Open files and cursors.

    def _leaf(self, value: Any) -> bytes | None:
        """Also hash a record of numbers and strings, once there have been many."""
        kind = type(value)
        if not self._seen:
            self._settings.note_route(value)
        self._settings.note_met(value)
        if kind not in self._ordinary or len(self.holders) < MANY_HOLDERS:
            return super()._leaf(value)
        attributes = kinds.attributes_of(value)
        if not SCALARS.issuperset(map(type, attributes.values())):
            return None
        if self._state and self._state.concerns(value, attributes):
            return None
        self.texts.update(text for text in attributes.values() if type(text) is str)
        self._objects += 1
        return self._class(kind) + xxhash.xxh3_128_digest(ascii(attributes).encode())

    def _parts(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if kind is dict and value in self._settings:
            yield from self._elements(self._without_settings(value, value))
        elif kind in (list, tuple, dict, set, frozenset, types.MappingProxyType):
            yield from self._elements(value)
        elif kind in self._ordinary:
            yield from (self._class(kind), self._held(value, kinds.attributes_of(value)))
        elif isinstance(value, types.CodeType):
            names = repr((value.co_names, value.co_varnames, value.co_freevars, value.co_argcount))
            yield from (value.co_code, value.co_exceptiontable, names.encode(), value.co_consts)
        elif isinstance(value, types.FunctionType | types.MethodType | types.ModuleType):
            yield from super()._parts(value)
        elif isinstance(value, type) and value in self._of_parts:  # Its members count as they are named.
            yield value.__qualname__.encode()
        elif isinstance(value, type):
            self._constructed.update(value.__mro__)
            yield self._class(value)
        elif isinstance(value, Part):
            self._wait_for_names(value)
        elif is_generator(value) or kinds.is_inert(kind):
            return  # Stored code may not draw from a generator, so its state decides nothing.
        elif kinds.is_remote(kind):
            self.opaque.append(kind.__name__)
        elif handle := handle_of(value) or huggingface.table_of(value):
            self.files.update(handle.files)
            yield from handle.parts
            if handle.is_stream:
                self._streams.append(value)
        elif isinstance(value, np.ndarray | torch.Tensor):
            yield from self._array(value)
        elif is_instance(value, "pandas", "DataFrame", "Series", "Index"):
            self.packages.add("pandas")
            yield self._once(value, lambda: self._joined(bulk.pandas_parts(value)))
        elif is_instance(value, "pyarrow", "Table"):
            self.containers.append(value)
            yield self._once(value, lambda: bulk.digest_of_arrow(value))
        else:
            yield from self._instance(value)

    # Objects.

    def _instance(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        module = str(kind.__module__)
        if module == "cachecomp.cache":
            yield value.__reduce__()[1][1:]  # Its generation and steps.
        elif isinstance(value, threading.local):
            yield self._held(value, dict(vars(value)))
        elif is_instance(value, "ctypes", "CDLL", "_CFuncPtr"):
            self.reads_unseen = True
            yield vars(value).get("_name") or vars(value).get("__name__")
        elif is_instance(value, "multiprocessing.sharedctypes", "SynchronizedBase"):
            holds_number = hasattr(value, "value") and not hasattr(value, "__len__")
            yield self._held(value, {"value": value.value if holds_number else value[:]})
        elif is_instance(value, "tqdm.std", "tqdm"):
            yield vars(value).get("iterable")
        elif isinstance(value, weakref.ref):
            yield value()
        elif isinstance(value, types.GeneratorType):
            self.opaque.append("generator")
            yield from (value.gi_code, value.gi_frame and value.gi_frame.f_locals)
        elif huggingface.is_dataset(value):
            self.reads_unseen |= huggingface.reads_unseen(value)
            yield from (self._class(kind), self._held(value, huggingface.attributes_of(value)))
        elif isinstance(value, list | tuple | dict | set | frozenset | collections.deque):
            yield from (self._class(kind), self._held(value, kinds.attributes_of(value)))
            if isinstance(value, dict) and value in self._settings:
                yield from self._elements(self._without_settings(value, dict(dict.items(value))))
            else:
                yield from self._subclassed_container(value)
        elif not kinds.is_written_in_python(kind) or isinstance(value, torch.jit.ScriptModule):
            if callable(value):
                self._note_native(value)
            yield from super()._parts(value)
        elif not kinds.pickles_its_own_way(kind):
            self._ordinary.add(kind)
            yield from self._parts(value)
        elif type(state := kinds.pickled_state(value)) is dict:
            yield from (self._class(kind), self._held(value, state))
        elif type(state) is list:  # A PIL image's, whose copy of the pixels should not be kept.
            yield from (self._class(kind), *map(self.digest, state))
        else:
            yield from super()._parts(value)

    def _note_native(self, function: Any) -> None:
        """Note a function that is not written in Python. A reader that the code holds itself cannot be wrapped."""
        module, name = getattr(function, "__module__", None), getattr(function, "__name__", None)
        if isinstance(module, str) and not hasattr(function, "__wrapped__"):
            self.packages.add(module.partition(".")[0])
        self.reads_unseen |= name == "from_file" or name in NATIVE_READERS["cv2"]

    def _held(self, holder: Any, values: Mapping[str, Any]) -> bytes:
        """Hash an object's attributes or a function's variables, without the state that reading changes."""
        self.holders.append((holder, values))
        if type(values.get(_BUILT_FROM_A_SET)) is dict:
            values = {**values, _BUILT_FROM_A_SET: sorted(values[_BUILT_FROM_A_SET].items())}
        counted = [name for name in sorted(values, key=str) if not self._is_own_state(holder, name, values[name])]
        values = self._without_settings(holder, {name: values[name] for name in counted})
        digest = self._joined([repr(counted).encode(), *map(self.digest, values.values())])
        self.digests[id(holder)] += digest
        return digest

    def _without_settings(self, holder: Any, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Set aside what counts only if some code reads it. Each value that is returned must be hashed once."""
        for name, value in values.items():
            if type(value) is str:
                self.strings.add(value)
            elif type(value) in (set, frozenset):
                self._sets.append((name, value))
            elif type(value) not in SCALARS and (id(value) not in self._seen or value in self._settings):
                self._settings.note_route(value, holder, name)
        return self._settings.set_aside(holder, values)

    def _is_own_state(self, holder: Any, name: str, value: Any) -> bool:
        if self._state is None:
            return False
        if self._state.is_unread(name, value):
            return True
        is_memo = self._state.is_memo(holder, name, value)
        if is_memo and not is_empty(value) and not isinstance(value, int):
            self.memos.append((holder, name))
            if handle := handle_of(value):
                self.lazy_files.update(handle.files[:1])
        return is_memo

    # Code.

    def _function(self, function: types.FunctionType) -> Iterator[Any]:
        code, module = function.__code__, function.__globals__.get("__name__")
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        variables = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
        variables.pop("__class__", None)  # For `super()`. The class is reached through its object.
        yield from (function.__defaults__, function.__kwdefaults__)
        self._note_code(function)
        if release := release_of(module):
            self.packages.add(str(module).partition(".")[0])
            yield from (function.__qualname__, release.encode(), self._held(function, variables))
            return
        loaded = accesses_of(code).globals
        variables |= {name: function.__globals__[name] for name in loaded if name in function.__globals__}
        names = sorted(accesses_of(code).named)
        yield from (code, self._held(function, vars(function) | self._through_modules(variables, names, set())))

    def _through_modules(self, variables: dict[str, Any], names: list[str], seen: set[str]) -> dict[str, Any]:
        """Replace the user's modules with those of their members that the code names."""
        found = {}
        for name, value in variables.items():
            if not isinstance(value, types.ModuleType) or release_of(value.__name__):
                found[name] = value
            elif value.__name__ not in seen:
                members = {member: vars(value)[member] for member in names if member in vars(value)}
                self.holders.append((value, vars(value)))
                found[name] = self._held(value, self._through_modules(members, names, seen | {value.__name__}))
                if not (file := str(vars(value).get("__file__") or ".py")).endswith(".py"):  # An extension module.
                    self.files.add(file)
                    self.reads_unseen = True
        return found

    def _note_code(self, function: types.FunctionType) -> None:
        is_own, accesses = not release_of(function.__globals__.get("__name__")), accesses_of(function.__code__)
        self._running.add(function.__code__)
        if is_own:
            self.own.update(accesses)
        if self._is_reading:
            self.reading[function.__code__] = is_own
            self._named |= accesses.named | accesses.strings
        else:
            self.others.update(accesses)

    def _class(self, kind: type) -> bytes:
        """Hash a class's name, bases and constants. Its methods wait for `deferred`."""
        if kind not in self._classes:
            self._classes[kind] = kind.__qualname__.encode()
            release, place = kinds.release_of_class(kind), len(self._classes)
            members = {name: member for name, member in vars(kind).items() if not kinds.is_bookkeeping(name)}
            methods = {name for name, member in members.items() if functions_of(member)}
            if release:
                self.packages.add(kind.__module__.partition(".")[0])
            if kinds.has_telling_code(kind):
                self._waiting += [_Member(place, kind, name, members[name]) for name in sorted(methods)]
            constants = {} if release else {name: members[name] for name in members.keys() - methods}
            parts = [kind.__qualname__.encode(), (release or "").encode(), *map(self._class, kind.__bases__)]
            self._classes[kind] = self._joined([*parts, self._held(kind, constants) if constants else b""])
        return self._classes[kind]

    def _wait_for_names(self, part: Part) -> None:
        bases = type(part.instance).__mro__[:-1]
        self.own.named.update(part.names)
        self._settings.note_route(part.instance)
        self._settings.note_met(part.instance)
        self._of_parts.update(base for base in bases if not kinds.release_of_class(base))
        # `super().__getitem__` names the method of a base class, and not the one that calls the part.
        last = max((place for place, base in enumerate(bases, 1) if vars(base).keys() & part.names), default=0)
        for place, holder in enumerate([part.instance, *bases]):
            members = dict(vars(holder)) if place else kinds.attributes_of(holder)
            self.holders.append((holder, members))
            skipped = {
                *filter(kinds.is_bookkeeping, members),
                *CONSTRUCTORS,
                *({"__getitem__"} - set(part.names) if place <= last else ()),
            }
            self._waiting += [_Member(place, part, name, members[name]) for name in sorted(members.keys() - skipped)]

    def deferred(self) -> list[Any]:
        """First the methods that making a sample may run, as they come to be named, and then the others."""
        if deep := super().deferred():
            return deep
        while reached := self._take(self._is_named):
            if values := [value for member in reached for value in self._values_of(member)]:
                return values
        self._is_reading = False
        while reached := self._take(self._may_run):
            if values := [value for member in reached for value in self._values_of(member)]:
                return values
        if self._streams:
            streams, self._streams = self._streams, []
            if not self._named & {"seek", "execute"}:  # Reading goes on from where each stands.
                positions = list(map(position_of, streams))
                self.opaque += [
                    type(stream).__name__ for stream, at in zip(streams, positions, strict=True) if at is None
                ]
                return [positions]
        if values := [*self._read_settings(), *self._orders()]:
            return values
        # What these refer to is left out: a method that plots a sample may name the model.
        unused = self._take(lambda member: isinstance(member.owner, type) and member.name not in CONSTRUCTORS)
        return [
            (member.name.encode(), [function.__code__ for function in own])
            for member in unused
            if (own := _own(member))
        ]

    def _read_settings(self) -> Iterator[Any]:
        for holder, setting in self._settings.read(self._running, self.own, bool(self.opaque)):
            self.digests[id(holder)] += self.digest(setting)
            yield setting

    def _orders(self) -> list[Any]:
        """The order of each set that the user's code goes through. That of strings differs between processes."""
        sets, self._sets = self._sets, []
        own = [accesses_of(code).uses for code, is_own in self.reading.items() if is_own]
        return [(name, list(items)) for name, items in sets if any((name, ORDER) in uses for uses in own)]

    def _take(self, wanted: Callable[[_Member], bool]) -> list[_Member]:
        taken: list[_Member] = []
        waiting: list[_Member] = []
        for member in self._waiting:
            (taken if wanted(member) else waiting).append(member)
        self._waiting = waiting
        return taken

    def _is_named(self, member: _Member) -> bool:
        if isinstance(member.owner, Part):
            return member.name in self.own.named or member.name in self.own.strings
        return member.name in self._named and member.name not in CONSTRUCTORS

    def _may_run(self, member: _Member) -> bool:
        """Whether one of the user's methods could run although no code names it."""
        owner = member.owner
        if isinstance(owner, Part):
            return bool(self.own.named & SEARCHES) and not member.name.startswith("__")
        if not _own(member):
            return False
        is_dataset = hasattr(owner, "__len__") and hasattr(owner, "__getitem__")
        is_dataset |= issubclass(owner, torch.utils.data.Dataset)
        if member.name in CONSTRUCTORS:
            copies_itself = not is_dataset and bool(self.own.named & {"__class__", "replace", "type"})
            return owner in self._constructed or copies_itself or bool(self.opaque)  # It shows what went into those.
        is_operator = member.name.startswith("__") and member.name not in ("__repr__", "__getstate__", "__setstate__")
        return not is_dataset or is_operator or owner in self._constructed or bool(self.own.named & SEARCHES)

    def _values_of(self, member: _Member) -> Iterator[Any]:
        functions = functions_of(member.value)
        if isinstance(member.owner, Part):
            for function in functions:  # A library's method names further members too.
                self.own.named |= accesses_of(function.__code__).named
                self._note_code(function)
            instance = member.owner.instance
            holder = type(instance).__mro__[member.place - 1] if member.place else instance
            if self._is_own_state(holder, member.name, member.value):
                return
            if not functions:
                if not member.place and id(member.value) not in self._seen:
                    self._settings.note_route(member.value, instance, member.name)
                self.digests[id(holder)] += (digest := self.digest(member.value))
                yield member.place, member.name.encode(), digest
                return
        elif not _own(member):  # The library's version stands for it.
            for function in functions:
                self._note_code(function)
            return
        yield member.place, member.name.encode(), member.value


class Glance(GraphWalk):
    """Finds the holders alone, without reading any data."""

    def __init__(self) -> None:
        super().__init__((), None, {})

    def _once(self, value: Any, compute: Callable[[], bytes]) -> bytes:
        return b""


def _own(member: _Member) -> list[types.FunctionType]:
    """The functions of a method that are the user's. A library's class may have been given some."""
    functions = functions_of(member.value)
    if isinstance(member.owner, type) and not kinds.release_of_class(member.owner):
        return functions
    return [function for function in functions if not release_of(function.__globals__.get("__name__"))]
