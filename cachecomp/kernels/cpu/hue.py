"""Turns the hue of RGB planes, in place. Written without branches, so that it vectorises."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cachecomp.kernels.cpu.jit import helper

Bytes = NDArray[np.uint8]
f32, f64, i32 = np.float32, np.float64, np.int32


@helper
def shift_hue(red: Bytes, green: Bytes, blue: Bytes, turns: float) -> None:
    """Add `turns` of the colour circle to each pixel's hue, as torchvision does for tensors."""
    shift = f32(6 * turns)
    for j in range(len(red)):
        r, g, b = f32(red[j]), f32(green[j]), f32(blue[j])
        value = max(r, g, b)
        chroma = value - min(r, g, b)
        sector = f32(0) if r == value else f32(2) if g == value else f32(4)
        rise = g - b if r == value else b - r if g == value else r - g
        sixths = sector + rise / max(chroma, f32(1)) + shift
        red[j], green[j], blue[j] = _rgb(sixths - f32(6) * np.floor(sixths * f32(1 / 6)), value, chroma)


@helper
def shift_hue_as_pillow(red: Bytes, green: Bytes, blue: Bytes, turns: float) -> None:
    """Add `turns` of the colour circle to each pixel's hue, as torchvision does for PIL images.

    Pillow truncates the hue to a byte. One step of that is six levels, so its roundings are followed closely.
    """
    shift = i32(turns * 255)
    for j in range(len(red)):
        r, g, b = f32(red[j]), f32(green[j]), f32(blue[j])
        value = max(r, g, b)
        chroma = value - min(r, g, b)
        sector = f32(0) if r == value else f32(2) if g == value else f32(4)
        ahead = (value - (b if r == value else r if g == value else g)) / max(chroma, f32(1))
        behind = (value - (g if r == value else b if g == value else r)) / max(chroma, f32(1))
        share = f64(f32(f64(sector) + f64(ahead) - f64(behind))) * (1 / 6) + 1.0
        hue = i32(i32(i32(f64(f32(share - np.floor(share))) * 255.0) + shift) & 255)
        saturation = np.floor(chroma * f32(255) / max(value, f32(1)))
        red[j], green[j], blue[j] = _rgb(f32(hue) * f32(6 / 255), value, value * saturation * f32(1 / 255))


@helper
def _rgb(sixths: Any, value: Any, chroma: Any) -> tuple[Any, Any, Any]:
    """Convert a colour to red, green and blue levels. `sixths` is its hue, from 0 to 6."""
    return (
        _level(f32(2) - abs(sixths - f32(3)), value, chroma),
        _level(abs(sixths - f32(2)) - f32(1), value, chroma),
        _level(abs(sixths - f32(4)) - f32(1), value, chroma),
    )


@helper
def _level(distance: Any, value: Any, chroma: Any) -> Any:
    """Compute one channel from how far the hue is from that channel's own."""
    return i32(value - chroma * min(max(distance, f32(0)), f32(1)) + f32(0.5))
