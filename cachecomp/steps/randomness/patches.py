"""Replaces functions and values for as long as any thread needs that, and then puts the originals back."""

import contextlib
import threading
import types
from collections.abc import Callable, Hashable, Iterator
from threading import get_ident
from typing import Any, NamedTuple

ABSENT = object()


class Slot(NamedTuple):
    """A named place that holds a value: in a dict, in a closure's cell, or in a class, module or function."""

    holder: Any
    name: Any

    def get(self) -> Any:
        """Return the value, or ABSENT."""
        if isinstance(self.holder, dict):
            return dict.get(self.holder, self.name, ABSENT)
        if isinstance(self.holder, types.CellType):
            return ABSENT if self.holder == types.CellType() else self.holder.cell_contents
        if isinstance(self.holder, type):  # As it is stored, not as it is bound.
            return vars(self.holder).get(self.name, ABSENT)
        return getattr(self.holder, self.name, ABSENT)

    def set(self, value: Any) -> None:
        if isinstance(self.holder, dict):
            self.holder[self.name] = value
        elif isinstance(self.holder, types.CellType):
            self.holder.cell_contents = value
        else:
            setattr(self.holder, self.name, value)


class Patches:
    """A set of patches that threads share. All are undone when the last thread leaves."""

    def __init__(self) -> None:
        self.threads: list[int] = []  # Those that use the patches, each as often as it has entered.
        self._lock = threading.RLock()
        self._done: set[Hashable] = set()
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the patches in place while the block runs."""
        with self._lock:
            self.threads.append(thread := get_ident())
        try:
            yield
        finally:
            with self._lock:
                self.threads.remove(thread)
                if not self.threads:
                    self._done.clear()
                    self._undo.close()

    def enter(self, key: Hashable, patch: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        """Apply a patch, unless one with this key is in place."""
        with self._lock:
            if key not in self._done:
                self._undo.enter_context(patch())
                self._done.add(key)

    def replace(self, slot: Slot, wrap: Callable[[Any], Any]) -> None:
        """Replace a value with what `wrap` makes of it."""
        self.enter((id(slot.holder), slot.name), lambda: _replaced(slot, wrap))

    def divert(self, function: Any, hook: Callable[..., Any]) -> None:
        """Have each call of a Python function become `hook(original, ...)`.

        The function stays the same object, so this holds however it was imported, and numba still knows it.
        """
        self.enter(function, lambda: _diverted(function, hook))


@contextlib.contextmanager
def _replaced(slot: Slot, wrap: Callable[[Any], Any]) -> Iterator[None]:
    original = slot.get()
    replacement = wrap(original)
    slot.set(replacement)
    try:
        yield
    finally:
        if slot.get() is replacement:  # Otherwise the code has assigned it meanwhile.
            slot.set(original)


@contextlib.contextmanager
def _diverted(function: types.FunctionType, hook: Callable[..., Any]) -> Iterator[None]:
    code = function.__code__
    original = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    original.__kwdefaults__ = function.__kwdefaults__
    # The new code runs in the function's own module, so it can find the hook only among its constants.
    template = _forwarding_code(len(code.co_freevars))
    target = types.MethodType(hook, original)
    function.__code__ = template.replace(co_consts=tuple(target if c == "target" else c for c in template.co_consts))
    try:
        yield
    finally:
        function.__code__ = code


def _forwarding_code(free_variables: int) -> types.CodeType:
    """Return code that calls the constant "target". A method that uses `super()` needs one with a free variable."""

    def plain(*args: Any, **named: Any) -> Any:
        target: Any = "target"
        return target(*args, **named)

    def closure(*args: Any, **named: Any) -> Any:
        target: Any = "target"
        _ = free_variables
        return target(*args, **named)

    return (plain, closure)[free_variables].__code__
