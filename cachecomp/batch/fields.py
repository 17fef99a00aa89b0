"""Names that the loader still imports from here."""

from cachecomp.batch.columns import Column, values
from cachecomp.store.concat import partition

__all__ = ["Column", "partition", "values"]
