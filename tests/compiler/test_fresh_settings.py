"""A setting counts if any code could read it, and otherwise does not."""

import argparse
import dataclasses
import io
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tqdm import tqdm

import cachecomp
from cachecomp.sources.datasets.identity import identity_of
from tests.compiler.test_fresh_datasets import ROWS, Made, _alone, build, with_libc, write_byte  # noqa: F401


@dataclasses.dataclass
class Config:
    size: int
    out: object

    def place(self):
        return self.out


class WithAttributes(dict):
    def __getattr__(self, key):
        try:
            return self[key]
        except KeyError:
            raise AttributeError(key) from None


SOURCE = """
import copy, dataclasses, functools, json, torch
def helper(given): return given.out
class Data(torch.utils.data.Dataset):
    def __init__(self, args, stamp): self.args, self.stamp, self.every = args, stamp, every
    def __len__(self): return 20
    def __getitem__(self, i):
        {}
"""


def digest(body, kind=argparse.Namespace, size=1, out="a", stamp=0.0, wrap=lambda dataset: dataset):
    args = kind(size=size, out=out)
    scope = {"__name__": "__main__", "ARGS": args, "every": [args] if "every" in body else None}
    exec(SOURCE.format(body), scope)
    return identity_of(wrap(scope["Data"](args, stamp)), None).digests


@pytest.mark.parametrize("kind", [argparse.Namespace, SimpleNamespace, Config, WithAttributes, dict])
@pytest.mark.parametrize("body", ["return self.args.size", "return ARGS.size", "a = self.args; return a.size"])
def test_only_what_is_read_counts(body, kind):
    if kind is dict:
        body = body.replace(".size", "['size']")
    assert digest(body, kind) == digest(body, kind, out=Path("b"), stamp=1.5) != digest(body, kind, size=2)


def test_under_a_subset_and_with_getattr():
    def of(**settings):
        wrap = lambda dataset: torch.utils.data.Subset(dataset, [0])  # noqa: E731
        return digest("return getattr(self.args, 'size', 0)", wrap=wrap, **settings)

    assert of() == of(out="b", stamp=1.5) != of(size=2)


@pytest.mark.parametrize(
    "body",
    [
        "return helper(self.args)",
        "return str(ARGS)",
        "return f'{self.args}'",
        "return '{0.args.out}'.format(self)",
        "return vars(self.args)",
        "return self.args.__dict__",
        "return self.args.place()",
        "return dataclasses.asdict(self.args)",
        "return getattr(self.args, 'o' + i)",
        "return getattr(self.args, 'o' if i else 'u')",
        "return getattr(self, 'args').out",
        "return self.every[0].out",
        "a = self.args; b = a; return b.out",
        "a = self.args; return [a.out for _ in 'x']",
        "a = self.args; return locals()",
        "return (self.args if i else None).out",
        "return (self.args or None).out",
        "return (lambda: self.args.out)()",
        "return eval('ARGS.out')",
        "return copy.copy(self).args.out",
        "self.other = self.args; return self.other.out",
    ],
)
def test_any_other_way_to_a_setting(body):
    assert digest(body, Config) != digest(body, Config, out="b")


@pytest.mark.parametrize(
    "use", ["dict(**self.args)", "self.args[i]", "self.args.get('out')", "list(self.args.values())"]
)
def test_any_other_way_into_a_dict(use):
    assert digest(f"return {use}", dict) != digest(f"return {use}", dict, out="b")


@pytest.mark.parametrize("use", ["vars(self)", "self.__dict__", "getattr(self, i)", "json.dumps(self)", "self.stamp"])
def test_any_way_to_an_attribute(use):
    assert digest(f"return {use}") != digest(f"return {use}", stamp=1.5)


def test_a_dataset_that_a_wrapper_hands_on():
    class Wrapper(torch.utils.data.Dataset):
        def __init__(self, inner):
            self.inner = inner

        def __getitem__(self, index):
            return vars(self.inner)

    assert digest("pass", wrap=Wrapper) != digest("pass", wrap=Wrapper, stamp=1.5)


class Noisy(torch.utils.data.Dataset):
    def __init__(self, **settings):
        self.args = argparse.Namespace(**settings)

    def __len__(self):
        return ROWS

    @cachecomp.cached
    def load(self, index):
        return self.args.size

    def __getitem__(self, index):
        return self.load(index) + self.args.noise


def test_a_setting_that_only_live_code_reads():
    assert build(Noisy(size=1, noise=1)) == build(Noisy(size=1, noise=2)) != build(Noisy(size=2, noise=2))


@pytest.mark.parametrize(
    ("load", "is_ordered"),
    [
        (lambda self, n: list(self.names).index(0), True),
        (lambda self, n: [name + 1 for name in self.names], True),
        (lambda self, n: n in self.names, False),
        (lambda self, n: sorted(self.names), False),
    ],
)
def test_the_order_of_a_set_counts_where_it_is_used(load, is_ordered):
    one, other = set([0, 8]), set([8, 0])  # noqa: C405
    assert list(one) != list(other)
    assert (build(Made(load, names=one)) != build(Made(load, names=other))) == is_ordered


def test_a_progress_bar_counts_by_what_it_goes_through():
    def make(last):
        return Made(lambda self, n: list(self.bar), bar=tqdm([0, last], file=io.StringIO()))

    assert build(make(1)) == build(make(1)) != build(make(2))


def test_a_plot_in_the_working_folder_or_in_a_folder_of_results():
    class Native(torch.utils.data.Dataset):
        def __init__(self):
            self.args = argparse.Namespace(root="data", out="results")

        def __len__(self):
            return ROWS

        def __getitem__(self, index):
            return with_libc(f"{self.args.root}/{index}.png")

    Path("results").mkdir()
    for n in range(ROWS):
        write_byte(f"data/{n}.png", n)
    first = build(Native())
    write_byte("loss.png", 0), write_byte("results/loss.png", 0)
    assert build(Native()) == first
    write_byte("data/13.png", 99)
    assert build(Native()) != first


def test_beside_an_opaque_object_every_setting_counts():
    def holding_a_generator(dataset):
        dataset.rows = (n for n in range(3))
        return dataset

    assert digest("pass", wrap=holding_a_generator) != digest("pass", wrap=holding_a_generator, stamp=1.5)
