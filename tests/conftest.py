import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# These libraries would look for a newer release.
os.environ |= {"NO_ALBUMENTATIONS_UPDATE": "1", "LIGHTLY_DID_VERSION_CHECK": "True"}
pytest.register_assert_rewrite("tests.support")
settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public files, for sentiment/ and tables/. Tests of images take `real_images`, which never skips."""
    folder = os.environ.get("CACHECOMP_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("CACHECOMP_TEST_DATA does not name a folder")
    return Path(folder).resolve()


@pytest.fixture(scope="session", params=["made", "public"] if os.environ.get("CACHECOMP_TEST_DATA") else ["made"])
def real_images(request, tmp_path_factory):
    """A folder with photographs in imagenet/ and unusual files in odd-images/. Not to be changed.

    A test runs on those that tests/sample_images.py makes, and again on those under CACHECOMP_TEST_DATA if it is set.
    """
    if request.param == "public":
        return request.getfixturevalue("real_data")
    from tests.sample_images import write_all

    return write_all(tmp_path_factory.mktemp("real_images"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """An image folder of 40 small JPEGs of unequal sizes. Not to be changed."""
    from tests.support import make_folder

    return make_folder(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="session")
def photo_cache(photos, tmp_path_factory):
    """The decoded `photos`, ready for any pipeline through `with_transform`."""
    from torchvision.datasets import ImageFolder

    import cachecomp

    return cachecomp.build(ImageFolder(photos), tmp_path_factory.mktemp("photo_cache"))


@pytest.fixture(scope="session")
def numbers(tmp_path_factory):
    """A dataset of (index, two floats) and its cache."""
    import torch

    import cachecomp

    dataset = torch.utils.data.TensorDataset(torch.arange(53), torch.arange(106.0).view(53, 2))
    return dataset, cachecomp.build(dataset, tmp_path_factory.mktemp("numbers"))


@pytest.fixture
def cifar(tmp_path, monkeypatch):
    """Makes torchvision's CIFAR10, over a few made-up images in its file format."""
    import pickle

    import numpy as np
    from torchvision import datasets

    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    (folder := tmp_path / "cifar-10-batches-py").mkdir()
    batch = {"data": np.random.default_rng(0).integers(0, 256, (30, 3072), np.uint8), "labels": [0, 1, 2] * 10}
    for name, _ in datasets.CIFAR10.train_list + datasets.CIFAR10.test_list:
        (folder / name).write_bytes(pickle.dumps(batch))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": ["a", "b", "c"]}))
    return lambda **options: datasets.CIFAR10(tmp_path, train=False, **options)
