"""What a loader must know of Lightning's fit loop to resume exactly, and what Lightning does not tell it.

Its calls to `state_dict` are those of a plain loop, which resumes otherwise, and it never calls `load_state_dict` for
a checkpoint from the end of an epoch. So the loop is looked up on the call stack, here and nowhere else.
"""

import sys
import traceback
from typing import Any


def _fit_loop(method: str) -> Any:
    """Lightning's fit loop, if this call comes from that method of it."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_qualname == f"_FitLoop.{method}":
            return frame.f_locals["self"]
    return None


def saves_after_an_epoch() -> bool:
    """Whether Lightning is saving a checkpoint after its epoch's last batch, which `limit_train_batches` may decide."""
    loop = _fit_loop("on_save_checkpoint")
    return loop is not None and bool(loop.epoch_loop.batch_progress.is_last_batch)


def withheld_state(loader: Any) -> dict[str, Any] | None:
    """The loader's state in the end-of-epoch checkpoint that Lightning is resuming, if it is.

    It is empty where the checkpoint was written with other loaders.
    """
    loop = _fit_loop("setup_data")
    if loop is None or not loop.is_resuming or loop.restarting:
        return None
    stateful = [each for each in loop._combined_loader.flattened if hasattr(each, "load_state_dict")]
    states = loop._combined_loader_states_to_load
    if len(states) != len(stateful):
        return {}
    return next((state for each, state in zip(stateful, states, strict=True) if each is loader), {})
