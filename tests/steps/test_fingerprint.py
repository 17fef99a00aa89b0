import functools
import os
import subprocess
import sys
import types

import pytest

from cachecomp.steps.fingerprint import fingerprint

SOURCE = """
import dataclasses, functools, threading, logging
import numpy as np, torch
import own_helpers

SCALE, NAMES, TABLE = 2, {"a", "b", "c"}, np.array([1, 2])
lock, log = threading.Lock(), logging.getLogger("steps")

@functools.lru_cache
def helper(x):
    return x + 10

class Base:
    def offset(self):
        return 20

@dataclasses.dataclass
class Step(Base):
    width: int = 30
    def __call__(self, x):
        return [helper(each) * SCALE + TABLE + self.offset() + own_helpers.inner(each) for each in x if x in NAMES]

def make(shift):
    layer = torch.nn.Linear(1, 1)
    layer.weight.data.fill_(40), layer.bias.data.fill_(0)
    def step(x, by=50):
        with lock:
            log.debug("step")
            return Step()(layer(x)) + shift + by and step
    return step

step = functools.partial(make(60), by=70)
"""
HELPERS = "def inner(x):\n    return x + 80\n\ndef unused():\n    return 90\n"


def digest(monkeypatch, edit=("", "")):
    for name, source in (("own_helpers", HELPERS), ("own_pipeline", SOURCE)):
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        exec(source.replace(*edit), vars(module))
    return fingerprint(module.step)


@pytest.mark.parametrize(
    "edit",
    [
        *((f"{n}0", f"{n}1") for n in range(1, 9)),
        ("= 2,", "= 3,"),
        ('"c"', '"d"'),
        ("[1, 2]", "[1, 3]"),
        ("+ shift", "- shift"),
    ],
)
def test_whatever_a_step_reaches_is_noticed(monkeypatch, edit):
    assert digest(monkeypatch, edit) != digest(monkeypatch)


@pytest.mark.parametrize("edit", [("", ""), ("90", "91"), ("def helper(x):", "def helper(x):\n    # A comment.\n")])
def test_what_it_does_not_reach_is_not(monkeypatch, edit):
    assert digest(monkeypatch, edit) == digest(monkeypatch)


def test_another_process_gets_the_same_digest(tmp_path):
    (tmp_path / "own_helpers.py").write_text(HELPERS)
    (tmp_path / "main.py").write_text(f"{SOURCE}\nfrom cachecomp.steps.fingerprint import *\nprint(fingerprint(step))")
    runs = [
        subprocess.Popen(
            [sys.executable, tmp_path / "main.py"], stdout=subprocess.PIPE, env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    ]
    first, second = (run.communicate()[0].strip() for run in runs)
    assert first == second != b""


def test_a_module_that_a_step_imports_as_it_runs_is_noticed(tmp_path, monkeypatch):
    def step(x):
        import late_helpers

        return late_helpers.inner(x)

    monkeypatch.syspath_prepend(tmp_path)
    digests = [
        (tmp_path / "late_helpers.py").write_text(text) and fingerprint(step)
        for text in (HELPERS, HELPERS, "inner = abs")
    ]
    assert digests[0] == digests[1] != digests[2]


def test_what_cannot_be_looked_into_never_counts_as_unchanged():
    hidden = (number for number in range(3))
    assert fingerprint(lambda x: hidden) != fingerprint(lambda x: hidden)


def test_a_module_that_is_held_and_the_arguments_of_a_wrapper_are_noticed():
    config = types.ModuleType("own_config")
    assert len({setattr(config, "SIZE", size) or fingerprint([config]) for size in (8, 9)}) == 2
    assert len({fingerprint(functools.update_wrapper(functools.partial(round, ndigits=n), round)) for n in (8, 9)}) == 2
