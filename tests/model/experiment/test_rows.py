"""Rows of an existing outcome, Gaussian processes, and new groups from a population's fit."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_infoplan as ip
from tests import helpers
from tests.helpers import (
    assert_scores,
    conjugate,
    draws,
    fit,
    linear_mi,
    normal_nodes,
    planner,
    table_mi,
    told_logp,
)

X, Y = np.array([-1.0, 0.0, 1.0, 4.0]), np.array([0.3, 1.1, 1.6, 3.2])
DESIGN, UNITS = np.c_[np.ones(4), X], ["p", "q", "r", "s"]
SITES = np.array([0.0, 0.3, 1.0, 2.5])


def units(outcome=lambda mean, **k: pm.Normal("y", mean, 1, **k)):
    with pm.Model(coords={"unit": UNITS}) as model:
        outcome(DESIGN @ pm.Normal("theta", shape=2), observed=Y, dims="unit")
    return model


def test_rows_ignore_the_models_values_and_are_measured_once():
    study = planner(units(), ip.Rows("y"))
    plan = study.ask()
    assert_scores(plan, linear_mi(np.eye(2), DESIGN))
    assert (plan.action, plan.label, list(plan.scores.index)) == ({"row": "s"}, "s", UNITS)
    study.tell(plan, -2.0)
    mean, covariance = conjugate(np.eye(2), DESIGN[3:], np.array([-2.0]))
    np.testing.assert_allclose(draws(study, "theta").mean(axis=0), mean, atol=0.06)
    assert_scores(study.ask({"row": UNITS[:3]}), linear_mi(covariance, DESIGN[:3]))
    assert study.ask().scores["utility"]["s"] == -np.inf
    assert told_logp(study, theta=np.array([0.1, 0.2])) == pytest.approx(stats.norm.logpdf(-2, 0.9))
    for row, message in (("s", "measured already"), ("z", "'z'"), (0, "labels")):
        with pytest.raises(ip.InfoplanError, match=message):
            study.tell({"row": row}, 0.0)
    assert study.run(lambda row: 0.0, 9).steps == 3


def test_measured_rows_count_as_data():
    measured = np.array([True, False, False, True])
    mean, covariance = conjugate(np.eye(2), DESIGN[measured], Y[measured])
    exact = np.random.default_rng(0).multivariate_normal(mean, covariance, 4000)

    def sampler(*, model, **options):
        logp = model.compile_logp(mode="FAST_COMPILE")
        posterior = stats.multivariate_normal(mean, covariance)
        assert np.ptp([logp({"theta": x}) - posterior.logpdf(x) for x in exact[:3]]) < 1e-8
        return fit(theta=exact)

    study = planner(units(), ip.Rows("y", measured), sampler=sampler)
    assert_scores(study.ask(), linear_mi(covariance, DESIGN[~measured]))
    study.tell({"row": "q"}, 3.0)
    mean, _ = conjugate(np.eye(2), DESIGN[[0, 3, 1]], np.r_[Y[measured], 3])
    assert study.diagnostics["resampled"][0]
    np.testing.assert_allclose(draws(study, "theta").mean(axis=0), mean, atol=0.05)
    with pytest.raises(ip.InfoplanError, match="idata is a fit to values"):
        planner(units(), ip.Rows("y", measured), idata=fit(theta=exact))
    with pytest.raises(ip.InfoplanError, match="4 booleans"):
        planner(units(), ip.Rows("y", [0, 3]))


def test_rows_of_a_distribution_with_components():
    def censored(mean, **options):
        pm.Censored("y", pm.Normal.dist(mean, 1), None, np.array([50, 50, 50, -50.0]), dims="unit")

    assert_scores(
        planner(units(censored), ip.Rows("y")).ask(), linear_mi(np.eye(2), DESIGN) * [1, 1, 1, 0]
    )


def test_a_rows_own_latent_is_integrated_out_unless_it_is_the_target():
    spread = np.array([3.0, 0.5, 1, 1])

    def noisy(mean, **options):
        pm.Normal("y", mean + spread * pm.Normal("own", dims="unit"), 1, **options)

    study = planner(units(noisy), ip.Rows("y"), draws=250)
    assert_scores(study.ask(), np.log1p((1 + X**2) / (1 + spread**2)) / 2)
    study.tell({"row": "p"}, 4.0)
    assert draws(study, "own")[:, 0].mean() == pytest.approx(1, abs=0.08)
    study = planner(units(noisy), ip.Rows("y"), target=["theta", "own"])
    assert_scores(study.ask(), np.log(2 + X**2 + spread**2) / 2)


def kernel(a, b, scale=1.0):
    return np.exp(-0.5 * np.subtract.outer(a, b) ** 2 / scale**2)


def conditional(scale, old, values, new):
    """The mean and sd of a new row of a Gaussian process with noise of sd 0.3."""
    weights = np.linalg.solve(
        kernel(old, old, scale) + 0.09 * np.eye(len(old)), kernel(old, new, scale)
    )
    return weights @ values, np.sqrt(1.09 - weights @ kernel(old, new, scale))


@pytest.mark.parametrize("route", ["data", "no rows", "rows"])
def test_a_marginal_gaussian_process_predicts_given_the_history(route):
    count = {"data": 1, "no rows": 0, "rows": 4}[route]
    old, values = SITES[:count], Y[:count]
    with pm.Model() as model:
        gp = pm.gp.Marginal(cov_func=pm.gp.cov.ExpQuad(1, pm.math.exp(pm.Normal("log_scale"))))
        gp.marginal_likelihood("y", pm.Data("X", old[:, None]), values, sigma=0.3)
    planner = partial(helpers.planner, target="log_scale")
    if route == "data":  # one row says nothing about the length scale
        prior = fit(log_scale=np.random.default_rng(0).normal(size=4000))
        study, told = planner(model, {"X": SITES[2:, None]}, idata=prior), {"X": SITES[1:2]}
    elif route == "no rows":
        study, told = planner(model, {"X": SITES[2:, None]}), {"X": SITES[1:2]}
        study.tell({"X": SITES[:1]}, Y[0])
    else:
        study, told = planner(model, ip.Rows("y")), {"row": 1}
        study.tell({"row": 0}, Y[0])
    before = study.log_evidence
    study.tell(told, Y[1])

    z, prior = normal_nodes()
    likelihood = np.array(
        [stats.norm.pdf(Y[1], *conditional(s, SITES[:1], Y[:1], SITES[1])) for s in np.exp(z)]
    )
    weights, y = prior * likelihood / (prior @ likelihood), np.arange(-7, 8, 0.05)
    assert study.log_evidence - before == pytest.approx(np.log(prior @ likelihood), abs=0.03)
    tables = [
        [stats.norm.pdf(y, *conditional(s, SITES[:2], Y[:2], x)) for s in np.exp(z)]
        for x in SITES[2:]
    ]
    plan = study.ask({"row": [2, 3]} if route == "rows" else None)
    assert_scores(plan, [table_mi(0.05 * np.transpose(table), weights) for table in tables])
    exact = np.log(likelihood[100]) + (route != "data") * stats.norm.logpdf(Y[0], 0, 1.09**0.5)
    assert told_logp(study, log_scale=0.0) == pytest.approx(exact, abs=1e-4)


@pytest.mark.parametrize("reparameterize", [True, False])
def test_a_latent_gaussian_process_cannot_take_x_as_the_action(reparameterize):
    with pm.Model() as model:
        gp = pm.gp.Latent(cov_func=pm.gp.cov.ExpQuad(1, 1.0))
        f = gp.prior("f", pm.Data("X", SITES[:, None]), reparameterize=reparameterize)
        pm.Normal("y", f, 0.3, observed=Y)
    with pytest.raises(ip.InfoplanError, match=r"(?s)over all sites.*f\[pm.Data"):
        planner(model, {"X": SITES[:, None]})


def test_a_latent_gaussian_process_over_all_sites():
    with pm.Model() as model:
        f = pm.gp.Latent(cov_func=pm.gp.cov.ExpQuad(1, 1.0)).prior("f", SITES[:, None])
        pm.Normal("y", f[pm.Data("site", np.zeros(0, int))], 0.3, observed=np.zeros(0))
    study = planner(model, {"site": range(4)})
    study.tell({"site": 0}, 1.0)
    _, covariance = conjugate(kernel(SITES, SITES), np.eye(4)[:1], np.ones(1), 0.3)
    assert_scores(study.ask(), linear_mi(covariance, np.eye(4), 0.3))


def test_a_hilbert_space_gaussian_process_inside_its_domain():
    with pm.Model() as model:
        gp = pm.gp.HSGP(m=[15], c=4, cov_func=pm.gp.cov.ExpQuad(1, 1.0))
        pm.Normal("y", gp.prior("f", pm.Data("X", SITES[:, None])), 0.3, shape=model["X"].shape[0])
    new = np.array([0.1, 1.2, 2.4])
    study = planner(model, {"X": new[:, None]}, outcomes="y")
    study.tell({"X": [0.0]}, 1.0)
    assert_scores(study.ask(), [np.log(conditional(1, SITES[:1], Y[:1], x)[1] / 0.3) for x in new])


@pytest.mark.parametrize("linearised", [False, True])
def test_a_hilbert_space_gaussian_process_refuses_actions_outside_its_domain(linearised):
    with pm.Model() as model:
        x = pm.Data("X", [[0.0, 10.0], [2.0, 14.0]])
        gp = pm.gp.HSGP(m=[3, 3], c=2, cov_func=pm.gp.cov.ExpQuad(2, 1.0))
        if linearised:
            basis, spectrum = gp.prior_linearized(x)
            f = basis @ (spectrum * pm.Normal("b", shape=9))
        else:
            f = gp.prior("f", x)
        pm.Normal("y", f + 0.5 * pt.sin(2 * (x[:, 1] + 4)), 0.3, shape=x.shape[0])
    study = planner(model, {"X": np.array([[-1.0, 8.0], [3.0, 16.0]])}, outcomes="y")
    with pytest.raises(ip.InfoplanError, match=r"3\.1.*outside the domain.*reaches 2 "):
        study.ask({"X": np.array([[0.0, 12.0], [3.1, 12.0]])})
    with pytest.raises(ip.InfoplanError, match=r"7\.9.*outside the domain.*reaches 4 "):
        study.tell({"X": [0.0, 7.9]}, 1.0)


def population(subjects, seen=(0, 1)):
    with pm.Model(coords={"subject": subjects}) as model:
        theta = pm.Normal("theta", pm.Normal("mu"), 1, dims="subject")
        pm.Normal("y", theta[pm.Data("who", np.array(seen))], 1, observed=[1.0, 2.0])
    return model


def test_a_new_subject_is_drawn_from_the_population():
    prior = np.eye(4) + 1 - np.diag([1, 0, 0, 0])  # mu, ann, bo, cy
    mean, covariance = conjugate(prior, np.eye(4)[1:3], np.array([1.0, 2.0]))
    exact = np.random.default_rng(0).multivariate_normal(mean, covariance, 4000)
    idata = fit(
        {"subject": ["bo", "ann"]}, {"theta": ["subject"]}, mu=exact[:, 0], theta=exact[:, [2, 1]]
    )
    study = planner(population(["ann", "bo", "cy"]), {"who": ["ann", "cy"]}, idata=idata)
    assert_scores(study.ask(), linear_mi(covariance, np.eye(4)[[1, 3]]))
    np.testing.assert_allclose(draws(study, "theta").mean(axis=0), mean[1:], atol=0.07)

    with pytest.raises(ip.InfoplanError, match="'theta', which data touch"):
        planner(population(["ann", "bo", "cy"], seen=(0, 2)), {"who": ["ann"]}, idata=idata)
    with pytest.raises(ip.InfoplanError, match="'bo', not in 'subject'"):
        planner(population(["ann", "cy"]), {"who": ["ann"]}, idata=idata)
    with pytest.raises(ip.InfoplanError, match="'mu'"):
        planner(population(["ann", "bo"]), {"who": ["ann"]}, idata=fit(theta=exact[:, 1:3]))
