"""Reads from bytecode what the methods of the user's classes change."""

import types
from collections.abc import Iterable, Iterator

from cachecomp.steps.code_names import CodeNames, methods_reached, names_in
from cachecomp.steps.packages import release_of


def is_own(function: types.FunctionType) -> bool:
    """Tell whether the user wrote a function."""
    return not release_of(function.__globals__.get("__name__"))


def own_methods(kind: type) -> Iterator[tuple[str, types.FunctionType]]:
    """Yield the methods of a class that the user wrote."""
    for base in kind.__mro__:
        for name, member in list(vars(base).items()):
            if isinstance(member, staticmethod | classmethod):
                member = member.__func__
            if isinstance(member, types.FunctionType) and is_own(member):
                yield name, member


def changed_by(kind: type, name: str) -> frozenset[str]:
    """Name what a method changes, itself or through the methods that it calls."""
    names = names_in_all(methods_reached(kind, [name]))
    if names.used & {"shuffle", "seed", "manual_seed", "copy_", "sort"}:  # These change what they are given.
        return names.changed | names.used
    return names.changed


def names_in_all(functions: Iterable[types.FunctionType]) -> CodeNames:
    """Join what some functions mention."""
    joined = CodeNames()
    for function in functions:
        joined = joined.joined(names_in(function.__code__))
    return joined
