"""The last check against stale rows: make a few of them again, and compare. It can condemn rows, never clear them."""

import bisect
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cachecomp import tuning
from cachecomp.compiler.encode import InMemory, LoadFailed, SampleEncoder
from cachecomp.compiler.pipelines import pipelines_of
from cachecomp.compiler.recorder import Recorder
from cachecomp.compiler.reuse import ReuseIndex
from cachecomp.compiler.rows import Row, are_near, name_of
from cachecomp.compiler.scan import FieldSnapshot, Snapshot
from cachecomp.compiler.shard_group import GroupReader, ShardGroup
from cachecomp.errors import CacheError
from cachecomp.kernels.ops import Ints
from cachecomp.sources.source import sample_arrays
from cachecomp.store.block import Block
from cachecomp.store.generation import Generation
from cachecomp.store.packing import decoder
from cachecomp.store.structure import field_names, flatten_sample, key_of_field

_ROUNDING = 1e-5  # Of a row's largest value. A sum of floats changes by about that with the number of threads.


class Verdict(NamedTuple):
    """What a check of some shard groups found."""

    stale_row: str | None = None  # The name of a row that came out otherwise, which condemns them all.
    corrupt: Sequence[ShardGroup] = ()  # Groups that differ because the disk changed them, which condemns no others.


def choose(candidates: Ints) -> Iterator[int]:
    """Yield a few of the candidates, others each time, for as long as checking them is quick."""
    deadline = time.monotonic() + tuning.SPOT_CHECK_SECONDS
    count = min(tuning.SPOT_CHECK_ROWS, len(candidates))
    for candidate in np.random.default_rng().choice(candidates, count, replace=False).tolist():
        yield candidate
        if time.monotonic() > deadline:
            return


def remake(field: FieldSnapshot, row: int, recorder: Recorder) -> Row | None:
    """Make one row again. Returns None where a dataset's own data is out of reach, which its `version` allows."""
    try:
        made = field.encoder.unguarded_row(field.source.items[row], recorder)
    except LoadFailed:
        if field.source.paths:
            raise
        return None
    return None if made.fault and not field.source.paths else made


def check_groups(field: FieldSnapshot, groups: Sequence[ShardGroup], recorder: Recorder) -> Verdict:
    """Check a few rows of an indexed field."""
    index, corrupt = ReuseIndex(groups), []
    numbers, places = index.locate(field.keys.keys)
    for row in choose(np.flatnonzero(numbers >= 0)):
        group, made = index.groups[numbers[row]], remake(field, row, recorder)
        if made and field.lacks_files and not group.is_staged:  # It does without them, so they may matter to any row.
            return Verdict(stale_row=name_of(field.source.items[row]))
        if made is None or is_stored(made, group, int(places[row])):
            continue
        if group.is_intact():
            return Verdict(stale_row=name_of(field.source.items[row]))
        corrupt.append(group)
    return Verdict(corrupt=corrupt)


def check_streamed(snapshot: Snapshot, previous: Generation, recorder: Recorder) -> str | None:
    """Check the streamed fields that code makes, among their first rows. Returns the name of a row that differs."""
    source, schema = snapshot.source, snapshot.source.schema
    skipped = sorted(row.index for row in previous.manifest.skipped)
    first_partition = None
    for name in field_names(schema.sample):
        pipelines = pipelines_of(name, schema, snapshot.pipelines)
        is_copied = name in schema.leaves and not any(pipeline.cached for pipeline in pipelines)
        if name in source.indexed or is_copied:
            continue
        first_partition = first_partition or next(source.partitions())
        rows = first_partition[name]
        values = list(map(decoder(schema.leaves[name]), rows.rows())) if isinstance(rows, Block) else rows
        encoder = SampleEncoder(name, InMemory(values), pipelines)
        for index in choose(np.setdiff1d(np.arange(len(values)), skipped)):
            made, place = encoder.row(index, recorder), index - bisect.bisect(skipped, index)
            if not _is_same_value(made, previous.samples.member(place, key_of_field(schema.sample, name))):
                return name_of(index)
    return None


def is_stored(made: Row, group: ShardGroup, place: int) -> bool:
    """Whether a row that was just made equals one of a group's."""
    if made.fault is not None or group.layout is None:
        return False
    try:
        stored = GroupReader(group).value(place)
    except (OSError, ValueError, TypeError, KeyError, CacheError):  # A shard that the disk or a power cut has changed.
        return False
    return _is_same_value(made, stored)


def _is_same_value(made: Row, stored: Any) -> bool:
    """Whether a row that was just made has a stored value's structure, types and content."""
    layout, arrays = flatten_sample(made.copy_of_value(), "")
    stored_layout, stored_arrays = flatten_sample(stored, "")
    if layout != stored_layout:
        return False
    pairs = zip(sample_arrays(layout, arrays).values(), sample_arrays(layout, stored_arrays).values(), strict=True)
    is_same = are_near if made.is_from_batch else _is_same
    return all(is_same(array, stored_array) for array, stored_array in pairs)


def _is_same(made: NDArray[Any], stored: NDArray[Any]) -> bool:
    """Whether two arrays are equal, up to the rounding of floats."""
    if (made.shape, made.dtype) != (stored.shape, stored.dtype):
        return False
    if made.dtype.kind not in "fc":
        return np.array_equal(made, stored)
    largest = float(np.abs(stored[np.isfinite(stored)]).max(initial=0))
    # A lone number is more likely a label or a time than a sum over many values.
    tolerance = _ROUNDING * largest if made.size > 1 and made.dtype.itemsize <= 4 else 0.0
    return np.allclose(made, stored, rtol=0, atol=tolerance, equal_nan=True)
