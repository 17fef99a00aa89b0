"""Writes runs of a dataset's samples in one tight loop, since passing a small row on costs more than making it."""

import functools
from collections.abc import Callable, Iterator, Sequence, Sized

from cachecomp.compiler.guarded_rows import RUN_AGAIN_EVERY
from cachecomp.compiler.recorder import Recorder
from cachecomp.compiler.rows import cannot_store
from cachecomp.sources.keys import index_key
from cachecomp.sources.source import Loaded, RowReader
from cachecomp.steps.randomness.guard import RngGuard
from cachecomp.store.packing import UNSTORABLE
from cachecomp.store.row_writer import RowWriter

Unwritten = tuple[int, Callable[[], Loaded]]  # An index, and a function that gives its row or raises its error.


def write_runs(
    reader: RowReader, indices: Sequence[int], writer: RowWriter, recorder: Recorder, guard: RngGuard
) -> Iterator[Unwritten]:
    """Write the samples of a reader's `plain_dataset`, but for the one that ends each run, which is yielded.

    A run ends where the guard has work: at a sample to be made again, and at any that fails, seeds a generator or reads
    a value that varies. The caller must have written or skipped that one before it asks for the next.
    """
    start = 0
    while start < len(indices):
        run, before = indices[start : start + RUN_AGAIN_EVERY], writer.rows
        unwritten = recorder.call(_write_run, reader, run, writer, guard.seen.sites, own_path=run[0])
        start += writer.rows - before + 1
        yield unwritten


def _write_run(reader: RowReader, indices: Sequence[int], writer: RowWriter, sites: Sized) -> Unwritten:
    dataset, add, last = reader.plain_dataset(), writer.add, indices[-1]
    for index in indices:
        try:
            value = dataset[index]
        except Exception as error:
            return index, functools.partial(reader.failed, index, error)
        if sites or index == last:
            break
        try:
            add(value)
        except UNSTORABLE as error:
            raise cannot_store(value, index, error) from error
    return index, functools.partial(Loaded, value, index_key(index))
