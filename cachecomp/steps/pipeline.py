"""The steps that apply to one part of a sample, cut into cached and live."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from cachecomp.errors import CacheError
from cachecomp.steps.adapter import adapter_of, call_takes_annotations, step_takes_annotations
from cachecomp.steps.cut import cut, refuse_unstored
from cachecomp.steps.registry import Args
from cachecomp.steps.step import Step
from cachecomp.store.manifest import PipelineRecord
from cachecomp.store.structure import MemberKey

Calls = Sequence[Callable[..., Any]]


@dataclass(frozen=True)
class Origin:
    """The user's transform objects that a pipeline's steps came from. They may be edited after the build."""

    transforms: tuple[Any, ...] = ()  # Flattened one after the other, they give its steps.
    copies: tuple[Any, ...] = ()  # Equal to the first of those, which runs in their place.
    stored: tuple[Any, ...] = ()  # Transforms that ran inside the dataset, as its rows were made.
    checks: tuple[Callable[[bool], None], ...] = ()  # Each takes `thorough`, and raises if a setting has been changed.
    wrapper: Any = None  # The dataset's `transform`, if these are only parts of it.

    @staticmethod
    def of(transform: Any, copies: Sequence[Any] = ()) -> "Origin":
        """Return the origin of a pipeline that is one transform, or None."""
        if transform is None:
            return Origin()
        return Origin((transform,), tuple(copy for copy in copies if copy is not transform))


@dataclass(frozen=True)
class Pipeline:
    """Some steps, and the members of a sample that they are called with.

    There are four ways to call a step:

    One value. `members=(0,)`; or `members=()`, where the value is the whole sample.
        sample[0] = step(sample[0])
    Several by position, as a dataset's joint `transforms` does. `members=(0, 1)`
        sample[0], sample[1] = step(sample[0], sample[1])
    By keyword, as Albumentations does. `members=(0, 1), keywords=("image", "mask")`
        result = step(image=sample[0], mask=sample[1])
        sample[0], sample[1] = result["image"], result["mask"]
    An image with annotations, for a `transform=` that is given to `build`. `members=(0, 1), annotations=(1,)`
        By position for a step that takes annotations, as torchvision's v2 steps do; else with the image alone.
        While no step takes them, `members` holds only the image.

    With `results`, it leaves its members as they are and adds others. The sample is then a dict, which the manifest's
    `nesting` gives its final form. `members=("input 0",), results=(1,)`
        sample[1] = step(sample["input 0"])

    `primary` does not affect the calls. It marks the pipeline of the input, which `transform=`, `cache.transform` and
    `max_short_side` refer to when they name no member.
    """

    members: tuple[MemberKey, ...]  # Keys or positions in the sample.
    cached: tuple[Step, ...] = ()
    live: tuple[Step, ...] = ()
    primary: bool = False
    keywords: tuple[str, ...] = ()  # One for each member.
    max_short_side: int | None = None
    annotations: tuple[MemberKey, ...] = ()  # The masks and boxes that belong to the first member.
    results: tuple[MemberKey, ...] = ()
    optional: bool = False  # Whether it passes over samples whose first member is None or absent.
    origin: Origin = dataclasses.field(default=Origin(), compare=False, repr=False)

    @property
    def outputs(self) -> tuple[MemberKey, ...]:
        """The members that it writes."""
        return self.results or self.members

    @property
    def does_work(self) -> bool:
        """Whether there is anything to do for it at load time."""
        return bool(self.live or self.results)

    @property
    def is_operations(self) -> bool:
        """Whether it stands for a dataset's own code between or after its transforms, which nobody can assign."""
        return bool(self.live) and not self.primary and all(step.is_operation for step in self.live)

    @property
    def own_live_steps(self) -> list[Step]:
        """The live steps of the user's own, also those within others."""
        return [part for step in self.live for part in step.walk() if part.is_user]

    def overlaps(self, other: "Pipeline") -> bool:
        """Tell whether one writes a member that the other reads or writes, so that their order matters."""
        if not self.members or not other.members:
            return True
        if not set(self.outputs).isdisjoint(other.members + other.results):
            return True
        return not set(self.members).isdisjoint(other.outputs)

    @property
    def takes_pixels(self) -> bool:
        """Whether its live steps begin by turning a numpy image into a tensor or a PIL image."""
        return len(self.members) < 2 and bool(self.live) and self.live[0].spec.takes_arrays

    # Calling the steps.

    def apply(self, calls: Calls, sample: Any) -> Any:
        """Run restored steps on a sample's members, and return a sample of the same type with the results."""
        if sample is None:  # As a dataset gives for a bad file.
            return None
        if not self.members:
            return self._run(calls, [sample])[0]
        if self.optional and isinstance(sample, Mapping) and self.members[0] not in sample:
            return sample
        results = self._run(calls, [sample[key] for key in self.members])
        changed: Any = dict(sample) if isinstance(sample, Mapping) else list(sample)
        for key, result in zip(self.outputs, results, strict=True):
            changed[key] = result
        if isinstance(sample, tuple):
            return getattr(sample, "_make", tuple)(changed)  # A named tuple has `_make`.
        return changed

    def apply_to_members(self, calls: Calls, members: dict[MemberKey, Sequence[Any]]) -> None:
        """Run restored steps on many samples, which are given, and replaced, as a sequence for each member."""
        samples = zip(*(members[key] for key in self.members), strict=True)
        results = [self._run(calls, list(values)) for values in samples]
        members.update(zip(self.outputs, zip(*results, strict=True), strict=True))

    def _run(self, calls: Calls, values: list[Any]) -> list[Any]:
        """Pass the values of the members through each step in turn."""
        if self.optional and values[0] is None:
            return values
        for call in calls:
            if self.keywords:
                values = self._call_by_keyword(call, values)
            elif len(values) == 1 or self._skips_annotations(call):
                values[0] = call(values[0])
            else:
                values = list(call(*values))
        return values

    def _call_by_keyword(self, call: Callable[..., Any], values: list[Any]) -> list[Any]:
        result = call(**dict(zip(self.keywords, values, strict=True)))
        return [result[keyword] for keyword in self.keywords]

    def _skips_annotations(self, call: Callable[..., Any]) -> bool:
        return bool(self.annotations) and not call_takes_annotations(call)

    # Changing the steps.

    def over(self, steps: Sequence[Step]) -> "Pipeline":
        """Return a copy whose members include the annotations if, and only if, one of these steps takes them."""
        if not self.annotations or self.cached:  # Cached steps have settled the members.
            return self
        members = self.members[:1]
        if any(map(step_takes_annotations, steps)):
            members += self.annotations
        return dataclasses.replace(self, members=members)

    def continued(self, steps: list[Step], on_pil: bool) -> "Pipeline":
        """Return a copy with other live steps. `steps` is the whole new pipeline, and must begin with the cached steps.

        `on_pil` says that the stored values are PIL images.
        """
        on_pil = on_pil and not any(step.spec.makes_pil or step.is_user for step in self.cached)
        would_be_cached, would_be_live = cut(steps, "8-bit")  # A build moves crops ahead of the conversion.
        count = len(self.cached)
        for order in (steps, would_be_cached + would_be_live):
            if self._is_cached(order[:count], on_pil):
                pairs = zip(self.cached, order[:count], strict=True)
                cached = tuple(dataclasses.replace(old, call=new.call, batching=new.batching) for old, new in pairs)
                refuse_unstored(order[count:], self.live)
                return dataclasses.replace(self.over(steps), cached=cached, live=tuple(order[count:]))
        raise CacheError(
            f"The transform must begin with the cached steps, which are: {_spell(self.cached)}. "
            f"It begins with: {_spell(steps[:count])}. Put those steps first, or build a cache for this pipeline."
        )

    def _is_cached(self, steps: Sequence[Step], on_pil: bool) -> bool:
        """Tell whether these steps give what the cached steps gave."""
        if len(steps) != len(self.cached):
            return False
        pairs = zip(self.cached, steps, strict=True)
        return all(adapter_of(stored).same_result(stored, step, on_pil) for stored, step in pairs)

    # Pickling and storing.

    def without_cached_code(self) -> "Pipeline":
        """Return a copy for a loader's workers. A cached lambda has done its work, and could not be pickled."""
        return dataclasses.replace(self, cached=_without_code(self.cached))

    def for_building(self) -> "Pipeline":
        """Return a copy for a build's workers, which run no live step and need not unpickle one."""
        return dataclasses.replace(self, live=_without_code(self.live), origin=Origin())

    def record(self) -> PipelineRecord:
        """Return it as a manifest stores it."""
        return PipelineRecord(
            members=self.members,
            cached=_to_records(self.cached),
            live=_to_records(self.live),
            primary=self.primary,
            keywords=self.keywords,
            max_short_side=self.max_short_side,
            annotations=self.annotations,
            results=self.results,
            optional=self.optional,
        )

    @staticmethod
    def of(record: PipelineRecord) -> "Pipeline":
        """Return the pipeline that a manifest stores. The user's own steps have no code."""
        fields = msgspec.structs.asdict(record)
        try:
            fields["cached"] = tuple(steps_from_records(record.cached))
            fields["live"] = tuple(steps_from_records(record.live))
        except (KeyError, TypeError) as error:
            raise CacheError(f"The manifest holds a malformed step ({error!r}). Build the cache again.") from None
        return Pipeline(**fields)


def _without_code(steps: Sequence[Step]) -> tuple[Step, ...]:
    return tuple(Step(step.name, step.api, _convert_nested(step.args, _without_code)) for step in steps)


def _to_records(steps: Sequence[Step]) -> list[dict[str, Any]]:
    return [{"name": step.name, "api": step.api, "args": _convert_nested(step.args, _to_records)} for step in steps]


def steps_from_records(records: Sequence[dict[str, Any]]) -> list[Step]:
    """Return the steps that a manifest stores."""
    steps = []
    for record in records:
        name, api = record["name"], record["api"]
        if not isinstance(name, str) or not isinstance(api, str):
            raise TypeError(f"its name and library must be text, not {name!r} and {api!r}")
        steps.append(Step(name, api, _convert_nested(record["args"], steps_from_records)))
    return steps


def _convert_nested(args: Args, convert: Callable[[Any], Any]) -> Args:
    """Copy a step's arguments, converting the list of steps that a container holds."""
    if "transforms" in args:
        return args | {"transforms": list(convert(args["transforms"]))}
    return dict(args)


def _spell(steps: Sequence[Step]) -> str:
    """Write steps with their arguments, for an error message."""
    words = []
    for step in steps:
        args = [f"{key}={value}" for key, value in step.args.items() if value is not None and key != "cached"]
        words.append(f"{step.name}({', '.join(args)})")
    return ", ".join(words) or "nothing"
