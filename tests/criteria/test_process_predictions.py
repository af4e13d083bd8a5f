"""Predictions for Gaussian processes."""

import numpy as np
import pymc as pm
import pytensor
import pytest
from scipy import stats

import pymc_infoplan as ip
from tests.criteria.test_predictions import assert_close, information, side
from tests.helpers import fit, planner

OLD, Y = np.array([0, 0.5, 1, 5, 5.5]), np.array([0.3, 0.8, 0.9, -0.7, -0.4])
NEW = np.array([0.7, 2.2, 3, 4.2])
ACTIONS = {"X": NEW[:, None]}


def kernel(first, second, scale=1.0):
    return np.exp(-(np.subtract.outer(first, second) ** 2) / (2 * scale**2))


def given_data(scale=1.0):
    """The function's mean and covariance at the new inputs."""
    gain = np.linalg.solve(kernel(OLD, OLD, scale) + 0.09 * np.eye(5), kernel(OLD, NEW, scale)).T
    return gain @ Y, kernel(NEW, NEW, scale) - gain @ kernel(OLD, NEW, scale)


def known_scale(covariance):
    total = np.diag(covariance) + 0.09
    return -np.log1p(-(covariance**2) / np.outer(total, total)).mean(axis=1) / 2


def marginal(conditional=False):
    with pm.Model() as model:
        gp = pm.gp.Marginal(cov_func=pm.gp.cov.ExpQuad(1, pm.math.exp(pm.Normal("s", 0, 1e-3))))
        gp.marginal_likelihood("y", pm.Data("X", OLD[:, None]), Y, sigma=0.3)
        if conditional:
            pm.Deterministic("top", gp.conditional("f", NEW[:, None]).max())
    return model


def start():
    return {"idata": fit(s=np.random.default_rng(0).normal(0, 1e-3, 1000)), "draws": 250}


@pytest.mark.parametrize("conditional", [False, True])
def test_the_process_s_own_covariance_counts(conditional):
    study = planner(marginal(conditional), ACTIONS, target=ip.Predictions(), **start())
    mean, covariance = given_data()
    assert_close(study.ask(), known_scale(covariance), 0.005)

    sd = np.sqrt(np.diag(covariance))
    rho = covariance / np.outer(np.hypot(sd, 0.3), sd)
    sides = [np.mean(list(map(side, row, (0.5 - mean) / sd))) for row in rho]
    assert_close(study.ask(target=ip.Predictions(threshold=0.5)), sides, 0.01)

    for noise in (False, True):
        draws = study.predict(ACTIONS, noise=noise).to_numpy().reshape(-1, 4)
        assert draws.mean(axis=0) == pytest.approx(mean, abs=0.1)
        assert np.cov(draws.T) == pytest.approx(
            covariance + 0.09 * noise * np.eye(4), rel=0.1, abs=0.06
        )
        assert draws[:, 0].var() == pytest.approx(covariance[0, 0] + 0.09 * noise, rel=0.15)


def test_a_batch_and_a_box():
    study = planner(marginal(), ACTIONS, target=ip.Predictions(), **start())
    assert 2 < study.ask(ip.Box(X=([0], [5.5]))).action["X"][0] < 4
    plan, covariance = study.ask(batch=2), given_data()[1]
    picks = [list(NEW).index(x[0]) for x in plan.actions["X"]]
    gain = np.linalg.solve(covariance[np.ix_(picks, picks)] + 0.09 * np.eye(2), covariance[picks])
    left = np.diag(covariance - covariance[:, picks] @ gain)
    exact = np.log((np.diag(covariance) + 0.09) / (left + 0.09)).mean() / 2
    assert plan.mi == pytest.approx(exact, abs=0.01)


def test_a_threshold_that_is_in_doubt_at_few_of_many_inputs():
    target = ip.Predictions({"X": np.r_[NEW[2], np.full(599, 0.5)][:, None]}, threshold=-1.0)
    plan = planner(marginal(), ACTIONS, target=target, **start()).ask()
    mean, covariance = given_data()
    sd = np.sqrt(np.diag(covariance))
    exact = side(sd[2] / np.hypot(sd[2], 0.3), (-1 - mean[2]) / sd[2]) / 600
    assert plan.action["X"][0] == NEW[2] and plan.mi == pytest.approx(exact, rel=0.1)


def test_an_unknown_amplitude():
    with pm.Model() as model:
        size = pm.math.exp(pm.Normal("s", 0, 0.7))
        gp = pm.gp.Marginal(cov_func=size**2 * pm.gp.cov.ExpQuad(1, 1.0))
        gp.marginal_likelihood("y", pm.Data("X", np.zeros((0, 1))), np.zeros(0), sigma=0.3)
    grid = np.sinh(np.linspace(-5, 5, 101)) / 3
    steps, points = np.gradient(grid), np.stack(np.meshgrid(grid, grid), axis=2)

    def pair(shared):
        tables = [
            stats.norm.pdf(s, 0, 0.7)
            * stats.multivariate_normal(cov=np.exp(2 * s) * shared + 0.09 * np.eye(2)).pdf(points)
            for s in np.linspace(-2.1, 2.1, 22)
        ]
        table = sum(tables) * np.outer(steps, steps)
        return information(table / table.sum())

    exact = [np.mean([pair(kernel([x, u], [x, u])) for u in NEW[1:]]) for x in NEW + 0.3]
    target = ip.Predictions({"X": NEW[1:, None]})
    assert_close(planner(model, {"X": NEW[:, None] + 0.3}, target=target).ask(), exact, 0.04)


def test_no_target_warns_and_rows_are_refused():
    with pytest.warns(ip.InfoplanWarning, match="learn only its hyperparameters"):
        planner(marginal(), ACTIONS, **start())
    with pytest.raises(ip.OptionError, match="Rows whose rows depend on each other"):
        planner(marginal(), ip.Rows("y"), target=ip.Predictions())


def test_a_hilbert_space_process():
    with pm.Model() as model, pytensor.config.change_flags(mode="FAST_COMPILE"):  # HSGP evaluates X
        gp, x = (
            pm.gp.HSGP(m=[25], c=3, cov_func=pm.gp.cov.ExpQuad(1, 1.0)),
            pm.Data("X", OLD[:, None]),
        )
        pm.Normal("y", gp.prior("f", x), 0.3, shape=x.shape[0])
        gp.conditional("g", NEW[:, None])
    study = planner(model, ACTIONS, outcomes="y", target=ip.Predictions())
    assert_close(study.ask(), known_scale(kernel(NEW, NEW)))
