"""The plan of one build: the cut, what has changed since the last build, and the work that follows from it."""

import dataclasses
import functools
import json
import os
import uuid
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import PIL
import xxhash

from cachecomp.compiler import reuse, spot_check
from cachecomp.compiler.dependencies import DEPENDENCIES, Dependency, changed, stored_in
from cachecomp.compiler.encode import SampleEncoder
from cachecomp.compiler.pipelines import cut_pipelines
from cachecomp.compiler.recorder import Recorder
from cachecomp.compiler.rowwork import FieldBuildPlan, Schedule
from cachecomp.compiler.task import ShardGroup
from cachecomp.compiler.toolchain import is_as_lenient, toolchain_of
from cachecomp.errors import CacheError, suggest
from cachecomp.kernels.ops import Ints
from cachecomp.sources.source import UNVOUCHED, IndexedSource, Source, digest, digest_of_paths
from cachecomp.steps.pipeline import Pipeline
from cachecomp.store import integrity
from cachecomp.store.location import Location, copy_of
from cachecomp.store.manifest import FORMAT_VERSION, Compression, Format
from cachecomp.store.output import Output
from cachecomp.store.structure import member_node

OnError = Literal["raise", "skip"]
LIVE_STEPS = "live_steps"
_VERSION_1_KEYS = {
    "Pillow's version": "resampler",
    "on_error or Pillow's limits": "skipping",
    **{f"the {key.replace('_', ' ')}": key for key in ("cached_steps", "live_steps", "format", "version", "loader")},
    **{f"the {key}": key for key in ("files", "paths", "labels", "classes", "dataset", "tensors")},
}
_TO_TENSOR = ("ToTensor", "PILToTensor", "ToImage")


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


def _shows_image_info(pipelines: Sequence[Pipeline]) -> bool:
    """Whether a PIL image reaches the user or a step of theirs, which may then read its `info`."""
    for pipeline in pipelines:
        first = next((step for step in pipeline.live if step.api == "user" or step.name in _TO_TENSOR), None)
        if pipeline.primary and (first is None or first.api == "user"):
            return True
    return False


def _has_pil_images(piece: ShardGroup) -> bool:
    return piece.layout is not None and any(leaf.kind == "pil" for leaf in piece.layout.leaves.values())


class Plan:
    """Making one reads the source's listing and the previous build. It writes nothing."""

    def __init__(
        self, source: Source, where: Location, output: Output, options: Options, just_built: bool = False
    ) -> None:
        """`just_built`: another process made the previous build while this one waited, so from the same data."""
        self.source, self.where, self.output, self.options = source, where, output, options
        self.pipelines = cut_pipelines(source, options.transform, options.max_short_side)
        self.toolchain = toolchain_of(source, self.pipelines)
        self.previous = previous = output.current()
        self.damaged = {s.path for s in integrity.damaged(previous, integrity.touched(previous))} if previous else set()
        self._before = previous.manifest.identity if previous else {}
        self._nonce = ""
        if not source.vouched:
            self._nonce = (self._before.get(UNVOUCHED) if just_built else None) or uuid.uuid4().hex
        self.recorder = Recorder()
        for function in self.toolchain.memoised:  # So that it reads its files again, where the recorder sees it.
            function.cache_clear()
        self.findings: dict[str, str] = {}  # What else than the identity shows a change, each with an example.
        self._carried = self._previous_dependencies()
        self.work = {name: self._row_work(name, rowset) for name, rowset in source.rowsets.items()}
        reusable = self.changes_in_identity() in ([], [LIVE_STEPS]) and not self.damaged and not self.findings
        if previous and reusable and (row := spot_check.columns(source, self.pipelines_of, previous, self.recorder)):
            self.findings["rows"] = row

    def _previous_dependencies(self) -> set[Dependency]:
        """What the previous build's rows rest on. If any of it has changed, that goes into `findings`."""
        if self.previous is None:
            return set()
        if not is_as_lenient(self.toolchain.leniency, json.loads(self._before.get("pillow_limits", "{}"))):
            self.findings["pillow_limits"] = ""
        listed = self.previous.manifest.extras.get(DEPENDENCIES)
        arrays = [array for array in (listed, listed and listed.index) if array]
        if any(shard.path in self.damaged for array in arrays for shard in array.shards):
            self.findings["dependencies"] = "their list is damaged"
            return set()
        read = stored_in(self.previous)
        if others := changed(read):
            self.findings["dependencies"] = str(min(others))
        elif self._before.get("root") != self._root and any(each.kind != "variable" for each in read):
            self.findings["dependencies"] = "the folder of the files"  # Files that a loader finds beside them.
        return set() if self.findings else read

    @functools.cached_property
    def _root(self) -> str | None:
        """A digest of the folder that holds all the files of a loader of the user's own."""
        loaded = [each.items for each in self.source.rowsets.values() if each.are_files and each.load.own_code]
        roots = [os.path.commonpath([os.path.abspath(min(paths)), os.path.abspath(max(paths))]) for paths in loaded]
        return digest_of_paths(roots) if roots else None

    def _row_work(self, name: str, rowset: IndexedSource) -> FieldBuildPlan:
        options, pipelines = self.options, self.pipelines_of(name)
        planar = self.source.given == "unknown" and [each.members for each in pipelines if each.takes_pixels]
        steps = digest(name, rowset.method, _cached_steps(pipelines), _resampler(pipelines), options.version, planar)
        method = digest(steps, self.toolchain.identity, self._nonce)
        producer = SampleEncoder(name, rowset.load, pipelines, options.on_error == "skip")
        published, staged = self._published(name, method, steps), self._staged(method)
        work = FieldBuildPlan(
            rowset, producer, method, options.format, self.output.work, published, staged, self.recorder
        )
        unsure = {key: fault for piece in staged.values() for key, fault in piece.faults.items()}
        skipped = self.previous.manifest.skipped if self.previous and published else []
        if producer.skip:
            work.faults = unsure | {each.key: each.reason for each in skipped if each.field == name}
        work.identify()
        if sample := work.spot_check(work.published, ignore_info=self._lacks_info):
            self.findings["rows"] = sample
            work.discard_published()
        if work.spot_check([piece for piece in work.staged.values() if piece.parts], ignore_info=self._lacks_info):
            work.discard_staged()
        if not work.published:
            work.discard_published()
        if work.rotten:
            self.findings["rot"] = ""
        # Pillow gives the same verdict under the same settings. What the user's code goes by, nobody can tell.
        may_load_now = unsure or producer.own_code or self._before.get("skipping") != self._skipping
        if may_load_now and work.retry_faults():
            self.findings["skipped"] = ""
        return work

    def _published(self, name: str, method: str, steps: str) -> list[ShardGroup]:
        """The previous build's pieces, if they were made in the same way."""
        previous = self.previous
        if previous is None or name not in previous.manifest.provenance or self.findings.keys() - {"skipped", "rot"}:
            return []
        # Format version 1 knew only of the steps, and did not record what the user's code read.
        is_version_1 = previous.manifest.format_version == 1 and not self.toolchain.has_own_code and not self._nonce
        if previous.manifest.provenance[name].fingerprint != (steps if is_version_1 else method):
            return []
        pieces = reuse.published(previous, name, self.damaged)
        if self._lacks_info and _shows_image_info(self.pipelines) and any(map(_has_pil_images, pieces)):
            return []
        return pieces

    def _staged(self, method: str) -> dict[Path, ShardGroup]:
        """The pieces of a build that did not finish, if they were made in the same way from the same reads."""
        staged = {folder: piece for folder, piece in reuse.staged(self.output.staging) if piece.method == method}
        if changed({each for piece in staged.values() for each in piece.dependencies}):
            return {}
        return {folder: p for folder, p in staged.items() if is_as_lenient(self.toolchain.leniency, p.leniency)}

    @property
    def _lacks_info(self) -> bool:
        """Whether the previous build has rows of format version 1, which did not store the `info` of images."""
        return self.previous is not None and (self.previous.manifest.format_version == 1 or "no_info" in self._before)

    @property
    def _skipping(self) -> str:
        if self.options.on_error == "raise":
            return ""
        resizes = [step.args for each in self.pipelines for step in each.live if step.name == "Resize"]
        return digest(self.toolchain.leniency, resizes)

    def dependencies(self, pieces: Iterable[ShardGroup]) -> list[Dependency]:
        """All that the rows of the new generation rest on."""
        reuses_rows = self.changes == [LIVE_STEPS] or any(work.published for work in self.work.values())
        read = [*(self._carried if reuses_rows else ()), *self.recorder.dependencies]
        read += [dependency for piece in pieces for dependency in piece.dependencies]
        return list({dependency[:3]: dependency for dependency in read}.values())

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
        identity = self.source.identity | self.toolchain.identity
        identity |= {
            "cached_steps": _cached_steps(self.pipelines),
            LIVE_STEPS: digest([each.record() for each in self.pipelines]),
            "format": f"{self.options.format} {self.options.compression or ''}".strip(),
            "version": digest(self.options.version),
            "skipping": self._skipping,
            "pillow_limits": json.dumps(self.toolchain.leniency),
        }
        if self._nonce:
            identity[UNVOUCHED] = self._nonce
        if self._root:
            identity["root"] = self._root
        if self._lacks_info and any(_has_pil_images(piece) for work in self.work.values() for piece in work.published):
            identity["no_info"] = ""
        if files := [work for work in self.work.values() if work.inventory]:
            identity["loader"] = digest([work.rowset.method for work in files])
            identity["files"] = digest([xxhash.xxh3_128_digest(work.keys.tobytes()) for work in files])
            identity["paths"] = digest([digest_of_paths(work.rowset.items) for work in files])
        return identity

    def changes_in_identity(self) -> list[str]:
        before, now = self._before, self.identity
        return [name for name in now if before.get(name) != now[name]] or [name for name in before if name not in now]

    @functools.cached_property
    def changes(self) -> list[str]:
        """What differs from the previous build, if there is one."""
        if self.previous is None:
            return []
        if self.previous.manifest.format_version < FORMAT_VERSION:
            return ["format_version"]
        return list(dict.fromkeys([*self.changes_in_identity(), *self.findings]))

    @property
    def is_current(self) -> bool:
        return self.previous is not None and not self.changes and not self.damaged

    @property
    def is_current_but_for_format(self) -> bool:
        """Whether the previous build has format version 1, and would be up to date by all that this records."""
        if self.previous is None or self.previous.manifest.format_version != 1 or self.damaged or self.findings:
            return False
        now = self.identity
        recorded = {_VERSION_1_KEYS.get(key, key): value for key, value in self._before.items()}
        is_same = all(now.get(key) == recorded[key] for key in recorded.keys() - {"skipping", "resampler"})
        return is_same and all(work.published for work in self.work.values())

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
