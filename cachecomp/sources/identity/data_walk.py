"""Hashes the containers and arrays in an object graph, however large or deep."""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.lib.stride_tricks import as_strided

from cachecomp.sources.identity import bulk
from cachecomp.steps.reach import TracingWalk

_FEW = 16  # Elements. A longer container is hashed in bulk.
_DEEPEST = 50  # Levels. What lies deeper is hashed afterwards, since Python's stack is short.
_SMALL_ARRAY = 4096  # Elements.
_NUMPYS_TOO = {torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64}
SCALARS = {type(None), bool, int, float, str, range, torch.dtype}
_PLAIN = {list, tuple, dict, set, np.ndarray, torch.Tensor}


class DataWalk(TracingWalk):
    """The part of a walk that deals with data."""

    def __init__(self, masked: Iterable[Any], hashed: dict[int, tuple[Any, bytes]]) -> None:
        super().__init__()
        self._masked, self._hashed = set(map(id, masked)), hashed
        self.containers: list[Any] = []  # Those hashed in bulk, whose strings `texts` lacks.
        self.texts: set[str] = set()
        self._depth = self._rounds = 0
        self._too_deep: list[Any] = []
        self._objects = 0  # How many were met that are no plain data.

    def digest(self, value: Any) -> bytes:
        kind = type(value)
        if kind is str:
            self.texts.add(value)
        if kind in SCALARS:
            return super().digest(value)
        if id(value) in self._masked:
            return b"taken out"
        if (digest := self._leaf(value)) is not None:
            return digest
        if kind not in _PLAIN and not str(kind.__module__).startswith("pandas"):
            self._objects += 1
        if self._depth > _DEEPEST and id(value) not in self._seen:
            self._objects += 1
            self._too_deep.append(value)
            return b"deeper"
        self._depth += 1
        try:
            return super().digest(value)
        except Exception:  # Any attribute at all is looked into, and some objects raise at every touch.
            self.opaque.append(kind.__name__)
            return b"opaque"
        finally:
            self._depth -= 1

    def _leaf(self, value: Any) -> bytes | None:
        """Hash a path, bytes or a few numbers. A dataset may hold millions, so this is quick and keeps no record."""
        kind = type(value)
        if kind is bytes:
            return xxhash.xxh3_128_digest(value, seed=1)
        if issubclass(kind, PurePath | np.str_):
            self.texts.add(text := str(value))
            return xxhash.xxh3_128_digest(f"{kind.__name__} {text}".encode("utf-8", "surrogatepass"), seed=2)
        array = value
        if kind is torch.Tensor and value.dtype in _NUMPYS_TOO and value.layout == torch.strided and not vars(value):
            array = value.numpy(force=True) if value.numel() <= _SMALL_ARRAY else None
        elif kind is not np.ndarray and not issubclass(kind, np.generic):
            return None
        if array is None or array.size > _SMALL_ARRAY or array.dtype.kind not in "biufc":
            return None
        return xxhash.xxh3_128_digest(f"{kind.__name__} {array.dtype.str} {array.shape}".encode() + array.tobytes())

    def deferred(self) -> list[Any]:
        deep, self._too_deep = self._too_deep, []
        self._rounds += 1
        return [(self._rounds, place, value) for place, value in enumerate(deep)]

    def _once(self, value: Any, compute: Callable[[], bytes]) -> bytes:
        """Hash plain data in the first pass only."""
        if id(value) in self._hashed:
            return self._hashed[id(value)][1]
        before = self._objects
        digest = compute()
        if self._objects == before:
            self._hashed[id(value)] = value, digest
        return digest

    def _elements(self, container: Any) -> Iterator[bytes]:
        if isinstance(container, set | frozenset):
            if set(map(type, container)) not in ({str}, {int}):
                yield from sorted(map(self.digest, container))
                return
            elements: Iterable[Any] = sorted(container)
        elif isinstance(container, Mapping):
            elements = itertools.chain(container.keys(), container.values())
        else:
            elements = container
        if len(container) <= _FEW:
            yield from map(self.digest, elements)
        else:
            self.containers.append(container)
            yield self._once(container, lambda: bulk.digest_of_elements(elements, self.digest))

    def _array(self, array: Any) -> Iterator[Any]:
        if isinstance(array, np.ndarray) and array.dtype.kind in "OSUT":
            self.containers.append(array)
        if isinstance(array, np.ndarray) and array.dtype.hasobject:
            yield from (str(array.dtype), array.shape)
            yield self._once(array, lambda: bulk.digest_of_elements(array.ravel().tolist(), self.digest))
        elif isinstance(array, np.ma.MaskedArray):
            yield from (array.data, array.mask)
        elif isinstance(array, np.ndarray) or (array.layout == torch.strided and not array.is_quantized):
            yield self._once(array, lambda: self._joined(self._values(array)))
        else:
            yield from self._object(array)

    def _values(self, array: Any) -> Iterator[Any]:
        """Overlapping windows on a series are hashed as that series, since a copy of them may not fit the memory."""
        is_tensor = isinstance(array, torch.Tensor)
        strides = array.stride() if is_tensor else [stride // max(array.itemsize, 1) for stride in array.strides]
        span = 1 + sum((size - 1) * stride for size, stride in zip(array.shape, strides, strict=True))
        is_regular = is_tensor or (array.itemsize and all(s >= 0 and s % array.itemsize == 0 for s in array.strides))
        if is_regular and 0 < span < math.prod(array.shape):
            yield from (tuple(array.shape), tuple(strides))
            array = array.as_strided((span,), (1,)) if is_tensor else as_strided(array, (span,), (array.itemsize,))
        yield from super()._parts(array)

    def _joined(self, parts: Iterable[Any]) -> bytes:
        hasher = xxhash.xxh3_128()
        for part in parts:
            hasher.update(part if isinstance(part, bytes | memoryview) else self.digest(part))
        return hasher.digest()

    def _subclassed_container(self, value: Any) -> Iterator[Any]:
        if isinstance(value, collections.defaultdict):
            # Looking up a missing key adds it.
            drops_empty = value.default_factory in (list, set, dict)
            yield value.default_factory
            yield {key: item for key, item in dict.items(value) if not drops_empty or not _is_empty_container(item)}
        elif isinstance(value, dict):
            yield dict(value.items() if isinstance(value, collections.OrderedDict) else dict.items(value))
        else:  # Its own `__iter__` may load samples.
            base = next(base for base in (list, tuple, set, frozenset, collections.deque) if isinstance(value, base))
            yield (set if base in (set, frozenset) else list)(base.__iter__(value))

    def _unpicklable(self, value: Any) -> bytes:
        return b"opaque"  # The build is then redone, unless the user vouches for it.


def _is_empty_container(value: Any) -> bool:
    return type(value) in (list, set, dict) and not value
