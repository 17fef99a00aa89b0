"""Reading from disk exactly the rows that come next, for as long as they turn out not to be in memory."""

import mmap
from collections.abc import Sequence

from cachecomp.batch.fields import Field
from cachecomp.kernels.cpu.rows import will_need
from cachecomp.kernels.ops import Ints

_SMALL = 16 << 20  # The kernel's own read-ahead fetches a field of this size in no time.
_PATIENCE = 3


def _blocks_read() -> int:
    import resource

    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_inblock


class ReadAhead:
    """Surrounds a gather. Page faults alone would read one row at a time, and several times its bytes."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = [field for field in fields if field.size > _SMALL and hasattr(mmap, "MADV_WILLNEED")]
        self._wary = 1  # For how many more gathers; advice for rows that are in memory would cost a tenth.

    def before(self, indices: Ints) -> int:
        blocks = _blocks_read()
        for field in self.fields if self._wary > 0 else ():
            rows = field.locate(indices)
            will_need(rows.addresses, field.sizes(rows))
        return blocks

    def after(self, blocks: int) -> None:
        self._wary = _PATIENCE if _blocks_read() > blocks else self._wary - 1
