"""A dataset whose samples are traced as they are read, so that what goes into its transforms can be stored."""

import contextvars
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from cachecomp.sources.datasets.substitution import Rule, Substitution
from cachecomp.sources.source import sample_arrays
from cachecomp.steps import albumentations, rng
from cachecomp.steps.adapters.user import cached
from cachecomp.steps.fingerprint import held_generators
from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.recognise import flatten, is_pipeline
from cachecomp.steps.restore import restore
from cachecomp.steps.step import Step
from cachecomp.steps.tracing.graph import Graph, Use, graph_of, operation_step, part_of, returned_by
from cachecomp.steps.tracing.trace import CannotSplit, Trace
from cachecomp.store.nesting import nest
from cachecomp.store.structure import flatten_sample

END = object()  # Stands for the sample after an iterable's last.
_UNLIKE = "it does not transform all samples alike (if they are of several datasets, build a cache of each)"


def _is_transform(value: Any, name: str) -> bool:
    if type(value).__name__ == "StandardTransform":  # torchvision's pair of transform and target_transform.
        return False
    is_named = name in ("transform", "transforms", "target_transform") or name.lstrip("_").startswith("aug")
    return is_named or is_pipeline(value) or isinstance(value, cached)


def _may_be_transform(value: Any, name: str) -> bool:
    is_named = any(part in name.lower() for part in ("transform", "tfm", "aug", "preprocess"))
    return _is_transform(value, "transform" if is_named else name)


def _is_not_deterministic(value: Any, name: str) -> bool:
    return _is_transform(value, name) and not all(map(_is_deterministic, flatten(value)))


def _is_not_for_targets(value: Any, name: str) -> bool:
    return name != "target_transform" and _is_not_deterministic(value, name)


def _is_deterministic(step: Step) -> bool:
    return step.is_deterministic or albumentations.is_deterministic(step.call)


def is_library_step(step: Step) -> bool:
    """Tell whether a step, with all that it holds, is of a known library."""
    return all(not part.is_user or albumentations.is_transform(part.call) for part in step.walk())


def _never(value: Any, name: str) -> bool:
    return False


def _is_wrapper(value: Any, name: str) -> bool:
    return not is_pipeline(value) and not isinstance(value, cached)


class TracingRule(NamedTuple):
    """One way to trace a dataset."""

    is_transform: Rule
    opens: Rule = _never  # Which transforms are looked into for others.
    unpacks: bool = False
    merges: bool = False

    def substitution(self, dataset: Any) -> Substitution:
        """Copy a dataset with recorders."""
        return Substitution(dataset, self.is_transform, self.opens, self.merges)


_RULES = (
    TracingRule(_is_transform),
    TracingRule(_is_transform, _is_wrapper),
    TracingRule(_is_transform, unpacks=True),
    TracingRule(_may_be_transform, unpacks=True),
    TracingRule(_is_not_deterministic, unpacks=True),
    TracingRule(_is_not_for_targets, unpacks=True),
    TracingRule(_is_not_deterministic, _is_wrapper),
)
# Each is tried where those before it fail.
TRACING_RULES = [rule._replace(merges=merges) for rule in _RULES for merges in (True, False)]


@dataclass
class TracedDataset:
    """Reads the samples of a dataset in their stored form. Each must give the same graph."""

    original: Any
    rule: int  # Its place in TRACING_RULES.
    substitution: Substitution
    graph: Graph | None = None
    same: tuple[tuple[int, int], ...] = ()  # The inputs that must equal an earlier one, as for `graph_of`.
    passes_none: bool = False  # Whether the dataset calls a transform on None too.
    catches_errors: bool = False  # Whether it has another way for a sample on which a transform fails.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("substitution", "generators")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.substitution = TRACING_RULES[self.rule].substitution(self.original)

    def new_trace(self) -> Trace:
        """Give a trace to read a sample with."""
        return Trace(unpacks=TRACING_RULES[self.rule].unpacks)

    def finished(self, stored: Any) -> Any:
        """Make a sample of a copy of its stored form, with the user's own transform objects."""
        assert self.graph is not None
        sample = copy.deepcopy(stored)
        for use in self.graph.uses:
            if isinstance(use.target, int):
                call = self.substitution.transforms[use.target][0]
            else:
                call = restore(operation_step(use.target))
            sample = self.pipeline(use).apply([call], sample)
        return sample if self.graph.nesting is None or sample is None else nest(self.graph.nesting, sample)

    def pipeline(self, use: Use) -> Pipeline:
        """Give a pipeline that is called as a use says, still without steps."""
        return Pipeline(use.members, keywords=use.keywords, results=use.results, optional=self.is_optional(use))

    def stored_form(self) -> Any:
        """Give plain data that tells apart the ways in which one dataset can be split."""
        assert self.graph is not None
        uses = [use._replace(target=0) for use in self.graph.uses if isinstance(use.target, int)]
        kinds = [type(transform).__qualname__ for transform, *_ in self.substitution.transforms]
        return self.rule, uses, self.graph.nesting, self.same, kinds

    def is_optional(self, use: Use) -> bool:
        """Whether a use passes over samples whose member is None or absent."""
        assert self.graph is not None
        return bool(use.members) and self.graph.nesting is None and not self.passes_none

    def sample(self, read: Callable[[Any], Any]) -> Any:
        """Give the stored form of the sample that `read` takes from the dataset."""
        trace = self.new_trace()
        output = trace.run(read, self.substitution.dataset)
        return output if output is END else self._stored(trace, output, False)

    def samples(self, read: Callable[[Any], Any]) -> list[Any]:
        """Give the stored form of each sample in the list that `read` takes from the dataset."""
        trace = self.new_trace()
        return [self._stored(trace, output, True) for output in trace.run(read, self.substitution.dataset)]

    def _stored(self, trace: Trace, output: Any, is_one_of_many: bool) -> Any:
        if output is None:
            return None
        returned = returned_by(trace, output)
        if is_one_of_many:
            trace, returned = part_of(trace, returned)
        inputs, same = trace.inputs, self.same
        if not all(
            later < len(inputs) and _are_equal_images(inputs[later], inputs[earlier]) for later, earlier in same
        ):
            raise CannotSplit("its views are not of one image in all samples")
        graph, nesting = graph_of(tuple(trace.calls), returned, same)
        stored = nest(nesting, inputs)
        assert self.graph is not None
        expected = self.graph.uses
        if self.is_optional(expected[0]):
            expected = tuple(use for use in expected if _has_member(stored, use.members[0]))
        if graph != (expected, self.graph.nesting):
            raise CannotSplit(_UNLIKE)
        if self.catches_errors:
            contextvars.Context().run(self._try_transforms, stored)  # Unseen by what watches the stored code.
        return stored

    def _try_transforms(self, stored: Any) -> None:
        with rng.kept(self.generators):
            try:
                self.finished(stored)
            except Exception as error:
                raise CannotSplit(f"it catches the {type(error).__name__} of its transform on some samples") from error

    @functools.cached_property
    def generators(self) -> list[Any]:
        """The random generators that its transforms hold."""
        return held_generators(self.substitution.transforms)


def _has_member(sample: Any, key: Any) -> bool:
    if isinstance(sample, Mapping):
        return sample.get(key) is not None
    try:
        return sample[key] is not None
    except (LookupError, TypeError):  # A sample of another form, which the pipeline could not pass over.
        return True


def equal_inputs(inputs: Sequence[Any]) -> tuple[tuple[int, int], ...]:
    """Find each image that equals an earlier one, and the first of those."""
    pairs = []
    for later, value in enumerate(inputs):
        earlier = next((number for number in range(later) if _are_equal_images(value, inputs[number])), None)
        if earlier is not None:
            pairs.append((later, earlier))
    return tuple(pairs)


def _are_equal_images(one: Any, other: Any) -> bool:
    if isinstance(one, Image.Image) and isinstance(other, Image.Image):
        mine, theirs = ((image.mode, image.size, image.format, image.getpalette()) for image in (one, other))
        return mine == theirs and one.tobytes() == other.tobytes()
    if type(one) is not type(other) or not isinstance(one, np.ndarray | torch.Tensor) or one.ndim < 2:
        return False
    return bool(one.shape == other.shape and content(one) == content(other))


def content(sample: Any) -> Any:
    """A sample's structure and bytes, in a form that can be compared."""
    layout, arrays = flatten_sample(sample, "")
    return layout, [(array.shape, array.tobytes()) for array in sample_arrays(layout, arrays).values()]
