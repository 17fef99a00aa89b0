"""cachecomp with its sampler for slow disks."""

import cachecomp
from benchmarks.contenders.ours import opened, settings
from benchmarks.workloads import BATCH, OURS

__all__ = ["BUILDER", "loader", "settings"]
BUILDER = OURS


def loader(job, store):
    cache = opened(store)
    return cachecomp.DataLoader(cache, BATCH, sampler=cachecomp.BlockShuffleSampler(cache))
