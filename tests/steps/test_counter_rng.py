import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cachecomp.steps.counter_rng import CounterRng


@given(st.integers(-(2**63), 2**64 - 1), st.lists(st.integers(0, 2**62), min_size=1, max_size=9))
def test_a_number_depends_only_on_its_seed_place_and_row(seed, places):
    together = CounterRng(seed, np.array(places)).uniform(5)
    for column, place in zip(together.T, places, strict=True):
        assert np.array_equal(column[:3], CounterRng(seed, np.array([place])).uniform(3)[:, 0])


@pytest.mark.parametrize("other", [1, 2**32, 2**63, 0x9E3779B97F4A7C15])
def test_numbers_are_uniform_and_unrelated_across_seeds_places_and_rows(other):
    numbers = np.concatenate([CounterRng(seed, np.arange(20_001)).uniform(4) for seed in (0, other)])
    assert len(np.unique(numbers)) == numbers.size and numbers.min() >= 0 and numbers.max() < 1
    assert stats.kstest(numbers.ravel(), "uniform").pvalue > 1e-3
    assert np.abs(np.corrcoef(numbers[:, 1:], numbers[:, :-1]) - np.eye(16)).max() < 0.03
