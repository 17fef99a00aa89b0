"""Lets a cache answer the calls of a dataset's `@cached` methods, while the dataset's own code runs under it."""

import contextvars
import functools
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

NOT_STORED = object()
# By a dataset's id and a method's qualified name: a function from an index to its stored result, or to NOT_STORED.
Servers = Mapping[tuple[int, str], Callable[[Any], Any]]

_servers: contextvars.ContextVar[Servers | None] = contextvars.ContextVar("servers", default=None)


@dataclass(frozen=True)
class StoredMethods:
    """The `@cached` methods of one dataset, whose results are stored for the indices from 0 up to `count`."""

    dataset: Any
    names: tuple[str, ...]  # Qualified by their classes.
    count: int
    counts_back: bool  # Whether negative indices count from `count`.

    def bound(self) -> list[types.MethodType]:
        """The methods as they are without a cache."""
        functions = cached_methods_of(type(self.dataset))
        return [types.MethodType(functions[name], self.dataset) for name in self.names]


def method_within(member: Any) -> types.FunctionType | None:
    """The function behind a class's member, if that is a `@cached` method."""
    function = getattr(member, "step", None) if type(member).__module__ == "cachecomp.steps.adapters.user" else None
    if isinstance(function, types.FunctionType) and function.__code__.co_argcount >= 2:
        return function
    return None


def cached_methods_of(kind: type) -> dict[str, types.FunctionType]:
    """The `@cached` methods of a class and its bases, by their qualified names."""
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    return {function.__qualname__: function for function in filter(None, map(method_within, members))}


def call_served(servers: Servers, function: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
    """Call a function so that these servers answer the `@cached` methods that it calls."""
    token = _servers.set(servers)
    try:
        return function(*args, **named)
    finally:
        _servers.reset(token)


@functools.lru_cache(256)
def served(function: types.FunctionType) -> Callable[..., Any]:
    """Wrap a `@cached` method to give its stored result. It runs outside a cache, and for arguments that one lacks."""
    name, parameter = function.__qualname__, {function.__code__.co_varnames[1]}

    @functools.wraps(function)
    def method(dataset: Any, /, *args: Any, **named: Any) -> Any:
        servers = _servers.get()
        server = servers.get((id(dataset), name)) if servers else None
        if server and len(args) + len(named) == 1 and named.keys() <= parameter:
            result = server(*args, *named.values())
            if result is not NOT_STORED:
                return result
        return function(dataset, *args, **named)

    return method
