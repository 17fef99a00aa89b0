import dataclasses
import json
import shutil
import subprocess
import sys
import threading

import pytest
import torch

from cachecomp import tuning
from cachecomp.errors import CacheError
from cachecomp.sources.table import table as table_module
from cachecomp.sources.table.reader import CsvReader
from cachecomp.store.leaf import Leaf

PLAIN = {"x": {"type": "number", "column": "a"}}
LEARNING = {"x": {"type": "number", "column": "a", "standardize": True}, "y": {"type": "label", "column": "b"}}
PHOTO = {"photo": {"type": "image", "column": "b", "root": "photos", "suffix": ".jpg"}}
TRAIN = {"csv": "train.csv"}


@pytest.fixture
def passes(monkeypatch):
    """The name of the file for each pass over one."""
    names, cells = [], CsvReader.cells
    monkeypatch.setattr(CsvReader, "cells", lambda self, *a, **k: names.append(self.file.name) or cells(self, *a, **k))
    monkeypatch.setattr(table_module, "_fits", {})
    return names


def changed(before, after):
    return {name for name in before | after if before.get(name) != after.get(name)}


def test_identity_names_what_changed(tables, passes):
    tables.write("a,b\n1,x\n")
    tables.write("a,b\n1,x\n", "train.csv")
    plain, learning = (tables.open(fields, fit_on=TRAIN).identity() for fields in (PLAIN, LEARNING))
    assert changed(plain, tables.open(PLAIN, part=[0, 0.5]).identity()) == {"table_options"}
    assert changed(plain, tables.open({"z": PLAIN["x"]}).identity()) == {"table_fields"}
    tables.write("a,b\n2,x\n", "train.csv")
    assert not changed(plain, tables.open(PLAIN, fit_on=TRAIN).identity())
    assert changed(learning, tables.open(LEARNING, fit_on=TRAIN).identity()) == {"fit_split"}
    tables.write("a,b\n2,x\n")
    assert changed(plain, tables.open(PLAIN).identity()) == {"table_file"}
    assert not passes


def test_identity_follows_the_columns_that_a_pattern_takes(tables):
    star = {"x": {"type": "number", "columns": "*"}}
    tables.write("a,b\n1,2\n")
    tables.write("a,b\n1,2\n", "train.csv")
    borrowed, own = tables.open(star, fit_on=TRAIN).identity(), tables.open(star).identity()
    tables.write("b,a\n1,2\n", "train.csv")
    assert changed(borrowed, tables.open(star, fit_on=TRAIN).identity())
    with_omitted = [star | {"y": {"type": "label", "column": name}} for name in "ab"]
    identities = [own, *(tables.open(fields, omit=["y"]).identity() for fields in with_omitted)]
    assert len({identity["table_fields"] for identity in identities}) == 3


def test_identity_survives_a_move(tables, tmp_path_factory):
    tables.write("a,b\n1,x\n")
    moved = dataclasses.replace(tables, folder=shutil.copytree(tables.folder, tmp_path_factory.mktemp("to") / "new"))
    assert moved.open(LEARNING | PHOTO).identity() == tables.open(LEARNING | PHOTO).identity()


def test_a_plain_table_is_parsed_once_and_splits_share_one_fit(tables, passes):
    tables.write("a,b\n1,x\n")
    tables.write("a,b\n1,x\n3,y\n", "train.csv")
    table = tables.open(PLAIN)
    table.identity(), table.estimate(), table.fitted(), table.image_paths(), list(table.blocks())
    assert passes == ["t.csv"]
    tables.rows(LEARNING, **TRAIN)
    assert tables.rows(LEARNING, fit_on=TRAIN)["x"].tolist() == [-1]
    assert passes[1:] == ["train.csv", "train.csv", "t.csv"]
    tables.write("a,b\n0,x\n2,y\n", "train.csv")
    assert tables.rows(LEARNING, fit_on=TRAIN)["x"].tolist() == [0]


def test_a_file_that_changes_during_a_build_is_refused(tables):
    tables.write("a,b\n1,x\n")
    table = tables.open(PLAIN)
    table.identity()
    tables.write("a,b\n1,x\n2,y\n")
    with pytest.raises(CacheError, match="changed while it was being read"):
        list(table.blocks())


def test_omitted_fields_need_no_column(tables):
    tables.write("a,b\n1,x\n3,y\n", "train.csv")
    tables.write("a\n2\n")
    table = tables.open(LEARNING, fit_on=TRAIN, omit=["y"])
    assert table.leaves() == {"x": Leaf("tensor", "float32")}
    assert json.loads(json.dumps(table.fitted())) == {"x": {"columns": ["a"], "mean": [2], "std": [1]}}
    with pytest.raises(CacheError, match="`omit` names 'yy'"):
        tables.open(LEARNING, omit=["yy"]).leaves()
    with pytest.raises(CacheError, match="'y' is fitted on a split that lacks it"):
        tables.open(LEARNING, fit_on={"omit": ["y"]}, **TRAIN).fitted()


def test_image_paths_are_absolute_and_placed(tables):
    tables.write("a,b\n1,007\n\n2,other\n1, sub\\x.JPG\n1,/abs/y\n")
    table = tables.open(PLAIN | PHOTO, where={"a": 1})
    photos = tables.folder / "photos"
    assert table.image_paths() == {"photo": [f"{photos}/007.jpg", f"{photos}/sub/x.JPG", "/abs/y.jpg"]}
    assert table.place(1) == tables.open(PLAIN, where={"a": 1}).place(1) == "t.csv, line 5"
    assert [list(blocks) for blocks in table.blocks()] == [["x"]]
    tables.write("a,b\n1,\n")
    with pytest.raises(CacheError, match="line 2, column 'b': the empty cell names no image"):
        tables.open(PHOTO).image_paths()


def test_the_estimate_is_near_without_a_pass(tables, passes):
    tables.write("a,b\n" + "0.123456,some text of 21 bytes\n" * 100_000)
    fields = PLAIN | {"text": {"type": "text", "column": "b"}}
    assert tables.open(fields, part=[0, 0.5]).estimate() == pytest.approx((50_000, 50_000 * 25), rel=0.05)
    assert not passes


def test_blocks_stay_small_when_rows_grow_large(tables, monkeypatch):
    monkeypatch.setattr(tuning, "TABLE_BLOCK_BYTES", 4000)
    tables.write("a,b\n" + "".join(f"{i},{i}\n" for i in range(100)))
    blocks = list(tables.open({"tags": {"type": "multilabel", "column": "a"}}).blocks())
    assert [block["tags"].data.nbytes for block in blocks] == [4000] * 10
    assert [code for block in blocks for code in block["tags"].data.argmax(axis=1)] == list(range(100))


def test_an_abandoned_pass_leaves_no_thread(tables, small_chunks):
    tables.write("a,b\n" + "1,2\n" * 200)
    blocks = tables.open(PLAIN).blocks()
    next(blocks)
    blocks.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("cachecomp-csv")]


def test_importing_needs_no_heavy_library():
    code = "import sys, cachecomp.sources.table; print(*{'pyarrow', 'tokenizers', 'pandas'} & set(sys.modules))"
    assert not subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip()


def test_a_process_that_has_read_a_table_can_fork_workers_that_read_one(tables):
    tables.write("a,b\n1,x\n3,y\n")

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield tables.rows(PLAIN)["x"].tolist()

    assert list(Rows()) == [[1, 3]]
    loader = torch.utils.data.DataLoader(Rows(), None, num_workers=1, multiprocessing_context="fork", timeout=60)
    assert list(loader) == [[1, 3]]
