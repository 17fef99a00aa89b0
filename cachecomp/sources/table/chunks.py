"""A file as runs of whole lines in UTF-8, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecomp import tuning
from cachecomp.errors import CacheError

MAX_ROW_BYTES = 16 << 20
_HEAD_BYTES = 1 << 20
_UNPACK: dict[str, Callable[[Any], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive whole lines of a file, in UTF-8."""

    data: bytes  # Ends with a line end.
    first_line: int
    ends: NDArray[np.intp]  # Where each line's last byte is.
    stored: int = 0  # How far into the file on disk reading had got.

    def __add__(self, more: "Chunk") -> "Chunk":
        return Chunk(
            self.data + more.data, self.first_line, np.append(self.ends, more.ends + len(self.data)), more.stored
        )

    @property
    def count(self) -> int:
        return len(self.ends)

    def lines(self) -> list[str]:
        """The lines as text, each with its line end."""
        return list(io.StringIO(self.data.decode(), newline=""))

    def after(self, line: int) -> "Chunk":
        """The part that follows this line of the file."""
        skipped = min(line + 1 - self.first_line, self.count)
        if skipped <= 0:
            return self
        size = self.ends[skipped - 1] + 1
        return Chunk(self.data[size:], line + 1, self.ends[skipped:] - size, self.stored)


@dataclass(frozen=True)
class TextFile:
    """A text file that may be compressed, and the errors that name it."""

    path: Path
    name: str  # As the recipe spells it.
    encoding: str

    def place(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def error(self, line: int, problem: str) -> CacheError:
        return CacheError(f"{self.place(line)}: {problem}")

    def unreadable(self, cause: Exception) -> CacheError:
        reason = getattr(cause, "strerror", None) or cause
        return CacheError(f"Cannot read {self.path}: {reason}. Check the file, and the split's `csv`.")

    def chunks(self, width: int = 1) -> Generator[Chunk, None, None]:
        """Yield the file in chunks. They grow with the `width` of a row, as each chunk has a cost for every column."""
        return self._cut(tuning.CSV_CHUNK_BYTES * (1 + min(width // 500, 7)))

    def _cut(self, size: int) -> Generator[Chunk, None, None]:
        """Yield chunks of about `size` bytes, each cut at a line end."""
        line, rest = 1, b""
        for block, stored in self._blocks(size):
            if block:
                # A final CR may be half of a CRLF.
                end = max(block.rfind(b"\n"), block.rfind(b"\r", max(0, block.rfind(b"\n")), -1)) + 1
                if end:
                    data, rest = b"".join((rest, memoryview(block)[:end])), block[end:]
                else:
                    data, rest = b"", rest + block
            elif rest:  # The last line has no line end.
                data, rest = rest + b"\n", b""
            else:
                return
            if len(rest) > MAX_ROW_BYTES:
                raise self.error(line, f"the line is longer than the limit of {MAX_ROW_BYTES >> 20} MB.")
            if data:
                if line == 1:
                    data = data.removeprefix(codecs.BOM_UTF8)
                self._check_utf8(data, line)
                ends = line_ends(data)
                yield Chunk(data, line, ends, stored)
                line += len(ends)

    def head(self) -> Chunk:
        """Read the first lines, which are enough to find the delimiter and the header."""
        head = Chunk(b"", 1, line_ends(b""))
        for chunk in self._cut(_HEAD_BYTES):
            head += chunk
            if head.count > 3 and len(head.data) > _HEAD_BYTES // 2:
                break
        return head

    def _blocks(self, size: int) -> Generator[tuple[bytes, int], None, None]:
        """Yield UTF-8 bytes with the position on disk, and an empty block at the end."""
        try:
            with self.path.open("rb") as raw, _UNPACK.get(self.path.suffix.lower(), lambda file: file)(raw) as file:
                if codecs.lookup(self.encoding).name == "utf-8":
                    while block := file.read(size):
                        yield block, raw.tell()
                else:
                    with io.TextIOWrapper(file, self.encoding, newline="") as text:
                        while letters := text.read(size):
                            yield letters.encode(), raw.tell()
                yield b"", self.path.stat().st_size
        except UnicodeError as error:
            raise CacheError(f"{self.name} is not {self.encoding} text ({error}). Correct `encoding`.") from error
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise self.unreadable(error) from error

    def _check_utf8(self, data: bytes, line: int) -> None:
        try:
            if not data.isascii():
                data.decode()
        except UnicodeDecodeError as error:
            raise self.error(
                line + len(line_ends(data[: error.start])),
                f"byte 0x{data[error.start]:02x} is not UTF-8 text. Save the file as CSV in UTF-8, or give the split "
                "its `encoding`, such as cp1252, utf-16 or gb18030.",
            ) from None


def line_ends(data: bytes) -> NDArray[np.intp]:
    """The offset of each line's last byte. LF, CRLF and CR all end a line."""
    codes = np.frombuffer(data, np.uint8)
    ends = codes == ord("\n")
    if b"\r" in data:
        returns = codes == ord("\r")
        returns[:-1] &= ~ends[1:]
        ends |= returns
    return np.flatnonzero(ends)
