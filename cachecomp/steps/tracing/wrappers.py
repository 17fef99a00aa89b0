"""Traces a callable that only holds and calls transforms, such as a preset class or a two-crop wrapper.

Its code runs with nothing real in reach but plain data. If it gets to the end, it has no state and draws no number, so
it makes the same calls for every image.
"""

import enum
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from cachecomp.steps.code_names import names_in
from cachecomp.steps.constants import is_constant
from cachecomp.steps.tracing.functions import imports, variable_getter, variables_of, with_variables
from cachecomp.steps.tracing.graph import Returned, require_all_needed, returned_by
from cachecomp.steps.tracing.placeholder import Constant, Opaque, Placeholder, Recorder, placeholder_for, recording
from cachecomp.steps.tracing.trace import Call, CannotSplit, MadeUpError, Trace, current, end
from cachecomp.store.nesting import Container, Nesting
from cachecomp.store.structure import open_container

_PURE_BUILTINS = (bool, dict, enumerate, float, int, isinstance, len, list, map, max, min, range, reversed, tuple, zip)
_PURE = {id(value) for value in (*_PURE_BUILTINS, callable, sorted, str, sum)}
_LONGEST = 256  # Of a container that it may read.
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_ABSENT = object()


class TracedWrapper(NamedTuple):
    """What a wrapper does with its arguments, which are the inputs 0, 1 and so on."""

    calls: Sequence[Call]
    returned: Returned
    transforms: Sequence[Any]  # By their numbers in the calls.
    reads: Sequence[tuple[Callable[[], Any], Any]]  # For each attribute or variable: how to get it, and what it was.
    ignores_none: bool  # Whether it would make the same calls if its transforms gave None.


def trace_wrapper(wrapper: Any, inputs: int, keywords: Sequence[str]) -> TracedWrapper | None:
    """Trace a call with so many arguments, by position or by these keywords. None if it does anything else."""
    try:
        trace, isolation = Trace(), _Isolation()
        returned = returned_by(trace, trace.run(isolation.call, wrapper, inputs, keywords))
        require_all_needed(trace.calls, returned.values)
    except Exception:
        return None
    if len(trace.inputs) != inputs:  # It returns values of its own.
        return None

    def run(with_none: Trace) -> Any:
        return with_none.run(_Isolation().call, wrapper, inputs, keywords)

    if catches_errors(run):
        return None
    ignores_none = not tests_for_none(run, trace, returned, lambda number: True)
    return TracedWrapper(trace.calls, returned, isolation.transforms, isolation.reads, ignores_none)


def catches_errors(run: Callable[[Trace], Any]) -> bool:
    """Whether traced code goes on when a transform raises an error."""
    try:
        run(Trace(raises=True))
    except Exception as error:
        return not isinstance(error, MadeUpError)
    return True


def tests_for_none(
    run: Callable[[Trace], Any], usual: Trace, returned: Returned, gives_none: Callable[[int], bool]
) -> bool:
    """Whether traced code takes another way when some transforms give None. A placeholder cannot see `is None`."""
    trace = Trace(gives_none, unpacks=usual.unpacks)
    try:
        output = run(trace)
    except CannotSplit:
        return True
    except Exception:  # It takes the result for granted.
        return False

    def passes_on(nesting: Nesting, part: Any) -> bool:
        if not isinstance(nesting, Container):
            return returned.values[int(nesting)].call < 0 or part is None or type(part) is Placeholder
        opened = None if type(part) is Placeholder else open_container(part, plain_lists=True)
        if opened is None or len(opened[1]) != len(nesting.members):
            return False
        return all(map(passes_on, nesting.members, opened[1]))

    same_calls = [call.target for call in trace.calls] == [call.target for call in usual.calls]
    return not (same_calls and passes_on(returned.nesting, output))


class _Isolation:
    """Gives a wrapper's code stand-ins for all that it reads, and notes what that was."""

    def __init__(self) -> None:
        self.transforms: list[Any] = []
        self.reads: list[tuple[Callable[[], Any], Any]] = []

    def call(self, wrapper: Any, inputs: int, keywords: Sequence[str]) -> Any:
        """Call a wrapper with placeholders."""
        given = [placeholder_for(current().add_input(None)) for _ in range(inputs)]
        function = self._callable(wrapper)
        return function(**dict(zip(keywords, given, strict=True))) if keywords else function(*given)

    def _callable(self, wrapper: Any) -> Any:
        if isinstance(wrapper, types.FunctionType):
            return self._function(wrapper)
        if isinstance(wrapper, types.MethodType):
            return functools.partial(self._callable(wrapper.__func__), _Attributes(self, wrapper.__self__))
        if type(wrapper) is functools.partial:
            named = self._stand_in(wrapper.keywords)
            return functools.partial(self._callable(wrapper.func), *self._stand_in(wrapper.args), **named)
        if isinstance(wrapper, torch.nn.Module) and type(wrapper).__call__ is torch.nn.Module.__call__:
            if any(self.attribute(wrapper, name) for name in _HOOKS):
                end("it has hooks")
            return self.attribute(wrapper, "forward")
        return self._method(type(wrapper).__call__, wrapper)

    def _method(self, function: Any, holder: Any) -> Any:
        if not isinstance(function, types.FunctionType):
            end("its code cannot be looked into")
        return functools.partial(self._function(function), _Attributes(self, holder))

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        if names_in(function.__code__).changed - {""} or imports(function.__code__) or function.__kwdefaults__:
            end("it may keep state")
        variables = variables_of(function)
        for name, value in variables.items():
            self.reads.append((variable_getter(function, name, value), value))
        stand_ins = {name: self._stand_in(value) for name, value in variables.items()}
        return with_variables(function, stand_ins, self._stand_in(function.__defaults__))

    def attribute(self, holder: Any, name: str) -> Any:
        """The stand-in for an object's attribute. No code of the object's runs, but as a wrapper's own does."""
        getter = functools.partial(_stored_attribute, holder, name)
        value = getter()
        self.reads.append((getter, value))
        is_of_class = name not in getattr(holder, "__dict__", {})
        if value is _ABSENT:
            end("it reads an attribute that is not stored")
        if is_of_class and isinstance(value, property):
            return self._method(value.fget, holder)()
        if is_of_class and hasattr(value, "__get__"):
            return self._method(value, holder)
        return self._stand_in(value)

    def _stand_in(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | torch.Tensor):
            return Constant(value)
        if isinstance(value, enum.Enum | range) or id(value) in _PURE:
            return value
        if isinstance(value, dict | torch.nn.ModuleDict) and len(value) <= _LONGEST:
            return {key: self._stand_in(member) for key, member in value.items()}
        if isinstance(value, list | tuple | torch.nn.ModuleList) and len(value) <= _LONGEST:
            members = map(self._stand_in, value)
            return tuple(members) if isinstance(value, tuple) else list(members)
        if is_constant(value):
            return value
        if operation := recording(value):
            return functools.partial(_only_recorded, operation)
        if callable(value) and not isinstance(value, type):
            self.transforms.append(value)
            return Recorder(len(self.transforms) - 1, value, takes_values=False)
        return _Attributes(self, value)


def _only_recorded(operation: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
    """Call an operation. If it makes a real array, hide that array's methods, which could draw numbers."""
    result = operation(*args, **named)
    if type(result) is Placeholder:
        return result
    if callable(result) and not isinstance(result, type):  # ToTensor().
        return functools.partial(_only_recorded, result)
    return Constant(result)


class _Attributes(Opaque):
    """Stands in for an object or a module, of which only attributes can be read."""

    __slots__ = ("_holder", "_isolation")

    def __init__(self, isolation: _Isolation, holder: Any) -> None:
        object.__setattr__(self, "_isolation", isolation)
        object.__setattr__(self, "_holder", holder)

    def __getattr__(self, name: str) -> Any:
        return self._isolation.attribute(self._holder, name)


def _stored_attribute(holder: Any, name: str) -> Any:
    """Look an attribute up without running a property or `__getattr__`."""
    attributes = getattr(holder, "__dict__", {})
    if name in attributes:
        return attributes[name]
    if isinstance(holder, torch.nn.Module):
        for parts in (holder._modules, holder._buffers):
            if name in parts:
                return parts[name]
    return next((vars(kind)[name] for kind in type(holder).__mro__ if name in vars(kind)), _ABSENT)
