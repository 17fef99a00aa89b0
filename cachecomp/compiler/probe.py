"""The second phase of a build: run the source and the cached steps on a few rows. It writes nothing.

That checks the rows which look reusable, tries skipped ones again, and measures the size and cost of the missing ones.
"""

import statistics
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cachecomp import tuning
from cachecomp.compiler import spot_check
from cachecomp.compiler.dependencies import Dependency
from cachecomp.compiler.encode import SampleEncoder
from cachecomp.compiler.identity import Change, StaleReason
from cachecomp.compiler.recorder import Recorder
from cachecomp.compiler.reuse import ReuseIndex
from cachecomp.compiler.rows import Row, check_layout, name_of
from cachecomp.compiler.scan import FieldSnapshot, Snapshot
from cachecomp.compiler.shard_group import ShardGroup
from cachecomp.errors import CacheError
from cachecomp.kernels.ops import Ints
from cachecomp.sources.keys import Keys, as_keys, find
from cachecomp.steps.restore import restore


class Measurement(NamedTuple):
    """Some of the rows that have to be made."""

    rows: Sequence[Row] = ()
    items: Sequence[Any] = ()  # Those that gave the rows.
    seconds: float = 0.0  # For one row.


@dataclass(frozen=True)
class FieldProbe:
    """What running a few rows showed of an indexed field."""

    encoder: SampleEncoder  # With the quickest reader that was found to be exact.
    reusable: ReuseIndex
    corrupt: Sequence[ShardGroup]
    faults: Mapping[str, str]  # Of the rows that still fail.
    measured: Measurement


@dataclass(frozen=True)
class Probe:
    """What running a few rows showed."""

    fields: Mapping[str, FieldProbe]
    wanted: Ints | None  # The source's rows without those known to be skipped. None if no field is indexed.
    changes: Sequence[Change]  # The snapshot's, and what the rows showed.
    is_current: bool  # Whether the previous build is up to date.
    dependencies: frozenset[Dependency]  # What the user's code read meanwhile, and may have kept.


def probe(snapshot: Snapshot) -> Probe:
    """Check and measure a few rows of each field."""
    recorder, changes = Recorder(), list(snapshot.changes)
    for function in snapshot.toolchain.memoised:  # So that it reads its files again, where the recorder sees it.
        function.cache_clear()

    checked = {}
    for name, field in snapshot.fields.items():
        reusable, corrupt, found = _check_groups(field, recorder)
        faults = _retry_faults(field, recorder)
        if len(faults) < len(field.faults):
            found.append(Change(StaleReason.SKIPPED))
        checked[name] = reusable, corrupt, faults
        changes += found
    if snapshot.previous and keeps_streamed_fields(snapshot, changes):
        stale_row = spot_check.check_streamed(snapshot, snapshot.previous, recorder)
        if stale_row:
            changes.append(Change(StaleReason.ROWS, stale_row))

    wanted = wanted_rows((snapshot.fields[name].keys.keys, faults) for name, (_, _, faults) in checked.items())
    is_current = snapshot.previous is not None and not changes and not snapshot.damaged
    fields = {}
    for name, (reusable, corrupt, faults) in checked.items():
        assert wanted is not None
        field = snapshot.fields[name]
        missing = wanted[:0] if is_current else wanted[find(field.keys.keys[wanted], reusable.keys) < 0]
        encoder = field.encoder.with_fast_reader() if len(missing) else field.encoder
        measured = _measure(field, encoder, missing, bool(reusable.groups), recorder)
        if snapshot.options.try_live_steps and measured.items:
            _try_live_steps(field.encoder, measured.items[0])
        fields[name] = FieldProbe(encoder, reusable, corrupt, faults, measured)
    return Probe(fields, wanted, changes if snapshot.previous else [], is_current, frozenset(recorder.dependencies))


def keeps_streamed_fields(snapshot: Snapshot, changes: Sequence[Change]) -> bool:
    """Whether the previous generation's streamed fields are still right, after these changes."""
    only_live_steps = all(change.reason == StaleReason.LIVE_STEPS for change in changes)
    return snapshot.previous is not None and only_live_steps and not snapshot.damaged


def is_skipped(keys: Keys, faults: Mapping[str, str]) -> NDArray[np.bool_]:
    """Which rows have a fault."""
    return find(keys, as_keys(bytes.fromhex("".join(faults)))) >= 0


def wanted_rows(fields: Iterable[tuple[Keys, Mapping[str, str]]]) -> Ints | None:
    """The rows that no field skips, given the keys and the faults of each. None if there is no field."""
    skipped = [is_skipped(keys, faults) for keys, faults in fields]
    return np.flatnonzero(~np.any(skipped, axis=0)) if skipped else None


def _check_groups(field: FieldSnapshot, recorder: Recorder) -> tuple[ReuseIndex, list[ShardGroup], list[Change]]:
    """The groups that pass the spot check, those that are corrupt, and the changes that this shows."""
    published, staged, changes = field.published, field.staged, []
    of_published = spot_check.check_groups(field, published, recorder)
    if of_published.stale_row:
        changes.append(Change(StaleReason.ROWS, of_published.stale_row))
        published, staged = [], [group for group in staged if not group.has_published_rows]
    if of_published.corrupt:
        changes.append(Change(StaleReason.CHECKSUM))
    of_staged = spot_check.check_groups(field, staged, recorder)
    if of_staged.stale_row:
        staged = []
    corrupt = [*of_published.corrupt, *of_staged.corrupt]
    return ReuseIndex([*published, *staged]).without({group.id for group in corrupt}), corrupt, changes


def _retry_faults(field: FieldSnapshot, recorder: Recorder) -> dict[str, str]:
    """Load the skipped rows again if their cause may have gone. Returns the faults that remain."""
    faults, keys = dict(field.faults), field.keys.keys
    if not field.faults_hold:
        for row in np.flatnonzero(is_skipped(keys, faults)).tolist():
            made = spot_check.remake(field, row, recorder)
            if made and made.fault is None:
                faults.pop(keys[row : row + 1].tobytes().hex(), None)
    return faults


def _measure(
    field: FieldSnapshot, encoder: SampleEncoder, missing: Ints, knows_sizes: bool, recorder: Recorder
) -> Measurement:
    """Make a few of the missing rows, and more of them if that is cheap or if their sizes differ."""
    measured = _make_some(field, encoder, missing, tuning.PROBED_ROWS, recorder)
    is_cheap = len(missing) > tuning.MANY_ROWS and measured.seconds < tuning.QUICK_ROW_SECONDS
    sizes_differ = len({row.arrays[0].shape for row in measured.rows if row.arrays}) > 1
    if is_cheap or (sizes_differ and not knows_sizes):
        return _make_some(field, encoder, missing, tuning.PROBED_ROWS_AT_MOST, recorder)
    return measured


def _make_some(field: FieldSnapshot, encoder: SampleEncoder, rows: Ints, count: int, recorder: Recorder) -> Measurement:
    if not len(rows):
        return Measurement()
    places = np.unique(np.linspace(0, len(rows) - 1, min(count, len(rows)), dtype=int))
    items = [field.source.items[row] for row in rows[places].tolist()]
    good_rows, good_items, seconds, layout = [], [], [], None
    started = time.perf_counter()
    for row, item in zip(encoder.rows(items, recorder), items, strict=True):
        seconds.append(time.perf_counter() - started)
        if row.layout is not None:
            layout = check_layout(row.layout, layout, item)
            good_rows.append(row)
            good_items.append(item)
        started = time.perf_counter()
    # The first also pays for imports, and any may meet a pause.
    cost = statistics.median_low(seconds) if len(seconds) > tuning.PROBED_ROWS else min(seconds)
    return Measurement(good_rows, good_items, cost)


def _try_live_steps(encoder: SampleEncoder, item: Any) -> None:
    """Run the live steps on one row, so that a mistake in them shows before hours of building."""
    (loaded,) = encoder.reader.read([item])
    value = encoder.transform(loaded.value, item)
    for pipeline in encoder.pipelines:
        for step in pipeline.live:
            try:
                value = pipeline.apply([restore(step)], value)
            except Exception as error:
                raise CacheError(
                    f"The step {step} fails on {name_of(item)}: {error}. Check its arguments, and its place: "
                    "Normalize, for one, comes after ToTensor."
                ) from error
