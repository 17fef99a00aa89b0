"""Files that would take all memory are refused by name, under a cap of 3 GB."""

import os

from PIL import Image

from tests.support import make_folder, run_python

BUILD = """
    import resource, sys, cachecomp
    from PIL import Image
    from torchvision import transforms as T
    from torchvision.datasets import ImageFolder

    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30,) * 2)
    resize = T.Resize(256)
    for folder, loader, steps in [
        ("giant", {}, []),
        ("giant", {"loader": Image.open}, []),
        ("large", {}, []),
        ("sliver", {}, [resize, T.CenterCrop(224)]),
        ("sliver", {}, [resize, T.Grayscale()]),
        ("sliver", {}, [T.RandomHorizontalFlip(), resize]),
        ("sliver", {"loader": Image.open}, [resize]),
    ]:
        dataset = ImageFolder(folder, T.Compose(steps), **loader)
        try:
            cachecomp.build(dataset, f"cache-{folder}", workers=1)
        except cachecomp.CacheError as error:
            print(f"{folder}/a/odd" in str(error), len(cachecomp.build(dataset, f"cache-{folder}", on_error="skip")))
"""


def test_giant_files_and_slivers_are_named_or_skipped(tmp_path):
    for folder in ("giant", "large", "sliver"):
        make_folder(tmp_path / folder, 3, ["a"])
    for folder, size in (("giant", 20 << 30), ("large", 200 << 20)):
        (tmp_path / folder / "a/odd.jpg").touch()
        os.truncate(tmp_path / folder / "a/odd.jpg", size)
    Image.new("1", (2_000_000, 1)).save(tmp_path / "sliver/a/odd.png")
    assert run_python(BUILD, cwd=tmp_path).splitlines() == ["True 3"] * 7
