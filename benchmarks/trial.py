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
from benchmarks.workloads import PROGRAM_EPOCHS

_HOPELESS = 0.75  # A setting below this share of the best one's rate gets no further epochs.
_FIRST_EPOCHS = 3  # Each after opening the store anew; slow contenders get fewer.


def build(contender, job, store, setting):
    importlib.import_module("torchvision")
    module = contenders.module(contender)
    getattr(module, "preload", lambda: None)()
    store.mkdir(parents=True, exist_ok=True)
    started = time.perf_counter()
    module.build(job, store, **setting)
    return {"seconds": time.perf_counter() - started}


def program(contender, job, store, setting):
    """Time all that a training script would do from having its dataset on; then run an epoch that is checked."""
    dataset, before_imports = job.dataset(), time.perf_counter()
    module = contenders.module(contender)
    getattr(module, "preload", lambda: None)()
    started = time.perf_counter()
    loader = module.program(dataset, store, **setting)
    for _ in range(PROGRAM_EPOCHS):
        _epoch(loader, job.rows, None)
    ended = time.perf_counter()
    times = {"seconds": [ended - started], "with_imports": ended - before_imports}
    return times | {"rows": job.rows * PROGRAM_EPOCHS, "summary": _checked(loader, job, ended, None)["summary"]}


def warm_up(contender, job, store, setting):
    build(contender, job, store, setting)
    return load(contender, job, store, setting)


def load(contender, job, store, setting, epochs=0, seconds=0, best=0, cold=False, longest=None):
    """Time at least `epochs` epochs, for at least `seconds`, beside the first ones; then run one that is checked."""
    started = time.perf_counter()
    module = contenders.module(contender)
    is_limit, rows = getattr(module, "IS_LIMIT", False), job.rows // job.workload.ranks

    def opened():
        gc.collect()  # Unmaps the files of a loader that has been dropped. Mapped pages cannot be evicted.
        if cold:
            machine.flush(store, evict=True)
        return module.loader(job, store, **setting)

    loader, answer = module.loader(job, store, **setting), {"rows": rows}
    if cold or not epochs:
        answer |= {} if is_limit else _checked(loader, job, started, longest)
    else:
        answer |= _first_of_process(loader, started)
    times, ratios, until = [], [], time.perf_counter() + seconds
    while len(times) < epochs or time.perf_counter() < until:
        if cold:
            del loader
            loader = opened()
        read = machine.bytes_read()
        took, share = _epoch(loader, rows, longest)
        times.append(took / share)
        if cold:
            ratios.append((machine.bytes_read() - read) / (machine.disk_size(store) * share))
            answer |= {"cut_off": share < 1, "read_ratio": median(ratios)}
        if rows / min(times) < _HOPELESS * best:
            return answer | {"seconds": times}
    if is_limit:
        return {key: answer[key] for key in answer.keys() & {"rows", "read_ratio"}} | {"seconds": times}
    if epochs and not cold and rows / median(times) > best:  # Only the best setting's are reported.
        firsts = []
        while len(firsts) < _FIRST_EPOCHS and sum(firsts) < seconds + 0.1:
            del loader
            loader = opened()
            firsts.append(_epoch(loader, rows, None)[0])
        answer |= {"first_epoch": median(firsts), "summary": _checked(loader, job, started, None)["summary"]}
    return answer | {"seconds": times}


def _first_of_process(loader, started):
    """The times from `started` to the first batch and to the last, with the imports and the start-up that they need."""
    times = [time.perf_counter() - started for _ in loader]
    return {"first_batch": times[0], "last_batch": times[-1]}


def _checked(loader, job, started, longest):
    """Run one epoch, and summarise its batches for checks.py."""
    summary, first, whole = Summary(job.workload.is_random), None, job.workload.ranks == 1
    for batch in loader:
        first = first or time.perf_counter() - started
        summary.add(batch)
        if longest and time.perf_counter() > started + first + longest / 4:
            whole = False
            break
    return {"first_batch": first, "summary": summary.result(whole)}


def _epoch(loader, rows, longest):
    """Time one epoch. Returns the seconds, and the share of it that was run before `longest`."""
    seen, started = 0, time.perf_counter()
    for batch in loader:
        seen += batch[-1].shape[0]
        if longest and time.perf_counter() > started + longest:
            break
    return time.perf_counter() - started, seen / rows


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    name, rows, sources = request.pop("job")
    action = {"build": build, "warm_up": warm_up, "load": load, "program": program}[request.pop("action")]
    result = action(job=Job(name, rows, Path(sources)), store=Path(request.pop("store")), **request)
    Path(sys.argv[2]).write_text(json.dumps(result))
