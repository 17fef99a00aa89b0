"""The caches that a command's CACHE argument stands for."""

from pathlib import Path

import cachecomp
from cachecomp.cache import Cache
from cachecomp.store.splits import splits_in


def open_splits(path: str) -> dict[str, Cache]:
    """Open one split, or all in a recipe's output. Returns them by the names of their folders, "train" first."""
    folder = Path(path).expanduser()
    if (roots := splits_in(folder)) == [folder]:
        return {folder.absolute().name: cachecomp.open(path)}  # As given, since Path would spoil a URL.
    return {root.name: cachecomp.open(root) for root in sorted(roots, key=lambda root: root.name != "train")}
