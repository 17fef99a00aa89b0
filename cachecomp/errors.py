"""The errors that users see."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class CacheError(Exception):
    """Base of all errors for bad recipes, sources and caches."""


class BadSample(CacheError):
    """Raised when one sample's content is unusable. Unlike an I/O error, `on_error: skip` may leave it out."""


def suggest(name: object, valid: Iterable[object]) -> str:
    """A sentence that names the nearest valid spelling, or the choices if none is near."""
    names = {str(choice).lower(): str(choice) for choice in valid}
    if near := difflib.get_close_matches(str(name).lower(), names, n=1):
        return f"Did you mean {names[near[0]]!r}?"
    shown = list(names.values())
    if len(shown) > 20:
        shown[20:] = ["..."]
    return f"Choose from: {', '.join(shown)}."


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise CacheError(
            f"{purpose} needs {module}: install cachecomp with its '{extra}' extra (cachecomp[{extra}])."
        ) from error
