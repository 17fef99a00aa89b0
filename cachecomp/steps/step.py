"""A transform as plain data, so that it can be compared, stored and lowered without importing torchvision."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

Api = Literal["v1", "v2", "user"]


@dataclass(frozen=True)
class Step:
    """One transform of a flattened pipeline.

    For torchvision's, `name` is the class and `args` holds every constructor argument as JSON data: sequences are
    lists, enums and dtypes are strings ("bilinear", "float32"), and `transforms` is a list of Steps.
    For the user's own, `call` is the step itself; it is None in a cache that was opened without it.
    """

    name: str
    api: Api
    args: dict[str, Any] = field(default_factory=dict)
    call: Callable[..., Any] | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        size = self.args.get("size")
        sides = size if isinstance(size, list) else [size]
        return self.name if size is None else f"{self.name}({', '.join(map(str, sides))})"
