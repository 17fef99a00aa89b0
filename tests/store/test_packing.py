"""Packed values and patches: their documented form, and what damage to them does."""

import json

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.msgpack import Ext
from PIL import Image

import cachecomp
from cachecomp.store.irregular import decode_patch
from cachecomp.store.packing import pack, unpack
from cachecomp.store.structure import Group
from tests.support import cli, folder_of, manifest_of, samples, write_manifest

encode = msgspec.msgpack.encode
VALUES = [(index, 0.5) if index != 20 else (index, ("odd", None)) for index in range(40)]


def test_a_patch_is_as_documented(tmp_path):
    cachecomp.build([{"a": 1, "b": 2}] * 9 + [{"b": 2, "a": (np.int16(7),)}], tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["patches"] == {"patches": None}
    field = manifest["extras"]["patches"]
    start, size = np.load(folder_of(tmp_path) / field["index"]["shards"][0]["path"])[9]
    data = np.load(folder_of(tmp_path) / field["shards"][0]["path"])[start : start + size]
    scalar = Ext(3, encode([{"kind": "scalar", "dtype": "int16"}, [], b"\7\0", b""]))
    assert msgspec.msgpack.decode(data.tobytes()) == [
        "dict",
        [None, encode(Ext(1, encode([scalar])))],
        ["b", "a"],
        None,
    ]


@pytest.mark.parametrize(
    "packed",
    [
        Ext(99, b""),
        Ext(2, encode(["import os", ["a"], [1]])),
        Ext(3, encode([{"kind": "array", "dtype": "object"}, [1], bytes(8), b""])),
        Ext(3, encode([{"kind": "array", "dtype": "uint8"}, [1 << 40], b"\0", b""])),
        Ext(3, encode([{"kind": "plain", "dtype": "uint8"}, [1], b"\xc0", b""])),
        Ext(4, encode(["wrap", {"data": 1, "canvas_size": [1, 1]}])),
    ],
)
def test_what_a_build_never_writes_is_refused(packed):
    with pytest.raises(cachecomp.CacheError, match="damaged"):
        unpack(encode(packed))


@pytest.mark.parametrize(
    "patch", [["tuple", [None] * 3], ["dict", [None], ["a", "b"]], ["namedtuple", [None], None], ["set", []], 5]
)
def test_a_patch_must_suit_its_fields(patch):
    with pytest.raises(cachecomp.CacheError, match="damaged"):
        decode_patch(encode(patch), Group("tuple", ("0", "1")))


PACKED = pack({"a": (torch.ones(2), Image.new("CMYK", (1, 2)), Image.new("P", (1, 1)), 2**70), (1,): "b"})


@settings(max_examples=300)
@given(st.integers(0, len(PACKED) - 1), st.integers(1, 255))
def test_a_changed_byte_gives_a_value_or_a_clear_error(place, change):
    data = bytearray(PACKED)
    data[place] ^= change
    try:
        unpack(bytes(data))
    except cachecomp.CacheError as error:
        assert "verify" in str(error) and len(str(error)) < 300


def test_a_damaged_patch_is_found_and_redone(tmp_path):
    cachecomp.build(VALUES, tmp_path)
    shard = folder_of(tmp_path) / manifest_of(tmp_path)["extras"]["patches"]["shards"][1]["path"]
    shard.write_bytes(shard.read_bytes()[:256] + b"\xc1" * (shard.stat().st_size - 256))
    cache = cachecomp.open(tmp_path)
    assert cache[19] == VALUES[19]
    with pytest.raises(cachecomp.CacheError, match="damaged"):
        cache[20]
    assert cli("verify", tmp_path).exit_code
    assert samples(cachecomp.build(VALUES, tmp_path)) == VALUES


@pytest.mark.parametrize("patches", [{"patches": "nothing"}, {"keys": None}, {"absent": None}])
def test_a_manifest_must_name_its_patches_rightly(tmp_path, patches):
    cachecomp.build(VALUES, tmp_path)
    write_manifest(tmp_path, manifest_of(tmp_path) | {"patches": patches})
    with pytest.raises(cachecomp.CacheError, match="not valid"):
        cachecomp.open(tmp_path)


def test_a_list_that_contains_itself_is_refused(tmp_path):
    loop = []
    loop.append(loop)
    with pytest.raises(cachecomp.CacheError, match=r"sample 1.*contains itself"):
        cachecomp.build([(1, []), (2, loop), (3, []), (4, []), (5, [])], tmp_path)
