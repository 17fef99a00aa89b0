import numpy as np
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from cachecomp.batch.plan import FieldType, StoredSchema
from cachecomp.batch.planner import plan_reads
from cachecomp.steps.counter_rng import CounterRng
from cachecomp.steps.lowering import Lowering
from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.recognise import flatten
from cachecomp.store.leaf import Leaf

PIL = Leaf("pil", "uint8")
FLIP, FLOATS, NORMALIZE = v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize([0.5], [0.3])


def treatments(steps, leaf, channels):
    schema = StoredSchema("image", {"image": FieldType(leaf, (channels, None, None))})
    return list(plan_reads(schema, [Pipeline((), live=tuple(steps))], self_check=False).pipelines[0].treatments)


def test_everything_after_an_unknown_step_runs_per_sample():
    steps = flatten(v1.Compose([v1.RandomResizedCrop(9), v1.ColorJitter(0.1), FLIP, lambda x: x, FLOATS]))
    assert treatments(steps, PIL, 3) == ["fused", "batched", "fused", "per sample", "per sample"]


@pytest.mark.parametrize(
    "steps",
    [
        [NORMALIZE],
        [v1.PILToTensor(), NORMALIZE],
        [FLOATS, FLOATS],
        [FLOATS, v1.Normalize([0.1, 0.2], [1, 1])],
        [FLOATS, v1.Normalize([0.1], [0])],
        [FLOATS, v1.Resize(9)],
        [FLOATS, v1.Grayscale()],
        [v1.GaussianBlur(3, 1.0)],
        [FLOATS, v1.RandomResizedCrop(9, antialias=False)],
        [FLIP, v1.Resize(9, v1.InterpolationMode.LANCZOS)],
        [FLOATS, NORMALIZE, v1.ColorJitter(0.1)],
        [FLOATS, NORMALIZE, v1.RandomRotation(9)],
        [v2.ToImage(), v2.ToDtype(torch.float32), v2.ColorJitter(0.1)],
        [FLOATS, v1.RandomErasing(), v1.RandomRotation(9)],
        [v1.PILToTensor(), v1.RandomErasing(value="random")],
        [FLOATS, v1.ToPILImage()],
        [v1.Pad(-1)],
        [v2.Pad(1, fill={"others": 3})],
        [v1.RandomApply([v1.Grayscale()])],
        [v1.RandomApply([FLOATS])],
        [FLOATS, v1.RandomChoice([FLIP, NORMALIZE])],
        [v1.RandomApply([v1.RandomPerspective()])],
    ],
    ids=str,
)
def test_a_step_that_cannot_be_followed_faithfully_is_left_to_torchvision(steps):
    assert treatments(flatten(v1.Compose(steps)), PIL, 3).index("per sample") == len(steps) - 1


@pytest.mark.parametrize(
    ("leaf", "channels", "step"),
    [
        (PIL, 4, v1.RandomResizedCrop(9)),
        (PIL, 2, v1.ColorJitter(0.1)),
        (Leaf("pil", "uint8", "P"), 1, FLOATS),
        (Leaf("pixels", "uint8"), 3, v2.RandomHorizontalFlip()),
        (Leaf("tensor", "float32"), 3, FLIP),
        (Leaf("tensor", "uint8"), 5, FLIP),
        (Leaf("Mask", "uint8"), 1, v2.RandomResizedCrop(9)),
    ],
)
def test_so_is_a_step_on_another_kind_of_image(leaf, channels, step):
    assert treatments(flatten(step), leaf, channels) == ["per sample"]


@pytest.mark.parametrize(
    "steps",
    [
        [v1.RandomCrop(32, 4), FLIP, FLOATS, NORMALIZE, v1.RandomErasing()],
        [FLIP, v1.Pad(4, padding_mode="reflect"), v1.RandomCrop(32), v1.RandomVerticalFlip()],
        [v1.RandomCrop(30), FLIP, v1.RandomResizedCrop(24), v1.CenterCrop(20)],
        [FLIP, v1.Resize(40), v1.RandomCrop(32, 2)],
    ],
)
def test_neighbouring_geometry_becomes_one_pass(steps):
    lowering = Lowering(flatten(v1.Compose(steps)), PIL, 3, None)
    work = lowering.lower(np.array([[3, 32, 40], [3, 50, 33]]), CounterRng(0, np.arange(2)))
    assert len(lowering.batched) == len(steps) and work.crop_resize and not work.stages
