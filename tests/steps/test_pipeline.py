"""The ways in which a Pipeline calls its steps."""

import collections

import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.recognise import flatten
from tests.support import assert_same

Sample = collections.namedtuple("Sample", "image mask label")


@pytest.mark.parametrize(
    ("pipeline", "step", "expected"),
    [
        (Pipeline((1,)), lambda mask: -mask, (1, -2, 3)),
        (Pipeline((0, 1)), lambda image, mask: (mask, image), (2, 1, 3)),
        (
            Pipeline((1, 0), keywords=("mask", "image")),
            lambda image, mask: {"image": -image, "mask": 10 * mask},
            (-1, 20, 3),
        ),
        (Pipeline((0, 1), annotations=(1,)), lambda image: -image, (-1, 2, 3)),
    ],
    ids=["one value", "by position", "by keyword", "without its annotations"],
)
def test_a_step_is_given_its_members(pipeline, step, expected):
    assert_same(pipeline.apply([step], Sample(1, 2, 3)), Sample(*expected))
    members = {0: [1, 1], 1: [2, 2], 2: [3, 3]}
    pipeline.apply_to_members([step], members)
    assert list(zip(*members.values(), strict=True)) == [expected, expected]


def test_without_members_a_step_is_given_the_whole_sample():
    assert Pipeline(()).apply([sum, str], (1, 2, 3)) == "6"


def test_annotations_join_the_image_for_v2_steps_alone():
    flip, pipeline = v2.RandomHorizontalFlip(1), Pipeline((0,), annotations=(1,))
    assert pipeline.over(flatten(torch.neg)).members == (0,)
    image, mask = torch.arange(4.0).view(1, 2, 2), tv_tensors.Mask(torch.eye(2))
    result = pipeline.over(flatten(flip)).apply([flip, torch.neg], (image, mask))
    assert result[0].equal(-image.flip(-1)) and result[1].equal(mask.flip(-1))
