"""A transform as plain data, so that it can be compared, stored and lowered without importing its library."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cachecomp.steps.registry import OPERATION, USER, Args, StepSpec, spec_of


class Batching(NamedTuple):
    """How a build runs a cached step on stacked samples. It decides no more than the last bits, and is not stored."""

    size: int
    device: str | None


@dataclass(frozen=True)
class Step:
    """One transform of a flattened pipeline.

    `api` names its library: "v1" or "v2" for torchvision's two, "operation", "cachecomp" or "user".
    For a library's step, `name` is the class and `args` holds every constructor argument as JSON data: sequences are
    lists, enums and dtypes are strings ("bilinear", "float32"), and `transforms` is a list of Steps.
    For the user's own, `call` is the step itself; it is None in a cache that was opened without it.
    """

    name: str
    api: str
    args: Args = field(default_factory=dict)
    call: Callable[..., Any] | None = field(default=None, compare=False, repr=False)
    batching: Batching | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        if self.spec.multiplies and "lengths" in self.args:
            names = dict.fromkeys(map(str, self.args["transforms"]))
            return f"{len(self.args['lengths'])} views through {', '.join(names) or 'no step'}"
        size = self.args.get("size")
        if size is None:
            return self.name
        sides = size if isinstance(size, list) else [size]
        return f"{self.name}({', '.join(map(str, sides))})"

    @property
    def spec(self) -> StepSpec:
        """Its entry in the registry."""
        return spec_of(self.api, self.name)

    @property
    def is_user(self) -> bool:
        """Whether it is the user's own code, which can be called but not looked into."""
        return self.api == USER

    @property
    def is_operation(self) -> bool:
        """Whether it is a plain operation that tracing found, such as `.long()`."""
        return self.api == OPERATION

    def walk(self) -> Iterator["Step"]:
        """Yield this step and all that it holds."""
        yield self
        for part in self.args.get("transforms", ()):
            yield from part.walk()

    @property
    def lacks_code(self) -> bool:
        """Whether it is or holds a step of the user's own that cannot be called, because a cache stores no code."""
        return any(step.is_user and step.call is None for step in self.walk())

    @property
    def is_deterministic(self) -> bool:
        """Whether its result may be stored: the registry says so, or the user has wrapped it in `cached`."""
        if self.is_user:
            return bool(self.args.get("cached"))
        return self.spec.deterministic

    @property
    def is_random(self) -> bool:
        """Whether it is a library's step that is not deterministic. Of the user's own steps that is not known."""
        return not self.is_user and not self.spec.deterministic

    @property
    def is_resize(self) -> bool:
        """Whether it is torchvision's Resize, or equivalent to it."""
        return self.spec.equivalent == "resize"

    @property
    def is_center_crop(self) -> bool:
        """Whether it is torchvision's CenterCrop, or equivalent to it."""
        return self.spec.equivalent == "center crop"

    @property
    def is_normalize(self) -> bool:
        """Whether it is torchvision's Normalize, or equivalent to it."""
        return self.spec.equivalent == "normalize"

    @property
    def sets_size(self) -> bool:
        """Whether `args["size"]` decides the size of its result."""
        return self.spec.sets_size

    @property
    def makes_tensor(self) -> bool:
        """Whether it turns a PIL image into a tensor."""
        return self.spec.makes_tensor

    @property
    def keeps_info(self) -> bool:
        """Whether a PIL image that goes through it still has its `info`."""
        return not self.makes_tensor and self.spec.keeps_info(self.args)
