"""What a script has set up in Pillow: its switches, plug-ins and patches, and the warnings that count as errors.

All of it decides which files open and what pixels they give. So it is part of a cache's identity, and build workers
are given the caller's.
"""

import contextlib
import importlib
import math
import sys
import types
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from PIL import Image

Attribute = tuple[str, str]  # A module's name, and a name in it, such as "open" or "Image.convert".

# These decide whether a file opens, but not its pixels. The higher the value, the more files open.
_LIMITS = (
    ("PIL.Image", "MAX_IMAGE_PIXELS"),
    ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"),
    ("PIL.PngImagePlugin", "MAX_TEXT_CHUNK"),
    ("PIL.PngImagePlugin", "MAX_TEXT_MEMORY"),
)
# With their defaults. Only other values are noted, so that no plug-in has to be imported to look.
_SWITCHES = {
    ("PIL.AvifImagePlugin", "DECODE_CODEC_CHOICE"): "auto",
    ("PIL.BmpImagePlugin", "USE_RAW_ALPHA"): False,
    ("PIL.GifImagePlugin", "LOADING_STRATEGY"): 0,
    ("PIL.TiffImagePlugin", "READ_LIBTIFF"): False,
}
_WARNINGS = (UserWarning, Image.DecompressionBombWarning)  # The categories that Pillow warns with.
_ABSENT = object()


@dataclass(frozen=True)
class PillowSetup:
    """A copy of the process-wide state of Pillow."""

    limits: dict[Attribute, Any]
    switches: dict[Attribute, Any]  # Those of plug-ins too.
    patches: dict[Attribute, Any]  # The code and constants of functions that were put in the place of Pillow's own.
    openers: dict[str, Any]  # The entries of `Image.OPEN` that are not Pillow's own.
    decoders: dict[str, Any]  # Likewise for `Image.DECODERS`.
    formats: list[str]  # The order in which formats are tried.
    warning_filters: list[Any]

    @staticmethod
    def current() -> "PillowSetup":
        """Read the state of this process."""
        limits = _read(_LIMITS)
        loaded = _read(tuple(switch for switch in _SWITCHES if switch[0] in sys.modules))
        switches = {switch: value for switch, value in loaded.items() if value != _SWITCHES[switch]}
        openers = {name: entry for name, entry in Image.OPEN.items() if _package(entry[0]) != "PIL"}
        decoders = {name: decoder for name, decoder in Image.DECODERS.items() if _package(decoder) != "PIL"}
        for factory, _ in openers.values():
            switches |= _plugin_options(_package(factory))
        filters = [entry for entry in warnings.filters if any(issubclass(kind, entry[2]) for kind in _WARNINGS)]
        return PillowSetup(limits, switches, dict(_patches()), openers, decoders, list(Image.ID), filters)

    @property
    def leniency(self) -> dict[str, float]:
        """Each limit as a number. A file that opens under some numbers gives the same pixels under higher ones."""
        numbers = {name: math.inf if value is None else float(value) for (_, name), value in self.limits.items()}
        return numbers | {"warnings": -float(sum(entry[0] == "error" for entry in self.warning_filters))}

    @property
    def is_patched(self) -> bool:
        """Whether any of Pillow's functions, or its support for JPEG, has been replaced."""
        return bool(self.patches) or "JPEG" in self.openers or "jpeg" in self.decoders

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Give this process's Pillow the same state for a while, patches apart: they cannot be sent reliably."""
        here = PillowSetup.current()
        with contextlib.ExitStack() as undo:
            undo.enter_context(warnings.catch_warnings())
            others = [entry for entry in warnings.filters if entry not in here.warning_filters]
            warnings.resetwarnings()
            warnings.filters.extend(others + self.warning_filters)  # type: ignore[attr-defined]
            if self.openers or self.decoders or here.openers or here.decoders:
                Image.init()
                undo.callback(_register, dict(Image.OPEN), dict(Image.DECODERS), list(Image.ID))
                _register(
                    {name: entry for name, entry in Image.OPEN.items() if name not in here.openers} | self.openers,
                    {name: kind for name, kind in Image.DECODERS.items() if name not in here.decoders} | self.decoders,
                    self.formats + Image.ID + list(self.openers),
                )
            defaults = {switch: _SWITCHES[switch] for switch in here.switches if switch in _SWITCHES}
            for (module, name), value in (self.limits | defaults | self.switches).items():
                holder = importlib.import_module(module)
                if (before := getattr(holder, name, _ABSENT)) is not _ABSENT:
                    undo.callback(setattr, holder, name, before)
                setattr(holder, name, value)
            yield


def _read(attributes: tuple[Attribute, ...]) -> dict[Attribute, Any]:
    values = {}
    for module, name in attributes:
        with contextlib.suppress(ImportError, AttributeError):  # Not every release has every switch.
            values[module, name] = getattr(importlib.import_module(module), name)
    return values


def _package(code: Any) -> str:
    return str(getattr(code, "__module__", "")).partition(".")[0]


def _plugin_options(package: str) -> dict[Attribute, Any]:
    """The settings of a plug-in that keeps them in an `options` module, as pillow-heif does."""
    module = sys.modules.get(f"{package}.options")
    if module is None:
        return {}
    return {(module.__name__, name): value for name, value in vars(module).items() if name.isupper()}


def _patches() -> Iterator[tuple[Attribute, Any]]:
    """Find the functions in Pillow's modules and classes that were written elsewhere."""
    for module_name, module in list(sys.modules.items()):
        is_plugin = module_name.startswith("PIL.") and module_name.endswith("ImagePlugin")
        if not is_plugin and module_name not in ("PIL.Image", "PIL.ImageFile", "PIL.ImageOps"):
            continue
        members = dict(vars(module))
        for name, value in vars(module).items():
            if isinstance(value, type) and value.__module__ == module_name:
                members |= {f"{name}.{key}": member for key, member in vars(value).items()}
        for path, value in members.items():
            if isinstance(value, types.FunctionType):
                # A wrapper takes the `__module__` of what it wraps; its globals tell where it was written.
                package = str(value.__globals__.get("__name__")).partition(".")[0]
                if package not in ("PIL", "typing_extensions") and package not in sys.stdlib_module_names:
                    yield (module_name, path), (value.__code__, _constants(value))


def _constants(function: types.FunctionType) -> list[Any]:
    """The numbers and strings that a function closes over or has as defaults."""
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    values = [*cells, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [value for value in values if isinstance(value, int | float | str | None)]


def _register(openers: dict[str, Any], decoders: dict[str, Any], formats: list[str]) -> None:
    for registry, entries in ((Image.OPEN, openers), (Image.DECODERS, decoders)):
        registry.clear()
        registry.update(entries)
    Image.ID[:] = [name for name in dict.fromkeys(formats) if name in openers]
