"""Carrying a loader's own options into the plain torch loader that a framework makes from its attributes."""

import contextvars
import sys
from collections.abc import Callable
from typing import Any

import torch

from cachecomp.loader.postprocess import Postprocess

_delivers_itself = contextvars.ContextVar("delivers_itself", default=False)


class CollateAndDeliver:
    """A `collate_fn` that goes on to apply `dtype`, `memory_format` and `batch_transform`.

    It is what `loader.collate_fn` gives where one of those is set, since Accelerate's `prepare` keeps nothing else
    that sees a batch. Attributes are those of the function within.
    """

    _collate_fn: Callable[[Any], Any]
    _postprocess: Postprocess

    def __init__(self, collate_fn: Callable[[Any], Any], postprocess: Postprocess) -> None:
        vars(self).update(_collate_fn=collate_fn, _postprocess=postprocess)

    def __call__(self, samples: Any) -> Any:
        batch = self._collate_fn(samples)
        if _delivers_itself.get():
            return batch
        if self._postprocess.cast.memory_format == torch.channels_last:
            _refuse_broadcast()
        return self._postprocess(batch, 0)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._collate_fn, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._collate_fn, name, value)

    def __eq__(self, other: object) -> bool:
        return bool(self._collate_fn == unwrapped(other))

    def __hash__(self) -> int:
        return hash(self._collate_fn)


def unwrapped(collate_fn: Any) -> Any:
    """Gives the user's own function back, if this one was read from a loader."""
    return collate_fn._collate_fn if isinstance(collate_fn, CollateAndDeliver) else collate_fn


def without_delivery(function: Callable[..., Any], *args: Any) -> Any:
    """Calls the function so that a CollateAndDeliver within only collates, as our own loader postprocesses."""
    token = _delivers_itself.set(True)
    try:
        return function(*args)
    finally:
        _delivers_itself.reset(token)


def delivers_itself() -> bool:
    """Tells whether this runs inside `without_delivery`."""
    return _delivers_itself.get()


def _refuse_broadcast() -> None:
    """Raises under Accelerate's dispatcher, which sends raw memory to ranks that take it for contiguous."""
    state = sys.modules.get("accelerate.state")
    loader = state.GradientState().active_dataloader if state else None
    if type(loader).__name__ == "DataLoaderDispatcher" and loader.state.num_processes > 1:  # type: ignore[union-attr]
        raise ValueError(
            "memory_format=torch.channels_last cannot be had with Accelerate's dispatch_batches=True, whose broadcast "
            "loses it. Set dispatch_batches=False, or convert the batch in the training loop."
        )
