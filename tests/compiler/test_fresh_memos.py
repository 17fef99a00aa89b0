"""What a user puts into an attribute is data, even where reading writes to it as well."""

import types

import numpy as np
import pytest
import torch

from tests.compiler.test_fresh_datasets import ROWS, _alone, build  # noqa: F401


class Sized(torch.utils.data.Dataset):
    def __len__(self):
        return ROWS


class Memoising(Sized):
    def __init__(self, gain=1):
        self.gain, self.memo, self.encode, self.labels = gain, {}, None, None

    def __getitem__(self, index):
        if self.encode is None:
            self.encode = int
        if self.labels is None:
            self.labels = np.zeros(ROWS)
        if index not in self.memo:
            self.memo[index] = index * self.gain
        return self.encode(self.memo[index] + self.labels[index])


EDITS = {
    "an entry": lambda dataset, value: dataset.memo.update({13: value}),
    "a function": lambda dataset, value: setattr(dataset, "encode", lambda x: int(x) + value),
    "an array": lambda dataset, value: setattr(dataset, "labels", np.full(ROWS, value)),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("is_new", [True, False], ids=["a new dataset", "between builds"])
def test_what_the_user_puts_in_a_memo(edit, is_new):
    generations = {build(dataset := Memoising())}
    for value in (1, 2):
        if is_new:
            dataset = Memoising()
        EDITS[edit](dataset, value)
        generations.add(build(dataset))
    assert len(generations) == 3


@pytest.mark.parametrize("fill", [build, lambda dataset: dataset[13]], ids=["by a build", "by a look"])
def test_a_memo_that_was_filled_under_another_setting_is_not_served_to_a_new_dataset(fill):
    fill(old := Memoising(1))
    old.gain = 2
    assert build(old) != build(Memoising(2))


def test_a_global_memo():
    labels = {}

    class Labelled(Sized):
        def __getitem__(self, index):
            return labels.setdefault(index, 0)

    first = build(Labelled())
    assert build(Labelled()) == first
    labels[13] = 1
    assert build(Labelled()) != first


class Adding(Sized):
    def __init__(self, last):
        self.rows, self.seen = [torch.tensor(0)] * (ROWS - 1) + [torch.tensor(last)], {last}

    def __getitem__(self, index):
        self.seen.add(index)
        return self.rows[index].add(1)


def test_a_method_whose_result_is_used_reads():
    first = build(dataset := Adding(1))
    dataset.seen.add(-1)
    assert build(dataset) == first != build(Adding(2))


def test_a_memo_in_a_module_that_several_functions_use():
    module = types.ModuleType("own_labels")
    module.labels, module.shift = {13: 1}, 1

    class Labelled(Sized):
        def shift(self):
            return module.shift

        def __getitem__(self, index):
            return module.labels.setdefault(index, 0) + self.shift()

    first = build(Labelled())
    module.labels = {13: 2}
    assert build(Labelled()) != first


class Opening(Sized):
    def __init__(self):
        self.file = None

    def __getitem__(self, index):
        if self.file is None:
            self.file = np.load("data/a.npy", mmap_mode="r")
        return int(self.file[index])


def test_a_lazily_opened_file_counts_only_if_it_is_another():
    np.save("data/a.npy", np.zeros(ROWS)), np.save("data/b.npy", np.ones(ROWS))
    first = build(Opening())
    (dataset := Opening())[0]
    assert build(dataset) == first
    (dataset := Opening()).file = np.load("data/b.npy", mmap_mode="r")
    assert build(dataset) != first
