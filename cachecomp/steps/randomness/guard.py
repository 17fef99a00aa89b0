"""Makes sure that code whose result is stored is deterministic.

Every sample is watched for what it draws from. Where it seeds a generator or reads the time, the worker or the like, it
is run again with those values changed, and the seeds are compared: they show randomness that hardly ever has an effect.
"""

import collections
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from cachecomp.errors import CacheError
from cachecomp.steps import rng
from cachecomp.steps.code_names import names_in
from cachecomp.steps.randomness import hooks
from cachecomp.steps.randomness.counters import Counters
from cachecomp.steps.randomness.epochs import epoch_values, reads_reported
from cachecomp.steps.randomness.holdings import Holdings
from cachecomp.steps.randomness.hooks import patches
from cachecomp.steps.randomness.observation import (
    Observation,
    Variation,
    Varying,
    global_generators,
    global_states,
    observed,
)

Result = TypeVar("Result")
# Makes a sample again, and returns something to compare. Its argument is True if what the code reads is made up.
Again = Callable[[bool], Any]

RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "SLURM_LOCALID", "OMPI_COMM_WORLD_RANK")
_VARIATIONS = (1, 2, 3)
_CHECKS_FOR_EACH_PATH = 3  # A seed such as `index * epoch` shows nothing on the first sample.


class IsRandom(CacheError):
    """Code that was to be cached is random, or depends on something that changes while a model is trained."""


class Finding(Exception):
    """What a guard saw. Its caller knows the sample and the remedy, and makes an IsRandom of it."""

    def __init__(self, what: str, detail: str = "") -> None:
        super().__init__(what, detail)
        self.what, self.detail = what, detail

    def refusal(self, where: str | None, remedy: str) -> IsRandom:
        """Put it in words for the user."""
        seen = f"{self.what}{f' on {where}' if where else ''}{f', {self.detail}' if self.detail else ''}"
        return IsRandom(f"The code to be cached is not deterministic: it {seen}. Storing would freeze that. {remedy}")


class Unlocated(Finding):
    """A finding that no single sample shows again."""


def draws(source: str) -> Finding:
    """The finding for code that draws from a source."""
    return Finding("draws random numbers", f"from {source}")


def follows_epoch(description: str) -> Finding:
    """The finding for code that reads a value which changes with the epoch."""
    return Finding("depends on the epoch", f"through {description}")


def certain_finding(seen: Observation) -> Finding | None:
    """Return what a sample has done that no further run could excuse."""
    if seen.epoch:
        return follows_epoch(seen.epoch)
    source = seen.random_source()
    return draws(source) if source else None


def differs() -> Finding:
    """The finding for code that gave two results for one sample."""
    return Finding("gave another result when it was run again")


class StoredCode:
    """The code that a build stores the results of, and what its guards have learnt. Threads share it."""

    def __init__(self, entry_points: Sequence[Any], held: Sequence[Any] = ()) -> None:
        """`entry_points` are the functions and steps that are called. `held` are further objects that they may use."""
        self.entry_points = entry_points
        self._roots = [*entry_points, *held]
        self.holdings = Holdings(self._roots)
        # Each by itself, since a step's `epoch` is not the one that the dataset's `set_epoch` changes.
        values = [value for entry in entry_points for value in epoch_values(Holdings([entry], by_name=True))]
        self.epoch_values = [value for value in values if value.kind]
        self.checks: collections.Counter[frozenset[Any]] = collections.Counter()  # For each path through the code.
        self.counts_calls = False

    def look_again(self) -> None:
        """Find what it has made since it was last looked at."""
        self.holdings = Holdings(self._roots, previous=self.holdings)

    @property
    def dataset(self) -> Any:
        return getattr(self.entry_points[0], "__self__", None) if self.entry_points else None


def check_code(entry_points: Sequence[Any], remedy: str) -> None:
    """Refuse code that may read the epoch, or draw, where no hook could see it."""
    code = Holdings(entry_points, by_name=True)
    for value in epoch_values(code):
        if value.kind is None:
            raise follows_epoch(value.description).refusal(None, remedy)
    if devices := code.names.strings & {"/dev/random", "/dev/urandom"}:
        raise draws(min(devices)).refusal(None, remedy)
    for function in code.functions:
        used = names_in(function.__code__).used
        if {"default_generator", "set_state"} <= used and "manual_seed" not in used:
            raise draws("torch.default_generator, whose state it puts back").refusal(None, remedy)


class _Run(NamedTuple):
    """What making a sample again showed."""

    content: Any
    seeds: list[str]
    states: list[Any]  # Of the held generators afterwards. They are the same each time if the code seeds them.
    moved_held: bool
    drew: bool  # From a global generator that it had not seeded.
    reads: set[Varying]


class RngGuard:
    """Watches the samples that one thread makes, inside `with guard.watching()`. It raises Findings."""

    def __init__(
        self,
        code: StoredCode,
        shares_process: bool = False,
        is_stream: bool = False,
        may_leave_seeded: bool = True,
    ) -> None:
        """`shares_process` says that other threads may use the global generators.

        `may_leave_seeded` is False if live steps follow, which would draw from a global generator that a sample seeds.
        """
        self._code, self._shares_process, self._is_stream = code, shares_process, is_stream
        self._held: dict[int, tuple[Any, Any]] = {}  # Each generator, with its state when it was found.
        self._may_leave_seeded = may_leave_seeded

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Put the hooks in place, and afterwards leave the generators that the code holds as they were."""
        with patches.in_use():
            self._held.clear()
            self._take_holdings()
            self.seen = Observation(global_states())
            self._numba = _numba_states()
            try:
                yield
            finally:
                if self._is_alone() and not self._is_stream:
                    self._restore_held()

    def call(self, function: Callable[[], Result]) -> Result:
        """Make a sample. If `seen.sites` is not empty afterwards, `review` must follow."""
        token = observed.set(self.seen)
        try:
            return function()
        finally:
            observed.reset(token)

    def review(self, content: Callable[[], Any], again: Again) -> None:
        """Judge the sample that was just made, which has seeded a generator or read a value that varies."""
        seen = self.seen
        if finding := certain_finding(seen):
            raise finding
        self._put_back_globals(seen)
        self.seen = Observation(seen.baseline)
        if self.is_new_path(seen.sites) or seen.drew_before_setting:
            self.check(content(), again)
        if seen.seeded and not self._may_leave_seeded:
            raise Finding("seeds a global generator", "from which the live steps would then draw")

    def is_new_path(self, sites: Iterable[Any]) -> bool:
        """Tell whether samples that take this way through the code are yet to be checked, and count this one."""
        path = frozenset(sites)
        if self._code.checks[path] >= (_CHECKS_FOR_EACH_PATH if path or self._code.counts_calls else 1):
            return False
        self._code.checks[path] += 1
        return True

    @property
    def is_checking_counts(self) -> bool:
        """Whether the code counts its calls, and too few samples have yet been tried with later counts."""
        return self._code.counts_calls and self._code.checks[frozenset()] < _CHECKS_FOR_EACH_PATH

    def drew_from_globals(self) -> bool:
        """Tell whether a global generator has moved that the code had not seeded."""
        return _drew(self.seen) or _numba_moved(self._numba)

    def moved_held(self) -> bool:
        """Tell whether a generator that the code holds has moved since it was found."""
        return bool(self._moved_held())

    def find_draws(self, samples: Iterable[Again]) -> None:
        """Run samples again until one draws, after `drew_from_globals` or `moved_held` has said that one may have.

        If none does, each held generator that has moved must be one that they seed. Otherwise this raises Unlocated.
        """
        drew, unexplained = self.drew_from_globals(), self._moved_held()
        for again in samples:
            if self._is_alone():
                self._restore_held()
            run = self._run(again)
            moved = self._moved_held()
            if run.drew or moved:
                self._check_draws(run.content, again)
            if moved and self._is_alone():
                unexplained -= moved
                if self.is_new_path(moved):
                    self.check(run.content, again)
        if unexplained or (drew and not self._shares_process):
            raise Unlocated("draws random numbers")

    def look_again(self) -> None:
        """Watch the generators that the code has made and kept."""
        self._code.look_again()
        self._take_holdings()

    def check(self, content: Any, again: Again) -> None:
        """Run a sample again in all the ways that could show it to be random. `content` is what it gave."""
        self.look_again()
        counters = Counters(self._code.holdings)
        run = self._check_draws(content, again)
        counts_calls = counters.have_moved()
        self._code.counts_calls |= counts_calls
        may_seed_held = self._held and self._code.holdings.names.used & {"seed", "manual_seed"}  # No hook sees that.
        is_seeded = bool(run.seeds or may_seed_held) or self.moved_held()
        if not (is_seeded or run.reads or counts_calls):
            return
        second = self._run(again)
        if second.seeds != run.seeds:  # The first may have filled a memo.
            run, second = second, self._run(again)
        if second.seeds != run.seeds:
            raise draws("a generator whose seed changes each time")
        for source in sorted(run.reads | self._read_without_hooks()):
            self._check_source(source, second, again, is_seeded)
        if counts_calls and self._is_alone():
            self._check_counters(second, again)

    def _check_draws(self, content: Any, again: Again) -> _Run:
        """Run a sample again, and see that it draws only from generators that it seeds, and gives `content`."""
        run = self._run(again)
        if run.drew and self._run(again).drew:  # Once may be another thread, or an import.
            raise draws("a global generator")
        if run.moved_held and self._run(again).states != run.states:
            raise draws("a generator that it holds")
        if run.content != content:
            raise draws("a generator whose seed changes each time") if run.seeds else differs()
        return run

    def _check_source(self, source: Varying, plain: _Run, again: Again, is_seeded: bool) -> None:
        """See that a sample is the same for another time, worker, process or rank."""
        # A process may well be told by its id or rank what to load, but it must not be seeded by them.
        only_seeds = source in ("the process id", "the rank")
        if only_seeds and not is_seeded:
            return
        if source != "the time" and not self._is_alone():  # Other threads would meet the handles that it opens.
            return
        for number in _VARIATIONS:
            variation = Variation(source, number, self._code.dataset, self._is_stream)
            with self._made_up(variation):
                self._compare(plain, again, source, variation, only_seeds)
        self._run(again)  # So that code which has switched to a made-up worker's handle switches back.

    def _check_counters(self, plain: _Run, again: Again) -> None:
        """See that a sample is the same after many more calls."""
        counters, run = Counters(self._code.holdings), functools.partial(self._run, again)
        run()  # What moves only once is a memo.
        with contextlib.closing(counters.later(run)) as names:
            for name in names:
                self._compare(plain, again, f"a count of its calls, `{name}`")

    def _compare(
        self, plain: _Run, again: Again, source: str, variation: Variation | None = None, only_seeds: bool = False
    ) -> None:
        try:
            run = self._run(again, variation, is_made_up=True)
        except Finding:
            raise
        except Exception:  # It asked for more than was made up.
            return
        # A generator that is held for a made-up worker is one more, and shows in the seeds.
        if run.seeds != plain.seeds or run.states[: len(plain.states)] != plain.states:
            raise draws(f"a generator whose seed depends on {source}")
        if run.content is not None and run.content != plain.content and not only_seeds:
            raise Finding(f"depends on {source}")

    @contextlib.contextmanager
    def _made_up(self, variation: Variation) -> Iterator[None]:
        """Make up what no hook gives, and afterwards drop the handles that the code keeps for a made-up worker."""
        keys = variation.number, hooks.made_up_process_id(variation.number)
        absent = [(held, key) for held in self._code.holdings.dicts for key in keys if key not in held]
        with contextlib.ExitStack() as undo:
            if variation.source == "the rank":
                for name in self._code.holdings.names.strings.intersection(RANK_VARIABLES):
                    if name in os.environ:
                        undo.callback(os.environ.__setitem__, name, os.environ[name])
                    else:
                        undo.callback(os.environ.pop, name)
                    os.environ[name] = str(variation.number)
            if variation.source == "the time" and self._imports_datetime() and self._is_alone():
                undo.callback(sys.modules.__setitem__, "datetime", sys.modules["datetime"])
                sys.modules["datetime"] = hooks.stand_in_for(sys.modules["datetime"])
            for held, key in absent:
                undo.callback(held.pop, key, None)
            yield

    def _read_without_hooks(self) -> set[Varying]:
        """Name what the code may read where no hook sees it."""
        sources: set[Varying] = set()
        if not self._code.holdings.names.strings.isdisjoint(RANK_VARIABLES):
            sources.add("the rank")
        if self._imports_datetime():
            sources.add("the time")
        return sources

    def _imports_datetime(self) -> bool:
        """Tell whether a function imports `datetime` as it runs."""
        all_names = (names_in(function.__code__) for function in self._code.holdings.functions)
        return any("datetime" in names.used - names.globals for names in all_names)

    def _run(self, again: Again, variation: Variation | None = None, is_made_up: bool = False) -> _Run:
        """Make a sample again, with other states in the global generators if no other thread uses them."""
        with contextlib.ExitStack() as undo:
            if not self._shares_process and self._is_alone():
                undo.enter_context(rng.kept())
                rng.seed_globals(int.from_bytes(os.urandom(8)))
            seen = Observation(global_states(), variation)
            numba, before = _numba_states(), self._held_states()
            token = observed.set(seen)
            try:
                content = again(is_made_up)
            finally:
                observed.reset(token)
            drew = _drew(seen) or _numba_moved(numba)
            self._put_back_globals(seen)
        if finding := certain_finding(seen):
            raise finding
        states = self._held_states()
        return _Run(content, seen.all_seeds(), states, states != before, drew, seen.reads)

    def _put_back_globals(self, seen: Observation) -> None:
        """Undo a sample's seeding, so that a later sample's draw shows."""
        if not seen.seeded:
            return
        if not self._is_alone():
            raise CacheError(
                "The code to be cached seeds a global generator, which the threads of the executor share. Use an "
                "executor of processes, or a generator of its own such as `np.random.default_rng(index)`."
            )
        for generator in global_generators():
            if id(generator) in seen.seeded:
                rng.set_state(generator, seen.baseline[id(generator)])

    def _take_holdings(self) -> None:
        holdings = self._code.holdings
        hooks.install(holdings)
        for value in self._code.epoch_values:
            patches.enter((value.kind, value.name), functools.partial(reads_reported, value))
        on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        for generator in (*holdings.generators, *on_gpus):
            if id(generator) not in self._held:
                self._held[id(generator)] = generator, rng.get_state(generator)

    def _held_states(self) -> list[Any]:
        return [rng.get_state(generator) for generator, _ in self._held.values()]

    def _moved_held(self) -> set[int]:
        return {key for key, (generator, state) in self._held.items() if rng.get_state(generator) != state}

    def _restore_held(self) -> None:
        for key in self._moved_held():
            rng.set_state(*self._held[key])

    def _is_alone(self) -> bool:
        """Tell whether no other thread is running stored code."""
        return len(patches.threads) == 1


def _drew(seen: Observation) -> bool:
    states = global_states()
    return seen.drew_before_setting or any(states[key] != seen.baseline[key] for key in states.keys() - seen.seeded)


def _numba_states() -> list[Any]:
    """Read this thread's generators in numba, which compiled calls of `random` and `np.random` draw from."""
    if not (helper := sys.modules.get("numba._helperlib")):
        return []
    return [helper.rnd_get_state(address()) for address in (helper.rnd_get_py_state_ptr, helper.rnd_get_np_state_ptr)]


def _numba_moved(before: list[Any]) -> bool:
    return bool(before) and _numba_states() != before
