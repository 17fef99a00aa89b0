"""Every random step against torchvision: the same pixels from the same parameters, and the same distributions."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
from scipy import stats
from torchvision.transforms import InterpolationMode

from cachecomp.steps.batched.policies import OPERATIONS
from cachecomp.steps.counter_rng import CounterRng
from tests.steps.batched.oracle import APIS, Recording, both, pictures, program_for, v1

NEAREST, BILINEAR, BICUBIC = InterpolationMode.NEAREST, InterpolationMode.BILINEAR, InterpolationMode.BICUBIC
BACK_ENDS = "pil-v1 pil-v2 uint8-v1 uint8-v2 float-v1 float-v2"
PIL = "pil-v1 pil-v2"
NO_FLOATS = PIL + " uint8-v1 uint8-v2"
NO_V1_FLOATS = BACK_ENDS.replace("float-v1", "")


def exact(error):
    return error.max() == 0


def close(error):
    return error.max() <= 2


def mostly(error):
    """Nearest-neighbour warps may pick the next pixel, and a policy may hold one."""
    return (error.amax(0) <= 2).float().mean() >= 0.99


def chain(error):
    return error.mean() <= 1.5


def ties(error):
    """A shear of 0.2 puts every fifth row halfway between two pixels, where torch's rounding errors decide."""
    return (error <= 2).float().mean() >= 0.8


class Row(NamedTuple):
    make: object  # Given transforms or transforms.v2, the step.
    agrees: object  # A test of each image's error, in levels.
    batched_on: str = BACK_ENDS  # Elsewhere it must be left to torchvision.
    samples: int = 6
    on_tensors: object = None  # Replaces `agrees` where the back ends differ and Pillow is followed.


TABLE = {
    "horizontal flip": Row(lambda T: T.RandomHorizontalFlip(0.3), exact),
    "vertical flip": Row(lambda T: T.RandomVerticalFlip(), exact),
    "crop": Row(lambda T: T.RandomCrop((20, 31)), exact),
    "padded crop": Row(lambda T: T.RandomCrop(32, (1, 2, 3, 4), fill=1), exact),
    "crop if needed": Row(lambda T: T.RandomCrop((50, 60), (2, 5), True, padding_mode="edge"), exact),
    "reflected crop": Row(lambda T: T.RandomCrop(52, 3, True, padding_mode="reflect"), exact),
    "symmetric crop": Row(lambda T: T.RandomCrop(52, 3, True, padding_mode="symmetric"), exact),
    "resized crop": Row(lambda T: T.RandomResizedCrop((24, 30)), close),
    "resized crop that falls back": Row(lambda T: T.RandomResizedCrop(24, (0.3, 1), (3, 4)), close),
    "tall resized crop that falls back": Row(lambda T: T.RandomResizedCrop(24, (0.6, 1), (0.3, 0.7)), close),
    "bicubic crop": Row(lambda T: T.RandomResizedCrop(28, interpolation=BICUBIC), close, NO_FLOATS, on_tensors=chain),
    "nearest crop": Row(lambda T: T.RandomResizedCrop(28, interpolation=NEAREST), exact, PIL),
    "erasing": Row(lambda T: T.RandomErasing(0.7, value=1), exact, BACK_ENDS.replace("pil-v1", "")),
    "erasing that gives up": Row(lambda T: T.RandomErasing(1, (0.6, 1)), exact, BACK_ENDS.replace("pil-v1", "")),
    "rotation": Row(lambda T: T.RandomRotation(170, fill=1), mostly),
    "smooth rotation": Row(lambda T: T.RandomRotation((5, 50), BILINEAR, center=(3, 9), fill=1), close),
    "cubic rotation": Row(lambda T: T.RandomRotation(30, BICUBIC, fill=99), close, PIL),
    "expanding rotation": Row(lambda T: T.RandomRotation(180, expand=True), exact, PIL),
    "affine": Row(lambda T: T.RandomAffine(30, (0.1, 0.3), (0.7, 1.4), (-9, 20, -15, 4)), mostly),
    "shift": Row(lambda T: T.RandomAffine(0, (0.2, 0.1)), exact),
    "smooth affine": Row(lambda T: T.RandomAffine(30, None, (0.5, 2), 10, BILINEAR, center=(20, 5)), close),
    "brightness": Row(lambda T: T.ColorJitter(brightness=0.9), close),
    "contrast": Row(lambda T: T.ColorJitter(contrast=0.9), close),
    "saturation": Row(lambda T: T.ColorJitter(saturation=(0, 3)), close),
    "hue": Row(lambda T: T.ColorJitter(hue=0.5), close),
    "jitter": Row(lambda T: T.ColorJitter(0.4, 0.3, 0.2, 0.1), chain),
    "grey": Row(lambda T: T.RandomGrayscale(0.6), close),
    "invert": Row(lambda T: T.RandomInvert(), close),
    "posterize": Row(lambda T: T.RandomPosterize(3), close, NO_V1_FLOATS),
    "solarize": Row(lambda T: T.RandomSolarize(0.6), close),
    "sharpness": Row(lambda T: T.RandomAdjustSharpness(2.5), close),
    "autocontrast": Row(lambda T: T.RandomAutocontrast(), close),
    "equalize": Row(lambda T: T.RandomEqualize(), close, NO_V1_FLOATS),
    "blur": Row(lambda T: T.GaussianBlur((5, 23), (0.1, 4)), close),
    "apply": Row(lambda T: T.RandomApply([T.RandomCrop(30, 2), T.RandomVerticalFlip(), T.Pad(1)], 0.7), exact),
    "choice": Row(lambda T: T.RandomChoice([T.Resize(20), T.GaussianBlur(3), T.Pad(2)], [1, 3, 2]), close),
    "trivial": Row(lambda T: T.TrivialAugmentWide(), mostly, NO_V1_FLOATS, 80),
    "smooth trivial": Row(lambda T: T.TrivialAugmentWide(21, BILINEAR), close, NO_V1_FLOATS, 80),
    "one of RandAugment": Row(lambda T: T.RandAugment(1, 17, fill=1), mostly, NO_V1_FLOATS, 50),
    "RandAugment": Row(lambda T: T.RandAugment(), chain, NO_V1_FLOATS, 30),
    **{p.value: Row(lambda T, p=p: T.AutoAugment(p), chain, NO_V1_FLOATS, 30, ties) for p in v1.AutoAugmentPolicy},
}


@pytest.mark.parametrize("back_end", BACK_ENDS.split())
@pytest.mark.parametrize("name", TABLE)
def test_gives_torchvisions_pixels_for_the_same_parameters(name, back_end):
    row, (held, api) = TABLE[name], back_end.split("-")
    steps = [*{"pil": [], "uint8": [v1.PILToTensor()], "float": [v1.ToTensor()]}[held], row.make(APIS[api])]
    if back_end not in row.batched_on:
        assert program_for(steps, pictures(1, 3)).taken < len(steps)
        return
    agrees = row.agrees if held == "pil" else row.on_tensors or row.agrees
    for images in (pictures(row.samples, 3), pictures(row.samples // 2, 1, (40, 47))):
        for ours, theirs in zip(*both(steps, images), strict=True):
            error = (ours.float() - theirs.float()).abs() * (255 if held == "float" else 1)
            assert agrees(error), (error.max(), error.mean(), (error > 2).float().mean())


def _features(batched_step, parameters):
    """Each parameter, and each product of two, so that what goes together is compared as well."""
    if "op" in parameters:  # Compare effects: operations without a magnitude ignore theirs, and Identity has no place.
        at = parameters["op"], parameters["sign"], parameters["strength"]
        idle = parameters["op"] == OPERATIONS.index("Identity")
        order = idle.argsort(axis=1, kind="stable")
        parameters = {
            i: np.take_along_axis(each, order, 1)
            for i, each in enumerate((at[0], batched_step.amounts[at] + batched_step.motions.sum(0)[at]))
        }
    table = np.column_stack([value for _, value in sorted(parameters.items())]).astype(float).T
    table = table.round(5)
    return [*table, *(a * b for a, b in itertools.combinations(table, 2))]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("name", TABLE)
def test_draws_as_torchvision_does(name, api):
    steps, images = [TABLE[name].make(APIS[api])], pictures(1, 3, (40, 47)) * 600
    kind = "tensor" if "erasing" in name else "pil"
    program = program_for(steps, images, kind)
    batched_step = program.lowering.batched[0]
    drawn = list(Recording(steps, program, images, kind, compute=False).drawn[batched_step].values())
    theirs = {key: np.array([each[key] for each in drawn]) for key in drawn[0]}
    ours = batched_step.draw(CounterRng(5, np.arange(5000)).uniform(batched_step.draws), (40, 47))
    ours.pop("key", None)
    assert ours.keys() == theirs.keys()
    for one, other in zip(_features(batched_step, ours), _features(batched_step, theirs), strict=True):
        assert stats.ks_2samp(one, other, method="asymp").pvalue > 1e-4
        if len(values := np.union1d(one, other)) <= 20:  # A rare value that one side never takes escapes that test.
            counts = [[(sample == value).sum() for value in values] for sample in (one, other)]
            assert stats.chi2_contingency(counts).pvalue > 1e-4
