"""What the compiler needs to know of a dataset, wherever it comes from."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec
import xxhash

from cachecomp.errors import CacheError
from cachecomp.kernels.ops import Ints
from cachecomp.steps.cut import Input
from cachecomp.steps.pipeline import Pipeline
from cachecomp.store.block import Block
from cachecomp.store.leaf import Leaf
from cachecomp.store.structure import Key, Node

UNVOUCHED = "unvouched"  # The key, in a manifest's identity, of a random number that stands for unknown data.
Loaded = tuple[Any, bytes, bool]  # The value, a 16-byte key for what it was made of, and whether EXIF rotates it.


class Load(Protocol):
    """Gives the value of one row. It is sent to workers."""

    @property
    def own_code(self) -> Sequence[Any]:
        """The user's objects that it runs, which must not draw random numbers."""

    def __call__(self, item: Any, /) -> Loaded:
        """Raises BadSample where the content is at fault."""


@dataclass
class IndexedSource:
    """A part of each sample that takes work for each row, and so is built in parallel and incrementally."""

    items: Sequence[Any]  # Paths of files, or a range of indices.
    load: Load
    method: str  # A digest of how rows are loaded.
    place: Callable[[int], str] | None = None  # Where a row is listed.

    @property
    def are_files(self) -> bool:
        return not isinstance(self.items, range)


@dataclass
class Source:
    sample: Node  # Its fields are the names of row sets and columns.
    pipelines: list[Pipeline]  # Not yet cut: all their steps are `live`.
    identity: dict[str, str]  # A digest for each thing that it depends on besides its row sets, by a name for people.
    given: Input = "8-bit"  # What the primary pipelines start from.
    rowsets: dict[str, IndexedSource] = field(default_factory=dict)
    # Everything else comes as a stream, some rows at a time: blocks of the given leaves, or lists of any values.
    columns: Callable[[], Iterator[Mapping[str, Block | list[Any]]]] = lambda: iter(())
    leaves: dict[str, Leaf] = field(default_factory=dict)
    estimate: Callable[[], tuple[int | None, int]] = lambda: (None, 0)  # The columns' rows and bytes.
    facts: Callable[[], dict[str, Any]] = dict  # For the manifest: classes, class_to_idx, targets, fitted.
    notes: list[str] = field(default_factory=list)
    code: list[Any] = field(default_factory=list)  # The loaders and steps that a dataset holds and runs itself.
    vouched: bool = True  # Whether the identity accounts for the data. If not, each build starts anew.
    # Where a split takes only some rows of a file or folder: the number of each there, some rows at a time.
    indices: Callable[[], Iterable[Ints]] | None = None
    # Of a dataset, whose `sample` is one row set or column:
    keys: tuple[Key, ...] = ()  # Those of its samples' members.
    annotations: tuple[Key, ...] = ()  # The members that hold masks, boxes or key points.
    can_shrink: bool = True  # Nothing else in a sample depends on the image's size.
    unsplit_because: str | None = None


def index_key(index: int) -> bytes:
    """The key of a dataset's row. Zeros would mean that it is not known."""
    return (index + 1).to_bytes(16, "little")


def digest(*values: Any) -> str:
    """Of plain data."""
    try:
        return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(values))
    except UnicodeEncodeError as error:  # A manifest could not hold it either.
        raise CacheError(f"The name {error.object!a} is not valid UTF-8. Rename it.") from None


def digest_of_paths(paths: Sequence[str]) -> str:
    return xxhash.xxh3_128_hexdigest("\0".join(paths).encode("utf-8", "surrogatepass"))


def is_bad_content(error: Exception) -> bool:
    """Whether an error from the user's loading code blames the sample rather than the machine."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    if isinstance(error, OSError):  # Pillow reports broken files as an OSError with no errno.
        return error.errno is None and bool(trace and trace.tb_frame.f_globals.get("__name__", "").startswith("PIL."))
    cause = error.__cause__ or error.__context__
    return not isinstance(error, MemoryError | ImportError | NameError) and (
        not isinstance(cause, Exception) or is_bad_content(cause)
    )
