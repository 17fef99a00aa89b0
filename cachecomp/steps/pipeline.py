"""The steps that apply to one part of a sample, cut into cached and live."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from cachecomp.errors import CacheError
from cachecomp.steps.cut import cut
from cachecomp.steps.step import Step
from cachecomp.store.manifest import PipelineRecord
from cachecomp.store.structure import Key


@dataclass(frozen=True)
class Origin:
    """The user's objects behind a pipeline, which they may edit after the build."""

    transforms: tuple[Any, ...] = ()  # Flattened one after the other, they give its steps.
    copies: tuple[Any, ...] = ()  # Equal to the first of those, which runs in their place.
    stored: tuple[Any, ...] = ()  # Transforms that ran inside the dataset, as its rows were made.

    @staticmethod
    def of(transform: Any, copies: Sequence[Any] = ()) -> "Origin":
        if transform is None:
            return Origin()
        return Origin((transform,), tuple(each for each in copies if each is not transform))


@dataclass(frozen=True)
class Pipeline:
    members: tuple[Key, ...]  # The keys in the sample whose values each step is given; none for the whole sample.
    cached: tuple[Step, ...] = ()
    live: tuple[Step, ...] = ()
    primary: bool = False  # Whether a plain `transform` stands for this pipeline.
    keywords: tuple[str, ...] = ()  # If set, steps take the members by these names and return a dict.
    max_short_side: int | None = None
    annotations: tuple[Key, ...] = ()  # Masks and boxes, which join the image for v2 steps and for those alone.
    origin: Origin = dataclasses.field(default=Origin(), compare=False, repr=False)

    def over(self, steps: Sequence[Step]) -> "Pipeline":
        """With the members that these steps need."""
        if not self.annotations or self.cached:
            return self
        joint = any(step.api == "v2" or _is_v2(step.call) for step in steps)
        return dataclasses.replace(self, members=(self.members[0], *(self.annotations if joint else ())))

    def overlaps(self, other: "Pipeline") -> bool:
        return not self.members or not other.members or not set(self.members).isdisjoint(other.members)

    def apply(self, calls: Sequence[Callable[..., Any]], sample: Any) -> Any:
        values = self._called(calls, [sample[key] for key in self.members] or [sample])
        if not self.members:
            return values[0]
        changed: Any = dict(sample) if isinstance(sample, Mapping) else list(sample)
        for key, value in zip(self.members, values, strict=True):
            changed[key] = value
        return getattr(sample, "_make", tuple)(changed) if isinstance(sample, tuple) else changed

    def apply_to_members(self, calls: Sequence[Callable[..., Any]], members: dict[Key, Sequence[Any]]) -> None:
        """The same for many samples, given as a list of values for each member."""
        results = [
            self._called(calls, list(each)) for each in zip(*(members[key] for key in self.members), strict=True)
        ]
        members.update(zip(self.members, zip(*results, strict=True), strict=True))

    def _called(self, calls: Sequence[Callable[..., Any]], values: list[Any]) -> list[Any]:
        for call in calls:
            if self.keywords:
                result = call(**dict(zip(self.keywords, values, strict=True)))
                values = [result[name] for name in self.keywords]
            elif len(values) == 1 or (self.annotations and not _is_v2(call)):
                values[0] = call(values[0])
            else:
                values = list(call(*values))
        return values

    def continued(self, steps: list[Step], on_pil: bool) -> "Pipeline":
        """The same cached steps under another whole pipeline, which must begin with them."""
        moved, rest = cut(steps, "8-bit")  # As a build would order them, with crops ahead of the conversion.
        on_pil = on_pil and all(step.name != "ToPILImage" and step.api != "user" for step in self.cached)
        for order in (steps, moved + rest):
            pairs = list(zip(self.cached, order, strict=False))
            if len(pairs) == len(self.cached) and all(_same(stored, step, on_pil) for stored, step in pairs):
                cached = tuple(dataclasses.replace(stored, call=step.call) for stored, step in pairs)
                return dataclasses.replace(self.over(steps), cached=cached, live=tuple(order[len(pairs) :]))
        stored, given = (
            ", ".join(map(_spelled, each)) or "nothing" for each in (self.cached, steps[: len(self.cached)])
        )
        raise CacheError(
            f"The transform must begin with the cached steps, which are: {stored}. It begins with: {given}. "
            "Put those steps first, or build a cache for this pipeline."
        )

    def without_cached_code(self) -> "Pipeline":
        """For pickling: a cached lambda has done its work, and must not keep a cache from being sent to workers."""
        return dataclasses.replace(self, cached=tuple(dataclasses.replace(step, call=None) for step in self.cached))

    @property
    def takes_pixels(self) -> bool:
        """Whether its live steps begin by turning a numpy image into a tensor or a PIL image."""
        return len(self.members) < 2 and any(s.name in ("ToTensor", "ToImage", "ToPILImage") for s in self.live[:1])

    def for_building(self) -> "Pipeline":
        """For pickling: a build's workers run no live step."""
        live = tuple(dataclasses.replace(step, call=None) for step in self.live)
        return dataclasses.replace(self, live=live, origin=Origin())

    def record(self) -> PipelineRecord:
        steps: dict[str, Any] = {"cached": _plain(self.cached), "live": _plain(self.live)}
        recorded = {name: value for name, value in vars(self).items() if name != "origin"}
        return PipelineRecord(**recorded | steps)

    @staticmethod
    def of(record: PipelineRecord) -> "Pipeline":
        try:
            cached, live = tuple(map(_step, record.cached)), tuple(map(_step, record.live))
        except (KeyError, TypeError) as error:
            raise CacheError(f"The manifest holds a malformed step ({error!r}). Build the cache again.") from None
        steps: dict[str, Any] = {"cached": cached, "live": live}
        return Pipeline(**msgspec.structs.asdict(record) | steps)


def _is_v2(call: Any) -> bool:
    return any(kind.__module__.startswith("torchvision.transforms.v2") for kind in type(call).__mro__)


def _plain(steps: Sequence[Step]) -> list[dict[str, Any]]:
    return [{"name": step.name, "api": step.api, "args": _with_parts(step.args, _plain)} for step in steps]


def _step(plain: dict[str, Any]) -> Step:
    return Step(plain["name"], plain["api"], _with_parts(plain["args"], lambda parts: list(map(_step, parts))))


def _with_parts(args: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    return args | {"transforms": convert(args["transforms"])} if "transforms" in args else dict(args)


def _same(stored: Step, step: Step, on_pil: bool) -> bool:
    if stored.api == "user":
        return stored == step or (stored.call is not None and stored.call is step.call)
    if step.api == "user" or stored.name != step.name:
        return False
    # v1 and v2 agree on PIL images, which are always antialiased; on tensors their arithmetic differs.
    exact = not on_pil and step.name in ("Resize", "Grayscale", "ConvertImageDtype")
    return _meaning(stored, exact) == _meaning(step, exact)


def _meaning(step: Step, exact: bool) -> dict[str, Any]:
    args = step.args | ({"size": [step.args["size"]]} if isinstance(step.args.get("size"), int) else {})
    return args | ({"api": step.api} if exact else {"antialias": None})


def _spelled(step: Step) -> str:
    args = ", ".join(f"{key}={value}" for key, value in step.args.items() if value is not None and key != "cached")
    return f"{step.name}({args})"
