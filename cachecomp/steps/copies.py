"""Makes another object of a class without running any of its code."""

import types
from collections.abc import Mapping
from typing import Any


def blank_object(kind: type, members: Mapping[str, Any]) -> Any:
    """Give an object without attributes. It is of a subclass of the same name if it needs other `members`."""
    if kind is types.SimpleNamespace:
        return kind()
    if hasattr(kind, "__del__"):  # It would close what the original still uses.
        members = {**members, "__del__": lambda self: None}
    if members:
        body = {**members, "__module__": kind.__module__, "__qualname__": kind.__qualname__}
        kind = types.new_class(kind.__name__, (kind,), exec_body=lambda namespace: namespace.update(body))
    return object.__new__(kind)
