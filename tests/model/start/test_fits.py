"""A model's own fit is accepted, and another model's refused, whatever the sampler records."""

import datetime

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pymc_infoplan as ip
from pymc_infoplan.core.compat import as_result, group_of
from tests.helpers import conjugate, draws, fit, planner

X, Y = np.array([11, 12, 13, 15, 16]), np.array([6.1, 6.4, 7.9, 8.2, 9.3])
DESIGN = np.column_stack([np.ones(5), X])
MEAN, COVARIANCE = conjugate(np.diag([25.0, 1.0]), DESIGN, Y, 0.5)
NEW = {"x": [1, 2]}
SAMPLERS = ["nuts", "nutpie", "numpyro", "smc", "advi"]


def line(x=X, y=Y, sd=1.0, noise=0.5):
    """The intercept and the slope have a posterior correlation of -0.99."""
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 5) + pm.Normal("b", 0, sd) * pm.Data("x", x)
        pm.Normal("y", mean, noise, observed=y)
    return model


def recorded(posterior, stats=None, observed=None, constant=None):
    """A fit with the groups that a sampler adds."""
    groups = {"posterior": group_of(posterior, "posterior")}
    if stats is not None:
        groups["sample_stats"] = group_of(fit(**stats), "posterior")
    for group, data in (("observed_data", observed), ("constant_data", constant)):
        if data is not None:
            groups[group] = xr.Dataset({name: (f"{name}_dim_0", x) for name, x in data.items()})
    return as_result(groups)


def line_fit(sampler, x=X, count=2000):
    """Exact draws, or for ADVI the best mean-field ones, with what that sampler records."""
    mean_field = np.diag(1 / np.diag(np.linalg.inv(COVARIANCE)))
    law = stats.multivariate_normal(MEAN, mean_field if sampler == "advi" else COVARIANCE)
    theta = law.rvs(count, random_state=0)
    logp = law.logpdf(theta) - 17
    records = {
        "nuts": {"lp": logp, "perf_counter_diff": np.ones(count)},
        "nutpie": {"logp": logp},
        "numpyro": {"lp": -logp.astype("float32")},
        "smc": {"beta": np.ones(4)},
        "advi": None,
    }
    return recorded(fit(a=theta[:, 0], b=theta[:, 1]), records[sampler], {"y": Y}, {"x": x})


def assert_line_posterior(study):
    theta = np.column_stack([draws(study, "a"), draws(study, "b")])
    sd = np.sqrt(np.diag(COVARIANCE))
    np.testing.assert_allclose(theta.mean(axis=0) / sd, MEAN / sd, atol=0.1)
    np.testing.assert_allclose(theta.std(axis=0), sd, rtol=0.07)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_an_own_fit_is_accepted_with_its_rows_in_any_order(sampler):
    assert_line_posterior(planner(line(X[::-1], Y[::-1]), NEW, idata=line_fit(sampler)))


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("change", [{"sd": 0.02}, {"noise": 2.0}], ids=["prior", "noise"])
def test_another_models_fit_is_refused(sampler, change):
    with pytest.raises(ip.InfoplanError, match="a prior or an input differs"):
        planner(line(**change), NEW, idata=line_fit(sampler))


@pytest.mark.parametrize(
    ("ours", "theirs", "fault"),
    [
        (X, X + 1, "other values of 'x'"),
        (X, X[:3], r"other values of 'x'.*3 against 5"),
        (X, X[::-1], "'x' in another order"),
        (1e-10 * X, 1e-9 * X, "other values of 'x'"),
        (1.7e9 + X, 1.7e9 + 2 * X, "other values of 'x'"),
    ],
    ids=["integers", "size", "order", "tiny units", "timestamps"],
)
def test_a_fit_to_other_inputs_is_refused(ours, theirs, fault):
    with pytest.raises(ip.InfoplanError, match=fault):
        planner(line(ours), NEW, idata=line_fit("smc", theirs))


def test_inputs_may_have_been_stored_with_another_dtype():
    study = planner(line(X + 1e-7), NEW, idata=line_fit("nutpie", X.astype("float32")))
    assert_line_posterior(study)


def test_a_few_particles_from_a_mean_field_fit_are_corrected_too():
    study = planner(line(), NEW, idata=line_fit("advi"), chains=1, draws=60)
    assert draws(study, "b").std() == pytest.approx(COVARIANCE[1, 1] ** 0.5, rel=0.3)


def test_a_variational_fit_that_is_still_too_wide_is_corrected():
    """The spread of its mean, which has not converged, inflates its noise fivefold."""
    rng = np.random.default_rng(0)
    y = 0.1 * stats.zscore(rng.normal(size=40))
    with pm.Model() as model:
        mean = pm.Normal("mu", 0, 10) * pm.Data("x", np.ones(40))
        pm.Normal("y", mean, pm.HalfNormal("s", 10), observed=y)
    rough = fit(mu=rng.normal(0, 0.5, 1000), s=rng.lognormal(np.log(0.52), 0.12, 1000))
    study = planner(model, NEW, idata=recorded(rough, observed={"y": y}))
    noise = np.sqrt(stats.invgamma(19, scale=y @ y / 2).median())
    assert np.median(draws(study, "s")) == pytest.approx(noise, rel=0.02)


@pytest.mark.parametrize(
    "labels",
    [
        [0.5, 1, 2],
        [1, "b", 2.5],
        np.array([0.1, 0.2, 0.3], "float32"),
        np.array(["2024-01-01", "2024-02-01", "2024-03-01"], "datetime64[D]"),
        [datetime.date(2024, 1, day) for day in (1, 2, 3)],
        pd.to_timedelta([1, 2, 3], unit="h"),
    ],
    ids=["numbers", "mixed", "float32", "days", "dates", "durations"],
)
def test_labels_are_matched_after_numpy_has_converted_them(labels):
    with pm.Model(coords={"level": labels}) as model:
        effect = pm.Normal("effect", [0, 10, 20], dims="level")
        pm.Normal("y", effect.sum() * pm.Data("x", np.zeros(0)), observed=np.zeros(0))
    values = np.random.default_rng(0).normal([20, 10, 0], 1, (4000, 3))
    coords = {"level": np.array(model.coords["level"])[::-1]}
    study = planner(model, NEW, idata=fit(coords, {"effect": ["level"]}, effect=values))
    np.testing.assert_array_equal(draws(study, "effect"), values[:, ::-1])


def test_a_recorded_density_is_checked_beside_a_new_subject():
    def subjects(sd):
        with pm.Model(coords={"subject": ["new", "old"]}) as model:
            level = pm.Normal("level", 0, sd, dims="subject")
            pm.Normal("y", level[pm.Data("who", [1])], 1, observed=[2.0])
        return model

    law = stats.norm(1, 0.5**0.5)
    old = law.rvs((4000, 1), random_state=0)
    posterior = fit({"subject": ["old"]}, {"level": ["subject"]}, level=old)
    idata = recorded(posterior, {"logp": law.logpdf(old[:, 0])}, {"y": [2.0]}, {"who": [0]})
    level = draws(planner(subjects(1), {"who": ["new"]}, idata=idata), "level")
    np.testing.assert_allclose(level.std(axis=0), [1, 0.5**0.5], rtol=0.05)
    with pytest.raises(ip.InfoplanError, match="log density is not this model's"):
        planner(subjects(3), {"who": ["new"]}, idata=idata)


def test_what_a_fit_lacks_follows_its_density_where_forward_draws_do_not():
    neighbours = np.ones((3, 3)) - np.eye(3)
    with line() as model:
        pm.CAR("field", np.zeros(3), neighbours, 0.5, 6.0)
    field = draws(planner(model, NEW, idata=line_fit("nutpie")), "field")
    covariance = np.linalg.inv(6 * (2 * np.eye(3) - 0.5 * neighbours))
    np.testing.assert_allclose(np.cov(field.T), covariance, atol=0.01)


def test_a_fit_may_hold_draws_that_rounded_to_an_edge():
    with pm.Model() as model:
        chance = pm.Beta("chance", 0.01, 0.01)
        pm.Bernoulli("y", chance * pm.Data("x", np.ones(1)), observed=[1])
    values = np.random.default_rng(0).beta(1.01, 0.01, 4000)
    assert np.mean(values == 1) > 0.5
    study = planner(model, {"x": [1.0]}, idata=fit(chance=values))
    np.testing.assert_allclose(draws(study, "chance"), values, rtol=1e-12)


def test_a_fit_that_lacks_a_vague_latent_of_the_data_is_refused():
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 5) + pm.Normal("b") * pm.Data("x", X)
        precision = pm.Gamma("precision", 0.001, 0.001, shape=3)
        pm.Normal("y", mean, tau=precision.sum(), observed=Y)
    with pytest.raises(ip.InfoplanError, match="'precision', which data touch"):
        planner(model, NEW, idata=line_fit("nutpie"))


def test_an_own_fit_whose_chains_have_collapsed_is_corrected():
    rng, factor = np.random.default_rng(0), np.linalg.cholesky(COVARIANCE)
    centres = np.repeat([[0.9, 0], [1.1, 1], [1.5, -1], [1.7, 0]], 500, axis=0)
    theta = MEAN + (centres + 0.2 * rng.standard_normal((2000, 2))) @ factor.T
    idata = recorded(fit(a=theta[:, 0], b=theta[:, 1]), {"beta": np.ones(4)})
    assert_line_posterior(planner(line(), NEW, idata=idata))


def test_a_fit_that_the_model_rules_out_is_refused():
    with line() as model:
        pm.Potential("falling", pm.math.switch(model["b"] < -1e6, 0, -np.inf))
    with pytest.raises(ip.InfoplanError, match="impossible under this model"):
        planner(model, NEW, idata=line_fit("smc"), draws=100)
