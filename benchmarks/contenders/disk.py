"""No loader, but the disk's limit: several threads read the cache's files in large blocks, past the page cache."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.contenders.common import Epochs
from benchmarks.workloads import OURS

BUILDER = OURS
IS_LIMIT = True
_BLOCK = 4 << 20


def settings(workload):
    return [{"threads": 8}, {"threads": 2}]


def loader(job, store, threads):
    blocks = [(path, start) for path in store.rglob("*.npy") for start in range(0, path.stat().st_size, _BLOCK)]

    def read(share):
        buffer = mmap.mmap(-1, _BLOCK)  # O_DIRECT needs whole pages.
        for path, start in share:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
            os.preadv(descriptor, [buffer], start)
            os.close(descriptor)

    def epoch():
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(read, (blocks[thread::threads] for thread in range(threads))))
        yield [np.empty(job.rows)]

    return Epochs(epoch)
