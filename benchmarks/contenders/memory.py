"""No loader, but the memory's limit: all cores copy as many bytes as an epoch has, or only fill them if it converts."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.contenders.common import Epochs
from benchmarks.machine import CORES
from benchmarks.workloads import BATCH

IS_LIMIT = True


def settings(workload):
    return [{"threads": CORES}]


def loader(job, store, threads):
    size = BATCH * job.dataset(job.transform())[0][0].nbytes
    batches = job.rows // BATCH
    sources = None if job.workload.normalises else np.ones((batches, size), np.uint8)
    targets = np.ones((2 * threads, size), np.uint8)

    def write(number):
        target = targets[number % len(targets)].ctypes.data
        if sources is None:
            ctypes.memset(target, 0, size)
        else:
            ctypes.memmove(target, sources[number].ctypes.data, size)
        return [np.empty(BATCH)]

    def epoch():
        with ThreadPoolExecutor(threads) as pool:
            yield from pool.map(write, range(batches))

    return Epochs(epoch)
