"""What stored code does with sources of randomness while it makes one sample, and who asked for each."""

import contextvars
import sys
import types
from typing import Any, Literal, NamedTuple

import torch

from cachecomp.steps import albumentations, rng
from cachecomp.steps.packages import release_of

# What code may read for a log or a file handle, but must not make samples from.
Varying = Literal["the time", "the process id", "the worker", "the rank"]

# These modules act for their caller.
_PASSING_ON = {
    __name__,
    "cachecomp.steps.randomness.hooks",
    "contextlib",
    "random",
    "secrets",
    "uuid",
    "numpy.random._pickle",
    "torch.random",
}
_PASSING_ON |= {"torch.distributed.distributed_c10d", "torch.utils.data._utils.worker"}


class Variation(NamedTuple):
    """A run in which one value seems to be another."""

    source: Varying
    number: int  # From 1. Each gives another value.
    dataset: Any = None  # For `get_worker_info().dataset`.
    is_sole_worker: bool = False  # A worker among several would be given only its share of an iterable.


class Unseeded(NamedTuple):
    """A generator that was seeded from entropy, which is harmless until it is drawn from."""

    generator: Any
    state: Any
    transform: Any  # The Albumentations transform that made it, if one did.


class Observation:
    """What the code did with sources of randomness while it made one sample."""

    def __init__(self, baseline: dict[int, Any], variation: Variation | None = None) -> None:
        """`baseline` is what `global_states` gave before the sample."""
        self.baseline, self.variation = baseline, variation
        self.sites: set[tuple[Any, ...]] = set()  # Where it seeded or read something. Empty for nearly all code.
        self.seeds: list[str] = []
        self.reads: set[Varying] = set()
        self.seeded: set[int] = set()  # The global generators that it has seeded, and not put back.
        self.drew_before_setting = False  # From a global generator, whose state it then replaced.
        self.has_seeded_opencv = False
        self.source: str | None = None  # One that is random beyond doubt.
        self.epoch: str | None = None  # A value that it has read, and that changes with the epoch.
        self.torch_generators: list[torch.Generator] = []
        self.unseeded: list[Unseeded] = []
        self.numpy_entropy: dict[int, tuple[Any, ...]] = {}  # What numpy took and did not discard, and at which site.

    def note(self, what: str) -> tuple[Any, ...]:
        """Record the place in the calling code."""
        caller = calling_frame()
        site = what, caller.f_code, caller.f_lasti
        self.sites.add(site)
        return site

    def random_source(self) -> str | None:
        """Name a source that was used and is random beyond doubt."""
        if self.source:
            return self.source
        for generator, state, transform in self.unseeded:
            if rng.get_state(generator) != state and not albumentations.is_deterministic(transform):
                return "a generator without a seed"
        return "a generator without a seed" if self.numpy_entropy else None

    def all_seeds(self) -> list[str]:
        """List what generators were seeded with."""
        return [*self.seeds, *(str(generator.initial_seed()) for generator in self.torch_generators)]


observed: contextvars.ContextVar[Observation | None] = contextvars.ContextVar("observed", default=None)


def has_seeded() -> bool:
    """Tell whether the sample that is being made has seeded a global generator, and not put it back."""
    seen = observed.get()
    return bool(seen and seen.seeded)


def global_generators() -> list[Any]:
    """List the global generators, as the hooks know them."""
    python, _, numpy, pytorch = rng.global_instances()
    return [python, numpy, pytorch]


def global_states() -> dict[int, Any]:
    """Read the state of each global generator, by its id."""
    return {id(generator): rng.get_state(generator) for generator in global_generators()}


# Who calls.


def module_of(frame: types.FrameType) -> str:
    """Name the module whose code a frame runs."""
    return str(frame.f_globals.get("__name__"))


def calling_frame() -> types.FrameType:
    """Find the code that called a hook, past the modules that only pass the call on."""
    frame = sys._getframe(2)  # Past the hook.
    while frame.f_globals.get("__name__") in _PASSING_ON and frame.f_back:
        frame = frame.f_back
    return frame


def asked_by_user() -> Observation | None:
    """Return the Observation if the user's own code made the call. Libraries read clocks and entropy for much else."""
    seen = observed.get()
    return seen if seen and not release_of(module_of(calling_frame())) else None


def is_for_no_sample() -> bool:
    """Tell whether a generator is being made for temporary files' names, or by a module as it is imported."""
    frame: types.FrameType | None = calling_frame()
    while frame and not module_of(frame).startswith("cachecomp."):
        if module_of(frame) in ("tempfile", "importlib._bootstrap"):
            return True
        frame = frame.f_back
    return False
