"""The one loop over a plan's outputs, which both back ends run."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from cachecomp.batch.plan import PlannedOutput, ReadPlan
from cachecomp.batch.readahead import ReadAhead
from cachecomp.kernels.ops import Ints, Rows
from cachecomp.steps.counter_rng import CounterRng
from cachecomp.steps.rng import mix
from cachecomp.store.field_reader import FieldReader

Result = TypeVar("Result")
Argument = TypeVar("Argument")


class Fetched(NamedTuple):
    """The rows of one field for some samples, with those samples' random numbers."""

    field: FieldReader
    indices: Ints
    rows: Rows
    draws: CounterRng

    def draws_for(self, output: PlannedOutput) -> CounterRng:
        """The random numbers of the output's stream."""
        return CounterRng(mix(self.draws.seed, output.stream), self.draws.positions)


class OutputLoop:
    """Reads ahead, fetches each field once, and has a back end make every output that the field feeds."""

    def __init__(self, plan: ReadPlan, fields: Mapping[str, FieldReader], ahead: ReadAhead) -> None:
        self._ahead = ahead
        outputs: dict[str, list[PlannedOutput]] = {}
        for output in plan.outputs:
            outputs.setdefault(output.field, []).append(output)
        self._work = [(fields[name], fed) for name, fed in outputs.items()]

    def run(
        self,
        indices: Ints,
        draws: CounterRng,
        make: Callable[[PlannedOutput, Fetched, Argument], Result],
        argument: Argument,
    ) -> dict[str, Result]:
        """Return `make(output, fetched, argument)` under each output's name. The rows' lease ends after the call."""
        blocks_read = self._ahead.before(indices)
        results = {}
        for field, outputs in self._work:
            fetched = Fetched(field, indices, field.fetch(indices), draws)
            for output in outputs:
                results[output.name] = make(output, fetched, argument)
        self._ahead.after(blocks_read)
        return results
