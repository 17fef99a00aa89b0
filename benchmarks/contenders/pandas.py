"""`read_csv`, then `np.save`."""

import numpy as np
import pandas
import torch

from benchmarks.machine import installed
from benchmarks.workloads import BATCH


def build_settings():
    engines = ["c", "pyarrow"] if installed("pyarrow") else ["c"]
    return [{"engine": engine} for engine in engines]


def build(job, store, engine):
    np.save(store / "rows.npy", pandas.read_csv(job.source / "rows.csv", dtype=np.float32, engine=engine).to_numpy())


def settings(workload):
    return [{}]


def loader(job, store):
    """Only to check what was built."""
    return [(batch,) for batch in torch.from_numpy(np.load(store / "rows.npy")).split(BATCH)]
