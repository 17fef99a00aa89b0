"""Hashes the user's code and all that it refers to, with the same result from one process to the next."""

import contextlib
import copyreg
import dis
import functools
import io
import sys
import threading
import types
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from cachecomp.steps.packages import is_installed, release_of, source_files
from cachecomp.steps.rng import is_generator

_SCALARS = (type(None), bool, int, float, complex, str, type(...), range, torch.dtype, torch.device)
_INERT = (type(threading.Lock()), type(threading.RLock()), types.GetSetDescriptorType, types.MemberDescriptorType)
_BOOKKEEPING = {"__module__", "__doc__", "__firstlineno__", "__slotnames__", "__annotations__", "_abc_impl"}
_BOOKKEEPING |= {"__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "__parameters__"}


def fingerprint(value: Any) -> str:
    """Hash a value with the code and data that it names. The result is random if a part cannot be looked into.

    Manifests hold these digests, and `open(transform=)` compares with them, so they must not change between releases.
    `reach.trace` follows what code can get at without naming it.
    """
    return Walk().digest(value).hex()


def held_generators(value: Any) -> list[Any]:
    """The random generators that the user's code reaches, without the cost of hashing its arrays."""
    walk = Walk(passed_over=(torch.Tensor, np.ndarray))
    with contextlib.suppress(RecursionError):
        walk.digest(value)
    return walk.generators


class Walk:
    """Hashes objects recursively, each once."""

    def __init__(self, passed_over: tuple[type, ...] = ()) -> None:
        self._passed_over = passed_over
        self.generators: list[Any] = []
        self.opaque: list[str] = []  # The types that could not be looked into.
        self._seen: dict[int, tuple[Any, bytes]] = {}  # Holds each object, so that its id is not used again.

    @property
    def visited(self) -> list[Any]:
        """Every object hashed so far, apart from numbers and strings."""
        return [value for value, _ in self._seen.values()]

    def digest(self, value: Any) -> bytes:
        """Hash a value's type and parts."""
        if type(value) in _SCALARS:
            return xxhash.xxh3_128_digest(repr(value).encode("utf-8", "surrogatepass"))
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b"cycle"
            hasher = xxhash.xxh3_128(type(value).__qualname__.encode())
            for part in self._parts(value):
                hasher.update(part if isinstance(part, bytes | memoryview) else self.digest(part))
            self._seen[id(value)] = value, hasher.digest()
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Iterator[Any]:
        """Yield what decides how a value behaves: bytes, or further values to hash."""
        if is_generator(value):
            self.generators.append(value)
        if isinstance(value, self._passed_over):
            return
        if isinstance(value, bytes):
            yield value
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
            flat = value.detach().cpu().contiguous().reshape(-1)
            yield from (value.dtype, tuple(value.shape), flat.view(torch.uint8).numpy().data, vars(value))
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield from (str(value.dtype), value.shape, np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif type(value) in (list, tuple):
            yield from map(self.digest, value)
        elif type(value) in (dict, types.MappingProxyType):
            yield from value.items()
        elif type(value) in (set, frozenset):
            yield from sorted(map(self.digest, value))
        elif isinstance(value, types.CodeType):
            yield from (value.co_code, value.co_exceptiontable, value.co_consts, value.co_names, value.co_varnames)
        elif isinstance(value, types.FunctionType) and {"registry", "dispatch"} <= vars(value).keys():
            yield vars(value)["registry"]  # `functools.singledispatch`, whose closure holds a cache of weak references.
        elif isinstance(value, torch.jit.ScriptModule):
            parts = [getattr(part, "code", None) for part in value.modules() if hasattr(part, "forward")]
            yield from (parts, dict(value.state_dict()), [part.training for part in value.modules()])
        elif isinstance(value, types.FunctionType):
            yield from self._function(value)
        elif isinstance(value, types.ModuleType):
            yield release_of(value.__name__) or {k: v for k, v in vars(value).items() if not k.startswith("__")}
        elif isinstance(value, type):
            yield from (value.__qualname__, release_of(value.__module__))
            if not release_of(value.__module__):
                yield from (value.__bases__, {k: v for k, v in vars(value).items() if k not in _BOOKKEEPING})
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, types.MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, functools.cached_property):
            yield value.func
        elif "__wrapped__" in dir(value):
            yield value.__wrapped__
            if isinstance(value, functools.partial) or not release_of(type(value).__module__):
                yield from self._object(value)
        elif isinstance(value, io.IOBase) and not value.closed and not value.readable():
            return  # A log that is written to decides nothing.
        elif not isinstance(value, _INERT):
            yield from self._object(value)

    def _function(self, function: types.FunctionType) -> Iterator[Any]:
        """Yield a library function's name, or the bytecode of the user's own and all that it names."""
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        yield from (function.__defaults__, function.__kwdefaults__, _without_own_modules(cells))
        # A wrapper takes the name and module of what it wraps; its globals tell where it was written.
        if release := release_of(function.__globals__.get("__name__")):
            yield from (function.__qualname__, release)
            return
        yield from (function.__code__, vars(function))
        instructions = list(instructions_of(function.__code__))
        names = sorted({op.argval for op in instructions if op.opcode in dis.hasname})
        loaded = sorted({op.argval for op in instructions if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
        reached = [function.__globals__[name] for name in loaded if name in function.__globals__]
        for value in cells + reached:
            yield from self._members(value, names, set())
        yield _without_own_modules(reached)
        for module in sorted({op.argval for op in instructions if op.opname == "IMPORT_NAME"}):
            yield from _imported_sources(module, function.__globals__.get("__package__"))

    def _members(self, module: Any, names: list[str], visited: set[str]) -> Iterator[Any]:
        """What a function may reach as `module.name`, in modules of the user's own."""
        if isinstance(module, types.ModuleType) and not release_of(module.__name__) and module.__name__ not in visited:
            visited.add(module.__name__)
            for member in [vars(module)[name] for name in names if name in vars(module)]:
                yield _without_own_modules([member])
                yield from self._members(member, names, visited)

    def _object(self, value: Any) -> Iterator[Any]:
        """Yield an object's state as pickle would take it, or random bytes if it cannot be pickled."""
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            state = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            self.opaque.append(type(value).__name__)
            yield self._unpicklable(value)
            return
        yield type(value)
        if isinstance(state, str):  # The name of a global.
            yield state
        else:
            yield [list(part) if isinstance(part, Iterator) else part for part in state]

    def _unpicklable(self, value: Any) -> bytes:
        return uuid.uuid4().bytes


def _without_own_modules(values: list[Any]) -> list[Any]:
    """Leave out the user's modules, of which only the members that a function names count."""
    return [value for value in values if not isinstance(value, types.ModuleType) or release_of(value.__name__)]


def instructions_of(code: types.CodeType) -> Iterator[dis.Instruction]:
    """The bytecode of a function, then that of the functions and comprehensions within it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from instructions_of(constant)


def _imported_sources(name: str, package: str | None) -> Iterator[bytes]:
    """The text of a module or package of the user's own that a function imports as it runs."""
    for top in (name.partition(".")[0], (package or "").partition(".")[0]):
        if top and top not in sys.stdlib_module_names and (files := source_files(top)):
            yield from (file.read_bytes() for file in files if not is_installed(str(file)))
            return
