"""The second phase of a build: run the source and the cached steps on a few rows. It writes nothing.

That checks the rows which look reusable, tries skipped ones again, and measures the size and cost of the missing ones.
"""

import collections
import dataclasses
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
from cachecomp.compiler.rows import name_of, template_of
from cachecomp.compiler.scan import FieldSnapshot, Snapshot
from cachecomp.compiler.shard_group import ShardGroup
from cachecomp.errors import CacheError
from cachecomp.kernels.ops import Ints
from cachecomp.sources.keys import Keys, as_keys, find
from cachecomp.sources.source import Encoded
from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.restore import restore
from cachecomp.store.block import Block
from cachecomp.store.layouts import is_blank, may_vary
from cachecomp.store.row_writer import RowWriter, Template
from cachecomp.store.structure import flatten_sample

_MOST_IRREGULAR = 0.75  # Of the new rows. With more, the old rows are made again, in the layout of the new.


class Measurement(NamedTuple):
    """Some of the rows that have to be made."""

    rows: Sequence[Encoded] = ()  # As they will be stored.
    items: Sequence[Any] = ()  # Those that gave the rows.
    seconds: float = 0.0  # For one row.


@dataclass(frozen=True)
class FieldProbe:
    """What running a few rows showed of an indexed field."""

    encoder: SampleEncoder  # With the quickest reader that was found to be exact.
    template: Template  # All rows are stored by it.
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
        made = _make_enough(field, encoder, missing, bool(reusable.groups), recorder)
        template = _template(encoder, made.values, reusable, mostly_new=2 * len(missing) > len(wanted))
        reusable = reusable.with_layout(template.layout)
        measured = Measurement(_as_stored(made.values, template)[0], made.items, made.seconds)
        if snapshot.options.try_live_steps and measured.items:
            is_graph = snapshot.source.schema.nesting is not None
            _try_live_steps(field.encoder, snapshot.pipelines if is_graph else encoder.pipelines, measured.items[0])
        fields[name] = FieldProbe(encoder, template, reusable, corrupt, faults, measured)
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
    if field.source.paths and not field.encoder.keeps_none and not any(one.cached for one in field.encoder.pipelines):
        # A loader's None that an earlier build stored has become a fault.
        published, staged = ([group for group in groups if not group.has_none()] for groups in (published, staged))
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


class _Made(NamedTuple):
    """Copies of some rows' values."""

    values: Sequence[Any] = ()
    items: Sequence[Any] = ()
    seconds: float = 0.0  # For one row.


def _make_enough(
    field: FieldSnapshot, encoder: SampleEncoder, missing: Ints, has_rows: bool, recorder: Recorder
) -> _Made:
    """Make a few of the missing rows, and more of them if that is cheap or if they differ.

    `has_rows` says that some exist already, which tell the sizes and the layout.
    """
    count = tuning.PROBED_ROWS
    made = _make_some(field, encoder, missing, count, recorder)
    is_cheap = len(missing) > tuning.MANY_ROWS and made.seconds < tuning.QUICK_ROW_SECONDS
    if count < len(missing) and (is_cheap or (not has_rows and (may_vary(made.values) or _sizes_differ(made.values)))):
        count = tuning.PROBED_ROWS_AT_MOST
        made = _make_some(field, encoder, missing, count, recorder)
    while count < len(missing) and not has_rows and all(map(is_blank, made.values)):
        count *= 4
        made = _make_some(field, encoder, missing, count, recorder)
    return made


def _sizes_differ(values: Sequence[Any]) -> bool:
    """Whether the first field, which is usually the input, has rows of several shapes."""
    return len({array.shape for value in values for array in flatten_sample(value, "")[1][:1]}) > 1


def _make_some(field: FieldSnapshot, encoder: SampleEncoder, rows: Ints, count: int, recorder: Recorder) -> _Made:
    if not len(rows):
        return _Made()
    places = sorted(set(np.linspace(0, len(rows) - 1, min(count, len(rows)), dtype=int).tolist()))
    items = [field.source.items[row] for row in rows[places].tolist()]
    values, good_items, seconds = [], [], []
    started = time.perf_counter()
    for row in encoder.rows(items, recorder):
        seconds.append(time.perf_counter() - started)
        if row.fault is None:
            values.append(row.copy_of_value())
            good_items.append(row.item)
        started = time.perf_counter()
    # The first also pays for imports, and any may meet a pause.
    cost = statistics.median_low(seconds) if len(seconds) > tuning.PROBED_ROWS else min(seconds)
    if encoder.batch_size:  # The first of a batch pays for all of it.
        cost = statistics.mean(seconds)
    return _Made(values, good_items, cost)


def _template(encoder: SampleEncoder, values: Sequence[Any], reusable: ReuseIndex, mostly_new: bool) -> Template:
    """Keep the layout of the rows that exist, unless most rows are new and hardly any of those fit it."""
    if reusable.groups:
        rows = collections.Counter[str]()
        for group in reusable.groups:
            rows[repr(group.layout)] += group.rows
        earlier = max(reusable.groups, key=lambda group: rows[repr(group.layout)]).template()
        examples = [value for value in values if not is_blank(value)]
        if not mostly_new or _as_stored(examples, earlier)[1] <= _MOST_IRREGULAR * len(examples):
            return earlier
    return template_of(values or [None], encoder.name, encoder.pipelines)


def _as_stored(values: Sequence[Any], template: Template) -> tuple[list[Encoded], int]:
    """Split values into the fields of a layout. Also returns how many of them are irregular."""
    fields: list[list[Block]] = [[] for _ in template.layout.leaves]
    patches: list[Block] = []
    writer = RowWriter(template, [blocks.append for blocks in fields], lambda: patches.append)
    for value in values:
        writer.add(value)
    writer.flush()
    columns = [[row for block in blocks for row in block.rows()] for blocks in fields]
    rows = [Encoded(template.layout, list(arrays)) for arrays in zip(*columns, strict=True)]
    return rows, sum(bool(patch.size) for block in patches for patch in block.rows())


def _try_live_steps(encoder: SampleEncoder, pipelines: Sequence[Pipeline], item: Any) -> None:
    """Run the live steps on one row, so that a mistake in them shows before hours of building."""
    (loaded,) = encoder.reader.read([item])
    value = encoder.transform(loaded.value, item)
    for pipeline in pipelines:
        if not pipeline.live:
            value = pipeline.apply([], value)
        for step in pipeline.live:
            try:
                value = pipeline.apply([restore(step)], value)
            except Exception as error:
                raise CacheError(
                    f"The step {step} fails on {name_of(item)}: {error}. Check its arguments, and its place: "
                    "Normalize, for one, comes after ToTensor."
                ) from error
            pipeline = dataclasses.replace(pipeline, members=pipeline.outputs, results=())
