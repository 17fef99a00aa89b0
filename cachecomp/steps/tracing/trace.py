"""The record of one run of the user's code: each call of a transform or an operation, and what it was given."""

import contextvars
import copy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from cachecomp.errors import CacheError

_MOST_CALLS = 4096  # A loop that waits for a certain result would never end.


class CannotSplit(CacheError):
    """The code does more with its transforms than a trace can record."""


class _Ended(BaseException):
    """Unwinds the traced code, past its `except Exception`."""


class MadeUpError(ValueError, RuntimeError):
    """What a transform raises in a trace with `raises`."""


class Value(NamedTuple):
    """One result of a call, or with `call` -1 one of the trace's inputs."""

    call: int
    number: int


class Call(NamedTuple):
    """One call of a transform or an operation."""

    target: int | tuple[str, bytes]  # A transform's number, or an operation's name and its arguments as JSON.
    inputs: tuple[Value, ...]
    keywords: tuple[str, ...] = ()

    @property
    def results(self) -> int:
        """How many values it gives. A transform gives one for each that it takes."""
        return len(self.inputs) if isinstance(self.target, int) else 1


@dataclass
class Trace:
    """Collects the calls that a function makes."""

    # Which transforms are to give None, to see what the code does then.
    gives_none: Callable[[int], bool] | None = None
    raises: bool = False  # Whether transforms raise, likewise.
    unpacks: bool = False  # Whether `a, b = result` is recorded, rather than ending the trace.
    calls: list[Call] = field(default_factory=list)
    inputs: list[Any] = field(default_factory=list)  # The real values that went into transforms.
    ended_because: str | None = None

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function. Raises CannotSplit if it needed the value of a result, whatever it caught."""
        token = _current.set(self)
        try:
            result = function(*args)
        except BaseException as error:
            if self.ended_because is None or not isinstance(error, Exception | _Ended):
                raise
        finally:
            _current.reset(token)
        if self.ended_because is not None:
            raise CannotSplit(self.ended_because)
        return result

    def add_input(self, value: Any) -> Value:
        """Note a real value as it is now. The code may go on to change it, or to close its file."""
        self.inputs.append(_snapshot(value))
        return Value(-1, len(self.inputs) - 1)

    def add_call(self, call: Call) -> Sequence[Value]:
        """Note a call, and give its results."""
        if len(self.calls) == _MOST_CALLS:
            end("it calls its transforms without end")
        self.calls.append(call)
        return [Value(len(self.calls) - 1, number) for number in range(call.results)]


_current: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)


def is_tracing() -> bool:
    """Whether a trace is running on this thread."""
    return _current.get() is not None


def current() -> Trace:
    """The trace that is running on this thread."""
    if (trace := _current.get()) is None:
        raise CannotSplit("it uses a transform or its result on another thread, or after the sample is made")
    return trace


def end(reason: str) -> NoReturn:
    """End the running trace, since the code does what it cannot record."""
    trace = current()
    trace.ended_because = trace.ended_because or reason
    raise _Ended


def _snapshot(value: Any) -> Any:
    if isinstance(value, int | float | str | bytes | None):
        return value
    if (pil := sys.modules.get("PIL.Image")) and isinstance(value, pil.Image):
        image = value.copy()
        image.format = value.format
        return image
    if isinstance(value, torch.Tensor):  # A deep copy would take all of the storage that it is a view of.
        return value.clone()
    if type(value) is np.ndarray:
        return value.copy()
    if type(value) is dict:
        return {key: _snapshot(member) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_snapshot, value))
    return copy.deepcopy(value)
