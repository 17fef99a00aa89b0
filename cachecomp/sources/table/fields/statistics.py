"""Exact statistics of columns, in flat memory. NaN stands for a missing value."""

import tempfile
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_RUN_CELLS = 1 << 16
_SORTED_AT_ONCE = 1 << 20
_SIGN = np.uint64(1 << 63)


class Moments:
    """The running count, mean, variance and range of several columns.

    It adds up runs of a fixed length, so that the last digits do not depend on how the file was cut into blocks.
    """

    def __init__(self, width: int) -> None:
        self.rows = 0
        self.count = np.zeros(width)
        self.mean = np.zeros(width)
        self.squares = np.zeros(width)  # Of the distances from the mean.
        self.low, self.high = np.full(width, np.inf), np.full(width, -np.inf)
        self._run = max(64, _RUN_CELLS // width)
        self._waiting: Floats = np.empty((width, 0))

    def add(self, columns: Floats) -> None:
        """Take in an array of (columns, rows)."""
        self.rows += columns.shape[1]
        columns = np.concatenate([self._waiting, columns], axis=1)
        whole = columns.shape[1] - columns.shape[1] % self._run
        for start in range(0, whole, self._run):
            self._add_run(columns[:, start : start + self._run].copy())
        self._waiting = columns[:, whole:].copy()

    def finish(self) -> None:
        """Take in the last rows, which fill no run."""
        if self._waiting.size:
            self._add_run(self._waiting)

    def fill(self, values: Floats) -> None:
        """Count each missing cell as its column's value."""
        self._merge(self.rows - self.count, values, np.zeros_like(values), values, values)

    def _add_run(self, run: Floats) -> None:
        count = np.count_nonzero(~np.isnan(run), axis=1).astype(np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            mean = np.nansum(run, axis=1) / np.maximum(count, 1)
            squares = np.nansum((run - mean[:, None]) ** 2, axis=1)
        self._merge(count, mean, squares, np.fmin.reduce(run, axis=1), np.fmax.reduce(run, axis=1))

    def _merge(self, count: Floats, mean: Floats, squares: Floats, low: Floats, high: Floats) -> None:
        """Combine the moments of more rows with those so far, by Chan's formula."""
        share = count / np.maximum(self.count + count, 1)
        with np.errstate(over="ignore", invalid="ignore"):
            step = mean - self.mean
            self.squares = self.squares + squares + step * self.count * share * step
            self.mean = self.mean + step * share
        self.count = self.count + count
        self.low = np.where(count, np.fmin(self.low, low), self.low)
        self.high = np.where(count, np.fmax(self.high, high), self.high)
        self.mean = np.where(self.low == self.high, self.low, self.mean)


class Medians:
    """Exact medians of several columns.

    It keeps the values in a scratch file, and finds the middle ones by radix selection.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._runs: list[tuple[int, int]] = []  # Where each begins, and its rows.

    def close(self) -> None:
        self._file.close()

    def add(self, columns: Floats) -> None:
        """Take in an array of (columns, rows)."""
        self._runs.append((self._file.tell(), columns.shape[1]))
        self._file.write(np.ascontiguousarray(columns).data)

    def median(self, column: int, count: int) -> float:
        """The median of a column that has `count` values."""
        lower = self._ranked(column, count, (count - 1) // 2)
        return lower if count % 2 else lower / 2 + self._ranked(column, count, count // 2) / 2

    def _ranked(self, column: int, count: int, rank: int) -> float:
        """The value at this rank in a column. Each pass fixes 16 more leading bits, until the rest can be sorted."""
        prefix, known = 0, 0
        while count > _SORTED_AT_ONCE and known < 64:
            counts = np.zeros(1 << 16, np.int64)
            for _, keys in self._candidates(column, prefix, known):
                counts += np.bincount((keys >> np.uint64(48 - known)).astype(np.uint16), minlength=1 << 16)
            digit = int(np.searchsorted(counts.cumsum(), rank, side="right"))
            rank, count = rank - int(counts[:digit].sum()), int(counts[digit])
            prefix, known = prefix << 16 | digit, known + 16
        runs = (values for values, _ in self._candidates(column, prefix, known) if len(values))
        if known == 64:
            return float(next(runs)[0])
        return float(np.partition(np.concatenate(list(runs)), rank)[rank])

    def _candidates(self, column: int, prefix: int, known: int) -> Iterator[tuple[Floats, NDArray[np.uint64]]]:
        """The values whose keys begin with the `known` bits of `prefix`. Keys sort as their values do."""
        for start, rows in self._runs:
            self._file.seek(start + column * rows * 8)
            values = np.frombuffer(self._file.read(rows * 8))
            keys = np.where(np.signbit(values), ~values.view(np.uint64), values.view(np.uint64) | _SIGN)
            keep = ~np.isnan(values)
            if known:
                keep &= keys >> np.uint64(64 - known) == prefix
            yield values[keep], keys[keep]
