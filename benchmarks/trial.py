"""One contender at one setting, in a process of its own: `python -m benchmarks.trial REQUEST ANSWER_FILE`."""

import gc
import importlib
import json
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks import contenders, machine
from benchmarks.checks import Summary
from benchmarks.job import Job  # Imports torch, which no clock below counts.

_HOPELESS = 0.75  # A setting below this share of the best one's rate gets no further epochs.


def build(contender, job, store, setting):
    importlib.import_module("torchvision")
    module = contenders.module(contender)
    getattr(module, "preload", lambda: None)()
    store.mkdir(parents=True, exist_ok=True)
    started = time.perf_counter()
    module.build(job, store, **setting)
    return {"seconds": time.perf_counter() - started}


def warm_up(contender, job, store, setting):
    build(contender, job, store, setting)
    return load(contender, job, store, setting)


def load(contender, job, store, setting, epochs=0, seconds=0, best=0, cold=False, longest=None):
    """A first epoch that is checked, then at least `epochs` timed ones, for at least `seconds`."""
    started = time.perf_counter()
    make = contenders.module(contender).loader
    loader, summary, answer, whole = make(job, store, **setting), Summary(job.workload.is_random), {}, True
    for batch in loader:
        answer.setdefault("first_batch", time.perf_counter() - started)
        summary.add(batch)
        if longest and time.perf_counter() > started + answer["first_batch"] + longest / 4:
            whole = False
            break
    del batch
    times, ratios, until = [], [], time.perf_counter() + seconds
    while len(times) < epochs or time.perf_counter() < until:
        if cold:
            del loader  # Mapped pages cannot be evicted.
            gc.collect()
            machine.flush(store, evict=True)
            loader = make(job, store, **setting)
        read = machine.bytes_read()
        took, share = _epoch(loader, job.rows, longest)
        times.append(took / share)
        if cold:
            ratios.append((machine.bytes_read() - read) / (machine.disk_size(store) * share))
            answer["cut_off"] = share < 1
        if job.rows / min(times) < _HOPELESS * best:
            break
    answer |= {"seconds": times, "summary": summary.result(whole)}
    return answer | ({"read_ratio": median(ratios)} if cold else {})


def _epoch(loader, rows, longest):
    """Its time, and the share of it that was run. Every contender's consumer only counts the samples."""
    seen, started = 0, time.perf_counter()
    for batch in loader:
        seen += batch[-1].shape[0]
        if longest and time.perf_counter() > started + longest:
            break
    return time.perf_counter() - started, seen / rows


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    name, rows, sources = request.pop("job")
    action = {"build": build, "warm_up": warm_up, "load": load}[request.pop("action")]
    result = action(job=Job(name, rows, Path(sources)), store=Path(request.pop("store")), **request)
    Path(sys.argv[2]).write_text(json.dumps(result))
