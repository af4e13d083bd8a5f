"""Sums of weights, resampling and the tempering step, each against its definition."""

import numpy as np
import pytest
from scipy import special

from pymc_infoplan.core.resampling import ess_fraction, logsumexp, systematic, tempering_step


def test_sums_of_weights_allow_for_a_population_without_any():
    log_weights = np.array([[-1000, -1000, -np.inf, -np.inf], [-np.inf] * 4, [800] * 4])
    np.testing.assert_allclose(logsumexp(log_weights), special.logsumexp(log_weights, axis=1))
    np.testing.assert_allclose(ess_fraction(log_weights), [0.5, 0, 1])


@pytest.mark.parametrize("offset", [0.0, 0.3, 1.0])
def test_each_particle_gets_its_share_of_copies_and_none_without_weight(offset):
    weights = np.random.default_rng(0).random((2, 3, 9))
    weights[..., [0, 4, 8]] = 0
    copies = (systematic(weights, 50, offset)[..., None] == np.arange(9)).sum(axis=2)
    assert (copies.sum(axis=2) == 50).all() and not copies[weights == 0].any()
    assert np.abs(copies - 50 * weights / weights.sum(axis=2, keepdims=True)).max() < 1


def test_each_population_is_resampled_at_its_own_offset():
    found = systematic(np.array([[1.0, 3.0], [1.0, 3.0]]), 2, np.array([0.4, 0.6]))
    np.testing.assert_equal(found, [[0, 1], [1, 1]])


def test_the_tempering_step_is_the_largest_that_keeps_the_ess():
    # Two weights in the ratio r have the ESS fraction (1 + r)**2 / (2 + 2 r**2): 0.8 at r = 3.
    values = np.array([[0, 50, -np.inf], [0, 0.1, -np.inf]])
    step = tempering_step(np.zeros((2, 3)), values, np.array([1.0, 0.5]), 0.8)
    assert 0.98 < step[0] / (np.log(3) / 50) <= 1 and step[1] == 0.5
