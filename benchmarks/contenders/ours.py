"""cachecomp, always at its defaults."""

import cachecomp
from benchmarks.workloads import BATCH


def build_settings():
    return [{}]


def preload():
    return cachecomp.build  # Imported on first use.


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


def settings(workload):
    return [{}]


def opened(store):
    return cachecomp.open(store / "cache" / "train")


def loader(job, store):
    return cachecomp.DataLoader(opened(store), BATCH, shuffle=True)
