import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import TensorDataset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import cachecomp
from cachecomp.tools import preview
from cachecomp.tools.sheet import TILE, draw_sheet, legible
from tests.cli.tool_helpers import run, write_images

NORMALIZE = T.Normalize([0.5, 0.4, 0.3], [0.2, 0.1, 0.3])


@pytest.fixture
def entries(tmp_path, monkeypatch):
    """Runs the command, and gives the captioned samples that it drew."""

    def look(path, *options):
        drawn = []
        monkeypatch.setattr(preview, "draw_sheet", lambda sections: drawn.extend(sections) or draw_sheet(sections))
        run("preview", path, "-o", tmp_path / "grid.png", *options)
        return [entry for _, section in drawn for entry in section]

    return look


def folder_cache(root, *steps, names=("cat", "dog")):
    for seed, name in enumerate(names):
        write_images(root / "data" / name, 3, lambda number: (20, 20 + number), seed=seed)
    return cachecomp.build(ImageFolder(root / "data", T.Compose(steps)), root / "cache", workers=1)


def test_live_images_are_augmented_and_denormalised(tmp_path, entries):
    cache = folder_cache(tmp_path, T.RandomHorizontalFlip(), T.ToTensor(), NORMALIZE)
    drawn = entries(cache.path, "--views", 12)
    for entry, path, label in zip(drawn, cache.paths, cache.targets, strict=True):
        assert entry.caption.startswith(cache.classes[label])
        original = np.asarray(Image.open(cache.paths[int(entry.caption.split("#")[1][0])]))
        assert np.array_equal(entry.images[0], original), path
        assert {image.tobytes() for image in entry.images[1:]} == {original.tobytes(), original[:, ::-1].tobytes()}


def test_the_file_shows_each_class_and_repeats_under_one_seed(tmp_path):
    colours = {"red": (255, 0, 0), "猫" * 60: (0, 255, 0), "two\nlines é": (0, 0, 255)}
    for name, colour in colours.items():
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(20 if name == "red" else 1):
            Image.new("RGB", (9, 9), colour).save(tmp_path / "data" / name / f"{number}.png")
    steps = T.Compose([T.RandomCrop(4), T.ToTensor(), NORMALIZE])
    cachecomp.build(ImageFolder(tmp_path / "data", steps), tmp_path / "out" / "train", workers=1)
    for name in ("a.png", "b.png"):
        run("preview", tmp_path / "out", "-o", tmp_path / name, "-n", 3, "--views", 2)
    pixels = np.asarray(Image.open(tmp_path / "a.png"))
    assert [(pixels == colour).all(axis=2).sum() for colour in colours.values()] == [3 * TILE * TILE] * 3
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()


def test_steps_stop_before_the_users_own(tmp_path):
    cache = folder_cache(tmp_path, T.RandomCrop(8), lambda image: T.ToTensor()(image), NORMALIZE)
    assert "stop before your own <lambda>" in run("preview", cache.path, "-o", tmp_path / "g.png").output


def test_stored_floats_are_denormalised_too(tmp_path, entries):
    cache = folder_cache(tmp_path, T.ToTensor(), NORMALIZE, T.Pad(0), names=["cat"])
    entry = next(each for each in entries(cache.path) if "#0" in each.caption)
    assert np.array_equal(entry.images[0], Image.open(cache.paths[0]))


@pytest.mark.parametrize("shape", [(8, 9), (1, 8, 9), (8, 9, 1)])
def test_grey_tensors_in_any_layout(tmp_path, entries, shape):
    images = torch.arange(72, dtype=torch.uint8).reshape(1, *shape)
    cachecomp.build(TensorDataset(images, torch.tensor([7])), tmp_path / "c")
    [entry] = entries(tmp_path / "c")
    assert entry.caption == "7  (#0, 8x9)" and np.array_equal(entry.images[0], images.reshape(8, 9))


def test_each_image_field_of_a_table_is_shown_with_its_tags(tmp_path, entries):
    write_images(tmp_path, 2)
    (tmp_path / "t.csv").write_text("a,b,tags\n0.png,1.png,p q\n")
    (tmp_path / "r.yaml").write_text("""
        output: out
        fields:
          tags: {type: multilabel, column: tags}
          front: {type: image, column: a}
          back: {type: image, column: b, mode: L}
        splits: {train: {csv: t.csv, transforms: [ToTensor]}}""")
    cachecomp.build(tmp_path / "r.yaml", workers=1)
    shown = [(entry.caption, [image.mode for image in entry.images]) for entry in entries(tmp_path / "out")]
    assert shown == [("p, q  (#0, front, 32x32)", ["RGB", "RGB"]), ("p, q  (#0, back, 32x32)", ["L", "L"])]


@given(st.lists(st.integers(0, 6), min_size=1, max_size=40), st.integers(1, 20), st.integers(0, 9))
def test_no_class_is_repeated_while_another_has_rows_to_show(labels, count, seed):
    labels = np.array(labels)
    rows = preview.spread(labels, count, seed)
    assert len(set(rows)) == len(rows) == min(count, len(labels))
    taken, held = np.bincount(labels[rows], minlength=7), np.bincount(labels, minlength=7)
    assert ((taken == held) | (taken >= taken.max() - 1)).all()


def test_a_character_that_no_font_has_is_spelt_out():
    assert legible("a\U00013000")[0] == "a\\U00013000"


def test_failures_name_their_cause(tmp_path):
    cachecomp.build(TensorDataset(torch.rand(4, 30)), tmp_path / "c")
    assert "no image" in run("preview", tmp_path / "c", "-o", tmp_path / "g.png", fails=True).output
    assert ".png" in run("preview", tmp_path / "c", "-o", tmp_path / "grid", fails=True).output
    assert "no folder" in run("preview", tmp_path / "c", "-o", tmp_path / "no" / "g.png", fails=True).output
    assert [each.name for each in tmp_path.iterdir()] == ["c"]
