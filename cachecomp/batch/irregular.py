"""Finds the irregular rows among those that are gathered, and makes their samples."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cachecomp.batch.columns import IRREGULAR, Columns, IrregularColumn, ValueOf
from cachecomp.batch.plan import ReadPlan
from cachecomp.batch.python_steps import PythonSteps
from cachecomp.kernels.ops import Ints
from cachecomp.store.irregular import ContainerPatch, Patch, patched
from cachecomp.store.samples import StoredSamples
from cachecomp.store.structure import Group


class IrregularRows:
    """The irregular rows of one cache, or of several that are read as if they were concatenated.

    The columns have zeros where such a row does not fit, and go through the kernels like any others. Its sample keeps
    what the kernels made of the members that do fit. If they ran on zeros, all of its steps run again in Python.
    """

    def __init__(self, caches: Sequence[tuple[StoredSamples, int]], plan: ReadPlan) -> None:
        """`caches` has the samples of each cache, and their number."""
        self._samples = [samples for samples, _ in caches]
        self._starts = np.cumsum([0, *(rows for _, rows in caches)])
        self._plan = plan
        masks = []
        for samples, rows in caches:
            masks.append(np.zeros(rows, np.bool_) if samples.irregular is None else samples.irregular)
        self.mask = masks[0] if len(masks) == 1 else np.concatenate(masks)

    def mark(self, indices: Ints, columns: Columns) -> None:
        """Add the column `IRREGULAR` to those of some rows, if any of the rows is."""
        positions = np.flatnonzero(self.mask[indices])
        if len(positions):
            makers: list[Any] = [functools.partial(self._sample, index) for index in indices[positions].tolist()]
            columns[IRREGULAR] = IrregularColumn(positions.tolist(), makers)

    def _sample(self, index: int, value_of: ValueOf) -> Any:
        """A row's finished sample. `value_of` gives what its columns hold under a node of the plan."""
        part = int(np.searchsorted(self._starts, index, side="right")) - 1
        samples, row = self._samples[part], index - int(self._starts[part])
        plan, patch = self._plan, samples.patch(row)
        if not self._can_use_columns(patch):
            return self._all_steps.finish(samples.read(row))
        if plan.parts is None:
            return self._remaining_steps.finish(patched(patch, plan.sample, value_of))
        assert isinstance(patch, ContainerPatch)
        patches = patch.by_key
        parts = {key: patched(patches[source], node, value_of) for key, (source, node) in plan.parts.members.items()}
        return self._remaining_steps.finish(parts)

    def _can_use_columns(self, patch: Patch) -> bool:
        """Whether each member on which steps have run as a column is regular in this row."""
        plan, stored = self._plan, self._plan.stored.sample
        if not isinstance(patch, ContainerPatch) or not isinstance(stored, Group):
            return False
        patches = patch.by_key
        if plan.parts is not None:  # Its nesting has the stored container's form built in.
            if (patch.type, patch.name, list(patches)) != (stored.type, stored.name, list(stored.member_keys)):
                return False
            if any(source not in patches for source, _ in plan.parts.members.values()):
                return False
        return all(key in patches and patches[key] is None for key in plan.transformed)

    # Restored only when an irregular row is read, as that imports the steps' libraries.

    @functools.cached_property
    def _remaining_steps(self) -> PythonSteps:
        return PythonSteps(self._plan.per_sample, self._plan.parts.nesting if self._plan.parts else None)

    @functools.cached_property
    def _all_steps(self) -> PythonSteps:
        return PythonSteps(self._plan.given, self._plan.stored.nesting)
