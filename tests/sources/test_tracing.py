"""What a dataset does with its transforms is traced: the split is exact and stays random, or is not made."""

import copy
import itertools
import pickle
import random
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils import data
from torchvision import transforms as T
from torchvision.transforms import v2

import cachecomp
from tests.sources.test_dataset import Made, photo, pixels
from tests.support import EVAL, MEAN, TRAIN, assert_same, assert_serves, cli, manifest_of, samples, write_manifest

FLIP = T.Compose([T.Resize(12), T.RandomHorizontalFlip(), T.ToTensor()])
UNFLIPPED = T.Compose([T.Resize(12), T.ToTensor()])


def explained(cache):
    return cachecomp.DataLoader(cache, 4).explain()


def stored_images(cache):
    return [name for name, field in manifest_of(cache.path)["fields"].items() if len(field["shape"]) == 3]


def distinct(values):
    """The distinct ones among samples or their members."""
    leaves = torch.utils._pytree.tree_leaves
    return {
        tuple((np.asarray(leaf).dtype, np.shape(leaf), np.asarray(leaf).tobytes()) for leaf in leaves(value))
        for value in values
    }


def assert_same_outcomes(cache, dataset, index=3, draws=80):
    """For pipelines that only flip: the cache gives just the samples that the dataset can give, in its structure."""
    torch.manual_seed(0)
    random.seed(0)
    theirs = distinct(dataset[index] for _ in range(draws))
    assert len(theirs) > 1
    assert distinct(cache[index] for _ in range(draws)) == theirs
    assert distinct(next(iter(cachecomp.DataLoader(cache, draws, sampler=[index] * draws, collate_fn=list)))) == theirs
    batches = list(cachecomp.DataLoader(cache, 1, sampler=[index] * draws))
    expected = list(data.DataLoader(dataset, 1, sampler=[index] * draws))
    assert distinct(batches) == distinct(expected)
    structure = torch.utils._pytree.tree_structure
    assert (structure(batches[0]), structure(cache[index])) == (structure(expected[0]), structure(dataset[index]))


def divided_in_place(image):
    image /= 3
    return image


def relabelled(mask):
    mask[mask > 1] = 1
    return mask


ON_WHOLE_BATCHES = [
    lambda x: x.float(),
    lambda x: x.double(),
    lambda x: (x * 255).long(),
    lambda x: x.to(torch.float16),
    lambda x: x.type(torch.DoubleTensor),
    lambda x: 1 - x / 3,
    lambda x: (x > 0.5).float(),
    lambda x: x.clamp(min=0.25),
    lambda x: torch.as_tensor(x, dtype=torch.float64),
    lambda x: x.unsqueeze(0),
    lambda x: x.transpose(0, -1),
    lambda x: x.reshape(-1),
    lambda x: x[None, ..., ::2],
    lambda x: torch.flip(x, [-1]),
    lambda x: x.mul(2).add_(1),
    lambda x: x.to(torch.device("cpu")),
]
PER_SAMPLE = [
    lambda x: torch.from_numpy(np.transpose(x.numpy()).copy()),
    lambda x: torch.tensor(np.expand_dims(np.array(x.numpy()), 0).astype(np.float32)),
    lambda x: torch.FloatTensor(np.asarray(x, dtype="float32")),
    lambda x: torch.stack([x, x + 1]),
    lambda x: divided_in_place(x.double()),
    lambda x: relabelled(x.clone()),
    lambda x: torch.nn.functional.one_hot((x > 0).long(), 2),
    lambda x: torch.as_tensor(np.float32(x.numpy()).T.copy()),
]


@settings(max_examples=25)
@given(operations=st.lists(st.sampled_from(ON_WHOLE_BATCHES + PER_SAMPLE), min_size=1, max_size=3))
def test_operations_on_the_result_are_live_and_exact(tmp_path_factory, operations):
    def make(self, n):
        image = self.transform(photo(n))
        for operation in operations:
            image = operation(image)
        return image, n

    root = tmp_path_factory.mktemp("operations")
    cachecomp.build(dataset := Made(make, 9, transform=EVAL), root)
    assert_serves(cache := cachecomp.open(root), dataset)
    assert manifest_of(root)["fields"][stored_images(cache)[0]]["leaf"] == {"kind": "pil", "dtype": "uint8"}
    if set(operations) <= set(ON_WHOLE_BATCHES):
        assert "In Python" not in explained(cache)


def keeps_one_key(self, n):
    result = self.transform({"image": photo(n), "label": n})
    return result["image"].double(), result["label"]


def two_stages(self, n):
    return self.finish(self.transform(photo(n))), n


def with_closed_file(self, n):
    with Image.open(self.file) as image:
        return self.transform(image), n


def changes_its_input_afterwards(self, n):
    result = self.transform(image := photo(n))
    image.paste(0, (0, 0, 9, 9))
    return result, n


def unpacks(self, n):
    first, second = self.transform(photo(n))
    return first, n, second


def fills_its_own_record(self, n):
    record = self.records[n]
    record["image"] = self.transform(photo(record["n"]))
    return record


def mirrors(pixels):
    return np.ascontiguousarray(pixels[:, :: random.choice([1, -1])])


class Settings:
    steps = FLIP


config = types.ModuleType("config")
config.steps = {"train": FLIP}
V2_FLIP = v2.Compose([v2.RandomHorizontalFlip(), v2.ToImage(), v2.ToPureTensor()])
FORMS = {
    "nested views": Made(lambda self, n: ([self.transform(image) for image in [photo(n)] * 2], n), transform=FLIP),
    "views of copies": Made(
        lambda self, n: {"a": self.weak(photo(n)), "b": self.strong(photo(n))}, weak=UNFLIPPED, strong=FLIP
    ),
    "stacked views": Made(lambda self, n: torch.stack([self.transform(photo(n)) for _ in range(2)]), transform=FLIP),
    "one result twice": Made(lambda self, n: (image := self.transform(photo(n)), image), transform=FLIP),
    "a result and what is made of it": Made(lambda self, n: (x := self.transform(photo(n)), x[:1] * 2), transform=FLIP),
    "deep in a dict": Made(lambda self, n: {"id": n, "x": {"image": self.transform(photo(n)), "n": n}}, transform=FLIP),
    "a key of the result": Made(keeps_one_key, transform=V2_FLIP),
    "a dropped result": Made(lambda self, n: self.transforms(photo(n), n)[0], transforms=V2_FLIP),
    "unpacked views": Made(lambda self, n: (*self.transform(photo(n)), n), transform=lambda x: (FLIP(x), FLIP(x))),
    "views of a wrapper that draws": Made(unpacks, transform=lambda x: (random.choice([FLIP, UNFLIPPED])(x), FLIP(x))),
    "ToTensor made on the spot": Made(
        lambda self, n: T.ToTensor()(self.transform(pixels(n, 4, 4, 3))), transform=mirrors
    ),
    "functions of torchvision's and Pillow's": Made(
        lambda self, n: T.functional.to_tensor(Image.fromarray(self.transform(pixels(n, 4, 4, 3)))), transform=mirrors
    ),
    "two stages": Made(two_stages, transform=FLIP, finish=T.Normalize(MEAN, MEAN)),
    "a global": Made(lambda self, n: (FLIP(photo(n)), n)),
    "a class of settings": Made(lambda self, n: (Settings.steps(photo(n)), n)),
    "a module of settings": Made(lambda self, n: (config.steps["train"](photo(n)), n)),
    "a test of the transform's type": Made(
        lambda self, n: isinstance(self.transform, T.Compose) and self.transform(photo(n)), transform=FLIP
    ),
    "an input that is changed afterwards": Made(changes_its_input_afterwards, transform=FLIP),
    "a deterministic pipeline whose result is looked at": Made(
        lambda self, n: self.transform(self.first(photo(n)).rotate(90)), first=T.Resize(20), transform=FLIP
    ),
    "a target whose value is needed": Made(
        lambda self, n: (self.transform(photo(n)), int(self.target_transform(n))),
        transform=FLIP,
        target_transform=lambda n: n + 1,
    ),
    "a function by another name": Made(
        lambda self, n: self.image_transform(pixels(n, 4, 4)),
        image_transform=lambda x: x[:: random.choice([1, -1])].copy(),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_cache_gives_just_what_the_dataset_can_give(tmp_path, form):
    cache = cachecomp.build(FORMS[form], tmp_path)
    assert_same_outcomes(cache, FORMS[form])
    assert len(stored_images(cache)) <= 1


def test_an_image_is_read_before_its_file_is_closed(tmp_path):
    photo(0).save(tmp_path / "0.png")
    dataset = Made(with_closed_file, file=tmp_path / "0.png", transform=FLIP)
    assert_same_outcomes(cachecomp.build(dataset, tmp_path / "cache"), dataset)


def test_views_keep_their_kernels_and_share_their_cached_steps(tmp_path):
    cachecomp.build(FORMS["views of copies"], tmp_path)
    cache = cachecomp.open(tmp_path)
    assert [field["shape"] for field in manifest_of(tmp_path)["fields"].values()] == [[3, 12, 12]]
    assert "In Python" not in explained(cache)
    assert_same_outcomes(cache, FORMS["views of copies"])
    other = cache.with_transform({"b": UNFLIPPED})[5]
    assert_same(other["b"], other["a"])


def test_views_that_are_of_one_image_only_at_first_are_stored_apart(tmp_path):
    dataset = Made(lambda self, n: [self.transform(photo(n + (n == 7) * k)) for k in (0, 1)], transform=EVAL)
    assert_serves(cache := cachecomp.build(dataset, tmp_path), dataset)
    assert len(stored_images(cache)) == 2


def test_worker_processes_of_a_build_trace_too(tmp_path):
    dataset = Made(lambda self, n: ([EVAL(photo(n)).double() for _ in range(2)], n), 70)
    assert_serves(cache := cachecomp.build(dataset, tmp_path, workers=2), dataset)
    assert len(stored_images(cache)) == 1


def on_sample_7(look):
    def make(self, n):
        image = self.transform(photo(n))
        return look(image) if n == 7 else image

    return make


def forgiving(image):
    try:
        return image * float(image.mean())
    except:  # noqa: E722
        return image


def changes_a_view(image):
    image[0].mul_(2)
    return image


LOOKS = {
    "its length": lambda x: x * len(x),
    "a comparison": lambda x: x if x.max() > 0 else -x,
    "its type": lambda x: -x if isinstance(x, torch.Tensor) else x,
    "its exact type": lambda x: -x if type(x) is torch.Tensor else x,
    "an attribute": lambda x: -x if hasattr(x, "shape") else x,
    "its rows": lambda x: torch.stack(list(reversed(x))),
    "a function of torch's": lambda x: torch.sigmoid(x),
    "a function of numpy's": lambda x: torch.as_tensor(np.sqrt(x.abs().numpy())),
    "an error that is caught": forgiving,
    "a view that is changed": changes_a_view,
    "an operation that the others lack": lambda x: x * 2,
}


@pytest.mark.parametrize("look", LOOKS)
def test_a_look_at_one_samples_result_ends_the_split(tmp_path, look):
    make = on_sample_7(LOOKS[look])
    assert_serves(cachecomp.build(Made(make, transform=EVAL), tmp_path / "a"), Made(make, transform=EVAL))
    with pytest.raises(cachecomp.CacheError, match=r"@cachecomp\.cached.*could not be taken out") as refusal:
        cachecomp.build(Made(make, transform=TRAIN), tmp_path / "b")
    assert len(str(refusal.value)) < 600


def test_a_transform_that_is_called_for_its_effect_is_not_dropped(tmp_path):
    def erased(image):
        erase(tensor := UNFLIPPED(image))
        return tensor

    erase = T.RandomErasing(0.02, inplace=True)
    with pytest.raises(cachecomp.CacheError, match="does not use what one of its transforms gives"):
        cachecomp.build(Made(lambda self, n: erased(photo(n))), tmp_path)
    erase = T.RandomErasing(1, inplace=True)
    cache = cachecomp.build([photo(0)], tmp_path, transform=erased)
    assert len(distinct(cache[0] for _ in range(20))) > 5


def test_an_error_of_the_transform_that_the_code_catches(tmp_path):
    def make(self, n):
        try:
            return self.transform(photo(n).resize((4, 4)) if n == self.small else photo(n))
        except ValueError:
            return torch.zeros(3, 9, 9)

    crop = T.Compose([T.RandomCrop(9), T.ToTensor()])
    cache = cachecomp.build(Made(make, transform=crop, small=None), tmp_path / "a")
    assert len(cache[[3] * 9].unique(dim=0)) > 5
    with pytest.raises(cachecomp.CacheError, match="catches the ValueError of its transform"):
        cachecomp.build(Made(make, transform=crop, small=7), tmp_path / "b")

    def forgiving(image):
        try:
            return crop(image)
        except ValueError:
            return torch.zeros(3, 9, 9)

    assert not cachecomp.build([photo(0).resize((4, 4))], tmp_path / "c", transform=forgiving)[0].any()


def test_a_key_that_a_transform_seldom_adds_is_not_lost(tmp_path):
    def flag(image):
        return {"image": image, "flag": True} if random.random() < 0.001 else {"image": image}

    def make(self, n):
        result = self.transform(image=pixels(n, 2, 2))
        return result["image"], result.get("flag", False)

    with pytest.raises(cachecomp.CacheError, match="'flag'"):
        cachecomp.build(Made(make, transform=flag), tmp_path)


def test_a_record_that_the_dataset_fills_and_returns(tmp_path):
    dataset = Made(fills_its_own_record, transform=FLIP, records=[{"n": n} for n in range(20)])
    cache = cachecomp.build(dataset, tmp_path)
    assert len(distinct(cache[3] for _ in range(40))) == 2
    assert len(pickle.loads(pickle.dumps(dataset.records))) == 20


def test_an_equal_pipeline_for_the_mask_is_its_own(tmp_path):
    def make(self, n):
        return self.transform(photo(n)), self.target_transform(photo(n + 1))

    dataset = Made(make, transform=copy.deepcopy(UNFLIPPED), target_transform=copy.deepcopy(UNFLIPPED))
    cache = cachecomp.build(dataset, tmp_path)
    assert cache.target_transform is dataset.target_transform
    cache.transform = dataset.transform = T.Compose([*UNFLIPPED.transforms, T.Normalize(MEAN, MEAN)])
    assert_serves(cache, dataset)


def test_a_variable_that_decided_the_graph_cannot_change_unnoticed(tmp_path):
    options, steps = types.SimpleNamespace(factor=2, epoch=0), {"train": FLIP}
    cache = cachecomp.build(Made(lambda self, n: steps["train"](photo(n)) * options.factor), tmp_path)
    options.epoch, steps["train"] = 1, copy.deepcopy(FLIP)
    assert cache[0].max() > 1
    for holder, name, value in ((vars(options), "factor", 3), (steps, "train", UNFLIPPED)):
        before, holder[name] = holder[name], value
        with pytest.raises(cachecomp.CacheError, match=f"`{name}`, which the dataset reads"):
            cache[0]
        holder[name] = before


def test_a_wrapper_that_is_traced_with_the_dataset_cannot_change_unnoticed(tmp_path):
    dataset = Made(unpacks, transform=(crops := Crops(FLIP)))
    cache = cachecomp.build(dataset, tmp_path)
    assert cache.transform is crops and "In Python" not in explained(cache)
    with pytest.raises(cachecomp.CacheError, match="cannot be replaced"):
        cache.transform = Crops(UNFLIPPED)
    crops.steps = UNFLIPPED
    with pytest.raises(cachecomp.CacheError, match="`steps`"):
        cache[0]


def stacked_views():
    return FORMS["stacked views"]


def test_a_recipe_with_views_builds_and_is_inspected(tmp_path):
    (tmp_path / "own_views.py").write_text("from tests.sources.test_tracing import stacked_views, wrapped_views")
    splits = "".join(f"  {name}: {{dataset: 'own_views:{name}_views'}}\n" for name in ("stacked", "wrapped"))
    (tmp_path / "views.yaml").write_text(f"output: cache\nsplits:\n{splits}")
    assert cachecomp.build(tmp_path / "views.yaml")["stacked"][0].shape == (2, 3, 12, 12)
    assert "2 views through RandomHorizontalFlip, ToTensor" in cli("inspect", tmp_path / "cache/wrapped").output
    assert cli("preview", tmp_path / "cache/wrapped", "-o", tmp_path / "a.png").exit_code == 0


def wrapped_views():
    return Made(lambda self, n: (self.transform(photo(n)), n), transform=TWO_CROPS)


def test_a_dataset_that_is_nearly_all_none(tmp_path):
    dataset = Made(lambda self, n: (self.transform(photo(n)), n) if n == 131 else None, 140, transform=FLIP)
    cache = cachecomp.build(dataset, tmp_path)
    assert cache[0] is None and len(distinct(cache[131] for _ in range(40))) == 2


def test_a_further_transform_names_its_member_where_the_pipeline_gives_several(tmp_path):
    with pytest.raises(cachecomp.CacheError, match=r"as in \{0: transform\}"):
        cachecomp.build(FORMS["a key of the result"], tmp_path, transform=T.CenterCrop(5))
    image, label = cachecomp.build(FORMS["a key of the result"], tmp_path, transform={0: T.CenterCrop(5)})[3]
    assert (image.shape, image.dtype, label) == ((3, 5, 5), torch.float64, 3)


def test_options_of_the_build_and_the_loader_reach_every_view(tmp_path):
    steps = T.Compose([T.RandomHorizontalFlip(), T.ToTensor()])
    dataset = Made(lambda self, n: (self.transform(photo(n)), self.transform(photo(n)), n / 3), transform=steps)
    cache = cachecomp.build(dataset, tmp_path, max_short_side=10, transform=T.CenterCrop(8))
    assert [field["shape"] for field in manifest_of(tmp_path)["fields"].values()] == [[3, 10, 10], []]
    batch = next(iter(cachecomp.DataLoader(cache, 4, dtype=torch.half)))
    assert [(part.shape, part.dtype) for part in batch] == [((4, 3, 8, 8), torch.half)] * 2 + [((4,), torch.float64)]


def test_a_retry_on_none_is_not_dropped(tmp_path):
    def make(self, n):
        while (result := self.transform(n)) is None:
            pass
        return result, n

    with pytest.raises(cachecomp.CacheError, match="could not be taken out"):
        cachecomp.build(Made(make, transform=lambda n: None if random.random() < 0.01 else n), tmp_path)


MEMO = {}


def memoises_in_a_global(self, n):
    if n not in MEMO:
        MEMO[n] = self.transform(photo(n))
    return MEMO[n]


def test_no_placeholder_is_left_in_the_users_objects(tmp_path):
    dataset = Made(memoises_in_a_global, transform=EVAL)
    assert_serves(cachecomp.build(dataset, tmp_path), dataset)
    assert_same(samples(dataset), [EVAL(photo(n)) for n in range(20)])


def test_operations_stay_when_a_transform_is_assigned_or_edited(tmp_path):
    def make(self, n):
        return self.transform(photo(n)).permute(1, 2, 0), torch.tensor(self.target_transform(n))

    dataset = Made(make, transform=T.Compose([T.RandomCrop(9), T.ToTensor()]), target_transform=lambda n: n + 1)
    cache = cachecomp.build(dataset, tmp_path)
    dataset.transform.transforms[0].size = (5, 5)
    assert cache[0][0].shape == (5, 5, 3)
    for holder in (cache, dataset):
        holder.transform, holder.target_transform = T.ToTensor(), float
    assert_serves(cache, dataset)


def test_a_manifest_can_name_no_other_operation(tmp_path):
    cachecomp.build(Made(lambda self, n: self.transform(photo(n)).double(), transform=EVAL), tmp_path)
    manifest = manifest_of(tmp_path)
    manifest["pipelines"][1]["live"][0]["name"] = "torch.save"
    write_manifest(tmp_path, manifest)
    with pytest.raises(cachecomp.CacheError, match="unknown or malformed"):
        cachecomp.open(tmp_path)[0]


# Callables that hold pipelines.


class Preset:
    def __init__(self, steps):
        self.transforms = steps

    def __call__(self, *images):
        return self.transforms(*images)


class Crops:
    def __init__(self, steps, count=2):
        self.steps, self.count = steps, count

    def __call__(self, image):
        crops = []
        for _ in range(self.count):
            crops.append(self.one(image))
        return crops

    def one(self, image):
        return self.steps(image)


class AsModule(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = torch.nn.ModuleList([V2_FLIP, V2_FLIP])

    def forward(self, image):
        return {f"view {number}": branch(image) for number, branch in zip((0, 1), self.branches)}  # noqa: B905


TWO_CROPS = Crops(FLIP)
WRAPPERS = {
    "a preset": Preset(FLIP),
    "two crops": Crops(FLIP),
    "crops of presets, after a step": T.Compose([T.Resize(20), Crops(Preset(FLIP))]),
    "views within views": lambda image: (UNFLIPPED(image), TWO_CROPS(image)),
    "a lambda": T.Lambda(lambda image: FLIP(image).double() * 2),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_callable_that_only_holds_pipelines_is_opened(tmp_path, wrapper):
    dataset = Made(lambda self, n: (self.transform(photo(n)), n), transform=WRAPPERS[wrapper])
    cache = cachecomp.build(dataset, tmp_path)
    assert cache.transform is WRAPPERS[wrapper]
    assert [field["shape"] for field in manifest_of(tmp_path)["fields"].values()] == [[3, 12, 12], []]
    for opened in (cache, cachecomp.open(tmp_path), cachecomp.open(tmp_path, transform=WRAPPERS[wrapper])):
        assert "In Python" not in explained(opened)
    assert_same_outcomes(cachecomp.open(tmp_path), dataset, draws=120)


def test_views_of_a_bare_image_and_of_a_module(tmp_path):
    for number, wrapper in enumerate((Crops(FLIP), AsModule(), T.Compose([Crops(FLIP), torch.stack]))):
        dataset = Made(lambda self, n: self.transform(photo(n)), transform=wrapper)
        assert_same_outcomes(cachecomp.build(dataset, tmp_path / str(number)), dataset)


def test_a_preset_for_an_image_and_its_target(tmp_path):
    steps = v2.Compose([v2.Resize(12), V2_FLIP])
    dataset = Made(lambda self, n: self.transforms(photo(n), {"id": n}), transforms=Preset(steps))
    cachecomp.build(dataset, tmp_path)
    assert manifest_of(tmp_path)["fields"]["0"]["shape"] == [3, 12, 12]
    assert_same_outcomes(cachecomp.open(tmp_path), dataset)


class Alternating(Preset):
    calls = 0

    def __call__(self, image):
        self.calls += 1
        return self.transforms(image) * (self.calls % 2)


class Cycling(Preset):
    def __init__(self, steps):
        self.transforms, self.factors = steps, itertools.cycle([0, 1])

    def __call__(self, image):
        return self.transforms(image) * next(self.factors)


GENERATOR, COIN = np.random.default_rng(0), torch.tensor(0.5)
KEPT = {
    "a counter": Alternating(UNFLIPPED),
    "an iterator": Cycling(UNFLIPPED),
    "a draw": lambda image: UNFLIPPED(image) * (random.random() < 0.5),
    "a generator of its own": lambda image: UNFLIPPED(image) * int(GENERATOR.integers(2)),
    "a fresh generator": lambda image: UNFLIPPED(image) * int(np.random.default_rng().integers(2)),
    "a draw from a tensor": lambda image: (FLIP if COIN.bernoulli() else UNFLIPPED)(image),
    "a draw from a new tensor": lambda image: UNFLIPPED(image) * torch.tensor(0.5).bernoulli(),
    "a choice": lambda image: random.choice([UNFLIPPED, FLIP])(image),
}


@pytest.mark.parametrize("wrapper", KEPT)
def test_a_wrapper_that_keeps_state_or_draws_runs_per_sample(tmp_path, wrapper):
    dataset = Made(lambda self, n: (self.transform(photo(n)), n), transform=KEPT[wrapper])
    cache = cachecomp.build(dataset, tmp_path)
    assert "per sample" in explained(cache)
    assert distinct(cache[3] for _ in range(80)) == distinct(dataset[3] for _ in range(80))


def test_edits_to_an_opened_wrapper_take_effect(tmp_path):
    steps = T.Compose([T.RandomCrop(9), T.ToTensor()])
    crops = Crops(lambda image: steps(image))
    cache = cachecomp.build(Made(lambda self, n: (self.transform(photo(n)), n), transform=crops), tmp_path)

    def shapes():
        return [tuple(view.shape) for view in next(iter(cachecomp.DataLoader(cache, 4, dtype=torch.half)))[0]]

    assert shapes() == [(4, 3, 9, 9)] * 2
    crops.count = 3
    steps.transforms[0].size = (5, 5)
    assert shapes() == [(4, 3, 5, 5)] * 3
    steps = T.ToTensor()
    assert shapes() == [(4, 3, 30, 30)] * 3
