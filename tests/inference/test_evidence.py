"""Posteriors and evidence under vague priors, and the standard errors that go with them."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pymc_infoplan as ip
from pymc_infoplan.core.runs import Run
from pymc_infoplan.planner import study_of
from pymc_infoplan.smc.particles import Particles
from tests.generator.exact import around_mode, linear_gaussian, over_box
from tests.generator.judging import judged
from tests.helpers import draws, fit, planner

NONE = np.zeros(0)


@pytest.mark.parametrize("seed", range(16))
def test_a_random_model_is_right(seed):
    row = judged(seed)
    assert row["right"], row
    assert not row["warning"]


def test_the_generators_quadratures_agree_with_a_closed_form():
    """A Normal-inverse-gamma model, whose outcomes are multivariate t."""
    x, y = np.c_[np.ones(9), np.arange(9.0)], np.random.default_rng(0).normal(3, 0.5, 9)
    evidence = stats.multivariate_t(None, np.eye(9) + 100 * x @ x.T, df=4).logpdf(y)

    def log_prior(t):
        return stats.invgamma.logpdf(np.exp(2 * t), 2, scale=2) + np.log(2) + 2 * t

    def conditional(t):
        variances = np.tile(100 * np.exp(2 * t), 2)
        logp, mean, spread = linear_gaussian(x, y, np.zeros(2), variances, np.exp(t[:, 0]))
        return logp + log_prior(t[:, 0]), mean, np.diagonal(spread, axis1=1, axis2=2)

    def joint(p):
        p = np.c_[p[:, :2], np.clip(p[:, 2], -30, 30)]
        noise = np.exp(p[:, 2:])
        logp = stats.norm.logpdf(y, p[:, :2] @ x.T, noise).sum(axis=1) + log_prior(p[:, 2])
        return logp + stats.norm.logpdf(p[:, :2], 0, 10 * noise).sum(axis=1)

    first, second = over_box(conditional, [0.0]), around_mode(joint, np.zeros(3), 0.1 * np.eye(3))
    assert [first.log_evidence, second.log_evidence] == pytest.approx([evidence] * 2, abs=0.01)
    np.testing.assert_allclose(first.sd, second.sd[:2], rtol=0.01)


def vague_line(x=NONE, y=NONE):
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 1000) + pm.Normal("b", 0, 1000) * pm.Data("x", x)
        pm.Normal("y", mean, pm.HalfCauchy("noise", 5), observed=y)
    return model


def line_exactly(x, y):
    """The moments of the log of the noise, and the evidence."""

    def conditional(t):
        design, variances = np.c_[np.ones(len(x)), x], np.full((len(t), 2), 1e6)
        logp, *_ = linear_gaussian(design, y, np.zeros(2), variances, np.exp(t[:, 0]))
        return logp + stats.halfcauchy.logpdf(np.exp(t[:, 0]), 0, 5) + t[:, 0], t, 0.0

    return over_box(conditional, [0.0])


X = np.random.default_rng(0).uniform(0, 10, 12)
Y = 40 + 3 * X + np.random.default_rng(1).normal(0, 0.1, 12)


def test_a_vague_line_is_right_after_every_run():
    study = planner(vague_line(), {"x": X})
    for count in range(1, 13):
        study.tell({"x": X[count - 1]}, Y[count - 1])
        if count > 1:
            exact, log_noise = line_exactly(X[:count], Y[:count]), np.log(draws(study, "noise"))
            assert log_noise.mean() == pytest.approx(exact.mean[0], abs=0.15 * exact.sd[0])
            assert log_noise.std() == pytest.approx(exact.sd[0], rel=0.15)
            assert study.log_evidence == pytest.approx(exact.log_evidence, abs=0.2)
    assert 0 < study.log_evidence_se < 0.1
    assert study.diagnostics["log_predictive"].sum() == pytest.approx(study.log_evidence)


def test_identical_rivals_stay_level():
    study = planner(ip.compare_models({"one": vague_line(), "two": vague_line()}), {"x": X})
    study.tell(pd.DataFrame({"x": X, "y": Y}))
    assert study.model_probabilities["one"] == pytest.approx(0.5, abs=0.03)
    assert 0 < study.model_probabilities_se["one"] < 0.02


def test_refresh_mends_the_evidence_given_the_models_own_data():
    def conjugate(x, y):
        precision = 1e-4 + x @ x
        return x @ y / precision, precision**-0.5

    def sampler(draws, chains, model, **_):
        told = "y_told" in model.named_vars
        mean, sd = conjugate(*((x, y) if told else (x[:1], y[:1])))
        return fit(b=np.random.default_rng(0).normal(mean, sd, draws * chains))

    x, y = np.array([0.01, 3000.0]), np.array([0.5, 9000.0])
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b", 0, 100) * pm.Data("x", x[:1]), 1, observed=y[:1])
    study = planner(model, {"x": x}, sampler=sampler, resample_below=0)
    with pytest.warns(ip.InfoplanWarning, match="disagree about the evidence"):
        study.tell({"x": x[1]}, y[1])
    assert study.log_evidence_se > 10
    study.refresh()
    mean, sd = conjugate(x[:1], y[:1])
    exact = stats.norm.logpdf(y[1], mean * x[1], np.hypot(1, sd * x[1]))
    assert study.log_evidence == pytest.approx(exact, abs=0.05)
    assert study.log_evidence_se < 0.05


def test_refresh_says_when_it_cannot_mend_the_evidence():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b", shape=30).sum() * pm.Data("x", NONE), 1, observed=NONE)

    def sampler(draws, chains, **_):
        return fit(b=np.random.default_rng(0).normal(size=(draws * chains, 30)))

    study = planner(model, {"x": [0.01]}, sampler=sampler, draws=100)
    study.tell({"x": 0.01}, 0.2)
    before = study.log_evidence
    with pytest.warns(ip.InfoplanWarning, match="evidence could not be estimated"):
        study.refresh()
    assert study.log_evidence == before


def test_errors_come_from_the_spread_of_the_chains():
    evidence = np.array([[0.0, -5], [0.2, -7], [-0.2, -3], [0, -5]])
    particles = Particles(
        np.zeros((8, 8, 1)), np.zeros((8, 8)), evidence.ravel(), np.log([0.5] * 2)
    )
    se = evidence.std(axis=0, ddof=1) / 2
    np.testing.assert_allclose(particles.strata_se, se)
    odds = np.log(particles.masses[0] / particles.masses[1]) - 2 * np.hypot(*se)
    assert particles.least_masses[0] == pytest.approx(1 / (1 + np.exp(-odds)))


@pytest.mark.filterwarnings("ignore:.*(disagree|surprising|saturated)")
def test_a_comparison_does_not_stop_on_monte_carlo_error():
    models = {"one": vague_line(), "two": vague_line()}
    study = planner(ip.compare_models(models), {"x": X}, resample_below=0)
    study.tell(pd.DataFrame({"x": X, "y": Y}))
    assert study.model_probabilities.max() > 0.7
    assert not ip.stop.model_probability(0.7)(study, None)


@pytest.mark.parametrize("family", ["Beta", "Gamma"])
def test_a_conjugate_hierarchy_under_a_vague_shape(family):
    y = np.array([0, 0, 9, 1, 0])
    with pm.Model() as model:
        shape, unit = pm.LogNormal("shape", 0, 3), pm.Data("unit", np.zeros(0, int))
        effect = getattr(pm, family)("effect", shape, 1, shape=5)[unit]
        pm.Binomial("y", 9, effect, observed=NONE) if family == "Beta" else pm.Poisson(
            "y", effect, observed=NONE
        )

    def conditional(t):
        counts = (
            stats.betabinom(9, np.exp(t), 1) if family == "Beta" else stats.nbinom(np.exp(t), 0.5)
        )
        return counts.logpmf(y).sum(axis=1) + stats.norm.logpdf(t[:, 0], 0, 3), t, 0.0

    study, exact = planner(model, {"unit": range(5)}), over_box(conditional, [0.0], reach=10)
    study.tell(pd.DataFrame({"unit": range(5), "y": y}))
    log_shape = np.log(draws(study, "shape"))
    assert log_shape.mean() == pytest.approx(exact.mean[0], abs=0.1 * exact.sd[0])
    assert log_shape.std() == pytest.approx(exact.sd[0], rel=0.1)
    assert study.log_evidence == pytest.approx(exact.log_evidence, abs=0.15)


def test_counts_keep_their_density_at_any_log_odds():
    with pm.Model() as model:
        logit = pm.Normal("a", 0, 1e4) * pm.Data("x", NONE)
        pm.Binomial("y", 3, logit_p=logit, observed=NONE)
    problem = study_of(planner(model, {"x": [1.0]}, draws=100)).problem
    run, points = Run("", {"x": np.array(1.0)}, {"y": np.array(1)}), np.array([[-1e4], [100.0]])
    expected = np.log(3) + np.array([-1e4, -200])
    np.testing.assert_allclose(problem.log_likelihood(points, [run], ()), expected)
