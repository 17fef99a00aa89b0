"""The datasets and transforms of timm, Albumentations, lightly and Hugging Face, as people use them."""

import albumentations as A
import cv2
import datasets
import numpy as np
import pytest
import timm
import torch
from albumentations.pytorch import ToTensorV2
from lightly import transforms as lightly
from lightly.data import LightlyDataset
from torch.utils import data
from torchvision.datasets import ImageFolder

import cachecomp
from tests.sources.test_dataset import Made, photo, pixels
from tests.sources.test_tracing import FLIP, assert_same_outcomes, explained, stored_images
from tests.support import EVAL, assert_same, assert_serves, manifest_of


class Segmentation(data.Dataset):
    def __init__(self, root, transform):
        self.paths, self.transform = sorted(map(str, root.glob("*/*.jpg"))), transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = cv2.cvtColor(cv2.imread(self.paths[index]), cv2.COLOR_BGR2RGB)
        result = self.transform(image=image, mask=image[..., 0] // 64)
        image = np.transpose(result["image"], (2, 0, 1)).astype(np.float32) / 255
        return torch.from_numpy(image), torch.as_tensor(result["mask"]).long().unsqueeze(0)


def test_albumentations_with_a_mask_and_code_after_it(photos, tmp_path):
    dataset = Segmentation(photos, A.Compose([A.Resize(16, 16), A.HorizontalFlip()]))
    cache = cachecomp.build(dataset, tmp_path)
    assert_same_outcomes(cache, dataset)
    assert_same_outcomes(cachecomp.open(tmp_path, transform=dataset.transform), dataset)
    assert cache.paths == dataset.paths


def test_albumentations_with_boxes_in_a_target(tmp_path):
    def make(self, n):
        result = self.transform(
            image=pixels(n, 20, 20, 3), bboxes=[[1, 2, 5, 9]] * (1 + n % 2), labels=[n] * (1 + n % 2)
        )
        boxes = torch.as_tensor(result["bboxes"], dtype=torch.float32).reshape(-1, 4)
        return result["image"], {"boxes": boxes, "labels": torch.tensor(result["labels"]), "id": n}

    steps = A.Compose([A.HorizontalFlip(), ToTensorV2()], A.BboxParams("pascal_voc", ["labels"]))
    assert_same_outcomes(cachecomp.build(dataset := Made(make, transform=steps), tmp_path), dataset)


def test_albumentations_on_a_sample_that_is_only_an_image(tmp_path):
    steps = A.Compose([A.HorizontalFlip(), ToTensorV2()])
    dataset = Made(lambda self, n: self.steps[0](image=pixels(n, 9, 9, 3))["image"], steps=[steps])
    assert_same_outcomes(cachecomp.build(dataset, tmp_path), dataset)


def test_two_pipelines_that_are_kept_in_step_by_their_seed_are_refused(tmp_path):
    def make(self, n):
        return self.first(image=pixels(n, 9, 9))["image"], self.second(image=pixels(n + 1, 9, 9))["image"]

    first, second = (A.Compose([A.HorizontalFlip()], seed=1) for _ in range(2))
    with pytest.raises(cachecomp.CacheError, match="seeded alike"):
        cachecomp.build(Made(make, first=first, second=second), tmp_path)


def test_a_lambda_around_albumentations(photos, tmp_path):
    steps = A.Compose([A.Resize(16, 16), A.HorizontalFlip(), ToTensorV2()])
    dataset = ImageFolder(photos, lambda image: steps(image=np.array(image))["image"])
    cache = cachecomp.build(dataset, tmp_path / "a")
    assert "Compose on 0" in explained(cache)
    assert_same_outcomes(cache, dataset)
    assert_same_outcomes(cachecomp.build(ImageFolder(photos), tmp_path / "b", transform=steps), dataset)


@pytest.mark.parametrize("is_training", [False, True])
def test_timms_dataset(photos, tmp_path, is_training):
    dataset = timm.data.ImageDataset(str(photos), transform=timm.data.create_transform(16, is_training=is_training))
    cache = cachecomp.build(dataset, tmp_path)
    assert (cache.filenames(), cache.reader.class_to_idx) == (dataset.filenames(), dataset.reader.class_to_idx)
    if is_training:
        assert len(cache[[0] * 9][0].unique(dim=0)) == 9
    else:
        assert_serves(cache, dataset)


@pytest.mark.parametrize(
    "transform",
    [
        lightly.SimCLRTransform(input_size=16),
        lightly.DINOTransform(global_crop_size=16, local_crop_size=8, n_local_views=3),
        lightly.BYOLTransform(lightly.BYOLView1Transform(input_size=16), lightly.BYOLView2Transform(input_size=16)),
    ],
)
def test_lightlys_views_are_stored_once_and_begin_in_kernels(photos, tmp_path, transform):
    dataset = LightlyDataset(str(photos), transform=transform)
    cache = cachecomp.build(dataset, tmp_path)
    ours, theirs = (
        next(iter(loader(source, 6))) for loader, source in ((cachecomp.DataLoader, cache), (data.DataLoader, dataset))
    )
    assert [(view.shape, view.dtype) for view in ours[0]] == [(view.shape, view.dtype) for view in theirs[0]]
    assert_same(ours[1:], theirs[1:])
    assert not torch.equal(*ours[0][:2])
    assert len(stored_images(cache)) == 1
    assert explained(cache).count("RandomResizedCrop") == len(theirs[0])
    assert all(line.endswith("fused") for line in explained(cache).splitlines() if "RandomResizedCrop" in line)


@pytest.fixture(scope="module")
def table():
    return datasets.Dataset.from_dict({"image": [photo(n) for n in range(20)], "label": list(range(20))})


def test_hugging_faces_with_transform(table, tmp_path):
    def prepare(rows):
        rows["pixel_values"] = [FLIP(image.convert("RGB")) for image in rows["image"]]
        del rows["image"]
        return rows

    cache = cachecomp.build(dataset := table.with_transform(prepare), tmp_path / "a")
    assert_same_outcomes(cache, dataset)
    assert "In Python" not in explained(cache)
    assert manifest_of(cache.path)["fields"]["pixel_values"]["shape"] == [3, 12, 12]
    assert (cache.features, cache.column_names) == (dataset.features, dataset.column_names)
    assert list(cachecomp.build(table, tmp_path / "plain")["label"]) == list(range(20))
    with pytest.raises(cachecomp.CacheError, match="set_transform"):
        cache.set_transform(dict)


def test_a_with_transform_that_keeps_the_image(table, tmp_path):
    dataset = table.with_transform(
        lambda rows: rows | {"pixel_values": [EVAL(image.convert("RGB")) for image in rows["image"]]}
    )
    assert_serves(cachecomp.build(dataset, tmp_path), dataset, batch_size=None)


def test_a_with_transform_that_pads_to_its_batch_is_refused(tmp_path):
    def pad(rows):
        return {"ids": torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows["ids"])), batch_first=True)}

    dataset = datasets.Dataset.from_dict({"ids": [[1] * (1 + n % 5) for n in range(30)]}).with_transform(pad)
    with pytest.raises(cachecomp.CacheError, match="depend on their batch"):
        cachecomp.build(dataset, tmp_path)
