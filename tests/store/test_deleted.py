"""A deleted cache stays deleted, though a node has a local copy of it."""

import gc
import pickle

import pytest

import cachecomp
from cachecomp.store.push import Destination
from tests.support import samples

pytestmark = pytest.mark.usefixtures("no_flush")
OLD, NEW = list(range(20)), list(range(100, 120))


def shards_in(home):
    return [path for path in home.glob("copies/*/generations/*/sample/*") if path.suffix != ".json"]


def delete(files, url, what="all"):
    files.rm(url if what == "all" else f"{url}/manifest.json", recursive=True)


@pytest.mark.parametrize("what", ["all", "the manifest"])
def test_it_is_neither_served_nor_brought_back(place, node, made, what):
    url, options, files = place
    cachecomp.build(OLD, url, **options)
    home = node("reader")
    held = cachecomp.open(url)
    delete(files, url, what)
    with pytest.raises(cachecomp.CacheError, match="no cache"):
        pickle.loads(pickle.dumps(held))
    assert shards_in(home) and samples(held) == OLD
    del held
    gc.collect()
    with pytest.raises(cachecomp.CacheError, match="no cache"):
        cachecomp.open(url)
    assert shards_in(home) == []
    node("builder"), made()
    assert samples(cachecomp.build(OLD, url, **options)) == OLD
    assert made() == len(OLD)


def test_one_built_anew_elsewhere_replaces_the_copy(place, node):
    url, options, files = place
    held = cachecomp.build(OLD, url, **options)
    delete(files, url)
    node("other")
    cachecomp.build(NEW, url, **options)
    home = node("builder")
    with pytest.raises(cachecomp.CacheError, match="rebuilt"):
        pickle.loads(pickle.dumps(held))
    assert samples(cachecomp.open(url)) == NEW
    del held
    gc.collect()
    assert samples(cachecomp.open(url)) == NEW
    assert len(list(home.glob("copies/*/generations/*"))) == 1


@pytest.mark.parametrize("deleted", [False, True])
def test_a_first_upload_resumes_unless_it_was_deleted(place, made, monkeypatch, deleted):
    url, options, files = place
    with monkeypatch.context() as patch:
        patch.setattr(Destination, "_store_shards", lambda *args: 1 / 0)
        with pytest.raises(cachecomp.CacheError, match="it resumes"):
            cachecomp.build(OLD, url, **options)
    with pytest.raises(cachecomp.CacheError, match="no cache"):
        cachecomp.open(url)
    if deleted:
        delete(files, url)
    made()
    cachecomp.build(OLD, url, **options)
    assert made() == (len(OLD) if deleted else 0)
    assert samples(cachecomp.open(url)) == OLD
