import pytest
import torch
from torchvision import transforms as T
from torchvision.transforms import v2

from cachecomp.steps.pipeline import Pipeline
from cachecomp.steps.recognise import flatten
from cachecomp.steps.restore import restore
from tests.support import assert_same

FACTORIES = [
    lambda api: api.Resize((9, 7), interpolation=3),
    lambda api: api.RandomCrop(9, padding=(1, 2, 3, 4), fill=7),
    lambda api: api.ColorJitter(0.3, 0, 0.2, 0.1),
    lambda api: api.RandomErasing(1, value="random"),
    lambda api: api.RandomAffine(9, (0.1, 0.2), (0.5, 2), 4),
    lambda api: api.AutoAugment(T.AutoAugmentPolicy.SVHN),
    lambda api: api.AugMix(),
    lambda api: api.RandomApply([api.Compose([api.RandomPosterize(2, 1), api.GaussianBlur(3)])], 1),
    lambda api: api.RandomChoice([api.Pad(1), api.Pad(2)], [0, 1]),
]


@pytest.mark.parametrize("api", [T, v2])
@pytest.mark.parametrize("make", FACTORIES)
def test_a_step_restored_from_its_record_behaves_as_the_original(api, make):
    original, image = make(api), torch.randint(256, (3, 20, 20), dtype=torch.uint8)
    (step,) = Pipeline.of(Pipeline((), live=tuple(flatten(original))).record()).live
    results = []
    for transform in (restore(step), original):
        torch.manual_seed(0)
        results.append(transform(image))
    assert_same(*results)


def test_what_only_looks_like_torchvisions_is_the_users_own():
    hooked, changed = T.CenterCrop(3), T.RandomResizedCrop(9)
    hooked.register_forward_hook(lambda *_: None)
    changed.get_params = lambda *_: (0, 0, 1, 1)
    steps = [hooked, changed, type("Resize", (T.Resize,), {})(3), T.RandomApply([abs])]
    assert [step.call for step in flatten(T.Compose(steps))] == steps


def test_a_bare_list_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match="Compose"):
        flatten([T.ToTensor()])
