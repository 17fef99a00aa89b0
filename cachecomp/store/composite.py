"""Values that are stored in several parts: bounding boxes, key points, palette images and namedtuples."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from cachecomp.store.image_info import pack_image_info, restore_image_info

CompositeType = Literal["BoundingBoxes", "KeyPoints", "palette image"]


def parts_of(value: Any) -> tuple[CompositeType, dict[str, Any]] | None:
    """The type and the named parts of a value that is more than one array. None for any other value."""
    kind: Any = type(value).__name__
    if kind in ("BoundingBoxes", "KeyPoints") and hasattr(value, "canvas_size"):
        parts = {"data": value.numpy(force=True), "canvas_size": list(map(int, value.canvas_size))}
        if kind == "BoundingBoxes":
            parts |= {"format": value.format.name, "clamping_mode": value.clamping_mode}
        return kind, parts
    if hasattr(value, "getpalette") and value.mode in ("P", "PA"):
        mode = value.palette.mode if value.palette else "RGB"
        palette = bytes(value.getpalette(mode) or ())
        parts = {"data": np.asarray(value), "palette": palette, "mode": mode, "info": pack_image_info(value)}
        return "palette image", parts
    return None


def from_parts(kind: CompositeType, parts: Mapping[str, Any]) -> Any:
    """The inverse of `parts_of`."""
    if kind == "palette image":
        return _palette_image(parts)
    from torchvision import tv_tensors

    canvas_size = tuple(parts["canvas_size"])
    if kind == "KeyPoints":
        return tv_tensors.KeyPoints(parts["data"], canvas_size=canvas_size)
    return tv_tensors.BoundingBoxes(
        parts["data"], format=parts["format"], canvas_size=canvas_size, clamping_mode=parts["clamping_mode"]
    )


def _palette_image(parts: Mapping[str, Any]) -> Any:
    """Rebuild a PIL image of mode P or PA. Format version 1 has `transparency`, in a list, for `mode` and `info`."""
    from PIL import Image

    image = Image.fromarray(parts["data"])
    image.putpalette(parts["palette"], parts.get("mode", "RGB"))
    restore_image_info(image, parts.get("info", b""))
    (transparency,) = parts.get("transparency", [None])
    if transparency is not None:
        image.info["transparency"] = transparency
    return image


def named_tuple(name: str | None, keys: Sequence[Any] | None, *members: Any) -> Any:
    """A stand-in for the user's namedtuple, whose class opening a cache must not import."""
    return _named_type(name, keys)(*members)


@functools.cache
def _named_type(name: Any, keys: Any) -> Any:
    base = collections.namedtuple(name, keys, rename=True)  # type: ignore[misc]
    return type(name, (base,), {"__slots__": (), "__reduce__": lambda self: (named_tuple, (name, keys, *self))})
