import pickle

import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import cachecomp
from tests.support import EVAL, MEAN, STD, assert_same, assert_serves, samples


@pytest.fixture(scope="module")
def built(photos, tmp_path_factory):
    dataset = ImageFolder(photos, EVAL)
    return dataset, cachecomp.build(dataset, tmp_path_factory.mktemp("eval"))


def test_it_describes_itself_as_the_folder_does(built):
    dataset, cache = built[0], cachecomp.open(built[1].path)
    assert (cache.classes, cache.class_to_idx, cache.targets) == (
        dataset.classes,
        dataset.class_to_idx,
        dataset.targets,
    )
    assert cache.paths == [path for path, _ in dataset.samples]
    assert cache.source_indices.tolist() == list(range(40))


@pytest.mark.parametrize("index", [-1, np.int32(3), torch.tensor(4)])
def test_any_integer_gives_a_sample(built, index):
    assert_same(built[1][index], built[0][int(index)])


@pytest.mark.parametrize(
    "index",
    [
        slice(3, 30, 4),
        slice(None, None, -9),
        [5, -1, 5],
        np.array([2, 1], np.uint8),
        torch.tensor([7]),
        np.arange(40) % 9 == 0,
    ],
)
def test_slices_and_arrays_give_batches(built, index):
    rows = np.arange(40)[index.tolist() if isinstance(index, torch.Tensor) else index]
    assert_same(built[1][index], data.default_collate([built[0][row] for row in rows]))


def test_an_empty_slice_is_an_empty_batch(built):
    assert [tuple(each.shape) for each in built[1][5:5]] == [(0, 3, 16, 16), (0,)]


@pytest.mark.parametrize("index", [40, -41, [0, 40]])
def test_out_of_range(built, index):
    with pytest.raises(IndexError, match="40 samples"):
        built[1][index]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_it_works_in_torchs_own_loader(built, context):
    ours = data.DataLoader(built[1], 16, num_workers=1, multiprocessing_context=context)
    assert_same(list(ours), list(data.DataLoader(built[0], 16)))


def test_it_pickles_small_and_without_its_cached_code(photos, tmp_path):
    dataset = ImageFolder(photos, T.Compose([cachecomp.cached(lambda image: image.rotate(90)), EVAL]))
    pickled = pickle.dumps(cachecomp.build(dataset, tmp_path))
    assert len(pickled) < 3000
    assert_serves(pickle.loads(pickled), dataset)


@pytest.mark.parametrize(
    "transform",
    [
        T.Compose([T.Resize(20), T.CenterCrop(16)]),
        T.Compose([T.Resize([20]), T.ToTensor(), T.CenterCrop(16), torch.neg]),
        v2.Compose([v2.Resize(20), v2.CenterCrop(16), v2.Resize(11), v2.ToImage(), v2.ToDtype(torch.float32, True)]),
    ],
)
def test_another_pipeline_over_the_same_rows(photos, built, transform):
    assert_serves(built[1].with_transform(transform), ImageFolder(photos, transform), batch_size=None)
    assert_serves(cachecomp.open(built[1].path, transform=transform), ImageFolder(photos, transform), batch_size=None)
    assert_serves(built[1], built[0])


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [T.Resize(21), T.CenterCrop(16)],
        [T.Resize(20, T.InterpolationMode.BICUBIC), T.CenterCrop(16)],
        [T.ToTensor(), T.Resize(20), T.CenterCrop(16)],
    ],
)
def test_a_pipeline_must_begin_with_the_cached_steps(built, steps):
    with pytest.raises(cachecomp.CacheError, match=r"must begin with .*Resize\(size=20"):
        built[1].with_transform(T.Compose(steps))


def test_the_transform_attribute_is_the_whole_pipeline(photos, built):
    cache = cachecomp.open(built[1].path)
    assert_serves(cache, ImageFolder(photos, cache.transform))
    cache.transform = T.Compose([cache.transform, torch.neg])
    assert_same(cache[0][0], -built[0][0][0])


def test_steps_of_ones_own_must_be_given_again(photos, tmp_path):
    def darken(image):
        return image / 2

    transform = T.Compose([cachecomp.cached(lambda image: image.rotate(90)), EVAL, darken])
    dataset = ImageFolder(photos, transform, target_transform=float)
    assert_serves(cachecomp.build(dataset, tmp_path), dataset)
    cache = cachecomp.open(tmp_path)
    assert len(cache) == 40
    for read in (lambda: cache[0], lambda: list(cachecomp.DataLoader(cache))):
        with pytest.raises(cachecomp.CacheError, match=r"darken.*transform=pipeline"):
            read()
    with pytest.raises(cachecomp.CacheError, match=r"float.*transform=\{1: pipeline\}"):
        cache.with_transform(transform)[0]
    assert_serves(cachecomp.open(tmp_path, transform={0: transform, 1: float}), dataset)


@pytest.mark.parametrize("api", [T, v2])
def test_torchvisions_live_steps_are_restored(photos, tmp_path, api):
    steps = [
        api.RandomPerspective(p=1),
        api.RandomApply([api.ElasticTransform(5.0)], 0.9),
        api.RandomCrop(9, (1, 2, 3, 4)),
    ]
    dataset = ImageFolder(
        photos, api.Compose([*steps, api.PILToTensor(), api.ConvertImageDtype(torch.float32), api.Normalize(MEAN, STD)])
    )
    cachecomp.build(dataset, tmp_path)
    runs = []
    for each in (cachecomp.open(tmp_path), dataset):
        torch.manual_seed(0)
        runs.append(samples(each))
    assert_same(*runs)


def test_opening_nothing_or_all_splits_says_what_to_do(tmp_path):
    with pytest.raises(cachecomp.CacheError, match="Build it first"):
        cachecomp.open(tmp_path / "absent")
    cachecomp.build([1], tmp_path / "train")
    with pytest.raises(cachecomp.CacheError, match=f"splits: {tmp_path / 'train'}"):
        cachecomp.open(tmp_path)


def test_changes_that_work_on_torchvisions_datasets_work_or_fail(built):
    cache = cachecomp.open(built[1].path)
    cache.target_transform = lambda label: label + 10
    assert cache[0][1] == 10
    with pytest.raises(AttributeError, match="build again"):
        cache.targets = [0] * 40
    cache.transform.transforms.insert(0, T.RandomInvert())
    with pytest.raises(cachecomp.CacheError, match="build the cache again"):
        cache[0]
