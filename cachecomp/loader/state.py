"""Where a loader stands in its epoch, and how another process gets there without reading a row."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch.utils import data

from cachecomp.loader import lightning
from cachecomp.loader.samplers import samplers_of
from cachecomp.steps import rng

_VERSION = 1  # Of a checkpoint. The first release wrote the same, without a version.
_TORCHS_OWN = ("torch.", "builtins", "numpy", "cachecomp.")


@dataclass
class LoaderState:
    seed: int = 0
    epoch: int = -1  # Since the seed was drawn: persistent workers keep one seed.
    start: dict[str, Any] = field(default_factory=dict)  # The samplers' randomness as the epoch began.
    first: dict[str, Any] | None = None  # The same as the first index was drawn, which without workers is later.
    exhausted: bool = False  # Whether the sampler has made its last draw.
    handed: int = 0
    drawn: int = 0  # Batches taken from a sampler of the user's own, which is asked ahead of time.
    finished: bool = True


class _Randomness:
    """All that decides a loader's order."""

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self._samplers = samplers_of(loader)
        held = [
            loader.generator,
            *(value for each in self._samplers for value in getattr(each, "__dict__", {}).values()),
        ]
        self._own = list({id(each): each for each in held if rng.is_generator(each)}.values())
        self._stateful = [each for each in self._samplers if hasattr(each, "load_state_dict")]
        self._counting = [each for each in self._samplers if type(getattr(each, "epoch", None)) is int]
        if not all(type(each).__module__.startswith(_TORCHS_OWN) for each in self._samplers):
            self._shared = rng.global_generators()
        else:
            unseeded = any(getattr(each, "generator", True) is None for each in (loader, *self._samplers))
            self._shared = [torch.default_generator] if unseeded else []

    def save(self) -> dict[str, Any]:
        return {
            "own": [rng.get_state(each) for each in self._own],
            "shared": [rng.get_state(each) for each in self._shared],
            "samplers": [copy.deepcopy(each.state_dict()) for each in self._stateful],
            "epochs": [each.epoch for each in self._counting],
        }

    def check(self, saved: dict[str, Any]) -> None:
        if [len(each) for each in saved.values()] != [len(each) for each in self.save().values()]:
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
    def __init__(self) -> None:
        self.progress = LoaderState()
        self._loaded: dict[str, Any] | None = None

    def save(self, loader: data.DataLoader[Any], unordered: bool) -> dict[str, Any]:
        """`unordered`: the batches that were handed out need not be the epoch's first."""
        if self._loaded:
            return copy.deepcopy(self._loaded)
        progress = asdict(self.progress)
        # After an epoch's last batch, a training loop expects to resume with an empty rest. Lightning instead moves on
        # to the next epoch, which an empty one would cost it.
        progress["finished"] |= lightning.saves_after_an_epoch()
        if unordered and not progress["finished"] and 0 < self.progress.handed != _length(loader):
            raise ValueError("With in_order=False, a loader's state can be saved only between epochs.")
        return {"version": _VERSION, "sizes": _sizes(loader), "progress": progress, "now": _Randomness(loader).save()}

    def load(self, loader: data.DataLoader[Any], state: dict[str, Any]) -> None:
        if state.get("version", _VERSION) != _VERSION:
            raise ValueError(
                f"The state has version {state['version']!r}, and this cachecomp reads version {_VERSION}. Upgrade it."
            )
        if state.keys() - {"version"} != {"sizes", "progress", "now"}:
            raise ValueError(f"This is not what a cachecomp.DataLoader's state_dict() gave: it has {list(state)}.")
        if state["sizes"] != _sizes(loader):
            raise ValueError(f"The state was saved with {state['sizes']}, but this loader has {_sizes(loader)}.")
        randomness = _Randomness(loader)
        randomness.check(state["now"])
        randomness.restore_epochs(state["now"])
        self._loaded = copy.deepcopy(state)

    def load_finished(self, loader: data.DataLoader[Any], state: dict[str, Any]) -> None:
        """Loads a state from between two epochs, if it fits. The batch size or the ranks may rightly change there."""
        with contextlib.suppress(ValueError):
            self.load(loader, state)
        if self._loaded:
            self._loaded["progress"]["finished"] = True

    @property
    def resumes_between_epochs(self) -> bool:
        return self._loaded is not None and bool(self._loaded["progress"]["finished"])

    @property
    def resumes_a_later_epoch(self) -> bool:
        """Of persistent workers, which draw their seed only in the first."""
        progress = LoaderState(**self._loaded["progress"]) if self._loaded else LoaderState()
        return progress.epoch + progress.finished > 0

    @contextlib.contextmanager
    def begin(self, loader: data.DataLoader[Any]) -> Iterator[tuple[LoaderState, Callable[[], None]]]:
        """The progress of the epoch that comes now, and what to call before its first index is drawn.

        Within, a resumed epoch finds the generators as it found them the first time.
        """
        randomness, loaded, self._loaded = _Randomness(loader), self._loaded, None
        last = LoaderState(**loaded["progress"]) if loaded else self.progress

        def note_first() -> None:
            progress.first = randomness.save()

        if loaded and not last.finished:
            self.progress = progress = last
            randomness.restore_epochs(last.start)
            randomness.restore(last.start)
            yield last, lambda: randomness.restore(last.first) if last.first else note_first()
            randomness.restore_generators(loaded["now"])
            return
        if loaded:
            randomness.restore(loaded["now"])
        epoch = last.epoch + 1 if loader.persistent_workers else 0
        self.progress = progress = LoaderState(last.seed, epoch, randomness.save(), finished=False)
        yield progress, note_first


def _length(loader: data.DataLoader[Any]) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def _sizes(loader: data.DataLoader[Any]) -> dict[str, int | None]:
    sized: Any = loader.dataset
    return {
        "samples": len(sized) if hasattr(sized, "__len__") else None,
        "batch_size": getattr(loader.batch_sampler, "batch_size", None),
        "replicas": max(getattr(each, "num_replicas", 1) for each in samplers_of(loader)),
    }
