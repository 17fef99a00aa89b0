import sys

import pytest
import yaml
from torchvision.datasets import ImageFolder

import cachecomp
from cachecomp.recipe.recipe import Recipe
from cachecomp.tools.plain import plain_dataset
from tests.support import make_folder, save_image

WORDS, DIGITS = ["ant", "bee", "cat"], ["0", "1", "2", "10"]
LABEL = {"type": "label", "column": "kind"}


@pytest.fixture
def split(tmp_path):
    """Writes a split with one sample of each class."""

    def split(kind, name, classes):
        if kind == "csv":
            (tmp_path / f"{name}.csv").write_text("size,kind\n" + "".join(f"big,{each}\n" for each in classes))
            return {"csv": f"{name}.csv"}
        for each in classes:
            save_image(tmp_path / name / each / "0.png", 0)
        if kind == "dataset":
            return {"dataset": "torchvision.datasets:ImageFolder", "args": {"root": str(tmp_path / name)}}
        return {"imagefolder": name}

    return split


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])

    def build(splits, fields=None, **top):
        if any("csv" in each for each in splits.values()):
            top["fields"] = fields or {"label": LABEL}
        (tmp_path / "r.yaml").write_text(yaml.safe_dump({"output": "out", "splits": splits, **top}, sort_keys=False))
        return cachecomp.build(tmp_path / "r.yaml", workers=1)

    return build


@pytest.mark.parametrize("classes", [WORDS, DIGITS])
@pytest.mark.parametrize("fit", ["imagefolder", "csv", "dataset"])
@pytest.mark.parametrize("other", ["imagefolder", "csv"])
def test_a_class_has_the_number_that_the_fit_split_gives_it(build, split, fit, other, classes):
    caches = build({"val": split(other, "val", classes[-1:]), "a": split(fit, "a", classes)}, fit_on="a")
    number = 10 if fit == "csv" and classes is DIGITS else 2
    assert caches["val"].targets == [number]
    assert caches["val"].class_to_idx == caches["a"].class_to_idx
    assert caches["val"].classes[number] == caches["a"].classes[number] == classes[-1]


@pytest.mark.parametrize(("fit", "other"), [("imagefolder", "csv"), ("csv", "imagefolder")])
def test_a_new_class_in_the_fit_split_renumbers_the_others(build, split, fit, other):
    val = split(other, "val", ["cat"])
    assert build({"val": val, "train": split(fit, "train", WORDS[1:])})["val"].targets == [1]
    assert build({"val": val, "train": split(fit, "train", WORDS)})["val"].targets == [2]


@pytest.mark.parametrize(("fit", "other"), [("imagefolder", "csv"), ("csv", "imagefolder")])
def test_folders_that_are_padded_to_sort_match_plain_integers(build, split, fit, other):
    names = {"imagefolder": ["00", "01", "02"], "csv": ["0", "1", "2"]}
    caches = build({"train": split(fit, "train", names[fit]), "val": split(other, "val", names[other][1:])})
    assert caches["val"].targets == [1, 2]


def test_integers_beside_named_folders_are_the_numbers(build, split):
    train = split("imagefolder", "train", WORDS)
    val = build({"train": train, "val": split("csv", "val", [2, 0])})["val"]
    assert (val.targets, val.classes) == ([2, 0], WORDS)
    with pytest.raises(cachecomp.CacheError, match="line 3, column 'kind': '3'"):
        build({"train": train, "val": split("csv", "val", [2, 3])})


def test_of_several_fields_the_one_about_the_folders_follows_them(build, split):
    fields = {"size": {"type": "label", "column": "size"}, "tags": {"type": "multilabel", "column": "kind"}}
    val = build({"train": split("imagefolder", "train", WORDS), "val": split("csv", "val", ["cat bee"])}, fields)["val"]
    assert (val[0]["size"], val[0]["tags"].tolist()) == (0, [0, 1, 1])


@pytest.mark.parametrize(("fit", "other"), [("imagefolder", "csv"), ("csv", "imagefolder"), ("csv", "dataset")])
def test_unrelated_classes_keep_their_own_numbers(build, split, fit, other):
    caches = build({"train": split(fit, "train", WORDS), "other": split(other, "other", ["oak", "yew"])})
    assert (caches["other"].classes, caches["other"].targets) == (["oak", "yew"], [0, 1])


@pytest.mark.parametrize(("fit", "other"), [("imagefolder", "csv"), ("csv", "imagefolder")])
@pytest.mark.parametrize("classes", [["Bee"], ["bee", "dog"]])
def test_a_class_that_the_fit_split_lacks_is_refused(build, split, fit, other, classes):
    with pytest.raises(cachecomp.CacheError, match=f"'{classes[-1]}'"):
        build({"train": split(fit, "train", WORDS), "val": split(other, "val", classes)})


def test_a_folder_follows_listed_classes(build, split):
    splits = {"train": split("csv", "train", WORDS), "val": split("imagefolder", "val", ["ant"])}
    assert build(splits, {"label": {**LABEL, "classes": WORDS[::-1]}})["val"].targets == [2]


@pytest.mark.parametrize("fit", ["imagefolder", "csv", "dataset"])
def test_a_dataset_that_numbers_otherwise_is_refused_before_any_work(build, split, tmp_path, fit):
    train = split(fit, "train", WORDS)
    with pytest.raises(cachecomp.CacheError, match=r"'bee' has the number 0 here.*'train' it has the number 1"):
        build({"train": train, "val": split("dataset", "val", WORDS[1:])})
    with pytest.raises(cachecomp.CacheError, match=r"'dog' has the number 1 here.*the number of 'bee'"):
        build({"train": train, "val": split("dataset", "dogs", ["ant", "dog"])})
    assert not (tmp_path / "out").exists()
    assert build({"train": train, "val": split("dataset", "fewer", WORDS[:2])})["val"].targets == [0, 1]


def test_listed_classes_must_agree_with_a_fit_folder(build, split):
    splits = {"train": split("imagefolder", "train", WORDS), "val": split("csv", "val", ["cat"])}
    with pytest.raises(cachecomp.CacheError, match=r"'cat' has the number 0 here.*number 2"):
        build(splits, {"label": {**LABEL, "classes": WORDS[::-1]}})
    assert build(splits, {"label": {**LABEL, "classes": WORDS}})["val"].targets == [2]


def test_a_part_of_a_folder_knows_its_places_in_the_whole(build, tmp_path):
    make_folder(tmp_path / "images", 12, WORDS)
    for number in range(4):
        val = build({"val": {"imagefolder": "images", "part": [0.5, 1]}})["val"]
        samples = ImageFolder(tmp_path / "images").samples
        assert [samples[index][0] for index in val.source_indices] == val.paths
        save_image(tmp_path / f"images/ant/new{number}.png", 0)


def test_a_table_keeps_its_rows_and_the_spelling_of_codes_in_the_recipe(tmp_path):
    (tmp_path / "t.csv").write_text("id,code\n0,79\n1,0117\n2,117\n3,12:30\n4,750\n5,250.10\n6,250.1\n")
    (tmp_path / "r.yaml").write_text("""
        output: out
        fields: {id: {type: number, column: id}, args: {type: category, column: code, missing: [0117]}}
        splits: {train: {csv: t.csv, where: {code: [0117, 12:30, 250.10]}}}
    """)
    cache = cachecomp.build(tmp_path / "r.yaml")["train"]
    assert cache[:]["id"].tolist() == cache.source_indices.tolist() == [1, 3, 5]
    assert cache[:]["args"].tolist() == [0, 1, 2]
    assert [sample["id"] for sample in plain_dataset(Recipe(tmp_path / "r.yaml"), "train", cache)] == [1, 3, 5]
