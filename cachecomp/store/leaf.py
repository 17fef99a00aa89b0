"""How one value of a sample is stored, and what it comes back as."""

from typing import Literal

import msgspec

Kind = Literal[
    "pil",  # Planar: (channels, height, width).
    "pixels",  # A numpy image, (height, width, channels) to the user, stored planar.
    "tensor",
    "Image",  # torchvision's tv_tensors, by class name.
    "Mask",
    "Video",
    "array",
    "scalar",  # A numpy scalar.
    "number",  # A Python bool, int or float.
    "text",  # UTF-8 bytes.
    "bytes",
    "plain",  # None, or a list of plain data, as MessagePack.
]


class Leaf(msgspec.Struct, frozen=True, omit_defaults=True):
    kind: Kind
    dtype: str  # numpy's name for it, or "bfloat16", whose bits are stored as uint16.
    mode: str | None = None  # A PIL mode that the channel count does not imply (it implies L, LA, RGB, RGBA).
    palette: bytes | None = None
