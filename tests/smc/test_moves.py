"""The default moves in many dimensions, on discrete latents and in constrained spaces."""

import itertools

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

from tests.helpers import assert_scores, conjugate, draws, planner, table_mi


def test_a_hundred_correlated_latents():
    with pm.Model() as model:
        theta = pm.Normal("theta", pm.Normal("mu"), 0.5, shape=100)
        pm.Normal("y", theta[pm.Data("unit", np.zeros(0, int))], 0.3, observed=np.zeros(0))
    study, rng = planner(model, {"unit": range(100)}, chains=2), np.random.default_rng(0)
    units, y = np.arange(30), rng.normal(1, 0.55, 30)
    for part in np.split(np.arange(30), 3):
        study.tell(pd.DataFrame({"unit": units[part], "y": y[part]}))
    mean, covariance = conjugate(1 + 0.25 * np.eye(100), np.eye(100)[units], y, 0.3)
    sd, theta = np.sqrt(np.diag(covariance)), draws(study, "theta")
    assert np.abs((theta.mean(axis=0) - mean) / sd).max() < 0.2
    np.testing.assert_allclose(theta.std(axis=0), sd, rtol=0.15)


def test_discrete_latents_are_refreshed():
    """Group testing: which of eight samples are positive, from noisy tests of pools."""
    with pm.Model() as model:
        sick, pool = pm.Bernoulli("sick", 0.2, shape=8), pm.Data("pool", np.zeros((0, 8)))
        pm.Bernoulli("y", pm.math.switch(pool @ sick > 0, 0.95, 0.02), observed=np.zeros(0))
    rng, states = np.random.default_rng(0), np.array(list(itertools.product([0, 1], repeat=8)))
    pools = rng.random((30, 8)) < 0.35
    study = planner(model, {"pool": pools})
    study.run(lambda pool: pool[[0, 3, 4, 6]].any(), 9)
    chance = np.where(states @ np.stack(study.history["pool"]).T > 0, 0.95, 0.02)
    weights = stats.bernoulli.pmf(study.history["y"], chance).prod(1) * stats.bernoulli.pmf(
        states, 0.2
    ).prod(1)
    weights /= weights.sum()
    assert study.diagnostics["resampled"].sum()
    np.testing.assert_allclose(draws(study, "sick").mean(axis=0), weights @ states, atol=0.04)
    chances = np.where(pools @ states.T > 0, 0.95, 0.02)
    assert_scores(study.ask(), [table_mi(np.array([p, 1 - p]), weights) for p in chances])


def test_a_change_point_beside_a_continuous_latent():
    with pm.Model() as model:
        change, t = pm.DiscreteUniform("change", 0, 60), pm.Data("t", np.zeros(0))
        pm.Normal("y", pm.Normal("jump", 1, 1) * (t >= change), 1, observed=np.zeros(0))
    study, rng = planner(model, {"t": np.arange(61)}), np.random.default_rng(1)
    study.run(lambda t: 1.5 * (t >= 23) + rng.normal(), 20)
    after = (study.history["t"].to_numpy() >= np.arange(61)[:, None]) * 1.0
    evidence = [
        stats.multivariate_normal(x, np.eye(20) + np.outer(x, x)).logpdf(study.history["y"])
        for x in after
    ]
    shares = np.bincount(draws(study, "change"), minlength=61) / 4000
    assert np.abs(np.cumsum(shares - special.softmax(evidence))).max() < 0.04


def test_constrained_latents_stay_in_their_support():
    with pm.Model() as model:
        shares = pm.Dirichlet("shares", np.array([1.0, 2, 3]))
        pm.ZeroSumNormal("balanced", shape=3)
        pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
        pm.Multinomial("y", pm.Data("n", np.zeros(0, int)), shares, observed=np.zeros((0, 3)))
    study = planner(model, {"n": [5]})
    study.tell({"n": 60}, [30, 10, 20])
    exact = stats.dirichlet([31, 12, 23])
    np.testing.assert_allclose(draws(study, "shares").mean(axis=0), exact.mean(), atol=0.006)
    np.testing.assert_allclose(draws(study, "shares").std(axis=0), np.sqrt(exact.var()), rtol=0.08)
    np.testing.assert_allclose(draws(study, "balanced").sum(axis=1), 0, atol=1e-9)
    np.testing.assert_allclose(draws(study, "balanced").var(axis=0), 2 / 3, rtol=0.12)
    assert draws(study, "chol_corr")[:, 0, 1].var() == pytest.approx(1 / 5, rel=0.12)
