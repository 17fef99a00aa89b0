"""Hooks on the sources of randomness: entropy, seeds, and the values that differ between epochs and workers.

They report to the Observation of the sample that the calling thread is making, and otherwise pass the call on. Nothing
that numba compiles calls to is replaced: `random` and `np.random` are watched from underneath.
"""

import contextlib
import datetime
import functools
import operator
import os
import random
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from cachecomp.steps import rng
from cachecomp.steps.randomness.holdings import Holdings
from cachecomp.steps.randomness.observation import (
    Observation,
    Unseeded,
    Variation,
    Varying,
    asked_by_user,
    calling_frame,
    is_for_no_sample,
    module_of,
    observed,
)
from cachecomp.steps.randomness.patches import Patches, Slot

_CLOCKS = ("time", "time_ns", "monotonic", "monotonic_ns", "perf_counter", "perf_counter_ns", "process_time")
_OPENCV_DRAWS = ("randu", "randn", "randShuffle", "kmeans", "grabCut")
_SECONDS_BACK = 34_567_891.234567  # Over a year, and a different amount in every smaller unit.
_NO_PROCESS = 1 << 23  # Beyond the ids that Linux gives.
_TORCH_GENERATOR = torch.Generator

patches = Patches()


def install(holdings: Holdings) -> None:
    """Put the hooks in place, also where the code holds a hooked function under a name of its own.

    They stay until `patches.in_use()` ends.
    """
    patches.divert(random.Random.seed, _python_seed)
    patches.divert(random.Random.setstate, _python_setstate)
    patches.replace(Slot(random, "_urandom"), _wrapping(_entropy))
    patches.enter(np.random, _watched_numpy)
    # numpy's compiled code looks these up in its modules. Its types cannot be patched, nor its functions for numba.
    modules = sys.modules
    patches.replace(Slot(modules["numpy.random.bit_generator"], "randbits"), _wrapping(_numpy_entropy))
    patches.replace(Slot(modules["numpy.random.bit_generator"], "_coerce_to_uint32_array"), _wrapping(_numpy_seed))
    patches.replace(Slot(modules["numpy.random._generator"], "PCG64"), _wrapping(_default_rng))
    patches.replace(Slot(modules["numpy.random._mt19937"], "operator"), lambda _: _LEGACY_OPERATOR)
    patches.replace(Slot(torch.random, "default_generator"), _WatchedTorch)
    patches.divert(torch.utils.data.get_worker_info, _worker_info)
    if torch.distributed.is_available():
        patches.divert(torch.distributed.is_initialized, functools.partial(_rank, lambda number: True))
        patches.divert(torch.distributed.get_rank, functools.partial(_rank, lambda number: number))
        patches.divert(torch.distributed.get_world_size, functools.partial(_rank, lambda number: 8))

    for module, name in ((os, "urandom"), (torch, "Generator")):
        patches.replace(Slot(module, name), stand_in_for)
    if cv2 := modules.get("cv2"):
        for name in {*_OPENCV_DRAWS, "setRNGSeed"} & vars(cv2).keys():
            patches.replace(Slot(cv2, name), stand_in_for)
    for module, names in ((time, _CLOCKS), (os, ["getpid"]), (threading, ["get_ident"])):
        for name in holdings.names.used.intersection(names):  # All threads use these, so only if the code does.
            patches.replace(Slot(module, name), stand_in_for)
    for slot in holdings.slots:
        if stand_in_for(value := slot.get()) is not value:
            patches.replace(slot, stand_in_for)
    for function in holdings.functions:
        if any(stand_in_for(value) is not value for value in function.__defaults__ or ()):
            patches.replace(Slot(function, "__defaults__"), lambda values: tuple(map(stand_in_for, values)))


def stand_in_for(value: Any) -> Any:
    """Return the hooked form of a compiled function or class, or the value itself if it needs none."""
    if value is _TORCH_GENERATOR:
        return _GeneratorFactory
    if value is datetime:
        return types.SimpleNamespace(**vars(datetime) | {"datetime": _Datetime, "date": _Date})
    if value is datetime.datetime or value is datetime.date:
        return _Datetime if value is datetime.datetime else _Date
    if type(value) is not types.BuiltinFunctionType:
        return value
    module, name = value.__module__, value.__name__
    if module == "time" and name in _CLOCKS:
        return _stand_in(_clock, value)
    if (module, name) in ((os.name, "getpid"), ("_thread", "get_ident")):
        return _stand_in(_process_id, value)
    if module == os.name and name in ("urandom", "getrandom"):
        return _stand_in(_entropy, value)
    if module in (None, "cv2") and name in (*_OPENCV_DRAWS, "setRNGSeed"):
        return _stand_in(_opencv, value)
    return value


def _stand_in(hook: Callable[..., Any], original: Any) -> Any:
    """Bind a hook to what it replaces. Like a compiled function, the result does not become a method in a class."""
    return types.MethodType(hook, original)


def _wrapping(hook: Callable[..., Any]) -> Callable[[Any], Any]:
    return functools.partial(_stand_in, hook)


# Entropy and seeds.


def _unobserved(function: Callable[[Any], Any], argument: Any) -> Any:
    token = observed.set(None)
    try:
        return function(argument)
    finally:
        observed.reset(token)


def _entropy(original: Callable[..., bytes], *args: Any) -> bytes:
    if seen := asked_by_user():
        seen.note("entropy")
        seen.source = "the system's entropy"
    return original(*args)


def _note_unseeded(seen: Observation, generator: Any) -> None:
    if not is_for_no_sample():
        seen.note("entropy")
        caller = calling_frame()
        transform = caller.f_locals.get("self") if module_of(caller).startswith("albumentations.") else None
        seen.unseeded.append(Unseeded(generator, rng.get_state(generator), transform))


def _note_seed(seen: Observation, seed: Any) -> None:
    seen.note("seed")
    seen.seeds.append(repr(seed))


@contextlib.contextmanager
def _setting(seen: Observation, generator: Any, may_restore: bool) -> Iterator[None]:
    """Record that a generator's state is replaced, which would hide an earlier draw."""
    key = id(generator)
    if key in seen.baseline and key not in seen.seeded and rng.get_state(generator) != seen.baseline[key]:
        seen.drew_before_setting = True
    for entry in [entry for entry in seen.unseeded if entry.generator is generator]:
        seen.source = seen.random_source()
        seen.unseeded.remove(entry)
    yield
    seen.note("seed")
    if may_restore:
        state = rng.get_state(generator)
        if state == seen.baseline.get(key):
            seen.seeded.discard(key)
            return
        seen.seeds.append(repr(state))
    if key in seen.baseline:
        seen.seeded.add(key)


def _python_seed(original: Callable[..., None], generator: random.Random, a: Any = None, version: int = 2) -> None:
    if not (seen := observed.get()):
        return original(generator, a, version)
    with _setting(seen, generator, may_restore=False):
        original(generator, a, version)
    return _note_unseeded(seen, generator) if a is None else _note_seed(seen, a)


def _python_setstate(original: Callable[..., None], generator: random.Random, state: Any) -> None:
    seen = observed.get()
    with _setting(seen, generator, may_restore=True) if seen else contextlib.nullcontext():
        original(generator, state)


def _numpy_entropy(original: Callable[[int], int], bits: int) -> int:
    entropy: int = _unobserved(original, bits)
    if seen := observed.get():
        site = seen.note("entropy")
        is_copy = module_of(sys._getframe(1)) == "numpy.random._pickle"  # It is given its state next.
        if is_copy:
            return 0  # So that two runs show the same seeds.
        if not is_for_no_sample():
            seen.numpy_entropy[entropy] = site
    return entropy


def _numpy_seed(original: Callable[[Any], Any], seed: Any) -> Any:
    """See each seed of a SeedSequence, from which every new bit generator starts."""
    seen = observed.get()
    is_empty = type(seed) is tuple and not seed  # The key of a sequence that was not spawned.
    if seen and not is_empty and not (type(seed) is int and seed in seen.numpy_entropy):
        _note_seed(seen, seed)
        if type(seed) is not int:  # It calls itself for each part of a list.
            return _unobserved(original, seed)
    return original(seed)


def _default_rng(original: Callable[[Any], Any], seed: Any) -> Any:
    """Keep what `default_rng()` makes, to see whether it is drawn from."""
    if seed is not None or not (seen := observed.get()):
        return original(seed)
    bits = _unobserved(original, None)
    _note_unseeded(seen, bits)
    return bits


def _legacy_index(seed: Any) -> int:
    """See the seed of a RandomState. `RandomState(seed)` first seeds itself from entropy, which this replaces."""
    if seen := observed.get():
        site = seen.note("entropy")
        if seen.numpy_entropy and next(reversed(seen.numpy_entropy.values())) == site:
            seen.numpy_entropy.popitem()
        _note_seed(seen, seed)
    return operator.index(seed)


_LEGACY_OPERATOR = types.SimpleNamespace(index=_legacy_index)


@functools.cache  # Another thread may still be drawing from it when it is taken out.
def _watched_bit_generator(kind: Any) -> Any:
    """Make a bit generator for `np.random` that reports when it is seeded or set."""

    def set_state(self: Any, state: Any) -> None:
        seen = observed.get()
        with _setting(seen, self, may_restore=True) if seen else contextlib.nullcontext():
            kind.state.__set__(self, state)

    def seed(self: Any, seed: Any) -> None:
        seen = observed.get()
        with _setting(seen, self, may_restore=False) if seen else contextlib.nullcontext():
            kind._legacy_seeding(self, seed)

    members = {"state": property(kind.state.__get__, set_state), "_legacy_seeding": seed}
    return type(kind.__name__, (kind,), members)(0)  # A state names its class.


@contextlib.contextmanager
def _watched_numpy() -> Iterator[None]:
    def switch_to(bits: np.random.BitGenerator) -> None:
        state = np.random.get_state(legacy=False)
        np.random.mtrand.set_bit_generator(bits)
        np.random.set_state(state)

    original = np.random.mtrand.get_bit_generator()
    switch_to(_watched_bit_generator(type(original)))
    try:
        yield
    finally:
        switch_to(original)


class _WatchedTorch:
    """Stands for the default generator in `torch.random`, whose functions all go through it."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator, name)

    def manual_seed(self, seed: int) -> torch.Generator:
        if not (seen := observed.get()):
            return self._generator.manual_seed(seed)
        _note_seed(seen, seed)
        with _setting(seen, self._generator, may_restore=False):
            return self._generator.manual_seed(seed)

    def set_state(self, state: torch.Tensor) -> torch.Generator:
        seen = observed.get()
        with _setting(seen, self._generator, may_restore=True) if seen else contextlib.nullcontext():
            return self._generator.set_state(state)

    def seed(self) -> int:
        if seen := observed.get():
            seen.note("entropy")
            seen.source = "torch.seed()"
        return self._generator.seed()

    def initial_seed(self) -> int:
        if seen := observed.get():
            seen.note("initial seed")
            if asked_by_user():
                seen.source = "torch.initial_seed(), which differs in each epoch's workers"
        return self._generator.initial_seed()


class _StandsForClass(type):
    """The type of a class that replaces another, whose instances it makes and recognises."""

    real: Any

    def __call__(cls, *args: Any, **named: Any) -> Any:
        made = cls.real(*args, **named)
        if cls.real is _TORCH_GENERATOR and (seen := observed.get()):
            seen.note("seed")
            seen.torch_generators.append(made)
        return made

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.real, name)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.real)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, cls.real)


class _GeneratorFactory(metaclass=_StandsForClass):
    """Replaces `torch.Generator`, to keep what is made. Its methods cannot be patched, but it tells its seed."""

    real = _TORCH_GENERATOR


def _opencv(original: Callable[..., Any], *args: Any, **named: Any) -> Any:
    """OpenCV's generator has no state that Python can read, so its draws are watched instead."""
    if seen := observed.get():
        if original.__name__ == "setRNGSeed":
            _note_seed(seen, (args, named))
            seen.has_seeded_opencv = True
        elif not seen.has_seeded_opencv:
            seen.note("entropy")
            seen.source = f"OpenCV's generator, in {original.__name__}"
    return original(*args, **named)


# Values that differ between epochs, workers and ranks.


def _read(seen: Observation | None, source: Varying) -> int:
    """Record a read. Returns the number of the variation that applies to it, or 0."""
    if seen is None:
        return 0
    seen.note(source)
    seen.reads.add(source)
    return seen.variation.number if seen.variation and seen.variation.source == source else 0


def _clock(original: Callable[[], Any]) -> Any:
    seconds = _read(asked_by_user(), "the time") * _SECONDS_BACK
    return original() - (int(seconds * 1e9) if original.__name__.endswith("_ns") else seconds)


def _earlier(now: Any) -> Any:
    return now - datetime.timedelta(seconds=_read(observed.get(), "the time") * _SECONDS_BACK)


class _Date(metaclass=_StandsForClass):
    real = datetime.date

    @staticmethod
    def today() -> Any:
        return _earlier(datetime.date.today())


class _Datetime(metaclass=_StandsForClass):
    real = datetime.datetime

    @staticmethod
    def now(tz: datetime.tzinfo | None = None) -> Any:
        return _earlier(datetime.datetime.now(tz))

    @staticmethod
    def utcnow() -> Any:
        return _earlier(datetime.datetime.now(datetime.UTC).replace(tzinfo=None))

    today = now


def _process_id(original: Callable[[], int]) -> int:
    number = _read(asked_by_user(), "the process id")
    return made_up_process_id(number) if number else original()


def made_up_process_id(number: int) -> int:
    """Return the id that the process seems to have in a variation."""
    return _NO_PROCESS + number


def _rank(made_up: Callable[[int], Any], original: Callable[..., Any], *args: Any, **named: Any) -> Any:
    if number := _read(asked_by_user(), "the rank"):
        return made_up(number)
    return original(*args, **named)


class _WorkerInfo:
    """What `get_worker_info` gives in a variation."""

    def __init__(self, variation: Variation) -> None:
        self.id, self.num_workers = (0, 1) if variation.is_sole_worker else (variation.number, 8)
        self.dataset = variation.dataset
        self._seed = rng.mix(variation.number) >> 1

    @property
    def seed(self) -> int:
        if seen := asked_by_user():
            seen.source = "get_worker_info().seed"
        return self._seed


def _worker_info(original: Callable[[], Any]) -> Any:
    seen = observed.get()
    if _read(seen, "the worker") and seen and seen.variation:
        return _WorkerInfo(seen.variation)
    return original()
