"""Runs live steps on one sample at a time."""

from collections.abc import Sequence
from typing import Any

from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.restore import restore
from cachecomp.store.nesting import Nesting, nest


class PythonSteps:
    """The live steps of some pipelines as callables, and the nesting that their results are given."""

    def __init__(self, pipelines: Sequence[Pipeline], nesting: Nesting | None) -> None:
        self.pipelines = [(pipeline, [restore(step) for step in pipeline.live]) for pipeline in pipelines]
        self._nesting = nesting

    def finish(self, sample: Any) -> Any:
        """Run the steps on a sample. A None, as a dataset gives for a bad file, stays None."""
        for pipeline, calls in self.pipelines:
            sample = pipeline.apply(calls, sample)
        return sample if sample is None or self._nesting is None else nest(self._nesting, sample)
