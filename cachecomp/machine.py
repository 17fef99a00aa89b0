"""What this process may use of the machine."""

import contextlib
import os
import sys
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


def memory_room(root: Path = Path("/")) -> int:
    """The bytes that this process could still take from the machine and its cgroups. The page cache counts as free."""
    rooms = [sys.maxsize]
    with contextlib.suppress(OSError, KeyError):
        rooms.append(_numbers(root / "proc/meminfo")["MemAvailable:"] * 1024)
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers == "" or "memory" in controllers.split(","):
                # A parent's limit binds too, and in a container only the top folder may be there.
                top, own = root / "sys/fs/cgroup" / controllers, Path(group.lstrip("/"))
                rooms += [_group_room(top / path, v1=bool(controllers)) for path in (own, *own.parents)]
    return max(0, min(rooms))


def _group_room(folder: Path, v1: bool) -> int:
    """The bytes left under one cgroup's memory limit, in version 1's file names or version 2's."""
    limit, usage, total = ("limit_in_bytes", "usage_in_bytes", "total_") if v1 else ("max", "current", "")
    try:
        room = int((folder / f"memory.{limit}").read_text())
    except (OSError, ValueError):  # No such group here, or "max".
        return sys.maxsize
    with contextlib.suppress(OSError, KeyError):  # Some sandboxes show the limit alone.
        room -= int((folder / f"memory.{usage}").read_text())
        stat = _numbers(folder / "memory.stat")
        room += stat[f"{total}active_file"] + stat[f"{total}inactive_file"]
    return room


def _numbers(path: Path) -> dict[str, int]:
    """Read a file of lines such as "name 123"."""
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
