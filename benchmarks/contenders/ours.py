"""cachecomp, always at its defaults."""

import itertools

from torch.utils import data

import cachecomp
from benchmarks.contenders.common import Epochs
from benchmarks.workloads import BATCH


def build_settings():
    return [{}]


def preload():
    return cachecomp.build, cachecomp.DataLoader  # Imported on first use.


def build(job, store):
    if not (job.source / "recipe.yaml").exists():
        dataset = job.stored() if job.workload.memory_limit else job.dataset(job.transform())
        cachecomp.build(dataset, store / "cache" / "train")
        return
    recipe = (job.source / "recipe.yaml").read_text()
    for name in ("rows.csv", "tokenizer.json"):
        recipe = recipe.replace(name, str(job.source / name))
    (store / "recipe.yaml").write_text(recipe)
    cachecomp.build(store / "recipe.yaml")


def program(dataset, store):
    return cachecomp.DataLoader(cachecomp.build(dataset, store / "cache" / "train"), BATCH, shuffle=True)


def settings(workload):
    return [{}]


def opened(store):
    return cachecomp.open(store / "cache" / "train")


def loader(job, store):
    dataset = _concatenated(job, store) if job.workload.parts > 1 else opened(store)
    if job.workload.ranks == 1:
        return cachecomp.DataLoader(dataset, BATCH, shuffle=True)
    sampler, epochs = data.DistributedSampler(dataset, job.workload.ranks, rank=0), itertools.count()
    batches = cachecomp.DataLoader(dataset, BATCH, sampler=sampler)

    def epoch():
        sampler.set_epoch(next(epochs))
        return iter(batches)

    return Epochs(epoch)


def _concatenated(job, store):
    """The same rows, from as many maps of the cache as the workload has parts."""
    parts = job.workload.parts
    return data.ConcatDataset(data.Subset(opened(store), range(part, job.rows, parts)) for part in range(parts))
