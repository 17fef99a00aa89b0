"""A library that computes otherwise than the kernels do gets the samples itself."""

import pickle
import sys

import pytest
import torch
from PIL import Image, ImageOps
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional

import cachecomp
from cachecomp.batch import selfcheck
from cachecomp.steps.lowering import Lowering
from cachecomp.steps.recognise import flatten
from cachecomp.store.leaf import Leaf
from tests.steps.batched.oracle import MEAN, STD, pictures, program_for, v1, v2
from tests.steps.batched.test_table import TABLE
from tests.support import assert_serves, run_python


@pytest.fixture(autouse=True)
def first_use(monkeypatch):
    monkeypatch.setattr(selfcheck, "_verdicts", {})


def one_level_up(image):
    return image.point(lambda level: min(level + 1, 255))


def mirrored(image):
    return image.flip(-1) if torch.is_tensor(image) else image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)


def one_bit_off(image):
    image.putpixel((0, 0), tuple(level ^ 1 for level in image.getpixel((0, 0))))
    return image


def change(monkeypatch, owner, name, spoil):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: spoil(original(*args, **kwargs)))


FLOATS = v1.ToTensor()
# What is changed and how, and steps with a fixed outcome, the last of which relies on it.
CHANGES = {
    "brightness": (Image, "blend", one_level_up, [v1.ColorJitter(brightness=(1.2, 1.2))]),
    "sharpness": (Image.Image, "filter", mirrored, [v2.RandomAdjustSharpness(2, p=1)]),
    "hue": (Image.Image, "convert", lambda x: mirrored(x) if x.mode == "HSV" else x, [v1.ColorJitter(hue=(0.1, 0.1))]),
    "grey": (Image.Image, "convert", lambda x: one_level_up(x) if x.mode == "L" else x, [v1.Grayscale()]),
    "equalize": (ImageOps, "equalize", one_level_up, [v1.RandomEqualize(p=1)]),
    "exact resize": (Image.Image, "resize", lambda x: one_bit_off(x) if x.mode == "RGB" else x, [v1.Resize(19)]),
    "resize": (Image.Image, "resize", one_level_up, [v1.RandomHorizontalFlip(1), v2.Resize((19, 21))]),
    "rotation": (Image.Image, "transform", mirrored, [v1.RandomRotation((20, 20))]),
    "tensor resize": (functional.F_t, "interpolate", mirrored, [FLOATS, v1.RandomVerticalFlip(1), v1.Resize(19)]),
    "tensor rotation": (functional.F_t, "grid_sample", mirrored, [FLOATS, v1.RandomRotation((20, 20))]),
    "blur": (functional.F_t, "conv2d", mirrored, [v1.RandomVerticalFlip(1), v1.GaussianBlur(3, 1.0)]),
    "ToTensor": (functional, "to_tensor", lambda x: x * (255 / 256), [FLOATS]),
    "Normalize": (functional, "normalize", lambda x: x.nextafter(x + 1), [FLOATS, v1.Normalize(MEAN, STD)]),
    "output size": (functional, "_compute_resized_output_size", lambda size: [max(size) + 1] * 2, [v1.Resize(19)]),
    "centre": (functional, "center_crop", mirrored, [v1.CenterCrop(15)]),
    "pad": (functional, "pad", mirrored, [v1.Pad(3, padding_mode="edge")]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_library_runs_the_step_itself(name, photos, photo_cache, monkeypatch, caplog):
    owner, function, spoil, steps = CHANGES[name]
    assert program_for(steps, pictures(1, 3)).taken == len(steps)
    selfcheck._verdicts.clear()
    change(monkeypatch, owner, function, spoil)

    assert program_for(steps, pictures(1, 3)).taken == len(steps) - 1
    whole = v1.Compose([*steps, v2.CenterCrop(16), v2.ToImage(), v2.ToPureTensor()])
    assert_serves(photo_cache.with_transform(whole), ImageFolder(photos, whole))
    assert ["run per sample" in message for message in caplog.messages] == [True]


def test_only_the_operations_in_use_are_compared(monkeypatch, caplog):
    change(monkeypatch, Image, "blend", one_level_up)
    steps = [v1.RandomResizedCrop(9), v1.ColorJitter(hue=0.1), v1.RandomApply([v1.RandAugment()])]
    assert program_for(steps[:2], pictures(1, 3)).taken == 2 and not caplog.messages
    assert program_for(steps, pictures(1, 3)).taken == 2 and caplog.messages


def test_a_library_that_raises_is_left_to_do_so_on_the_samples(photo_cache, monkeypatch):
    change(monkeypatch, ImageOps, "autocontrast", lambda image: 1 / 0)
    cache = photo_cache.with_transform(v1.RandomAutocontrast(p=1))
    with pytest.raises(ZeroDivisionError):
        cache[0]


@pytest.mark.parametrize("before", [[], [v1.PILToTensor()], [FLOATS]], ids=["pil", "uint8", "float"])
def test_pillow_and_torch_alone_give_the_verdicts_of_torchvision(before, monkeypatch, caplog):
    pipelines = [flatten(v1.Compose([*before, row.make(api)])) for row in TABLE.values() for api in (v1, v2)]
    monkeypatch.delitem(sys.modules, "torchvision")
    for steps in pipelines:
        lowering = Lowering(steps, Leaf("pil", "uint8"), 3, None)
        assert selfcheck.first_disagreement(lowering) is None
    assert not caplog.messages


def test_the_settings_of_a_training_loop_cause_no_disagreement():
    steps = [FLOATS, v1.RandomRotation(9, v1.InterpolationMode.BILINEAR), v2.GaussianBlur(3), v1.Normalize(MEAN, STD)]
    with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
        assert program_for(steps, pictures(1, 3)).taken == len(steps)


def test_a_program_without_torchvision_compiles_nothing_more_and_notices_a_changed_pillow(photos, tmp_path):
    crop = v1.Compose([v1.RandomResizedCrop(16), FLOATS])
    jitter = v1.Compose([v1.ColorJitter(contrast=(1.3, 1.3)), v1.CenterCrop(16), FLOATS])
    cachecomp.build(ImageFolder(photos, crop), tmp_path / "crop")
    cachecomp.build(ImageFolder(photos, jitter), tmp_path / "jitter")
    (tmp_path / "dataset").write_bytes(pickle.dumps(ImageFolder(photos, jitter)))
    code = """
        import pathlib, pickle, sys, torch, cachecomp
        from PIL import Image
        from cachecomp.kernels.cpu import colour, gather
        folder, blend = pathlib.Path(sys.argv[1]), Image.blend
        list(cachecomp.DataLoader(cachecomp.open(folder / "crop"), 8, memory_format=torch.channels_last))
        assert len(gather._gather_cropped.signatures) == 1 and not gather._gather_whole.signatures
        assert not colour._recolour.signatures and "torchvision" not in sys.modules

        Image.blend = lambda first, second, share: blend(first, second, share * 1.1)
        (ours, _), = cachecomp.DataLoader(cachecomp.open(folder / "jitter"), 40)
        (theirs, _), = torch.utils.data.DataLoader(pickle.loads((folder / "dataset").read_bytes()), 40)
        assert torch.equal(ours, theirs)
    """
    run_python(code, tmp_path)
