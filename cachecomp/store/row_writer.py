"""Splits values into the fields of a fixed layout, and writes them a block at a time.

It runs for each row of a build, so the layout is turned into one small function for each node beforehand.
"""

import math
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from cachecomp import tuning
from cachecomp.store.block import Block
from cachecomp.store.composite import parts_of
from cachecomp.store.image_info import info_name, pack_image_info
from cachecomp.store.irregular import PATCHES, ContainerPatch, Patch, encode_patch
from cachecomp.store.leaf import Leaf, encode, is_pixels, planar
from cachecomp.store.packing import PACKED, pack
from cachecomp.store.structure import Group, Layout, Node, field_names, flatten_sample, open_container

Shape = tuple[int, ...]
Sink = Callable[[Block], None]
Put = Callable[[Any], Patch]  # Adds a row to each field under a node, and returns what did not fit.
_NUMBERS = {"bool": (bool, "?"), "int64": (int, "<q"), "float64": (float, "<d")}
_ROW_OVERHEAD = 64  # Bytes of memory that a waiting row takes besides its own.


class Template(msgspec.Struct, frozen=True):
    """A layout, and for each field the shape of the zeros that stand in for a value that does not fit."""

    layout: Layout
    shapes: tuple[Shape, ...]


class _FieldBuffer:
    """Collects one field's rows, since writing and hashing each small row would cost more than making it."""

    __slots__ = ("_dtype", "_other_shapes", "_sink", "_size", "rows", "shape")

    def __init__(self, leaf: Leaf, shape: Shape, sink: Sink) -> None:
        self._dtype, self._sink = np.dtype(leaf.stored), sink
        self.shape = shape  # The usual one.
        self.rows: list[bytes] = []  # A row of the usual shape may be appended here directly.
        self._other_shapes: dict[int, Shape] = {}
        self._size = 0

    def add(self, shape: Shape, data: bytes) -> None:
        if shape != self.shape:
            self._other_shapes[len(self.rows)] = shape
        self.rows.append(data)
        self._size += len(data)
        if self._size > tuning.PENDING_ROW_BYTES:
            self.flush()

    def flush(self) -> None:
        count = len(self.rows)
        if not count:
            return
        flat = np.frombuffer(b"".join(self.rows), self._dtype)
        if self._other_shapes:
            shapes = [self._other_shapes.get(row, self.shape) for row in range(count)]
            block = Block(flat, np.array(shapes, np.int64))
        else:
            block = Block(flat.reshape(count, *self.shape))
        self.rows.clear()
        self._other_shapes, self._size = {}, 0
        self._sink(block)


class RowWriter:
    """Takes the rows of one of a source's fields. Each value is copied at once, so its owner may fill it again."""

    def __init__(self, template: Template, sinks: Sequence[Sink], open_patches: Callable[[], Sink]) -> None:
        """`sinks` has one for each field of the layout. `open_patches` is called at the first irregular row, if any."""
        layout = self.layout = template.layout
        self.rows = 0
        self._ranks = dict(zip(layout.leaves, layout.ranks, strict=True))
        self._buffers: dict[str, _FieldBuffer] = {}
        usual_bytes = 0
        for (name, leaf), shape, sink in zip(layout.leaves.items(), template.shapes, sinks, strict=True):
            self._buffers[name] = _FieldBuffer(leaf, shape, sink)
            usual_bytes += math.prod(shape) * np.dtype(leaf.stored).itemsize + _ROW_OVERHEAD
        self._rows_at_once = max(1, tuning.PENDING_ROW_BYTES // usual_bytes)
        self._open_patches = open_patches
        self._patches: _FieldBuffer | None = None
        self._put = self._putter(layout.node)

    def add(self, value: Any) -> None:
        """Append a row. Raises TypeError for what cannot be stored."""
        patch = self._put(value)
        if patch is not None or self._patches:
            self._add_patch(encode_patch(patch))
        self.rows += 1
        if not self.rows % self._rows_at_once:
            self.flush()

    def add_arrays(self, arrays: Sequence[NDArray[Any]], patch: bytes = b"") -> None:
        """Append a row that is split already, by the same layout."""
        for buffer, array in zip(self._buffers.values(), arrays):  # noqa: B905 (a keyword is slow)
            buffer.add(array.shape, array.tobytes())
        if patch or self._patches:
            self._add_patch(patch)
        self.rows += 1
        if not self.rows % self._rows_at_once:
            self.flush()

    def add_columns(self, columns: Sequence[Sequence[NDArray[Any]]]) -> None:
        """Append regular rows that are split already: for each field, an array for each row."""
        count = len(columns[0])
        for buffer, arrays in zip(self._buffers.values(), columns, strict=True):
            if [array.shape for array in arrays].count(buffer.shape) == count:
                buffer.rows.extend(map(np.ndarray.tobytes, arrays))
            else:
                for array in arrays:
                    buffer.add(array.shape, array.tobytes())
        for _ in range(count if self._patches else 0):
            self._add_patch(b"")
        self.rows += count
        self.flush()

    def flush(self) -> None:
        """Pass all waiting rows to the sinks."""
        for buffer in self._buffers.values():
            buffer.flush()
        if self._patches:
            self._patches.flush()

    def _add_patch(self, patch: bytes) -> None:
        if self._patches is None:
            sink = self._open_patches()
            if self.rows:
                sink(Block(np.empty((self.rows, 0), np.uint8)))
            self._patches = _FieldBuffer(PATCHES, (0,), sink)
        self._patches.add((len(patch),), patch)

    def _putter(self, node: Node) -> Put:
        if isinstance(node, Group):
            return self._container_putter(node) if node.is_container else self._composite_putter(node)
        leaf = self.layout.leaves[node]
        if leaf == PACKED:
            return self._packed_putter(node)
        if leaf.kind == "number" and leaf.dtype in _NUMBERS:
            return self._number_putter(node)
        if leaf.kind == "tensor" and leaf.dtype != "bfloat16":
            return self._tensor_putter(node)
        if leaf.kind in ("array", "scalar"):
            return self._array_putter(node)
        if leaf.kind == "text":
            return self._text_putter(node)
        return lambda value: self._put_leaf(node, value)

    # The quick ways for the usual values. Each leaves any other value to the general way.

    def _container_putter(self, node: Group) -> Put:
        puts = [self._putter(member) for member in node.members]
        by_key = dict(zip(node.member_keys, puts, strict=True))
        count, keys = len(puts), node.keys
        kind: Any = {"tuple": tuple, "list": list}.get(node.type)

        def joined(patches: list[Patch]) -> Patch:
            return ContainerPatch(node.type, tuple(patches), keys)  # type: ignore[arg-type]

        def put_pair(value: Any) -> Patch:
            if type(value) is not kind or len(value) != 2:
                return self._put_container(node, by_key, value)
            first, second = puts[0](value[0]), puts[1](value[1])
            return None if first is None and second is None else joined([first, second])

        def put_sequence(value: Any) -> Patch:
            if type(value) is not kind or len(value) != count:
                return self._put_container(node, by_key, value)
            patches = [put(member) for put, member in zip(puts, value)]  # noqa: B905 (a keyword is slow)
            return joined(patches) if any(patches) else None

        def put_dict(value: Any) -> Patch:
            if type(value) is not dict or tuple(value) != keys:
                return self._put_container(node, by_key, value)
            patches = [put(member) for put, member in zip(puts, value.values())]  # noqa: B905
            return joined(patches) if any(patches) else None

        if node.type == "dict":
            if all(type(key) is str for key in by_key):  # An int would equal a float or a bool.
                return put_dict
            return lambda value: self._put_container(node, by_key, value)
        return put_pair if count == 2 else put_sequence

    def _number_putter(self, name: str) -> Put:
        kind, code = _NUMBERS[self.layout.leaves[name].dtype]
        append, to_bytes = self._buffers[name].rows.append, struct.Struct(code).pack

        def put(value: Any) -> Patch:
            if type(value) is not kind:
                return self._put_leaf(name, value)
            try:
                append(to_bytes(value))
            except struct.error:  # Beyond 64 bits.
                return self._put_misfit(name, value)
            return None

        return put

    def _tensor_putter(self, name: str) -> Put:
        buffer, dtype = self._buffers[name], np.dtype(self.layout.leaves[name].stored)
        shape, append = buffer.shape, buffer.rows.append
        tensor: Any = getattr(sys.modules.get("torch"), "Tensor", None)

        def put(value: Any) -> Patch:
            if type(value) is not tensor:
                return self._put_leaf(name, value)
            try:
                array = value.numpy()
            except (RuntimeError, TypeError):  # It has a gradient, say, or is on a GPU.
                return self._put_leaf(name, value)
            if array.dtype is dtype and array.shape == shape:
                append(array.tobytes())
            elif array.dtype is dtype and array.ndim == len(shape):
                buffer.add(array.shape, array.tobytes())
            else:
                return self._put_leaf(name, value)
            return None

        return put

    def _array_putter(self, name: str) -> Put:
        buffer, leaf = self._buffers[name], self.layout.leaves[name]
        dtype, shape, append = np.dtype(leaf.stored), buffer.shape, buffer.rows.append
        kind: Any = np.ndarray if leaf.kind == "array" else dtype.type

        def put(value: Any) -> Patch:
            if type(value) is not kind or value.dtype is not dtype:
                return self._put_leaf(name, value)
            if value.shape == shape:
                append(value.tobytes())
            elif value.ndim == len(shape):
                buffer.add(value.shape, value.tobytes())
            else:
                return self._put_leaf(name, value)
            return None

        return put

    def _text_putter(self, name: str) -> Put:
        add = self._buffers[name].add

        def put(value: Any) -> Patch:
            if type(value) is not str:
                return self._put_leaf(name, value)
            data = value.encode("utf-8", "surrogatepass")
            add((len(data),), data)
            return None

        return put

    def _packed_putter(self, name: str) -> Put:
        add = self._buffers[name].add

        def put(value: Any) -> Patch:
            data = pack(value)
            add((len(data),), data)
            return None

        return put

    def _composite_putter(self, node: Group) -> Put:
        names = field_names(node)
        expected = [self.layout.leaves[name] for name in names], tuple(self._ranks[name] for name in names)

        def put(value: Any) -> Patch:
            composite = parts_of(value)
            if composite is None or (composite[0], tuple(composite[1])) != (node.type, node.keys):
                return self._put_misfit(node, value)
            layout, arrays = flatten_sample(composite[1], "")
            if (list(layout.leaves.values()), layout.ranks) != expected:
                return self._put_misfit(node, value)
            for name, array in zip(names, arrays, strict=True):
                self._buffers[name].add(array.shape, array.tobytes())
            return None

        return put

    # The general way.

    def _put_container(self, node: Group, puts: Mapping[Any, Put], value: Any) -> Patch:
        """Store the members that the node has a place for, whatever else the container has or lacks."""
        opened = open_container(value, plain_lists=True)
        if opened is None:
            return self._put_misfit(node, value)
        group, members = opened
        keys = group.member_keys
        patches = [puts[key](one) if key in puts else pack(one) for key, one in zip(keys, members, strict=True)]
        for key, member in zip(node.member_keys, node.members, strict=True):
            if key not in keys:
                self._fill(member)
        is_same = (group.type, group.keys, group.name) == (node.type, node.keys, node.name)
        if is_same and len(members) == len(node.members) and not any(patches):
            return None
        return ContainerPatch(group.type, tuple(patches), group.keys, group.name)  # type: ignore[arg-type]

    def _put_leaf(self, name: str, value: Any) -> Patch:
        expected = self.layout.leaves[name]
        if value is None or isinstance(value, Mapping | tuple | list):
            return self._put_misfit(name, value)
        try:
            leaf, array = encode(value)
        except (TypeError, OverflowError):
            return self._put_misfit(name, value)
        if expected.kind == "pixels" and is_pixels(leaf, array.shape):
            leaf, array = expected, planar(array)
        if leaf != expected or array.ndim != self._ranks[name]:
            return self._put_misfit(name, value)
        self._buffers[name].add(array.shape, array.tobytes())
        if leaf.kind == "pil":
            info = pack_image_info(value)
            self._buffers[info_name(name)].add((len(info),), info)
        return None

    def _put_misfit(self, node: Node, value: Any) -> Patch:
        self._fill(node)
        return pack(value)

    def _fill(self, node: Node) -> None:
        """Add a row of zeros to each field under a node. It has a usual shape, so that equal rows stay equal."""
        for name in field_names(node):
            leaf, shape = self.layout.leaves[name], self._buffers[name].shape
            if leaf == PACKED:
                self._buffers[name].add((1,), pack(None))
                continue
            self._buffers[name].add(shape, bytes(math.prod(shape) * np.dtype(leaf.stored).itemsize))
            if leaf.kind == "pil":
                self._buffers[info_name(name)].add((0,), b"")
