"""Executing a read plan on opened caches: from row indices and a seed to columns, samples and batches."""

import math
from collections.abc import Sequence

from cachecomp.batch.buffers import Allocate
from cachecomp.batch.collate import Collator
from cachecomp.batch.columns import Columns
from cachecomp.batch.cpu import make_column
from cachecomp.batch.irregular import IrregularRows
from cachecomp.batch.outputs import OutputLoop
from cachecomp.batch.plan import ReadPlan, StoredSchema
from cachecomp.batch.readahead import ReadAhead
from cachecomp.errors import CacheError
from cachecomp.kernels.ops import Ints
from cachecomp.steps.counter_rng import CounterRng
from cachecomp.store.concat import ConcatField
from cachecomp.store.field_reader import FieldReader
from cachecomp.store.generation import Generation


class BatchReader:
    """Reads one cache by a plan, or several with the same schema as if they were concatenated.

    `gather` makes columns. `samples`, `batch`, `batches` and `finish` are those of the plan's `Collator`.
    """

    def __init__(self, generations: Sequence[Generation], plan: ReadPlan, block_size: int = 1) -> None:
        """The plan's fields are named as by `StoredSchema.of`. `block_size` is for `ReadAhead`."""
        _require_own_steps(generations[0], plan)
        self.generations = generations
        self.plan = plan
        self.block_size = block_size
        self._stored_names = [StoredSchema.stored_names(generation.manifest) for generation in generations]
        self.fields = {output.field: self._field(output.field) for output in plan.outputs}
        self._loop = OutputLoop(plan, self.fields, ReadAhead(self.fields.values(), block_size))
        self.irregular: IrregularRows | None = None
        if any(generation.manifest.patches for generation in generations):
            caches = [(generation.samples, generation.manifest.rows) for generation in generations]
            self.irregular = IrregularRows(caches, plan)
        collator = Collator(plan)
        self.samples = collator.samples
        self.batch = collator.batch
        self.batches = collator.batches
        self.finish = collator.finish

    def gather(self, indices: Ints, draws: CounterRng, allocate: Allocate) -> Columns:
        """Make each output's column on the CPU. No Python step runs yet, so any thread may call it."""
        columns = self._loop.run(indices, draws, make_column, allocate)
        if self.irregular:
            self.irregular.mark(indices, columns)
        return columns

    def stored(self, field: str) -> list[tuple[Generation, str]]:
        """Each generation that is read, with the name that one of the plan's fields has in it."""
        pairs = zip(self.generations, self._stored_names, strict=True)
        return [(generation, names[field]) for generation, names in pairs]

    @property
    def row_bytes(self) -> int:
        """Roughly the bytes that one sample takes in a batch; at least 1."""
        total = 0
        for output in self.plan.outputs:
            field, program = self.fields[output.field], output.program
            if program is None:
                total += field.row_bytes
            elif program.size:
                total += math.prod(program.size) * (field.shape[0] or 1) * program.lowering.dtype.itemsize
            else:
                total += field.row_bytes * program.lowering.dtype.itemsize
        return max(total, 1)

    def _field(self, name: str) -> FieldReader:
        parts = [generation.fields[stored] for generation, stored in self.stored(name)]
        return parts[0] if len(parts) == 1 else ConcatField(parts)


def _require_own_steps(generation: Generation, plan: ReadPlan) -> None:
    """Raise CacheError if a live step is the user's own code, and was not given again when the cache was opened."""
    for planned in plan.pipelines:
        pipeline = planned.pipeline
        if absent := list(dict.fromkeys(step.name for step in pipeline.own_live_steps if step.lacks_code)):
            argument = "pipeline" if pipeline.primary else f"{{{pipeline.outputs[0]!r}: pipeline}}"
            raise CacheError(
                f"The cache at {generation.root} was built with live steps of your own ({', '.join(absent)}), and "
                f"a cache holds no code. Give the whole pipeline again: cachecomp.open(path, transform={argument})."
            )
