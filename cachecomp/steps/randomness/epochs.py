"""Finds the values that a method such as `set_epoch` changes, and sees whether a sample is made from them."""

import contextlib
import re
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from cachecomp.steps.code_names import names_in
from cachecomp.steps.packages import release_of
from cachecomp.steps.randomness.holdings import Holdings
from cachecomp.steps.randomness.methods import changed_by, is_own, own_methods
from cachecomp.steps.randomness.observation import observed
from cachecomp.steps.randomness.patches import ABSENT, Slot
from cachecomp.steps.randomness.watched import is_shared

_EPOCH_METHOD = re.compile(r"_*(set|on|new|next|step|update|start|begin|end|advance)_(\w+_)?epoch(_\w+)?")
_READING_UNSEEN = {"vars", "__dict__", "submit", "Thread", "ThreadPoolExecutor"}  # Or on another thread.
_CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, staticmethod, classmethod)
_IMMUTABLE_TYPE = 1 << 8  # Of `type.__flags__`.


class EpochValue(NamedTuple):
    """An attribute or variable that changes with the epoch, and that stored code names."""

    name: str
    kind: type | None  # The class through which reads of it can be seen. None if they cannot, as for a global.
    description: str


def epoch_values(code: Holdings) -> list[EpochValue]:
    """List them for code that was followed by name.

    They are found in the code, since a schedule may change nothing before the hundredth epoch.
    """
    read = code.names.used | code.names.strings
    values = []
    for owner in {type(owner): owner for owner in code.objects}.values():
        kind = type(owner)
        for name, method in own_methods(kind):
            if _EPOCH_METHOD.fullmatch(name) and method not in code.functions:
                for changed in sorted(changed_by(kind, name) & read):
                    description = f"`{changed}`, which {kind.__name__}.{name} changes"
                    values += [EpochValue(*place, description) for place in _places(code, changed, owner, method)]
        if "current_epoch" in read and release_of(kind.__module__) and hasattr(kind, "current_epoch"):
            values.append(EpochValue("current_epoch", kind, f"{kind.__name__}.current_epoch"))
    if values and any(_READING_UNSEEN & names_in(one.__code__).used for one in code.functions if is_own(one)):
        return [value._replace(kind=None) for value in values]
    return list(dict.fromkeys(values))


def _places(code: Holdings, name: str, owner: Any, setter: types.FunctionType) -> list[tuple[str, type | None]]:
    """Say under which names, and through which classes, the code may read what a setter changes."""
    slots = [slot for slot in code.slots if slot.name == name and not isinstance(slot.get(), _CODE)]
    if name == "value":
        slots += [slot for slot in code.slots if is_shared(slot.get())]
    places = [(slot.name, _class_holding(slot, code)) for slot in slots]
    if not places and name in code.names.strings and code.names.used & {"getattr", "hasattr"}:
        # The setter makes an attribute that the code looks for with a default, perhaps on another object.
        is_on_owner = names_in(setter.__code__).used.isdisjoint(getattr(owner, "__dict__", ()))
        return [(name, type(owner) if is_on_owner else None)]
    return places


def _class_holding(slot: Slot, code: Holdings) -> type | None:
    if isinstance(slot.holder, type):
        return slot.holder
    for owner in code.objects:
        if not type(owner).__flags__ & _IMMUTABLE_TYPE and type(owner).__dictoffset__ and vars(owner) is slot.holder:
            return type(owner)
    return None


@contextlib.contextmanager
def reads_reported(value: EpochValue) -> Iterator[None]:
    """Have each read of the value reported to the sample's Observation."""
    assert value.kind is not None
    reporter = _Reporter(value, vars(value.kind).get(value.name, ABSENT))
    setattr(value.kind, value.name, reporter)
    try:
        yield
    finally:
        if vars(value.kind).get(value.name) is reporter:  # Otherwise the code has assigned it meanwhile.
            if reporter.replaced is ABSENT:
                delattr(value.kind, value.name)
            else:
                setattr(value.kind, value.name, reporter.replaced)


class _Reporter:
    """Stands for an attribute in its class, and otherwise acts as Python would without it."""

    def __init__(self, value: EpochValue, replaced: Any) -> None:
        self._name, self._description, self.replaced = value.name, value.description, replaced

    def __get__(self, instance: Any, kind: type) -> Any:
        if seen := observed.get():
            seen.note("epoch")
            seen.epoch = self._description
        member = self._member(kind)
        if instance is not None and not hasattr(member, "__set__") and self._name in vars(instance):
            return vars(instance)[self._name]
        if member is ABSENT:
            raise AttributeError(f"{kind.__name__!r} object has no attribute {self._name!r}")
        return member.__get__(instance, kind) if hasattr(type(member), "__get__") else member

    def __set__(self, instance: Any, value: Any) -> None:
        if hasattr(member := self._member(type(instance)), "__set__"):
            member.__set__(instance, value)
        else:
            vars(instance)[self._name] = value

    def _member(self, kind: type) -> Any:
        """Return what the class would have under this name, or ABSENT."""
        members = [vars(base).get(self._name, ABSENT) for base in kind.__mro__]
        place = next(place for place, member in enumerate(members) if member is self)
        for member in members[place:]:
            member = member.replaced if isinstance(member, _Reporter) else member
            if member is not ABSENT:
                return member
        return ABSENT
