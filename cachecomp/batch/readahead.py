"""Reading from disk exactly the rows that come next, for as long as they turn out not to be in memory."""

import mmap
from collections.abc import Sequence

import numpy as np

from cachecomp.batch.fields import FieldReader
from cachecomp.kernels.cpu.rows import will_need
from cachecomp.kernels.ops import Ints
from cachecomp.store import memory

_SMALL = 16 << 20  # The kernel's own read-ahead fetches a field of this size in no time.
_TRIED_ROWS = 8
_PATIENCE = 3


def _blocks_read() -> int:
    import resource

    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_inblock


class ReadAhead:
    """Surrounds a gather. Page faults alone would read one row at a time, and many times its bytes."""

    def __init__(self, fields: Sequence[FieldReader], block_size: int = 1) -> None:
        self.fields = [field for field in fields if field.size > _SMALL and hasattr(mmap, "MADV_WILLNEED")]
        self.block_size = block_size  # Rows whose neighbours are wanted soon as well, so that they are read together.
        self._wary = 1  # For how many more gathers; advice for rows that are in memory would cost a tenth.
        self._met_disk = False

    def before(self, indices: Ints) -> int:
        blocks = _blocks_read()
        if self._wary <= 0 and len(indices) >= 8 * _TRIED_ROWS:  # A few rows tell whether the rest is in memory.
            self._ask(indices[:: -(len(indices) // _TRIED_ROWS)].copy())
        if self._wary > 0 or _blocks_read() > blocks:
            self._ask(indices if self.block_size == 1 else self._blocks_of(indices))
        return blocks

    def after(self, blocks: int) -> None:
        was_cold = _blocks_read() > blocks
        self._wary = _PATIENCE if was_cold else self._wary - 1
        if was_cold and not self._met_disk:
            # Where memory is short, a row can be evicted before it is used, and its fault would bring in hundreds.
            self._met_disk = True
            for shard in (
                shard for field in self.fields for part in field.parts for shard in part.shards if shard.size
            ):
                memory.read_no_further(shard)

    def _blocks_of(self, indices: Ints) -> Ints:
        starts = np.unique(indices // self.block_size) * self.block_size
        rows: Ints = (starts[:, None] + np.arange(self.block_size)).ravel()
        return rows[rows < self.fields[0].rows]

    def _ask(self, indices: Ints) -> None:
        for field in self.fields:
            rows = field.locate(indices)
            will_need(rows.addresses, field.sizes(rows))
