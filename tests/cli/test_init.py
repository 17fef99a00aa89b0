import csv
import gzip
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cachecomp
from cachecomp.tools.draft.writer import RecipeWriter
from tests.cli.tool_helpers import run, write_images

ODD_NAMES = ["yes", "no", "007", "1e3", "a: b", 'say "hi"', "it's", "two\nlines", "猫 #1", "[x]", "~", "a\u2028b: c"]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def drafted(path, *options):
    """The recipe as data, and the caches that it builds."""
    run("init", path, "-o", "recipe.yaml", *options)
    with open("recipe.yaml", "rb") as file:
        return yaml.safe_load(file), cachecomp.build("recipe.yaml", workers=1)


def table(rows, name="table.csv", **dialect):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)
    return name


def step_names(split):
    return [step if isinstance(step, str) else next(iter(step)) for step in split["transforms"]]


def test_class_folders_are_parted_and_small_images_keep_their_size(tmp_path):
    for seed, name in enumerate(["cat", "dog"]):
        write_images(tmp_path / "pets" / name, 15, seed=seed)
    recipe, caches = drafted("pets")
    assert step_names(recipe["splits"]["train"]) == ["RandomCrop", "RandomHorizontalFlip", "ToTensor", "Normalize"]
    assert len({*caches["train"].paths, *caches["val"].paths}) == len(caches["train"]) + len(caches["val"]) == 30
    assert caches["val"].classes == ["cat", "dog"]
    images = caches["val"][:][0]
    assert images.shape[1:] == (3, 32, 32)
    assert images.mean((0, 2, 3)).abs().max() < 0.1 and (images.std((0, 2, 3)) - 1).abs().max() < 0.1


def test_split_folders_with_a_flat_test_folder_of_grey_images(tmp_path):
    for folder in ["Train/a", "Train/b", "valid/b", "test"]:
        write_images(tmp_path / "data" / folder, 3, lambda number: (28 + number, 28), "L")
    recipe, caches = drafted("data")
    assert {name: len(cache) for name, cache in caches.items()} == {"train": 6, "val": 3, "test": 3}
    assert caches["val"].targets == [1, 1, 1]
    assert caches["test"][:].shape == (3, 1, 28, 28)
    assert "RandomHorizontalFlip" not in step_names(recipe["splits"]["train"])


def test_a_test_folder_with_unknown_classes_gets_no_labels(tmp_path):
    for folder in ["train/a", "train/b", "test/unknown"]:
        write_images(tmp_path / "data" / folder, 2)
    assert drafted("data")[1]["test"].targets is None


def test_a_class_may_be_called_test(tmp_path):
    for folder in ["control", "test"]:
        write_images(tmp_path / "data" / folder, 2)
    assert drafted("data")[1]["train"].classes == ["control", "test"]


def test_deep_grey_images_keep_their_values(tmp_path):
    (tmp_path / "scans").mkdir()
    Image.fromarray(np.arange(0, 64000, 250, np.uint16).reshape(16, 16)).save(tmp_path / "scans" / "0.png")
    cache = drafted("scans")[1]["train"].with_transform(None)
    assert np.asarray(cache[0]).max() == 63750


def test_a_broken_image_is_named_and_skipped(tmp_path):
    write_images(tmp_path / "data" / "a", 3)
    (tmp_path / "data" / "a" / "bad.jpg").write_bytes(b"<html>")
    assert "bad.jpg" in run("init", "data").output
    assert len(cachecomp.build("data.yaml", workers=1)["train"]) == 3


@pytest.mark.parametrize("inside", [".", "a"])
def test_the_cache_lands_outside_the_images_and_builds_from_anywhere(tmp_path, monkeypatch, inside):
    root = tmp_path / 'no: "007"\n#猫'
    write_images(root / "a", 3)
    monkeypatch.chdir(root / inside)
    run("init", root, "-o", "r.yaml")
    monkeypatch.chdir("/")
    assert root not in cachecomp.build(root / inside / "r.yaml", workers=1)["train"].path.parents


def test_no_file_is_replaced_without_force_and_the_table_never(tmp_path):
    table([["x"], [1]])
    (tmp_path / "table.yaml").write_text("mine")
    assert "--force" in run("init", "table.csv", fails=True).output
    assert (tmp_path / "table.yaml").read_text() == "mine"
    run("init", "table.csv", "--force")
    assert "splits:" in (tmp_path / "table.yaml").read_text()
    run("init", "table.csv", "--force", "-o", "table.csv", fails=True)
    assert (tmp_path / "table.csv").read_text() == "x\n1\n"


def test_odd_names_stay_text():
    ids = [f"{name} id" for name in ODD_NAMES]
    rows = [[*(f"u{row}" for _ in ids), *(row * 7 % 11 for _ in ODD_NAMES), ODD_NAMES[row % 12]] for row in range(48)]
    recipe, caches = drafted(table([[*ids, *ODD_NAMES, "label"], *rows]))
    assert set(recipe) == {"output", "format", "fields", "splits"} and set(recipe["fields"]) == {"numbers", "label"}
    assert caches["train"].fitted["numbers"]["columns"] == ODD_NAMES
    assert caches["train"].classes == sorted(ODD_NAMES)


@given(st.lists(st.text(max_size=150) | st.sampled_from(ODD_NAMES), max_size=12), st.text())
def test_any_text_reads_back_and_any_comment_stays_one(tmp_path, names, comment):
    writer = RecipeWriter(tmp_path)
    writer.comment(0, comment)
    writer.put(0, "outer")
    writer.put(1, "names", {"columns": names}, comment)
    writer.put(1, "one", comment, comment)
    assert yaml.safe_load("\n".join(writer.lines).encode()) == {"outer": {"names": {"columns": names}, "one": comment}}


def test_the_end_of_a_file_counts_as_its_start_does():
    rows = [[row, row % 7 / 2, row % 5, "ab"[row % 2]] for row in range(3000)]
    rows += [[3000 + row, "", "12 kg", f"rare{row}"] for row in range(20)]
    recipe, caches = drafted(table([["n", "x", "weight", "label"], *rows]))
    assert recipe["fields"]["numbers"] == {"type": "number", "columns": ["x"], "missing": "median", "standardize": True}
    assert len(caches["val"].classes) == 22 and len(caches["train"]) + len(caches["val"]) == 3020
    assert "line 3002 holds '12 kg'" in run("init", "table.csv").output


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("x;y\n1,5;a\n2,25;b\n", []),
        ("Report,\n\nx,y\n1.5,a\n2.25,b\n", []),
        (",x,y\n0,1.5,a\n1,2.25,b\n", []),
        ("x,y,\n1.5,a,\n2.25,b,\n", []),
        ("1.5|a\n2.25|b\n", ["--label", "column_2"]),
        ("x\ty\n1.5\té\n2.25\tü\n", ["--encoding", "utf-16"]),
    ],
)
def test_tables_as_people_save_them(tmp_path, text, options):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(text.encode("utf-16" if "utf-16" in options else "utf-8-sig")))
    cache = drafted("t.csv.gz", *options)[1]["train"]
    assert cache.fitted["numbers"]["mean"] == [1.875] and cache.targets == [0, 1]


@pytest.mark.parametrize("top", ["", "sep=:\n", "\ufeffsep=:\nExport:\n"])
@pytest.mark.parametrize("row", ["film number {0}:{1}", "{0}.5:{1}"])
def test_joined_files_give_their_rows_alone(tmp_path, top, row):
    parts = [[row.format(number, number % 2) for number in range(start, start + 9)] for start in (0, 9, 18)]
    text = "".join(top + "\n".join(["x:label", *part, ""]) for part in parts)
    (tmp_path / "t.csv").write_text(text if top else text.replace(":", ","))
    _, caches = drafted("t.csv")
    assert sorted(index for cache in caches.values() for index in cache.source_indices) == list(range(27))
    assert caches["train"].classes == ["0", "1"]


def test_codes_are_not_taken_for_quantities_without_a_word(tmp_path):
    rows = [[117 + number % 3, 250.0 + number % 4, number % 2] for number in range(1500)] + [["0117", "250.00", 1]]
    recipe, caches = drafted(table([["zip", "icd", "label"], *rows]))
    assert recipe["fields"]["categories"]["columns"] == ["zip"]
    assert '"0117" looks like a code' in " ".join((tmp_path / "recipe.yaml").read_text().replace("#", "").split())
    assert '["250.0", "250.00"] are the same' in (tmp_path / "recipe.yaml").read_text()
    assert sum(map(len, caches.values())) == 1501


def test_a_continuous_target_is_a_number():
    recipe, _ = drafted(table([["x", "price"], *([row % 3, row * 1.5] for row in range(30))]), "--label", "price")
    assert recipe["fields"]["target"] == {"type": "number", "column": "price"}


@pytest.mark.parametrize("suffix", ["", ".png"])
def test_image_files_are_found_beside_the_table(tmp_path, suffix):
    write_images(tmp_path / "test", 12, (8, 8))
    write_images(tmp_path / "train", 12)
    _, caches = drafted(table([["id", "label"], *([f"{row}{suffix}", row % 2] for row in range(12))], "train.csv"))
    assert caches["train"][0]["image"].shape == (3, 32, 32)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_pixel_columns_without_a_header_in_either_order(order):
    images = np.add.outer(np.add.outer(np.arange(6), [0, 90, 180]), np.add.outer(np.arange(8), 8 * np.arange(8)))
    _, caches = drafted(table([[*image.ravel(), row % 2] for row, image in enumerate(images.transpose(order))]))
    stored = caches["train"].with_transform(None)
    assert np.array_equal(np.asarray(stored[3]["image"]).transpose(2, 0, 1), images[3])
    assert stored.targets == [0, 1] * 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"a,b\n", "no rows"),
        (b"a,b\n1,2\n3,4,5\n6,7\n", "line 3"),
        (b"a,b\n\xe9,2\n", "--encoding"),
        (b"x,label\n1,a\n2,\n", "missing label"),
        (b"id\n1\n2\n", "no column to train on"),
    ],
)
def test_a_bad_table_gets_its_cause(tmp_path, content, cause):
    (tmp_path / "t.csv").write_bytes(content)
    assert cause in run("init", "t.csv", fails=True).output


@pytest.mark.parametrize(
    ("text", "remedy"), [("x\n1\n\n3\n", "blank_rows: skip"), ('text\ty\n"a, b"\t0\nc d\t1\ne f\t1\n', "quote: none")]
)
def test_an_ambiguous_table_gets_a_recipe_that_builds_once_the_user_has_chosen(tmp_path, text, remedy):
    (tmp_path / "t.csv").write_text(text)
    assert remedy in run("init", "t.csv", fails=True).output
    with open("t.yaml", "a") as recipe:
        recipe.write(f"    {remedy}\n")
    assert len(cachecomp.build("t.yaml")["train"]) == len(text.strip().replace("\n\n", "\n").splitlines()) - 1


def test_a_bad_folder_gets_its_cause(tmp_path):
    (tmp_path / "data" / "empty").mkdir(parents=True)
    assert "Did you mean 'data'" in run("init", "dato", fails=True).output
    assert "holds no images" in run("init", "data", fails=True).output
    write_images(tmp_path / "data" / "a", 1)
    assert "empty holds no images" in run("init", "data", fails=True).output


@pytest.mark.parametrize(
    ("file", "rows", "label", "others"),
    [
        ("tables/titanic.csv", 891, "survived", ["numbers", "categories", "name"]),
        ("tables/penguins.csv", 344, "species", ["numbers", "categories"]),
        ("tables/winequality-red.csv", 1599, "quality", ["numbers"]),
        ("tables/adult_1000.data", 1000, "column_15", ["numbers", "categories"]),
        ("tables/mnist_kaggle_50.csv", 50, "label", ["image"]),
        ("tables/deepweeds_labels_slice.csv", 876, "Label", ["file"]),
        ("sentiment/sentiment.test.data", 2111, "column_2", ["column_1"]),
    ],
)
def test_real_tables_build_with_every_row(real_data, file, rows, label, others):
    recipe, caches = drafted(real_data / file)
    assert recipe["fields"]["label"]["column"] == label and list(caches["val"][0]) == [*others, "label"]
    assert len(caches["train"]) + len(caches["val"]) == rows


def test_real_quoting_cases_build_with_every_row(real_data):
    for file in sorted((real_data / "tables/csv-spectrum/csvs").iterdir()):
        run("init", file)
        with file.open(newline="", encoding="utf-8") as text:
            assert len(cachecomp.build(f"{file.stem}.yaml")["train"]) == len(list(csv.DictReader(text)))


def test_real_photos_get_the_imagenet_pipeline(real_images):
    recipe, caches = drafted(real_images / "odd-images/exif")
    assert step_names(recipe["splits"]["train"])[0] == "RandomResizedCrop"
    assert caches["train"][:].shape == torch.Size([3, 3, 224, 224])


def test_real_images_of_mixed_depth_get_their_cause(real_images):
    said = run("init", real_images / "odd-images/pngsuite").output
    deep = 0
    for path in (real_images / "odd-images/pngsuite").iterdir():
        with Image.open(path) as image:
            deep += image.mode.startswith("I")
    assert f"`on_error: skip` is set, as {deep} image" in said
    assert "would clip" in said


def test_help_lists_every_command_and_imports_nothing_heavy(request):
    command = [sys.executable, "-X", "importtime", "-m", "cachecomp", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=request.config.rootpath)
    assert all(f"  {name} " in done.stdout for name in ("init", "inspect", "preview", "bench"))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and not imported & {"torch", "numpy", "PIL", "yaml"}
