"""What ArviZ and PyMC make of a study."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pymc_infoplan as ip
from tests.helpers import conjugate, draws, rough_planner
from tests.model.test_columns import NEW, design, trial
from tests.study.problems import fresh

X, Y = np.array([-1.0, 0.0, 0.5, 1.0, 2.0, 1.5]), np.array([-0.5, 0.8, 0.4, 2.0, 2.5, 1.0])


def pointwise(study):
    [values] = study.to_arviz(log_likelihood=True).log_likelihood.data_vars.values()
    return values


def flat(values):
    return values.to_numpy().reshape(-1, values.shape[-1])


def test_loo_agrees_with_leaving_each_run_out():
    study, rows = fresh("line"), np.c_[np.ones(6), X]
    with pytest.raises(ip.OptionError, match="there are none yet"):
        study.to_arviz(log_likelihood=True)
    study.tell(pd.DataFrame({"x": X, "y": Y}))
    exact = 0
    for i, row in enumerate(rows):
        mean, covariance = conjugate(np.eye(2), np.delete(rows, i, 0), np.delete(Y, i))
        exact += stats.norm.logpdf(Y[i], row @ mean, np.sqrt(1 + row @ covariance @ row))
    result = az.loo(study.to_arviz(log_likelihood=True))
    elpd = result.elpd if hasattr(result, "elpd") else result.elpd_loo
    assert elpd == pytest.approx(exact, abs=0.15)
    assert pointwise(study).name == "y_told"


def test_a_run_counts_the_outcome_that_it_measured():
    study = fresh("measure")
    study.tell({"x": 0.5, "measure": "y"}, 0.3)
    study.tell({"x": 1.5, "measure": "count"}, 2)
    a = draws(study, "a")
    expected = np.c_[stats.norm.logpdf(0.3, 0.5 * a), stats.poisson.logpmf(2, np.exp(0.75 * a))]
    np.testing.assert_allclose(flat(pointwise(study)), expected)


def test_a_rows_own_latent_is_integrated_out_of_old_and_new_rows():
    with pm.Model() as model:
        x = pm.Data("x", X[:5])
        pm.Normal(
            "y", pm.Normal("b") * x + pm.Normal("own", 0, 0.6, shape=x.shape), 0.8, observed=Y[:5]
        )
    study = rough_planner(model, {"x": [1.0]}, resample_below=0.0, temper=False)
    study.tell({"x": X[5]}, Y[5], run_id="last")
    found = pointwise(study)
    assert found["observation"].to_numpy().tolist() == [*(f"y[{i}]" for i in range(5)), "last"]
    expected = stats.norm.logpdf(Y, draws(study, "b")[:, None] * X)
    np.testing.assert_allclose(flat(found), expected, atol=1e-4)


def test_dependent_rows_are_each_given_the_others():
    shape = np.exp(-((X[:, None] - X) ** 2)) + 0.1 * np.eye(6)
    with pm.Model() as model:
        pm.MvNormal("y", pm.Normal("level") * np.ones(6), shape, observed=Y)
    study = rough_planner(model, ip.Rows("y", measured=np.arange(6) < 5))
    level, joint = draws(study, "level")[:, None], stats.multivariate_normal
    whole = joint(cov=shape[:5, :5]).logpdf(Y[:5] - level)
    for i, found in enumerate(flat(pointwise(study)).T):
        rest = np.delete(np.arange(5), i)
        others = joint(cov=shape[np.ix_(rest, rest)]).logpdf(Y[rest] - level)
        np.testing.assert_allclose(found, whole - others)


def test_rival_models_are_refused():
    with pytest.raises(ip.OptionError, match="a planner for each"):
        fresh("comparison").to_arviz(log_likelihood=True)


def predicted(study, data, **coords):
    with study.to_model():
        pm.set_data(data, coords=coords)
        result = pm.sample_posterior_predictive(
            study.to_arviz(), var_names=["y"], predictions=True, random_seed=1, progressbar=False
        )
    return flat(result.predictions["y"])


def test_pymc_predicts_from_a_model_that_had_no_data():
    study, new = fresh("line"), np.array([-3.0, 4.0])
    study.tell(pd.DataFrame({"x": X, "y": Y}))
    mean, covariance = conjugate(np.eye(2), np.c_[np.ones(6), X], Y)
    found, rows = predicted(study, {"x": new}), np.c_[np.ones(2), new]
    np.testing.assert_allclose(found.mean(axis=0), rows @ mean, atol=0.15)
    np.testing.assert_allclose(
        found.var(axis=0), 1 + np.diag(rows @ covariance @ rows.T), rtol=0.12
    )


def test_pymc_predicts_from_columns_that_were_built_in():
    study = trial()
    found = predicted(study, {"dose_data": NEW.dose, "site_data": [1, 2, 0]}, obs=range(3))
    theta = np.c_[draws(study, "dose"), draws(study, "effect")]
    np.testing.assert_allclose(found.mean(axis=0), design(NEW) @ theta.mean(axis=0), atol=0.1)
