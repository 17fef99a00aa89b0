"""Samples that differ from the others in structure or type come back as the dataset gave them."""

import collections
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st
from PIL import Image
from torch.utils import data
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import cachecomp
from tests.support import (
    EVAL,
    ZSTD,
    assert_same,
    assert_serves_each,
    batch_outcomes,
    cli,
    make_folder,
    manifest_of,
    samples,
)

Point = collections.namedtuple("Point", "x y")


def picture(seed, mode="RGB", size=(24, 28)):
    image = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8))
    return (image.convert("L") if mode == "I;16" else image).convert(mode)


class Stream(data.IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return iter(self.values)


class Transformed(data.Dataset):
    """Pairs with a transform on the first member, and None for bad samples."""

    def __init__(self, pairs, transform):
        self.pairs, self.transform = pairs, transform

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        if self.pairs[index] is None:
            return None
        image, target = self.pairs[index]
        return self.transform(image), target


def boxes(count):
    return tv_tensors.BoundingBoxes(torch.ones(count, 4), format="XYWH", canvas_size=(9, 9))


# How to make the usual sample from an index, and an odd one.
KINDS = {
    "no sample": (lambda i: (torch.full((2,), i), i), None),
    "no member": (lambda i: {"text": f"t{i}", "label": i}, {"text": None, "label": None}),
    "a key less": (lambda i: {"x": np.arange(3) + i, "y": i}, {"x": np.arange(3)}),
    "a key more": (lambda i: {"x": float(i)}, {"x": 1.0, "crowd": [torch.ones(2), (1, "a")]}),
    "another order": (lambda i: {"a": i, "b": {"c": "x", "d": i / 2}}, {"b": {"d": 0.5, "c": "y"}, "a": 1}),
    "empty boxes": (lambda i: (i, {"boxes": torch.ones(1 + i % 3, 4, dtype=int)}), (1, {"boxes": torch.tensor([])})),
    "an int among floats": (lambda i: (torch.ones(1), i + 0.5), (torch.ones(1), 3)),
    "a bool among ints": (lambda i: i, True),
    "a huge int": (lambda i: [torch.ones(1), i], [torch.ones(1), -(2**70)]),
    "a longer tuple": (lambda i: (i, "a"), (1, "a", b"b")),
    "a list among tuples": (lambda i: (i, "a"), [1, "a"]),
    "a namedtuple": (lambda i: Point(i, np.float32(i)), Point(np.int8(1), Point(None, 2))),
    "other keys": (lambda i: {1: i, 2: i}, {True: 1, 2.0: 2, (1, "\udc80"): None, None: 3}),
    "pairs": (lambda i: {"offsets": [(j, j + 1) for j in range(3 + i % 4)]}, {"offsets": []}),
    "objects": (lambda i: (i, [{"box": torch.ones(4) * j} for j in range(2)]), (0, [{"box": torch.ones(4)}] * 3)),
    "tv_tensors": (lambda i: (boxes(1 + i % 2), tv_tensors.Mask(torch.ones(2, 2))), (torch.tensor([]), boxes(0))),
    "other arrays": (lambda i: np.array(["a" * i, "b"]), (np.array([None, 1.5]), np.array(["2020-01"], "M8[D]"))),
    "bfloat16": (lambda i: torch.full((2,), i, dtype=torch.bfloat16), torch.ones(2, dtype=torch.float16)),
    **{mode: (lambda i: (picture(i), i), (picture(0, mode, (9, 7)), 0)) for mode in ("P", "CMYK", "1", "I;16")},
}
ROWS = 40
PLACES = {"first": [0], "last": [ROWS - 1], "unprobed": [2], "most": [i for i in range(ROWS) if i % 13 != 2]}


def mixed(kind, places):
    usual, odd = KINDS[kind]
    return [odd if index in places else usual(index) for index in range(ROWS)]


@pytest.mark.parametrize("number", range(len(KINDS)), ids=list(KINDS))
@pytest.mark.parametrize("place", range(len(PLACES)), ids=list(PLACES))
def test_an_odd_sample_comes_back_wherever_it_is(tmp_path, number, place):
    expected = mixed(list(KINDS)[number], list(PLACES.values())[place])
    # Each kind and each place meets each sort of dataset and of format.
    dataset = Stream(expected) if (number + place) % 2 else expected
    cachecomp.build(dataset, tmp_path, format="zarr" if (number + place) % 4 > 1 else "npy", workers=1)
    assert_serves_each(cachecomp.open(tmp_path), expected)


ARRAYS = numpy_st.arrays(
    st.sampled_from(["bool", "uint8", "int64", "float32"]), numpy_st.array_shapes(min_dims=0, min_side=0, max_side=2)
)
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(max_size=2),
    st.binary(max_size=2),
    ARRAYS,
    ARRAYS.map(torch.from_numpy),
    st.builds(picture, st.integers(0, 9), st.sampled_from(["RGB", "L", "P", "CMYK", "1"]), st.just((2, 3))),
)
VALUES = st.recursive(
    LEAVES,
    lambda members: st.one_of(
        st.lists(members, max_size=3),
        st.lists(members, max_size=3).map(tuple),
        st.builds(Point, members, members),
        st.dictionaries(st.sampled_from(["a", "b", "a.b", "", 0, 1]), members, max_size=3),
    ),
    max_leaves=5,
)


@settings(max_examples=40, phases=[Phase.generate])
@given(st.lists(VALUES, min_size=1, max_size=3), st.lists(st.integers(0, 2), min_size=1, max_size=9), st.booleans())
def test_any_mix_of_samples_comes_back(tmp_path_factory, values, choices, is_stream):
    expected = [(index, values[choice % len(values)]) for index, choice in enumerate(choices)] + values
    cache = cachecomp.build(Stream(expected) if is_stream else expected, tmp_path_factory.mktemp("mix"), workers=1)
    assert_same(samples(cache), expected)
    assert_same(cache.__getitems__(range(len(cache))), expected)


def test_regular_rows_are_stored_and_read_as_if_there_were_no_others(tmp_path):
    pairs = [(picture(index), index) for index in range(64)]
    whole = cachecomp.build(Transformed(pairs, EVAL), tmp_path / "whole")
    dataset = Transformed([*pairs[:40], None, *pairs[41:]], EVAL)
    cache = cachecomp.build(dataset, tmp_path / "cache")
    assert_serves_each(cache, samples(dataset))
    regular, other = manifest_of(tmp_path / "whole"), manifest_of(tmp_path / "cache")
    assert "patches" not in regular
    assert other["extras"].keys() - regular["extras"].keys() == {"patches"}
    for name, field in regular["fields"].items():
        assert other["fields"][name]["shape"] == field["shape"]
        assert other["fields"][name]["shards"][:2] == field["shards"][:2]
    assert cachecomp.DataLoader(cache, 8).explain() == cachecomp.DataLoader(whole, 8).explain()
    assert cache.targets == [None if index == 40 else index for index in range(64)]


def test_only_odd_images_go_through_torchvision(tmp_path, monkeypatch):
    pairs = [(picture(index), {"a": index}) for index in range(12)]
    pairs[3], pairs[7] = (picture(3, "P"), {"a": 3}), (picture(7), {"b": None})
    dataset = Transformed(pairs, T.ToTensor())
    expected, cache = samples(dataset), cachecomp.build(dataset, tmp_path)
    cache[0]
    modes, to_tensor = [], T.functional.to_tensor
    monkeypatch.setattr(T.functional, "to_tensor", lambda image: modes.append(image.mode) or to_tensor(image))
    assert_same(cache.__getitems__(range(12)), expected)
    assert modes == ["P"]


class Segmentation(Transformed):
    """Its code after the transform becomes live steps, and its samples are put together anew."""

    def __getitem__(self, index):
        if self.pairs[index] is None:
            return None
        image, target = self.pairs[index]
        return {"views": [self.transform(image).double(), self.transform(image) * 2], "target": target}


@pytest.mark.parametrize("kind", [Transformed, Segmentation])
@pytest.mark.parametrize("more", [[], [T.Lambda(torch.neg)]], ids=["kernels", "python"])
def test_live_steps_run_on_odd_samples(tmp_path, kind, more):
    pairs = [(picture(index), torch.ones(2, 4)) for index in range(20)]
    pairs[0], pairs[5], pairs[6] = None, (picture(5, "CMYK"), torch.ones(2, 4)), (picture(6), torch.tensor([]))
    dataset = kind(pairs, T.Compose([T.RandomHorizontalFlip(1), T.ToTensor(), *more]))
    assert_serves_each(cachecomp.build(dataset, tmp_path), samples(dataset))


def test_views_of_odd_samples(tmp_path):
    class Twice:
        def __init__(self, transform):
            self.transform = transform

        def __call__(self, image):
            return [self.transform(image), self.transform(image)]

    expected = [(picture(index, "P" if index == 3 else "RGB"), None if index == 4 else index) for index in range(9)]
    expected[6] = (*expected[6], "more")
    twice = Twice(T.Compose([T.RandomVerticalFlip(1), T.ToTensor()]))
    cache = cachecomp.build(expected, tmp_path, transform=twice)
    assert_serves_each(cache, [(twice(image), *rest) for image, *rest in expected])


def test_random_steps_on_odd_samples_follow_the_loaders_seed(tmp_path):
    pairs = [(picture(0, "P" if index % 5 == 1 else "RGB"), index) for index in range(16)]
    cache = cachecomp.build(pairs, tmp_path, transform=T.Compose([T.RandomCrop(8), T.Grayscale(), T.ToTensor()]))

    def epoch(dataset, seed, **options):
        generator = torch.Generator().manual_seed(seed)
        return torch.cat([images for images, _ in cachecomp.DataLoader(dataset, 4, generator=generator, **options)])

    before = torch.get_rng_state()
    first = epoch(cache, 0, num_workers=0)
    assert torch.equal(before, torch.get_rng_state())
    assert torch.equal(first, epoch(cache, 0, num_workers=2))
    assert torch.equal(first, epoch(cache, 0, num_workers=1, worker_type="process"))
    assert not torch.equal(first[1::5], epoch(cache, 1, num_workers=0)[1::5])


def test_concatenated_caches_with_and_without_odd_samples(tmp_path):
    parts = [[(torch.ones(width) * index, 0.5) for index in range(5)] for width in (2, 2, 3, 3)]
    parts[1][1], parts[3][4] = (torch.ones(2), 7), None
    caches = [cachecomp.build(part, tmp_path / str(number)) for number, part in enumerate(parts)]
    order = [19, 0, 6, 12, 5, 6, 1, 7, 10, 11]
    expected = data.Subset(data.ConcatDataset(parts), order)
    for options in ({}, {"collate_fn": list}):
        ours = cachecomp.DataLoader(data.Subset(data.ConcatDataset(caches), order), 2, **options)
        assert_same(batch_outcomes(ours), batch_outcomes(data.DataLoader(expected, 2, **options)))


def test_a_loader_casts_a_batch_with_an_odd_image(tmp_path):
    pairs = [(picture(index, "YCbCr" if index == 1 else "RGB"), index) for index in range(8)]
    cache = cachecomp.build(pairs, tmp_path, transform=T.ToTensor())
    loader = cachecomp.DataLoader(cache, 4, dtype=torch.bfloat16, memory_format=torch.channels_last)
    for (ours, _), (theirs, _) in zip(loader, data.DataLoader(Transformed(pairs, T.ToTensor()), 4), strict=True):
        assert_same(ours, theirs.bfloat16())
        assert ours.is_contiguous(memory_format=torch.channels_last)


def odd_folder(root):
    make_folder(root, 50)
    for name, mode in [("cat/a.png", "P"), ("dog/00001a.jpg", "CMYK"), ("dog/z.png", "1"), ("eel/z.png", "I;16")]:
        picture(1, mode).save(root / name)
    return root


def to_rgb(image):
    return image.convert("RGB")


@pytest.mark.parametrize("options", [{"workers": 2}, ZSTD | {"executor": ThreadPoolExecutor(2)}], ids=["npy", "zstd"])
def test_a_folder_of_mixed_modes(tmp_path, monkeypatch, options):
    monkeypatch.setenv("CACHECOMP_HOME", str(tmp_path / "home"))
    dataset = ImageFolder(odd_folder(tmp_path / "data"), loader=Image.open)
    cache = cachecomp.build(dataset, tmp_path / "cache", **options)
    assert_same(samples(cache), samples(dataset))
    assert [(ours.info, ours.format) for ours, _ in cache] == [(theirs.info, theirs.format) for theirs, _ in dataset]
    dataset.transform = cache.transform = T.Compose([T.Lambda(to_rgb), EVAL])
    assert_serves_each(cache, samples(dataset))
    assert_same(list(data.DataLoader(cache, 9, num_workers=1)), list(data.DataLoader(dataset, 9)))


class CountingLoader:
    def __init__(self, log):
        self.log = log

    def __call__(self, path):
        with open(self.log, "a") as log:
            print(path, file=log)
        return Image.open(path)


@pytest.mark.parametrize("format", ["npy", "zarr"])
def test_odd_rows_are_reused_added_and_removed(tmp_path, format):
    root, log = make_folder(tmp_path / "data", 60), tmp_path / "log"

    def build():
        log.write_text("")
        cache = cachecomp.build(ImageFolder(root, loader=CountingLoader(log)), tmp_path / "cache", format=format)
        assert_same(samples(cache), samples(ImageFolder(root, loader=Image.open)))
        return len(set(log.read_text().split()))

    build()
    picture(0, "P").save(root / "eel/z.png")
    assert build() < 8
    picture(0, "CMYK").save(root / "cat/0.jpg")  # All rows move, the other odd one too.
    assert build() < 8
    generation = manifest_of(tmp_path / "cache")["generation"]
    assert build() < 8 and manifest_of(tmp_path / "cache")["generation"] == generation
    (root / "eel/z.png").unlink()
    (root / "cat/0.jpg").unlink()
    assert build() < 8
    assert "patches" not in manifest_of(tmp_path / "cache")


def test_the_layout_follows_a_folder_that_outgrows_its_first_files(tmp_path):
    (tmp_path / "data/cat").mkdir(parents=True)
    picture(0, "CMYK").save(tmp_path / "data/cat/first.jpg")
    cachecomp.build(ImageFolder(tmp_path / "data", loader=Image.open), tmp_path / "cache")
    dataset = ImageFolder(make_folder(tmp_path / "data", 30), loader=Image.open)
    assert_same(samples(cachecomp.build(dataset, tmp_path / "cache")), samples(dataset))
    assert manifest_of(tmp_path / "cache")["fields"]["image"]["leaf"] == {"kind": "pil", "dtype": "uint8"}


def test_a_stopped_build_resumes_with_its_odd_rows(tmp_path):
    root = odd_folder(tmp_path / "data")
    dataset = ImageFolder(root, loader=CountingLoader(tmp_path / "log"))
    last = Path(dataset.samples[-2][0])
    shutil.move(last, tmp_path / "aside")
    last.write_bytes(b"broken")
    with pytest.raises(cachecomp.CacheError, match=last.name):
        cachecomp.build(dataset, tmp_path / "cache", workers=1)
    shutil.move(tmp_path / "aside", last)
    (tmp_path / "log").write_text("")
    cache = cachecomp.build(dataset, tmp_path / "cache", workers=1)
    assert len(set((tmp_path / "log").read_text().split())) < 12
    assert_same(samples(cache), samples(dataset))


def test_skipped_files_beside_odd_ones(tmp_path):
    root = odd_folder(tmp_path / "data")
    expected = samples(ImageFolder(root, loader=Image.open))
    (root / "cat/0.jpg").write_bytes(b"broken")
    cache = cachecomp.build(ImageFolder(root, loader=Image.open), tmp_path / "cache", on_error="skip")
    assert_same(samples(cache), expected)


def test_odd_labels_of_a_folder(tmp_path):
    dataset = ImageFolder(make_folder(tmp_path / "data", 12), EVAL)
    dataset.samples[4] = (dataset.samples[4][0], None)
    dataset.samples[9] = (dataset.samples[9][0], 0.5)
    assert_serves_each(cachecomp.build(dataset, tmp_path / "cache"), samples(dataset))
    dataset.transform = T.Compose([EVAL, T.RandomHorizontalFlip(1)])  # The stored labels are kept.
    assert_serves_each(cachecomp.build(dataset, tmp_path / "cache"), samples(dataset))


@pytest.mark.parametrize("wrap", [list, Stream])
def test_the_first_real_sample_may_come_late(tmp_path, wrap):
    expected = [None] * 300
    expected[201] = (picture(0), 1)
    cache = cachecomp.build(wrap(expected), tmp_path / "late", transform=T.ToTensor())
    assert_same(samples(cache), [sample and (T.ToTensor()(sample[0]), 1) for sample in expected])
    assert samples(cachecomp.build(wrap([None] * 5), tmp_path / "never")) == [None] * 5


@pytest.mark.parametrize("wrap", [list, Stream])
@pytest.mark.parametrize("place", [0, 33])
def test_what_cannot_be_stored_is_named_briefly(tmp_path, wrap, place):
    values = [{"pairs": [(j, j) for j in range(99)], "meta": [{"path": "a"}]} for _ in range(50)]
    values[place]["meta"][0]["path"] = Path("a")
    with pytest.raises(cachecomp.CacheError) as caught:
        cachecomp.build(wrap(values), tmp_path, workers=1)
    assert f"sample {place}, member ['meta'][0]['path']: a PosixPath cannot" in str(caught.value)
    assert len(str(caught.value)) < 200


def test_a_transform_finds_the_image_and_boxes_that_the_first_sample_lacks(tmp_path):
    values = [{"id": index, "image": picture(index), "boxes": boxes(2)} for index in range(7)]
    values[0] = {"id": 0, "image": None, "boxes": None}
    flip = v2.RandomHorizontalFlip(1)
    assert_same(samples(cachecomp.build(values, tmp_path, transform=flip)), [values[0], *map(flip, values[1:])])


def test_a_loader_that_gives_none(tmp_path):
    root = make_folder(tmp_path / "data", 9)
    (root / "dog/0.jpg").write_bytes(b"broken")
    dataset = ImageFolder(root, loader=cv2.imread)
    assert_serves_each(cachecomp.build(dataset, tmp_path / "kept"), samples(dataset))
    assert len(cachecomp.build(dataset, tmp_path / "kept", on_error="skip")) == 9
    with pytest.raises(cachecomp.CacheError, match=r"0\.jpg: the loader gave None"):
        cachecomp.build(ImageFolder(root, T.ToTensor(), loader=cv2.imread), tmp_path / "refused")


def test_the_commands_take_a_cache_with_odd_samples(tmp_path):
    pairs = [None, (picture(1, "P"), 0), *((picture(index), index % 2) for index in range(9))]
    cachecomp.build(pairs, tmp_path / "cache", transform=T.Compose([T.RandomCrop(8), T.ToTensor()]))
    assert cli("verify", tmp_path / "cache").exit_code == 0
    (summary,) = json.loads(cli("inspect", tmp_path / "cache", "--json").output).values()
    assert summary["irregular"] == 2
    assert [entry["count"] for entry in summary["fields"]["1"]["classes"]] == [5, 4]
    assert "2 irregular samples" in cli("inspect", tmp_path / "cache").output
    assert cli("preview", tmp_path / "cache", "-n", 11, "-o", tmp_path / "sheet.png").exit_code == 0


def test_an_image_of_every_mode_among_others(tmp_path):
    expected = [picture(index) for index in range(30)]
    for mode in Image.MODES:
        size = len(Image.new(mode, (8, 3)).tobytes())
        expected.append(Image.frombytes(mode, (8, 3), bytes(range(size))))
    expected.append(picture(0, "P").convert("PA"))
    assert_same(samples(cachecomp.build(expected, tmp_path)), expected)


def test_a_long_list_of_pairs_takes_one_field(tmp_path):
    expected = [{"offsets": [(index, j) for j in range(512)]} for index in range(4)]
    assert_serves_each(cachecomp.build(expected, tmp_path), expected)
    assert list(manifest_of(tmp_path)["fields"]) == ["offsets"]


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 1, "worker_type": "process"}])
def test_single_samples_may_be_none(tmp_path, options):
    expected = [None if index % 4 == 0 else (torch.ones(2), index) for index in range(9)]
    loader = cachecomp.DataLoader(cachecomp.build(expected, tmp_path), None, **options)
    assert_same(list(loader), list(data.DataLoader(expected, None)))


def test_a_cached_method_may_give_odd_results(tmp_path):
    class Retrying(data.Dataset):
        def __len__(self):
            return 12

        @cachecomp.cached
        def load(self, index):
            return None if index in (0, 7) else (picture(index, "P" if index == 3 else "RGB"), index)

        def __getitem__(self, index):
            return self.load(index) or self[index + 1]

    assert_same(samples(cachecomp.build(Retrying(), tmp_path)), samples(Retrying()))


def test_a_stream_with_a_random_transform_may_begin_with_none(tmp_path):
    class Flipped(Stream):
        transform = None

        def __iter__(self):
            return (pair and (self.transform(pair[0]), pair[1]) for pair in self.values)

    dataset = Flipped([None, (picture(1), 1), (picture(2, "P"), 2), None, (picture(4), 4)])
    dataset.transform = T.Compose([T.RandomHorizontalFlip(1), T.ToTensor()])
    assert_serves_each(cachecomp.build(dataset, tmp_path), list(dataset))
