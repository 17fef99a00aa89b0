"""CSV tables as a source of samples.

A file passes through chunks.py (lines), csv_blocks.py (whole rows), arrow_parser.py (columns), row_filter.py (the
split's rows) and fields/ (arrays). reader.py connects these stages, and table.py is what a build sees.
"""

from cachecomp.sources.table.table import Table

__all__ = ["Table"]
