"""Splits a dataset into what is stored and the pipelines that stay live, by tracing it.

Tracing a few samples only proposes a split. Every sample is traced again as it is stored, and must give the same graph.
"""

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset

from cachecomp.sources.datasets.reader import DatasetReader, fails_without
from cachecomp.sources.datasets.traced import TRACING_RULES, TracedDataset, content, equal_inputs, is_library_step
from cachecomp.sources.wrapping import is_one_shot, nested
from cachecomp.steps import albumentations, rng
from cachecomp.steps.fingerprint import held_generators
from cachecomp.steps.pipeline import Origin, Pipeline
from cachecomp.steps.recognise import flatten
from cachecomp.steps.tracing.graph import graph_of, operation_step, returned_by
from cachecomp.steps.tracing.trace import CannotSplit, Trace
from cachecomp.steps.tracing.wrappers import catches_errors, tests_for_none
from cachecomp.store.nesting import Nesting

Read = Callable[[Any], Any]  # Reads one sample of the dataset that it is given.
_TRACED_SAMPLES = 5
_MOST_TRIED = 100  # Samples, to find some that can be read and are not None.
_REPEATS = 24  # Of a sample that came out otherwise, to see whether the seed decides it at all.
_CHECKED_IF_REPEATED = 32  # A transform that is called twice may be made to draw alike, which chance can hide.


class SplitDataset(NamedTuple):
    """A dataset without its transforms, and those as pipelines."""

    reader: DatasetReader
    pipelines: Sequence[Pipeline] = ()
    nesting: Nesting | None = None
    examples: Sequence[Any] = ()  # The reader's samples that were read.
    taken_out: Sequence[Any] = ()
    unsplit_because: str | None = None


class Splitter:
    """Proposes splits of a dataset: first the one that takes most out of it, and last the dataset as it is."""

    def __init__(self, dataset: Any, iterable: bool) -> None:
        self._dataset, self._iterable = dataset, iterable
        self._reason: str | None = None
        self._splits = self._all_splits()

    def next_split(self, reason: str | None = None) -> SplitDataset:
        """Give the next split. `reason` says why the previous one failed."""
        self._reason = self._reason or reason
        split = next(self._splits, None) or SplitDataset(DatasetReader(self._dataset))
        return split._replace(unsplit_because=self._reason)

    def _all_splits(self) -> Iterator[SplitDataset]:
        tried = []
        for number, rule in enumerate(TRACING_RULES):
            try:
                substitution = rule.substitution(self._dataset)
                taken = [list(map(id, equal)) for equal in substitution.transforms]
                if not substitution.has_callables:  # No other rule would find a transform either.
                    return
                if not taken or (taken, rule.unpacks) in tried:
                    continue
                tried.append((taken, rule.unpacks))
                if self._iterable and is_one_shot(self._dataset):
                    raise CannotSplit("it can be read only once")
                yield from self._splits_by(TracedDataset(self._dataset, number, substitution))
            except CannotSplit as error:
                self._reason = self._reason or str(error)
            except Exception as error:  # Such as a class that cannot be subclassed.
                self._reason = self._reason or f"it cannot be copied ({error!r})"

    def _splits_by(self, traced: TracedDataset) -> Iterator[SplitDataset]:
        """Yield the split that stores equal images once, if there are any, and then the one that does not."""
        reads = self._readable(_TRACED_SAMPLES)
        runs = [_traced_run(traced, read) for read in reads]
        if not runs:
            raise CannotSplit("none of its first samples can be read")
        passes_none = any(_starts_with_none(call, trace) for trace, _ in runs for call in trace.calls)
        with rng.kept():
            catches = catches_errors(functools.partial(_run_on, traced, reads[0]))
        generators = [*self._generators, *traced.generators]
        equal = {equal_inputs(trace.inputs) for trace, _ in runs}
        for same in [*equal, ()] if len(equal) == 1 and equal != {()} else [()]:
            graphs = [graph_of(tuple(trace.calls), returned, same).graph for trace, returned in runs]
            graph = max(graphs, key=lambda graph: len(graph.uses))  # The others may lack an optional member.
            if not graph.uses:
                raise CannotSplit("it does not apply them to its samples")
            expecting = dataclasses.replace(
                traced, graph=graph, same=same, passes_none=passes_none, catches_errors=catches
            )
            pipelines = _pipelines(expecting)
            _require_independent(expecting, pipelines)
            targets = [use.target for use in graph.uses if isinstance(use.target, int)]
            if len(set(targets)) < len(targets):
                reads = (self._readable(_CHECKED_IF_REPEATED) * _CHECKED_IF_REPEATED)[:_CHECKED_IF_REPEATED]
            examples = [self._check(expecting, read, seed, generators) for seed, read in enumerate(reads)]
            taken_out = [transform for group in traced.substitution.transforms for transform in group]
            reader = DatasetReader(self._dataset, expecting)
            yield SplitDataset(reader, _watching(pipelines, expecting), graph.nesting, examples, taken_out)

    def _readable(self, count: int) -> list[Read]:
        """Functions that each read one of some evenly spread samples. An iterable has only its first."""
        if self._iterable:
            return [_first_of_stream]
        length = len(self._dataset)
        spread = np.unique(np.linspace(0, length - 1, count, dtype=int)).tolist()
        reads: list[Read] = [operator.itemgetter(index) for index in spread if self._gives_a_sample(index)]
        if reads:
            return reads
        failures = 0
        for index in range(length):  # Many may be None, but a source that is out of reach must not take long.
            if gives := self._gives_a_sample(index):
                return [operator.itemgetter(index)]
            failures += gives is None
            if failures == _MOST_TRIED:
                break
        return []

    def _gives_a_sample(self, index: int) -> bool | None:
        """Whether a sample is other than None. None if it cannot be read, which the build will name or skip."""
        with rng.kept(self._generators), contextlib.suppress(Exception):
            return self._dataset[index] is not None
        return None

    @functools.cached_property
    def _generators(self) -> list[Any]:
        transforms = TRACING_RULES[0].substitution(self._dataset).transforms
        return held_generators(transforms)

    def _check(self, traced: TracedDataset, read: Read, seed: int, generators: Sequence[Any]) -> Any:
        """Check that, under one seed, the stored values and the graph give the original's sample. Returns those."""

        def seeded(make: Callable[[], Any]) -> Any:
            with rng.kept(generators):
                rng.seed_globals(seed)
                return make()

        try:
            stored = seeded(lambda: traced.sample(read))
            content(stored)  # It must be one that can be stored.
            ours = content(seeded(lambda: traced.finished(stored)))
            theirs = content(seeded(lambda: read(self._dataset)))
            again = (content(seeded(lambda: read(self._dataset))) for _ in range(_REPEATS))
            if ours != theirs and any(other != theirs for other in again):
                # A transform keeps state or makes generators of its own, so only the structures can be compared.
                ours, theirs = ours[0].node, theirs[0].node
        except CannotSplit:
            raise
        except Exception as error:
            raise CannotSplit(fails_without(error)) from error
        if ours != theirs:
            raise CannotSplit("the parts do not give its samples")
        return stored


def _require_independent(traced: TracedDataset, pipelines: Sequence[Pipeline]) -> None:
    """Raise CannotSplit if one use of a transform depends on another in a way that no trace shows."""
    used = [pipeline for pipeline in pipelines if pipeline.origin.transforms]
    if any(pipeline.results and pipeline.live and pipeline.live[0].args.get("inplace") for pipeline in used):
        raise CannotSplit("a transform changes in place an image that is used again")
    transforms = [pipeline.origin.transforms[0] for pipeline in used]
    merged = [id(pipeline.origin.transforms[0]) for pipeline in used if pipeline.origin.copies]
    if len(set(merged)) < len(merged) and not any(isinstance(part, ConcatDataset) for part in nested(traced.original)):
        raise CannotSplit("it applies equal transforms of several datasets to one sample")
    states: list[Any] = []
    for transform in {id(transform): transform for transform in transforms}.values():
        if not albumentations.is_deterministic(transform):
            own = [(id(generator), rng.get_state(generator)) for generator in held_generators(transform)]
            if any(state == other and key != other_key for key, state in own for other_key, other in states):
                raise CannotSplit("two of its transforms are seeded alike, and so draw alike")
            states += own


def _watching(pipelines: list[Pipeline], traced: TracedDataset) -> list[Pipeline]:
    """Have the cache raise when a variable that decided the graph is changed."""
    substitution = traced.substitution
    names = substitution.code_names
    decides_graph = substitution.opened or any(pipeline.is_operations for pipeline in pipelines)
    substitution.bindings.keep((names.used | names.strings) - names.changed if decides_graph else frozenset())
    wrappers = [getattr(part, "__dict__", {}).get("transform") for part in nested(traced.original)]
    wrapper = next((one for one in wrappers if any(one is opened for opened in substitution.opened)), None)
    checks = (substitution.bindings.check,) if substitution.bindings else ()
    return [
        dataclasses.replace(
            pipeline, origin=dataclasses.replace(pipeline.origin, checks=() if place else checks, wrapper=wrapper)
        )
        for place, pipeline in enumerate(pipelines)
    ]


def _first_of_stream(samples: Any) -> Any:
    """An iterable's first sample that is not None."""
    return next(sample for sample in itertools.islice(samples, _MOST_TRIED) if sample is not None)


def _run_on(traced: TracedDataset, read: Read, trace: Trace) -> Any:
    """Read a sample of the dataset's copy under a trace."""
    return trace.run(read, traced.substitution.dataset)


def _traced_run(traced: TracedDataset, read: Read) -> tuple[Trace, Any]:
    """Trace one sample. Raises CannotSplit if the dataset draws numbers itself, or tests a result for None."""
    transforms = traced.substitution.transforms
    run = functools.partial(_run_on, traced, read)

    def may_give_none(number: int) -> bool:
        return not all(map(is_library_step, flatten(transforms[number][0])))

    trace = traced.new_trace()
    with rng.kept():
        before = [rng.get_state(generator) for generator in rng.global_generators()]
        try:
            returned = returned_by(trace, run(trace))
        except CannotSplit:
            raise
        except Exception as error:
            raise CannotSplit(fails_without(error)) from error
        if before != [rng.get_state(generator) for generator in rng.global_generators()]:
            raise CannotSplit("it draws random numbers itself")
        if any(map(may_give_none, range(len(transforms)))) and tests_for_none(run, trace, returned, may_give_none):
            raise CannotSplit("it looks at what its transform gives")
    return trace, returned


def _starts_with_none(call: Any, trace: Trace) -> bool:
    return bool(call.inputs[0].call < 0 and trace.inputs[call.inputs[0].number] is None)


def _pipelines(traced: TracedDataset) -> list[Pipeline]:
    """A pipeline for each use of a transform, and for each run of operations on one member."""
    assert traced.graph is not None
    pipelines: list[Pipeline] = []
    for use in traced.graph.uses:
        pipeline = traced.pipeline(use)
        if isinstance(use.target, int):
            transform, *copies = traced.substitution.transforms[use.target]
            steps = flatten(transform, len(use.members) or 1, use.keywords)
            is_named = "transform" in traced.substitution.names[use.target]
            origin = Origin.of(transform, copies)
            pipelines.append(dataclasses.replace(pipeline, live=tuple(steps), origin=origin, primary=is_named))
            continue
        step = operation_step(use.target)
        last = next((place for place in reversed(range(len(pipelines))) if pipelines[place].overlaps(pipeline)), None)
        before = None if last is None else pipelines[last]
        is_alone = not use.results and before is not None and len(before.members) < 2
        if last is not None and before and is_alone and not before.origin.transforms and before.outputs == use.members:
            pipelines[last] = dataclasses.replace(before, live=(*before.live, step))
        else:
            pipelines.append(dataclasses.replace(pipeline, live=(step,)))
    return pipelines
