"""DuckDB, which turns a piece into columns. Nothing that a user wrote becomes part of its SQL."""

import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecomp.sources.table.pieces import Piece

Columns = dict[int, NDArray[Any]]

EXACT_BELOW = 1e14  # From about here, a float64 may hide a fraction or a last digit.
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
    """Reads the `texts` and `numbers` columns of pieces, for one thread at a time."""

    def __init__(self, width: int, decimal: str, texts: Sequence[int], numbers: Sequence[int]) -> None:
        import duckdb

        self._width, self._decimal, self._texts, self._numbers = width, decimal, texts, numbers
        self._plain = set(numbers) - set(texts) if decimal == "." else set()  # All numbers or empty, so far.
        self._failure = duckdb.Error
        self._connection = duckdb.connect(config=_SETTINGS)
        self._connection.execute("SET enable_progress_bar = false")
        if self._connection.sql("FROM duckdb_optimizers() WHERE name = 'type_pushdown'").fetchall():
            self._connection.execute("SET disabled_optimizers = 'type_pushdown'")  # It makes try_cast raise.
        self._scratch = tempfile.TemporaryFile()  # noqa: SIM115

    def close(self) -> None:
        self._connection.close()
        self._scratch.close()

    def read(self, piece: Piece) -> tuple[Columns, Columns, Columns]:
        """The `texts`, `numbers` and `leftovers` of Cells."""
        self._scratch.seek(0)
        self._scratch.write(piece.data)
        self._scratch.truncate()
        underscores = b"_" in piece.data  # DuckDB would read 2021_03 as a number.
        if self._plain and not underscores:
            with suppress(Refused):  # Faster, but one word stops it.
                return self._columns(piece, "c{0}", self._plain)
        spelling = "c{0}" if self._decimal == "." else "replace(replace(c{0}, '.', '!'), ',', '.')"
        texts, numbers, leftovers = self._columns(piece, f"replace({spelling}, '_', '!')" if underscores else spelling)
        self._plain -= {column for column, cells in leftovers.items() if cells.any()}
        return texts, numbers, leftovers

    def _columns(self, piece: Piece, spelling: str, typed: Collection[int] = ()) -> tuple[Columns, Columns, Columns]:
        number = f"try_cast({spelling} AS DOUBLE)"
        casts = [f"c{column}" if column in typed else number.format(column) for column in self._numbers]
        found = self._select(piece, [*map("c{}".format, self._texts), *casts], typed)
        texts = {column: _filled(values, "") for column, values in zip(self._texts, found, strict=False)}
        numbers, leftovers, again = {}, {}, []
        for column, values in zip(self._numbers, found[len(texts) :], strict=True):
            numbers[column] = filled = _filled(values, np.nan)
            if np.abs(filled).max() < EXACT_BELOW:
                continue
            exact = np.abs(filled) < EXACT_BELOW
            numbers[column] = np.where(exact, filled, np.nan)
            if column in texts:
                leftovers[column] = texts[column]
            elif column in typed and (exact | np.ma.getmaskarray(values)).all():
                leftovers[column] = np.broadcast_to(np.array("", object), len(filled))
            else:
                again.append(column)
        if again:
            leftover = f"CASE WHEN abs({number}) < {EXACT_BELOW} THEN NULL ELSE c{{0}} END"
            found = self._select(piece, list(map(leftover.format, again)), ())
            leftovers |= {column: _filled(values, "") for column, values in zip(again, found, strict=True)}
        return texts, numbers, leftovers

    def _select(self, piece: Piece, expressions: list[str], typed: Collection[int]) -> list[NDArray[Any]]:
        self._scratch.seek(0)
        quote = (piece.dialect.quote or "").replace("'", "''")
        selected = ", ".join(f"{expression} AS x{index}" for index, expression in enumerate(expressions or ["1"]))
        types = ", ".join(f"c{column}: '{'DOUBLE' if column in typed else 'VARCHAR'}'" for column in range(self._width))
        line_end = "" if piece.data.endswith(b"\r\n") else r"new_line = '\n',"  # Told of CRLF, DuckDB loses rows.
        size = len(piece.data) + 64
        query = f"""
            SELECT {selected} FROM read_csv(
                '/dev/fd/{self._scratch.fileno()}', columns = {{{types}}}, auto_detect = false, header = false,
                delim = chr({ord(piece.dialect.delimiter)}), quote = '{quote}', escape = '{quote}', comment = '',
                {line_end} strict_mode = true, parallel = false, compression = 'none',
                max_line_size = {size}, buffer_size = {size}
            )"""
        try:
            found = list(self._connection.execute(query).fetchnumpy().values())
        except self._failure as error:
            raise Refused(str(error).partition("\n")[0]) from error
        if len(found[0]) != len(piece.lines):
            raise Refused(f"found {len(found[0])} rows of {len(piece.lines)}")
        return found[: len(expressions)]


def _filled(values: NDArray[Any], filler: str | float) -> NDArray[Any]:
    return np.where(values.mask, filler, values.data) if isinstance(values, np.ma.MaskedArray) else values
