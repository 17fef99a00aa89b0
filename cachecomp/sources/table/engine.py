"""DuckDB, which turns a piece into columns. Nothing that a user wrote becomes part of its SQL."""

import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecomp.sources.table.pieces import Piece

Columns = dict[int, NDArray[Any]]

_EXACT_BELOW = 1e14  # From about here, a float64 may hide a fraction or a last digit.
_SETTINGS: dict[str, Any] = {
    "threads": 1,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
    "enable_external_file_cache": False,  # The scratch file keeps its name from piece to piece.
}


class Refused(Exception):
    """DuckDB could not read a piece, or did not find its rows."""


class Engine:
    """For one thread at a time."""

    def __init__(self, width: int, decimal: str) -> None:
        import duckdb

        self._width, self._decimal = width, decimal
        self._failure = duckdb.Error
        self._connection = duckdb.connect(config=_SETTINGS)
        self._connection.execute("SET enable_progress_bar = false")
        self._scratch = tempfile.TemporaryFile()  # noqa: SIM115

    def close(self) -> None:
        self._connection.close()
        self._scratch.close()

    def read(self, piece: Piece, texts: Sequence[int], numbers: Sequence[int]) -> tuple[Columns, Columns, Columns]:
        """The `texts`, `numbers` and `leftovers` of Cells."""
        self._scratch.seek(0)
        self._scratch.write(piece.data)
        self._scratch.truncate()
        number = "c{0}"
        if self._decimal == ",":
            number = f"replace(replace({number}, '.', '!'), ',', '.')"
        if b"_" in piece.data:  # DuckDB would read 2021_03 as a number.
            number = f"replace({number}, '_', '!')"
        number = f"try_cast({number} AS DOUBLE)"

        found = self._select(piece, [*map("c{}".format, texts), *map(number.format, numbers)])
        as_text = {column: _filled(values, "") for column, values in zip(texts, found, strict=False)}
        as_number = {
            column: _filled(values, np.nan) for column, values in zip(numbers, found[len(texts) :], strict=True)
        }
        odd = [column for column, values in as_number.items() if not np.abs(values).max() < _EXACT_BELOW]
        for column in odd:
            as_number[column] = np.where(np.abs(as_number[column]) < _EXACT_BELOW, as_number[column], np.nan)
        leftovers = {column: as_text[column] for column in odd if column in as_text}
        if odd := [column for column in odd if column not in as_text]:
            leftover = f"CASE WHEN abs({number}) < {_EXACT_BELOW} THEN NULL ELSE c{{0}} END"
            found = self._select(piece, list(map(leftover.format, odd)))
            leftovers |= {column: _filled(values, "") for column, values in zip(odd, found, strict=True)}
        return as_text, as_number, leftovers

    def _select(self, piece: Piece, expressions: list[str]) -> list[NDArray[Any]]:
        self._scratch.seek(0)
        quote = (piece.dialect.quote or "").replace("'", "''")
        selected = ", ".join(f"{expression} AS x{index}" for index, expression in enumerate(expressions or ["1"]))
        columns = ", ".join(f"c{column}: 'VARCHAR'" for column in range(self._width))
        line_end = r"\r\n" if piece.data.endswith(b"\r\n") else r"\n"
        size = len(piece.data) + 64
        query = f"""
            SELECT {selected} FROM read_csv(
                '/dev/fd/{self._scratch.fileno()}', columns = {{{columns}}}, auto_detect = false, header = false,
                delim = chr({ord(piece.dialect.delimiter)}), quote = '{quote}', escape = '{quote}', comment = '',
                new_line = '{line_end}', strict_mode = true, parallel = false, compression = 'none',
                max_line_size = {size}, buffer_size = {size}
            )"""
        try:
            found = list(self._connection.execute(query).fetchnumpy().values())
        except self._failure as error:
            raise Refused(str(error).splitlines()[0]) from error
        if len(found[0]) != len(piece.lines):
            raise Refused(f"found {len(found[0])} rows of {len(piece.lines)}")
        return found[: len(expressions)]


def _filled(values: NDArray[Any], filler: str | float) -> NDArray[Any]:
    return np.where(values.mask, filler, values.data) if isinstance(values, np.ma.MaskedArray) else values
