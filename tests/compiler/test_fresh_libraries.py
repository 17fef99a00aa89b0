"""Libraries' datasets are up to date in a new process, and each change rebuilds exactly those that it concerns."""

import os
from pathlib import Path

import pytest
from torchvision import transforms as T

import cachecomp
from cachecomp import tuning
from cachecomp.compiler import spot_check
from cachecomp.sources.datasets.identity import identity_of
from tests.compiler.library_datasets import CHANGES, DATASETS, hugging_face, write_files
from tests.support import manifest_of, run_python

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(spot_check, "choose", lambda candidates: iter(()))
    write_files()


def rebuilt(datasets):
    """Build each, and return the names of those that were not up to date."""
    found = set()
    for name, dataset in datasets.items():
        before = manifest_of(Path("cache", name))["generation"]
        if manifest_of(cachecomp.build(dataset, f"cache/{name}").path)["generation"] != before:
            found.add(name)
    return found


def test_a_second_run_is_free_and_each_change_is_noticed():
    code = """
        import cachecomp
        from tests.compiler.library_datasets import DATASETS
        for name, (make, _) in DATASETS.items():
            cachecomp.build(make(), f"cache/{name}")
    """
    run_python(code, env=os.environ | {"PYTHONHASHSEED": "random", "PYTHONPATH": str(Path(__file__).parents[2])})
    datasets = {name: make() for name, (make, _) in DATASETS.items()}
    assert rebuilt(datasets) == set()
    for dataset in datasets.values():
        next(iter(dataset))
    assert rebuilt(datasets) == set()
    # No dataset depends on two changes of one round.
    for changes in ({"a photo", "a trimap", "an object", "a mask"}, {"a food", "a breed", "a box", "a label"}):
        for change in changes:
            CHANGES[change]()
        expected = {name for name, (_, concerns) in DATASETS.items() if concerns & changes}
        assert rebuilt({name: make() for name, (make, _) in DATASETS.items()}) == expected


def test_a_live_transform_of_a_hugging_face_dataset_redoes_no_row(executed):
    for size in (8, 9):
        assert cachecomp.build(hugging_face(T.RandomCrop(size)), "cache")[0]["image"].size == (size, size)
    assert [len(result.indexed[""].made) for _, result in executed] == [11, 0]


def test_a_large_hugging_face_table_goes_by_its_files(monkeypatch):
    import datasets

    monkeypatch.setattr(tuning, "HASHED_MAP_BYTES", 0)
    for first in (1, 2):
        datasets.Dataset.from_dict({"x": [first, 5], "y": [3, 4]}).save_to_disk("table")
        table = datasets.load_from_disk("table")
        assert cachecomp.build(table, "cache")[0]["x"] == first
    views = [table, table.select([1, 0]), table.select([1]), table.remove_columns("y"), table.with_format("torch")]
    assert len({identity_of(view, None).digests["dataset"] for view in [*views, table.select([1, 0])]}) == len(views)
