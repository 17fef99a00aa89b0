"""The manual's examples run, and its links lead somewhere."""

import builtins
import dis
import pkgutil
import re
import shlex
import shutil
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import cachecomp
from cachecomp.recipe.recipe import Recipe
from cachecomp.steps import registry
from tests.gpu.conftest import gpu, standin  # noqa: F401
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


def global_names(code):
    """The global names that compiled code reads, in its functions too."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= global_names(constant)
    return names


def run_example(code, train="cache/imagenet/train"):
    """Runs a block, and returns its variables. A name that is undefined fails it, even in a function never called."""
    names = {"cachecomp": cachecomp, "train": cachecomp.open(train), "dataset": [(torch.ones(2), 1)] * 99}
    compiled = compile(re.sub(r"seconds=\d+", "seconds=0.1", code), "<manual>", "exec")
    with mock.patch.dict(registry._SPECS):  # One example registers a step.
        exec(compiled, names)
    assert global_names(compiled) - names.keys() - vars(builtins).keys() == set()
    return names


def needs_gpu(block):
    return '"cuda"' in block.values[0]


@pytest.mark.parametrize("code", [block for block in blocks("python") if not needs_gpu(block)])
def test_python(inside, code):
    run_example(code)


@pytest.mark.parametrize("code", [block for block in blocks("python") if needs_gpu(block)])
def test_python_for_a_gpu(inside, code, gpu):  # noqa: F811
    steps = v2.Compose([v2.RandomResizedCrop(8), v2.PILToTensor()])  # Small, for Triton's interpreter.
    cachecomp.build(Subset(ImageFolder("data/train", steps), range(3)), "cache/small")
    batch = next(iter(run_example(code, "cache/small")["loader"]))
    assert all(gpu.cuda.holds(tensor) for tensor in batch)


def test_an_undefined_name_fails_an_example(inside):
    with pytest.raises(AssertionError, match="missing"):
        run_example("class Step:\n    def draw(self):\n        return missing")


def test_the_example_of_adding_a_step_checks_its_own_kernel(inside):
    (code,) = [block.values[0] for block in blocks("python") if "register_step" in block.values[0]]
    with pytest.raises(AssertionError):
        run_example(code.replace("side // shorter), self.filter)", "side // shorter), 'nearest')"))


def test_the_table_of_steps_in_kernels_is_the_registrys():
    rows = re.findall(r"^\| (fused|batched) \| (.*)", (ROOT / "docs/transforms.md").read_text(), re.M)
    listed = {
        name: treatment for treatment, names in rows for name in re.findall(r"\b[A-Z]\w+(?=,| and Random| \|)", names)
    }
    registered = {
        name: pkgutil.resolve_name(spec.batched).treatment
        for (_, name), spec in registry.registered_steps().items()
        if spec.batched and name != "Compose"
    }
    assert listed == registered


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
