"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import cachecomp
from cachecomp.recipe.recipe import Recipe
from cachecomp.steps.batched import BatchedTransform
from tests.support import cli, make_folder

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    found = [(page, code) for page in PAGES for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]
    return [pytest.param(code, id=f"{page.stem}-{number}") for number, (page, code) in enumerate(found)]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """What the examples take for granted."""
    folder = tmp_path_factory.mktemp("manual")
    for name in ("train", "val", "pets", "imagenet/train", "imagenet/val"):
        make_folder(folder / "data" / name, 12)
    (folder / "sales.csv").write_text("spent,churned\n" + "".join(f"{n}.5,{n % 2}\n" for n in range(40)))
    rows = [f"cat/0000{n % 4 * 3}.jpg,{n},1.5,b,red,fine,a b,{'xy'[n % 2]}\n" for n in range(40)]
    for name in ("train.csv", "test.csv"):
        (folder / name).write_text("file,age,price,brand,colour,review,tags,species\n" + "".join(rows))
    (folder / "photos").symlink_to(folder / "data/train")
    cachecomp.build(shutil.copy(ROOT / "examples/imagenet.yaml", folder))
    return folder


@pytest.fixture
def inside(project, monkeypatch):
    monkeypatch.chdir(project)
    assert cli("init", "data/pets", "--force").exit_code == 0
    return project


@pytest.mark.parametrize("code", blocks("python"))
def test_python(inside, code, monkeypatch):
    if "cuda" in code and not torch.cuda.is_available():
        code = code.replace('"cuda"', '"cpu"')
    train = cachecomp.open("cache/imagenet/train")
    names = {
        "cachecomp": cachecomp,
        "train": train,
        "dataset": [(torch.ones(2), 1)] * 99,
        "BatchedTransform": BatchedTransform,
    }
    exec(re.sub(r"seconds=\d+", "seconds=0.1", code), names)


@pytest.mark.parametrize("text", blocks("yaml"))
def test_recipes(inside, text):
    (inside / "page.yaml").write_text(text.replace("output: cache/", "output: pages/"))
    caches = cachecomp.build("page.yaml")
    assert list(caches) == list(Recipe("page.yaml").splits)
    assert all(len(list(cachecomp.DataLoader(cache, None))) == len(cache) for cache in caches.values())


@pytest.mark.parametrize("script", [each for each in blocks("sh") if each.values[0].startswith("cachecomp")])
def test_commands(inside, script):
    assert cli("build", "pets.yaml").exit_code == 0
    for line in script.splitlines():
        words = shlex.split(line.partition("|")[0], comments=True)[1:]
        result = cli(*words, *["--force"] * (words[0] == "init"))
        assert result.exit_code == 0, result.output


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor
