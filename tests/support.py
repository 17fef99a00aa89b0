"""What many tests share: small image folders, and comparing samples and batches exactly."""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import textwrap
import time
from collections.abc import Mapping

import numpy as np
import torch
import xxhash
from PIL import Image
from torchvision import transforms as T

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
EVAL = T.Compose([T.Resize(20), T.CenterCrop(16), T.ToTensor(), T.Normalize(MEAN, STD)])
TRAIN = T.Compose([T.RandomResizedCrop(16), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)])
ZSTD = {"format": "zarr", "compression": "zstd"}


def save_image(path, seed, size=None):
    random = np.random.default_rng(seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(random.integers(0, 256, (*(size or random.integers(24, 48, 2)), 3), np.uint8)).save(path)


def make_folder(root, count=40, classes=("cat", "dog", "eel"), size=None, suffix=".jpg", seed=0):
    for number in range(count):
        save_image(root / classes[number % len(classes)] / f"{number:05}{suffix}", seed + number, size)
    return root


def assert_same(ours, theirs):
    """In structure, types, dtypes, shapes and bits."""
    if isinstance(theirs, Image.Image):
        assert (ours.mode, ours.size, ours.tobytes()) == (theirs.mode, theirs.size, theirs.tobytes())
        assert ours.getpalette() == theirs.getpalette()
        return
    assert type(ours).__name__ == type(theirs).__name__
    if isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
        assert vars(ours) == vars(theirs)
    elif isinstance(theirs, np.ndarray | np.generic):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(theirs, Mapping):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs)
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
    else:
        assert ours == theirs


def samples(dataset):
    return [dataset[index] for index in range(len(dataset))]


def assert_serves(cache, dataset, batch_size=7):
    """One by one and in batches, the cache gives what the dataset gives."""
    import cachecomp

    assert_same(samples(cache), samples(dataset))
    if batch_size:
        theirs = list(torch.utils.data.DataLoader(dataset, batch_size))
        assert_same(list(cachecomp.DataLoader(cache, batch_size)), theirs)


def outcome(function, *args):
    """What a call gives, or the type of its error."""
    try:
        return function(*args)
    except (TypeError, KeyError, RuntimeError, ValueError, AttributeError, IndexError) as error:
        return type(error).__name__


def batch_outcomes(loader):
    iterator = iter(loader)
    return [outcome(next, iterator) for _ in range(len(loader))]


def assert_serves_each(cache, expected, batch_size=4):
    """In every way of reading, the cache gives these samples, or fails to collate them as torch does."""
    import cachecomp

    assert_same(samples(cache), expected)
    order = list(range(len(expected)))[::-1]
    assert_same(cache.__getitems__(order), expected[::-1])
    theirs = batch_outcomes(torch.utils.data.DataLoader(expected, batch_size))
    parts = torch.utils.data.BatchSampler(order[::-1], batch_size, False)
    assert_same([outcome(cache.__getitem__, part) for part in parts], theirs)
    assert_same(batch_outcomes(cachecomp.DataLoader(cache, batch_size, num_workers=0)), theirs)
    kept = [sample for batch in cachecomp.DataLoader(cache, batch_size, collate_fn=list) for sample in batch]
    assert_same(kept, expected)


def python(code, *args):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]


def run_python(code, *args, **options):
    done = subprocess.run(python(code, *args), capture_output=True, text=True, timeout=240, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def manifest_of(root):
    return json.loads((root / "manifest.json").read_text())


def checksummed_json(manifest):
    """With a checksum as docs/format.md describes it."""
    body = json.dumps({key: value for key, value in manifest.items() if key != "checksum"}, indent=1)[2:].encode()
    return b'{\n "checksum": "%s",\n%s' % (xxhash.xxh3_128_hexdigest(body).encode(), body)


def write_manifest(root, manifest):
    """Both copies, as a writer who meant it would."""
    for folder in (folder_of(root), root):
        (folder / "manifest.json").write_bytes(checksummed_json(manifest))


def folder_of(root):
    return root / "generations" / manifest_of(root)["generation"]


def shards_of(root, field="image"):
    return [folder_of(root) / shard["path"] for shard in manifest_of(root)["fields"][field]["shards"]]


def flip_a_bit(path):
    """As a disk would: the size and the time stay."""
    stat, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def forked(work):
    """Quicker than a new interpreter, and as real."""
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    return process


def cli(*args):
    from click.testing import CliRunner

    from cachecomp.cli import main

    return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
