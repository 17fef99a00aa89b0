"""The attributes of the dataset that a cache was built from, as the cache shows them."""

import collections
import contextlib
import copy
import functools
import multiprocessing.context
import os
import pickle
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch

from cachecomp.errors import CacheError
from cachecomp.kernels.ops import Ints
from cachecomp.steps.code_names import CodeNames, methods_reached, names_in
from cachecomp.steps.copies import blank_object
from cachecomp.steps.recognise import is_pipeline
from cachecomp.store.manifest import Manifest
from cachecomp.store.readonly import ReadOnlyList

IsEdited = Callable[[bool], bool]  # Its argument says whether to take the time to compare large values.
_OF_CLASSES = ("classes", "class_to_idx")  # There may be as many of them as there are samples.
_SMALL = 64
_SCALARS = (int, float, str, os.PathLike, type(None))


class SourceAttributes:
    """Gives a dataset's attributes and methods, true to a cache's indices. It notices edits to what it has given."""

    def __init__(
        self,
        values: Mapping[str, Any],
        kind: type = object,
        kept: tuple[Ints, int] | None = None,
        stored: Collection[str] = (),
    ) -> None:
        """`kind` has the methods. Where samples were left out, `kept` has the others' indices and the number of all.

        `stored` names the values that a cache can give by itself, and that need not be pickled.
        """
        self._values, self._kind, self._kept, self._stored = values, kind, kept, stored
        self._given: dict[str, Any] = {}
        self._watches: list[tuple[str, IsEdited]] = []

    @staticmethod
    def of(dataset: Any, manifest: Manifest) -> "SourceAttributes":
        """Take the attributes of the dataset that a cache was built from, as they are now."""
        if isinstance(dataset, torch.Tensor) or not isinstance(getattr(dataset, "__dict__", None), dict):
            return SourceAttributes({})
        values = {name: _detached(value) for name, value in vars(dataset).items()}
        stored = [name for name in _OF_CLASSES if type(values.get(name)) in (list, dict) and getattr(manifest, name)]
        if "paths" in manifest.extras and manifest.targets and "samples" in values:
            # A folder's `samples` decide its labels. Its `targets` and `imgs` are out of date once those are replaced.
            values["targets"] = [label for _, label in values["samples"]]
            if "imgs" in values:
                values["imgs"] = values["samples"]
            stored += ["samples", "imgs", "targets"]
        kept = (manifest.kept_indices(), manifest.rows + len(manifest.skipped)) if manifest.skipped else None
        # An iterable's methods tell of a pass over it, of which a cache makes none.
        return SourceAttributes(values, object if _is_iterable(dataset) else type(dataset), kept, stored)

    @property
    def is_watching(self) -> bool:
        """Whether it has given out anything that could be edited."""
        return bool(self._watches)

    def get(self, name: str) -> Any:
        """Give an attribute, a property's value or a method. Raises AttributeError if the dataset has none."""
        if name in self._values:
            return self._attribute(name)
        if not self.has(name) and (name.startswith("_") or not hasattr(self._kind, "__getattr__")):
            raise AttributeError(name)
        value = getattr(self._view, name)
        if isinstance(value, types.MethodType) and value.__self__ is self._view:
            return functools.wraps(value)(functools.partial(self._call, value))
        return value

    def column(self, name: str) -> Any:
        """Give what a Hugging Face dataset gives for the name of a column."""
        if not self.has("column_names"):
            raise TypeError(f"indices must be integers, not {name!r}")
        return (self._view.select(self._kept[0]) if self._kept else self._view)[name]

    def has(self, name: str) -> bool:
        """Whether the dataset had an attribute of this name, or its class a public one."""
        return name in self._values or (not name.startswith("_") and hasattr(self._kind, name))

    def check(self, thorough: bool) -> None:
        """Raise if a value that was given out has been edited since."""
        for name, is_edited in self._watches:
            if is_edited(thorough):
                raise CacheError(f"`{name}` was edited, which cannot change the stored rows. Edit a copy of it.")

    def _attribute(self, name: str) -> Any:
        if name not in self._given:
            value = self._values[name]
            if isinstance(value, _Pickled):
                value = pickle.loads(value)
            if self._kept and name not in _OF_CLASSES:
                value = _selected(value, *self._kept)
            self._given[name], is_edited = (copy.copy(value), None) if name in _OF_CLASSES else _protected(value)
            if is_edited:
                self._watches.append((name, is_edited))
        return self._given[name]

    @functools.cached_property
    def _view(self) -> Any:
        """An object of the dataset's class with the attributes as they are given, for its methods to run on."""
        view = blank_object(self._kind, {})
        vars(view).update({name: self._attribute(name) for name in self._values})
        return view

    def _call(self, method: types.MethodType, /, *args: Any, **named: Any) -> Any:
        """Call a method of the view, and refuse it if it sets what the dataset makes its samples from."""
        attributes = vars(self._view)
        before = dict(attributes)
        result = method(*args, **named)
        names = self._names_in(["__getitem__", "__getitems__", "__len__"])
        decisive = set(names.used)
        opened_lazily = {name for name in names.changed if before.get(name) is None}
        if method.__name__ == "set_epoch":  # Frameworks call it. The build has seen that no sample reads its numbers.
            numbers = {name for name in decisive if isinstance(attributes.get(name), int | float)}
            decisive -= numbers - self._names_in(["__len__"]).used
        for name in sorted(decisive - opened_lazily):
            if attributes.get(name) is not before.get(name):
                attributes.clear()
                attributes.update(before)
                raise CacheError(
                    f"{method.__name__}() sets `{name}`, which would not change what the cache gives. Call it before "
                    "the build, or put @cachecomp.cached on the dataset's loading method to keep the rest live."
                )
        return result

    def _names_in(self, methods: list[str]) -> CodeNames:
        """What some of the dataset's methods mention, with those that they call."""
        found = [names_in(function.__code__) for function in methods_reached(self._kind, methods)]
        return functools.reduce(CodeNames.joined, found, CodeNames())

    def __deepcopy__(self, memo: dict[int, Any]) -> "SourceAttributes":
        return SourceAttributes(self._values, self._kind, self._kept, self._stored)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the values that are small or in use, and for a worker process all that can be pickled."""
        is_for_worker = multiprocessing.context.get_spawning_popen() is not None
        values = {}
        for name, value in self._values.items():
            is_in_use = name in (*self._given, *_OF_CLASSES, "targets")
            if name not in self._stored and (is_for_worker or is_in_use or isinstance(value, _SCALARS)):
                with contextlib.suppress(Exception):  # An open file or a lambda, which the worker may never ask for.
                    values[name] = value if isinstance(value, (*_SCALARS, _Pickled)) else _Pickled(pickle.dumps(value))
        return SourceAttributes, (values, object, self._kept)


class _Pickled(bytes):
    """A value that is unpickled only if it is asked for."""


def _is_iterable(dataset: Any) -> bool:
    return isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__getitem__")


def _is_frame(value: Any) -> bool:
    return type(value).__module__.startswith("pandas") and hasattr(value, "iloc")


def _detached(value: Any) -> Any:
    """Copy a list or the like, which the dataset may edit after the build. Arrays of rows would take too much room."""
    if isinstance(value, torch.Tensor) and value.ndim == 1:
        return value.detach().clone()
    if type(value) in (list, dict, set) or (type(value) is np.ndarray and value.ndim == 1):
        return value.copy()
    return value


def _selected(value: Any, indices: Ints, length: int) -> Any:
    """Leave the skipped samples out of a value that has an entry for each sample."""
    if isinstance(value, list | tuple) and len(value) == length:
        entries = [value[index] for index in indices.tolist()]
        return entries if isinstance(value, list) else tuple(entries)
    if isinstance(value, np.ndarray | torch.Tensor) and value.shape[:1] == (length,):
        return value[indices.tolist()]
    if _is_frame(value) and len(value) == length:
        is_numbered = list(value.index) == list(range(length))
        return value.iloc[indices].reset_index(drop=True) if is_numbered else value.iloc[indices]
    return value


def _protected(value: Any) -> tuple[Any, IsEdited | None]:
    """Give a value in a form that refuses edits, or else with a function that tells of them."""
    if isinstance(value, _SCALARS) or is_pipeline(value) or isinstance(value, types.FunctionType | type):
        return value, None
    if isinstance(value, np.ndarray):
        view = value.view()
        view.flags.writeable = False
        return view, None
    if isinstance(value, torch.Tensor):
        with torch.inference_mode(False):
            tensor = value.detach().clone()
        version = tensor._version
        return tensor, lambda thorough: tensor._version != version
    if _is_frame(value):
        frame, columns = value.copy(), getattr(value, "columns", slice(None))
        return frame, lambda thorough: thorough and not (_has_columns(frame, value) and frame[columns].equals(value))
    if type(value) is tuple and len(value) <= _SMALL:
        members = list(map(_protected, value))
        watches = [is_edited for _, is_edited in members if is_edited]
        return tuple(member for member, _ in members), lambda thorough: any(watch(thorough) for watch in watches)
    if type(value) is list:
        return ReadOnlyList(value), _watch(value)
    if type(value) in (dict, set):
        value = value.copy()
        return value, _watch([value, *(value.values() if isinstance(value, dict) else ())])
    attributes = getattr(value, "__dict__", None)
    if not isinstance(attributes, dict):
        return value, None
    # An attribute that is None now may be a handle that is opened later. Deeper down, COCO's evaluation keeps notes.
    held = {name: member for name, member in attributes.items() if member is not None}
    within = _watch(list(held.values()))
    return value, lambda thorough: within(thorough) or any(attributes.get(name) is not held[name] for name in held)


def _has_columns(frame: Any, original: Any) -> bool:
    return set(getattr(original, "columns", ())) <= set(getattr(frame, "columns", ()))


def _watch(values: list[Any]) -> IsEdited:
    """Watch the entries of those values that are containers. Reading fills a defaultdict, so it is left out."""
    containers = [
        value for value in values if isinstance(value, list | dict | set) and type(value) is not collections.defaultdict
    ]
    copies = [container.copy() for container in containers]
    is_small = sum(map(len, containers)) <= _SMALL

    def is_edited(thorough: bool) -> bool:
        try:
            return (thorough or is_small) and containers != copies
        except (ValueError, RuntimeError):  # An array was replaced, and comparing arrays gives no single answer.
            return True

    return is_edited
