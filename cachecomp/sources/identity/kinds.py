"""What a class says of its objects: where their state is, and whether it can matter to a sample."""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Mapping
from typing import Any

import torch

from cachecomp.steps.packages import release_of

_NO_INSTANCES_OR_IMMUTABLE = 1 << 7 | 1 << 8  # Flags that only a type written in C has.
_BOOKKEEPING = {
    "__annotate_func__",
    "__annotations__",
    "__annotations_cache__",
    "__classdictcell__",
    "__dataclass_fields__",
    "__dataclass_params__",
    "__dict__",
    "__doc__",
    "__firstlineno__",
    "__module__",
    "__orig_bases__",
    "__parameters__",
    "__signature__",
    "__slotnames__",
    "__static_attributes__",
    "__weakref__",
    "_abc_impl",
}
_INERT = {
    "logging": ("Logger", "LoggerAdapter", "Handler"),
    "threading": ("Barrier", "Condition", "Event", "Semaphore", "Thread"),
    "multiprocessing.synchronize": ("Barrier", "Condition", "Event", "SemLock"),
    "concurrent.futures": ("Executor",),
    "loguru._logger": ("Logger",),
    "tempfile": ("_TemporaryFileCloser",),
    "weakref": ("finalize",),
}
_REMOTE = {"socket": ("socket",), "multiprocessing.managers": ("BaseProxy",), "subprocess": ("Popen",)}
# torchvision's datasets that have read all of their files, and so may be moved.
_IN_MEMORY = {"CIFAR10", "MNIST", "QMNIST", "SEMEION", "STL10", "SVHN", "USPS"}


def release_of_class(kind: type) -> str | None:
    """The name and version of a library's class's module. None for a class of the user's own."""
    was_run_by_exec = kind.__module__ == "builtins" and any(type(m) is types.FunctionType for m in vars(kind).values())
    return None if was_run_by_exec else release_of(kind.__module__)


def has_telling_code(kind: type) -> bool:
    """False for general classes, whose methods would take long to read and say nothing about a dataset."""
    package = str(kind.__module__).partition(".")[0]
    is_general = package in sys.stdlib_module_names or package in ("numpy", "pandas", "datasets", "cachecomp")
    return not release_of_class(kind) or not (is_general or kind is torch.nn.Module)


def is_bookkeeping(name: str) -> bool:
    """Whether a class's member is one that Python or pydantic adds, and which may differ from run to run."""
    return name in _BOOKKEEPING or name.startswith("__pydantic_")


def is_inert(kind: type) -> bool:
    """Whether its objects decide no sample, as loggers and locks do not."""
    return _is_among(kind, _INERT)


def is_remote(kind: type) -> bool:
    """Whether what its objects give comes from outside this process."""
    return _is_among(kind, _REMOTE)


def _is_among(kind: type, classes: Mapping[str, tuple[str, ...]]) -> bool:
    return any(base.__name__ in classes.get(_public_module(base), ()) for base in kind.__mro__)


def _public_module(kind: type) -> str:
    return str(kind.__module__).removesuffix("._base")


def is_written_in_python(kind: type) -> bool:
    """Whether all of its objects' state is in their attributes."""
    for base in kind.__mro__:
        is_native = isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        is_native |= bool(base.__flags__ & _NO_INSTANCES_OR_IMMUTABLE)
        if is_native and base.__basicsize__ > object.__basicsize__ and base is not types.SimpleNamespace:
            return False
    return True


def pickles_its_own_way(kind: type) -> bool:
    """Whether to go by what a class gives to pickle. A library then leaves out its caches, but a dataset its data."""
    if issubclass(kind, torch.utils.data.Dataset | torch.nn.Module | types.SimpleNamespace):
        return False
    ways = ("__getstate__", "__reduce__", "__reduce_ex__")
    return bool(release_of_class(kind)) and any(getattr(kind, name) is not getattr(object, name) for name in ways)


def pickled_state(value: Any) -> Any:
    """The state that a library's object gives to pickle, if nothing else goes with that."""
    if all(getattr(type(value), name) is getattr(object, name) for name in ("__reduce__", "__reduce_ex__")):
        with contextlib.suppress(Exception):  # It refuses to be pickled.
            return value.__getstate__()
    return None


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's attributes and slots, found without running its code."""
    try:
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        attributes = {}
    kind: type = type(value)
    for name, slot in _slots(kind):
        try:
            attributes[name] = slot.__get__(value)
        except AttributeError:
            continue
    if kind.__module__ == "datasets.iterable_dataset":
        attributes.pop("_state_dict", None)  # How far a pass through a Hugging Face stream has come.
    if "root" in attributes:
        owner = next((base for base in kind.__mro__ if "__getitem__" in vars(base)), object)
        if owner.__module__.startswith("torchvision.datasets") and owner.__name__ in _IN_MEMORY:
            del attributes["root"]
    return attributes


@functools.lru_cache(256)
def _slots(kind: type) -> list[tuple[str, Any]]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [pair for base in bases for pair in vars(base).items() if inspect.ismemberdescriptor(pair[1])]
