"""A Lightning callback that tells cachecomp's loaders what they need to resume exactly.

Lightning saves a loader's state after an epoch's last batch without saying that the epoch is over, and it does not load
the states of a checkpoint from the end of an epoch. It adds this callback to every Trainer, through an entry point. So
this module stands outside the package and imports none of it, and the callback stores nothing in checkpoints.
"""

import functools
import importlib
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Resumed(NamedTuple):
    """A loader's part of the checkpoint that Lightning is resuming."""

    state: dict[str, Any]  # Empty where the checkpoint was written with other loaders.
    epoch_ended: bool


@dataclass
class _Resuming:
    """What a Trainer has read from a checkpoint, until it trains."""

    package: str
    states: list[dict[str, Any]]
    epoch_ended: bool
    served: list[Any] = field(default_factory=list)


_resuming: weakref.WeakKeyDictionary[Any, _Resuming] = weakref.WeakKeyDictionary()  # By Trainer.
_ended: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # Loaders, by `id`.


def begin_epoch(loader: Any) -> Resumed | None:
    """Notes that the loader begins an epoch, and gives its saved state if a Trainer is resuming with it."""
    _ended.pop(id(loader), None)
    for trainer, resuming in list(_resuming.items()):
        loaders = _stateful_loaders(resuming.package, trainer)
        places = [place for place, other in enumerate(loaders) if other is loader]
        if places and not any(other is loader for other in resuming.served):
            resuming.served.append(loader)
            state = resuming.states[places[0]] if len(resuming.states) == len(loaders) else {}
            return Resumed(state, resuming.epoch_ended)
    return None


def has_ended_epoch(loader: Any) -> bool:
    """Tells whether a Trainer has taken the last batch that it will take of the loader's epoch."""
    return id(loader) in _ended


def _stateful_loaders(package: str, trainer: Any) -> list[Any]:
    """Lists the training loaders that have a state in checkpoints, in the order of those."""
    loaders = trainer.train_dataloader
    if loaders is None:
        return []
    flattened = importlib.import_module(f"{package}.utilities").CombinedLoader(loaders).flattened
    return [loader for loader in flattened if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")]


class _Hooks:
    """The callback's hooks. Each of Lightning's two packages has a base class of its own to join them with."""

    package: str

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        loop = checkpoint.get("loops", {}).get("fit_loop", {})
        if trainer.state.fn != "fit" or "epoch_progress" not in loop:
            return
        epochs = loop["epoch_progress"]["current"]
        # With `max_steps`, Lightning goes on within an epoch that it had to cut short.
        between_epochs = epochs["ready"] == epochs["processed"] and trainer.max_steps == -1
        states = loop.get("state_dict", {}).get("combined_loader", [])
        _resuming[trainer] = _Resuming(self.package, states, between_epochs)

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
        if not trainer.is_last_batch:  # `limit_train_batches` may decide it.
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
