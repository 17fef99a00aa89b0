"""Tells the state that a dataset keeps as it is read (memos, counters, lazily opened files) from its data.

Such state must not count, or reading a sample would make the cache stale. Data that reading also changes must count,
so a name is passed over only if nothing reads it, or if it is known to hold nothing but what builds have read into it.
"""

import collections
import contextlib
import functools
import inspect
import io
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from cachecomp.sources.identity.accesses import Accesses, accesses_of
from cachecomp.sources.identity.handles import handle_of
from cachecomp.sources.identity.kinds import is_written_in_python
from cachecomp.steps.serving import method_within

CONSTRUCTORS = ("__init__", "__new__", "__post_init__", "__init_subclass__")
SEARCHES = {"__dict__", "__getattribute__", "attrgetter", "eval", "exec", "getattr", "globals", "methodcaller", "vars"}
_CONTAINERS = (list, dict, set, collections.deque)


@dataclass
class _History:
    """What is known of an object's attributes, or of a function's variables."""

    given: frozenset[str]  # Those that hold something which no build has put there.
    before_reading: frozenset[str] | None = None  # Those that were not empty when the present build began, if noted.
    left: dict[str, str] = field(default_factory=dict)  # A digest of each memo as the last build left it.
    digest: bytes | None = None  # Of all the rest, when a build last identified it.


_histories: dict[int, _History] = {}  # By the holder's id, for as long as it lives.


class OwnState:
    """Decides by what the code that makes samples does."""

    def __init__(self, reading: Mapping[types.CodeType, bool], others: Accesses) -> None:
        """`reading` says of each function that makes samples whether it is the user's. `others` may run as well."""
        self._code = reading
        self._reading, own = Accesses(), Accesses()
        for code, is_own in reading.items():
            self._reading.update(accesses_of(code))
            if is_own:
                own.update(accesses_of(code))
        self._changed = self._reading.changed | self._reading.emptied
        self._changed_by_own = own.changed | own.emptied
        self._unread = self._changed_by_own - self._reading.read - others.read
        if own.named & SEARCHES:
            self._unread -= own.strings
        self._starts_empty = functools.cache(self._by_its_class)

    @property
    def is_kept(self) -> bool:
        """Whether the user's code writes anywhere as it makes a sample."""
        return bool(self._changed_by_own)

    def concerns(self, holder: Any, names: Iterable[str]) -> bool:
        """Whether reading may change any of these attributes or variables."""
        kind: type = type(holder)
        return not self._changed.isdisjoint(names) or bool(cached_properties(kind))

    def is_unread(self, name: str, value: Any) -> bool:
        """Whether it is only written to, like a count of calls."""
        if name not in self._unread:
            return False
        return isinstance(value, _CONTAINERS) or (name not in self._reading.called and not callable(value))

    def is_memo(self, holder: Any, name: str, value: Any) -> bool:
        """Whether reading alone has given an attribute or a function's variable its value."""
        kind: type = type(holder)
        is_property = name in cached_properties(kind)
        if name not in self._changed and not is_property:
            return False
        starts_empty = is_property or self._starts_empty(kind, name)
        if starts_empty is False or (starts_empty is None and name not in self._changed_by_own):
            return False
        if is_empty(value):
            return True
        was_seen_empty = id(holder) in _histories and name not in _histories[id(holder)].given
        is_count = name in self._reading.counted and isinstance(value, int | float)
        if starts_empty is None:  # Other code may give some other object's attribute of that name a number.
            return was_seen_empty and (is_count or not isinstance(value, int | float | str))
        # Whether the user or an earlier reading has filled it cannot be told.
        return was_seen_empty or is_count or _is_open_file(value)

    def _by_its_class(self, kind: type, name: str) -> bool | None:
        """True if a class starts an attribute empty and reading changes it. False if other methods give it a value."""
        is_emptied, is_changed = is_empty(inspect.getattr_static(kind, name, kind)), False
        for key, function in _methods(kind):
            if name not in function.__code__.co_names:
                continue
            accesses, is_reading = accesses_of(function.__code__), function.__code__ in self._code
            if name in accesses.changed and (not is_reading or _takes_data_from_constructor(kind, function)):
                return False
            if key in CONSTRUCTORS and name in accesses.read:  # It may hand it to a function that fills it.
                return False
            is_changed |= is_reading and (name in accesses.changed or name in accesses.emptied)
            is_emptied |= key in CONSTRUCTORS and name in accesses.emptied
            is_emptied |= name in accesses.changed and name in accesses.strings  # As in `hasattr(self, "file")`.
        return True if is_emptied and is_changed else None


@functools.lru_cache(256)
def cached_properties(kind: type) -> set[str]:
    """The names of a class's `functools.cached_property` members."""
    members = [pair for base in kind.__mro__ for pair in vars(base).items()]
    return {name for name, member in members if isinstance(member, functools.cached_property)}


def _is_open_file(value: Any) -> bool:
    """Whether it is a handle on a file or a database, or a dict of such."""
    if type(value) is dict:
        return all(item is None or _is_open_file(item) for item in value.values())
    if handle_of(value):
        return not isinstance(value, io.BytesIO | io.StringIO)
    return not is_written_in_python(type(value)) and hasattr(type(value), "close") and not inspect.isgenerator(value)


def note_unread(holder: Any, values: Mapping[str, Any], digest_of: Callable[[Any], str]) -> None:
    """Note what an object or a function holds before a build reads any sample."""
    if history := _history(holder, values):
        filled = _filled(values)  # A module comes once for each function, with the members which that one names.
        history.before_reading = filled.union(history.before_reading or ())
        untouched = {name for name in filled & history.left.keys() if digest_of(values[name]) == history.left[name]}
        history.given = history.given.difference(values) | (filled - untouched)
        history.left = {
            name: digest for name, digest in history.left.items() if name in untouched or name not in values
        }


def note_built(holder: Any, values: Mapping[str, Any], digest: bytes) -> None:
    """Note that a build has identified an object or a function."""
    if history := _history(holder, values):
        history.before_reading, history.digest = None, digest


def note_left(holder: Any, values: Mapping[str, Any], digest_of: Callable[[Any], str]) -> None:
    """Note what a build leaves in memos, so that the next can tell whether anything else has written to them."""
    if history := _histories.get(id(holder)):
        history.left |= {name: digest_of(values[name]) for name in _filled(values) - history.given}


def has_changed(holder: Any, digest: bytes) -> bool:
    """Whether an earlier build of this process found the object otherwise."""
    return id(holder) in _histories and _histories[id(holder)].digest not in (None, digest)


def distrust(holder: Any, name: str) -> None:
    """Count a memo as data from now on, until it is emptied."""
    if history := _histories.get(id(holder)):
        history.given |= {name}
        history.left.pop(name, None)


def was_filled_before(holder: Any, name: str) -> bool:
    """Whether a memo may hold something that was read before the present build, and so unseen."""
    history = _histories.get(id(holder))
    return history is None or history.before_reading is None or name in history.before_reading


def was_built(holder: Any) -> bool:
    """Whether an earlier build of this process has met the object."""
    return id(holder) in _histories and _histories[id(holder)].digest is not None


def _history(holder: Any, values: Mapping[str, Any]) -> _History | None:
    if id(holder) not in _histories:
        with contextlib.suppress(TypeError):  # It takes no weak reference.
            weakref.finalize(holder, _histories.pop, id(holder), None)
            _histories[id(holder)] = _History(_filled(values))
    return _histories.get(id(holder))


def _filled(values: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(name for name, value in values.items() if not is_empty(value))


def is_empty(value: Any) -> bool:
    """Whether it is None, 0, or a container of nothing but None."""
    if isinstance(value, dict):
        return all(item is None for item in dict.values(value))
    if type(value) in _CONTAINERS:
        return all(item is None for item in value)
    return value is None or (type(value) in (bool, int, float) and value == 0)


def functions_of(member: Any) -> list[types.FunctionType]:
    """The Python functions behind a class's method or property: its decorators, and what they wrap."""
    member = method_within(member) or member
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, functools.cached_property | functools.partialmethod):
        member = member.func
    elif isinstance(member, staticmethod | classmethod):
        member = member.__func__
    if not isinstance(member, types.FunctionType | functools._lru_cache_wrapper):
        return []
    return [function for function in (member, inspect.unwrap(member)) if isinstance(function, types.FunctionType)]


def _methods(kind: type) -> Iterator[tuple[str, types.FunctionType]]:
    for base in kind.__mro__:
        for name, member in vars(base).items():
            setter = member.fset if isinstance(member, property) else None
            for function in (*functions_of(member), *functions_of(setter)):
                yield name, function


def _takes_data_from_constructor(kind: type, function: types.FunctionType) -> bool:
    """Whether a constructor calls it with arguments, which may then be kept nowhere else."""
    code = function.__code__
    takes_arguments = code.co_argcount + code.co_kwonlyargcount > 1
    return function.__name__ in CONSTRUCTORS or (
        takes_arguments
        and any(name in CONSTRUCTORS and function.__name__ in other.__code__.co_names for name, other in _methods(kind))
    )
