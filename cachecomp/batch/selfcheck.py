"""Compares the operations that a pipeline uses with the installed libraries, on small images, once per process.

The kernels mirror the arithmetic of Pillow, torch and torchvision, which any release of those may change. A step whose
operation disagrees runs per sample. torchvision takes part only if it is imported already, since importing it
takes longer than a first batch should.
"""

import contextlib
import functools
import logging
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.core import event
from numpy.typing import NDArray

from cachecomp.kernels.cpu.gather import gather
from cachecomp.kernels.cpu.stages import IN_PLACE
from cachecomp.kernels.ops import Conversion, CropResize, Floats, Rows
from cachecomp.steps.batched import batched_transform_of
from cachecomp.steps.batched.conversions import Identity
from cachecomp.steps.check_cases import CheckCase, cases_for
from cachecomp.steps.image_spec import ImageSpec, Operation
from cachecomp.steps.lowering import Lowering
from cachecomp.steps.restore import restore
from cachecomp.steps.stage_builder import StageBuilder
from cachecomp.steps.step import Step
from cachecomp.store.leaf import Leaf, encode
from cachecomp.store.packing import decoder

Pixels = NDArray[np.uint8]  # Planar.
_log = logging.getLogger(__name__)
_verdicts: dict[Hashable, bool] = {}
_ONLY_TORCHVISIONS = ("flip", "pad", "crop", "centre crop", "output size", "blur")


class _LastPass(NamedTuple):
    """How the pipeline's resizes write their results. numba compiles each way apart, so a check must use the same."""

    conversion: Conversion | None
    channels_last: bool


class NotCompiled(Exception):
    """A kernel was called inside `refusing_to_compile`, and numba had no compiled code for it."""


class _CompileRefusal(event.Listener):  # type: ignore[misc]
    def __init__(self) -> None:
        self._thread = threading.current_thread()

    def on_start(self, event: Any) -> None:
        if threading.current_thread() is self._thread:  # numba's listeners hear all threads.
            raise NotCompiled

    def on_end(self, event: Any) -> None:
        pass


@contextlib.contextmanager
def refusing_to_compile() -> Iterator[None]:
    """Raise NotCompiled where this thread would compile a kernel. That takes seconds, and the check itself does not."""
    with event.install_listener("numba:compile", _CompileRefusal()):
        yield


def first_disagreement(lowering: Lowering) -> int | None:
    """The position of the first step whose kernel does not give what the installed libraries give, if there is one."""
    with_torchvision = "torchvision" in sys.modules
    for position, batched_step in enumerate(lowering.batched):
        step = lowering.steps[position]
        before, after = lowering.specs[position : position + 2]
        if with_torchvision and isinstance(batched_step, Identity):
            key = repr(step), before.kind, before.values.dtype, before.channels, after.values.dtype
            if not _agrees(key, step.name, functools.partial(_compare_conversion, step, before, after)):
                return position
        for operation in after.operations[len(before.operations) :]:
            compare = functools.partial(_compare, operation, with_torchvision, lowering)
            if not _agrees((operation, with_torchvision), operation.name, compare):
                return position
    return None


def _agrees(key: Hashable, name: str, compare: Callable[[], str | None]) -> bool:
    """Run a comparison once for each key, and warn if it describes a difference."""
    if key not in _verdicts:
        with torch.autocast("cpu", enabled=False):
            difference = compare()
        if difference:
            _log.warning(
                "cachecomp's batched %s disagrees with the installed libraries: %s. A step that uses it, and all later "
                "steps, will run per sample through torchvision, which is slower.",
                name,
                difference,
            )
        _verdicts[key] = difference is None
    return _verdicts[key]


def _compare_conversion(step: Step, before: ImageSpec, after: ImageSpec) -> str | None:
    """Compare a conversion's table of values with what torchvision makes of an image that holds all of them."""
    given = before.values[:, None].clone()
    image = given if before.is_float else decoder(Leaf(before.kind, "uint8"))(given.numpy())
    try:
        theirs = restore(step)(image)
    except Exception as error:  # torchvision will get the real samples, and can speak for itself.
        return f"torchvision raised {error!r}"
    if not isinstance(theirs, torch.Tensor):
        theirs = torch.from_numpy(encode(theirs)[1].copy())
    ours = after.values[:, None]
    if (theirs.dtype, theirs.shape) != (ours.dtype, ours.shape) or not torch.allclose(theirs, ours, 0, 0, True):
        return "torchvision gives other values"
    return None


def _compare(operation: Operation, with_torchvision: bool, lowering: Lowering) -> str | None:
    """Run an operation's examples in the library and in the kernels, and describe the first difference."""
    if not with_torchvision and operation.name in _ONLY_TORCHVISIONS:
        return None
    from cachecomp.steps import reference  # Imports Pillow, which most pipelines can be read without.

    if with_torchvision:
        functions = reference.torchvision_functions(operation.v1)
    else:
        functions = reference.PillowFunctions if operation.backend == "pil" else reference.TorchFunctions
    last_pass = _LastPass(None, False)
    if operation.name in ("resize", "output size") and lowering.resizes_in_last_pass():
        last_pass = _LastPass(lowering.conversion and _identity_conversion(lowering.conversion), lowering.channels_last)
    for case in cases_for(operation):
        if not hasattr(functions, case.function):
            continue
        image = _noise(case.size, extremes=operation.exact)
        try:
            theirs = _pixel_values(getattr(functions, case.function)(_as_input(image, operation), *case.arguments))
        except Exception as error:
            return f"{case.function} raised {error!r}"
        ours = _run(case, operation, image, last_pass)
        if ours.shape != theirs.shape:
            return f"{case.function} gives the shape {theirs.shape}, not {ours.shape}"
        if not case.tolerance.allows(ours - theirs):
            return f"{case.function} differs by up to {np.abs(ours - theirs).max():.0f} of 255 levels"
    return None


def _noise(size: tuple[int, int], extremes: bool) -> Pixels:
    """A random image. Without the extreme values autocontrast has work to do, and no bicubic filter is clipped."""
    low, high = (0, 256) if extremes else (40, 216)
    return np.random.default_rng(0).integers(low, high, (3, *size), np.uint8)


def _as_input(image: Pixels, operation: Operation) -> Any:
    """The image as the operation's back end takes it."""
    if operation.backend == "pil":
        return decoder(Leaf("pil", "uint8"))(image)
    tensor = torch.from_numpy(image.copy())
    return tensor.float() / 255 if operation.backend == "float" else tensor


def _pixel_values(image: Any) -> Floats:
    """A library's result on the scale of uint8 values."""
    values = encode(image)[1]
    return (values if values.dtype == np.uint8 else np.rint(values * 255)).astype(np.float64)


def _run(case: CheckCase, operation: Operation, image: Pixels, last_pass: _LastPass) -> Floats:
    """Run the case's step on the image in the kernels."""
    spec = ImageSpec("pil" if operation.backend == "pil" else "tensor", 3, case.size, operation.exact)
    if operation.backend == "float":
        spec.values = spec.values.float() / 255
    batched_step = batched_transform_of(Step(case.step, "v1" if operation.v1 else "v2", case.args), spec)
    builder = StageBuilder(1, (3, *case.size), operation.exact)
    batched_step.apply(builder, np.zeros((spec.draws, 1)))
    for stage, (channels, height, width) in builder.stages:
        room = np.resize(image, 4 * image.size)  # A rotation may expand.
        IN_PLACE[type(stage)](_rows(room, image.shape), stage)
        shape = channels, np.asarray(height).item(), np.asarray(width).item()
        image = room[: np.prod(shape)].reshape(shape)
    if crop_resize := builder.take_crop_resize():
        image = _resized(image, crop_resize, last_pass) if case.step == "Resize" else _moved(image, crop_resize)
    return image.astype(np.float64)


def _rows(array: NDArray[Any], shape: tuple[int, ...]) -> Rows:
    return Rows(np.array([array.ctypes.data], np.uint64), np.array([shape], np.int64), array)


def _resized(image: Pixels, crop_resize: CropResize, last_pass: _LastPass) -> NDArray[Any]:
    height, width = crop_resize.size[0]
    result = np.empty(3 * height * width, last_pass.conversion.table.dtype if last_pass.conversion else np.uint8)
    gather(_rows(image, image.shape), crop_resize, _rows(result, (3, height, width)), *last_pass)
    if last_pass.channels_last:
        return result.reshape(height, width, 3).transpose(2, 0, 1)
    return result.reshape(3, height, width)


def _identity_conversion(like: Conversion) -> Conversion:
    """A conversion for the same compiled kernel as `like`, whose table holds the uint8 values themselves."""
    levels = np.tile(np.arange(256, dtype=np.float32), (3, 1))
    mean, std = np.zeros(3, np.float32), np.ones(3, np.float32)
    return Conversion(levels.astype(like.table.dtype), like.dtype, levels, False, 1.0, mean, std)


def _moved(image: Pixels, crop_resize: CropResize) -> Pixels:
    """Crop, pad and flip in numpy. It is the geometry that is in doubt here, so no kernel need be compiled."""
    top, left, height, width = crop_resize.box[0]
    margin = max(image.shape)
    box = image[:, top : top + height, left : left + width]
    fill: dict[str, Any] = {"constant_values": crop_resize.fill[0]} if crop_resize.pad_mode == "constant" else {}
    padded: Pixels = np.pad(box, ((0, 0), (margin, margin), (margin, margin)), crop_resize.pad_mode, **fill)
    top, left, height, width = crop_resize.window[0]
    window = padded[:, margin + top :, margin + left :][:, :height, :width]
    return np.flip(window, tuple(1 + np.flatnonzero(crop_resize.flip[0])))
