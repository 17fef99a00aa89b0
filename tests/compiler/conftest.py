import os

import pytest

from cachecomp.compiler import spot_check
from cachecomp.sources import files
from tests.support import make_folder


@pytest.fixture
def root(tmp_path):
    """An image folder of the test's own."""
    return make_folder(tmp_path / "images", 60)


@pytest.fixture
def decoded(monkeypatch):
    """A function that gives the names of the files decoded since it was last called."""
    monkeypatch.setattr(spot_check, "choose", lambda candidates: iter(()))  # It would decode a few more.
    names, call = set(), files.Decoder.__call__
    monkeypatch.setattr(
        files.Decoder,
        "__call__",
        lambda self, path, *more: names.add(os.path.basename(path)) or call(self, path, *more),
    )

    def since():
        found = sorted(names)
        names.clear()
        return found

    return since
