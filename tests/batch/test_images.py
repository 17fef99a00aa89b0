import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from cachecomp import tuning
from cachecomp.steps.recognise import flatten
from tests.steps.batched.oracle import (
    APIS,
    MEAN,
    STD,
    Recording,
    as_tensor,
    both,
    held_as,
    pictures,
    program_for,
    quietly,
    run,
    v1,
    v2,
)

BILINEAR, BICUBIC, NEAREST = v1.InterpolationMode.BILINEAR, v1.InterpolationMode.BICUBIC, v1.InterpolationMode.NEAREST
NORMALIZE = v1.Normalize(MEAN, STD)
EVERYTHING = [
    v2.RandomApply([v2.RandomRotation(20, expand=True)]),
    v2.RandomHorizontalFlip(),
    v2.CenterCrop(40),
    v2.RandomResizedCrop(30),
    v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
    v2.RandAugment(interpolation=BILINEAR),
    v2.RandomApply([v2.GaussianBlur(5)]),
    v2.RandomVerticalFlip(),
    v1.ToTensor(),
    NORMALIZE,
    v2.RandomErasing(value="random"),
]

sizes = st.tuples(st.integers(1, 60), st.integers(1, 60))
margins = st.lists(st.integers(0, 9), min_size=4, max_size=4) | st.integers(0, 40)
modes = st.sampled_from(["constant", "constant", "edge", "reflect", "symmetric"])
apis = st.sampled_from([v1, v2])
fills = st.sampled_from([0, 1, 200, (1, 2, 3), 0.5])
conversions = st.sampled_from(
    [
        *(v1.ToTensor(), quietly(v2.ToTensor), v1.PILToTensor(), v2.PILToTensor(), v2.ToImage(), v2.ToPureTensor()),
        *(v1.ToPILImage(), v2.ToPILImage(), v2.Identity(), NORMALIZE, v2.Normalize([0.1], [3.3])),
        *(T.ConvertImageDtype(dtype) for T in (v1, v2) for dtype in (torch.float32, torch.float16, torch.float64)),
        *(
            v2.ToDtype(dtype, scale)
            for dtype in (torch.float32, torch.bfloat16, torch.uint8)
            for scale in (True, False)
        ),
    ]
)
fixed_steps = st.one_of(
    conversions,
    st.builds(lambda T, size: T.CenterCrop(size), apis, sizes),
    st.builds(lambda T, *args: T.Pad(*args), apis, margins, fills, modes),
    st.builds(lambda T, *args: T.Resize(*args), apis, sizes | st.integers(2, 50), st.sampled_from([0, 2, 3])),
    st.builds(
        lambda T, side, extra: T.Resize(side, max_size=side + extra), apis, st.integers(5, 40), st.integers(1, 9)
    ),
    st.builds(lambda side: v2.Resize(None, max_size=side), st.integers(1, 70)),
    st.builds(lambda T, channels: T.Grayscale(channels), apis, st.sampled_from([1, 3])),
)
moves = st.one_of(
    st.builds(lambda T: T.RandomHorizontalFlip(), apis),
    st.builds(lambda T: T.RandomVerticalFlip(), apis),
    st.builds(lambda T, size: T.CenterCrop(size), apis, sizes),
    st.builds(lambda T, *args: T.Pad(*args), apis, margins, fills, modes),
    st.builds(lambda T, *args: T.RandomCrop(*args), apis, sizes, margins | st.none(), st.booleans(), fills, modes),
    st.builds(lambda T, value: T.RandomErasing(0.8, value=value), apis, fills),
    st.builds(lambda T, size: T.Resize(size, NEAREST), apis, sizes),
)
branches = st.recursive(
    moves,
    lambda inner: (
        st.builds(lambda T, steps: T.RandomApply(steps), apis, st.lists(inner, min_size=1, max_size=2))
        | st.builds(lambda T, steps: T.RandomChoice(steps), apis, st.lists(inner, min_size=1, max_size=2))
        | st.builds(lambda T, a, b: T.RandomApply([T.Compose([a, b])]), apis, inner, inner)
    ),
    max_leaves=3,
)
kinds = st.sampled_from(["pil", "pil", "tensor", "Image", "pixels"])
stored = st.builds(pictures, st.just(4), st.sampled_from([3, 3, 3, 1, 2, 4]), st.sampled_from([None, (31, 36)]))


def assert_exact_as_far_as_taken(steps, images, kind):
    """Or else torchvision raises, and we raise the same."""
    steps = steps[: program_for(steps, images, kind).taken]
    steps = steps[: program_for(steps, images, kind).taken]  # With its random steps gone, it may take fewer.
    if not steps:
        return
    program = program_for(steps, images, kind)
    try:
        Recording(steps, program, images, kind)
    except (ValueError, RuntimeError, IndexError):
        with pytest.raises((ValueError, RuntimeError, IndexError), match="at that step"):
            run(program, images * 100)
        return
    for ours, theirs in zip(*both(steps, images, kind), strict=True):
        assert torch.equal(ours, theirs)


@settings(max_examples=150)
@given(st.lists(fixed_steps, min_size=1, max_size=5), stored, kinds)
def test_a_pipeline_with_no_random_step_is_exact(steps, images, kind):
    assert_exact_as_far_as_taken(steps, images, kind)


@settings(max_examples=150)
@given(st.lists(branches, max_size=3), st.integers(0, 3), st.lists(moves, max_size=3), stored)
def test_crops_flips_pads_and_erasures_are_exact_in_any_order(before, converted, after, images):
    normalize = v2.Normalize(MEAN if len(images[0]) == 3 else [0.3], STD if len(images[0]) == 3 else [0.7])
    assert_exact_as_far_as_taken([*before, *[v1.ToTensor(), normalize][:converted], *after, normalize], images, "pil")


@pytest.mark.parametrize(
    "steps",
    [
        [v1.ToTensor(), NORMALIZE, v1.RandomCrop(32, 4), v1.RandomHorizontalFlip(), v1.RandomErasing()],
        [v1.ToTensor(), v1.RandomErasing(1, value=(0.1, 2, -3)), NORMALIZE, v1.RandomVerticalFlip(), v1.CenterCrop(45)],
        [v1.ToTensor(), v1.RandomErasing(1), NORMALIZE, NORMALIZE],
        [v1.ToTensor(), v2.RandomCrop(50, pad_if_needed=True, fill=(0.5, 1, 0.123)), NORMALIZE],
        [v2.RandomErasing(1, value=(9, 99, 199)), v2.ToImage(), v2.ToDtype(torch.float16, scale=True), NORMALIZE],
    ],
)
def test_a_fill_means_what_it_means_at_its_place(steps):
    for ours, theirs in zip(*both(steps, pictures(8, 3)), strict=True):
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("before", [True, False])
def test_random_erasure_is_standard_normal_at_its_place(api, before):
    erase, images = APIS[api].RandomErasing(1, value="random"), pictures(1, 3, (40, 40)) * 40
    ours = run(program_for([v1.ToTensor(), *([erase, NORMALIZE] if before else [NORMALIZE, erase])], images), images)
    erased = (ours != run(program_for([v1.ToTensor(), NORMALIZE], images), images)).all(dim=1)
    noise = ours.permute(0, 2, 3, 1)[erased]
    noise = noise * torch.tensor(STD) + torch.tensor(MEAN) if before else noise
    assert all(stats.kstest(channel, "norm").pvalue > 1e-3 for channel in noise.T)
    assert (torch.cat([noise[1:], noise[:-1]], dim=1).T.corrcoef() - torch.eye(6)).abs().max() < 0.04
    assert not torch.equal(ours[0][:, erased[0]][0, :5], ours[1][:, erased[1]][0, :5])


RECIPES = {
    "modern": lambda T: [T.RandomResizedCrop(176), T.RandomHorizontalFlip(), T.TrivialAugmentWide(31, BILINEAR)],
    "SimCLR": lambda T: [
        T.RandomResizedCrop(96, interpolation=BICUBIC),
        T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8),
        T.RandomGrayscale(0.2),
        T.GaussianBlur(23),
    ],
    "resized late": lambda T: [T.RandomHorizontalFlip(), T.RandomRotation(15), T.Resize(128), T.RandomCrop(112)],
    "on floats": lambda T: [v1.ToTensor(), T.RandomResizedCrop(64), T.ColorJitter(0.4, 0.4, 0.4, 0.1), T.Grayscale(3)],
}


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes_on_photographs_have_a_small_mean_error(real_images, recipe, api):
    files = sorted((real_images / "imagenet").glob("*/*"))
    files = files[:: len(files) // 12]
    images = [np.asarray(PIL.Image.open(file).convert("RGB")).transpose(2, 0, 1).copy() for file in files]
    ours, theirs = both([*RECIPES[recipe](APIS[api]), quietly(v2.ToTensor)], images)
    assert (torch.stack(ours) - torch.stack(theirs)).abs().mean() * 255 < 1


@pytest.mark.parametrize(("kind", "channels"), [("pil", 2), ("pixels", 3), ("tensor", 13), ("Image", 1)])
@pytest.mark.parametrize("size", [None, (5, 7)])
def test_with_no_steps_it_gathers(kind, channels, size):
    images = pictures(3, channels, size)
    result = run(program_for([], images, kind, dtype=torch.float16), images)
    assert isinstance(result, list) == (size is None)
    assert all(torch.equal(ours, torch.tensor(image)) for ours, image in zip(result, images, strict=True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("steps", [EVERYTHING, EVERYTHING[-4:]], ids=["one size", "several"])
def test_dtype_and_layout_change_nothing_else(steps, dtype):
    images = pictures(9, 3)
    narrow = run(program_for(steps, images, dtype=dtype, channels_last=True), images)
    for ours, wide in zip(narrow, run(program_for(steps, images), images), strict=True):
        assert ours.dtype == dtype and ours.permute(1, 2, 0).is_contiguous() and torch.equal(ours, wide.to(dtype))


def test_dtype_and_layout_wait_if_steps_remain():
    images = pictures(2, 3, (8, 8))
    result = run(program_for([v1.ToTensor(), lambda x: x], images, dtype=torch.float16, channels_last=True), images)
    assert result.dtype == torch.float32 and result.is_contiguous()


def test_a_sample_is_the_same_in_any_call_chunk_thread_or_copy(monkeypatch):
    images = pictures(48, 3)
    originals = [image.copy() for image in images]
    program = program_for(EVERYTHING, images)
    whole = run(program, images, seed=3)
    assert not torch.equal(whole, run(program, images, seed=4))
    monkeypatch.setattr(tuning, "STAGE_CHUNK_BYTES", 60_000)
    program = pickle.loads(pickle.dumps(program))
    groups = [np.random.default_rng(count).permutation(48)[:count] for count in (1, 1, 2, 7, 30, 48) * 3]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda group: run(program, [images[i] for i in group], 3, group), groups)
    assert all(torch.equal(result, whole[group]) for result, group in zip(results, groups, strict=True))
    assert all(map(np.array_equal, images, originals))


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (2, 2), (3, 3), (9, 1), (3, 2500)])
@pytest.mark.parametrize("interpolation", [NEAREST, BILINEAR, BICUBIC])
def test_slivers_go_through_every_operation(size, interpolation):
    ours, theirs = both([v2.TrivialAugmentWide(interpolation=interpolation)], pictures(60, 3, size))
    assert ((torch.stack(ours).int() - torch.stack(theirs)).abs() <= 2).float().mean() > 0.99


@pytest.mark.parametrize("kind", ["pil", "tensor"])
def test_nearest_warps_do_not_drift_across_a_large_image(kind):
    (ours,), (theirs,) = both([v2.RandomRotation(40)], pictures(1, 1, (900, 1201)), kind)
    assert (ours == theirs).float().mean() > 0.9995


@pytest.mark.parametrize(
    "step",
    [v1.ColorJitter(0.9), v1.ColorJitter(0, 0.9), v1.ColorJitter(0, 0, 0.9), v1.RandomAdjustSharpness(1.7, p=1)],
    ids=["brightness", "contrast", "saturation", "sharpness"],
)
def test_blends_round_as_the_installed_pillow_does(step):
    ours, theirs = both([step], pictures(8, 3, (40, 40)))
    assert (torch.stack(ours) != torch.stack(theirs)).float().mean() < 0.01


@pytest.mark.parametrize("kind", ["pil", "tensor"])
def test_hue_agrees_all_over_the_colour_cube(kind):
    cube = np.random.default_rng(0).integers(0, 256, (3, 600, 600), np.uint8)
    (ours,), (theirs,) = both([v1.ColorJitter(hue=0.5)], [cube], kind)
    assert (ours.int() - theirs).abs().max() <= 1


@pytest.mark.parametrize(("kind", "channels"), [("pil", 2), ("pil", 4), ("tensor", 2), ("tensor", 4)])
def test_alpha_is_warped_and_blurred_like_any_channel(kind, channels):
    steps = [v2.RandomAffine(0, (0.2, 0.2), fill=list(range(1, channels + 1))), v2.GaussianBlur(5)]
    for ours, theirs in zip(*both(steps, pictures(3, channels), kind), strict=True):
        assert (ours.int() - theirs).abs().max() <= 1


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("pil", lambda T: T.RandomCrop(21)),
        ("tensor", lambda T: T.RandomCrop((10, 40), 4)),
        ("tensor", lambda T: T.Pad(20, padding_mode="reflect")),
        ("tensor", lambda T: T.Pad((0, 21), padding_mode="symmetric")),
        ("pil", lambda T: T.GaussianBlur((3, 41))),
        ("tensor", lambda T: T.RandomResizedCrop(9, ratio=(70, 80))),
    ],
)
def test_a_sample_that_torchvision_refuses_raises_the_same_error(kind, make, api):
    images, step = pictures(2, 3, (50, 50)) + pictures(1, 3, (20, 30)), make(APIS[api])
    with pytest.raises((ValueError, RuntimeError, IndexError)) as theirs:
        as_tensor(step(held_as(kind, images[-1])))
    for some in (images, images[-1:]):
        with pytest.raises(theirs.type, match=r"2\d high and 3\d wide"):
            run(program_for([step], some, kind), some)


def test_it_runs_without_torchvision_and_leaves_the_generators_alone():
    script = """
import pickle, random, sys, numpy as np, torch
from cachecomp.batch.images import CounterRng, ImageProgram, Leaf, Rows
states = lambda: pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))
before, image = states(), np.zeros((3, 40, 40), np.uint8)
program = ImageProgram(pickle.load(sys.stdin.buffer), Leaf("pil", "uint8"), 3, (40, 40))
rows = Rows(np.array([image.ctypes.data], np.uint64), np.array([image.shape]))
program.run(rows, CounterRng(0, np.arange(1)), lambda shape, dtype: torch.empty(shape, dtype=dtype))
print(program.taken, states() == before, {"torchvision"} & set(sys.modules))
"""
    steps = pickle.dumps(flatten(v2.Compose(EVERYTHING)))
    done = subprocess.run([sys.executable, "-c", script], input=steps, stdout=subprocess.PIPE, check=True)
    assert done.stdout.decode().strip() == f"{len(EVERYTHING)} True set()"
