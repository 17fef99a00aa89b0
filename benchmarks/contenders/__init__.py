"""One module for each way of loading. A module has:

- `settings(workload)`: the keyword arguments worth trying, the likeliest winner first;
- `loader(job, store, **setting)`: something that gives a shuffled epoch each time it is iterated, the label last;
- if it keeps a copy of the data, `build_settings()` and `build(job, store, **setting)`;
- for the workloads that are whole programs, `program(dataset, store, **setting)`, which gives a loader too;
- `IS_LIMIT`, if it only shows what the hardware can do, and has no output to check.
"""

import importlib
import os

from benchmarks.machine import installed

os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", AWS_EC2_METADATA_DISABLED="true")

# Name: its module, the package that it needs, and what the report calls it.
CONTENDERS = {
    "cachecomp": ("ours", "cachecomp", "cachecomp"),
    "baseline": ("ours", "cachecomp", "cachecomp, baseline"),
    "blocks": ("blocks", "cachecomp", "cachecomp, block shuffle"),
    "torch": ("on_the_fly", "torch", "torch on the fly"),
    "memmap": ("memmap", "numpy", "numpy memmap"),
    "tuned": ("tuned", "torch", "memmap, reused buffer"),
    "ffcv": ("ffcv", "ffcv", "FFCV"),
    "tensordict": ("tensordict", "tensordict", "tensordict"),
    "litdata": ("litdata", "litdata", "LitData"),
    "turboloader": ("turboloader", "turboloader", "TurboLoader"),
    "pandas": ("pandas", "pandas", "pandas"),
    "loop": ("loop", "torch", "hand-written loop"),
    "memory": ("memory", "numpy", "the memory's limit"),
    "disk": ("disk", "numpy", "the disk's limit"),
}


def module(name):
    return importlib.import_module(f"{__name__}.{CONTENDERS[name][0]}")


def missing(name):
    package = CONTENDERS[name][1]
    return None if installed(package) else package


def title(name):
    return CONTENDERS[name][2]
