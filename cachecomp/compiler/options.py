"""The options of a build."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any, get_args

from cachecomp.compiler.recorder import Recorder
from cachecomp.errors import CacheError, suggest
from cachecomp.sources.source import OnError
from cachecomp.store.manifest import Compression, Format


@dataclass(frozen=True)
class BuildOptions:
    """The arguments of `cachecomp.build`, checked."""

    transform: Any = None
    format: Format = "npy"
    max_short_side: int | None = None
    on_error: OnError = "raise"
    version: str | int | None = None
    workers: int | None = None
    executor: Executor | None = None
    force: bool = False
    compression: Compression | None = None
    depends_on: Sequence[str] = ()
    try_live_steps: bool = False  # A recipe's steps have never run before; a dataset's have.
    arguments: Mapping[str, Any] = field(default_factory=dict)  # A recipe's `args` for the dataset.
    # It records what a dataset reads outside the tasks, from when its source is opened.
    recorder: Recorder = field(default_factory=Recorder, compare=False)

    def __post_init__(self) -> None:
        for name, choices in (("format", get_args(Format)), ("on_error", get_args(OnError))):
            if getattr(self, name) not in choices:
                raise CacheError(f"Unknown {name} {getattr(self, name)!r}. {suggest(getattr(self, name), choices)}")
        if self.compression and (self.compression, self.format) != ("zstd", "zarr"):
            raise CacheError(
                f"The only compression is zstd, with format zarr; not {self.compression} with {self.format}."
            )
        if not isinstance(self.version, str | int | float | None):
            raise CacheError(f"version must be text or a number, not {self.version!r}.")
        for name, least in (("max_short_side", 1), ("workers", 0)):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value >= least):
                raise CacheError(f"{name} must be a whole number from {least}, not {value!r}.")
