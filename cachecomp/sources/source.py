"""What the compiler needs from a dataset, wherever it comes from.

A source has two kinds of field. *Indexed* fields take work for each row, such as decoding a file. Any run of their
rows is a partition that a worker can read by itself, and each row has a key, so they are built in parallel and
incrementally. *Streamed* fields, such as labels and a table's columns, arrive one partition after another.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import msgspec
from numpy.typing import NDArray

from cachecomp.errors import BadSample, CacheError
from cachecomp.kernels.ops import Ints
from cachecomp.sources.keys import KnownKeys, RowKeys
from cachecomp.steps.cut import Input
from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.randomness import remedies
from cachecomp.steps.serving import StoredMethods
from cachecomp.store.block import Block
from cachecomp.store.leaf import Leaf
from cachecomp.store.nesting import Nesting
from cachecomp.store.structure import Layout, MemberKey, Node, field_names

if TYPE_CHECKING:  # It imports torch, which workers that only decode are spared.
    from cachecomp.sources.identity.object_graph import ObjectGraph

OnError = Literal["raise", "skip"]  # What a bad sample does to a build.
# Consecutive rows of each streamed field: a block of the leaf that the schema gives, or a list of any values.
StreamPartition = Mapping[str, Block | list[Any]]


@dataclass(frozen=True)
class Schema:
    """The structure of a source's samples, and the transforms that it applies to them."""

    sample: Node  # Its leaves name the indexed and streamed fields. The name "" stands for a whole sample.
    pipelines: Sequence[Pipeline]  # Not yet cut: all their steps are `live`.
    leaves: Mapping[str, Leaf] = field(default_factory=dict)  # Of the streamed fields that come as blocks.
    input: Input = "8-bit"  # What the primary pipelines start from.
    # Where one field holds the whole sample:
    member_keys: tuple[MemberKey, ...] = ()
    annotations: tuple[MemberKey, ...] = ()  # The members that hold masks, boxes or key points.
    can_shrink: bool = True  # Nothing else in a sample depends on the image's size.
    nesting: Nesting | None = None  # Of a finished sample, if the stored one is a dict of its parts.
    unsplit_because: str | None = None  # Why its transform could not be taken out of the dataset.


@dataclass(frozen=True)
class SourceFingerprint:
    """What a source is known by, besides the keys of its indexed rows."""

    digests: dict[str, str]  # By a fixed snake_case name, which manifests store and `compiler.report` puts in words.
    graph: "ObjectGraph | None" = None  # Of a dataset that runs code of its own.


class Encoded(msgspec.Struct, frozen=True):
    """A value as it is stored: an array for each field of the layout."""

    layout: Layout
    arrays: list[NDArray[Any]]


class EncodedRun(msgspec.Struct, frozen=True):
    """Consecutive rows as they are stored. None of them is warned of."""

    keys: list[bytes]
    columns: Sequence[list[NDArray[Any]]]  # For each field of the layout, an array for each row.


class GaveNone(BadSample):
    """A loader gave None for a file. That is a fault if it can be skipped or if a step follows, and else the value."""


class Loaded(msgspec.Struct, frozen=True):  # Made four times as quickly as a named tuple.
    """One row, as a reader gives it."""

    value: Any  # `Encoded` if the reader has run the cached steps itself.
    key: bytes  # 16 bytes that stand for what it was made from.
    warned: bool = False  # Whether the field's `warning` applies to it.
    fault: BadSample | None = None  # Why there is no value, where its content is to blame.


class RowReader(Protocol):
    """Reads the rows of an indexed field. It is pickled and sent to workers."""

    applies_steps: bool = False  # Whether it runs the cached steps itself, nearly always without torch.
    shares_values: bool = True  # Whether the source may still hold a value, so that steps must be given a copy.

    @property
    def own_code(self) -> Sequence[Any]:
        """The user's objects that it runs, which must not draw random numbers."""
        return ()

    @property
    def entry_points(self) -> Sequence[Any]:
        """The functions and bound methods through which it runs the user's code."""
        return self.own_code

    @property
    def remedy(self) -> str:
        """What to tell the user if that code is random."""
        return remedies.FOR_LOADER

    def read(self, partition: Sequence[Any]) -> Iterator[Loaded]:
        """Yield a row for each item. The user's code runs only as each row is asked for."""

    def read_runs(self, partition: Sequence[Any], layout: Layout) -> Iterator[Loaded | EncodedRun]:
        """As `read`, but consecutive rows that it has split by this layout may come together, which is quicker."""
        return self.read(partition)

    def plain_dataset(self) -> Any:
        """The dataset, if each row is no more than `dataset[index]` under its `index_key`. Otherwise None."""
        return None

    def failed(self, index: int, error: Exception) -> Loaded:
        """The row for an index on which the dataset has raised an error. Raises unless the sample is to blame."""
        raise error

    def with_steps(self, name: str, pipelines: Sequence[Pipeline], reference: Callable[[Any], Any]) -> "RowReader":
        """A quicker reader that runs the cached steps too, if there is one that agrees with `reference`."""
        return self


class IndexedSource(Protocol):
    """An indexed field."""

    items: Sequence[Any]  # What the reader knows each row by.
    reader: RowReader
    # The file of each row, if its key is a hash of that. Otherwise the source's fingerprint stands for the data.
    paths: Sequence[str] | None = None

    def fingerprint(self) -> str:
        """A digest of how rows are loaded."""

    def keys(self, memo: Path, known: KnownKeys) -> RowKeys:
        """The key of each row, as far as that takes less than loading it. `memo` is a file for the source's own use."""

    def remember(self, memo: Path, keys: RowKeys) -> None:
        """Save what would make the next call of `keys` quicker."""
        return None

    def warning(self, rows: int) -> str | None:
        """What to tell the user of so many rows that the reader has flagged."""
        return None


class Source(Protocol):
    """A dataset, a folder or a table. Subclass it to get the defaults."""

    schema: Schema
    indexed: Mapping[str, IndexedSource] = {}
    dataset: Any = None  # The user's object, if there is one. The cache stands in for it.
    cached_methods: Sequence[StoredMethods] = ()  # If there are any, the rows are their results.
    notes: Sequence[str] = ()  # Lines for the printed plan.

    def fingerprint(self) -> SourceFingerprint:
        """Identify the source without loading its rows."""

    def partitions(self) -> Iterator[StreamPartition]:
        """Yield the streamed fields in order, some rows at a time."""
        return iter(())

    def fallback(self, reason: str) -> "Source":
        """The same data with less taken out of its code, once a row has raised CannotSplit for that reason."""
        raise CacheError(f"The source cannot be read: {reason}.")

    def estimate(self) -> tuple[int | None, int]:
        """Roughly the rows, where that can be told beforehand, and the bytes of the streamed fields."""
        return None, 0

    def metadata(self) -> dict[str, Any]:
        """The manifest's `classes`, `class_to_idx`, `targets` and `fitted`, where they apply."""
        return {}

    def indices(self) -> Iterable[Ints] | None:
        """Where it takes only some rows of a file or folder: the number of each there, in blocks."""
        return None


def sample_arrays(layout: Layout, arrays: Sequence[NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Name an encoded value's arrays, without those that hold the `info` of images."""
    named = dict(zip(layout.leaves, arrays, strict=True))
    return {name: named[name] for name in field_names(layout.node)}


def is_bad_content(error: Exception) -> bool:
    """Whether an error from the user's loading code blames the sample rather than the machine."""
    if isinstance(error, OSError):
        # Pillow reports a broken file as a plain OSError with no errno; only where it was raised tells it apart.
        trace = error.__traceback__
        while trace and trace.tb_next:
            trace = trace.tb_next
        return error.errno is None and bool(trace and trace.tb_frame.f_globals.get("__name__", "").startswith("PIL."))
    if isinstance(error, MemoryError | ImportError | NameError):
        return False
    cause = error.__cause__ or error.__context__
    return not isinstance(cause, Exception) or is_bad_content(cause)


def as_bad_sample(error: Exception) -> BadSample:
    """The user's error as the reason for a skipped row."""
    fault = BadSample(f"{type(error).__name__}: {error}")
    fault.__cause__ = error
    return fault
