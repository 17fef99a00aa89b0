"""The rows that one split takes from its file."""

import copy
import stat
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from cachecomp import tuning
from cachecomp.errors import CacheError
from cachecomp.machine import cores
from cachecomp.sources.table.cells import Cells
from cachecomp.sources.table.chunks import Chunk, TextFile
from cachecomp.sources.table.csv_blocks import CsvBlock, csv_blocks, explain
from cachecomp.sources.table.dialect import CsvLayout, find_layout
from cachecomp.sources.table.header import asked
from cachecomp.sources.table.row_filter import RowFilter
from cachecomp.sources.table.spec import CsvOptions, FieldSpec, Label, Multilabel, Number
from cachecomp.sources.table.spelling import decimal_marks
from cachecomp.sources.table.vocabulary import name_of


class CsvReader:
    """Reads the rows that one split takes from a CSV file. Each call of `cells` is a new pass over the file."""

    def __init__(self, fields: dict[str, FieldSpec], options: CsvOptions, folder: Path) -> None:
        self.all_fields, self.options = fields, options
        self.fields = {name: spec for name, spec in fields.items() if name not in options.omit}
        self.file = TextFile(folder / Path(options.csv or "").expanduser(), options.csv or "", options.encoding)
        self._first_stamp: tuple[int, ...] | None = None
        self._taken: list[tuple[int, NDArray[np.uint8]]] | None = None  # A block's first row, and a bit a row.
        self._where_names: dict[int, set[str]] = {}

    @cached_property
    def digest(self) -> str:
        """A hash of the file's bytes."""
        self._check_unchanged()
        digest = xxhash.xxh3_128()
        try:
            with self.file.path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
        except OSError as error:
            raise self.file.unreadable(error) from error
        return digest.hexdigest()

    @cached_property
    def head(self) -> Chunk:
        """The file's first lines."""
        self._check_unchanged()
        return self.file.head()

    @cached_property
    def layout(self) -> CsvLayout:
        """The file's dialect and header."""
        wanted = [name for spec in self.fields.values() for name in asked(spec)] + self._selecting_names()
        return find_layout(self.file, self.head.lines(), self.options, list(dict.fromkeys(wanted)))

    def names(self, field: str) -> list[str]:
        """This file's names for the columns of a field."""
        spec, header = self.all_fields[field], self.layout.header
        if spec.column is not None:
            return [header.names[header.find(str(spec.column))]]
        others = [other for name, other in self.all_fields.items() if name != field]
        labels = [str(other.column) for other in others if isinstance(other, Label | Multilabel)]
        named = [name for other in others for name in asked(other)] + self._selecting_names()
        return [found for name in asked(spec) for found in header.expand(name, named if name == "*" else labels)]

    def sample(self) -> tuple[list[list[str]], float]:
        """The first rows that `where` takes, and about how many rows of the split each stands for."""
        rows = self._head_rows()
        start, stop = self.options.part or (0, 1)
        scale = (stop - start) * self.file.path.stat().st_size / max(1, self.head.stored)
        for column, condition in RowFilter(self.options, self.layout, lambda _: ()).where.items():
            test = cache(condition.test)
            rows = [row for row in rows if test(row[column])] or rows  # A sorted file may have none so early.
        return rows, scale

    def _head_rows(self) -> list[list[str]]:
        """The rows of data among the file's first lines."""
        layout = self.layout
        body = self.head.after(layout.header_line)
        rows = [cells for _, cells in layout.dialect.rows(body.lines()) if len(cells) == layout.width]
        if not rows:
            return []
        if layout.repeated.titles or layout.repeated.may_occur(body.data, np.append(0, body.ends[:-1] + 1)):
            return list(filter(layout.repeated.holds_data, rows))
        return rows

    def indices(self) -> Iterator[NDArray[np.int64]]:
        """Yield the number of each selected row among the file's rows, in blocks.

        It takes a pass unless one has finished.
        """
        if self._taken is None:
            deque(self.cells((), ()), maxlen=0)
        for first, bits in self._taken or ():
            yield first + np.flatnonzero(np.unpackbits(bits))

    def texts_in(self, columns: Collection[int]) -> dict[int, set[str]]:
        """The distinct texts of some columns, on all sides of `part`. It takes a pass."""
        return self._distinct(columns, self.options.where)

    def _names_in(self, column: int) -> set[str]:
        if column not in self._where_names:
            self._where_names[column] = set(map(name_of, self._distinct([column], None)[column]))
        return self._where_names[column]

    def _distinct(self, columns: Collection[int], where: object) -> dict[int, set[str]]:
        wider = copy.copy(self)
        wider.options = msgspec.structs.replace(self.options, where=where, part=None, part_by=None)
        found: dict[int, set[str]] = {column: set() for column in columns}
        for cells in wider.cells(columns, ()):
            for column, texts in found.items():
                texts.update(cells.texts[column].distinct()[0])
        return found

    def cells(self, texts: Iterable[int], numbers: Iterable[int]) -> Iterator[Cells]:
        """Yield the selected rows, with some columns as `texts` and some as `numbers`.

        Threads parse a few blocks ahead.
        """
        from cachecomp.sources.table.arrow_parser import ArrowCsvParser, ParseError

        layout, decimal = self.layout, self._decimal
        row_filter = RowFilter(self.options, layout, self._names_in)
        as_text, as_number = sorted({*texts, *row_filter.texts}), sorted({*numbers, *row_filter.numbers})
        threads = min(cores(), tuning.MOST_CSV_THREADS)
        parser = ArrowCsvParser(layout.width, decimal, as_text, as_number)

        def parse(csv_block: CsvBlock) -> Cells:
            try:
                columns = parser.read(csv_block)
            except ParseError as cause:
                raise explain(self.file, layout, csv_block, cause) from None
            stated = self.options.decimal is not None
            return Cells(
                self.file, layout.header.names, csv_block, np.arange(len(csv_block.lines)), *columns, decimal, stated
            )

        def submit(chunks: Iterator[Chunk]) -> Iterator[Future[Cells]]:
            try:
                for csv_block in csv_blocks(self.file, layout, self.options.blank_rows, chunks):
                    yield pool.submit(parse, csv_block)
            except CacheError:
                for earlier in ahead:  # A fault further up comes first.
                    earlier.result()
                raise

        read = 0
        taken = []
        ahead: deque[Future[Cells]] = deque()
        with ThreadPoolExecutor(threads, "cachecomp-csv") as pool, closing(self.file.chunks(layout.width)) as chunks:
            parsing = submit(chunks)
            ahead.extend(islice(parsing, threads))
            while ahead:
                ahead.extend(islice(parsing, 1))
                cells = ahead.popleft().result()
                first = read
                is_taken = np.zeros(len(cells), bool)
                read += len(cells)
                if cells := row_filter.apply(cells):
                    is_taken[cells.rows] = True
                    taken.append((first, np.packbits(is_taken)))
                    yield cells
        self._check_unchanged()
        if not read:
            raise CacheError(f"{self.file.name} has no rows below its header.")
        row_filter.check_met(self.file.name)
        if not taken:
            raise CacheError(f"The split selects no rows of the {read:,} in {self.file.name}. Widen `part` or `where`.")
        self._taken = taken

    @cached_property
    def _decimal(self) -> str:
        """The decimal mark: the recipe's, or the one that the first rows prove.

        A later cell that disagrees is an error.
        """
        if self.options.decimal:
            return self.options.decimal
        delimiter = self.layout.dialect.delimiter
        if delimiter == "," and b'"' not in self.head.data:
            return "."
        numbers = [name for name, spec in self.fields.items() if isinstance(spec, Number)]
        columns = [self.layout.header.find(name) for field in numbers for name in self.names(field)]
        proven, doubtful = decimal_marks(row[column] for row in self._head_rows() for column in columns)
        if doubtful and not proven and delimiter == ";":  # Semicolons are the custom where points separate thousands.
            raise CacheError(
                f"{self.file.name}: {doubtful!r} is ambiguous, as its mark may or may not separate thousands. "
                'Give the split its decimal mark: `decimal: "."` or `decimal: ","`.'
            )
        return "," if proven == {","} else "."

    def _selecting_names(self) -> list[str]:
        """The columns that `where` and `part_by` name."""
        return [str(name) for name in (*(self.options.where or ()), self.options.part_by) if name is not None]

    def _check_unchanged(self) -> None:
        """Raise if the file has changed since it was first read.

        The digest, the statistics and the rows must all come from one version of it.
        """
        try:
            status = self.file.path.stat()
        except OSError as error:
            raise self.file.unreadable(error) from error
        if not stat.S_ISREG(status.st_mode):
            raise CacheError(f"{self.file.path} is not a regular file. The split's `csv` must name one.")
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns)
        self._first_stamp = self._first_stamp or stamp
        if stamp != self._first_stamp:
            raise CacheError(f"{self.file.name} changed while it was being read. Build again.")
