"""The last check against stale rows: make a few of them again, and compare. It can condemn rows, never clear them."""

import bisect
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecomp.compiler.encode import AtHand, SampleEncoder, name_of
from cachecomp.compiler.recorder import Recorder
from cachecomp.compiler.reuse import stored_nodes
from cachecomp.sources.source import Source
from cachecomp.steps.pipeline import Pipeline
from cachecomp.store.block import Block
from cachecomp.store.generation import Generation
from cachecomp.store.leaf import decoder
from cachecomp.store.structure import field_names

_ROWS = 3
_SECONDS = 1.0  # After which no further row is begun.
_ROUNDING = 1e-5  # Of a row's largest value. A sum of floats changes by about that with the number of threads.


def choose(candidates: Sequence[int] | NDArray[np.int64]) -> Iterator[int]:
    """A few of the candidates, others each time, for as long as checking them is quick."""
    deadline = time.monotonic() + _SECONDS
    for place in np.random.default_rng().choice(len(candidates), min(_ROWS, len(candidates)), replace=False):
        yield int(candidates[place])
        if time.monotonic() > deadline:
            return


def are_same(made: Sequence[NDArray[Any]], stored: Sequence[NDArray[Any]]) -> bool:
    """Whether two rows have the same arrays, up to the rounding of floats."""
    return len(made) == len(stored) and all(map(_is_same, made, stored))


def _is_same(made: NDArray[Any], stored: NDArray[Any]) -> bool:
    if (made.shape, made.dtype) != (stored.shape, stored.dtype):
        return False
    if made.dtype.kind not in "fc":
        return np.array_equal(made, stored)
    largest = float(np.abs(stored[np.isfinite(stored)]).max(initial=0))
    # A lone number is more likely a label or a time than a sum over many values.
    tolerance = _ROUNDING * largest if made.size > 1 and made.dtype.itemsize <= 4 else 0.0
    return np.allclose(made, stored, rtol=0, atol=tolerance, equal_nan=True)


def columns(
    source: Source, pipelines_of: Callable[[str], list[Pipeline]], previous: Generation, recorder: Recorder
) -> str | None:
    """Check the streamed columns that code makes, among their first rows. Returns the name of a row that differs."""
    nodes = {
        name: node
        for name, node in stored_nodes(source.sample, previous.manifest.sample).items()
        if name not in source.rowsets and (name not in source.leaves or any(each.cached for each in pipelines_of(name)))
    }
    if not nodes:
        return None
    first_rows = next(source.columns())
    skipped = sorted(each.index for each in previous.manifest.skipped)
    for name, node in nodes.items():
        rows = first_rows[name]
        values = list(map(decoder(source.leaves[name]), rows.rows())) if isinstance(rows, Block) else rows
        producer = SampleEncoder(name, AtHand(values), pipelines_of(name), skip=False)
        for index in choose(np.setdiff1d(np.arange(len(values)), skipped)):
            (row,) = producer.rows([index], recorder)
            assert producer.layout is not None
            if producer.layout.node != node:
                return name_of(index)
            made = dict(zip(producer.layout.leaves, row.arrays, strict=True))
            place = index - bisect.bisect(skipped, index)
            stored = [previous.map(previous.manifest.fields[each]).row(place) for each in field_names(node)]
            if not are_same([made[each] for each in field_names(node)], stored):
                return name_of(index)
    return None
