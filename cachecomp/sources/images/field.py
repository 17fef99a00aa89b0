"""An indexed field whose rows are image files."""

from collections.abc import Callable, Sequence
from pathlib import Path

from cachecomp.sources.images.hash_cache import FileHashCache
from cachecomp.sources.images.readers import CustomLoader, ImageDecoder
from cachecomp.sources.keys import KnownKeys, RowKeys, digest
from cachecomp.sources.source import IndexedSource
from cachecomp.steps.fingerprint import fingerprint
from cachecomp.text import counted


class ImageFiles(IndexedSource):
    """Each row is known by a hash of its file."""

    def __init__(
        self, paths: Sequence[str], reader: ImageDecoder | CustomLoader, place: Callable[[int], str] | None = None
    ) -> None:
        """`place` tells where a row is listed, such as a line of a table."""
        self.items = self.paths = paths
        self.reader = self._reader = reader
        self._place = place

    def fingerprint(self) -> str:
        if isinstance(self._reader, ImageDecoder):
            return digest(self._reader.mode, self._reader.exif)
        return fingerprint(self._reader.own_code)

    def keys(self, memo: Path, known: KnownKeys) -> RowKeys:
        return self._hash_cache(memo).keys(self._reader.key, known, self._place)

    def remember(self, memo: Path, keys: RowKeys) -> None:
        self._hash_cache(memo).save(keys)

    def warning(self, rows: int) -> str | None:
        if not isinstance(self._reader, ImageDecoder) or self._reader.exif:
            return None
        images = counted(rows, "image")
        return f"EXIF rotation is ignored, as in torchvision, on {images}; `exif: true` in a recipe applies it"

    def _hash_cache(self, memo: Path) -> FileHashCache:
        # The two readers give a file different keys.
        suffix = "content" if isinstance(self._reader, ImageDecoder) else "named"
        return FileHashCache(memo.with_name(f"{memo.name}-{suffix}"), self.items)
