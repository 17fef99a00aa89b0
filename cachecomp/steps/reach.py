"""Finds all that the user's code can reach, beyond what it names and `fingerprint` therefore covers.

That is the modules which it passes on, imports or searches by name, and the installed packages that it calls.
"""

import contextlib
import dis
import functools
import importlib
import importlib.util
import re
import sys
import types
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from cachecomp.steps.fingerprint import Walk, instructions_of
from cachecomp.steps.packages import is_installed, release_of, source_files
from cachecomp.store.leaf import is_plain

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_LONGEST_MODULE_NAME = 200
_NOTEBOOK_HISTORY = re.compile(r"In|Out|exit|quit|get_ipython|open|_[iod]h|_i*\d*")


@dataclass(frozen=True)
class Reach:
    """What some code depends on."""

    digest: str  # Of the user's own code and data. It is random if a part cannot be looked into.
    packages: frozenset[str]  # The top-level names of installed packages.
    memoised: tuple[Any, ...]  # The user's functions under `functools.cache`, whose results nothing can look at.
    imported: tuple[types.ModuleType, ...]  # The user's modules that it imports as it runs.
    opaque: str | None  # The type of a part that cannot be looked into.


class TracingWalk(Walk):
    """Also collects strings, any of which may name a module that is imported at run time."""

    def __init__(self) -> None:
        super().__init__()
        self.strings: set[str] = set()

    def digest(self, value: Any) -> bytes:
        if type(value) is str and len(value) <= _LONGEST_MODULE_NAME:
            self.strings.add(value)
        return super().digest(value)

    def deferred(self) -> list[Any]:
        """Values that a subclass has put off hashing. It is asked until it has none."""
        return []


def trace(code: Any, walk: TracingWalk | None = None) -> Reach:
    """Follow everything that `code` can get at."""
    walk = walk or TracingWalk()
    found = _Imports(set(), {})
    try:
        digests, searched = [walk.digest(code)], 0
        while True:  # Hashing what one function reaches can turn up further functions.
            visited = walk.visited[searched:]
            searched += len(visited)
            functions = filter(_is_own_function, visited)
            more = [value for function in functions for value in _unnamed_values(function, walk.strings, found)]
            if not (more := more or walk.deferred()):
                break
            digests += map(walk.digest, more)
    except RecursionError:
        digests = [uuid.uuid4().bytes]
        walk.opaque.append("very deep structure")
    for value in walk.visited:
        if release_of(module := _module_name(value)):
            found.packages.add(module.partition(".")[0])
    memoised = tuple(
        value
        for value in walk.visited
        if isinstance(value, functools._lru_cache_wrapper) and _is_own_function(value.__wrapped__)
    )
    digest, opaque = walk.digest(sorted(digests)).hex(), next(iter(walk.opaque), None)
    return Reach(digest, frozenset(found.packages), memoised, tuple(found.modules.values()), opaque)


class _Imports(NamedTuple):
    """What has been found so far."""

    packages: set[str]  # Installed ones.
    modules: dict[str, types.ModuleType]  # The user's own.


def _module_name(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, types.FunctionType):
        return str(value.__globals__.get("__name__"))
    is_code = isinstance(value, type | types.BuiltinFunctionType)
    return str((value if is_code else type(value)).__module__)


def _is_own_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and not release_of(_module_name(value))


def _is_own_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and not release_of(value.__name__)


def _unnamed_values(function: types.FunctionType, strings: set[str], found: _Imports) -> Iterator[Any]:
    """What a function can get at without naming it. What it imports is added to `found`."""
    code = [entry for entry in instructions_of(function.__code__) if entry.opname != "EXTENDED_ARG"]
    names = {entry.argval for entry in code if entry.opcode in dis.hasname}
    yield from _module_uses(function, code)
    for name in _imported_names(function, code):
        yield from _imported_module(name, found, load=True)
    builtins = {entry.argval for entry in code if entry.opname in _LOADS}
    searches_modules = bool(names & {"import_module", "__import__"}) or {"sys", "modules"} <= names
    if builtins & {"globals", "eval", "exec"} or (searches_modules and names & {"__name__", "__module__"}):
        yield _public_members(function.__globals__)
    if searches_modules:
        for name in sorted({text.partition(":")[0].rstrip(".") for text in strings}):
            if all(part.isidentifier() for part in name.split(".")):
                # The string may as well be the name of a script, which importing would run.
                yield from _imported_module(name, found, load=False)


def _module_uses(function: types.FunctionType, code: list[dis.Instruction]) -> Iterator[Any]:
    """Yield each module of the user's that a function uses otherwise than as `module.name`, as its members.

    Also yield the plain values that it takes from installed modules, since a script may set those.
    """
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            scope[name] = cell.cell_contents
    module = None  # What the previous instruction loaded, if that is a module.
    for instruction in code:
        value = None
        if module is not None and instruction.opname in _ATTRIBUTES and instruction.argval in vars(module):
            value = vars(module)[instruction.argval]
            if not _is_own_module(module) and is_plain(value):
                yield module.__name__, instruction.argval, value
        elif module is not None and _is_own_module(module):
            yield _public_members(vars(module))
        if instruction.opname in _LOADS:
            value = scope.get(instruction.argval)
        module = value if isinstance(value, types.ModuleType) else None


def _imported_names(function: types.FunctionType, code: list[dis.Instruction]) -> Iterator[str]:
    """The modules that a function's `import` statements may load."""
    for place, instruction in enumerate(code):
        if instruction.opname == "IMPORT_NAME":
            level, members = code[place - 2].argval, code[place - 1].argval
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name(
                    "." * level + instruction.argval, function.__globals__.get("__package__")
                )
                yield from [name, *(f"{name}.{member}" for member in members or ())]


def _imported_module(name: str, found: _Imports, load: bool) -> Iterator[Any]:
    """The source and the members of a module of the user's own. The module or its package is added to `found`."""
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names or top == "cachecomp":
        return
    files = [] if top == "__main__" else source_files(top)
    if files and is_installed(str(files[0])):
        found.packages.add(top)
        return
    if files:
        yield [file.read_bytes() for file in files]
    if load:  # The function would import it in a moment, and the digest must be the same before and after.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    # The script may have changed its members since it was imported.
    if (module := sys.modules.get(name)) and _is_own_module(module):
        if name != "__main__":
            found.modules[name] = module
        yield _public_members(vars(module))


def _public_members(namespace: dict[str, Any]) -> dict[str, Any]:
    """A module's members without Python's bookkeeping, and without caches and loaders, which a build itself changes."""
    in_notebook = "get_ipython" in namespace
    return {
        name: value
        for name, value in namespace.items()
        if not (in_notebook and _NOTEBOOK_HISTORY.fullmatch(name))
        if not name.startswith("__") and not _module_name(value).startswith(("cachecomp.cache", "cachecomp.loader"))
    }
