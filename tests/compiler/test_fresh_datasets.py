"""A dataset of one's own is up to date while nothing changes, and rebuilt when anything does."""

import collections
import contextlib
import ctypes
import functools
import glob
import json
import linecache
import logging
import os
import re
import shutil
import socketserver
import sqlite3
import subprocess
import tarfile
import threading
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path
from socket import create_connection
from types import SimpleNamespace

import cv2
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from cv2 import imread
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils import data
from torchvision import io
from torchvision import transforms as T

import cachecomp
from cachecomp import tuning
from cachecomp.compiler import dependencies, spot_check
from cachecomp.sources.datasets.identity import identity_of
from cachecomp.sources.identity.object_graph import Part
from tests.support import assert_same, manifest_of, samples

ROWS = 20


@pytest.fixture(autouse=True)
def _alone(tmp_path, monkeypatch):
    """In a folder of its own, and without the spot check, so that each change has to be noticed by itself."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(spot_check, "choose", lambda candidates: iter(()))
    Path("data").mkdir()


class Made(data.Dataset):
    def __init__(self, load, **attributes):
        self.load = load
        vars(self).update(attributes)

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return self.load(self, index)


def build(dataset, output="cache", **options):
    """Build, compare with the dataset, and return the name of the generation."""
    cache = cachecomp.build(dataset, output, **options)
    assert_same(samples(cache), list(dataset) if isinstance(dataset, data.IterableDataset) else samples(dataset))
    return manifest_of(Path(output))["generation"]


def assert_noticed(make, change, **options):
    first = build(dataset := make(), **options)
    assert build(dataset, **options) == first == build(make(), **options)
    change()
    second = build(make(), **options)
    assert first != second == build(make(), **options)


def digest(value, taken_out=()):
    return identity_of(Made(None, value=value), None, taken_out).digests["dataset"]


@dataclass
class Record:
    label: int


class Slotted:
    __slots__ = ("label",)

    def __init__(self, label):
        self.label = label


HOLDERS = {
    "a list": list,
    "Paths": lambda labels: [(Path(str(label)), 0) for label in labels],
    "dicts with sets": lambda labels: [{"tags": {str(label), "b"}} for label in labels],
    "a dict": lambda labels: dict(enumerate(labels)),
    "a defaultdict": lambda labels: collections.defaultdict(list, {n: [label] for n, label in enumerate(labels)}),
    "numpy's numbers": lambda labels: list(np.array(labels)),
    "arrays": lambda labels: [np.full(2, label) for label in labels],
    "objects in an array": lambda labels: np.array(labels, object),
    "windows": lambda labels: torch.tensor(labels).unfold(0, 5, 1),
    "numpy's windows": lambda labels: np.lib.stride_tricks.sliding_window_view(np.array(labels), 5),
    "a sparse tensor": lambda labels: torch.tensor(labels).to_sparse(),
    "records": lambda labels: [*map(Record, labels), *map(Slotted, [0] * 20)],
    "slots": lambda labels: list(map(Slotted, labels)),
    "a namespace": lambda labels: SimpleNamespace(inner=SimpleNamespace(labels=labels)),
    "a pattern": lambda labels: re.compile(str(labels)),
    "a closure": lambda labels: lambda n: labels[n],
    "a partial": lambda labels: functools.partial(max, labels),
    "a frame": lambda labels: pd.DataFrame({"y": labels}),
    "a column of text": lambda labels: pd.DataFrame({"y": [str(label) for label in labels]}),
    "a column of lists": lambda labels: pd.DataFrame({"y": [[label] for label in labels]}),
    "categories": lambda labels: pd.Series(labels, dtype="category"),
    "nullable numbers": lambda labels: pd.Series([*labels, None], dtype="Int64"),
    "an index": lambda labels: pd.Series(0, labels),
    "an Arrow table": lambda labels: pa.table({"y": labels}),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_one_label_in_any_attribute(holder):
    labels = [n % 7 for n in range(50)]
    other = [*labels[:33], 6, *labels[34:]]
    assert digest(HOLDERS[holder](labels)) == digest(HOLDERS[holder](list(labels))) != digest(HOLDERS[holder](other))


PLAIN = st.recursive(
    st.sampled_from([None, 0, 1, True, 1.0, "", "1", b"1", Path("1"), np.int8(1), np.uint8(1)]),
    lambda inner: st.lists(inner, max_size=2) | st.tuples(inner) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=3,
)


@given(PLAIN, PLAIN)
def test_long_lists_are_equal_only_if_their_values_and_types_are(one, other):
    assert (digest([0] * 30 + [one]) == digest([0] * 30 + [other])) == (repr(one) == repr(other))


def test_a_long_list_that_holds_itself():
    one, other = [0] * 30, [0] * 29 + [1]
    one.append(one), other.append(other)
    assert digest(one) != digest(other)


CELL = """
import torch
SCALE = 2
def helper(x): return x + 3
class Base(torch.utils.data.Dataset):
    shift = 4
    def __len__(self): return 20
    def load_plain(self, i): return i * 5
class Data(Base):
    def __init__(self): self.rows, self.kind = list(range(6, 26)), "plain"
    @property
    def gain(self): return 7
    @staticmethod
    def bias(by=8): return by
    def __getitem__(self, i):
        plain = getattr(self, "load_" + self.kind)(i)
        return helper(self.rows[i]) * SCALE + self.shift + plain + self.gain + self.bias() + (9 if i == 13 else 0)
"""


@pytest.mark.parametrize("version", [None, 1])
def test_each_line_of_a_notebook_cell(version):
    def run(cell):
        exec(cell, scope := {"__name__": "__main__"})
        return build(scope["Data"](), version=version)

    first = run(CELL)
    assert run(f"# A comment.\n{CELL}") == first
    cell, generations = CELL, {first}
    for number in "23456789":
        cell = re.sub(rf"\b{number}\b", "1", cell)
        generations.add(run(cell))
    assert len(generations) == 9


@pytest.mark.parametrize("scope", [{}, {"__name__": "datasets.own"}], ids=["no module", "a library's name"])
def test_code_of_ones_own_that_looks_like_a_librarys(scope):
    def run(cell):
        exec(cell, namespace := dict(scope))
        return digest(namespace["Data"]())

    assert run(CELL) == run(CELL) != run(CELL.replace("== 13", "== 14"))


def test_one_of_very_many_records():
    records = [Record(n) for n in range(1500)]
    before, records[1400].label = digest(records), 0
    assert digest(records) != before


def test_what_is_taken_out_decides_nothing_wherever_it_is_held():
    def held(transform):
        return digest([{"train": transform}, lambda x: transform(x), [(0, transform)] * 30], [transform])

    assert held(T.RandomCrop(3)) == held(T.RandomRotation(4))


def test_an_edit_to_a_live_transform_or_to_a_method_that_plots_redoes_no_row(executed):
    cell = """
import torch
from torchvision import transforms as T
model = torch.nn.Linear(2, 2)
class Data(torch.utils.data.Dataset):
    def __init__(self): self.transform = T.Compose([T.RandomCrop(3)])
    def __len__(self): return 20
    def __getitem__(self, i): return self.transform(torch.full((1, 8, 8), i, dtype=torch.uint8))
    def show(self): return model(self[0])
"""
    for size in (3, 4):
        exec(cell.replace("(3)", f"({size})"), scope := {"__name__": "__main__"})
        assert cachecomp.build(scope["Data"](), "cache")[0].shape == (1, size, size)
    assert [len(result.indexed[""].made) for _, result in executed] == [20, 0]


def test_a_part_of_an_object_counts_with_what_it_names():
    def part(*edit):
        exec(CELL.replace(*edit), scope := {"__name__": "__main__"})
        return identity_of(Part(scope["Data"](), ["gain", "rows"]), None).digests

    assert part("", "") == part("== 13", "== 14") == part("shift = 4", "shift = 5")
    assert part("", "") != part("return 7", "return 8") != part("range(6", "range(7") != part("", "")


def write_png(path, value):
    Image.new("L", (2, 2), value).save(path)


def write_h5(path, value):
    with h5py.File(path, "w") as file:
        file["x"] = [value]


def with_libc(path):
    libc, buffer = ctypes.CDLL(None), ctypes.create_string_buffer(1)
    descriptor = libc.open(os.fsencode(path), os.O_RDONLY)
    libc.read(descriptor, buffer, 1), libc.close(descriptor)
    return buffer.raw


def with_h5py(path):
    with h5py.File(path) as file:
        return file["x"][0]


def with_a_late_import(path):
    from cv2 import imread

    return imread(path)


def write_byte(path, value):
    Path(path).write_bytes(bytes([value]))


def write_parquet(path, value):
    pq.write_table(pa.table({"x": [value]}), path)


READERS = {
    "open": (".txt", write_byte, lambda path: Path(path).read_bytes()),
    "linecache": (".txt", write_byte, lambda path: linecache.checkcache(path) or linecache.getline(path, 1)),
    "Pillow": (".png", write_png, lambda path: np.array(Image.open(path))),
    "OpenCV": (".png", write_png, lambda path: cv2.imread(path)),
    "from cv2 import": (".png", write_png, lambda path: imread(path)),
    "a late import": (".png", write_png, with_a_late_import),
    "torchvision.io": (".png", write_png, io.decode_image),
    "h5py": (".h5", write_h5, with_h5py),
    "a map": (".npy", lambda path, value: np.save(path, [value]), lambda path: np.load(path, mmap_mode="r")[0]),
    "fromfile": (".bin", write_byte, lambda path: np.fromfile(path, np.uint8)),
    "from_file": (".bin", write_byte, lambda path: torch.from_file(path, size=1, dtype=torch.uint8).clone()),
    "torch.load": (".pt", lambda path, value: torch.save(value, path), lambda path: torch.load(path, mmap=True)),
    "pyarrow": (".parquet", write_parquet, lambda path: pq.read_table(path)["x"][0].as_py()),
    "C": (".txt", write_byte, with_libc),
}


@pytest.mark.parametrize("reader", READERS)
def test_one_file_of_any_reader_and_not_what_is_written_beside_it(reader):
    ending, write, read = READERS[reader]
    for n in range(ROWS):
        write(f"data/{n}{ending}", n)

    def make():
        return Made(lambda self, n: read(f"{self.root}/{n}{ending}"), root="data")

    assert_noticed(make, lambda: write(f"data/13{ending}", 99), output="data/cache/train")
    before = build(make(), "data/cache/train")
    Path("data/logs").mkdir()
    for name in ("train.log", "last.ckpt", "metrics.csv", "logs/sample.jpg", f"7{ending}"):
        Path("data", name).touch()
    assert build(make(), "data/cache/train") == before


NAMES = {
    "Paths": lambda: Made(lambda self, n: with_libc(self.paths[n]), paths=[Path(f"data/{n}.wav") for n in range(ROWS)]),
    "a column under the working folder": lambda: Made(
        lambda self, n: with_libc(os.path.join(self.root, self.frame.path[n])),
        root=".",
        frame=pd.DataFrame({"path": [f"data/{n}.wav" for n in range(ROWS)]}),
    ),
    "a constant": lambda: Made(lambda self, n: with_libc(f"data/{n}.wav")),
    "a template": lambda: Made(lambda self, n: with_libc(self.form.format(n)), form=os.path.abspath("data/{}.wav")),
    "a config": lambda: Made(
        lambda self, n: with_libc(f"{self.config.root}/data/{n}.wav"), config=SimpleNamespace(root=os.getcwd())
    ),
    "the working folder itself": lambda: Made(lambda self, n: with_libc(f"{n}.wav")),
}


@pytest.mark.parametrize("naming", NAMES)
def test_a_file_that_is_only_named_and_not_an_unrelated_tree(naming):
    def write(n, value):
        write_byte(f"data/{n}.wav", value), write_byte(f"{n}.wav", value)

    for n in range(ROWS):
        write(n, n)
    Path("unrelated").mkdir(), write_byte("unrelated/other.wav", 0)
    assert_noticed(NAMES[naming], lambda: write(13, 99))
    before = build(NAMES[naming]())
    write_byte("unrelated/other.wav", 1), write_byte("plot.png", 1)
    assert build(NAMES[naming]()) == before


@pytest.mark.parametrize("read", [cv2.imread, lambda path: cv2.imread(path)], ids=["held", "called"])
def test_an_optional_file_that_comes_and_goes(read):
    def make():
        return Made(lambda self, n: read(f"data/{n}.png") is None)

    assert_noticed(make, lambda: write_png("data/13.png", 0))
    assert_noticed(make, Path("data/13.png").unlink)


def test_a_touched_file_is_hashed_once(monkeypatch):
    write_byte("data/gain", 1)
    first = build(dataset := Made(lambda self, n: Path("data/gain").read_bytes()))
    Path("data/gain").touch(), time.sleep(0.03)
    assert build(dataset) == first
    dependencies._content_key_once.cache_clear()
    monkeypatch.setattr(dependencies, "content_key", None)
    assert build(dataset) == first


class Shards(data.IterableDataset):
    def __init__(self, find):
        self.find = find

    def __iter__(self):
        for path in sorted(self.find()):
            yield from Path(path).read_bytes()


@pytest.mark.parametrize(
    "find", [lambda: glob.glob("data/*.bin"), lambda: Path("data").rglob("*.bin")], ids=["glob", "rglob"]
)
def test_the_files_of_an_iterable(find):
    for n in range(3):
        Path(f"data/{n}.bin").write_bytes(bytes(100))
    for change in (lambda: write_byte("data/2.bin", 1), lambda: write_byte("data/3.bin", 1), Path("data/3.bin").unlink):
        assert_noticed(lambda: Shards(find), change, output="data/cache")
    before = build(Shards(find), "data/cache")
    Path("data/train.log").touch()
    assert build(Shards(find), "data/cache") == before


def test_a_listing_of_the_folder_that_holds_the_cache():
    write_byte("data/0.bin", 0)
    dataset = Shards(lambda: [f"data/{name}" for name in os.listdir("data") if name.endswith("bin")])
    assert_noticed(lambda: dataset, lambda: write_byte("data/1.bin", 1), output="data/caches/train")


CALLS = []


class Stateful(data.Dataset):
    reads = 0

    def __init__(self, in_memory=True):
        self.file, self.errors, self.lock, self.log = None, 0, threading.Lock(), logging.getLogger("data")
        self.memo = {} if in_memory else None
        self.local, self.random = threading.local(), np.random.default_rng()

    def __len__(self):
        return ROWS

    @functools.cached_property
    def gain(self):
        return int(Path("data/gain").read_text())

    def __getitem__(self, index):
        CALLS.append(index)
        Stateful.reads += 1
        self.errors += 1
        if self.errors > 1000:
            self.errors = 0
        self.local.last = index
        if not hasattr(self, "shift"):
            self.shift = json.loads(Path("data/shift").read_text())
        with self.lock:
            if self.file is None:
                self.file = h5py.File("data/x.h5")
            if index not in self.memo:
                self.memo[index] = self.file["x"][0] * self.gain + self.shift[0]
        return self.memo[index]


def replace(write, path, value):
    write("new", value), os.replace("new", path)


@pytest.mark.parametrize("peeks", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda: replace(write_h5, "data/x.h5", 2),
        lambda: Path("data/gain").write_text("2"),
        lambda: Path("data/shift").write_text("[2]"),
    ],
    ids=["a handle", "a cached property", "a new attribute"],
)
def test_what_a_dataset_keeps_as_it_is_read_is_no_change_and_hides_none(change, peeks):
    def make():
        dataset = Stateful()
        if peeks:
            dataset[3]
        return dataset

    write_h5("data/x.h5", 1), Path("data/gain").write_text("1"), Path("data/shift").write_text("[1]")
    first = build(dataset := make())
    assert peeks or build(dataset) == first
    assert build(make()) == first
    change()
    assert first != build(make()) == build(make())


def test_a_memo_of_a_file_that_has_changed_since_is_not_served_to_a_new_dataset():
    write_h5("data/x.h5", 1), Path("data/gain").write_text("1"), Path("data/shift").write_text("[1]")
    build(old := Stateful())
    Path("data/gain").write_text("2")
    assert build(old) == build(old) != build(Stateful())


class Tidying(data.Dataset):
    """It changes its data as it is read, and that is data all the same."""

    def __init__(self, labels):
        self.labels, self.shift, self.extra = labels, 0, {}
        for n in range(2):
            self.extra[n] = labels[0]
        self.bias = torch.tensor(labels[1])

    def set_shift(self, shift):
        self.shift = shift

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        self.labels[index], self.shift = int(self.labels[index]), int(self.shift)
        return self.labels[index] + self.shift + self.extra.setdefault(0, 0) + self.bias.add(1)


def test_data_that_reading_also_writes_still_counts():
    dataset = Tidying([0] * ROWS)
    edits = [lambda: dataset.set_shift(1), lambda: dataset.extra.update({0: 5}), lambda: dataset.bias.add_(1)]
    for edit in [*edits, lambda: dataset.labels.__setitem__(13, 1)]:
        assert_noticed(lambda: dataset, edit)


class Lazy(data.Dataset):
    def __init__(self):
        self.labels, self.scale = None, 0

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        if self.labels is None:
            self.labels = [0] * ROWS
        result = SimpleNamespace()
        result.scale = self.scale
        return self.labels[index] + result.scale


@pytest.mark.parametrize("given", [{"labels": [0] * 13 + [1] * 7}, {"scale": 2}], ids=["lazy", "a namesake"])
def test_what_the_user_puts_where_reading_would_put_its_own(given):
    first = build(Lazy())
    vars(dataset := Lazy()).update(given)
    assert build(dataset) != first


class Rest(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def test_where_a_stream_stands():
    Path("data/x").write_text("a\nb\nc\n")
    for skipped in (0, 2):
        with open("data/x") as file:
            file.read(skipped)
            assert list(cachecomp.build(Rest(file), "cache")) == ["a\n", "b\n", "c\n"][skipped // 2 :]
    with contextlib.closing(sqlite3.connect("data/db")) as database:
        for last in (1, 2):
            assert cachecomp.build(Rest(database.execute(f"values (0), ({last})")), "rows")[1] == (last,)


def test_a_deep_structure_and_one_that_raises():
    def chain(last):
        return functools.reduce(lambda inner, _: SimpleNamespace(next=inner), range(2000), last)

    class Touchy(bytearray):
        def __dir__(self):
            raise RuntimeError

    assert digest(chain(1)) == digest(chain(1)) != digest(chain(2))
    assert identity_of(Touchy(), None).graph.reach.opaque == "Touchy"


def test_a_native_read_of_a_path_that_is_derived_from_a_named_one():
    Path("data/images").mkdir(), Path("data/masks").mkdir()
    for n in range(ROWS):
        write_byte(f"data/images/{n}.jpg", n), write_byte(f"data/masks/{n}.png", n)

    def load(self, n):
        return with_libc(self.paths[n].replace("images", "masks").replace(".jpg", ".png"))

    paths = [f"data/images/{n}.jpg" for n in range(ROWS)]
    assert_noticed(lambda: Made(load, paths=paths), lambda: write_byte("data/masks/13.png", 99))


def test_a_pattern_for_each_sample():
    dataset = Made(lambda self, n: len(glob.glob(f"data/{n}_*")))
    assert_noticed(lambda: dataset, Path("data/13_a").touch)


def write_zip(path, value):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x", bytes([value]))


def write_tar(path, value):
    write_byte("x", value)
    with tarfile.open(path, "w") as archive:
        archive.add("x")


def write_database(path, value):
    sqlite3.connect(path).execute(f"pragma user_version={value}").connection.close()


HANDLES = {
    "a file": (write_byte, lambda: open("data/x", "rb"), lambda file: (file.seek(0), file.read())[1]),  # noqa: SIM115
    "h5py": (write_h5, lambda: h5py.File("data/x")["x"], lambda array: array[0]),
    "a map": (write_byte, lambda: np.memmap("data/x", mode="r"), lambda array: array[0]),
    "zip": (write_zip, lambda: zipfile.ZipFile("data/x"), lambda archive: archive.read("x")),
    "tar": (write_tar, lambda: tarfile.open("data/x"), lambda archive: archive.extractfile("x").read()),  # noqa: SIM115
    "sqlite": (
        write_database,
        lambda: sqlite3.connect("data/x"),
        lambda database: database.execute("pragma user_version").fetchone(),
    ),
}


@pytest.mark.parametrize("handle", HANDLES)
def test_an_open_handle_counts_by_its_file(handle):
    write, opened, read = HANDLES[handle]
    write("data/x", 1)
    with contextlib.ExitStack() as stack:

        def make():
            stack.callback(getattr(held := opened(), "close", bool))
            return Made(lambda self, n: read(self.held), held=held)

        assert_noticed(make, lambda: replace(write, "data/x", 2))


def test_views_of_one_map_and_writes_through_it():
    np.arange(40, dtype=np.uint8).tofile("data/x")
    mapped, writable = np.memmap("data/x", mode="r"), np.memmap("data/x")
    assert digest(mapped[:20]) != digest(mapped[20:])
    before, writable[3] = digest(writable), 9
    assert digest(writable) != before


@pytest.fixture
def port():
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(b"1")

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.server_address[1]
        server.shutdown()


def test_a_socket_on_one_sample_rebuilds_until_a_version_vouches(port, capsys):
    def load(self, n):
        if n != 13:
            return b""
        with create_connection(("127.0.0.1", port)) as connection:
            return connection.recv(1)

    assert build(Made(load)) != build(Made(load))
    assert "it uses a socket. Pass a version=" in capsys.readouterr().err
    assert build(Made(load), depends_on="data") != build(Made(load), depends_on="data")
    assert build(Made(load), version=1) == build(Made(load), version=1) != build(Made(load), version=2)


UNSEEN = {
    "it uses a subprocess": lambda: Made(lambda self, n: subprocess.check_output(["cat", "data/x"]) if n < 2 else b""),
    "it holds a generator": lambda: Shards(functools.partial(lambda held: ["data/x"], (n for n in "ab"))),
    "it may read any of over 1 files": lambda: Made(lambda self, n: with_libc(f"{self.root}/x"), root="data"),
}


@pytest.mark.parametrize("why", UNSEEN)
def test_the_advice_for_what_cannot_be_seen_works(why, capsys, monkeypatch):
    monkeypatch.setattr(tuning, "NAMED_FOLDER_FILES", 1), monkeypatch.setattr(tuning, "NAMED_FOLDER_FILES_PER_ROW", 0)
    write_byte("data/x", 1), write_byte("data/y", 1)
    assert build(UNSEEN[why]()) != build(UNSEEN[why]())
    assert re.search(f"{why}.*depends_on=.*version=", capsys.readouterr().err)
    assert_noticed(UNSEEN[why], lambda: write_byte("data/x", 2), depends_on=["data/x"])
    assert build(UNSEEN[why](), version="a") == build(UNSEEN[why](), version="a")


def test_depends_on_a_folder_that_holds_the_cache():
    options = {"depends_on": [Path("data")], "output": "data/cache"}
    for change in (lambda: write_byte("data/x", 1), lambda: write_byte("data/x", 2), Path("data/x").unlink):
        assert_noticed(lambda: Made(lambda self, n: n), change, **options)


@pytest.mark.parametrize(("given", "message"), [(["dta"], "'dta', which does not exist"), ([5], "takes paths")])
def test_a_wrong_depends_on(given, message):
    with pytest.raises(cachecomp.CacheError, match=message):
        cachecomp.build([1], "cache", depends_on=given)


def test_a_recipes_args_and_depends_on(tmp_path, monkeypatch):
    Path("fresh_recipe.py").write_text("def make(fold): return [1, 2]")
    monkeypatch.chdir("data")

    def run(fold, path="data/x"):
        split = f"{{dataset: 'fresh_recipe:make', args: {{fold: {fold}}}, depends_on: [{path}]}}"
        (tmp_path / "recipe.yaml").write_text(f"output: out\nsplits:\n  train: {split}")
        return manifest_of(cachecomp.build(tmp_path / "recipe.yaml")["train"].path)["generation"]

    write_byte("x", 1)
    assert run(0) == run(0) != (before := run(1))
    write_byte("x", 2)
    assert run(1) != before
    with pytest.raises(cachecomp.CacheError, match=r"3.*there is no file or folder"):
        run(1, "x")


def test_a_version_serves_without_the_data_but_hides_no_missing_file(monkeypatch):
    def optional(self, n):
        return Path(f"data/{n}").read_bytes() if os.path.exists(f"data/{n}") else b""

    monkeypatch.setattr(spot_check, "choose", lambda candidates: candidates[:3].tolist())
    for n in range(ROWS):
        write_byte(f"data/{n}", n)
    needed = Made(lambda self, n: Path(f"data/{n}").read_bytes())
    build(needed, "needed", version=1), build(needed, "plain"), build(Made(optional), version=1)
    Path("data/13").unlink()
    with pytest.raises(cachecomp.CacheError, match="sample 13"):
        cachecomp.build(needed, "needed", version=1)
    shutil.rmtree("data")
    assert cachecomp.build(needed, "needed", version=1)[13] == bytes([13])
    build(Made(optional), version=1)
    with pytest.raises(cachecomp.CacheError, match="Cannot read"):
        cachecomp.build(needed, "plain")


@pytest.mark.parametrize("changes", [False, True])
def test_a_stopped_build_resumes_unless_a_named_file_has_changed(executed, changes):
    def load(self, n):
        if n == 17 and with_libc("sto" + chr(112)) == b"\1":
            raise KeyboardInterrupt
        return with_libc(f"data/{n}.wav")

    for n in range(ROWS):
        write_byte(f"data/{n}.wav", n)
    write_byte("stop", 1)
    with pytest.raises(KeyboardInterrupt):
        build(Made(load), workers=1)
    write_byte("stop", 0), write_byte("data/3.wav", 99 if changes else 3)
    build(Made(load), workers=1)
    assert len(executed[0][1].indexed[""].made) == (20 if changes else 4)


def test_what_workers_read_natively():
    for n in range(ROWS):
        write_png(f"data/{n}.png", n)
    dataset = Made(lambda self, n: cv2.imread(f"data/{n}.png"))
    first = build(dataset, workers=2)
    write_png("data/13.png", 99)
    assert build(dataset) != first
