"""A Lightning callback that tells cachecomp's loaders what they need to resume exactly.

Lightning saves a loader's state after an epoch's last batch without saying that the epoch is over, and it does not load
the states of a checkpoint from the end of an epoch. As it resumes, it also starts fewer iterators than it would have,
each of which draws a seed from the generator that shuffles.

Lightning adds this callback to every Trainer, through an entry point. So the module stands outside the package and
imports none of it, and the callback stores nothing in checkpoints.
"""

import functools
import importlib
import sys
import weakref
from typing import Any, NamedTuple


class Resumed(NamedTuple):
    """A loader's part of the checkpoint that Lightning is resuming."""

    state: dict[str, Any]  # Empty where the checkpoint was written with other loaders.
    epoch_ended: bool
    restore_now: bool  # The generators will be drawn from before the next epoch, as they were after the checkpoint.
    starts_twice: bool  # Lightning would have reloaded its loaders, and then drops the first iterator of each.


class _Resuming:
    """What a Trainer has read from a checkpoint, until it trains."""

    def __init__(self, package: str, trainer: Any, loop: dict[str, Any]) -> None:
        self.package = package
        self.served: dict[int, Any] = {}  # The loader that first took each state.
        self._states = loop.get("state_dict", {}).get("combined_loader", [])
        batches = loop["epoch_loop.batch_progress"]
        self._has_validated = loop["epoch_loop.val_loop.batch_progress"]["total"]["ready"] > 0
        epochs = loop["epoch_progress"]["current"]
        self._epochs_begun = epochs["ready"]
        # With `max_steps`, Lightning goes on within an epoch that it had to cut short.
        between_epochs = epochs["ready"] == epochs["processed"] and trainer.max_steps == -1
        self._epoch_ended = between_epochs or batches["is_last_batch"]
        self._before_validation = batches["is_last_batch"] and _precedes_validation(trainer, epochs["ready"], batches)
        every = trainer.reload_dataloaders_every_n_epochs
        self._reloads = bool(every) and self._epoch_ended and self._epochs_begun % every == 0

    def serve(self, loader: Any, place: int, count: int) -> Resumed | None:
        """Gives a loader the state at its place among `count`. A reloaded one gets what it shares with the first."""
        if place in self.served:
            if self._reloads:
                return Resumed({}, True, False, True)
            if self.served[place] is loader:
                return None
        self.served.setdefault(place, loader)
        state = self._states[place] if len(self._states) == count else {}
        return Resumed(state, self._epoch_ended, self._reloads or self._before_validation, self._reloads)

    def start_validation_loaders(self, trainer: Any) -> None:
        """Starts the validation loaders where an uninterrupted run had, so that they draw their seeds as they did."""
        import torch

        every = trainer.check_val_every_n_epoch or 1
        if trainer.val_dataloaders is None:
            trainer.validating = True
            trainer.fit_loop.epoch_loop.val_loop.setup_data()
            trainer.training = True
        has_validated = self._has_validated or trainer.num_sanity_val_steps or self._epochs_begun > every
        for loader in _flattened(self.package, trainer.val_dataloaders):
            if has_validated and getattr(loader, "persistent_workers", False):  # It drew its only seed long ago.
                with torch.random.fork_rng(devices=[]):
                    iter(loader)
            if self._before_validation and every > 1:  # Lightning does this only if the next epoch validates too.
                iter(loader)


def _precedes_validation(trainer: Any, epochs_begun: int, batches: dict[str, Any]) -> bool:
    """Tells whether a checkpoint from an epoch's last batch was written just before a validation."""
    if batches["total"]["completed"] == batches["total"]["processed"]:
        return False
    every, interval, length = trainer.check_val_every_n_epoch, trainer.val_check_interval, batches["current"]["ready"]
    if every is None:
        return isinstance(interval, int) and batches["total"]["ready"] % interval == 0
    if isinstance(interval, float):
        interval = max(1, int(length * interval))
    return isinstance(interval, int) and epochs_begun % every == 0 and length % interval == 0


_resuming: weakref.WeakKeyDictionary[Any, _Resuming] = weakref.WeakKeyDictionary()  # By Trainer.
_ended: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # Loaders, by `id`.


def begin_epoch(loader: Any) -> Resumed | None:
    """Notes that the loader begins an epoch, and gives its saved state if a Trainer is resuming with it."""
    _ended.pop(id(loader), None)
    for trainer, resuming in list(_resuming.items()):
        loaders = _stateful_loaders(resuming.package, trainer)
        for place, other in enumerate(loaders):
            if other is loader:
                return resuming.serve(loader, place, len(loaders))
    return None


def has_ended_epoch(loader: Any) -> bool:
    """Tells whether a Trainer has taken the last batch that it will take of the loader's epoch."""
    return id(loader) in _ended


def _flattened(package: str, loaders: Any) -> list[Any]:
    """Lists the loaders in what a `*_dataloader` hook gave, in Lightning's order."""
    if loaders is None:
        return []
    return list(importlib.import_module(f"{package}.utilities").CombinedLoader(loaders).flattened)


def _stateful_loaders(package: str, trainer: Any) -> list[Any]:
    """Lists the training loaders that have a state in checkpoints, in the order of those."""
    flattened = _flattened(package, trainer.train_dataloader)
    return [loader for loader in flattened if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")]


class _Hooks:
    """The callback's hooks. Each of Lightning's two packages has a base class of its own to join them with."""

    package: str

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        loop = checkpoint.get("loops", {}).get("fit_loop", {})
        if trainer.state.fn == "fit" and "epoch_loop.val_loop.batch_progress" in loop:
            _resuming[trainer] = _Resuming(self.package, trainer, loop)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if trainer in _resuming and _resuming[trainer].served and trainer.enable_validation:
            _resuming[trainer].start_validation_loaders(trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        _resuming.pop(trainer, None)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        _resuming.pop(trainer, None)
        self._note_last_batch(trainer)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._note_last_batch(trainer)  # A `training_step` that takes the iterator knows only now.

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        _resuming.pop(trainer, None)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        _resuming.pop(trainer, None)

    def _note_last_batch(self, trainer: Any) -> None:
        # `limit_train_batches` may decide which batch is the last.
        if not trainer.is_last_batch or "cachecomp.loader" not in sys.modules:
            return
        from torch.utils.data import DataLoader

        for loader in _stateful_loaders(self.package, trainer):
            if isinstance(loader, DataLoader):
                _ended[id(loader)] = loader

    def __reduce__(self) -> tuple[Any, ...]:
        return _callback, (self.package,)


@functools.cache
def _callback_class(package: str) -> type:
    return type("ResumeCachecompLoaders", (_Hooks, importlib.import_module(package).Callback), {"package": package})


def _callback(package: str) -> Any:
    return _callback_class(package)()


def for_lightning() -> Any:
    """Makes the callback for the package `lightning`."""
    return _callback("lightning.pytorch")


def for_pytorch_lightning() -> Any:
    """Makes the callback for the package `pytorch_lightning`."""
    return _callback("pytorch_lightning")
