"""Numbers, and images whose pixels are columns."""

import math
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecomp.errors import CacheError
from cachecomp.sources.table.cells import EXACT_BELOW, Cells
from cachecomp.sources.table.fields.field import Fit, Fitted, TableField
from cachecomp.sources.table.fields.statistics import Floats, Medians, Moments
from cachecomp.sources.table.spec import Image, Number
from cachecomp.sources.table.spelling import read_number
from cachecomp.store.block import Block


class NumberField(TableField):
    """Converts numeric columns to a dtype, filling missing values and standardizing as the spec says."""

    numeric = True
    if_missing = "is a missing value. Fill it in, or give the field `missing`: mean, median, nan or a number."
    if_unfit = "Correct the cell, or give the field another `dtype`."

    def __init__(self, name: str, columns: Sequence[int], names: Sequence[str], spec: Number) -> None:
        super().__init__(name, columns, names)
        self.spec, self.dtype = spec, np.dtype(spec.dtype)
        if spec.shape is not None:
            self.shape = spec.shape
        else:
            self.shape = (len(columns),) if spec.column is None else ()
        if math.prod(self.shape) != len(columns):
            raise CacheError(
                f"Field {name!r}: `shape` {list(self.shape)} holds {math.prod(self.shape)} values, but the field has "
                f"{len(columns)} columns, from {names[0]!r} to {names[-1]!r}."
            )
        self.constant = None if isinstance(spec.missing, str) or math.isnan(spec.missing) else spec.missing
        if self.dtype.kind == "f":
            self.low, self.high = float(np.finfo(self.dtype).min), float(np.finfo(self.dtype).max)
        elif self.dtype.kind == "b":
            self.low, self.high = 0, 1
        else:
            self.low, self.high = np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
        if self.constant is not None and not spec.standardize and not self.low <= self.constant <= self.high:
            raise CacheError(f"Field {name!r}: `missing: {self.constant}` does not fit {self.dtype}.")

    def fit(self) -> Fit:
        return _NumberFit(self)

    def given(self) -> Fitted:
        if self.constant is None:
            return {"columns": self.names}
        return {"columns": self.names, "fill": [self.constant] * len(self.names)}

    def row_bytes(self, fitted: Fitted) -> int:
        return len(self.columns) * self.dtype.itemsize

    def blocks(self, cells: Cells, fitted: Fitted) -> dict[str, Block]:
        rows = self._rounded(cells, fitted) if self.dtype.kind == "f" else self._whole(cells)
        return {self.name: Block(rows.reshape(len(cells), *self.shape))}

    def floats(self, cells: Cells) -> Floats:
        """The cells as floats in an array of (columns, rows), with NaN for what is missing."""
        values = np.stack([cells.numbers[column] for column in self.columns])
        for index, column in enumerate(self.columns):
            if column in cells.unparsed:
                rows, found = cells.map_unparsed(column, partial(self._float, cells), float)
                values[index, rows] = found
        return values

    def _float(self, cells: Cells, text: str) -> float:
        number = read_number(text, cells.decimal, cells.decimal_stated)
        if number is None:
            if self.spec.missing == "error":
                raise ValueError(self.if_missing)
            return math.nan
        if number.is_finite() and math.isinf(number):
            raise ValueError(self._unfit())
        if number.is_infinite() and (self.spec.standardize or self.spec.missing in ("mean", "median")):
            raise ValueError("is infinite, which spoils the column's statistics. Correct the cell, or leave it empty.")
        return float(number)

    def _rounded(self, cells: Cells, fitted: Fitted) -> NDArray[Any]:
        """The rows in a float dtype, filled and standardized. Overflow is an error."""
        values = self.floats(cells)
        if "fill" in fitted:
            values = np.where(np.isnan(values), np.array(fitted["fill"], np.float64)[:, None], values)
        with np.errstate(over="ignore"):
            scaled = values
            if self.spec.standardize:
                scaled = (values - np.array(fitted["mean"])[:, None]) / np.array(fitted["std"])[:, None]
            rows = scaled.T.astype(self.dtype, order="C")
        if np.isinf(rows).any():
            self._refuse(cells, np.isinf(rows.T) & np.isfinite(values))
        return rows

    def _whole(self, cells: Cells) -> NDArray[Any]:
        """The rows in an integer dtype, exactly. A fraction or an overflow is an error."""
        values = np.stack([cells.numbers[column] for column in self.columns])
        odd = [(index, column) for index, column in enumerate(self.columns) if column in cells.unparsed]
        if odd:
            values[np.isnan(values)] = 0
        with np.errstate(invalid="ignore"):
            whole = values.astype(self.dtype)
        self._refuse(cells, whole != values)
        for index, column in odd:
            rows, found = cells.map_unparsed(column, partial(self._integer, cells), self.dtype)
            whole[index, rows] = found
        return np.ascontiguousarray(whole.T)

    def _integer(self, cells: Cells, text: str) -> int:
        number = read_number(text, cells.decimal, cells.decimal_stated)
        if number is None:
            if self.constant is None:
                raise ValueError(self.if_missing)
            return int(self.constant)
        if not self.low <= number <= self.high or number != int(number):
            raise ValueError(self._unfit())
        if abs(number) >= EXACT_BELOW and int(number.as_tuple().exponent) > 0:
            raise ValueError("has lost its last digits, as long ids do in a spreadsheet. Export the column as text.")
        return int(number)

    def _refuse(self, cells: Cells, unfit: NDArray[np.bool_]) -> None:
        """Raise for the first cell that the mask of (columns, rows) marks."""
        if unfit.any():
            row, index = np.argwhere(unfit.T)[0]
            raise cells.error(row, self.columns[index], self._unfit())

    def _unfit(self) -> str:
        if self.dtype.kind == "f":
            return f"does not fit {self.dtype}, which ends at {self.high:.5g}. {self.if_unfit}"
        return f"does not fit {self.dtype}, which holds whole numbers from {self.low} to {self.high}. {self.if_unfit}"


class _NumberFit:
    """Learns the fill values, means and standard deviations of a NumberField."""

    def __init__(self, field: NumberField) -> None:
        self.field, self.moments = field, Moments(len(field.columns))
        self.medians = Medians() if field.spec.missing == "median" else None
        if self.medians:
            weakref.finalize(self, self.medians.close)

    def add(self, cells: Cells) -> None:
        values = self.field.floats(cells)
        self.file = cells.file.name
        self.moments.add(values)
        if self.medians:
            self.medians.add(values)

    def result(self) -> Fitted:
        field, moments, fitted = self.field, self.moments, self.field.given()
        moments.finish()
        if field.constant is None:
            self._require(moments.count > 0, "has no values to take statistics from. Leave it out of the field")
        if self.medians:
            fitted["fill"] = [self.medians.median(index, int(count)) for index, count in enumerate(moments.count)]
        elif field.spec.missing == "mean":
            self._require(np.isfinite(moments.mean), "has values too large to average. Scale them down")
            fitted["fill"] = moments.mean.tolist()
        if field.spec.standardize:
            if "fill" in fitted:
                moments.fill(np.array(fitted["fill"], np.float64))
            std = np.where(moments.low == moments.high, 1.0, np.sqrt(moments.squares / moments.count))
            self._require(np.isfinite(std) & (std > 0), "has values too large or small to standardize. Scale them")
            fitted |= {"mean": moments.mean.tolist(), "std": std.tolist()}
        return fitted

    def _require(self, good: NDArray[np.bool_], problem: str) -> None:
        if not good.all():
            raise CacheError(f"{self.file}: column {self.field.names[int(good.argmin())]!r} {problem}.")


class PixelField(NumberField):
    """Converts columns of bytes to a planar image."""

    if_missing = "is a missing pixel. Fill it in."
    if_unfit = "For other pixel values, use `type: number` with a `shape`."

    def __init__(self, name: str, columns: Sequence[int], names: Sequence[str], spec: Image) -> None:
        super().__init__(name, columns, names, Number(columns=spec.columns, dtype="uint8", shape=spec.shape))

    def given(self) -> Fitted:
        return {}

    def blocks(self, cells: Cells, fitted: Fitted) -> dict[str, Block]:
        pixels = super().blocks(cells, fitted)[self.name].data
        if len(self.shape) == 2:
            pixels = pixels[:, None]
        elif self.shape[0] > 4:
            pixels = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))
        return {self.name: Block(pixels)}
