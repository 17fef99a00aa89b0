"""The readers for the caches under a loader's dataset."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from cachecomp.batch.buffers import Allocate
from cachecomp.batch.columns import Columns
from cachecomp.batch.concat import gather_concatenated
from cachecomp.batch.inputs import image_keys
from cachecomp.batch.plan import OutputFormat, ReadPlan, StoredSchema
from cachecomp.batch.planner import plan_reads
from cachecomp.batch.reader import BatchReader
from cachecomp.cache import Cache, generation_of, pipelines_of
from cachecomp.kernels.ops import Ints
from cachecomp.loader.datasets import DatasetTree, IndexMap
from cachecomp.steps.counter_rng import CounterRng
from cachecomp.steps.fingerprint import held_generators
from cachecomp.store.structure import MemberKey


def input_images(caches: Sequence[Cache]) -> tuple[MemberKey | None, ...]:
    """Finds the keys of the model's input images, if the caches agree on them."""
    found = {image_keys(generation_of(cache).manifest, pipelines_of(cache)) for cache in caches}
    return found.pop() if len(found) == 1 else ()


class DatasetView:
    """Reads several caches as one. Those that are alike share a reader, and so a kernel call."""

    def __init__(self, caches: Sequence[Cache], output_format: OutputFormat, block_size: int) -> None:
        """`block_size`: how many neighbouring rows the sampler asks for together, for the read-ahead."""
        self.output_format = output_format
        self.block_size = block_size
        self._caches = list(caches)
        self._pipelines = [pipelines_of(cache) for cache in caches]
        self._default_dtype = torch.get_default_dtype()  # ToTensor gives it.
        self._generators: tuple[Any, list[Any]] | None = None
        groups = _groups_alike(caches)
        ordered = [cache for group in groups for cache in group]
        ends = np.cumsum([len(cache) for cache in ordered]).tolist()
        self._starts = {id(cache): end - len(cache) for cache, end in zip(ordered, ends, strict=True)}
        self._ends = np.cumsum([sum(map(len, group)) for group in groups])
        self.readers = [self._reader_for(group) for group in groups]
        self.reader = self.readers[0]  # Turns the columns of all into samples and batches.

    def _reader_for(self, group: list[Cache]) -> BatchReader:
        generations = [generation_of(cache) for cache in group]
        plan = plan_reads(StoredSchema.of(generations[0].manifest), pipelines_of(group[0]), self.output_format)
        return BatchReader(generations, plan, block_size=self.block_size)

    def __reduce__(self) -> tuple[Any, ...]:
        return DatasetView, (self._caches, self.output_format, self.block_size)

    @property
    def can_mix(self) -> bool:
        """Whether the samples of all readers can share columns."""
        plans = [reader.plan for reader in self.readers]
        if len(plans) == 1:
            return True
        return all(_layout(plan) == _layout(plans[0]) and not plan.runs_python for plan in plans)

    def is_current(self, caches: Sequence[Cache]) -> bool:
        """Tells whether these are still its caches, and their transforms still do the same."""
        if len(caches) != len(self._caches) or torch.get_default_dtype() != self._default_dtype:
            return False
        triples = zip(caches, self._caches, self._pipelines, strict=True)
        return all(cache is known and pipelines_of(cache) is pipelines for cache, known, pipelines in triples)

    def refreshed(self, caches: Sequence[Cache]) -> "DatasetView":
        """Gives this view if it is current, and else a new one."""
        return self if self.is_current(caches) else DatasetView(caches, self.output_format, self.block_size)

    @property
    def own_steps(self) -> list[Any]:
        """The live steps that are called as the user's own objects."""
        pipelines = [planned.pipeline for planned in self.reader.plan.pipelines if planned.python_steps]
        return [step.call for pipeline in pipelines for step in pipeline.own_live_steps if step.call is not None]

    def generators(self, collate_fn: Callable[[Any], Any]) -> list[Any]:
        """Finds the random generators that the user's code holds. Unseeded, forked workers would repeat each other."""
        if self._generators is None or self._generators[0] is not collate_fn:
            self._generators = collate_fn, held_generators([self.own_steps, collate_fn])
        return self._generators[1]

    def index_map(self, tree: DatasetTree) -> IndexMap:
        """Makes the map from the dataset's indices to the rows that `gather` takes."""
        return IndexMap(tree, self._starts)

    def gather(self, rows: Ints, draws: CounterRng, allocate: Allocate) -> Columns:
        """Reads the rows and runs the kernels on them. Any thread may call it."""
        if len(self.readers) == 1:
            return self.reader.gather(rows, draws, allocate)
        return gather_concatenated(self.readers, self._ends, rows, draws, allocate)


def _groups_alike(caches: Sequence[Cache]) -> list[list[Cache]]:
    """Groups the distinct caches by their schema and live steps, in the order in which they first appear."""
    kinds: list[Any] = []
    groups: list[list[Cache]] = []
    for cache in {id(cache): cache for cache in caches}.values():
        live = [pipeline for pipeline in pipelines_of(cache) if pipeline.does_work]
        steps = [(p.members, p.results, p.keywords, p.live, [id(step.call) for step in p.own_live_steps]) for p in live]
        kind = StoredSchema.of(generation_of(cache).manifest), steps
        if kind not in kinds:
            kinds.append(kind)
            groups.append([])
        groups[kinds.index(kind)].append(cache)
    return groups


def _layout(plan: ReadPlan) -> Any:
    return plan.sample, {output.name: output.leaf for output in plan.outputs}
