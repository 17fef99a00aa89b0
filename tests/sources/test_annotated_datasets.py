"""torchvision's detection datasets and Hugging Face's, whose samples differ in keys, lengths and types."""

import json

import datasets
import pytest
import torch
from PIL import Image
from torchvision import transforms as T
from torchvision.datasets import CocoCaptions, CocoDetection, VOCDetection, wrap_dataset_for_transforms_v2
from torchvision.transforms import v2

import cachecomp
from tests.support import EVAL, assert_same, assert_serves_each, samples, save_image

ROWS = 30


def write_coco(root, annotations_of):
    images = [{"id": number, "file_name": f"{number}.jpg", "height": 24, "width": 32} for number in range(ROWS)]
    for image in images:
        save_image(root / image["file_name"], image["id"], (24, 32))
    found = [{"image_id": number, "category_id": 1, **one} for number in range(ROWS) for one in annotations_of(number)]
    annotations = [{"id": number, **one} for number, one in enumerate(found)]
    (root / "a.json").write_text(json.dumps({"images": images, "annotations": annotations, "categories": [{"id": 1}]}))
    return root, root / "a.json"


def objects(number):
    """None for the first image and a few others, and now and then a crowd, whose mask is run-length encoded."""
    polygon = {"segmentation": [[1, 1, 9.5, 1, 9, 9]], "iscrowd": 0, "bbox": [1, 1, 8.5, 8], "category_id": 1}
    crowd = polygon | {"segmentation": {"counts": [5, 20, 743], "size": [24, 32]}, "iscrowd": 1}
    return [polygon] * (number % 11 and 1 + number % 3) + [crowd] * (number % 7 == 3)


@pytest.mark.parametrize("transform", [None, EVAL])
def test_coco_detection(tmp_path, transform):
    dataset = CocoDetection(*write_coco(tmp_path / "data", objects), transform=transform)
    assert_serves_each(cachecomp.build(dataset, tmp_path / "cache"), samples(dataset))


@pytest.mark.filterwarnings("ignore:__array__ implementation")  # In pycocotools.
def test_coco_detection_for_v2_transforms(tmp_path):
    steps = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(1), v2.ToDtype(torch.float32, scale=True)])
    coco = CocoDetection(*write_coco(tmp_path / "data", objects), transforms=steps)
    dataset = wrap_dataset_for_transforms_v2(coco, target_keys=("boxes", "labels", "masks", "image_id"))
    assert list(dataset[0][1]) == ["image_id"]
    with pytest.raises(cachecomp.CacheError, match="not the masks"):
        cachecomp.build(dataset, tmp_path / "shrunk", max_short_side=8)
    assert_serves_each(cachecomp.build(dataset, tmp_path / "cache"), samples(dataset))


def test_coco_captions(tmp_path):
    files = write_coco(tmp_path / "data", lambda number: [{"caption": f"é {n}"} for n in range(number % 4)])
    dataset = CocoCaptions(*files, transform=EVAL)
    assert_serves_each(cachecomp.build(dataset, tmp_path / "cache"), samples(dataset))


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, wrap_dataset_for_transforms_v2], ids=["xml", "v2"])
def test_voc_detection(tmp_path, wrap):
    root = tmp_path / "data/VOCdevkit/VOC2012"
    for folder in ("Annotations", "ImageSets/Main"):
        (root / folder).mkdir(parents=True)
    (root / "ImageSets/Main/train.txt").write_text("\n".join(map(str, range(ROWS))))
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    for number in range(ROWS):
        save_image(root / f"JPEGImages/{number}.jpg", number, (24, 32))
        part = f"<part><name>head</name>{box}</part>" * (number % 3)
        tags = [f"<filename>{number}.jpg</filename>", "<size><width>32</width><height>24</height></size>"]
        tags += [f"<object><name>person</name>{box}{part}</object>"] * (1 + number % 2)
        tags += ["<owner><name>someone</name></owner>"] * (number % 9 == 2)
        ordered = tags[::-1] if number % 5 == 1 else tags
        (root / f"Annotations/{number}.xml").write_text(f"<annotation>{''.join(ordered)}</annotation>")
    dataset = wrap(VOCDetection(tmp_path / "data", transforms=v2.Compose([v2.ToImage(), v2.Resize((12, 16))])))
    assert_serves_each(cachecomp.build(dataset, tmp_path / "cache"), samples(dataset))


@pytest.mark.parametrize("format", [None, "numpy", "torch"])
def test_hugging_face_rows_with_nulls(tmp_path, format):
    columns = {
        "image": [None if n == 4 else Image.new("P" if n == 2 else "RGB", (5, 4), n) for n in range(ROWS)],
        "text": [None if n % 10 == 0 else f"text {n}" for n in range(ROWS)],
        "score": [None if n == 7 else n / 2 for n in range(ROWS)],
        "tokens": [None if n == 9 else list(range(n % 4)) for n in range(ROWS)],
        "answer": [{"start": None if n == 5 else n, "spans": [[0, 1]] * (n % 3)} for n in range(ROWS)],
    }
    if format == "numpy":
        del columns["text"]  # numpy's strings come back as Python's.
    dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image()).with_format(format)
    assert_serves_each(cachecomp.build(dataset, tmp_path), samples(dataset))


def test_a_transform_passes_over_null_images(tmp_path):
    images = [None if n in (0, 4) else Image.new("RGB", (5, 4), n) for n in range(ROWS)]
    dataset = datasets.Dataset.from_dict({"label": range(ROWS), "image": images}).cast_column("image", datasets.Image())
    cache = cachecomp.build(dataset, tmp_path, transform=T.Compose([T.Resize(3), T.ToTensor()]))
    expected = [row | {"image": row["image"] and T.ToTensor()(T.Resize(3)(row["image"]))} for row in dataset]
    assert_same(samples(cache), expected)
