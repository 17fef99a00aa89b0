import os
import subprocess
import sys

import pytest

MODULE = """
import numpy as np
from cachecomp.kernels.cpu.jit import kernel

@kernel
def twice(x):
    return np.full(1, x) * 2
"""


@pytest.fixture
def run(tmp_path):
    """Runs code in a fresh process, with a kernel `twice` that is kept under tmp_path/home."""
    (tmp_path / "example.py").write_text(MODULE)
    changes = dict.fromkeys(["CACHECOMP_HOME", "XDG_CACHE_HOME"], str(tmp_path / "home"))
    changes["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *sys.path])
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | changes

    def run(code):
        command = [sys.executable, "-c", f"import sys; from example import twice; {code}"]
        return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    return run


def test_cached_code_loads_without_the_compiler_and_only_for_its_own_types(run, tmp_path):
    assert run("print(twice(2), twice(0.25))") == "[4] [0.5]"
    assert run("print(twice(2), 'numba.np.linalg' in sys.modules)") == "[4] False"
    first, second = (tmp_path / "home").rglob("*.nbc")
    swapped = second.read_bytes(), first.read_bytes()
    first.write_bytes(swapped[0])
    second.write_bytes(swapped[1])
    assert run("print(twice(0.25))") == "[0.5]"


def test_a_kernel_runs_where_nothing_can_be_cached(run, tmp_path):
    (tmp_path / "home").touch()
    (tmp_path / "__pycache__").touch()
    assert run("print(twice(2))") == "[4]"
