"""The caches that a command's CACHE argument stands for."""

from pathlib import Path

from cachecomp.cache import Cache
from cachecomp.cache import open as open_cache
from cachecomp.store.splits import splits_in


def open_splits(path: str) -> dict[str, Cache]:
    """Open one split, or all in a recipe's output. Returns them by the names of their folders, "train" first."""
    folder = Path(path).expanduser()
    if (roots := splits_in(folder)) == [folder]:
        return {folder.absolute().name: open_cache(path)}  # As given, since Path would spoil a URL.
    return {root.name: open_cache(root) for root in sorted(roots, key=lambda root: root.name != "train")}
