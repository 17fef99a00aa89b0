"""Which fields hold images, and the statistics of their channels."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecomp.store.leaf import Leaf
from cachecomp.store.manifest import Manifest
from cachecomp.store.structure import Node

Floats = NDArray[np.float64]
_VALUES_AT_ONCE = 1 << 17  # As float64 they stay in the CPU's cache.
_SMALLEST_SIDE = 5  # Below this, an array's rows cannot be told from channels.


def image_fields(manifest: Manifest) -> dict[str, tuple[Any, ...]]:
    """The fields that seem to hold images, each with the keys that lead to it in a sample."""

    def within(node: Node, keys: tuple[Any, ...]) -> dict[str, tuple[Any, ...]]:
        if isinstance(node, str):
            field = manifest.fields[node]
            return {node: keys} if _looks_like_image(field.leaf, field.shape) else {}
        found: dict[str, tuple[Any, ...]] = {}
        if node.is_container:
            for key, member in zip(node.member_keys, node.members, strict=True):
                found |= within(member, (*keys, key))
        return found

    return within(manifest.sample, ())


def _looks_like_image(leaf: Leaf, shape: tuple[int | None, ...]) -> bool:
    """Whether rows could be shown as pictures: planes of some size, with their channels first or last."""
    if leaf.kind in ("pil", "pixels"):
        return True
    if leaf.kind not in ("tensor", "Image", "array") or not (leaf.dtype == "uint8" or "float" in leaf.dtype):
        return False
    sides = [size is None or size >= _SMALLEST_SIDE for size in shape]
    return sides in ([False, True, True], [True, True, False]) or (sides == [True, True] and leaf.dtype == "uint8")


def channels_first(rows: NDArray[Any], leaf: Leaf) -> NDArray[Any]:
    """View some stored images as (count, channels, height, width)."""
    if leaf.dtype == "bfloat16":
        rows = (rows.astype(np.uint32) << 16).view(np.float32)
    if rows.ndim == 3:
        return rows[:, None]
    return rows if rows.shape[1] < _SMALLEST_SIDE else rows.transpose(0, 3, 1, 2)


def full_scale(dtype: Any) -> int:
    """The value that stands for white. Floats are taken as they are."""
    return {"uint8": 255, "uint16": 65535}.get(str(dtype), 1)


def channel_statistics(blocks: Iterable[NDArray[Any]]) -> tuple[list[float], list[float]] | None:
    """The mean and std over every pixel of blocks of (count, channels, height, width), in units of `full_scale`."""
    origin: Floats | None = None
    count = 0
    scale = 1
    sums, squares = np.zeros(1), np.zeros(1)
    for block in blocks:
        if not block.size:
            continue
        if origin is None:  # Counting from a typical value keeps a large offset from swamping the variance.
            origin = block[0, :, 0, 0].astype(np.float64)
            scale = full_scale(block.dtype)
        images = max(1, _VALUES_AT_ONCE // block[0].size)
        lines = max(1, _VALUES_AT_ONCE // block[0, :, 0].size)
        for first in range(0, len(block), images):
            for top in range(0, block.shape[2], lines):
                part = block[first : first + images, :, top : top + lines].swapaxes(0, 1)
                values = part.astype(np.float64, order="C").reshape(len(origin), -1)
                values -= origin[:, None]
                count += values.shape[1]
                sums = sums + values.sum(axis=1)
                squares = squares + np.einsum("ij,ij->i", values, values)
    if origin is None:
        return None
    std = np.sqrt(np.maximum(squares / count - (sums / count) ** 2, 0))
    return ((origin + sums / count) / scale).tolist(), (std / scale).tolist()
