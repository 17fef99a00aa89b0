"""The registry's facts against torchvision itself, and a second library beside it."""

import inspect
import pkgutil
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import cachecomp
from cachecomp.steps import adapter, registry
from cachecomp.steps.adapters.torchvision import V1, V2, torchvision_classes
from cachecomp.steps.batched import BatchedTransform
from cachecomp.steps.recognise import flatten
from cachecomp.steps.registry import StepSpec, register_step, registered_steps, spec_of
from cachecomp.steps.restore import restore
from cachecomp.steps.step import Step
from tests.support import assert_same, run_python

# A library of two steps, and all that cachecomp needs to know of it.


@dataclass
class CenterCrop:
    """Unlike torchvision's, this keeps the top left corner."""

    size: int

    def __call__(self, image):
        return image.crop((0, 0, self.size, self.size))


@dataclass
class Mirror:
    p: float

    def __call__(self, image):
        raise AssertionError("the kernel should have run")


class ToyAdapter(adapter.Adapter):
    library = "toy"
    classes = {"CenterCrop": CenterCrop, "Mirror": Mirror}

    def owns(self, value):
        return type(value) in self.classes.values()

    def describe(self, transform):
        return Step(type(transform).__name__, self.library, dict(vars(transform)))

    def restore(self, step):
        return self.classes[step.name](**step.args)


@pytest.fixture
def toy():
    with mock.patch.dict(registry._SPECS), mock.patch.dict(adapter._ADAPTERS):
        adapter.register_adapter(ToyAdapter())
        register_step("toy", "CenterCrop", StepSpec(deterministic=True, sets_size=True))
        register_step("toy", "Mirror", StepSpec(batched="cachecomp.steps.batched.crops:RandomHorizontalFlip"))
        yield


def test_a_second_library_is_cached_batched_and_restored(toy, photos, tmp_path):
    steps = T.Compose([CenterCrop(9), Mirror(1.0), T.ToTensor()])
    cachecomp.build(ImageFolder(photos, steps), tmp_path / "cache", workers=0)
    cache = cachecomp.open(tmp_path / "cache")
    assert cache.transform.transforms[:2] == [CenterCrop(9), Mirror(1.0)]
    plain = ImageFolder(photos, T.Compose([CenterCrop(9), T.RandomHorizontalFlip(1.0), T.ToTensor()]))
    assert_same(list(cachecomp.DataLoader(cache, 8)), list(torch.utils.data.DataLoader(plain, 8)))


@pytest.mark.parametrize(("built", "given"), [(CenterCrop(9), T.CenterCrop(9)), (T.CenterCrop(9), CenterCrop(9))])
def test_steps_of_one_name_from_two_libraries_are_not_the_same(toy, photos, tmp_path, built, given):
    cachecomp.build(ImageFolder(photos, built), tmp_path / "cache", workers=0)
    with pytest.raises(cachecomp.CacheError, match="must begin with the cached steps"):
        cachecomp.open(tmp_path / "cache", transform=given)


def test_a_second_library_leaves_torchvisions_steps_alone(toy):
    ours, theirs = flatten(T.Compose([CenterCrop(9), T.CenterCrop(9)]))
    assert (ours.is_center_crop, theirs.is_center_crop) == (False, True)
    with pytest.raises(ValueError, match="registered already"):
        register_step(V2, "RandomCrop", StepSpec())
    with pytest.raises(ValueError, match="has an adapter already"):
        adapter.register_adapter(ToyAdapter())


def test_a_step_of_an_unknown_library_is_refused():
    with pytest.raises(cachecomp.CacheError, match="does not know"):
        restore(Step("Resize", "os", {"size": 3}))


def test_a_class_of_the_users_gains_nothing_from_its_name():
    (step,) = flatten(type("Resize", (T.Resize,), {})(3))
    assert step.is_user
    assert not (step.is_resize or step.is_deterministic or step.is_random or step.sets_size or step.spec.batched)


def test_every_registered_step_and_batched_transform_exists():
    names = torchvision_classes(V1).keys() | torchvision_classes(V2).keys()
    for (library, name), spec in registered_steps().items():
        if library in (V1, V2):
            assert name in names
        if spec.batched:
            assert issubclass(pkgutil.resolve_name(spec.batched), BatchedTransform)


@pytest.mark.parametrize("library", [V1, V2])
def test_the_steps_that_set_the_size_are_those_that_take_one(library):
    for name, kind in torchvision_classes(library).items():
        assert spec_of(library, name).sets_size == ("size" in inspect.signature(kind).parameters), name


STEPS = [
    ("Resize", {"size": 8}),
    ("CenterCrop", {"size": 8}),
    ("Pad", {"padding": 2}),
    ("Pad", {"padding": 2, "padding_mode": "edge"}),
    ("RandomCrop", {"size": 8, "padding": 2, "padding_mode": "reflect"}),
    ("RandomCrop", {"size": 8}),
    ("Grayscale", {"num_output_channels": 1}),
    ("Grayscale", {"num_output_channels": 3}),
    ("ColorJitter", {"saturation": 0.5}),
    ("ColorJitter", {"brightness": 0.5}),
    ("GaussianBlur", {"kernel_size": 3}),
    ("RandomRotation", {"degrees": 30}),
    ("PILToTensor", {}),
]


@pytest.mark.parametrize("library", [V1, V2])
@pytest.mark.parametrize(("name", "args"), STEPS)
def test_the_facts_of_a_step_are_what_torchvision_does(library, name, args):
    transform = torchvision_classes(library)[name](**args)
    (step,) = flatten(transform)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 15, 3), np.uint8))
    image.info["dpi"] = (72, 72)
    before = torch.get_rng_state()
    result = transform(image)
    assert step.is_deterministic == torch.equal(before, torch.get_rng_state())
    assert step.makes_tensor == torch.is_tensor(result)
    assert step.keeps_info == ("dpi" in getattr(result, "info", {}))


def test_a_pipeline_can_be_read_without_torch_or_numba():
    run_python("""
        import sys
        from cachecomp.steps.pipeline import Pipeline
        from cachecomp.steps.step import Step
        assert Pipeline((0,), live=(Step("ToTensor", "v1"),)).takes_pixels
        assert not {"torch", "torchvision", "numba"} & sys.modules.keys()
    """)
