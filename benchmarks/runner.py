"""Running a workload: every contender and setting in a fresh process, one after another."""

import compileall
import contextlib
import dataclasses
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks import checks, contenders, machine
from benchmarks.job import Job
from benchmarks.machine import NotRun
from benchmarks.workloads import BASELINE, BATCH, OURS, WORKLOADS, rate

_CHECKOUT = Path(__file__).parent.parent
_LONGEST_TRIAL = 600
_SLOW_SETTING = 0.85  # Of the rate of a peer's best setting.


class Failed(Exception):
    """A contender crashed, or gave the wrong kind of output."""


class Runner:
    """Runs workloads. Each method that a workload's `kind` names measures one contender and returns its record."""

    def __init__(self, sources, scratch, quick, baseline, earlier):
        """`baseline` is None, or a folder that holds another version of the package and nothing else.

        Settings that were slow in the `earlier` results are not tried again.
        """
        self._sources, self._scratch, self._quick = sources, scratch, quick
        self._baseline, self._earlier = baseline, earlier
        self._repeats = 1 if quick else 3
        self._built = {}
        self._warmed_up = set()

    def run(self, name, only):
        """Yield each contender of a workload with its record."""
        workload = WORKLOADS[name]
        chosen = [contender for contender in (OURS, *workload.peers) if not only or contender in only]
        if self._baseline:
            chosen.insert(1, BASELINE)
        for contender in chosen:
            try:
                if missing := contenders.missing(contender):
                    raise NotRun(f"{missing} is not installed")
                if contender in (OURS, BASELINE):
                    self._warm_up(contender, name)
                rows = workload.rows
                if contender == "torch" and workload.fly_rows:
                    rows = workload.fly_rows * math.ceil(machine.CORES / 2)
                job = self._job(name, max(2 * BATCH, rows // 32) if self._quick else rows)
                yield contender, {"rows": job.rows} | getattr(self, workload.kind)(contender, job)
            except NotRun as reason:
                yield contender, {"problem": f"not run: {reason}"}
            except Failed as reason:
                yield contender, {"problem": f"failed: {reason}"}
        # Later workloads share the peers' stores of photos; a cache of ours also holds its live steps.
        for key in [key for key in self._built if key[0] in (OURS, BASELINE) or key[1] != "photos"]:
            shutil.rmtree(self._built.pop(key)[0], ignore_errors=True)

    def load(self, contender, job, **options):
        """Time epochs from a warm page cache, at the contender's best setting, and check its output."""
        store, built = self._store(contender, job)
        options = {"epochs": 2 if self._quick else 3, "seconds": 0 if self._quick else 1.5} | options

        def attempt(setting, best):
            return self._trial("load", contender, job, store, setting, best=best, **options)

        record = _best(self._settings(contender, job), attempt)
        if "summary" not in record:  # A limit of the hardware.
            return {key: value for key, value in record.items() if key != "memory"}
        judged = _judged(job, record.pop("summary"))
        return built | record | judged

    def cold(self, contender, job):
        """Time epochs that begin with an empty page cache, under the workload's memory limit."""
        limit = job.workload.memory_limit
        with machine.memory_limit(limit) if limit else contextlib.nullcontext() as group:
            epochs = 2 if limit or self._quick else 5
            longest = 5 if contender == "memmap" else 12  # Our bytes are judged, and a cut-off epoch overstates them.
            record = self.load(contender, job, cold=True, epochs=epochs, seconds=0, longest=longest, group=group)
        if record["read_ratio"] < 0.9:
            raise NotRun("the files stayed in memory; put --work on a disk")
        return record

    def build(self, contender, job):
        """Time builds at the contender's best setting, and check what they stored."""

        def attempt(setting, best=None):
            record = self._trial("build", contender, job, self._empty("build"), setting)
            return record | {"rows": job.rows, "seconds": [record["seconds"]]}

        module = contenders.module(contender)
        record = _best(module.build_settings(), attempt)
        record["seconds"] += [attempt(record["setting"])["seconds"][0] for _ in range(self._repeats - 1)]
        return record | self._read_back(contender, job, self._scratch / "build")

    def growth(self, contender, job):
        """Measure a build's peak memory, at the full size and at a tenth of it."""
        setting = contenders.module(contender).build_settings()[0]
        small, large = (
            self._trial("build", contender, each, self._empty("build"), setting)
            for each in (self._job(job.name, job.rows // 10), job)
        )
        disk = machine.disk_size(self._scratch / "build")
        self._empty("build")
        return large | {"seconds": [large["seconds"]], "memory_at_a_tenth": small["memory"], "disk": disk}

    def rebuild(self, contender, job):
        """Time builds that find nothing changed."""
        store, built = self._store(contender, job)
        trials = [self._trial("build", contender, job, store) for _ in range(self._repeats)]
        seconds = [trial["seconds"] for trial in trials]
        return built | trials[0] | {"seconds": seconds} | self._read_back(contender, job, store)

    def program(self, contender, job, is_again=False):
        """Time whole programs at the contender's best setting, each in a new process and with no cache yet."""

        def attempt(setting, best=None):
            store = self._scratch / "program" if is_again else self._empty("program")
            return self._trial("program", contender, job, store, setting)

        self._empty("program")
        attempt(self._settings(contender, job)[0])  # Compiles the kernels, and leaves a cache.
        record = _best(self._settings(contender, job), attempt)
        others = [attempt(record["setting"]) for _ in range(2 * self._repeats - 2)]
        record["with_imports"] = median(trial["with_imports"] for trial in (record, *others))
        record["seconds"] += [trial["seconds"][0] for trial in others]
        judged = _judged(job, record.pop("summary"))
        return record | judged

    def program_again(self, contender, job):
        """Time whole programs that find the cache of an earlier run."""
        return self.program(contender, job, is_again=True)

    def startup(self, contender, job):
        """Time a new process up to its first batch, and `cachecomp --help`."""
        compileall.compile_dir(self._folders(contender)[0] / OURS, quiet=2)  # As installing it does.
        store, built = self._store(contender, job)
        # Fresh memory costs up to twice as much from one process to the next, so a median needs more of them.
        trials = [self._trial("load", contender, job, store) for _ in range(self._repeats**2)]
        help_seconds = []
        for _ in range(5):
            started = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", OURS, "--help"], cwd=self._folders(contender)[0], capture_output=True, check=True
            )
            help_seconds.append(time.perf_counter() - started)
        times = {"seconds": [trial["first_batch"] for trial in trials], "help_seconds": help_seconds}
        return built | times | {"memory": trials[0]["memory"]} | _judged(job, trials[0]["summary"])

    def _warm_up(self, contender, name):
        """Compile a pipeline's kernels, which a user pays for once on a machine and not in each process."""
        workload = WORKLOADS[name]
        key = contender, workload.data, repr(workload.stored + workload.live), workload.parts, workload.memory_limit
        if key not in self._warmed_up:
            self._trial("warm_up", contender, self._job(name, BATCH), self._empty("warm-up"))
            self._warmed_up.add(key)

    def _settings(self, contender, job):
        """The loader settings to try. Cold reads try all, since one thread's rate is a figure of its own."""
        settings = contenders.module(contender).settings(job.workload)
        earlier = self._earlier.get(job.name, {}).get(contender, {})
        if job.workload.kind == "cold" or "tried" not in earlier:
            return settings
        best = max(speed for _, speed in earlier["tried"])
        slow = [setting for setting, speed in earlier["tried"] if speed < _SLOW_SETTING * best]
        return [setting for setting in settings if setting not in slow] or settings

    def _folders(self, contender):
        """Where its processes find cachecomp, and then the benchmarks."""
        return [self._baseline, _CHECKOUT] if contender == BASELINE else [_CHECKOUT]

    def _job(self, name, rows):
        return self._sources.provide(Job(name, rows, self._sources.folder))

    def _empty(self, name):
        shutil.rmtree(self._scratch / name, ignore_errors=True)
        return self._scratch / name

    def _store(self, contender, job):
        """Build a contender's copy of the data unless it exists. Returns its folder, and what it cost."""
        builder = getattr(contenders.module(contender), "BUILDER", contender)
        if not hasattr(module := contenders.module(builder), "build"):
            return self._scratch, {}
        key = builder, job.workload.data, job.rows, repr(job.workload.stored)
        if key not in self._built:
            store = self._empty(f"{builder}-{job.name}")
            seconds = self._trial("build", builder, job, store, module.build_settings()[0])["seconds"]
            machine.flush(store, evict=bool(job.workload.memory_limit))  # So that no write-back runs beside a trial.
            self._built[key] = store, {"build_seconds": seconds, "disk": machine.disk_size(store)}
        return self._built[key]

    def _read_back(self, contender, job, store):
        setting = contenders.module(contender).settings(job.workload)[0]
        summary = self._trial("load", contender, job, store, setting)["summary"]
        record = {"disk": machine.disk_size(store)} | _judged(job, summary)
        shutil.rmtree(store)
        return record

    def _trial(self, action, contender, job, store, setting=None, group=None, **options):
        """Run trial.py in a new process. Returns its answer, with its peak memory."""
        request = {"action": action, "contender": contender, "job": dataclasses.astuple(job), "store": store}
        request = json.dumps(request | {"setting": setting or {}} | options, default=str)
        answer, log = self._scratch / "answer.json", self._scratch / "log"
        folders = self._folders(contender)
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.trial", request, answer],
                cwd=folders[0],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))},
                stdout=output,
                stderr=output,
                process_group=0,
                preexec_fn=group and (lambda: group.write_text(str(os.getpid()))),
            )
        memory = _watch(process)
        if process.returncode:
            print(log.read_text(errors="replace")[-3000:], file=sys.stderr)
            raise Failed(f"{action} ended with status {process.returncode}")
        return json.loads(answer.read_text()) | {"memory": memory}


def _watch(process):
    """Waits for a process, ends what it leaves behind, and gives the peak memory of its tree."""
    peak, deadline = 0, time.perf_counter() + _LONGEST_TRIAL
    try:
        while process.poll() is None and (started := time.perf_counter()) < deadline:
            busy = time.thread_time()
            peak = max(peak, machine.tree_memory(process.pid))
            pause = 50 * (time.thread_time() - busy)  # Looking takes 2% of a core.
            time.sleep(min(max(0, started + pause - time.perf_counter()) + 0.01, 1))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return peak


def _best(settings, attempt):
    """The record of the fastest setting, with the rates of all."""
    records = []
    for setting in settings:
        records.append(attempt(setting, max(map(rate, records), default=0)) | {"setting": setting})
    return max(records, key=rate) | {"tried": [(record["setting"], rate(record)) for record in records]}


def _judged(job, summary):
    """Compare a trial's output with the oracle's, and return the record's entries for that."""
    try:
        check = checks.verdict(job, summary)
    except ValueError as error:
        raise Failed(str(error)) from None
    return {"check": check, "layout": summary["layout"], "classes_per_batch": summary["classes_per_batch"]}
