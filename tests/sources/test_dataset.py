import collections
import gzip
import pickle
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data
from torchvision import datasets, tv_tensors
from torchvision import transforms as T
from torchvision.transforms import v2

import cachecomp
from tests.support import EVAL, TRAIN, assert_same, assert_serves, manifest_of, samples

Pair = collections.namedtuple("Pair", "left right")


def pixels(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


class Made(data.Dataset):
    """Samples are `make(self, index)`."""

    def __init__(self, make, length=20, **attributes):
        self.make, self.length = make, length
        vars(self).update(attributes)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(self, index)


LEAVES = [
    lambda n: n - 2**62,
    lambda n: n / 3,
    lambda n: n % 2 == 0,
    lambda n: np.float32(n),
    lambda n: ["NA", "007", "中文\n🙂", ""][n % 4],
    lambda n: b"\0" * (n % 3),
    lambda n: pixels(n, 2, 3).astype(np.int16),
    lambda n: torch.full((2,), n / 7, dtype=torch.bfloat16),
    lambda n: torch.tensor(n),
    lambda n: [n, n + 1.5],
    lambda n: tv_tensors.Mask(pixels(n, 2, 2)),
]


def nestings(inner):
    several = st.lists(inner, min_size=1, max_size=3)
    return st.one_of(
        several.map(lambda parts: lambda n: tuple(part(n) for part in parts)),
        several.map(lambda parts: lambda n: [part(n) for part in parts]),
        st.dictionaries(st.sampled_from(["a", "A", "a.b", "../é", 0, "0"]), inner, min_size=1, max_size=3).map(
            lambda parts: lambda n: {key: part(n) for key, part in parts.items()}
        ),
        st.tuples(inner, inner).map(lambda parts: lambda n: Pair(parts[0](n), parts[1](n))),
    )


@settings(max_examples=50)
@given(make=st.recursive(st.sampled_from(LEAVES), nestings, max_leaves=5), format=st.sampled_from(["npy", "zarr"]))
def test_any_nesting_comes_back_and_collates_as_in_torch(tmp_path_factory, make, format):
    dataset, root = [make(n) for n in range(18)], tmp_path_factory.mktemp("nested")
    cachecomp.build(dataset, root, format=format)
    assert_serves(cache := cachecomp.open(root), dataset)
    assert_same(list(data.DataLoader(cache, 7)), list(data.DataLoader(dataset, 7)))
    assert_same(pickle.loads(pickle.dumps(cache[0])), dataset[0])


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr", "I", "I;16", "F", "mixed"])
def test_pil_images_keep_their_mode(tmp_path, mode):
    images = [Image.fromarray(pixels(n, 5 + n % 2, 9, 3)) for n in range(4)]
    modes = ["L", "RGB", "RGBA", "LA"] if mode == "mixed" else [mode] * 4
    dataset = [
        (image.convert("L") if mode == "I;16" else image).convert(each)
        for image, each in zip(images, modes, strict=True)
    ]
    cache = cachecomp.build(dataset, tmp_path)
    assert_same(samples(cache.with_transform(T.ToTensor())), [T.ToTensor()(image) for image in dataset])
    assert_same(cache.__getitems__(range(4)), dataset)


@pytest.mark.parametrize("dataset", [[], iter(()), 5])
def test_what_is_no_dataset_is_refused(tmp_path, dataset):
    with pytest.raises(cachecomp.CacheError, match=r"empty|no dataset"):
        cachecomp.build(dataset, tmp_path)


def test_sequences_of_any_length_with_a_padding_collate(tmp_path):
    def pad(batch):
        return pad_sequence([tokens for tokens, _, _ in batch], batch_first=True), [words for _, words, _ in batch]

    dataset = Made(lambda _, n: (torch.arange(n % 7), ["word"] * (n % 3), None))
    ours = cachecomp.DataLoader(cachecomp.build(dataset, tmp_path), 6, collate_fn=pad)
    assert_same(list(ours), list(data.DataLoader(dataset, 6, collate_fn=pad)))


def test_a_class_over_a_dataframe_is_known_by_it_and_its_version(tmp_path):
    frame = pd.DataFrame({"x": np.arange(20.0), "y": np.arange(20) % 3, "name": list("abcd") * 5})
    dataset = Made(
        lambda self, n: {"x": self.frame.x[n], "y": self.frame.y[n], "name": self.frame.name[n]}, frame=frame
    )

    def generation(**options):
        assert_serves(cachecomp.build(dataset, tmp_path, **options), dataset)
        return manifest_of(tmp_path)["generation"]

    generation()
    frame.loc[11, "x"] = -1
    assert len({generation(), generation(), generation(version=1), generation(version=1), generation(version=2)}) == 3
    assert cachecomp.open(tmp_path).targets == frame.y.tolist()


@pytest.fixture
def mnist(tmp_path):
    (raw := tmp_path / "MNIST/raw").mkdir(parents=True)
    for name in ("train", "t10k"):
        for kind, array in (("images-idx3", pixels(0, 30, 28, 28)), ("labels-idx1", pixels(1, 30) % 10)):
            header = np.array([0x800 + array.ndim, *array.shape], ">i4").tobytes()
            (raw / f"{name}-{kind}-ubyte").write_bytes(header + array.tobytes())
    return lambda **options: datasets.MNIST(tmp_path, **options)


@pytest.mark.parametrize("kind", ["mnist", "cifar"])
def test_torchvisions_datasets_are_split_and_known_by_their_arrays(request, kind, tmp_path):
    make, output = request.getfixturevalue(kind), tmp_path / "cache"
    dataset = make(transform=T.Compose([T.Resize(20), T.ToTensor()]), target_transform=lambda label: label + 1)
    assert_serves(cache := cachecomp.build(dataset, output), dataset)
    assert (cache.classes, cache.class_to_idx) == (dataset.classes, dataset.class_to_idx)
    first = manifest_of(output)
    assert first["fields"]["0"]["leaf"] == {"kind": "pil", "dtype": "uint8"}
    cachecomp.build(dataset, output)
    assert manifest_of(output) == first
    dataset.data[17, 3] += 1
    dataset.targets[5] = 9
    assert_serves(cachecomp.build(dataset, output), dataset)
    parts = data.ConcatDataset([data.Subset(make(transform=T.RandomCrop(9)), [3, 4]), make(transform=T.RandomCrop(9))])
    cache = cachecomp.build(parts, tmp_path / "parts", transform=T.ToTensor())
    assert len(cache[[0] * 9][0].unique(dim=0)) > 5


def test_fashion_mnist_is_exact(tmp_path):
    files = list(Path("/usr/share/datasets/fashion-mnist").glob("*.gz"))
    if not files:
        pytest.skip("needs Debian's dataset-fashion-mnist")
    (raw := tmp_path / "FashionMNIST/raw").mkdir(parents=True)
    for file in files:
        (raw / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    dataset = data.Subset(datasets.FashionMNIST(tmp_path, False, T.ToTensor()), range(0, 10_000, 9))
    assert_same(cachecomp.build(dataset, tmp_path / "cache")[:], data.default_collate(samples(dataset)))


def test_subsets_and_concatenations_of_folders_keep_their_files(photos, tmp_path):
    dataset = data.Subset(datasets.ImageFolder(photos, EVAL), [5, 1, 30]) + datasets.ImageFolder(photos, EVAL)
    assert_serves(cache := cachecomp.build(dataset, tmp_path), dataset)
    assert (len(cache.paths), cache.classes) == (43, ["cat", "dog", "eel"])


def photo(n):
    return Image.fromarray(pixels(n, 30, 30, 3))


class Keywords:
    """As Albumentations: a generator of its own, arguments by name, a dict in return."""

    def __init__(self):
        self.random = random.Random(0)

    def __call__(self, image):
        return {"image": torch.tensor(np.roll(image, self.random.randrange(1000)))}


SPLIT = {
    "a tuple": (lambda self, n: (self.transform(photo(n)), n), {"transform": TRAIN}, 0),
    "a dict": (lambda self, n: {"id": n, "x": self.transforms(photo(n))}, {"transforms": TRAIN}, "x"),
    "any name": (lambda self, n: (n, self.augment(photo(n))), {"augment": TRAIN}, 1),
    "an array": (
        lambda self, n: [self.transform(pixels(n, 30, 30, 3))],
        {"transform": T.Compose([T.ToTensor(), T.RandomCrop(9)])},
        0,
    ),
    "two views": (lambda self, n: (self.transform(image := photo(n)), self.transform(image)), {"transform": TRAIN}, 1),
    "the whole sample": (
        lambda self, n: self.transform({"x": photo(n)}),
        {"transform": v2.Compose([v2.ToImage(), v2.RandomCrop(9)])},
        "x",
    ),
    "keywords": (lambda self, n: (self.transform(image=pixels(n, 9, 9, 3))["image"], n), {"transform": Keywords()}, 0),
}


@pytest.mark.parametrize("form", SPLIT)
def test_the_pipeline_of_a_hand_written_dataset_stays_live(tmp_path, form):
    make, attributes, key = SPLIT[form]
    dataset = Made(make, **attributes)
    cache = cachecomp.build(dataset, tmp_path)
    (batch,) = cachecomp.DataLoader(cache, 12, sampler=[3] * 12)
    assert (batch[key].shape[1:], batch[key].dtype) == (dataset[3][key].shape, dataset[3][key].dtype)
    assert len(batch[key].unique(dim=0)) > 8
    assert all(vars(dataset)[name] is value for name, value in attributes.items())


UNSPLIT = {
    "measured": lambda self, n: (image := self.transform(photo(n)), float(image.max())),
    "changed in place": lambda self, n: self.transform(photo(n)).fill_(2),
    "only some": lambda self, n: (T.ToTensor()(photo(n).resize((16, 16))) if n == 7 else self.transform(photo(n)), n),
}


@pytest.mark.parametrize("form", UNSPLIT)
def test_a_pipeline_that_cannot_be_taken_out_is_stored_or_refused(tmp_path, form):
    assert_serves(
        cachecomp.build(Made(UNSPLIT[form], transform=EVAL), tmp_path / "a"), Made(UNSPLIT[form], transform=EVAL)
    )
    with pytest.raises(cachecomp.CacheError, match=r"draws random numbers.*transform="):
        cachecomp.build(Made(UNSPLIT[form], transform=TRAIN), tmp_path / "b")


@pytest.mark.parametrize(
    "draw",
    [
        lambda self, n: random.random() * 0,
        lambda self, n: float(n == 13 and torch.rand(()) < 0),
        lambda self, n: self.own.random() * 0,
    ],
)
def test_a_dataset_that_draws_is_refused(tmp_path, draw):
    with pytest.raises(cachecomp.CacheError, match=r"draws random numbers.*transform="):
        cachecomp.build(Made(draw, transform=EVAL, own=np.random.default_rng(0)), tmp_path)


def test_images_masks_and_boxes_stay_aligned(tmp_path):
    def make(self, n):
        mask = torch.zeros(40, 40, dtype=torch.uint8)
        mask[n : n + 12, 10:22] = 1
        boxes = tv_tensors.BoundingBoxes([[10, n, 22, n + 12]], format="XYXY", canvas_size=(40, 40))
        target = {"mask": tv_tensors.Mask(mask), "boxes": boxes}
        return *self.transforms(tv_tensors.Image(mask.expand(3, -1, -1) * 255), target), n

    steps = v2.Compose(
        [
            v2.Pad(2),
            v2.RandomCrop(38),
            v2.RandomHorizontalFlip(),
            v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, True),
        ]
    )
    cachecomp.build(Made(make, transforms=steps), tmp_path)
    (images, targets, _), (again, _, _) = (
        next(iter(cachecomp.DataLoader(cachecomp.open(tmp_path), 20))) for _ in range(2)
    )
    assert torch.equal(images[:, 0], targets["mask"].float())
    assert not torch.equal(images, again)
    for mask, ((left, top, right, bottom),) in zip(targets["mask"], targets["boxes"].tolist(), strict=True):
        assert mask[top:bottom, left:right].all()
        assert mask.sum() == (bottom - top) * (right - left)


def test_steps_in_place_leave_the_callers_data_alone(tmp_path):
    for dataset in (data.TensorDataset(torch.ones(9, 1, 2, 2)), [(torch.ones(1, 2, 2),)] * 9):
        cache = cachecomp.build(dataset, tmp_path, transform=T.Normalize([3], [2], inplace=True))
        assert cache[:][0].unique().tolist() == [-1]
        assert dataset[0][0].unique().tolist() == [1]


class Stream(data.IterableDataset):
    def __init__(self, transform=None, shuffled=False):
        self.transform, self.shuffled = transform, shuffled

    def __iter__(self):
        reused = torch.zeros(2)
        for n in random.sample(range(150), 150) if self.shuffled else range(150):
            yield self.transform(photo(n)), reused.add_(1)


def test_iterable_datasets(tmp_path):
    expected = [(image, reused.clone()) for image, reused in Stream(EVAL)]
    assert_serves(cachecomp.build(Stream(EVAL), tmp_path / "a"), expected)
    assert len(cachecomp.build(Stream(TRAIN), tmp_path / "b")[[0] * 9][0].unique(dim=0)) > 5
    with pytest.raises(cachecomp.CacheError, match="draws random numbers"):
        cachecomp.build(Stream(EVAL, shuffled=True), tmp_path / "c")


def test_bad_samples_of_a_dataset_are_named_or_skipped(tmp_path):
    dataset = Made(lambda self, n: (self.transform(photo(n)), 1 // (n % 9)), transform=EVAL)
    with pytest.raises(cachecomp.CacheError, match="sample 0: ZeroDivisionError"):
        cachecomp.build(dataset, tmp_path)
    cache = cachecomp.build(dataset, tmp_path, on_error="skip")
    assert cache.source_indices.tolist() == [n for n in range(20) if n % 9]
    assert_serves(cache, data.Subset(dataset, cache.source_indices.tolist()))


def pair(_, n):
    mask = torch.from_numpy(pixels(n, 8, 8))
    return tv_tensors.Image(mask.expand(3, -1, -1).clone()), {"mask": tv_tensors.Mask(mask)}, n


@pytest.mark.parametrize("later", [False, True])
def test_added_v2_steps_move_masks_with_the_image(tmp_path, later):
    steps = T.Compose([v2.CenterCrop(6), v2.RandomHorizontalFlip(), lambda image: image[:1]])
    cache = cachecomp.build(Made(pair), tmp_path, transform=None if later else steps)
    images, targets, _ = cachecomp.open(cache.path, transform=steps)[[0] * 20]
    assert torch.equal(images[:, 0], targets["mask"])
    assert len(images.unique(dim=0)) == 2


@pytest.mark.parametrize(
    ("options", "message"), [({"max_short_side": 4}, "not the masks"), ({"transform": {(0, 1): abs}}, "no member")]
)
def test_what_would_spoil_pairs_is_refused(tmp_path, options, message):
    with pytest.raises(cachecomp.CacheError, match=message):
        cachecomp.build(Made(pair), tmp_path, **options)


def memoising(self, n):
    if n not in self.memo:
        self.memo[n] = self.transform(photo(n))
    return self.memo[n]


def sometimes_changed(self, n):
    image = self.transform(self.start(n))
    if n == 7:
        image[:2] = 1
    return image


@pytest.mark.parametrize(
    "make",
    [
        lambda: Made(memoising, transform=EVAL, memo={}),
        lambda: Made(sometimes_changed, transform=EVAL, start=photo),
        lambda: Made(sometimes_changed, transform=torch.neg, start=lambda n: torch.ones(4)),
        lambda: Made(sometimes_changed, transform=np.negative, start=lambda n: np.ones(4)),
    ],
)
def test_what_a_few_samples_do_not_show_is_caught(tmp_path, make):
    assert_serves(cachecomp.build(dataset := make(), tmp_path), make())
    assert_same(samples(dataset), samples(make()))


def test_a_transform_that_is_made_to_draw_alike_twice_is_not_split(tmp_path):
    def make(self, n):
        state = torch.get_rng_state()
        image = self.transform(photo(n))
        torch.set_rng_state(state)
        return image, self.transform(photo(n + 1))

    with pytest.raises(cachecomp.CacheError, match="could not be taken out"):
        cachecomp.build(Made(make, 3, transform=T.RandomHorizontalFlip(0.3)), tmp_path)


def test_a_label_that_is_the_same_object_as_the_index(tmp_path):
    dataset = Made(
        lambda self, n: (n, self.transform(photo(n)), self.target_transform(n % 3)),
        transform=TRAIN,
        target_transform=float,
    )
    assert [(n, label) for n, _, label in cachecomp.build(dataset, tmp_path)] == [(n, n % 3) for n in range(20)]


def test_a_version_does_not_hide_what_can_be_seen_underneath(photos, tmp_path):
    for indices, size in (([0, 1], 8), ([2, 1], 8), ([2, 1], 9)):
        inner = data.Subset(datasets.ImageFolder(photos, T.Resize((size, size))), indices)
        dataset = Made(lambda self, n: self.transform(self.subset[n][0]), 2, subset=inner, transform=T.ToTensor())
        assert_serves(cache := cachecomp.build(dataset, tmp_path, version=1), dataset)
    assert cache.classes == ["cat", "dog", "eel"]


class Lines(data.IterableDataset):
    def __init__(self, noisy=False):
        self.lines, self.transform = range(20) if noisy else iter(range(20)), None if noisy else float

    def __iter__(self):
        return map(self.transform or np.random.default_rng().normal, self.lines)


def test_an_iterable_loses_no_sample_and_freezes_no_noise(tmp_path):
    assert list(cachecomp.build(Lines(), tmp_path / "a")) == list(range(20))
    with pytest.raises(cachecomp.CacheError, match="not deterministic"):
        cachecomp.build(Lines(noisy=True), tmp_path / "b")
