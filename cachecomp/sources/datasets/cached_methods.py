"""Finds the `@cached` loading methods of a dataset, and gives their results as a dataset of their own."""

import bisect
import contextlib
import itertools
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cachecomp.errors import CacheError
from cachecomp.sources.datasets.reader import DatasetReader
from cachecomp.sources.datasets.traced import content
from cachecomp.sources.identity.object_graph import Part, note_unread
from cachecomp.sources.wrapping import nested
from cachecomp.steps.randomness.remedies import FOR_METHOD
from cachecomp.steps.serving import StoredMethods, cached_methods_of

_MOST_DOUBLINGS = 12  # A method that takes indices up to 4,096 times the dataset's length is taken to take any.


@dataclass
class LoadedResults:
    """What the methods give for each of their indices, one dataset after another. Several methods give a tuple."""

    parts: Sequence[StoredMethods]

    def __post_init__(self) -> None:
        self._ends = list(itertools.accumulate(part.count for part in self.parts))
        self._methods = [part.bound() for part in self.parts]

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadedResults, (self.parts,)

    def __len__(self) -> int:
        return self._ends[-1]

    def __getitem__(self, row: int) -> Any:
        number = bisect.bisect(self._ends, row)
        index = row - self._ends[number] + self.parts[number].count
        results = tuple(method(index) for method in self._methods[number])
        return results[0] if len(results) == 1 else results


class CachedMethodReader(DatasetReader):
    """Reads `LoadedResults`."""

    @property
    def own_code(self) -> Sequence[Any]:
        return [method for part in self.original.parts for method in part.bound()]

    @property
    def entry_points(self) -> Sequence[Any]:
        return self.own_code

    @property
    def remedy(self) -> str:
        return FOR_METHOD


def find_cached_methods(dataset: Any) -> list[StoredMethods]:
    """The `@cached` methods of a dataset and of those under it, with the indices that they take."""
    parts = []
    for part in nested(dataset):
        if methods := cached_methods_of(type(part)):
            for function in methods.values():
                _check_signature(function)
            if not hasattr(part, "__len__") or not hasattr(part, "__getitem__"):
                raise CacheError(f"@cached needs a dataset with __len__ and __getitem__, unlike {type(part).__name__}.")
            note_unread(Part(part, [function.__name__ for function in methods.values()]))
            by_count: dict[int, dict[str, Callable[[int], Any]]] = {}
            for name, function in methods.items():
                load = types.MethodType(function, part)
                _check_index(load, len(part))
                by_count.setdefault(_count(load, len(part)), {})[name] = load
            for count, loads in by_count.items():
                counts_back = all(_counts_back(load, count) for load in loads.values())
                parts.append(StoredMethods(part, tuple(loads), count, counts_back))
    return parts


def _check_signature(function: types.FunctionType) -> None:
    code = function.__code__
    takes_path = code.co_varnames[1].endswith(("path", "file", "name", "url"))  # `open(0)` would read standard input.
    if takes_path or code.co_argcount - len(function.__defaults__ or ()) > 2:
        raise _takes_no_index(function)


def _check_index(load: Any, length: int) -> None:
    """Refuse a method that takes ids or the like. One that fails on a single sample has met a bad file."""
    errors = (_error_of(load, index) for index in {0, min(1, length - 1), length // 2, length - 1})
    if all(isinstance(error, LookupError | TypeError | AttributeError) for error in errors):
        raise _takes_no_index(load) from _error_of(load, 0)


def _takes_no_index(function: Any) -> CacheError:
    return CacheError(
        f"@cached {function.__qualname__} must take an index alone, from 0 up, as load(self, index) does. Look up the "
        "id or the path inside it."
    )


def _count(load: Callable[[int], Any], length: int) -> int:
    """How many indices a method takes. A dataset that repeats or picks among its files has another length."""
    if _error_of(load, length) is None:
        bounds = (length << doublings for doublings in range(1, _MOST_DOUBLINGS + 1))
        bound = next((bound for bound in bounds if _error_of(load, bound)), None)
        if bound is None:
            return length
        return bisect.bisect_left(range(bound), True, lo=length, key=lambda index: bool(_error_of(load, index)))

    def is_past_the_end(index: int) -> bool:
        return isinstance(_error_of(load, index), LookupError)

    if length and is_past_the_end(length - 1) and not is_past_the_end(0):
        return bisect.bisect_left(range(length), True, key=is_past_the_end)
    return length


def _counts_back(load: Callable[[int], Any], count: int) -> bool:
    """Whether a method indexes as a list does, which ends at its length and counts negative indices from there."""
    with contextlib.suppress(Exception):
        return isinstance(_error_of(load, count), IndexError) and content(load(-1)) == content(load(count - 1))
    return False


def _error_of(load: Callable[[int], Any], index: int) -> Exception | None:
    try:
        load(index)
    except Exception as error:
        return error
    return None
