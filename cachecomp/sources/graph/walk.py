"""Hashes a dataset's attributes and code, and notes what else its samples may rest on."""

import collections
import contextlib
import functools
import inspect
import itertools
import math
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.lib.stride_tricks import as_strided

from cachecomp.sources.graph import bulk, huggingface
from cachecomp.sources.graph.accesses import Accesses, accesses_of
from cachecomp.sources.graph.handles import handle_of, is_instance, position_of
from cachecomp.sources.graph.own_state import CONSTRUCTORS, SEARCHES, OwnState, functions_of, is_empty
from cachecomp.sources.graph.readers import NATIVE_READERS
from cachecomp.steps.packages import release_of
from cachecomp.steps.reach import TracingWalk
from cachecomp.steps.rng import is_generator

_FEW = 16  # Elements. A longer container is hashed in bulk.
_DEEPEST = 50  # Levels. What lies deeper is hashed afterwards, since Python's stack is short.
_SMALL_ARRAY = 4096  # Elements.
_NUMPYS_TOO = {torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64}
_SCALARS = {type(None), bool, int, float, str, range, torch.dtype}
_PLAIN = {list, tuple, dict, set, np.ndarray, torch.Tensor}
_NO_INSTANCES_OR_IMMUTABLE = 1 << 7 | 1 << 8  # Flags that only a type written in C has.
# Methods that run without being named: by Python, and by torch's and torchvision's base classes.
_ENTRIES = {"__call__", "__enter__", "__get__", "__getattr__", "__getitem__", "__getitems__", "__iter__", "__len__"}
_ENTRIES |= {"__missing__", "__next__", "forward"}
_BOOKKEEPING = {"__annotate_func__", "__annotations__", "__annotations_cache__", "__classdictcell__", "__dict__"}
_BOOKKEEPING |= {"__dataclass_fields__", "__dataclass_params__", "__doc__", "__firstlineno__", "__module__"}
_BOOKKEEPING |= {
    "__orig_bases__",
    "__parameters__",
    "__slotnames__",
    "__static_attributes__",
    "__weakref__",
    "_abc_impl",
}
_BUILT_FROM_A_SET = "_key2func"  # Of Albumentations' transforms. Its order differs between processes.
# They decide no sample.
_INERT = {
    "logging": ("Logger", "LoggerAdapter", "Handler"),
    "threading": ("Barrier", "Condition", "Event", "Semaphore", "Thread"),
    "multiprocessing.synchronize": ("Barrier", "Condition", "Event", "SemLock"),
    "concurrent.futures": ("Executor",),
    "loguru._logger": ("Logger",),
    "tempfile": ("_TemporaryFileCloser",),
    "weakref": ("finalize",),
}
# What they give comes from outside this process.
_REMOTE = {"socket": ("socket",), "multiprocessing.managers": ("BaseProxy",), "subprocess": ("Popen",)}
# torchvision's datasets that have read all of their files, and so may be moved.
_IN_MEMORY = {"CIFAR10", "MNIST", "QMNIST", "SEMEION", "STL10", "SVHN", "USPS"}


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


class GraphWalk(TracingWalk):
    """One pass over an object graph."""

    def __init__(self, masked: Iterable[Any], state: OwnState | None, hashed: dict[int, tuple[Any, bytes]]) -> None:
        """`state` is what an earlier pass has learnt, and `hashed` the plain data that it need not read again."""
        super().__init__()
        self._masked, self._state, self._hashed = set(map(id, masked)), state, hashed
        self.reading: dict[types.CodeType, bool] = {}  # The code that makes samples, and whether it is the user's.
        self.own = Accesses()  # Of all the user's code that was hashed.
        self.others = Accesses()  # Of the part of that which may run, though nothing names it.
        self.holders: list[tuple[Any, Mapping[str, Any]]] = []  # Objects and functions, with what each holds by name.
        self.memos: list[tuple[Any, str]] = []  # Where the dataset keeps what it has read: a holder, and a name.
        self.files: set[str] = set()  # Those of open handles.
        self.containers: list[Any] = []  # Those hashed in bulk, whose strings `texts` lacks.
        self.texts: set[str] = set()
        self.packages: set[str] = set()
        self.reads_unseen = False
        self._named = set(_ENTRIES)
        self._classes: dict[type, bytes] = {}
        self._ordinary: set[type] = set()  # Classes whose objects are hashed by their attributes.
        self._of_parts: set[type] = set()
        self._constructed: set[type] = set()
        self._waiting: list[_Member] = []
        self._is_reading = True
        self._depth = self._rounds = 0
        self._too_deep: list[Any] = []
        self._streams: list[Any] = []  # Open files and cursors.
        self._objects = 0  # How many were met that are no plain data.

    def digest(self, value: Any) -> bytes:
        kind = type(value)
        if kind is str:
            self.texts.add(value)
        if kind in _SCALARS:
            return super().digest(value)
        if id(value) in self._masked:
            return b"taken out"
        if (digest := self._leaf(value)) is not None:
            return digest
        if kind not in _PLAIN and not str(kind.__module__).startswith("pandas"):
            self._objects += 1
        if self._depth > _DEEPEST and id(value) not in self._seen:
            self._objects += 1
            self._too_deep.append(value)
            return b"deeper"
        self._depth += 1
        try:
            return super().digest(value)
        except Exception:  # Any attribute at all is looked into, and some objects raise at every touch.
            self.opaque.append(kind.__name__)
            return b"opaque"
        finally:
            self._depth -= 1

    def _leaf(self, value: Any) -> bytes | None:
        """Hash a path, bytes or a few numbers. A dataset may hold millions, so this is quick and keeps no record."""
        kind = type(value)
        if kind is bytes:
            return xxhash.xxh3_128_digest(value, seed=1)
        if issubclass(kind, PurePath | np.str_):
            self.texts.add(text := str(value))
            return xxhash.xxh3_128_digest(f"{kind.__name__} {text}".encode("utf-8", "surrogatepass"), seed=2)
        array = value
        if kind is torch.Tensor and value.dtype in _NUMPYS_TOO and value.layout == torch.strided and not vars(value):
            array = value.numpy(force=True) if value.numel() <= _SMALL_ARRAY else None
        elif kind is not np.ndarray and not issubclass(kind, np.generic):
            return None
        if array is None or array.size > _SMALL_ARRAY or array.dtype.kind not in "biufc":
            return None
        return xxhash.xxh3_128_digest(f"{kind.__name__} {array.dtype.str} {array.shape}".encode() + array.tobytes())

    def _parts(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if kind in (list, tuple, dict, set, frozenset, types.MappingProxyType):
            yield from self._elements(value)
        elif kind in self._ordinary:
            yield from (self._class(kind), self._held(value, _attributes(value)))
        elif isinstance(value, types.CodeType):
            names = repr((value.co_names, value.co_varnames, value.co_freevars, value.co_argcount))
            yield from (value.co_code, value.co_exceptiontable, names.encode(), value.co_consts)
        elif isinstance(value, types.FunctionType | types.MethodType | types.ModuleType | bytes):
            yield from super()._parts(value)
        elif isinstance(value, type) and value in self._of_parts:  # Its members count as they are named.
            yield value.__qualname__.encode()
        elif isinstance(value, type):
            self._constructed.update(value.__mro__)
            yield self._class(value)
        elif isinstance(value, Part):
            self._wait_for_names(value)
        elif is_generator(value) or _is_among(kind, _INERT):
            return  # Stored code may not draw from a generator, so its state decides nothing.
        elif _is_among(kind, _REMOTE):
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

    # Data.

    def _once(self, value: Any, compute: Callable[[], bytes]) -> bytes:
        """Hash plain data in the first pass only."""
        if id(value) in self._hashed:
            return self._hashed[id(value)][1]
        before = self._objects
        digest = compute()
        if self._objects == before:
            self._hashed[id(value)] = value, digest
        return digest

    def _elements(self, container: Any) -> Iterator[bytes]:
        if isinstance(container, set | frozenset):
            if set(map(type, container)) not in ({str}, {int}):
                yield from sorted(map(self.digest, container))
                return
            elements: Iterable[Any] = sorted(container)
        elif isinstance(container, Mapping):
            elements = itertools.chain(container.keys(), container.values())
        else:
            elements = container
        if len(container) <= _FEW:
            yield from map(self.digest, elements)
        else:
            self.containers.append(container)
            yield self._once(container, lambda: bulk.digest_of_elements(elements, self.digest))

    def _array(self, array: Any) -> Iterator[Any]:
        if isinstance(array, np.ndarray) and array.dtype.kind in "OSUT":
            self.containers.append(array)
        if isinstance(array, np.ndarray) and array.dtype.hasobject:
            yield from (str(array.dtype), array.shape)
            yield self._once(array, lambda: bulk.digest_of_elements(array.ravel().tolist(), self.digest))
        elif isinstance(array, np.ma.MaskedArray):
            yield from (array.data, array.mask)
        elif isinstance(array, np.ndarray) or (array.layout == torch.strided and not array.is_quantized):
            yield self._once(array, lambda: self._joined(self._values(array)))
        else:
            yield from self._object(array)

    def _values(self, array: Any) -> Iterator[Any]:
        """Overlapping windows on a series are hashed as that series, since a copy of them may not fit the memory."""
        is_tensor = isinstance(array, torch.Tensor)
        strides = array.stride() if is_tensor else [stride // max(array.itemsize, 1) for stride in array.strides]
        span = 1 + sum((size - 1) * stride for size, stride in zip(array.shape, strides, strict=True))
        is_regular = is_tensor or (array.itemsize and all(s >= 0 and s % array.itemsize == 0 for s in array.strides))
        if is_regular and 0 < span < math.prod(array.shape):
            yield from (tuple(array.shape), tuple(strides))
            array = array.as_strided((span,), (1,)) if is_tensor else as_strided(array, (span,), (array.itemsize,))
        yield from super()._parts(array)

    def _joined(self, parts: Iterable[Any]) -> bytes:
        hasher = xxhash.xxh3_128()
        for part in parts:
            hasher.update(part if isinstance(part, bytes | memoryview) else self.digest(part))
        return hasher.digest()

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
        elif isinstance(value, weakref.ref):
            yield value()
        elif isinstance(value, types.GeneratorType):
            self.opaque.append("generator")
            yield from (value.gi_code, value.gi_frame and value.gi_frame.f_locals)
        elif huggingface.is_dataset(value):
            self.reads_unseen |= huggingface.reads_unseen(value)
            yield from (self._class(kind), self._held(value, huggingface.attributes_of(value)))
        elif isinstance(value, list | tuple | dict | set | frozenset | collections.deque):
            yield from (self._class(kind), self._held(value, _attributes(value)))
            yield from self._subclassed_container(value)
        elif not _is_written_in_python(kind) or isinstance(value, torch.jit.ScriptModule):
            if callable(value):
                self._note_native(value)
            yield from super()._parts(value)
        elif not _pickles_its_own_way(kind):
            self._ordinary.add(kind)
            yield from self._parts(value)
        elif type(state := _pickled_state(value)) is dict:
            yield from (self._class(kind), self._held(value, state))
        elif type(state) is list:  # A PIL image's, whose copy of the pixels should not be kept.
            yield from (self._class(kind), *map(self.digest, state))
        else:
            yield from super()._parts(value)

    def _subclassed_container(self, value: Any) -> Iterator[Any]:
        if isinstance(value, collections.defaultdict):
            # Looking up a missing key adds it.
            drops_empty = value.default_factory in (list, set, dict)
            yield value.default_factory
            yield {key: item for key, item in dict.items(value) if not drops_empty or not _is_empty_container(item)}
        elif isinstance(value, dict):
            yield dict(value.items() if isinstance(value, collections.OrderedDict) else dict.items(value))
        else:  # Its own `__iter__` may load samples.
            base = next(base for base in (list, tuple, set, frozenset, collections.deque) if isinstance(value, base))
            yield (set if base in (set, frozenset) else list)(base.__iter__(value))

    def _note_native(self, function: Any) -> None:
        """Note a function that is not written in Python. A reader that the code holds itself cannot be wrapped."""
        module, name = getattr(function, "__module__", None), getattr(function, "__name__", None)
        if isinstance(module, str) and not hasattr(function, "__wrapped__"):
            self.packages.add(module.partition(".")[0])
        self.reads_unseen |= name == "from_file" or name in NATIVE_READERS["cv2"]

    def _unpicklable(self, value: Any) -> bytes:
        return b"opaque"  # The build is then redone, unless the user vouches for it.

    def _held(self, holder: Any, values: Mapping[str, Any]) -> bytes:
        """Hash an object's attributes or a function's variables, without the state that reading changes."""
        self.holders.append((holder, values))
        if type(values.get(_BUILT_FROM_A_SET)) is dict:
            values = {**values, _BUILT_FROM_A_SET: sorted(values[_BUILT_FROM_A_SET].items())}
        counted = [name for name in sorted(values, key=str) if not self._is_own_state(holder, name, values[name])]
        return self._joined([repr(counted).encode(), *(self.digest(values[name]) for name in counted)])

    def _is_own_state(self, holder: Any, name: str, value: Any) -> bool:
        if self._state is None:
            return False
        if self._state.is_unread(name, value):
            return True
        is_memo = self._state.is_memo(holder, name, value)
        if is_memo and not is_empty(value) and not isinstance(value, int):
            self.memos.append((holder, name))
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
            release, place = release_of(kind.__module__), len(self._classes)
            members = {name: member for name, member in vars(kind).items() if name not in _BOOKKEEPING}
            methods = {name for name, member in members.items() if functions_of(member)}
            if release:
                self.packages.add(kind.__module__.partition(".")[0])
            if _has_telling_code(kind):
                self._waiting += [_Member(place, kind, name, members[name]) for name in sorted(methods)]
            constants = {} if release else {name: members[name] for name in members.keys() - methods}
            parts = [kind.__qualname__.encode(), (release or "").encode(), *map(self._class, kind.__bases__)]
            self._classes[kind] = self._joined([*parts, self._held(kind, constants) if constants else b""])
        return self._classes[kind]

    def _wait_for_names(self, part: Part) -> None:
        bases = type(part.instance).__mro__[:-1]
        self.own.named.update(part.names)
        self._of_parts.update(base for base in bases if not release_of(base.__module__))
        # `super().__getitem__` names the method of a base class, and not the one that calls the part.
        last = max((place for place, base in enumerate(bases, 1) if vars(base).keys() & part.names), default=0)
        for place, holder in enumerate([part.instance, *bases]):
            members = dict(vars(holder)) if place else _attributes(holder)
            self.holders.append((holder, members))
            skipped = {*_BOOKKEEPING, *CONSTRUCTORS, *({"__getitem__"} - set(part.names) if place <= last else ())}
            self._waiting += [_Member(place, part, name, members[name]) for name in sorted(members.keys() - skipped)]

    def deferred(self) -> list[Any]:
        """First the methods that making a sample may run, as they come to be named, and then the others."""
        if self._too_deep:
            deep, self._too_deep = self._too_deep, []
            self._rounds += 1
            return [(self._rounds, place, value) for place, value in enumerate(deep)]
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
        # What these refer to is left out: a method that plots a sample may name the model.
        unused = self._take(lambda member: isinstance(member.owner, type) and member.name not in CONSTRUCTORS)
        return [
            (member.name.encode(), [function.__code__ for function in own])
            for member in unused
            if (own := _own(member))
        ]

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
    if isinstance(member.owner, type) and not release_of(member.owner.__module__):
        return functions
    return [function for function in functions if not release_of(function.__globals__.get("__name__"))]


def _has_telling_code(kind: type) -> bool:
    """False for general base classes, whose methods would take long to read and say nothing about a dataset."""
    package = str(kind.__module__).partition(".")[0]
    is_standard = package in sys.stdlib_module_names and release_of(kind.__module__) is not None
    return (
        not is_standard and kind is not torch.nn.Module and package not in ("numpy", "pandas", "datasets", "cachecomp")
    )


def _is_among(kind: type, classes: Mapping[str, tuple[str, ...]]) -> bool:
    return any(base.__name__ in classes.get(_public_module(base), ()) for base in kind.__mro__)


def _public_module(kind: type) -> str:
    return str(kind.__module__).removesuffix("._base")


def _is_written_in_python(kind: type) -> bool:
    """Whether all of its objects' state is in their attributes."""
    for base in kind.__mro__:
        is_native = isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        is_native |= bool(base.__flags__ & _NO_INSTANCES_OR_IMMUTABLE)
        if is_native and base.__basicsize__ > object.__basicsize__ and base is not types.SimpleNamespace:
            return False
    return True


def _pickles_its_own_way(kind: type) -> bool:
    """Whether to go by what a class gives to pickle. A library then leaves out its caches, but a dataset its data."""
    if issubclass(kind, torch.utils.data.Dataset | torch.nn.Module | types.SimpleNamespace):
        return False
    ways = ("__getstate__", "__reduce__", "__reduce_ex__")
    return bool(release_of(kind.__module__)) and any(getattr(kind, name) is not getattr(object, name) for name in ways)


def _pickled_state(value: Any) -> Any:
    """The state that a library's object gives to pickle, if nothing else goes with that."""
    if all(getattr(type(value), name) is getattr(object, name) for name in ("__reduce__", "__reduce_ex__")):
        with contextlib.suppress(Exception):  # It refuses to be pickled.
            return value.__getstate__()
    return None


def _attributes(value: Any) -> dict[str, Any]:
    """An object's attributes and slots, found without running its code."""
    try:
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        attributes = {}
    kind: type = type(value)
    for name, slot in _slots(kind):
        try:
            attributes[name] = slot.__get__(value)
        except AttributeError:
            continue
    if kind.__module__ == "datasets.iterable_dataset":
        attributes.pop("_state_dict", None)  # How far a pass through a Hugging Face stream has come.
    if "root" in attributes:
        owner = next((base for base in kind.__mro__ if "__getitem__" in vars(base)), object)
        if owner.__module__.startswith("torchvision.datasets") and owner.__name__ in _IN_MEMORY:
            del attributes["root"]
    return attributes


@functools.lru_cache(256)
def _slots(kind: type) -> list[tuple[str, Any]]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [pair for base in bases for pair in vars(base).items() if inspect.ismemberdescriptor(pair[1])]


def _is_empty_container(value: Any) -> bool:
    return type(value) in (list, set, dict) and not value
