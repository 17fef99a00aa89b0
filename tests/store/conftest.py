import os
import shutil
import subprocess
import sys
import urllib.request
import uuid

import fsspec
import pytest

from cachecomp.store.shards import ShardWriter
from tests.support import (
    ZSTD,
    free_port,
    wait_for,
)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """SeaweedFS where it is installed, else moto."""
    port, folder = free_port(), tmp_path_factory.mktemp("s3")
    if weed := shutil.which("weed"):
        ports = [
            f"-{name}={free_port()}"
            for part in ("master", "volume", "filer")
            for name in (f"{part}.port", f"{part}.port.grpc")
        ]
        command = [weed, "server", "-s3", f"-s3.port={port}", f"-s3.port.grpc={free_port()}", *ports, f"-dir={folder}"]
        command += [
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.volumeSizeLimitMB=64",
            "-volume.max=100",
            "-master.telemetry=false",
            "-s3.port.iceberg=0",
        ]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with pytest.MonkeyPatch.context() as patch:
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "dummy")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ENDPOINT_URL", endpoint := f"http://127.0.0.1:{port}")
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        server = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

        def answers():
            assert server.poll() is None
            try:
                return urllib.request.urlopen(endpoint, timeout=1)
            except OSError as error:
                return hasattr(error, "code")

        try:
            wait_for(answers)
            (files := fsspec.filesystem("s3")).mkdir("caches")
            yield files
        finally:
            server.kill()
            server.wait()


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Call it to go on as another machine, with a local folder of its own."""

    def become(name):
        monkeypatch.setenv("CACHECOMP_HOME", str(tmp_path / name))
        return tmp_path / name

    import cachecomp.kernels.cpu.resample  # noqa: F401 (so that kernels stay where they were compiled to)

    become("builder")
    return become


@pytest.fixture(params=["s3", "folder zstd"])
def place(request, tmp_path, node):
    """Where to build, how, and its file system."""
    options = ZSTD if "zstd" in request.param else {}
    if "s3" in request.param:
        return f"s3://caches/{uuid.uuid4().hex}/train", options, request.getfixturevalue("s3")
    return str(tmp_path / "compressed"), options, fsspec.filesystem("file")


@pytest.fixture
def made(monkeypatch):
    """A function that tells how many rows builds have written, other than by linking, since it was last called."""
    rows, add = [], ShardWriter.add
    monkeypatch.setattr(
        ShardWriter, "add", lambda self, block: rows.extend([self._path.name] * len(block)) or add(self, block)
    )

    def since():
        count = rows.count("0")  # Each sample is counted in its first field.
        rows.clear()
        return count

    return since


@pytest.fixture
def no_flush(monkeypatch):
    """For tests of hundreds of builds, none of which is about power cuts."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
