"""cachecomp runs a dataset through its transforms once, and feeds training from the memory-mapped result."""

import gc
import importlib
from typing import TYPE_CHECKING, Any

from cachecomp.errors import CacheError

if TYPE_CHECKING:
    from cachecomp.cache import Cache, open
    from cachecomp.compiler.api import build
    from cachecomp.loader.dataloader import DataLoader
    from cachecomp.loader.samplers import BlockShuffleSampler
    from cachecomp.steps.adapters.user import cached

__all__ = ["BlockShuffleSampler", "Cache", "CacheError", "DataLoader", "build", "cached", "open"]

# Imported on first use, so that the command line and build workers start without torch.
_MODULES = {
    "BlockShuffleSampler": "loader.samplers",
    "Cache": "cache",
    "DataLoader": "loader.dataloader",
    "build": "compiler.api",
    "cached": "steps.adapters.user",
    "open": "cache",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'cachecomp' has no attribute {name!r}")
        # Importing makes many objects and no garbage. They would set off a full collection, which takes as long again.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            globals()[name] = getattr(importlib.import_module(f"cachecomp.{_MODULES[name]}"), name)
        finally:
            if not gc.get_freeze_count():  # Makes them all old at once, or that collection would only come later.
                gc.freeze()
                gc.unfreeze()
            if was_collecting:
                gc.enable()
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
