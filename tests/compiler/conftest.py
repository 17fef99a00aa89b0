import importlib
import os

import pytest

from tests.support import make_folder


@pytest.fixture
def root(tmp_path):
    """An image folder of the test's own."""
    return make_folder(tmp_path / "images", 60)


@pytest.fixture
def executed(monkeypatch):
    """The plan and the result of each build that wrote shards, wherever its tasks ran."""
    module, calls = importlib.import_module("cachecomp.compiler.build"), []

    def execute(plan, say, original=module.execute):
        calls.append((plan, original(plan, say)))
        return calls[-1][1]

    monkeypatch.setattr(module, "execute", execute)
    return calls


@pytest.fixture
def decoded(executed):
    """A function that gives the names of the files whose rows were made since it was last called."""

    def since():
        paths = [
            plan.snapshot.source.indexed[name].items[row]
            for plan, result in executed
            for name, field in result.indexed.items()
            for row in field.made
        ]
        executed.clear()
        return sorted({os.path.basename(path) for path in paths})

    return since
