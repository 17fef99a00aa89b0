"""Reads from a function's bytecode which attributes and variables it reads, changes and empties."""

import dis
import functools
import itertools
import types
from dataclasses import dataclass, field

from cachecomp.sources.identity.empty_values import emptying_stores
from cachecomp.sources.identity.uses import start_of, uses_in
from cachecomp.steps.fingerprint import instructions_of

_FILLING = {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "move_to_end", "remove", "update"}
_TAKING = {"pop", "popitem", "popleft", "setdefault"}  # These also read.
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")


@dataclass
class Accesses:
    """What some code does with names. An attribute and a variable of one name are not told apart."""

    named: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)  # Its constants, which `getattr` may take.
    read: set[str] = field(default_factory=set)  # Otherwise than to change them, as `self.calls += 1` does.
    changed: set[str] = field(default_factory=set)  # Assigned, or filled as in `self.memo[key] = …`.
    counted: set[str] = field(default_factory=set)  # Those that are changed as in `self.calls += 1`.
    called: set[str] = field(default_factory=set)  # Those that a method such as `add` changes, if they are containers.
    emptied: set[str] = field(default_factory=set)  # Assigned None, 0 or an empty container.
    globals: set[str] = field(default_factory=set)
    imported: set[str] = field(default_factory=set)
    uses: set[tuple[str, str]] = field(default_factory=set)  # What becomes of each name's value.

    def update(self, other: "Accesses") -> None:
        for kind, names in vars(other).items():
            getattr(self, kind).update(names)


@dataclass
class _Load:
    name: str
    is_read: bool = True


@functools.lru_cache(4096)
def accesses_of(code: types.CodeType) -> Accesses:
    """Go through a function's bytecode, and that of the functions within it. The result must not be changed."""
    found, loads = Accesses(), []
    last_at: dict[object, _Load | None] = {}  # The last name in the expression that starts at a line and column.
    aliases: dict[str, str] = {}  # As in `memo = self.memo`.
    ops = [op for op in instructions_of(code) if op.opname != "EXTENDED_ARG"]
    emptying = emptying_stores(ops) if any(op.opname.startswith(_STORES) for op in ops) else ()
    for place, op in enumerate(ops):
        start, name = start_of(op), op.argval
        target = last_at.get(start)
        is_free = op.opcode in dis.hasfree and name in code.co_freevars
        if op.opcode in dis.hasname:
            found.named.add(name)
        if op.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            found.globals.add(name)
        if op.opname in ("STORE_ATTR", "STORE_GLOBAL") or (op.opname == "STORE_DEREF" and is_free):
            if target and target.name == name:
                target.is_read = False
                found.counted.add(name)
            (found.emptied if place in emptying else found.changed).add(name)
        elif op.opname in ("STORE_SUBSCR", "DELETE_SUBSCR") and target:
            found.changed.add(target.name)
            target.is_read = False
        elif op.opname in _LOADS and (name in _FILLING or name in _TAKING) and target:
            found.changed.add(target.name)
            found.called.add(target.name)
            target.is_read = name in _TAKING or not _is_discarded(ops, place)
        elif op.opname in _LOADS or (op.opname == "LOAD_DEREF" and is_free):
            loads.append(load := _Load(name))
            last_at[start] = load
        elif op.opname == "STORE_FAST" and ops[place - 1].opname in _LOADS:
            aliases[name] = ops[place - 1].argval
        elif op.opname.startswith("LOAD_FAST"):
            last_at[start] = _Load(aliases[name]) if name in aliases else None
        elif op.opname == "LOAD_CONST" and isinstance(name, str):
            found.strings.add(name)
        elif op.opname == "IMPORT_NAME":
            found.imported.add(name.partition(".")[0])
    found.uses = uses_in(code, ops)
    found.read = {load.name for load in loads if load.is_read}
    return found


def _is_discarded(ops: list[dis.Instruction], place: int) -> bool:
    """Whether the method that is loaded there is called for its effect alone, unlike a tensor's `add`."""
    for op, following in itertools.pairwise(ops[place:]):
        if op.opname.startswith("CALL") and start_of(op) == start_of(ops[place]):
            return following.opname == "POP_TOP"
    return False
