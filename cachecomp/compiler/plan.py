"""The third phase of a build: decide which shards are linked, which rows are copied, and which are made."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from cachecomp import tuning
from cachecomp.compiler.probe import FieldProbe, Probe, keeps_streamed_fields
from cachecomp.compiler.scan import Snapshot
from cachecomp.compiler.schedule import Schedule, schedule
from cachecomp.errors import CacheError
from cachecomp.kernels.ops import Ints
from cachecomp.store.shards import power_of_two
from cachecomp.text import size_text

WAYS_TO_FIT = "free some space, choose another output, or store less with max_short_side or an earlier Resize"


@dataclass(frozen=True)
class FieldPlan:
    """The work on one indexed field. Rows that turn out to be bad cause a second round, which closes their gaps."""

    shard_rows: int
    row_bytes: float  # On average.
    schedule: Schedule


@dataclass(frozen=True)
class BuildPlan:
    """All that a build is going to do."""

    snapshot: Snapshot
    probe: Probe
    fields: Mapping[str, FieldPlan]
    keeps_streamed_fields: bool  # Otherwise they are read and written whole.
    rows: int | None  # Roughly, and None where that cannot be told beforehand.
    size: int  # Roughly the bytes of the whole cache,
    size_to_write: int  # and of the shards that cannot be linked.


def plan(snapshot: Snapshot, probe: Probe) -> BuildPlan:
    """Plan the work. It runs none of the user's code and writes nothing."""
    rows, streamed_bytes = snapshot.source.estimate()
    fields, size, size_to_write = {}, float(streamed_bytes), float(streamed_bytes)
    for name, field in snapshot.fields.items():
        wanted = require_rows(probe.wanted, {name: probed.faults for name, probed in probe.fields.items()})
        probed, rows = probe.fields[name], len(wanted)
        row_bytes = _row_bytes(probed)
        shard_rows = _shard_rows(rows, row_bytes, probed)
        work = schedule(field.source.items, field.keys, wanted, shard_rows, snapshot.options.format, probed.reusable)
        fields[name] = FieldPlan(shard_rows, row_bytes, work)
        size += rows * row_bytes
        size_to_write += work.rows_to_write * row_bytes
    keeps_streamed = keeps_streamed_fields(snapshot, probe.changes)
    return BuildPlan(snapshot, probe, fields, keeps_streamed, rows, round(size), round(size_to_write))


def require_rows(wanted: Ints | None, faults: Mapping[str, Mapping[str, str]]) -> Ints:
    """Return the wanted rows, provided that not all were skipped."""
    if wanted is None or not len(wanted):
        reason = next(fault for of_field in faults.values() for fault in of_field.values())
        raise CacheError(f"Every sample was skipped, so there is nothing to build. The first: {reason}")
    return wanted


def check_plan(build_plan: BuildPlan) -> None:
    """Refuse, before any work, what would fail or do harm later."""
    output = build_plan.snapshot.output
    if build_plan.size_to_write > (free := output.free_space()):
        raise CacheError(
            f"The cache needs about {size_text(build_plan.size_to_write)} more on disk, but {output.root} has "
            f"{size_text(free)} free. Remedies: {WAYS_TO_FIT}."
        )
    if build_plan.probe.wanted is not None:
        refuse_loss(build_plan.snapshot, len(build_plan.probe.wanted))


def refuse_loss(snapshot: Snapshot, rows: int) -> None:
    """Refuse to replace a cache with one of under half its rows, which more likely means an unmounted source."""
    if snapshot.previous is None or snapshot.options.force:
        return
    before = (snapshot.output.published() or snapshot.previous.manifest).rows
    if rows < before / 2:
        raise CacheError(
            f"Rebuilding {snapshot.where} would leave {rows:,} of its {before:,} samples. "
            "Is all of the source mounted? If this is meant, use --force (force=True in Python)."
        )


def _row_bytes(probed: FieldProbe) -> float:
    size = sum(file.size for group in probed.reusable.groups for file in group.files)
    size += sum(array.nbytes for row in probed.measured.rows for array in row.arrays)
    return max(1.0, size / max(1, len(probed.reusable.keys) + len(probed.measured.rows)))


def _shard_rows(rows: int, row_bytes: float, probed: FieldProbe) -> int:
    """Choose a power of two that gives shards of a handy size and number."""
    handy = min(power_of_two(tuning.SHARD_BYTES / row_bytes), power_of_two(rows / tuning.LEAST_SHARDS))
    few_enough = 1 << math.ceil(math.log2(max(rows / tuning.MOST_SHARDS, 1)))
    chosen = max(handy, few_enough, tuning.LEAST_SHARD_ROWS)
    chosen = max(chosen, 1 << max(probed.encoder.batch_size - 1, 0).bit_length())  # A batch comes from one shard.
    for_tiny_rows = chosen
    if rows > tuning.MANY_ROWS:
        for_tiny_rows = max(chosen, min(power_of_two(tuning.TINY_SHARD_BYTES / row_bytes), tuning.TINY_SHARD_ROWS))
    if probed.reusable.groups:
        earlier = probed.reusable.groups[-1].chunk_rows
        if chosen / 4 <= earlier <= for_tiny_rows * 4:  # Unchanged shards can then be linked.
            return earlier
    if probed.measured.rows and probed.measured.seconds < tuning.TINY_ROW_SECONDS:
        return for_tiny_rows
    return chosen
