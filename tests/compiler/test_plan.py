import os
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import models
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import cachecomp
from cachecomp import cached
from tests.support import EVAL, MEAN, STD, TRAIN, assert_same, assert_serves, make_folder, manifest_of

pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor")


class Brighter(T.ToTensor):
    def __call__(self, image):
        return super().__call__(image) + 1


def stored(root):
    manifest = manifest_of(root)
    names = [[step["name"] for step in manifest["pipelines"][0][side]] for side in ("cached", "live")]
    return " ".join(names[0]), " ".join(names[1]), manifest["fields"]["image"]["leaf"]["dtype"]


NORMALIZE, FLOAT = T.Normalize(MEAN, STD), v2.ToDtype(torch.float32, scale=True)
CUTS = [
    (EVAL, "Resize CenterCrop", "ToTensor Normalize", "uint8"),
    (
        T.Compose([T.Compose([T.Resize(20), T.ToTensor()]), torch.nn.Sequential(T.CenterCrop(16), NORMALIZE)]),
        "Resize CenterCrop",
        "ToTensor Normalize",
        "uint8",
    ),
    (T.Compose([T.ToTensor(), NORMALIZE, T.CenterCrop(50)]), "", "ToTensor Normalize CenterCrop", "uint8"),
    (T.Compose([T.ToTensor(), T.Resize((9, 9)), NORMALIZE]), "ToTensor Resize Normalize", "", "float32"),
    (v2.Compose([v2.ToImage(), v2.Resize((9, 9)), FLOAT]), "ToImage Resize", "ToDtype", "uint8"),
    (
        T.Compose([T.Grayscale(), T.Pad(3), T.CenterCrop(60), T.ToTensor()]),
        "Grayscale Pad CenterCrop",
        "ToTensor",
        "uint8",
    ),
    (
        T.Compose([T.Resize((9, 9), T.InterpolationMode.LANCZOS), Brighter(), NORMALIZE]),
        "Resize",
        "Brighter Normalize",
        "uint8",
    ),
    (
        T.Compose([cached(np.array), cached(np.fliplr), cached(np.copy), T.ToTensor(), T.CenterCrop(9)]),
        "array fliplr copy",
        "ToTensor CenterCrop",
        "uint8",
    ),
    (
        T.Compose([T.FiveCrop(9), lambda crops: torch.stack([*map(T.ToTensor(), crops)])]),
        "",
        "FiveCrop <lambda>",
        "uint8",
    ),
    (
        models.ResNet18_Weights.DEFAULT.transforms(crop_size=16, resize_size=20),
        "Resize CenterCrop",
        "ToImage ToPureTensor ConvertImageDtype Normalize",
        "uint8",
    ),
]


@pytest.mark.parametrize(("transform", "cached_steps", "live_steps", "dtype"), CUTS)
def test_where_pipelines_are_cut(photos, tmp_path, transform, cached_steps, live_steps, dtype):
    dataset = ImageFolder(photos, transform)
    assert_serves(cachecomp.build(dataset, tmp_path), dataset)
    assert stored(tmp_path) == (cached_steps, live_steps, dtype)
    assert dataset.transform is transform


@st.composite
def deterministic(draw):
    api, size = draw(st.sampled_from([T, v2])), st.integers(4, 50)
    filters = st.sampled_from(["bilinear", "bicubic", "nearest"]).map(T.InterpolationMode)
    geometry = st.one_of(
        st.builds(api.Resize, size | st.tuples(size, size), filters),
        st.builds(api.Resize, st.just(20), filters, st.just(24)),
        st.builds(api.CenterCrop, size | st.tuples(size, size)),
        st.builds(api.Pad, st.integers(0, 3)),
    )
    conversion = draw(
        st.sampled_from(
            [[api.ToTensor()], [api.PILToTensor(), FLOAT], [v2.ToImage(), api.ConvertImageDtype(torch.float32)]]
        )
    )
    steps = [*conversion, *draw(st.lists(st.just(api.Normalize(MEAN, STD)), max_size=1))]
    for step in draw(st.lists(geometry, max_size=3)):
        steps.insert(draw(st.integers(0, len(steps))), step)
    return api.Compose(steps)


@settings(max_examples=60)
@given(transform=deterministic())
def test_any_deterministic_pipeline_is_exact(photos, tmp_path_factory, transform):
    dataset = torch.utils.data.Subset(ImageFolder(photos, transform), range(6))
    assert_serves(cachecomp.build(dataset, tmp_path_factory.mktemp("any")), dataset, batch_size=1)


def test_real_photographs_are_exact(real_images, tmp_path):
    dataset = ImageFolder(
        real_images / "imagenet", T.Compose([T.Resize(256), T.CenterCrop(224), T.ToTensor(), NORMALIZE])
    )
    ours = cachecomp.DataLoader(cachecomp.build(dataset, tmp_path), 64)
    for batch, expected in zip(ours, torch.utils.data.DataLoader(dataset, 64), strict=True):
        assert_same(batch, expected)


def test_nothing_after_a_random_step_is_stored(photos, tmp_path, capsys):
    transform = T.Compose([T.Resize(30), T.RandomCrop(20), T.CenterCrop(9), lambda image: image, T.ToTensor()])
    cache = cachecomp.build(ImageFolder(photos, transform), tmp_path)
    assert stored(tmp_path) == ("Resize", "RandomCrop CenterCrop <lambda> ToTensor", "uint8")
    assert len(cache[[0] * 20][0].unique(dim=0)) > 10
    said = capsys.readouterr().err
    for words in (
        "cached  decode, Resize(30)",
        "RandomCrop(20, 20) (random): fused",
        "<lambda> (after",
        "per sample",
        "kB on disk",
    ):
        assert words in said
    assert "\r" not in said


def test_the_plan_says_what_cached_would_gain(photos, tmp_path, capsys):
    cachecomp.build(ImageFolder(photos, T.Compose([lambda image: image, EVAL])), tmp_path)
    assert "cached() would store it and the 2 after it" in capsys.readouterr().err


@pytest.mark.parametrize("transform", [None, T.CenterCrop(20), T.Grayscale()])
def test_max_short_side_shrinks_only_larger_images(photos, tmp_path, transform):
    def shrink(image):
        return T.Resize(32)(image) if min(image.size) > 32 else image

    cache = cachecomp.build(ImageFolder(photos, transform), tmp_path, max_short_side=32)
    assert_serves(cache, ImageFolder(photos, T.Compose([shrink, transform] if transform else [shrink])), None)


def test_transform_adds_steps_after_the_datasets_own(photos, tmp_path):
    cache = cachecomp.build(
        ImageFolder(photos, T.Resize(20)), tmp_path, transform={0: T.Compose(EVAL.transforms[1:]), 1: cached(str)}
    )
    assert_serves(cache, ImageFolder(photos, EVAL, str))
    with pytest.raises(cachecomp.CacheError, match="no member 'image'"):
        cachecomp.build(ImageFolder(photos), tmp_path, transform={"image": EVAL})


class Rarely:
    def __init__(self):
        self.random = np.random.default_rng(1)

    def __call__(self, image):
        return image.rotate(90) if self.random.random() < 1e-9 else image


def on_one_sample(image):
    return image.rotate(random.choice([0, 0])) if image.size == (77, 77) else image


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (TRAIN, "draws random numbers"),
        (lambda image: image.rotate(np.random.rand() * 0), "draws random numbers"),
        (Rarely(), "draws random numbers"),
        (on_one_sample, "draws random numbers on .*dog/00000.jpg"),
        (lambda image: np.frombuffer(os.urandom(9), np.uint8), "not deterministic"),
    ],
)
def test_cached_code_is_watched(root, tmp_path, step, message):
    make_folder(root, 1, ["dog"], (77, 77))
    state = torch.get_rng_state()
    with pytest.raises(cachecomp.CacheError, match=message):
        cachecomp.build(ImageFolder(root, cached(step)), tmp_path / "cache")
    assert not (tmp_path / "cache/manifest.json").exists()
    assert torch.equal(torch.get_rng_state(), state)


def test_the_objects_own_samples_and_loader_are_the_truth(photos, tmp_path):
    dataset = ImageFolder(
        photos, T.ToTensor(), loader=lambda path: np.float32(ImageFolder(photos).loader(path))[:9, :9] / 255
    )
    dataset.samples = [(path, label + 10) for path, label in dataset.samples[::-3]]
    cache = cachecomp.build(dataset, tmp_path)
    assert_serves(cache, dataset)
    assert cache.targets == [label for _, label in dataset.samples]


@pytest.mark.parametrize(
    "options", [{"format": "zar"}, {"on_error": "ignore"}, {"max_short_side": 0}, {"compression": "zstd"}]
)
def test_wrong_options_are_named(photos, tmp_path, options):
    with pytest.raises(cachecomp.CacheError, match=next(iter(options))):
        cachecomp.build(ImageFolder(photos), tmp_path / "cache", **options)
    assert not (tmp_path / "cache").exists()
