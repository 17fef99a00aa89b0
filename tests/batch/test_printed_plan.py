"""What a build says of its live steps is what the opened cache does."""

import re

import numba
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import cachecomp
from cachecomp.batch import selfcheck
from cachecomp.batch.plan import StoredSchema
from cachecomp.batch.planner import plan_reads
from cachecomp.compiler import forecast
from tests.support import EVAL, TRAIN, cli

UNKNOWN = "how it runs is known once the rows are read"
FLIP = T.RandomHorizontalFlip()


def printed(said):
    """Each live step's treatment, pipeline after pipeline. What is said after the build replaces the earlier lines."""
    sections, members = {}, None
    for line in said.splitlines():
        if heading := re.match(r"  for (.*?)(, now that all rows are read)?:$", line):
            members = None if None in sections else heading[1]
            sections[members] = []
        elif line.startswith("  live"):
            treatment = line.rpartition("): ")[2]
            sections.setdefault(members, []).append("per sample" if "per sample" in treatment else treatment)
    return [treatment for section in sections.values() for treatment in section]


def executed(cache):
    cache[0]
    plan = plan_reads(StoredSchema.of(cache._manifest), cache._pipelines)
    return [treatment for planned in plan.pipelines for treatment in planned.treatments]


def noise(index, channels=3):
    return np.random.default_rng(index).integers(0, 256, (24, 24, channels), np.uint8)


VALUES = {
    "pil": lambda index: Image.fromarray(noise(index)),
    "rgba": lambda index: Image.fromarray(noise(index, 4)),
    "palette": lambda index: Image.fromarray(noise(index)).convert("P"),
    "uint8": lambda index: torch.from_numpy(noise(index)).permute(2, 0, 1),
    "float": lambda index: torch.from_numpy(noise(index)).permute(2, 0, 1) / 255,
    "five channels": lambda index: torch.from_numpy(noise(index, 5)).permute(2, 0, 1),
}
PIPELINES = [
    [T.RandomResizedCrop(8), FLIP],
    [FLIP, lambda image: image, T.CenterCrop(8)],
    [v2.Resize(12), v2.RandomCrop(8), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)],
]


class Stream(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("source", [list, Stream])
def test_the_printed_treatments_are_the_caches(kind, source, tmp_path, capsys):
    samples = [(VALUES[kind](index), index) for index in range(3)]
    for number, steps in enumerate(PIPELINES):
        cache = cachecomp.build(source(samples), tmp_path / str(number), transform=T.Compose(steps))
        said = capsys.readouterr().err
        assert printed(said) == executed(cache) != []
        assert (UNKNOWN in said) == ("now that all rows" in said) == (source is Stream)


@pytest.mark.parametrize("transform", [TRAIN, EVAL, T.Compose([T.RandAugment(), T.RandomPerspective(), FLIP])])
def test_so_they_are_for_a_folder_with_a_target_transform(photos, transform, tmp_path, capsys):
    cache = cachecomp.build(ImageFolder(photos, transform, lambda label: label + 1), tmp_path)
    said = capsys.readouterr().err
    assert printed(said) == executed(cache) and UNKNOWN not in said


class Segmentation(data.Dataset):
    def __init__(self, transforms):
        self.transforms = transforms

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.transforms(VALUES["pil"](index), tv_tensors.Mask(noise(index)[..., 0]))


def test_steps_after_a_joint_pipeline_are_printed_as_per_sample(tmp_path, capsys):
    dataset = Segmentation(v2.Compose([v2.RandomCrop(8)]))
    cache = cachecomp.build(dataset, tmp_path, transform=T.Compose([FLIP, T.ToTensor()]))
    assert printed(capsys.readouterr().err) == executed(cache) == ["per sample"] * 3


def test_a_row_that_the_probe_missed_is_owned_up_to(tmp_path, capsys):
    samples = [(torch.zeros(1 if index == 1 else 3, 9, 9, dtype=torch.uint8), index) for index in range(30)]
    cache = cachecomp.build(samples, tmp_path, transform=FLIP)
    said = capsys.readouterr().err
    assert "): fused" in said and printed(said) == executed(cache) == ["per sample"]


def test_a_step_that_fails_the_self_check_is_printed_as_per_sample(photos, photo_cache, tmp_path, capsys, monkeypatch):
    transform = T.Compose([FLIP, T.ColorJitter(0.2), T.ToTensor()])
    assert executed(photo_cache.with_transform(transform)) == ["fused", "batched", "fused"]
    blend = Image.blend
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    monkeypatch.setattr(Image, "blend", lambda first, second, share: blend(first, second, share * 1.1))
    cache = cachecomp.build(ImageFolder(photos, transform), tmp_path)
    assert printed(capsys.readouterr().err) == executed(cache) == ["fused", "per sample", "per sample"]


def test_printing_compiles_no_kernel_and_says_what_is_unchecked(photos, tmp_path, capsys, monkeypatch):
    uncompiled = numba.njit(lambda *arguments: None)
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    with monkeypatch.context() as patch:
        patch.setattr(selfcheck, "gather", lambda *arguments: uncompiled())
        cache = cachecomp.build(ImageFolder(photos, TRAIN), tmp_path)
    said = capsys.readouterr().err
    assert not uncompiled.signatures and "provided that the kernels" in said
    assert printed(said) == executed(cache) == ["fused"] * 4


def test_a_build_that_is_up_to_date_plans_no_reads(photos, tmp_path, monkeypatch):
    cachecomp.build(ImageFolder(photos, TRAIN), tmp_path)
    monkeypatch.setattr(forecast, "plan_reads", None)
    assert len(cachecomp.build(ImageFolder(photos, TRAIN), tmp_path)) == 40


TABLE = """
output: cache
fields:
  digit: {{type: image, columns: "p*", shape: [{shape}]}}
  label: {{type: label, column: label}}
sample: [digit, label]
splits:
  train: {{csv: digits.csv, transforms: [RandomHorizontalFlip, {{ColorJitter: {{brightness: 0.2}}}}, ToTensor]}}
"""


@pytest.mark.parametrize("shape", ["4, 4", "2, 2, 4"])
def test_a_tables_pixels_are_planned_once_they_are_read(shape, tmp_path, capsys):
    header = ",".join([f"p{column}" for column in range(16)] + ["label"])
    (tmp_path / "digits.csv").write_text("\n".join([header, "7," * 16 + "a", "9," * 16 + "b"]))
    (recipe := tmp_path / "recipe.yaml").write_text(TABLE.format(shape=shape))
    assert printed(cli("plan", recipe).output) == [UNKNOWN] * 3
    cache = cachecomp.build(recipe)["train"]
    assert printed(capsys.readouterr().err) == printed(cli("plan", recipe).output) == executed(cache)
