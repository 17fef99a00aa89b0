"""Which attributes and variables a function's bytecode reads, and which it changes."""

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from cachecomp.steps.fingerprint import instructions_of
from cachecomp.steps.serving import method_within

_MUTATORS = {"add", "append", "appendleft", "clear", "extend", "fill", "insert", "move_to_end", "pop", "popitem"}
_MUTATORS |= {"discard", "popleft", "remove", "setdefault", "update"}


class CodeNames(NamedTuple):
    """What some code mentions."""

    used: frozenset[str] = frozenset()
    changed: frozenset[str] = frozenset()  # Assigned, or filled as in `self.memo[key] = …` and `seen.append(…)`.
    strings: frozenset[str] = frozenset()  # Its constants, which may be the keys of a dict.
    globals: frozenset[str] = frozenset()

    def joined(self, other: "CodeNames") -> "CodeNames":
        return CodeNames(*(mine | theirs for mine, theirs in zip(self, other, strict=True)))


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> CodeNames:
    """Read a function's bytecode, with that of the functions within it."""
    used, changed, strings = set(), set(), set()
    starting_at: dict[Any, str] = {}  # The last name in the expression that starts at a line and column.
    aliases: dict[str, str] = {}  # As in `memo = self.memo`.
    previous = None
    for op in instructions_of(code):
        start, name = op.positions and (op.positions.lineno, op.positions.col_offset), op.argval
        is_named = op.opcode in dis.hasname or op.opname == "LOAD_DEREF"
        if op.opname in ("STORE_ATTR", "STORE_GLOBAL") or (op.opname == "STORE_DEREF" and name in code.co_freevars):
            changed.add(name)
        elif op.opname in ("STORE_SUBSCR", "DELETE_SUBSCR") or (is_named and _is_mutator(name)):
            changed.add(starting_at.get(start, ""))
        elif is_named:
            used.add(name)
            starting_at[start] = name
        elif op.opname == "STORE_FAST" and previous:
            aliases[name] = previous
        elif op.opname.startswith("LOAD_FAST") and name in aliases:
            starting_at[start] = aliases[name]
        elif op.opname == "LOAD_CONST" and isinstance(name, str):
            strings.add(name)
        previous = name if is_named else None
    loaded = {op.argval for op in instructions_of(code) if op.opname == "LOAD_GLOBAL"}
    return CodeNames(frozenset(used), frozenset(changed), frozenset(strings), frozenset(loaded))


def _is_mutator(name: str) -> bool:
    """Tell whether a method changes its object. torch's in-place methods end in one underscore."""
    return name in _MUTATORS or (name.endswith("_") and not name.endswith("__") and hasattr(torch.Tensor, name))


def contents_of(cell: types.CellType, default: Any) -> Any:
    """Give the value of an enclosing variable, or `default` if it has none."""
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return default


def methods_reached(kind: type, names: Iterable[str]) -> list[types.FunctionType]:
    """Find the methods and properties of a class that have these names, and those that they name in turn."""
    methods: dict[str, types.FunctionType] = {}
    queue = sorted(names)
    while queue:
        name = queue.pop()
        if name not in methods and name not in vars(object) and (method := _function_of(kind, name)):
            methods[name] = method
            queue += sorted(names_in(method.__code__).used)
    return list(methods.values())


def _function_of(kind: type, name: str) -> types.FunctionType | None:
    """Return the Python function behind a class's method or property, without its decorators."""
    member: Any = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    member = method_within(member) or member
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, functools.cached_property):
        member = member.func
    elif isinstance(member, staticmethod | classmethod):
        member = member.__func__
    if isinstance(member, types.FunctionType):
        member = inspect.unwrap(member)
    return member if isinstance(member, types.FunctionType) else None
