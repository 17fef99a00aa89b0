import os
import sys
import textwrap

import pytest
import torch
from PIL import Image
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import cachecomp
from tests.support import EVAL, assert_same, assert_serves, cli, make_folder, manifest_of, run_python, save_image

EVAL_STEPS = """[{Resize: {size: 20, interpolation: BILINEAR}}, {CenterCrop: 16}, ToTensor,
    {Normalize: {mean: [485e-3, 0.456, 0.406], std: [0.229, 0.224, 0.225]}}]""".replace("\n", "")


@pytest.fixture
def write(tmp_path, root, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])

    def write(text, name="recipe.yaml"):
        (tmp_path / name).write_text(textwrap.dedent(text).lstrip("\n").replace("EVAL", EVAL_STEPS))
        return tmp_path / name

    return write


def test_splits_share_one_label_map(write, root, tmp_path):
    make_folder(tmp_path / "val", 6, ["cat", "eel"])
    recipe = write("""
        output: out
        format: zarr
        splits:
          val: {imagefolder: val, transforms: &steps EVAL}
          train: {imagefolder: images, transforms: *steps}
    """)
    caches = cachecomp.build(recipe)
    assert_serves(caches["train"], ImageFolder(root, EVAL))
    assert_serves(cachecomp.open(tmp_path / "out/val"), ImageFolder(tmp_path / "val", EVAL, lambda label: label * 2))
    assert caches["val"].classes == ["cat", "dog", "eel"]
    save_image(tmp_path / "val/dogs/1.jpg", 0)
    with pytest.raises(cachecomp.CacheError, match=r"class 'dogs'.*Did you mean 'dog'"):
        cachecomp.build(recipe)


def test_hidden_things_are_left_out_and_counted(write, root):
    save_image(root / "cat/deeper/.visible.png", 0)
    clean = ImageFolder(root)
    save_image(root / ".ipynb_checkpoints/a.jpg", 1), save_image(root / "cat/.ipynb_checkpoints/a.jpg", 1)
    (root / "dog/._00001.jpg").write_bytes(b"\0\5\26\7")
    result = cli("build", write("{output: out, splits: {train: {imagefolder: images}}}"))
    assert "2 hidden folder" in result.output
    assert "1 hidden '._' file" in result.output
    assert_serves(cachecomp.open(root.parent / "out/train"), clean, None)


def test_parts_are_disjoint_complete_and_stable(write, root):
    recipe = write("""
        output: out
        splits:
          train: {imagefolder: images, part: [0, 0.7]}
          val: {imagefolder: images, part: [0.7, 1]}
          other: {imagefolder: images, part: [0.7, 1], seed: 1}
    """)
    before = {name: set(cache.paths) for name, cache in cachecomp.build(recipe).items()}
    assert sorted([*before["train"], *before["val"]]) == [path for path, _ in ImageFolder(root).samples]
    assert 10 < len(before["val"]) < 26
    assert before["val"] != before["other"]
    make_folder(root, 9, ["ant"])
    assert all(before[name] <= set(cache.paths) for name, cache in cachecomp.build(recipe).items())


def test_unlabelled_images_keep_their_order_and_paths(write, root):
    recipe = write(
        "{output: out, splits: {test: {images: images/dog, transforms: EVAL}, "
        "rest: {imagefolder: images, omit: [label]}}}"
    )
    caches, paths = cachecomp.build(recipe), sorted(map(str, (root / "dog").iterdir()))
    assert (caches["test"].paths, caches["test"].targets, len(caches["rest"])) == (paths, None, 60)
    assert_serves(caches["test"], [EVAL(Image.open(path)) for path in paths])


def test_nested_steps_and_ones_own(write, root):
    write(
        """
        import torch
        class Turn:
            def __init__(self, angle): self.angle = angle
            def __call__(self, image): return image.rotate(self.angle)
        def scale(image, by=1): return image * by
        def pairs(count): return [(torch.full((3, 4, 4), n, dtype=torch.uint8), n) for n in range(count)]
        """,
        "recipe_code.py",
    )
    recipe = write("""
        output: out
        splits:
          train:
            imagefolder: images
            transforms:
              - recipe_code:Turn: {angle: 90, cached: true}
              - RandomApply: {p: 1, transforms: [{CenterCrop: [8, 9]}, [Grayscale]]}
              - ToImage:
              - ToDtype: {dtype: float32}
              - ToPureTensor: {}
              - recipe_code:scale: {by: 2}
          2020: {dataset: "recipe_code:pairs", args: {count: 5}, transforms: [{CenterCrop: 2}]}
    """)
    caches = cachecomp.build(recipe)
    steps = [lambda image: image.rotate(90), T.CenterCrop((8, 9)), T.Grayscale(), T.PILToTensor(), lambda x: x * 2.0]
    assert_serves(caches["train"], ImageFolder(root, T.Compose(steps)))
    assert [step["name"] for step in manifest_of(caches["train"].path)["pipelines"][0]["cached"]] == ["Turn"]
    assert_same(caches["2020"][4], (torch.full((3, 2, 2), 4, dtype=torch.uint8), 4))


TABLE = """
    output: out
    fields:
      photo: {type: image, column: id, root: images/cat, suffix: .jpg}
      tiny: {type: image, columns: "p*", shape: [2, 2]}
      size: {type: number, column: no, standardize: true}
      note: {type: text, column: note}
      kind: {type: label, column: kind}
    splits:
      train: {csv: t.csv, on_error: skip, transforms: [{Resize: [4, 4]}, ToTensor]}
      test: {csv: t.csv, where: {kind: b}, omit: [kind], sample: [note, size, kind]}
"""


def test_a_table_with_images(write, root, decoded):
    write("id,p0,p1,p2,p3,no,note,kind\n00000,1,2,3,4,1,NA,b\n00003,0,0,0,0,2,x,a\n00006,9,9,9,255,3,007,a\n", "t.csv")
    (root / "cat/00003.jpg").write_text("broken")
    caches, steps = cachecomp.build(write(TABLE)), T.Compose([T.Resize((4, 4)), T.ToTensor()])
    train = caches["train"]
    assert (train.classes, train.targets, train.source_indices.tolist()) == (["a", "b"], [1, 0], [0, 2])
    (batch,) = cachecomp.DataLoader(train, 2)
    assert (list(batch), batch["note"]) == (["photo", "tiny", "size", "note", "kind"], ["NA", "007"])
    assert_same(batch["photo"][1], steps(Image.open(root / "cat/00006.jpg")))
    assert_same(batch["tiny"][0], steps(Image.frombytes("L", (2, 2), bytes([1, 2, 3, 4]))))
    assert_same(caches["test"][0], ("NA", batch["size"][0]))
    assert train.fitted["size"] == caches["test"].fitted["size"]
    decoded()
    (root.parent / "t.csv").write_text((root.parent / "t.csv").read_text().replace("007,a", "007,c"))
    assert (cachecomp.build(write(TABLE))["train"].targets, decoded()) == ([1, 2], [])
    (root / "cat/00006.jpg").unlink()
    with pytest.raises(cachecomp.CacheError, match=r"00006\.jpg, listed at .*t\.csv, line 4"):
        cachecomp.build(write(TABLE))


GOOD = """
output: out
splits:
  first:
    imagefolder: images
  train:
    imagefolder: images
    transforms:
      - Resize: {size: 20, interpolation: bilinear}
      - ToTensor
"""


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("output:", "outptu:", r"line 1 \(outptu\).*Did you mean 'output'"),
        ("output: out\n", "", "lacks the key `output`"),
        ("output: out", "output: out\nformat: zar", r"line 2.*Did you mean 'zarr'"),
        ("transforms:", "transform:", r"line 7 \(splits.train.transform\).*'transforms'"),
        ("Resize", "Resiz", r"line 8.*Did you mean 'Resize'"),
        ("{size:", "{sise:", r"line 8.*no argument 'sise'.*'size'"),
        ("size: 20, ", "", r"line 8.*'size'"),
        ("20", "(20, 20)", "square brackets"),
        ("20", "big", r"line 8.*Resize"),
        ("bilinear", "bilnear", r"line 8.*Did you mean 'bilinear'"),
        ("- ToTensor", "- ToTensor:\n        size: 3", r"line 9.*Indent"),
        ("- ToTensor", "- absent.module:Step", r"line 9.*cannot import"),
        ("- ToTensor", "- json:Loads", r"line 9.*Did you mean 'loads'"),
        ("- ToTensor", "- !!python/object/apply:os.getcwd []", "line 9"),
        ("  first:", "  train:", r"line 5.*twice"),
        ("  first:", "  ../up:", r"line 3.*folder"),
        ("    transforms:", "\ttransforms:", r"line 7.*tabs"),
        ("images\n    transforms", "imgaes\n    transforms", r"no folder .*imgaes.*Did you mean 'images'"),
        ("images\n    transforms", "images/cat\n    transforms", "use `images:`"),
        ("    transforms:", "    csv: a.csv\n    transforms:", "exactly one of"),
        ("    transforms:", "    where: {a: 1}\n    transforms:", "does not go with `imagefolder`"),
        ("    transforms:", "    max_short_side: -1\n    transforms:", r"line 7.*>= 1"),
        ("    transforms:", "    on_error: skipp\n    transforms:", "Did you mean 'skip'"),
        (GOOD, "", "expected keys"),
        (GOOD, "a: &a [*a]", "alias"),
    ],
)
def test_mistakes_fail_before_any_work_with_place_and_remedy(write, tmp_path, right, wrong, message):
    with pytest.raises(cachecomp.CacheError, match=message):
        cachecomp.build(write(GOOD.replace(right, wrong)))
    assert not (tmp_path / "out").exists()


def test_a_step_that_cannot_run_is_found_before_the_build(write, tmp_path):
    recipe = write(
        "{output: out, splits: {a: {imagefolder: images, "
        "transforms: [RandomInvert, {Normalize: {mean: [0], std: [1]}}]}}}"
    )
    with pytest.raises(cachecomp.CacheError, match=r"Normalize fails on .*after ToTensor"):
        cachecomp.build(recipe)
    assert not (tmp_path / "out/a/manifest.json").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_as_windows_saves_it(write, encoding):
    (recipe := write("")).write_text(GOOD, encoding, newline="\r\n")
    assert list(cachecomp.build(recipe)) == ["first", "train"]


def test_plan_tells_what_a_build_would_do_and_writes_nothing(write, root, tmp_path):
    recipe = write(GOOD)

    def plan():
        before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
        result = cli("plan", recipe)
        assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
        return result.output

    assert all(words in plan() for words in ("Resize(20)", "3x?x?", "on disk", "decode 60 files; about"))
    assert cli("build", recipe).exit_code == 0
    assert plan().count("up to date") == 2
    save_image(root / "dog/new.jpg", 99)
    assert "decode 1 file, keep 60" in plan()


def test_the_command_fails_with_a_short_message(tmp_path):
    result = cli("build", tmp_path / "absent.yaml")
    assert (result.exit_code, result.output.count("\n")) == (1, 1)
    assert "absent.yaml: No such file" in result.output


def test_help_imports_nothing_heavy():
    code = "import sys, cachecomp.cli; print(*{'torch', 'numpy', 'numba', 'yaml'} & set(sys.modules))"
    assert run_python(code).split() == []


def test_file_names_need_not_be_utf8_but_class_names_do(write, root):
    save_image(root / os.fsdecode(b"cat/caf\xe9.jpg"), 0)
    recipe = write("{output: out, splits: {train: {imagefolder: images}}}")
    assert cachecomp.build(recipe)["train"].paths == [path for path, _ in ImageFolder(root).samples]
    (root / "dog").rename(root / os.fsdecode(b"d\xf6g"))
    with pytest.raises(cachecomp.CacheError, match="not valid UTF-8"):
        cachecomp.build(recipe)
