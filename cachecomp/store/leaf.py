"""How one value of a sample is stored, and what it comes back as."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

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
    "plain",  # Any value, as `packing` encodes it: None, a list of plain data, or what varies in structure.
]
DTYPES = {"bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"}
DTYPES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


class Leaf(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The type of a value that is stored in one field: a leaf in the nesting of a sample."""

    kind: Kind
    dtype: str  # numpy's name for it, or "bfloat16", whose bits are stored as uint16.
    mode: str | None = None  # A PIL mode that the channel count does not imply (it implies L, LA, RGB, RGBA).

    @property
    def stored(self) -> str:
        """The numpy dtype of the stored rows."""
        return "uint16" if self.dtype == "bfloat16" else self.dtype

    def __str__(self) -> str:
        return f"{self.mode or self.dtype} {'PIL image' if self.kind == 'pil' else self.kind}"


def is_plain(value: Any) -> bool:
    """Whether MessagePack would give the value back with the same types."""
    if type(value) is list:
        return all(map(is_plain, value))
    if type(value) is dict:
        return all(type(key) is str and is_plain(item) for key, item in value.items())
    return value is None or type(value) in (bool, int, float, str, bytes)


def encode(value: Any) -> tuple[Leaf, NDArray[Any]]:
    """Turn a single value into its leaf and the array to store. Raises TypeError for what is no such value."""
    torch, pil = sys.modules.get("torch"), sys.modules.get("PIL.Image")
    if isinstance(value, str):
        return Leaf("text", "uint8"), np.frombuffer(value.encode("utf-8", "surrogatepass"), np.uint8)
    if isinstance(value, bytes):
        return Leaf("bytes", "uint8"), np.frombuffer(value, np.uint8)
    if isinstance(value, np.ndarray | np.generic):
        if type(value) is not np.ndarray and not isinstance(value, np.generic | np.memmap | np.matrix):
            _refuse_state(value, "Return np.asarray() of it")
        return _leaf("array" if isinstance(value, np.ndarray) else "scalar", np.asarray(value))
    if isinstance(value, bool | int | float):
        return _leaf("number", np.array(value, np.int64 if type(value) is int else None))
    if torch and isinstance(value, torch.Tensor):
        kind: Any = type(value).__name__ if type(value).__name__ in ("Image", "Mask", "Video") else "tensor"
        if type(value) is not torch.Tensor:
            _refuse_state(value, "Return .as_subclass(torch.Tensor) of it")
            value = value.detach().as_subclass(torch.Tensor)
        if value.dtype == torch.bfloat16:
            return Leaf(kind, "bfloat16"), value.detach().view(torch.uint16).numpy(force=True)
        return _leaf(kind, value.numpy(force=True))
    if pil and isinstance(value, pil.Image):
        mode = None if value.mode in _MODES.values() else value.mode
        pixels = planar(np.asarray(value))
        return _leaf("pil", pixels.view(np.uint8) != 0 if mode == "1" else pixels, mode)
    raise TypeError(f"a {type(value).__name__} cannot be stored")


def _refuse_state(value: Any, remedy: str) -> None:
    """Raise TypeError for a subclass that holds more than its numbers, such as MONAI's MetaTensor or a masked array."""
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if hasattr(value, name)]
    if names := [name for name in (*getattr(value, "__dict__", ()), *slots) if not name.startswith("__")]:
        raise TypeError(
            f"a {type(value).__name__} would lose its attributes ({', '.join(names[:4])}). {remedy}, with what else "
            "you need as members of their own, and run the steps that need those attributes before that"
        )


def planar(pixels: NDArray[Any]) -> NDArray[Any]:
    """View a (height, width) or (height, width, channels) image as (channels, height, width)."""
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)


def _leaf(kind: Kind, array: NDArray[Any], mode: str | None = None) -> tuple[Leaf, NDArray[Any]]:
    name = _dtype_name(array.dtype)
    if name not in DTYPES:
        raise TypeError(f"an array of {array.dtype} cannot be stored")
    return Leaf(kind, name, mode), array.astype(name, copy=False)


@functools.lru_cache(64)
def _dtype_name(dtype: np.dtype[Any]) -> str:
    """numpy works it out anew each time, which takes longer than storing a small row."""
    return dtype.name


def array_decoder(leaf: Leaf) -> Callable[[NDArray[Any]], Any]:
    """The inverse of `encode`, for one leaf. The value may share memory with the array."""
    match leaf.kind:
        case "pil":
            return _pil_decoder(leaf.mode)
        case "pixels":
            return lambda array: np.ascontiguousarray(array.transpose(1, 2, 0))
        case "array":
            return np.asarray
        case "scalar":
            return lambda array: array[()]
        case "number":
            return lambda array: array.item()
        case "text":
            return lambda array: str(array.data, "utf-8", "surrogatepass")
        case "bytes":
            return lambda array: array.tobytes()
        case "plain":
            raise ValueError("a packed value is no array")
    import torch

    def from_bits(array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(array).view(torch.bfloat16)

    tensor: Callable[[Any], torch.Tensor] = from_bits if leaf.dtype == "bfloat16" else torch.from_numpy
    if leaf.kind == "tensor":
        return tensor
    from torchvision import tv_tensors

    return lambda array: tensor(array).as_subclass(getattr(tv_tensors, leaf.kind))


def _pil_decoder(given_mode: str | None) -> Callable[[NDArray[Any]], Any]:
    from PIL import Image, ImageMode

    def decode(planes: NDArray[Any]) -> Image.Image:
        channels, height, width = planes.shape
        mode = given_mode or _MODES[channels]
        if mode == "L":
            return Image.frombytes(mode, (width, height), planes.tobytes())
        if mode == "1":
            return Image.fromarray(planes[0])
        if channels == 1:
            return Image.frombytes(mode, (width, height), planes.astype(ImageMode.getmode(mode).typestr).tobytes())
        if mode == "LAB":  # Its arrays have signed colours, unlike its bands.
            return Image.frombytes(mode, (width, height), planes.transpose(1, 2, 0).tobytes())
        if mode == "RGB" and height * width < 64 * 64:  # For a small image, one call to Pillow is twice as quick.
            return Image.frombytes(mode, (width, height), planes.swapaxes(0, 1).tobytes(), "raw", "RGB;L")
        return Image.merge(mode, [Image.frombuffer("L", (width, height), plane, "raw", "L", 0, 1) for plane in planes])

    return decode


def is_pixels(leaf: Leaf, shape: tuple[int, ...]) -> bool:
    """Whether a value is a numpy image, which can be stored planar as the kind "pixels"."""
    return leaf == Leaf("array", "uint8") and len(shape) == 3 and shape[2] <= 4


def is_planar_image(leaf: Leaf, shape: tuple[int | None, ...]) -> bool:
    """Whether rows are what the image kernels take: one to four planes of uint8."""
    if leaf.kind not in ("pil", "pixels", "tensor", "Image") or leaf.dtype != "uint8" or leaf.mode is not None:
        return False
    return len(shape) == 3 and shape[0] in _MODES


def is_image(leaf: Leaf, shape: tuple[int | None, ...]) -> bool:
    """Whether rows are known to be images, by their type or as uint8 planes."""
    return leaf.kind in ("pil", "pixels", "Image") or is_planar_image(leaf, shape)
