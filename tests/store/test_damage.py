"""Damage to any file of a cache is refused or harmless, is caught by verify, and is mended by a build."""

import contextlib
import json
import os
import random
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
import xxhash
import zarr
from torchvision.datasets import ImageFolder

import cachecomp
from cachecomp.store import checksummed
from cachecomp.store.verify import verify
from tests.support import (
    ZSTD,
    assert_same,
    checksummed_json,
    cli,
    folder_of,
    forked,
    manifest_of,
    samples,
    shards_of,
    write_manifest,
)

pytestmark = pytest.mark.usefixtures("no_flush")
# Equal rows, and unequal ones whose last shard is short and happens to have equal rows.
ROWS = [(np.full((2, 3), n, np.int16), np.ones((n % 3, 2) if n < 16 else (0, 2))) for n in range(20)]


def flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


def overwrite(path, data):
    """As a disk would: the time stays."""
    stat = path.stat()
    path.write_bytes(data)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def is_caught(where):
    try:
        return bool(verify(where)[1])
    except cachecomp.CacheError:
        return True


def assert_caught_and_mended(where, **options):
    with contextlib.suppress(cachecomp.CacheError):
        assert_same(samples(cachecomp.open(where)), ROWS)
    assert cli("verify", where).exit_code == 1
    assert_same(samples(cachecomp.build(ROWS, where, **options)), ROWS)
    assert cli("verify", where).exit_code == 0
    assert_same(samples(cachecomp.open(where)), ROWS)


def harms(data):
    """A flipped bit in each value that steers the reading of the others, and coarser damage."""
    for mark in (b'"format_version": ', b'"checks', b'"checksum": "', b'"generation": "', b'"rows": '):
        yield flipped(data, 8 * (data.index(mark) + len(mark)))
    yield from (data.replace(b'"format_version": 2', b'"format_version": 1'), data[:-1], data[:99], b"", b"\xff" * 50)


def test_the_checksum_is_as_documented(tmp_path):
    cachecomp.build(ROWS, tmp_path)
    data = (tmp_path / "manifest.json").read_bytes()
    assert json.loads(data)["checksum"] == xxhash.xxh3_128_hexdigest(data.split(b"\n", 2)[2])
    assert data == (folder_of(tmp_path) / "manifest.json").read_bytes()


@pytest.mark.parametrize("version", [1, 2])
def test_no_flipped_bit_in_a_manifest_opens(tmp_path, version):
    if version == 1:
        shutil.copytree(Path(__file__).with_name("released") / "1-npy", tmp_path, dirs_exist_ok=True)
    else:
        cachecomp.build(ROWS, tmp_path)
    data = (tmp_path / "manifest.json").read_bytes()
    for bit in [*range(8 * 75), *random.Random(0).sample(range(8 * len(data)), 100)]:
        (tmp_path / "manifest.json").write_bytes(flipped(data, bit))
        try:
            cachecomp.open(tmp_path)
        except cachecomp.CacheError as error:
            assert "damaged" in str(error)
        else:
            pytest.fail(f"bit {bit} passed")


@pytest.mark.parametrize("copy", ["root", "generation"])
def test_a_manifest_is_mended_from_its_other_copy(tmp_path, made, copy):
    held = cachecomp.build([1, 2, 3], tmp_path)  # Its generation stays, and must not be taken for the other copy.
    cachecomp.build(ROWS, tmp_path)
    path = (tmp_path if copy == "root" else folder_of(tmp_path)) / "manifest.json"
    data = path.read_bytes()
    assert made()
    for harm in [*harms(data), None, os.mkfifo, os.mkdir]:
        path.unlink()
        if harm is not None:
            harm(path) if callable(harm) else path.write_bytes(harm)
        shutil.rmtree(tmp_path / ".cachecomp")
        assert_caught_and_mended(tmp_path)
        assert (made(), path.read_bytes()) == (0, data)
    assert samples(held) == [1, 2, 3]


def test_a_stored_manifest_is_mended_from_its_other_copy(place, node, made):
    url, options, files = place
    cachecomp.build(ROWS, url, **options)
    (own_copy,) = files.glob(f"{url}/generations/*/manifest.json")
    data = files.cat_file(own_copy)
    assert made()
    for number, path in enumerate([f"{url}/manifest.json", own_copy] * 2):
        files.pipe_file(path, list(harms(data))[3 * number])
        node(str(number // 2))
        assert_caught_and_mended(url, **options)
        assert (made(), files.cat_file(path)) == (0, data)


def test_a_cache_that_has_lost_both_manifests_is_built_again(tmp_path):
    cachecomp.build(ROWS, tmp_path)
    for folder in (folder_of(tmp_path), tmp_path):
        (folder / "manifest.json").write_text("?")
    assert_caught_and_mended(tmp_path)


ADDITIONS = {
    "a version": lambda m: m.update(format_version=3),
    "a key": lambda m: m.update(storage="compact"),
    "a codec": lambda m: m["fields"]["0"].update(codec="jpeg"),
    "a shard's rows": lambda m: m["fields"]["0"]["shards"][0].update(rows=3),
    "a compression": lambda m: m.update(compression="lz4"),
    "a leaf's key": lambda m: m["fields"]["0"]["leaf"].update(scale=2),
    "a group's key": lambda m: m["sample"].update(optional=[1]),
    "a step's key": lambda m: m["pipelines"][0]["live"].append({"name": "Pad", "api": "v2", "args": {}, "on": 1}),
}


@pytest.mark.parametrize("addition", ADDITIONS)
def test_what_a_later_release_adds_is_neither_ignored_nor_replaced(tmp_path, addition):
    cachecomp.build(ROWS, tmp_path)
    manifest = manifest_of(tmp_path)
    ADDITIONS[addition](manifest)
    write_manifest(tmp_path, manifest)
    with pytest.raises(cachecomp.CacheError, match="Upgrade cachecomp"):
        cachecomp.open(tmp_path)
    for data in (checksummed_json(manifest), b"damaged"):
        (tmp_path / "manifest.json").write_bytes(data)
        with pytest.raises(cachecomp.CacheError, match="Upgrade cachecomp"):
            cachecomp.build(ROWS, tmp_path)
        assert (tmp_path / "manifest.json").read_bytes() == data


def test_every_byte_of_a_header_counts(tmp_path):
    cachecomp.build(ROWS, tmp_path)
    for path in [shards_of(tmp_path, "0")[0], *shards_of(tmp_path, "1")]:
        data = path.read_bytes()
        for byte in [*range(80), 200, 255]:
            overwrite(path, flipped(data, 8 * byte))
            assert verify(tmp_path)[1] == [path.relative_to(folder_of(tmp_path)).as_posix()]
        overwrite(path, data)
    assert not is_caught(tmp_path)


DAMAGED_LAYOUTS = {
    "dtype": ("npy", "0/00000.npy", lambda data: data.replace(b"<i2", b"<u2")),
    "byte order": ("npy", "0/00000.npy", lambda data: data.replace(b"<i2", b">i2")),
    "shape": ("npy", "0/00001.npy", lambda data: data.replace(b"2, 3)", b"3, 2)")),
    "index": ("npy", "1_index/00000.npy", lambda data: data.replace(b"}", b"|")),
    "trailing bytes": ("npy", "1/00000.npy", lambda data: data + b"\0"),
    "padding": ("zarr", "0/c.1.0.0", lambda data: data[:-1] + b"\1"),
    "lost padding": ("zarr", "0/c.1.0.0", lambda data: data[:-1]),
    "an array's metadata": ("zarr", "0/zarr.json", lambda data: data.replace(b"int16", b"int32")),
    "a shard's metadata": ("zarr", "1/00000/zarr.json", lambda data: data[:-1]),
    "the group's metadata": ("zarr", "zarr.json", lambda data: b""),
}


@pytest.mark.parametrize("verified", [False, True], ids=["unannounced", "verified"])
@pytest.mark.parametrize("layout", DAMAGED_LAYOUTS)
def test_a_build_mends_a_header_or_padding(tmp_path, layout, verified):
    format, name, harm = DAMAGED_LAYOUTS[layout]
    cachecomp.build(ROWS, tmp_path, format=format)
    data = (folder_of(tmp_path) / name).read_bytes()
    assert harm(data) != data
    overwrite(folder_of(tmp_path) / name, harm(data))
    if verified:
        assert f"{folder_of(tmp_path) / name}\n" in cli("verify", tmp_path).output
    cachecomp.build(ROWS, tmp_path, format=format)
    assert (folder_of(tmp_path) / name).read_bytes() == data


def test_a_build_mends_a_stored_header_unannounced(place, node, made):
    url, options, files = place
    cachecomp.build(ROWS, url, **options)
    assert made()
    for name in ("0/zarr.json", "1/00000/c.0") if options else ("0/00001.npy", "1/00000.npy"):
        (path,) = files.glob(f"{url}/generations/*/{name}")
        data = files.cat_file(path)
        for harmed in (flipped(data, 9), data + b"!"):
            files.pipe_file(path, harmed)
            cachecomp.build(ROWS, url, **options)
            assert (made(), files.cat_file(path)) == (0, data)
        files.pipe_file(path, flipped(data, 9))
        assert_caught_and_mended(url, **options)


@pytest.mark.parametrize("options", [{"format": "zarr"}, ZSTD], ids=["plain", "zstd"])
def test_the_metadata_is_what_zarr_would_write(tmp_path, node, options):
    dtypes = ["bool", "uint8", "int64", "float16", "complex64"]
    cachecomp.build([{dtype: np.ones(2, dtype) for dtype in dtypes}], tmp_path / "ours", **options)
    for dtype in dtypes:
        theirs = zarr.create_array(
            tmp_path / dtype,
            shape=(1, 2),
            chunks=(1, 2),
            dtype=dtype,
            compressors=zarr.codecs.ZstdCodec() if "compression" in options else None,
            chunk_key_encoding={"name": "default", "separator": "."},
        )
        assert zarr.open(folder_of(tmp_path / "ours") / dtype, mode="r").metadata == theirs.metadata


def nested(wrap, value, depth):
    for _ in range(depth):
        value = wrap(value)
    return value


def with_keys(**keys):
    return lambda path: path.write_bytes(checksummed_json(json.loads(path.read_bytes()) | keys))


DEEP_STEPS = nested(lambda steps: [{"name": "RandomApply", "api": "v2", "args": {"transforms": steps}}], [], 99)
HOSTILE = {
    "20 GB": lambda path: os.truncate(path, 20 << 30),
    "brackets": lambda path: path.write_text('{"format_version":1,"x":' + "[" * 200_000 + "]" * 200_000 + "}"),
    "entries": lambda path: path.write_text('{"format_version":1,"classes":[' + "[]," * 4_000_000 + "[]]}"),
    "groups": with_keys(sample=nested(lambda node: {"type": "list", "members": [node]}, "0", 200)),
    "steps": with_keys(pipelines=[{"members": [], "cached": [], "live": DEEP_STEPS}]),
    "rows": with_keys(rows=2**60),
    "no fields": with_keys(rows=2**48, fields={}, extras={}, made={}, sample={"type": "list", "members": []}),
}


@pytest.mark.parametrize("harm", HOSTILE)
def test_a_manifest_past_the_limits_is_refused_in_little_memory(tmp_path, harm):
    def attempt():
        used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used + (1 << 30),) * 2)
        with pytest.raises(cachecomp.CacheError, match=f"{tmp_path}/manifest.json"):
            cachecomp.open(tmp_path)
        assert f"{tmp_path}/manifest.json" in cli("inspect", tmp_path).output
        assert_caught_and_mended(tmp_path)

    cachecomp.build(ROWS, tmp_path)
    HOSTILE[harm](tmp_path / "manifest.json")
    (process := forked(attempt)).join()
    assert process.exitcode == 0


def test_a_huge_remote_manifest_is_not_fetched(tmp_path, node):
    url = f"local://{tmp_path}/cache"
    cachecomp.build(ROWS, url)
    os.truncate(tmp_path / "cache/manifest.json", 20 << 30)
    with pytest.raises(cachecomp.CacheError, match=f"{url}/manifest.json has 21,474,836,480 bytes"):
        cachecomp.open(url)
    assert_caught_and_mended(url)


def test_brackets_and_commas_in_text_do_not_count():
    assert checksummed.excess(json.dumps(['\\"' + "[{," * 500, "\\", "[" * 500]).encode()) is None


def test_a_build_never_writes_a_manifest_past_the_limits(photos, tmp_path, monkeypatch):
    root = shutil.copytree(photos, tmp_path / "images")
    cachecomp.build(ImageFolder(root), tmp_path / "cache", on_error="skip")
    monkeypatch.setattr(checksummed, "MOST_BYTES", (tmp_path / "cache/manifest.json").stat().st_size + 500)
    for number in range(9):
        (root / f"cat/bad{number}.jpg").write_text(f"no image {number}")
    with pytest.raises(cachecomp.CacheError, match="9 skipped samples"):
        cachecomp.build(ImageFolder(root), tmp_path / "cache", on_error="skip")
    assert len(cachecomp.open(tmp_path / "cache")) == 40


def sparse(path):
    path.touch()
    os.truncate(path, 20 << 30)


@pytest.mark.parametrize("harm", [lambda path: path.write_bytes(b"\xff\0/"), os.mkfifo, os.mkdir, sparse])
@pytest.mark.parametrize("options", [{}, ZSTD], ids=["plain", "zstd"])
def test_damaged_notes_do_no_harm(tmp_path, node, made, harm, options):
    cachecomp.build(ROWS, tmp_path / "cache", **options)
    for folder in list(tmp_path.rglob(".cachecomp")):
        for name in ("checked", "latest", "lock", "staging", "seen", "claim", "damaged"):
            (folder / name).unlink(missing_ok=True)
            harm(folder / name)
    assert made()
    assert_same(samples(cachecomp.build(ROWS, tmp_path / "cache", **options)), ROWS)
    assert made() == 0
    assert_same(samples(cachecomp.build(ROWS[1:], tmp_path / "cache", **options)), ROWS[1:])
