"""The kernel of each stage that works in place."""

from collections.abc import Callable
from typing import Any

from cachecomp.kernels.cpu.blur import blur
from cachecomp.kernels.cpu.colour import recolour, repeat_channel
from cachecomp.kernels.cpu.warp import warp
from cachecomp.kernels.ops import Blur, Channels, Colour, Rows, Warp

IN_PLACE: dict[type, Callable[[Rows, Any], None]] = {
    Colour: recolour,
    Channels: repeat_channel,
    Warp: warp,
    Blur: blur,
}
