"""Copies a function with other values for its globals and enclosing variables. The original is left as it is."""

import builtins
import contextlib
import dis
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

from cachecomp.steps.code_names import contents_of, names_in
from cachecomp.steps.fingerprint import instructions_of

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")


def variables_of(function: types.FunctionType) -> dict[str, Any]:
    """The builtins, globals and enclosing variables that a function names, as far as they have a value."""
    found = {}
    for name in sorted(names_in(function.__code__).globals):
        if name in function.__globals__:
            found[name] = function.__globals__[name]
        elif name in vars(builtins):
            found[name] = vars(builtins)[name]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            found[name] = cell.cell_contents
    return found


def variable_getter(function: types.FunctionType, name: str, default: Any) -> Callable[[], Any]:
    """A function that gives the present value of a global or an enclosing variable, or `default` once it is deleted."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if name in cells:
        return functools.partial(contents_of, cells[name], default)
    return functools.partial(function.__globals__.get, name, default)


def with_variables(
    function: types.FunctionType, variables: Mapping[str, Any], defaults: tuple[Any, ...] | None
) -> types.FunctionType:
    """Copy a function, giving some of its variables other values."""
    code = function.__code__
    cells = [
        types.CellType(variables[name]) if name in variables else cell
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
    ]
    scope = function.__globals__ | {name: value for name, value in variables.items() if name not in code.co_freevars}
    copy = types.FunctionType(code, scope, function.__name__, defaults, tuple(cells))
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    vars(copy).update(vars(function))
    return copy


@functools.lru_cache(1024)
def names_only_called(code: types.CodeType) -> frozenset[str]:
    """The variables and attributes that code calls and never passes on, so that a wrapper can take their place."""
    instructions = [op for op in instructions_of(code) if op.positions]
    starts = {(op.positions.lineno, op.positions.col_offset) for op in instructions if op.opname.startswith("CALL")}  # type: ignore[union-attr]
    called: set[str] = set()
    passed: set[str] = set()
    for op in instructions:
        if op.opname in _LOADS:
            is_called = (op.positions.lineno, op.positions.col_offset) in starts  # type: ignore[union-attr]
            (called if is_called else passed).add(op.argval)
    return frozenset(called - passed)


def imports(code: types.CodeType) -> bool:
    """Whether code has an import statement."""
    return any(op.opcode == dis.opmap["IMPORT_NAME"] for op in instructions_of(code))
