"""A row as it is stored: its layout and arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from cachecomp.errors import CacheError
from cachecomp.sources.source import Encoded, sample_arrays
from cachecomp.steps.pipeline import Pipeline
from cachecomp.store.leaf import Leaf, planar
from cachecomp.store.structure import Layout, flatten_sample, member_node


class Row(NamedTuple):
    """One row as it is stored, or the reason why it is skipped."""

    key: bytes
    layout: Layout | None = None
    arrays: Sequence[NDArray[Any]] = ()  # One for each field of the layout.
    warned: bool = False
    fault: str | None = None

    @property
    def content(self) -> dict[str, NDArray[Any]]:
        """The arrays of the sample's fields. An image's `info` is left out: a new ICC profile, say, holds the time."""
        return {} if self.layout is None else sample_arrays(self.layout, self.arrays)


def name_of(item: Any) -> str:
    """What messages call a row: its file, or its index."""
    return item if isinstance(item, str) else f"sample {item}"


def check_layout(layout: Layout, expected: Layout | None, item: Any) -> Layout:
    """Return a row's layout, provided that it is that of the rows before it."""
    if expected is not None and layout is not expected and layout != expected:
        raise CacheError(
            f"Samples must agree in structure and types, but {name_of(item)} is {layout} and others are {expected}. "
            "Convert them to one form, in the dataset or in a cached() step."
        )
    return layout


def flatten_row(value: Any, field: str, pipelines: Sequence[Pipeline], item: Any) -> Encoded:
    """Split a value of one of the source's fields into the arrays that are stored."""
    try:
        layout, arrays = flatten_sample(value, field)
    except (TypeError, OverflowError, OSError) as error:
        raise CacheError(
            f"Cannot store {name_of(item)}: {error}. Samples may hold tensors, arrays, PIL images, numbers and "
            "strings, in tuples, lists and dicts."
        ) from error
    # A numpy image that live steps turn into a tensor is stored planar, which is what the kernels read.
    for pipeline in pipelines:
        name = member_node(layout.node, pipeline.members[0] if pipeline.members else None)
        if pipeline.takes_pixels and isinstance(name, str) and layout.leaves[name] == Leaf("array", "uint8"):
            place = list(layout.leaves).index(name)
            if arrays[place].ndim == 3 and arrays[place].shape[2] <= 4:
                layout.leaves[name], arrays[place] = Leaf("pixels", "uint8"), planar(arrays[place])
    return Encoded(layout, arrays)
