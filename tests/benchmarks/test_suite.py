import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
def test_a_partial_run_checks_its_batches_and_joins_the_earlier_results(tmp_path):
    pytest.importorskip("matplotlib")
    results = tmp_path / "quick-results"
    results.mkdir()
    earlier = {"rows": 1000, "seconds": [1e-9, 2e-9], "run": "earlier", "machine": "Another machine", "quick": False}
    (results / "cpu.json").write_text(json.dumps({"table": {"loop": earlier}}))

    command = [sys.executable, "-m", "benchmarks", "table", "--quick", "--only", "cachecomp", "--work", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=240)

    assert done.returncode == 0, done.stderr
    records = json.loads((results / "cpu.json").read_text())["table"]
    assert records["loop"] == earlier
    assert (records["cachecomp"]["check"], records["cachecomp"]["layout"]) == ("bit-exact", ["int64 [2]", "int64 []"])
    page = (results / "cpu.md").read_text()
    assert "| hand-written loop 0.00x (separate runs) |" in page
    assert records["cachecomp"]["first_epoch"] > 0 and "| First epoch | In a new process |" in page
    assert "| `table` | hand-written loop |" in page.partition("## Where others are faster")[2]
    assert str(tmp_path) not in page
    assert (results / "cpu.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
def test_a_baseline_runs_the_package_of_its_own_checkout(tmp_path):
    pytest.importorskip("matplotlib")
    (package := tmp_path / "earlier" / "cachecomp").mkdir(parents=True)
    (package / "__init__.py").write_text("raise SystemExit('This is the earlier checkout.')")

    options = ["--quick", "--only", "ffcv", "--baseline", package.parent, "--work", tmp_path]
    command = [sys.executable, "-m", "benchmarks", "table", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=240)

    assert "This is the earlier checkout." in done.stderr and "table (baseline)" in done.stderr
    assert "baseline" not in (tmp_path / "quick-results/cpu.json").read_text()
