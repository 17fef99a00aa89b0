"""CSV tables as a source of samples."""

from cachecomp.sources.table.table import Table

__all__ = ["Table"]
