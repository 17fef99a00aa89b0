"""Runs torchvision, notes the parameters that it draws, and makes the batched transforms use the same ones."""

import contextlib
import copy
import functools
import inspect
import warnings
from unittest import mock

import numpy as np
import PIL.Image
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from cachecomp.batch.images import ImageProgram
from cachecomp.kernels.ops import Op, Rows
from cachecomp.steps.batched.policies import OPERATIONS
from cachecomp.steps.counter_rng import CounterRng
from cachecomp.steps.recognise import flatten
from cachecomp.store.leaf import Leaf

APIS = {"v1": v1, "v2": v2}
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def pictures(count, channels, size=None, seed=0):
    """Planar images with gradients, edges and noise, of one size or of several."""
    random = np.random.default_rng(seed)
    images = []
    for _ in range(count):
        height, width = size or random.integers(33, 57, 2)
        coarse = random.integers(-40, 296, (channels, height // 5 + 1, width // 7 + 1)).repeat(5, 1).repeat(7, 2)
        levels = coarse[:, :height, :width] * np.linspace(0.4, 1, width) + random.normal(
            0, 9, (channels, height, width)
        )
        images.append(
            (levels.clip(0, 255) * random.choice([1, 0.7]) + random.choice([0, 0, 20])).clip(0, 255).astype("u1")
        )
    return images


def held_as(kind, image):
    if kind == "pil":
        return PIL.Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0).copy())
    if kind == "pixels":
        return image.transpose(1, 2, 0).copy()
    return tv_tensors.Image(image.copy()) if kind == "Image" else torch.tensor(image)


def as_tensor(image):
    return v1.functional.pil_to_tensor(image) if isinstance(image, PIL.Image.Image) else image.as_subclass(torch.Tensor)


def program_for(steps, images, kind="pil", **options):
    sizes = {image.shape[1:] for image in images}
    size = sizes.pop() if len(sizes) == 1 else None
    return ImageProgram(flatten(v1.Compose(steps)), Leaf(kind, "uint8"), len(images[0]), size, **options)


def run(program, images, seed=0, places=None):
    addresses = np.array([image.ctypes.data for image in images], np.uint64)
    rows = Rows(addresses, np.array([image.shape for image in images]), images)
    draws = CounterRng(seed, np.arange(len(images)) if places is None else np.array(places))
    return program.run(rows, draws, lambda shape, dtype: torch.full(shape, 77, dtype=dtype))


def quietly(make, *args, **kwargs):
    with warnings.catch_warnings(action="ignore"):
        return make(*args, **kwargs)


_JITTERS = {f"adjust_{name}": Op[name.upper()] for name in ("brightness", "contrast", "saturation", "hue")}
_WATCHED = [
    *_JITTERS,
    *("hflip", "vflip", "crop", "resized_crop", "erase", "rotate", "affine", "gaussian_blur", "rgb_to_grayscale"),
    *("invert", "posterize", "solarize", "adjust_sharpness", "autocontrast", "equalize"),
]


@contextlib.contextmanager
def _watching(calls, compute):
    """List the outermost calls that transforms make to their functions, as (name, arguments after the image)."""

    @functools.cache
    def names(function):
        return list(inspect.signature(function).parameters)

    def spy(original, image_at, function_at=None):
        def call(*args, **kwargs):
            function, known = (original, image_at + 1) if function_at is None else (args[function_at], 1)
            index = len(calls)
            calls.append(
                (function.__name__, dict(zip(names(function)[known:], args[image_at + 1 :], strict=False)) | kwargs)
            )
            result = original(*args, **kwargs) if compute else args[image_at]
            del calls[index + 1 :]
            return result

        return call

    targets = [(v1.functional, name, 0) for name in _WATCHED] + [(v1.autoaugment, "_apply_op", 0)]
    targets += [(v2.Transform, "_call_kernel", 2, 1), (v2.AutoAugment.__base__, "_apply_image_or_video_transform", 1)]
    with contextlib.ExitStack() as stack:
        for owner, name, *where in targets:
            stack.enter_context(mock.patch.object(owner, name, spy(getattr(owner, name), *where)))
        yield


def _policy(step, calls, size):
    bins = getattr(step, "num_magnitude_bins", 10)
    rows = [(OPERATIONS.index("Identity"), 0, 0)] * getattr(step, "num_ops", 2 if bins == 10 else 1)
    for index, (_, arguments) in enumerate(calls):
        name, magnitude = list(arguments.values())[:2]
        ramp = _magnitudes(type(step).__name__, name, bins, *size)
        found = magnitude / 255 if name == "Solarize" and not isinstance(step, v2.Transform) else abs(magnitude)
        rows[index] = OPERATIONS.index(name), int(magnitude < 0), np.abs(ramp - found).argmin()
    return dict(zip(("op", "sign", "strength"), zip(*rows, strict=True), strict=True))


@functools.cache
def _magnitudes(policy, name, *bins_and_size):
    ramp = getattr(v2, policy)._AUGMENTATION_SPACE[name][0](*bins_and_size)
    return np.zeros(1) if ramp is None else ramp.numpy()


def _parameters(step, calls, size):
    """What one call of a step drew, under the names that its batched transform uses."""
    last = calls[-1][1] if calls else {}
    match type(step).__name__:
        case "RandomCrop":
            return {"top": last.get("top", 0), "left": last.get("left", 0)}
        case "RandomResizedCrop":
            return {name: last[name] for name in ("top", "left", "height", "width")}
        case "RandomErasing":
            box = [last[name] for name in "ijhw"] if last and (last["h"], last["w"]) != size else [0] * 4
            return dict(zip(("top", "left", "height", "width"), box, strict=True))
        case "ColorJitter":
            return {
                "ops": [_JITTERS[name] for name, _ in calls],
                "amounts": [next(iter(each.values())) for _, each in calls],
            }
        case "GaussianBlur":
            return {"sigma": last["sigma"][0]}
        case "RandomRotation":
            return {"angle": last["angle"]}
        case "RandomAffine":
            values = last["angle"], *last["translate"], last["scale"], *last["shear"]
            return dict(zip(("angle", "dx", "dy", "scale", "shear_x", "shear_y"), values, strict=True))
        case "TrivialAugmentWide" | "RandAugment" | "AutoAugment":
            return _policy(step, calls, size)
    return {"chosen": bool(calls)} if hasattr(step, "p") else {}


class Recording:
    """torchvision's `results` for some images, and `drawn[batched][sample]`, the parameters that led to them."""

    def __init__(self, steps, program, images, kind="pil", compute=True):
        self.drawn, self._calls, self.results = {}, [], []
        pipeline = v1.Compose([self._wrap(*pair) for pair in zip(steps, program.lowering.batched, strict=True)])
        torch.manual_seed(len(images))
        v1.transforms.random.seed(len(images))
        held = functools.cache(lambda index: held_as(kind, images[index]))
        with _watching(self._calls, compute):
            for self._sample in range(len(images)):
                self.results.append(pipeline(held(self._sample if compute else 0)))

    def _wrap(self, step, batched_step, parent=None, branch=0):
        drawn = self.drawn[batched_step] = {}
        if nested := hasattr(step, "transforms"):
            branches = getattr(batched_step, "branches", None)
            batched = [(f, index) for index, batched in enumerate(branches or [batched_step.batched]) for f in batched]
            step = copy.copy(step)
            vars(step)["transforms"] = [
                self._wrap(part, f, branches and batched_step, index)
                for part, (f, index) in zip(step.transforms, batched, strict=True)
            ]

        def call(image):
            if parent:
                self.drawn[parent][self._sample] = {"branch": branch}
            if nested:
                drawn[self._sample] = {"branch": 1} if branches else {}  # Unless a part says that it ran.
                return step(image)
            self._calls.clear()
            result = step(image)
            size = image.size[::-1] if isinstance(image, PIL.Image.Image) else tuple(image.shape[-2:])
            drawn[self._sample] = _parameters(step, self._calls, size)
            return result

        return call

    def impose(self):
        for batched_step, drawn in self.drawn.items():
            batched_step.draw = functools.partial(_overruled, batched_step.draw, drawn)


def _overruled(draw, drawn, numbers, size):
    parameters = draw(numbers, size)
    for sample, theirs in drawn.items():
        for name, value in theirs.items():
            parameters[name][sample] = value
    return parameters


def both(steps, images, kind="pil"):
    """Our results and torchvision's, from the same parameters. Also checks what the program says of its results."""
    program = program_for(steps, images, kind)
    assert program.taken == len(steps)
    recording = Recording(steps, program, images, kind)
    recording.impose()
    ours, theirs = list(run(program, images)), [as_tensor(image) for image in recording.results]
    assert [(each.shape, each.dtype) for each in ours] == [(each.shape, each.dtype) for each in theirs]
    assert program.size is None or {program.size} == {each.shape[1:] for each in theirs}
    kinds = {
        {"Tensor": "tensor"}.get(type(each).__name__, "Image") if torch.is_tensor(each) else "pil"
        for each in recording.results
    }
    assert program.leaf.kind in kinds or (kind, program.leaf.kind) == ("Image", "tensor")
    assert getattr(torch, program.leaf.dtype) == theirs[0].dtype
    return ours, theirs
