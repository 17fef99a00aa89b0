import subprocess
import sys
import threading

import pytest
from distributed import Client
from torchvision.datasets import ImageFolder

import cachecomp
from tests.support import EVAL, assert_serves, cli, free_port, make_folder, shards_of, wait_for

SLOW_STEP = """
import os, time

def slow(image, notes):
    open(f"{notes}/{os.getpid()}", "w").close()
    time.sleep(0.01)
    return image
"""
RECIPE = """
output: {name}
splits:
  train:
    imagefolder: images
    transforms: [{{"cluster_steps:slow": {{notes: "{notes}", cached: true}}}}, {{Resize: 20}}, {{CenterCrop: 16}}]
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A scheduler and two worker processes."""
    address, folder = f"tcp://127.0.0.1:{free_port()}", tmp_path_factory.mktemp("dask")
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    commands = [["scheduler", "--port", address.rpartition(":")[2]]] + [
        ["worker", address, "--nthreads", "1", "--no-nanny"]
    ] * 2
    quiet = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    processes = [subprocess.Popen([sys.executable, "-m", "dask", *command, *local], **quiet) for command in commands]
    try:
        with Client(address, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            yield address, client, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_any_executor_runs_the_shards(cluster, root, tmp_path, executed, capsys):
    cache = cachecomp.build(ImageFolder(root, EVAL), tmp_path / "cache", executor=cluster[1].get_executor())
    assert executed[0][1].indexed["image"].executors == ["given"]
    assert "in this process" not in capsys.readouterr().err
    assert_serves(cache, ImageFolder(root, EVAL))


def test_a_cluster_that_loses_a_worker_gives_the_local_builds_bytes(cluster, tmp_path, monkeypatch):
    address, _, workers = cluster
    monkeypatch.setattr(sys, "path", sys.path[:])
    make_folder(tmp_path / "images", 200), (notes := tmp_path / "notes").mkdir()
    (tmp_path / "cluster_steps.py").write_text(SLOW_STEP)
    for name in ("far", "near"):
        (tmp_path / f"{name}.yaml").write_text(RECIPE.format(name=name, notes=notes))
    killer = threading.Thread(target=lambda: wait_for((notes / str(workers[0].pid)).exists) or workers[0].kill())
    killer.start()
    result = cli("build", tmp_path / "far.yaml", "--scheduler", address)
    killer.join()
    assert (result.exit_code, workers[0].wait()) == (0, -9), result.output
    assert (notes / str(workers[1].pid)).exists()
    assert cli("build", tmp_path / "near.yaml", "--workers", 1).exit_code == 0
    far, near = ([path.read_bytes() for path in shards_of(tmp_path / name / "train")] for name in ("far", "near"))
    assert far == near
