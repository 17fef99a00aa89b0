"""Real libraries' datasets over small made-up files, for tests that build them in several processes."""

import collections
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as T
from torchvision.transforms import v2

from tests.support import EVAL, TRAIN, save_image

os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", HF_HUB_OFFLINE="1", LIGHTLY_DID_VERSION_CHECK="True")

NAMES = [f"cat_{n}" for n in range(12)]
VOC = "data/VOCdevkit/VOC2012"
PETS = "data/oxford-iiit-pet"


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_mask(path, value):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (24, 24), value).save(path)


def write_files():
    """The files of all the datasets, under data/ in the working folder."""
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    for n, name in enumerate(NAMES):
        for folder in ("data/food-101/images/pie", f"{PETS}/images", f"{VOC}/JPEGImages", "data/folder/cat"):
            save_image(Path(folder, f"{name}.jpg"), n, (24, 24))
        write_mask(f"{PETS}/annotations/trimaps/{name}.png", 1), write_mask(f"{VOC}/SegmentationClass/{name}.png", 1)
        write(f"{VOC}/Annotations/{name}.xml", f"<annotation><object><name>cat</name>{box}</object></annotation>")
    write("data/food-101/meta/train.json", json.dumps({"pie": [f"pie/{name}" for name in NAMES]}))
    write(f"{PETS}/annotations/trainval.txt", "".join(f"{name} 1 1 1\n" for name in NAMES))
    for task in ("Main", "Segmentation"):
        write(f"{VOC}/ImageSets/{task}/train.txt", "\n".join(NAMES))
    images = [{"id": n, "file_name": f"{name}.jpg"} for n, name in enumerate(NAMES)]
    boxes = [{"id": n, "image_id": n, "category_id": 1, "bbox": [1, 2, 3, 10 + n]} for n in range(len(NAMES))]
    write("data/coco.json", json.dumps({"images": images, "annotations": boxes, "categories": [{"id": 1}]}))
    write("data/labels.csv", "name,label\n" + "".join(f"{name}.jpg,{n + 10}\n" for n, name in enumerate(NAMES)))


class Frame(data.Dataset):
    """As on Kaggle."""

    def __init__(self, transform):
        self.frame, self.root, self.transform = pd.read_csv("data/labels.csv"), Path("data/folder/cat"), transform
        self.names, self.counts = set(self.frame.name), collections.Counter()

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        import cv2

        row = self.frame.iloc[index]
        self.counts[row.label] += 1
        image = self.transform(image=cv2.imread(str(self.root / row["name"])))["image"]
        return image * 2 if image.sum() else image, row.label  # It looks at the result, so all of it is stored.


def frame():
    import albumentations as A

    return Frame(A.Compose([A.Resize(8, 8), A.Normalize()]))


def coco():
    return datasets.CocoDetection("data/folder/cat", "data/coco.json")


def timm_folder(transform=TRAIN):
    from timm.data import ImageDataset

    return ImageDataset("data/folder", transform=transform)


def lightly_folder():
    from lightly.data import LightlyDataset

    return LightlyDataset("data/folder", TRAIN)


def hugging_face(transform=TRAIN):
    import datasets

    labels = pd.read_csv("data/labels.csv")
    columns = {"image": ["data/folder/cat/" + name for name in labels.name], "label": labels.label}
    dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image()).select(range(11))
    dataset._fingerprint = os.urandom(8).hex()  # As after a `map` whose function could not be hashed.
    if transform is None:
        return dataset
    return dataset.with_transform(lambda batch: batch | {"image": [transform(image) for image in batch["image"]]})


class AroundHuggingFace(data.Dataset):
    def __init__(self):
        self.rows, self.transform = hugging_face(None).with_format("numpy"), T.ToTensor()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.transform(self.rows[index]["image"]), self.rows[index]["label"]


def _edit(path, old, new):
    return lambda: write(path, Path(path).read_text().replace(old, new))


def _repaint(folder):
    return lambda: save_image(Path(folder, "cat_7.jpg"), int(np.random.default_rng().integers(99, 1e9)), (24, 24))


def _for_v2(dataset):
    return datasets.wrap_dataset_for_transforms_v2(dataset)


FLIP = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32)])
# Each changes one sample.
CHANGES = {
    "a food": _repaint("data/food-101/images/pie"),
    "a photo": _repaint("data/folder/cat"),
    "a trimap": lambda: write_mask(f"{PETS}/annotations/trimaps/cat_7.png", 2),
    "a breed": _edit(f"{PETS}/annotations/trainval.txt", "cat_7 1", "cat_7 2"),
    "a box": _edit("data/coco.json", "3, 17", "3, 1"),
    "an object": _edit(f"{VOC}/Annotations/cat_7.xml", "cat", "dog"),
    "a mask": lambda: write_mask(f"{VOC}/SegmentationClass/cat_7.png", 2),
    "a label": _edit("data/labels.csv", ",17", ",1"),
}
# Each dataset, and the changes that it depends on.
DATASETS = {
    "Food101": (lambda: datasets.Food101("data", transform=TRAIN), {"a food"}),
    "parts": (
        lambda: data.Subset(datasets.Food101("data", transform=EVAL), [7, 1]) + timm_folder(EVAL),
        {"a food", "a photo"},
    ),
    "Pets": (
        lambda: datasets.OxfordIIITPet("data", target_types=["category", "segmentation"]),
        {"a trimap", "a breed"},
    ),
    "COCO": (coco, {"a photo", "a box"}),
    "COCO v2": (lambda: _for_v2(coco()), {"a photo", "a box"}),
    "VOC": (lambda: datasets.VOCDetection("data", transform=EVAL), {"an object"}),
    "VOC v2": (lambda: _for_v2(datasets.VOCDetection("data", transforms=FLIP)), {"an object"}),
    "VOC masks": (lambda: datasets.VOCSegmentation("data"), {"a mask"}),
    "VOC masks v2": (lambda: _for_v2(datasets.VOCSegmentation("data", transforms=FLIP)), {"a mask"}),
    "timm": (timm_folder, {"a photo"}),
    "lightly": (lightly_folder, {"a photo"}),
    "datasets": (hugging_face, {"a photo", "a label"}),
    "around datasets": (AroundHuggingFace, {"a photo", "a label"}),
    "a stream of datasets": (lambda: hugging_face(None).to_iterable_dataset(), {"a photo", "a label"}),
    "a frame": (frame, {"a photo", "a label"}),
}
