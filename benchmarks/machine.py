"""What the benchmarks ask of Linux: its description, memory in use, cold files and memory limits."""

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import re
from pathlib import Path

CORES = len(os.sched_getaffinity(0))
RESULTS = Path(__file__).parent / "results"
_PACKAGES = (
    "cachecomp torch torchvision numpy numba pillow ffcv tensordict litdata turboloader pandas pyarrow tokenizers"
)


class NotRun(Exception):
    """Says what is lacking."""


def installed(package):
    return importlib.util.find_spec(package) is not None


def description():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    processor = model[1] if model else platform.machine()
    return f"{CORES} cores of {processor}, {memory / 2**30:.0f} GiB of memory, Linux; {', '.join(versions)}"


def tree_memory(pid):
    """Bytes of anonymous and shared memory under a process, shared pages counted once. Page cache is left out."""
    total = 0
    with contextlib.suppress(OSError):  # Processes come and go.
        sizes = re.findall(r"Pss_(?:Anon|Shmem): *(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())
        total = 1024 * sum(map(int, sizes))
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                total += sum(map(tree_memory, (thread / "children").read_text().split()))
    return total


def bytes_read():
    """From the disk, by all threads of this process."""
    return int(re.search(r"^read_bytes: (\d+)", Path("/proc/self/io").read_text(), re.MULTILINE)[1])


def _files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def disk_size(folder):
    return sum({(stat := path.stat()).st_ino: stat.st_size for path in _files(folder)}.values())


def flush(folder, evict=False):
    """Write a folder's files out, and with `evict` drop those pages that nobody has mapped from the page cache."""
    for path in _files(folder):
        with path.open("rb") as file:
            os.fdatasync(file)
            if evict:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def memory_limit(size):
    """Yields the file through which a process joins a new cgroup, a child of ours or of $CACHECOMP_BENCH_CGROUP."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    if "memory" in own:
        parent, limit = f"/sys/fs/cgroup/memory{own['memory']}", "memory.limit_in_bytes"
    else:  # Version 2 gives the memory controller only to children of the root, or of a group with no processes.
        parent, limit = f"/sys/fs/cgroup{own.get('', '')}", "memory.max"
    group = Path(os.environ.get("CACHECOMP_BENCH_CGROUP") or parent) / f"cachecomp-bench-{os.getpid()}"
    with contextlib.ExitStack() as stack:
        try:
            group.mkdir()
            stack.callback(group.rmdir)
            with (group / limit).open("r+") as file:
                file.write(str(size))
        except OSError as error:
            raise NotRun(f"may not make a cgroup with a memory limit ({error.strerror})") from None
        yield group / "cgroup.procs"
