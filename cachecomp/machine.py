"""What this process may use of the machine."""

import os
from pathlib import Path


def local_folder() -> Path:
    """Where compiled kernels and local copies of remote caches are kept."""
    if chosen := os.environ.get("CACHECOMP_HOME"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "cachecomp"


def cores() -> int:
    """The cores that affinity and cgroup quotas leave to this process."""
    import loky

    return int(loky.cpu_count())


def local_ranks() -> int:
    """How many training processes share this node, as torchrun tells it."""
    return max(1, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
