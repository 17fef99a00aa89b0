"""Reading from disk exactly the rows that come next, for as long as they turn out not to be in memory."""

import mmap
from collections.abc import Iterable

import numpy as np

from cachecomp import tuning
from cachecomp.kernels.ops import Ints
from cachecomp.store.field_reader import FieldReader


def _blocks_read() -> int:
    """How many disk blocks this thread has read so far."""
    import resource

    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_inblock


class ReadAhead:
    """Prefetches a gather's rows all at once while gathers are reading from the disk.

    Page faults alone would read one row at a time, and many times its bytes. Prefetching rows that are in memory
    would add a tenth to a gather, so it stops once some gathers in a row have read nothing.
    """

    def __init__(self, fields: Iterable[FieldReader], block_size: int) -> None:
        """Rows are read in aligned blocks of `block_size`, for a sampler that will want a row's neighbours soon."""
        can_advise = hasattr(mmap, "MADV_WILLNEED")
        self._fields = [field for field in fields if can_advise and field.size > tuning.READ_AHEAD_FIELD_BYTES]
        self._block_size = block_size
        self._gathers_left = 1  # That are prefetched without first trying some rows.
        self._met_disk = False

    def before(self, indices: Ints) -> int:
        """Prefetch the rows if they seem to be on the disk. The result is for `after`."""
        if not self._fields:
            return 0
        blocks_read = _blocks_read()
        if self._gathers_left <= 0 and len(indices) >= 8 * tuning.READ_AHEAD_TRIED_ROWS:
            self._prefetch(indices[:: -(len(indices) // tuning.READ_AHEAD_TRIED_ROWS)].copy())
        if self._gathers_left > 0 or _blocks_read() > blocks_read:
            self._prefetch(indices if self._block_size == 1 else self._whole_blocks(indices))
        return blocks_read

    def after(self, blocks_read: int) -> None:
        """Note whether the gather has read from the disk."""
        if not self._fields:
            return
        if _blocks_read() > blocks_read:
            self._gathers_left = tuning.READ_AHEAD_WARM_GATHERS
            self._met_disk = True
        else:
            self._gathers_left -= 1

    def _whole_blocks(self, indices: Ints) -> Ints:
        starts = np.unique(indices // self._block_size) * self._block_size
        rows: Ints = (starts[:, None] + np.arange(self._block_size)).ravel()
        return rows[rows < self._fields[0].rows]

    def _prefetch(self, indices: Ints) -> None:
        # Where memory is short, a row can be evicted before it is used, and its fault would bring in hundreds.
        for field in self._fields:
            field.prefetch(indices, random_access=self._met_disk)
