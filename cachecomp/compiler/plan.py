"""The plan of one build: the cut, what has changed since the last build, and the work that follows from it."""

import dataclasses
import functools
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import PIL
import xxhash

from cachecomp.compiler.pipelines import cut_pipelines
from cachecomp.compiler.producer import Producer
from cachecomp.compiler.rowwork import RowWork, Schedule
from cachecomp.errors import CacheError, suggest
from cachecomp.kernels.ops import Ints
from cachecomp.sources.files import pillow_settings
from cachecomp.sources.source import RowSet, Source, digest, digest_of_paths
from cachecomp.steps.pipeline import Pipeline
from cachecomp.store import integrity
from cachecomp.store.location import Location, copy_of
from cachecomp.store.manifest import Compression, Format
from cachecomp.store.output import Output
from cachecomp.store.structure import member_node

OnError = Literal["raise", "skip"]
LIVE_STEPS = "the live steps"
_SKIPPING = "on_error or Pillow's limits"


@dataclass(frozen=True)
class Options:
    transform: Any = None
    format: Format = "npy"
    max_short_side: int | None = None
    on_error: OnError = "raise"
    version: str | int | None = None
    workers: int | None = None
    executor: Executor | None = None
    force: bool = False
    compression: Compression | None = None
    try_live_steps: bool = False  # A recipe's steps have never run before; a dataset's have.

    def __post_init__(self) -> None:
        for name, choices in (("format", get_args(Format)), ("on_error", get_args(OnError))):
            if getattr(self, name) not in choices:
                raise CacheError(f"Unknown {name} {getattr(self, name)!r}. {suggest(getattr(self, name), choices)}")
        if self.compression and (self.compression, self.format) != ("zstd", "zarr"):
            raise CacheError(
                f"The only compression is zstd, with format zarr; not {self.compression} with {self.format}."
            )
        if not isinstance(self.version, str | int | float | None):
            raise CacheError(f"version must be text or a number, not {self.version!r}.")
        for name, least in (("max_short_side", 1), ("workers", 0)):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value >= least):
                raise CacheError(f"{name} must be a whole number from {least}, not {value!r}.")


def working_output(where: Location, options: Options) -> Output:
    """A remote or compressed cache is built in its local copy."""
    return Output(where if isinstance(where, Path) and not options.compression else copy_of(where))


def _cached_steps(pipelines: Sequence[Pipeline]) -> str:
    records = [each.record() for each in pipelines if each.cached or each.max_short_side]
    return digest([(each.members, each.keywords, each.cached, each.max_short_side) for each in records])


def _resampler(pipelines: Sequence[Pipeline]) -> str:
    """Releases of Pillow order the two passes of a resize differently, which changes pixels."""
    resizes = any(each.max_short_side or any(step.name == "Resize" for step in each.cached) for each in pipelines)
    return PIL.__version__.rpartition(".")[0] if resizes else ""


class Plan:
    """Making one reads the source's listing and the previous build. It writes nothing."""

    def __init__(self, source: Source, where: Location, output: Output, options: Options) -> None:
        self.source, self.where, self.output, self.options = source, where, output, options
        self.pipelines = cut_pipelines(source, options.transform, options.max_short_side)
        self.previous = previous = output.current()
        self.damaged = {s.path for s in integrity.damaged(previous, integrity.touched(previous))} if previous else set()
        self._skipping = digest(options.on_error, pillow_settings() if options.on_error == "skip" else None)
        self.work = {name: self._row_work(name, rowset) for name, rowset in source.rowsets.items()}

    def _row_work(self, name: str, rowset: RowSet) -> RowWork:
        options, pipelines, previous = self.options, self.pipelines_of(name), self.previous
        planar = self.source.given == "unknown" and [each.members for each in pipelines if each.takes_pixels]
        method = digest(name, rowset.method, _cached_steps(pipelines), _resampler(pipelines), options.version, planar)
        producer = Producer(name, rowset.load, pipelines, options.on_error == "skip")
        work = RowWork(rowset, producer, method, options.format, self.output.work, previous, self.damaged)
        if not producer.skip:
            work.faults = {}
        elif previous and previous.manifest.identity.get(_SKIPPING) == self._skipping:
            same = name in previous.manifest.made and previous.manifest.made[name].method == method
            work.faults |= {each.key: each.reason for each in previous.manifest.skipped if same and each.field == name}
        work.identify()
        return work

    @property
    def label(self) -> str:
        return Path(self.where).name

    def pipelines_of(self, name: str) -> list[Pipeline]:
        """Those that apply to a row set or a column, with their members counted from there."""
        if self.source.sample == name:
            return self.pipelines
        within = [
            each for each in self.pipelines if each.members and member_node(self.source.sample, each.members[0]) == name
        ]
        return [dataclasses.replace(each, members=()) for each in within]

    @property
    def identity(self) -> dict[str, str]:
        """Until the build has run, it may rest on keys that are not yet known, and then equals no other."""
        identity = self.source.identity | {
            "the cached steps": _cached_steps(self.pipelines),
            "Pillow's version": _resampler(self.pipelines),
            LIVE_STEPS: digest([each.record() for each in self.pipelines]),
            "the format": f"{self.options.format} {self.options.compression or ''}".strip(),
            "the version": digest(self.options.version),
            _SKIPPING: self._skipping,
        }
        if files := [work for work in self.work.values() if work.inventory]:
            identity["the loader"] = digest([work.rowset.method for work in files])
            identity["the files"] = digest([xxhash.xxh3_128_digest(work.keys.tobytes()) for work in files])
            identity["the paths"] = digest([digest_of_paths(work.rowset.items) for work in files])
        return identity

    @functools.cached_property
    def changes(self) -> list[str]:
        """What differs from the previous build, if there is one."""
        if self.previous is None:
            return []
        before, now = self.previous.manifest.identity, self.identity
        return [name for name in now if before.get(name) != now[name]] or [name for name in before if name not in now]

    @property
    def is_current(self) -> bool:
        return self.previous is not None and not self.changes and not self.damaged

    @property
    def wanted(self) -> Ints:
        """The source's rows, without those that are known to be skipped."""
        return np.flatnonzero(~np.any([work.is_faulty for work in self.work.values()], axis=0))

    @functools.cached_property
    def schedules(self) -> dict[str, Schedule]:
        """The first round of work. Rows that turn out to be bad cause a second, which closes their gaps."""
        for work in self.work.values():
            work.measure(self.wanted_or_fail())
        return {name: work.schedule(self.wanted) for name, work in self.work.items()}

    def wanted_or_fail(self) -> Ints:
        if not len(wanted := self.wanted):
            reason = next(fault for work in self.work.values() for fault in work.faults.values())
            raise CacheError(f"Every sample was skipped, so there is nothing to build. The first: {reason}")
        return wanted

    @functools.cached_property
    def estimate(self) -> tuple[int | None, int]:
        """Rows, where they can be told beforehand, and the bytes of the columns."""
        rows, size = self.source.estimate()
        return len(self.wanted) if self.work else rows, size

    def size(self, new_only: bool = False) -> int:
        """Bytes on disk: of the whole cache, or of the shards that have to be written."""
        total = float(self.estimate[1])
        for name, schedule in self.schedules.items():
            rows = sum(map(len, schedule.rows.values())) if new_only else len(self.wanted)
            total += rows * self.work[name].row_bytes
        return round(total)

    def rows_to_make(self, name: str) -> int:
        return sum(len(task.items) - len(task.copies) for task in self.schedules[name].tasks.values())
