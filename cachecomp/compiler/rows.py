"""A row of one of the source's fields, from its value to the arrays that are stored."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from cachecomp.errors import CacheError
from cachecomp.sources.source import Encoded, sample_arrays
from cachecomp.steps.pipeline import Pipeline
from cachecomp.store.layouts import typical
from cachecomp.store.leaf import Leaf, is_pixels, planar
from cachecomp.store.packing import UNSTORABLE, pack, unpack
from cachecomp.store.row_writer import RowWriter, Template
from cachecomp.store.structure import flatten_sample, member_node, value_of

_LONGEST_KEY = 40
_DEEPEST_MEMBER = 6


class Row(msgspec.Struct, frozen=True):
    """One row after the cached steps, or the reason why it is skipped."""

    key: bytes
    item: Any  # What the reader knows it by.
    value: Any = None  # The source may fill it again for the next row. `Encoded` if the reader has split it already.
    warned: bool = False
    fault: str | None = None
    is_from_batch: bool = False  # Whether a step made it among others, which decides its last bits.

    @property
    def content(self) -> dict[str, NDArray[Any]]:
        """The value's arrays, by member. An image's `info` is left out: a new ICC profile, say, holds the time."""
        if self.fault is not None:
            return {}
        if type(self.value) is Encoded:
            return sample_arrays(self.value.layout, self.value.arrays)
        try:
            return sample_arrays(*flatten_sample(self.value, ""))
        except UNSTORABLE as error:
            raise cannot_store(self.value, self.item, error) from error

    def copy_of_value(self) -> Any:
        """The value as a cache would give it back."""
        if type(self.value) is Encoded:
            return value_of(self.value.layout, self.value.arrays, self.value.layout.node)
        try:
            return unpack(pack(self.value))
        except UNSTORABLE as error:
            raise cannot_store(self.value, self.item, error) from error


def are_near(one: NDArray[Any], other: NDArray[Any]) -> bool:
    """Whether two arrays may be one result from two batches, perhaps on two devices and in half precision.

    A threshold or an `argmax` turns a last bit into anything, so a few numbers may differ, and integers altogether.
    """
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if one.dtype.kind != "f":
        return True
    tolerance = 0.05 * float(np.abs(other[np.isfinite(other)]).max(initial=0))
    is_close = np.isclose(one, other, rtol=0, atol=tolerance, equal_nan=True)
    return bool(one.size - is_close.sum() <= max(1, one.size // 10))


def name_of(item: Any) -> str:
    """What messages call a row: its file, or its index."""
    return item if isinstance(item, str) else f"sample {item}"


def write_row(writer: RowWriter, row: Row) -> None:
    """Append a row that was not skipped."""
    value = row.value
    if type(value) is Encoded:
        if value.layout == writer.layout:
            writer.add_arrays(value.arrays)
            return
        value = row.copy_of_value()
    try:
        writer.add(value)
    except UNSTORABLE as error:
        raise cannot_store(value, row.item, error) from error


def template_of(values: Sequence[Any], field: str, pipelines: Sequence[Pipeline]) -> Template:
    """Choose how a field's rows are stored, judging by some of its values."""
    layout, arrays = flatten_sample(typical(values), field)
    if not arrays:  # Only empty containers. Rows are counted by their fields, so there must be one.
        layout, arrays = flatten_sample(None, field)
    # A numpy image that live steps turn into a tensor is stored planar, which is what the kernels read.
    for pipeline in pipelines:
        name = member_node(layout.node, pipeline.members[0] if pipeline.members else None)
        if pipeline.takes_pixels and isinstance(name, str):
            place = list(layout.leaves).index(name)
            if is_pixels(layout.leaves[name], arrays[place].shape):
                layout.leaves[name], arrays[place] = Leaf("pixels", "uint8"), planar(arrays[place])
    return Template(layout, tuple(array.shape for array in arrays))


def cannot_store(value: Any, item: Any, error: Exception) -> Exception:
    """The error for a value that cannot be stored, which names the sample and the member that is to blame."""
    if isinstance(error, OSError) and error.errno:  # The disk's, not the sample's.
        return copy.copy(error)
    member = "".join(f"[{repr(key)[:_LONGEST_KEY]}]" for key in _path_to_fault(value))
    reason = "it contains itself, or is nested too deeply" if isinstance(error, RecursionError) else error
    return CacheError(
        f"Cannot store {name_of(item)}{f', member {member}' if member else ''}: {reason}. Samples may hold tensors, "
        "arrays, PIL images, numbers, strings and None, in tuples, lists and dicts."
    )


def _path_to_fault(value: Any) -> list[Any]:
    """The keys that lead to the first member that cannot be stored."""
    path: list[Any] = []
    while isinstance(value, Mapping | tuple | list) and len(path) < _DEEPEST_MEMBER:
        members = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, member in members:
            try:
                pack(member)
            except UNSTORABLE:
                path.append(key)
                value = member
                break
        else:
            break
    return path
