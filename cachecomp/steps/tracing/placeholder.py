"""What traced code gets in place of a transform, and in place of its result."""

import dis
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import msgspec

from cachecomp.steps import albumentations
from cachecomp.steps.adapters.operations import ARITHMETIC, COMPARISONS, IN_PLACE, OPERATIONS
from cachecomp.steps.constants import as_data
from cachecomp.steps.randomness.observation import has_seeded
from cachecomp.steps.tracing.trace import Call, MadeUpError, Trace, Value, current, end, is_tracing

_LOOKS = "it looks at what its transform gives"
_V1 = "torchvision.transforms.transforms"
_NEED_A_VALUE = "bool len iter next reversed contains hash int float complex index round str repr format bytes fspath"
_NEED_A_VALUE += " setitem delitem setattr delattr call enter array dlpack copy deepcopy reduce_ex"


class _Memory:
    """Stands for memory that several results may share. It counts the operations that have changed it in place."""

    __slots__ = ("version",)

    def __init__(self) -> None:
        self.version = 0


class Opaque:
    """Ends the trace on every use that a subclass does not define, so that none goes unseen."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if is_tracing():
            end(f"{_LOOKS} (its type)")  # `isinstance` asks for it.
        return type(self)


class Constant(Opaque):
    """Stands for an array that a wrapper holds. It may be an operation's argument, but none of its methods runs."""

    __slots__ = ("_value",)
    _value: Any

    def __init__(self, value: Any) -> None:
        object.__setattr__(self, "_value", value)

    def __getattr__(self, name: str) -> NoReturn:
        end("it works on arrays of its own")


class Placeholder(Opaque):
    """Stands for a result. Plain operations on it are recorded, and anything that needs its value ends the trace.

    Tell one by `type(value) is Placeholder`.
    """

    __slots__ = ("_state",)
    _state: tuple[Trace, Value, _Memory, int]

    def __init__(self, value: Value, memory: _Memory) -> None:
        object.__setattr__(self, "_state", (current(), value, memory, memory.version))

    def __getattr__(self, name: str) -> Any:
        if not is_tracing():
            raise AttributeError(name)
        if name == "T":
            return _record(name, self)
        if name not in OPERATIONS or name in ("identity", "unpack"):
            end(_LOOKS if name.startswith("_") else f"{_LOOKS} (.{name})")
        return functools.partial(_record, name, self)

    def __iter__(self) -> Iterator["Placeholder"]:
        """Record `a, b = result`. Only the caller's instruction tells that from a loop, whose length could vary."""
        caller = sys._getframe(1)
        operation, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if not current().unpacks or dis.opname[operation] != "UNPACK_SEQUENCE":
            end(f"{_LOOKS} (its parts)")
        parts = _record("unpack", self, count)
        return iter([parts[place] for place in range(count)])

    def __getitem__(self, key: Any) -> "Placeholder":
        return _record("operator.getitem", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        _record("operator.setitem", self, key, value)

    def __repr__(self) -> str:
        return end(_LOOKS) if is_tracing() else "<what a transform gave while its dataset was traced>"

    def __array_function__(self, function: Any, types: Any, args: Any, named: Any) -> Any:
        return _record(f"numpy.{function.__name__}", *args, **named)

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **named: Any) -> Any:
        if method != "__call__" or named:
            end(f"{_LOOKS} ({function.__name__})")
        return _record(f"numpy.{function.__name__}", *args)


def _define_operators() -> None:
    def looks(name: str) -> Callable[..., Any]:
        reason = f"{_LOOKS} ({name})" if name in ("len", "bool", "int", "float") else _LOOKS
        return lambda *args, **named: end(reason)

    def forward(name: str) -> Callable[..., Any]:
        return lambda *args: _record(f"operator.{name}", *args)

    def reflected(name: str) -> Callable[..., Any]:
        return lambda right, left: _record(f"operator.{name}", left, right)

    unrecorded = [f"{side}{name}" for name in ("and", "or", "xor", "matmul", "lshift", "rshift") for side in ("", "r")]
    for name in (*_NEED_A_VALUE.split(), *ARITHMETIC, *COMPARISONS, *unrecorded, "getitem", "abs", "pos", "divmod"):
        setattr(Opaque, f"__{name}__", looks(name))
    for name in (*ARITHMETIC, *(f"i{name}" for name in ARITHMETIC), *COMPARISONS, "neg", "invert"):
        setattr(Placeholder, f"__{name}__", forward(name))
    for name in ARITHMETIC:
        setattr(Placeholder, f"__r{name}__", reflected(name))


_define_operators()


def placeholder_for(value: Value) -> Placeholder:
    """A placeholder for a value of the running trace that shares memory with no other."""
    return Placeholder(value, _Memory())


def value_of(placeholder: Placeholder, trace: Trace) -> Value | None:
    """What a placeholder stands for. None if it is another trace's, or if it may have been changed through another."""
    owner, value, memory, version = placeholder._state
    return value if owner is trace and version == memory.version else None


def _used(placeholder: Placeholder) -> Value:
    value = value_of(placeholder, current())
    if value is None:
        end("it keeps what its transform gives, or uses it again after changing it in place")
    return value


def _record(name: str, /, *args: Any, **named: Any) -> Placeholder:
    """Record an operation, at least one of whose arguments is or holds a placeholder."""
    inputs: list[Placeholder] = []

    def input_number(value: Any) -> int | None:
        if type(value) is not Placeholder:
            return None
        inputs.append(value)
        return len(inputs) - 1

    if name not in OPERATIONS:
        end(f"{_LOOKS} ({name})")
    try:
        arguments = {
            "args": [as_data(_unwrapped(value), input_number) for value in args],
            "kwargs": {key: as_data(_unwrapped(value), input_number) for key, value in named.items()},
        }
    except TypeError as error:
        end(f"it combines what its transform gives with a {error}, which is no small constant")
    (result,) = current().add_call(Call((name, msgspec.json.encode(arguments)), tuple(map(_used, inputs))))
    is_new = name.removeprefix("operator.") in (*ARITHMETIC, *COMPARISONS)
    memory = _Memory() if is_new else inputs[0]._state[2]  # Any other result may be a view.
    if name not in IN_PLACE:
        return Placeholder(result, memory)
    if inputs[0] is not args[0]:
        end("it changes a value of its own in place by what its transform gives")
    memory.version += 1
    changed: Placeholder = inputs[0]
    Placeholder.__init__(changed, result, memory)
    return changed


def _unwrapped(value: Any) -> Any:
    return value._value if type(value) is Constant else value


class Recorder:
    """Stands in for a transform. It notes what it is given, and gives placeholders."""

    __slots__ = ("_number", "_takes_values", "_transform")

    def __init__(self, number: int, transform: Any, takes_values: bool = True) -> None:
        """Without `takes_values`, it accepts only placeholders."""
        self._number, self._transform, self._takes_values = number, transform, takes_values

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        trace, given = current(), [*args, *named.values()]
        if bool(args) == bool(named):
            end("it calls its transform with no argument, or both by position and by keyword")
        if has_seeded():
            end("it seeds the generator that its transform draws from")
        if trace.raises:
            trace.add_call(Call(self._number, ()))  # So that a loop of retries ends.
            raise MadeUpError
        inputs, memories = [], []
        for value in given:
            if type(value) is Placeholder:
                inputs.append(_used(value))
                memories.append(value._state[2])
            elif self._takes_values or (value is None and trace.gives_none):
                inputs.append(trace.add_input(value))
                memories.append(_Memory())
            else:
                end("it calls more than transforms")
        values = trace.add_call(Call(self._number, tuple(inputs), tuple(named)))
        results: list[Any] = list(map(Placeholder, values, memories))
        if trace.gives_none and trace.gives_none(self._number):
            results = [None] * len(results)
        if named:
            kind = dict if albumentations.is_transform(self._transform) else _Results
            return kind(zip(named, results, strict=True))
        return results[0] if len(results) == 1 else tuple(results)

    def __bool__(self) -> bool:
        return bool(self._transform)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._transform)  # For `isinstance(self.transform, Compose)`.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self._transform, name):
            raise AttributeError(name)
        end(f"it looks into its transform ({name})")


class _Results(dict[str, Any]):
    """What a transform gives for keywords. It may give further keys, of which nothing is known."""

    def __missing__(self, key: str) -> NoReturn:
        end(f"{_LOOKS} ({key!r})")

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or self.__missing__(str(key))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key]


_FUNCTIONS = [name.rpartition(".") for name in sorted(OPERATIONS) if "." in name and not name.startswith("operator.")]


def _operation_name(function: Any) -> str | None:
    for module, _, name in _FUNCTIONS:
        if vars(sys.modules.get(module, sys)).get(name) is function:
            return f"{module}.{name}"
    return None


def recording(function: Any) -> Callable[..., Any] | None:
    """Wrap one of the libraries' operations so that it takes placeholders too. None for any other value.

    Traced code is given such wrappers, since `np.array` and `torch.from_numpy` have no hook for other types.
    """
    if function is type:
        return _type
    if not callable(function):
        return None
    if isinstance(function, type) and function.__qualname__ == "ToTensor" and function.__module__ == _V1:
        return lambda: _ToTensor(function())
    name = _operation_name(function)
    if name is None:
        return None

    def call(*args: Any, **named: Any) -> Any:
        if args and _holds_placeholder(args[0]):
            return _record(name, *args, **named)
        return function(*map(_unwrapped, args), **named)

    return call


class _ToTensor:
    """What traced code gets for a `ToTensor()` that it makes on the spot."""

    def __init__(self, transform: Any) -> None:
        self._transform = transform

    def __call__(self, image: Any) -> Any:
        if type(image) is Placeholder:
            return _record("torchvision.transforms.functional.to_tensor", image)
        return self._transform(image)


def _holds_placeholder(value: Any) -> bool:
    if type(value) in (list, tuple) and value:
        value = value[0]
    return type(value) is Placeholder


def _type(value: Any, *more: Any) -> Any:
    return type(value, *more) if more else value.__class__
