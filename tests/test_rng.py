import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from solo import rng, schedules

KEYS = st.integers(-(2**63), 2**63 - 1)


def test_split_is_splitmix64():
    # The published first outputs for seed 0.
    expected = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert rng.split(0, np.arange(3)).view(np.uint64).tolist() == expected


@given(KEYS)
def test_torch_and_numpy_draw_the_same(key):
    ours = rng.uniform(rng.split(key, np.arange(5)), 7)
    assert np.array_equal(ours, rng.uniform(rng.split(key, torch.arange(5)), 7).numpy())


@given(KEYS, st.integers(1, 300))
def test_permutation_holds_each_position_once(key, size):
    assert sorted(rng.permutation(key, size)) == list(range(size))


def test_draws_are_uniform_and_independent():
    draws = rng.uniform(rng.split(rng.key(1), np.arange(20000)), 4)
    assert all(stats.kstest(column, "uniform").pvalue > 0.001 for column in draws.T)
    both = np.concatenate([draws[1:], draws[:-1]], axis=1)
    assert np.abs(np.corrcoef(both.T) - np.eye(8)).max() < 0.03


def test_seeded_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    with rng.seeded(1, "a"):
        first = torch.rand(3)
    assert torch.equal(state, torch.get_rng_state())
    with rng.seeded(1, "a"):
        assert torch.equal(first, torch.rand(3))


def test_schedules():
    assert [schedules.linear(1, 3, s, 4) for s in (0, 1, 4, 9)] == [1, 1.5, 3, 3]
    assert [schedules.cosine(1, 3, s, 6) for s in (0, 2, 6, 9)] == pytest.approx([1, 1.5, 3, 3])
    assert [schedules.staircase(8, 0.5, s, [2, 4]) for s in (1, 2, 4)] == [8, 4, 2]
