"""Where a loader stands in its epoch, and how another process gets there without reading a row."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from cachecomp.loader.arguments import LoaderArguments
from cachecomp.steps import rng

_VERSION = 1  # Of a checkpoint. The first release wrote the same, without a version.
_TORCHS_OWN = ("torch.", "builtins", "numpy", "cachecomp.")


@dataclass
class LoaderState:
    """How far an epoch has come. The names of its fields are stored in checkpoints."""

    seed: int = 0
    epoch: int = -1  # Since the seed was drawn: persistent workers keep one seed.
    start: dict[str, Any] = field(default_factory=dict)  # The samplers' randomness as the epoch began.
    first: dict[str, Any] | None = None  # And just before the first index was drawn, which is later without workers.
    exhausted: bool = False  # Whether the sampler has made its last draw.
    handed: int = 0  # Batches that were yielded.
    drawn: int = 0  # Batches taken from a sampler of the user's own, which is asked ahead of time.
    finished: bool = True


class _Randomness:
    """The generators and samplers that decide a loader's order."""

    def __init__(self, arguments: LoaderArguments) -> None:
        samplers = arguments.samplers
        held = [arguments.generator]
        for sampler in samplers:
            held += getattr(sampler, "__dict__", {}).values()
        self._own = list({id(value): value for value in held if rng.is_generator(value)}.values())
        self._stateful = [sampler for sampler in samplers if hasattr(sampler, "load_state_dict")]
        self._counting = [sampler for sampler in samplers if type(getattr(sampler, "epoch", None)) is int]
        if not all(type(sampler).__module__.startswith(_TORCHS_OWN) for sampler in samplers):
            self._shared = rng.global_generators()
        elif any(getattr(holder, "generator", True) is None for holder in (arguments, *samplers)):
            self._shared = [torch.default_generator]
        else:
            self._shared = []

    def save(self) -> dict[str, Any]:
        return {
            "own": [rng.get_state(generator) for generator in self._own],
            "shared": [rng.get_state(generator) for generator in self._shared],
            "samplers": [copy.deepcopy(sampler.state_dict()) for sampler in self._stateful],
            "epochs": [sampler.epoch for sampler in self._counting],
        }

    def check(self, saved: dict[str, Any]) -> None:
        if list(map(len, saved.values())) != list(map(len, self.save().values())):
            raise ValueError("The state was saved by a loader with another sampler or generator. Use the same ones.")

    def restore_epochs(self, saved: dict[str, Any]) -> None:
        for sampler, epoch in zip(self._counting, saved["epochs"], strict=True):
            sampler.epoch = epoch

    def restore(self, saved: dict[str, Any]) -> None:
        for sampler, state in zip(self._stateful, saved["samplers"], strict=True):
            sampler.load_state_dict(state)
        self.restore_generators(saved)

    def restore_generators(self, saved: dict[str, Any]) -> None:
        for generator, state in zip(self._own + self._shared, saved["own"] + saved["shared"], strict=True):
            rng.set_state(generator, state)


class Checkpointer:
    """Saves and loads a loader's state, and begins each epoch from it."""

    def __init__(self) -> None:
        self.state = LoaderState()  # Of the epoch that was last begun or advanced.
        self._in_order = True
        self._loaded: dict[str, Any] | None = None
        self._restored = False  # Whether the loaded state's generators are in place already.

    def save(self, arguments: LoaderArguments, length: int | None, epoch_ended: bool) -> dict[str, Any]:
        """Gives the state as plain data. `epoch_ended`: the training loop will take no more batches of this epoch."""
        if self._loaded:
            return copy.deepcopy(self._loaded)
        progress = asdict(self.state)
        progress["finished"] |= epoch_ended
        if not self._in_order and not progress["finished"] and 0 < self.state.handed != length:
            raise ValueError("With in_order=False, a loader's state can be saved only between epochs.")
        now = _Randomness(arguments).save()
        return {"version": _VERSION, "sizes": _sizes(arguments), "progress": progress, "now": now}

    def load(self, arguments: LoaderArguments, state: dict[str, Any]) -> None:
        """Checks a saved state, and keeps it for the next epoch to begin from."""
        if state.get("version", _VERSION) != _VERSION:
            raise ValueError(
                f"The state has version {state['version']!r}, and this cachecomp reads version {_VERSION}. Upgrade it."
            )
        if state.keys() - {"version"} != {"sizes", "progress", "now"}:
            raise ValueError(f"This is not what a cachecomp.DataLoader's state_dict() gave: it has {list(state)}.")
        if state["sizes"] != _sizes(arguments):
            raise ValueError(f"The state was saved with {state['sizes']}, but this loader has {_sizes(arguments)}.")
        randomness = _Randomness(arguments)
        randomness.check(state["now"])
        randomness.restore_epochs(state["now"])
        self._loaded = copy.deepcopy(state)
        self._restored = False

    def load_if_it_fits(self, arguments: LoaderArguments, state: dict[str, Any], epoch_ended: bool) -> None:
        """Loads a state that nobody insists on. Between epochs, the batch size or the ranks may rightly change."""
        with contextlib.suppress(ValueError):
            self.load(arguments, state)
        if self._loaded:
            self._loaded["progress"]["finished"] |= epoch_ended

    def restore_generators_now(self, arguments: LoaderArguments) -> None:
        """Applies a loaded state from between epochs at once, so that draws before the next epoch count."""
        if self._loaded and self.resumes_between_epochs:
            _Randomness(arguments).restore(self._loaded["now"])
            self._restored = True

    @property
    def resumes_between_epochs(self) -> bool:
        """Whether a state is loaded whose epoch had ended."""
        return self._loaded is not None and bool(self._loaded["progress"]["finished"])

    @property
    def resumes_a_later_epoch(self) -> bool:
        """Whether a state is loaded from after the first epoch of persistent workers, which alone draws their seed."""
        if self._loaded is None:
            return False
        state = LoaderState(**self._loaded["progress"])
        return state.epoch + state.finished > 0

    @contextlib.contextmanager
    def begin(self, arguments: LoaderArguments, in_order: bool) -> Iterator["EpochProgress"]:
        """Begins or resumes an epoch. Within, a resumed one finds the generators as it found them the first time."""
        randomness = _Randomness(arguments)
        loaded, self._loaded = self._loaded, None
        self._in_order = in_order
        last = LoaderState(**loaded["progress"]) if loaded else self.state
        if loaded and not last.finished:
            self.state = last
            randomness.restore_epochs(last.start)
            randomness.restore(last.start)
            yield EpochProgress(self, randomness)
            randomness.restore_generators(loaded["now"])
            return
        if loaded and not self._restored:
            randomness.restore(loaded["now"])
        epoch = last.epoch + 1 if arguments.persistent_workers else 0
        self.state = LoaderState(last.seed, epoch, randomness.save(), finished=False)
        yield EpochProgress(self, randomness)


class EpochProgress:
    """Records one epoch's draws and batches in its LoaderState, which nothing else writes."""

    def __init__(self, checkpointer: Checkpointer, randomness: _Randomness) -> None:
        self.state = checkpointer.state
        self._checkpointer = checkpointer
        self._randomness = randomness
        self._last_draw: Callable[[], object] | None = None
        self._last_draw_due = 0

    def note_seed(self, seed: int) -> None:
        """Records the seed that the loader drew."""
        self.state.seed = seed

    def before_first_index(self) -> None:
        """Records the samplers' randomness, or restores it if the epoch had come this far before."""
        if self.state.first:
            self._randomness.restore(self.state.first)
        else:
            self.state.first = self._randomness.save()

    def note_drawn(self, batches: int) -> None:
        """Records how many batches the sampler has given."""
        self.state.drawn = max(self.state.drawn, batches)

    def schedule_last_draw(self, batch: int, draw: Callable[[], object]) -> None:
        """Has `draw` called as that batch is yielded or the epoch ends, unless it was before a checkpoint."""
        if not self.state.exhausted:
            self._last_draw = draw
            self._last_draw_due = batch

    def count_batch(self) -> int:
        """Records that a batch is yielded, and returns how many have been."""
        state = self._checkpointer.state = self.state  # The epoch to save is the one in use, not the latest begun.
        state.handed += 1
        if self._last_draw and state.handed >= self._last_draw_due:
            self._make_last_draw()
        return state.handed

    def finish(self) -> None:
        """Records that the epoch has run out."""
        self._checkpointer.state = self.state
        self._make_last_draw()
        self.state.finished = True

    def _make_last_draw(self) -> None:
        if self._last_draw:
            self._last_draw()
            self._last_draw = None
            self.state.exhausted = True


def _sizes(arguments: LoaderArguments) -> dict[str, int | None]:
    """Gives what must be the same in a loader that resumes."""
    dataset = arguments.dataset
    return {
        "samples": len(dataset) if hasattr(dataset, "__len__") else None,
        "batch_size": arguments.batch_size,
        "replicas": arguments.replicas,
    }
