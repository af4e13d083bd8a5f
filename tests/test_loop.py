"""The closed loop against closed forms."""

from functools import partial

import arviz as az
import matplotlib
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import rich
from scipy import stats

import pymc_infoplan as ip
from pymc_infoplan.core import progress
from tests.helpers import (
    assert_scores,
    conjugate,
    draws,
    line_model,
    linear_mi,
    linear_model,
    planner,
)

SCALES = np.array([100.0, 1.0, 0.01])
COVARIANCE = np.array([[1, 0.8, -0.3], [0.8, 1, 0.1], [-0.3, 0.1, 1]]) * np.outer(SCALES, SCALES)
DESIGNS = np.random.default_rng(0).normal(size=(12, 3)) / SCALES * np.geomspace(0.1, 9, 12)[:, None]


@pytest.fixture(scope="module")
def linear():
    return planner(linear_model(COVARIANCE), {"x": DESIGNS})


@pytest.fixture(scope="module")
def line():
    return planner(line_model(), {"x": np.linspace(-2, 3, 6)})


def test_first_scores_match_the_closed_form(linear):
    exact, plan = linear_mi(COVARIANCE, DESIGNS), linear.ask()
    assert 1.5 < exact.max() < 2.2
    np.testing.assert_allclose(plan.scores["mi"], exact, atol=0.05)
    assert plan.label == np.argmax(exact)
    assert plan.scores["p_best"].sum() == pytest.approx(1)


@pytest.mark.parametrize("seed", [1, 2])
def test_fifty_tells_match_the_conjugate_posterior(linear, seed):
    study, rng = linear.copy(random_seed=seed), np.random.default_rng(seed)
    truth = rng.multivariate_normal(np.zeros(3), COVARIANCE)
    assert study.run(lambda x: x @ truth + rng.normal(), 50).steps == 50
    x, y = np.stack(study.history["x"]), study.history["y"].to_numpy()
    mean, covariance = conjugate(COVARIANCE, x, y)
    sd, theta = np.sqrt(np.diag(covariance)), draws(study, "theta")
    assert np.abs((theta.mean(axis=0) - mean) / sd).max() < 0.1
    np.testing.assert_allclose(theta.std(axis=0), sd, rtol=0.07)
    evidence = stats.multivariate_normal(cov=x @ COVARIANCE @ x.T + np.eye(50)).logpdf(y)
    assert study.log_evidence == pytest.approx(evidence, abs=0.3)
    np.testing.assert_allclose(study.ask().scores["mi"], linear_mi(covariance, DESIGNS), atol=0.05)
    assert study.diagnostics["resampled"].sum() > 0


def test_one_sharp_observation_is_tempered_in():
    study = planner(line_model(noise=1e-3), {"x": [0.0]})
    study.tell({"x": 0.0}, 1.5)
    assert study.diagnostics["stages"][0] > 3
    assert draws(study, "a").std() == pytest.approx(1e-3, rel=0.07)
    assert draws(study, "b").std() == pytest.approx(1, rel=0.07)
    assert study.log_evidence == pytest.approx(stats.norm.logpdf(1.5), abs=0.15)


def test_two_modes_keep_their_proportion():
    with pm.Model() as model:
        x = pm.Data("x", np.zeros(0))
        theta = pm.Normal("theta", 0.4, 1)
        pm.Normal("y", x * theta**2, 0.5, observed=np.zeros(0))
    study, rng = planner(model, {"x": [0.5, 1.0]}), np.random.default_rng(0)
    study.run(lambda x: x * 1.5**2 + 0.5 * rng.normal(), 30)
    grid = np.linspace(-3, 3, 6001)
    x, y = study.history["x"].to_numpy()[:, None], study.history["y"].to_numpy()[:, None]
    density = np.exp(stats.norm.logpdf(grid, 0.4) + stats.norm.logpdf(y, x * grid**2, 0.5).sum(0))
    exact = density[grid < 0].sum() / density.sum()
    assert 0.15 < exact < 0.3
    assert np.mean(draws(study, "theta") < 0) == pytest.approx(exact, abs=0.035)


@pytest.fixture(scope="module")
def with_data():
    x, y = np.array([-1.0, 0.0, 1.0, 2.0]), np.array([0.3, 1.1, 1.6, 3.2])
    with pm.Model(coords={"obs": list("pqrs")}) as model:
        data = pm.Data("x", x, dims="obs")
        a, b = pm.Normal("a"), pm.Normal("b")
        pm.Deterministic("mu", a + b * data, dims="obs")
        pm.Normal("y", model["mu"], 1, observed=pm.Data("seen", y, dims="obs"), dims="obs")
    return model, x, y, planner(model, {"x": [-3.0, 3.0]})


def assert_line(a, b, x, y):
    mean, covariance = conjugate(np.eye(2), np.c_[np.ones(len(x)), x], np.asarray(y))
    sd = np.sqrt(np.diag(covariance))
    assert np.abs((np.array([a.mean(), b.mean()]) - mean) / sd).max() < 0.12
    np.testing.assert_allclose([a.std(), b.std()], sd, rtol=0.08)


def test_own_and_told_data_each_count_once(with_data):
    model, x, y, start = with_data
    study = start.copy()
    study.tell(pd.DataFrame({"x": [-3.0, 3.0, 3.0], "y": [-2.0, 4.5, 3.5]}))
    x, y = np.r_[x, -3, 3, 3], np.r_[y, -2, 4.5, 3.5]
    assert_line(draws(study, "a"), draws(study, "b"), x, y)

    told = study.to_model()
    assert told.named_vars_to_dims["y_told"] == ("run",)
    refit = pm.sample(model=told, chains=2, draws=1500, cores=1, random_seed=0, progressbar=False)
    assert_line(refit.posterior["a"].to_numpy(), refit.posterior["b"].to_numpy(), x, y)
    evidence = study.log_evidence
    study.refresh()
    assert_line(draws(study, "a"), draws(study, "b"), x, y)
    assert study.log_evidence == evidence
    assert set(model.named_vars) == {"x", "a", "b", "mu", "seen", "y"}


def test_idata_counts_once_and_must_fit_this_model(with_data):
    model, x, y, _ = with_data
    idata = pm.sample(model=model, chains=2, draws=1000, cores=1, random_seed=0, progressbar=False)
    study = planner(model, {"x": [-3.0, 3.0]}, idata=idata)
    study.tell({"x": -3.0}, -2.0)
    assert_line(draws(study, "a"), draws(study, "b"), np.r_[x, -3], np.r_[y, -2])

    with pytest.raises(ip.InfoplanError, match="other values of 'y'"):
        planner(line_model(), {"x": [1.0]}, idata=idata)
    with pm.Model() as shifted:
        pm.Normal("y", pm.Normal("a") + pm.Normal("b") * pm.Data("x", x + 1), 1, observed=y)
    with pytest.raises(ip.InfoplanError, match="other values of 'x'"):
        planner(shifted, {"x": [1.0]}, idata=idata)
    with pm.Model() as wider:
        pm.Normal("y", pm.Normal("a", 0, 9) + pm.Normal("b") * pm.Data("x", x), 1, observed=y)
    with pytest.raises(ip.InfoplanError, match="a prior or an input differs"):
        planner(wider, {"x": [1.0]}, idata=idata)


def test_arviz_reads_the_export(with_data):
    matplotlib.use("Agg")
    study = with_data[3].copy()
    study.run(lambda x: 1 + x, 2)
    result = study.to_arviz()
    assert list(az.summary(result).index[:3]) == ["a", "b", "mu[p]"]
    assert result.posterior["mu"].dims == ("chain", "draw", "obs")
    np.testing.assert_array_equal(result.observed_data["y_told"], study.history["y"])
    np.testing.assert_array_equal(result.constant_data["x_told"].run, study.history["run_id"])
    assert result.steps["ess"].shape == (2,)
    assert az.plot_trace(result, var_names=["a"]) is not None
    assert az.plot_forest(result, var_names=["mu"]) is not None


def test_the_model_is_read_once_and_never_changed():
    model = line_model()
    before = model.str_repr(), list(model.named_vars), model["x"].get_value().shape
    study = planner(model, {"x": [1.0, 2.0]}, draws=200)
    study.run(lambda x: x, 3)
    study.to_model(), study.to_arviz()
    assert (model.str_repr(), list(model.named_vars), model["x"].get_value().shape) == before
    scores = study.ask().scores
    model.set_data("x", np.ones(5))
    pd.testing.assert_frame_equal(study.ask().scores, scores)


def test_a_seed_fixes_the_study_whatever_is_looked_at():
    def study(seed, curious, cores):
        made = planner(line_model(), {"x": np.linspace(-2, 3, 80)}, random_seed=seed, cores=cores)
        for step in range(5):
            if curious:
                made.ask(), made.to_arviz(), made.posterior("a"), made.ask({"x": [9.0]})
            made.tell(made.ask(), 0.5 * step)
        return made

    first, second, other = study(3, False, 1), study(3, True, 2), study(4, False, 1)
    pd.testing.assert_frame_equal(first.history[["x", "y"]], second.history[["x", "y"]])
    pd.testing.assert_frame_equal(first.ask().scores, second.ask().scores, check_exact=True)
    np.testing.assert_array_equal(first.posterior("a"), second.posterior("a"))
    assert not np.array_equal(first.posterior("a"), other.posterior("a"))


def test_a_copy_continues_identically_and_independently(line):
    first = line.copy()
    first.tell({"x": 1.0}, 2.0)
    second = first.copy()
    first.run(lambda x: 1 + x, 3)
    assert len(second.history) == 1
    second.run(lambda x: 1 + x, 3)
    np.testing.assert_array_equal(first.posterior("b"), second.posterior("b"))


def test_one_question_one_answer():
    plan = ip.plan_next_action(line_model(), pd.DataFrame({"x": [0, 2]}, ["near", "far"]))
    assert (plan.action, plan.label) == ({"x": 2}, "far")
    assert_scores(plan, 0.5 * np.log([2, 6]))
    assert "x=2" in repr(plan)
    plan.scores.loc[:, "mi"] = 0
    assert plan.scores["mi"].max() == plan.mi
    with pytest.raises(AttributeError):
        plan.mi = 0


def test_long_work_shows_a_progress_bar(line, monkeypatch, capsys):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(rich, "_console", None)
    line.copy().run(lambda x: x, 2)
    assert capsys.readouterr().out == ""
    planner(line_model(), {"x": [3.0]}, progressbar=True).run(lambda x: x, 2)
    shown = capsys.readouterr().out
    assert "Running" in shown and "Updating" in shown


def exact_move(points, *, logp, history, rng):
    x = np.c_[np.ones(len(history)), history["x"]]
    mean, covariance = conjugate(np.eye(2), x, history["y"].to_numpy())
    fresh = rng.multivariate_normal(mean, covariance, len(points["a"]))
    result = {"a": fresh[:, 0], "b": fresh[:, 1]}
    assert np.std(logp(result) - stats.multivariate_normal(mean, covariance).logpdf(fresh)) < 1e-8
    return result


@pytest.mark.parametrize("move", [pm.NUTS, pm.Metropolis, pm.Slice, exact_move])
def test_chosen_moves_keep_the_posterior(move):
    study = planner(
        line_model(), {"x": [1.0]}, move=move, draws=200, chains=2, temper=move is not exact_move
    )
    study.tell({"x": 2.0}, 2.5)
    assert study.diagnostics["resampled"][0] >= 2
    b = draws(study, "b")
    assert len(np.unique(b)) > 250
    assert b.mean() == pytest.approx(5 / 6, abs=0.13)
    assert b.std() == pytest.approx(np.sqrt(1 / 3), rel=0.15)


def test_a_move_function_sees_the_natural_scale():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 1) * pm.Data("t", np.zeros(0)), observed=np.zeros(0))

    def move(points, *, logp, history, rng):
        exact = stats.gamma(2 + history["y"].sum(), scale=1 / (1 + history["t"].sum()))
        fresh = {"rate": exact.rvs(len(points["rate"]), random_state=rng)}
        assert np.std(logp(fresh) - exact.logpdf(fresh["rate"])) < 1e-8
        assert logp({"rate": np.array([-1.0])}) == -np.inf
        return fresh

    study = planner(model, {"t": [20.0]}, move=move, temper=False)
    study.tell({"t": 20.0}, 61)
    assert draws(study, "rate").mean() == pytest.approx(3, abs=0.03)


def test_particles_can_start_from_pymcs_sequential_monte_carlo():
    with pm.Model() as model:
        x = pm.Data("x", [1.0, 2.0])
        pm.Normal("y", pm.Normal("b") * x, 1, observed=[0.5, 1.5])
    study = planner(model, {"x": [1.0, 3.0]}, sampler=partial(pm.sample_smc, cores=1), chains=2)
    study.tell({"x": 3.0}, 2.0)
    mean, variance = conjugate(np.eye(1), np.array([[1.0], [2], [3]]), np.array([0.5, 1.5, 2]))
    assert draws(study, "b").mean() == pytest.approx(mean[0], abs=0.04)
    assert draws(study, "b").var() == pytest.approx(variance[0, 0], rel=0.15)
