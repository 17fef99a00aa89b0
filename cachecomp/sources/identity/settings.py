"""Finds the settings that no code reads, such as an output folder in `args` or a timestamp in a dataset.

They differ from run to run and decide no sample. One is left out only if every way to its holder is known, and the code
does nothing with the holder but take members from it by name.
"""

import collections
import inspect
import types
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import torch

from cachecomp.sources.identity import kinds
from cachecomp.sources.identity.accesses import Accesses, accesses_of
from cachecomp.sources.identity.own_state import functions_of
from cachecomp.sources.identity.uses import FIRST_ARGUMENT, INDEXED, WHOLE

_MOST_HOLDERS = 1000
_MOST_KEYS = 500  # A larger dict is data.
_SCALARS = (type(None), bool, int, float, str, torch.device)
_LOOKUPS = ("__getattr__", "__getattribute__", "__getitem__", "__missing__")
_SEARCHES = {"__dict__", "__getattribute__", "_getframe", "currentframe", "eval", "exec", "locals"}
_SEARCHES |= {"__getstate__", "__reduce__", "__reduce_ex__"}
_KNOWN_BASES = ("abc", "builtins", "torch.utils.data", "torchvision.datasets", "typing")
# All that the `__getattr__` of a dict with attributes names.
_PLAIN_LOOKUP = {"AttributeError", "KeyError", "__class__", "__getattribute__", "__getitem__", "__name__", "dict"}
_PLAIN_LOOKUP |= {"format", "get", "object", "super", "type"}


@dataclass
class _Holder:
    """A dataset or an object of settings."""

    value: Any
    routes: list[tuple[Any, str | None]] = field(default_factory=list)  # What holds it, and under which name.
    times_met: int = 0  # More often than it has routes, if a list or the like holds it as well.
    set_aside: list[tuple[str, Any]] = field(default_factory=list)


class Settings:
    """Sets scalars aside during a walk, until all the code that could read them is known."""

    def __init__(self) -> None:
        self._holders: dict[int, _Holder] = {}
        self._uses: dict[str, set[str]] = collections.defaultdict(set)
        self._own_uses: dict[str, set[str]] = collections.defaultdict(set)
        self._code: Collection[types.CodeType] = ()

    def note_route(self, value: Any, holder: Any = None, name: str | None = None) -> None:
        """Call this just before hashing a value that is the root, or that `holder` has under a name."""
        if id(value) in self._holders:
            self._holders[id(value)].routes.append((holder, name))
            return
        is_known = holder is None or id(holder) in self._holders
        is_known |= isinstance(holder, types.FunctionType | types.ModuleType)
        if is_known and len(self._holders) < _MOST_HOLDERS and (_is_dataset(value) or (name and _is_settings(value))):
            self._holders[id(value)] = _Holder(value, [(holder, name)])

    def note_met(self, value: Any) -> None:
        """Call this whenever a value is to be hashed."""
        if id(value) in self._holders:
            self._holders[id(value)].times_met += 1

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._holders

    def set_aside(self, holder: Any, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """The members of a holder, with None in place of those that `read` will decide on."""
        if id(holder) not in self._holders:
            return values
        scalars = {name: value for name, value in values.items() if _is_scalar(value)}
        self._holders[id(holder)].set_aside += scalars.items()
        return {**values, **dict.fromkeys(scalars)}

    def read(
        self, code: Collection[types.CodeType], own: Accesses, is_opaque: bool
    ) -> Iterator[tuple[Any, tuple[int, str, Any]]]:
        """Of what was set aside, that which the code may read: its holder, and its place, name and value.

        `code` is all that may run, and `own` what the user's part of it does. Beside an object that cannot be looked
        into, every setting counts, since it may tell what went into that.
        """
        if not any(holder.set_aside for holder in self._holders.values()):
            return
        every = Accesses()
        for function in code:
            every.update(accesses_of(function))
        for accesses, uses in ((every, self._uses), (own, self._own_uses)):
            for name, use in accesses.uses:
                uses[name].add(use)
        self._code = code
        all_count = is_opaque or bool(own.named & _SEARCHES)
        for place, holder in enumerate(self._holders.values()):
            if not holder.set_aside:
                continue
            if all_count or self._is_handed_on(holder.value, set()):
                names = {name for name, _ in holder.set_aside}
            elif _is_dataset(holder.value):
                names = every.named | every.strings
            else:
                names = {use for _, name in holder.routes for use in self._uses[str(name)]}
            for name, value in holder.set_aside:
                if name in names:
                    yield holder.value, (place, name, value)
            holder.set_aside = []

    def _is_handed_on(self, value: Any, seen: set[int]) -> bool:
        """Whether code may get at its members without naming them."""
        if value is None or isinstance(value, types.FunctionType | types.ModuleType) or id(value) in seen:
            return False
        if id(value) not in self._holders:
            return True
        holder = self._holders[id(value)]
        seen.add(id(value))
        if holder.times_met > len(holder.routes):
            return True
        if _is_dataset(value) and WHOLE in self._uses_of_self(type(value)):
            return True
        return any(
            self._is_handed_on(owner, seen) or (name is not None and not self._only_takes_members(holder, owner, name))
            for owner, name in holder.routes
        )

    def _only_takes_members(self, holder: _Holder, owner: Any, name: str) -> bool:
        if any(name in accesses_of(code).strings for code in self._code):
            return False  # What becomes of `config["data"]` or `getattr(self, "args")` is not followed.
        if _is_dataset(holder.value):
            is_torchs = type(owner).__module__.startswith("torch.utils.data")  # It only asks for samples.
            return WHOLE not in (self._own_uses if is_torchs else self._uses)[name]
        members = self._uses[name]
        return not members & {WHOLE, INDEXED} and not any(_is_code(type(holder.value), member) for member in members)

    def _uses_of_self(self, kind: type) -> set[str]:
        members = [member for base in kind.__mro__ for member in vars(base).values()]
        codes = [function.__code__ for member in members for function in functions_of(member)]
        reached = [accesses_of(code) for code in codes if code in self._code]
        uses = {use for accesses in reached for name, use in accesses.uses if name == FIRST_ARGUMENT}
        return uses | {WHOLE} if uses & _SEARCHES else uses


def _is_scalar(value: Any) -> bool:
    return type(value) in _SCALARS or issubclass(type(value), PurePath)


def _is_code(kind: type, name: str) -> bool:
    """Whether a member is a method or a property, which is given the whole object."""
    member = inspect.getattr_static(kind, name, None)
    return name.startswith("__") or (hasattr(type(member), "__get__") and not inspect.ismemberdescriptor(member))


def _is_dataset(value: Any) -> bool:
    """Whether it is a dataset all of whose methods a walk looks into."""
    kind = type(value)
    if not issubclass(kind, torch.utils.data.Dataset) or not kinds.is_written_in_python(kind):
        return False
    own = [base for base in kind.__mro__ if not str(base.__module__).startswith(_KNOWN_BASES)]
    members = [member for base in own for member in vars(base).values()]
    return not any(map(kinds.release_of_class, own)) and not any(map(_is_unknown_descriptor, members))


def _is_unknown_descriptor(member: Any) -> bool:
    is_slot = inspect.ismemberdescriptor(member) or inspect.isgetsetdescriptor(member)
    return hasattr(type(member), "__get__") and not functions_of(member) and not is_slot


def _is_settings(value: Any) -> bool:
    """Whether each of its members can be taken without a look at the others."""
    kind = type(value)
    if issubclass(kind, type | types.ModuleType | collections.defaultdict | collections.OrderedDict) or callable(value):
        return False
    lookups = [vars(base)[name] for base in kind.__mro__ for name in _LOOKUPS if name in vars(base)]
    functions = [function for lookup in lookups for function in functions_of(lookup)]
    if not issubclass(kind, dict):
        return not functions and kinds.is_written_in_python(kind) and not kinds.pickles_its_own_way(kind)
    if dict.__len__(value) > _MOST_KEYS or any(type(key) is not str for key in dict.keys(value)):
        return False
    return all(
        function.__name__ == "__getattr__"
        and _PLAIN_LOOKUP.issuperset(function.__code__.co_names)
        and accesses_of(function.__code__).strings.isdisjoint(dict.keys(value))
        for function in functions
    )
