"""The batched NumPy functions against PyMC's own, one point at a time."""

import numpy as np
import pymc as pm
import pytest
from pytensor.compile import Mode
from scipy import stats

from pymc_infoplan.model.graph.evaluate import python_only
from pymc_infoplan.model.graph.latents import Latents
from pymc_infoplan.model.start.prior import Prior


@pytest.fixture(scope="module")
def latents():
    rng = np.random.default_rng(0)
    with pm.Model(coords={"group": list("abc")}) as model:
        group = pm.Data("index", [0, 2, 1, 2, 0])
        x = pm.Data("x", rng.normal(size=(5, 2)))
        tau = pm.Gamma("tau", 3, 2, initval=1.0)
        chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
        beta = pm.MvNormal("beta", np.zeros(2), chol=chol)
        effect = pm.ZeroSumNormal("effect", sigma=tau, dims="group")
        weights = pm.Dirichlet("weights", np.array([1.0, 3.0]))
        cap = pm.Uniform("cap", 0, tau)
        k = pm.Categorical("k", weights)
        mu = pm.Deterministic("mu", effect[group] + x @ beta + beta[k])
        pm.NormalMixture("y", weights, mu[:, None] * np.array([1, -1]), 1, observed=np.arange(5.0))
        pm.Censored("c", pm.Normal.dist(mu, cap), -1, 1, observed=[-1, 0.2, 1, 1, 0.5])
        pm.Bernoulli("b", logit_p=30 * mu, observed=[0, 1, 1, 0, 1])
        pm.OrderedLogistic("o", mu, np.array([-1.0, 1.0]), observed=[0, 1, 2, 2, 1])
    return Latents(model)


@python_only()
def as_pymc_point(latents, row):
    start = latents.model.initial_point()
    names = {rv.name: latents.model.rvs_to_values[rv].name for rv in latents.model.free_RVs}
    return {
        names[name]: row[columns].reshape(start[names[name]].shape).astype(start[names[name]].dtype)
        for name, columns in latents.columns.items()
    }


def scattered(latents, count):
    rng = np.random.default_rng(1)
    points = latents.initial + 0.5 * rng.normal(size=(count, len(latents.initial)))
    points[:, latents.discrete] = rng.integers(2, size=(count, 1))
    return points


def test_a_large_logit_keeps_its_density():
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Flat("a") * np.array([1, -2]), observed=[0, 1])
    assert Latents(model).log_density(np.array([[60.0]]))[0] == pytest.approx([-180])


def test_density_and_gradient_match_pymc(latents):
    points = scattered(latents, 6)
    density, gradient = latents.log_density(points, gradient=True)
    with python_only():
        logp = latents.model.compile_logp(mode=Mode("py", "fast_run"))
    expected = [logp(as_pymc_point(latents, row)) for row in points]
    np.testing.assert_allclose(density, expected, rtol=1e-7)
    for column in np.flatnonzero(~latents.discrete):
        step = 1e-6 * (np.arange(points.shape[1]) == column)
        slope = (
            latents.log_density(points + step)[0] - latents.log_density(points - step)[0]
        ) / 2e-6
        np.testing.assert_allclose(gradient[:, column], slope, rtol=1e-4, atol=1e-4)


def test_natural_scale_round_trip(latents):
    points = scattered(latents, 6)
    natural = latents.evaluate(points, list(latents.columns))
    np.testing.assert_allclose(latents.unconstrain(natural), points, atol=1e-9)
    assert latents.dataset(points)["effect"].coords["group"].values.tolist() == list("abc")


def test_prior_draws_are_independent_and_follow_their_parents(latents):
    points = Prior(latents).points(2000, np.random.default_rng(2))
    natural = latents.evaluate(points, list(latents.columns))
    assert stats.kstest(natural["tau"], stats.gamma(3, scale=0.5).cdf).pvalue > 0.001
    assert stats.kstest(natural["cap"] / natural["tau"], "uniform").pvalue > 0.001
    assert natural["k"].mean() == pytest.approx(0.75, abs=0.04)
    assert np.isfinite(latents.unconstrain(natural)).all()


def test_one_invalid_particle_leaves_the_others_alone():
    with pm.Model() as model:
        pm.Normal("y", 0, pm.Normal("scale"), observed=[0.5])
    [density] = Latents(model).log_density(np.array([[-1.0], [2.0]]))
    assert density[0] == -np.inf
    assert density[1] == pytest.approx(stats.norm.logpdf(2) + stats.norm.logpdf(0.5, 0, 2))


def test_vague_priors_have_a_density_where_their_values_underflow():
    with pm.Model() as model:
        pm.Gamma("rate", 0.001, 1)
        pm.LogNormal("scale", 0, 1000)
        pm.Dirichlet("shares", [0.001, 0.001])
    latents = Latents(model)
    far, near = latents.log_density(np.array([[-3000.0, -2000, 1500], [-100, 0, 100]]))[0]
    assert far - near == pytest.approx(-2.9 - 2 - 2.8)
    assert np.isfinite(latents.initial).all()
