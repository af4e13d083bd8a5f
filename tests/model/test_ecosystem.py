"""Models from pymc-bart, pymc-extras and pymc-marketing, wherever those are installed."""

import functools

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_infoplan as ip
from tests.helpers import draws, fit, planner, rough_planner, run_density

SAMPLER = functools.partial(pm.sample, tune=300, cores=1, compute_convergence_checks=False)
QUIET = {"chains": 2, "progressbar": False, "random_seed": 2}
MIXES_SLOWLY = pytest.mark.filterwarnings("ignore:The chains disagree")

SITES = np.linspace(0, 1, 80)
READINGS = np.sin(6 * SITES) + np.random.default_rng(0).normal(0, 0.3, 80)
FIRST = np.arange(80) % 8 == 0


def trees(rows=slice(None)):
    pmb = pytest.importorskip("pymc_bart")
    with pm.Model() as model:
        f = pmb.BART("f", SITES[:, None], np.resize(READINGS[FIRST], 80), m=20)
        pm.Normal("y", f[rows], 0.3, observed=READINGS[rows])
    return model


@MIXES_SLOWLY
def test_bart_after_60_runs_agrees_with_its_own_sampler(tmp_path):
    model = trees()
    study = planner(model, ip.Rows("y", measured=FIRST), sampler=SAMPLER, draws=500, chains=2)
    before = draws(study, "f").mean(axis=0)
    for _ in range(60):
        plan = study.ask()
        study.tell(plan, READINGS[plan.action["row"]])
    assert 0 < (study.diagnostics["resampled"] > 0).sum() < 60
    assert not len(model["f"].owner.op.all_trees)

    rows = np.r_[np.flatnonzero(FIRST), study.history["row"].to_numpy(int)]
    theirs = SAMPLER(1000, model=trees(rows), **QUIET).posterior["f"].to_numpy().reshape(-1, 80)
    ours, sd = draws(study, "f"), theirs.std(axis=0)
    assert np.mean(np.abs(ours.mean(axis=0) - theirs.mean(axis=0)) / sd) < 0.35
    assert np.mean(np.abs(before - theirs.mean(axis=0)) / sd) > 1
    assert np.mean(ours.std(axis=0) / sd) == pytest.approx(1, abs=0.15)

    study.save(tmp_path / "study.nc")
    resumed = ip.Planner.load(tmp_path / "study.nc", model, sampler=SAMPLER)
    pd.testing.assert_frame_equal(resumed.ask().scores, study.ask().scores)
    own = SAMPLER(100, model=model, **QUIET).posterior["f"].mean(["chain", "draw"])
    assert np.abs(own - np.sin(6 * SITES)).mean() < 0.2


@MIXES_SLOWLY
def test_bart_takes_a_fit_and_refuses_what_needs_a_density():
    model, again = trees(), ip.Rows("y", again=True)
    idata = SAMPLER(200, model=model, **QUIET)
    study = planner(model, again, idata=idata, draws=200, chains=2)
    np.testing.assert_array_equal(study.posterior("f"), idata.posterior["f"])
    for options, message in [
        ({"move": pm.NUTS}, "move= cannot be used"),
        ({"discrepancy": True}, "discrepancy= cannot"),
        ({"idata": idata}, "ask for fewer"),
    ]:
        with pytest.raises(ip.OptionError, match=message):
            planner(model, again, **options)
    with pytest.raises(ip.OptionError, match="cannot be used with a model with BART"):
        study.ask(batch=2, method="gaussian")
    with pytest.raises(ip.OptionError, match="too rough to compare"):
        ip.compare_models({"a": model, "b": model})


def test_a_marginalised_change_point_takes_the_marginal_fit():
    marginal = pytest.importorskip("pymc_extras.marginal")
    years, y = np.arange(6.0), np.array([0.2, -0.3, 0.9, 1.4, 2.2, 1.9])
    with pm.Model() as model:
        after = pm.Data("year", years) >= pm.DiscreteUniform("switch", 0, 5)
        pm.Normal("y", after * pm.Normal("jump", 0, 2), 1, observed=y)
    model = marginal.marginalize(model, ["switch"])
    study = planner(model, {"year": years}, idata=SAMPLER(1000, model=model, **QUIET), chains=2)
    study.tell({"year": 2}, 2.5)
    years, y = np.r_[years, 2], np.r_[y, 2.5]
    steps = years >= np.arange(6)[:, None]
    evidence = [
        stats.multivariate_normal(cov=np.eye(7) + 4 * np.outer(x, x)).logpdf(y) for x in steps
    ]
    found = np.bincount(draws(study, "switch"), minlength=6) / 2000
    np.testing.assert_allclose(found, special.softmax(evidence), atol=0.04)


def test_a_laplace_marginal_is_planned_whole_and_its_fit_is_refused_with_advice():
    marginal = pytest.importorskip("pymc_extras.marginal")
    with pm.Model() as model:
        field = pm.MvNormal("field", pm.Normal("mean") * np.ones(2), tau=np.eye(2))
        pm.Normal("y", field, 1, observed=[0.4, 1.6])
    model = marginal.marginalize(model, laplace_approx={"field": np.eye(2)})
    again = ip.Rows("y", again=True)
    with pytest.raises(ip.OptionError, match=r"no draws of 'field'.*Leave idata out"):
        planner(model, again, idata=fit(mean=np.zeros(400)))
    study = planner(model, again, sampler=SAMPLER, chains=2)
    np.testing.assert_allclose(draws(study, "field").mean(axis=0), [0.45, 1.05], atol=0.1)


def test_a_state_space_model_is_shown_a_form_that_works():
    structural = pytest.importorskip("pymc_extras.statespace").structural
    space = structural.LevelTrend(order=1, innovations_order=1).build(verbose=False)
    with pm.Model(coords=space.coords) as model:
        pm.Deterministic("P0", pt.eye(1))
        pm.Normal("initial_level_trend", shape=1)
        pm.HalfNormal("sigma_level_trend", shape=1)
        space.build_statespace_graph(
            pd.DataFrame({"y": READINGS[:4]}, pd.date_range("2020", periods=4))
        )
    with pytest.raises(ip.ModelError, match="GaussianRandomWalk"):
        planner(model, ip.Rows("obs", measured=[True, True, False, False]))


def test_a_week_of_a_marketing_mix_has_pymcs_density():
    mmm = pytest.importorskip("pymc_marketing.mmm")
    rng = np.random.default_rng(0)
    weeks = pd.DataFrame(rng.uniform(0, 50, (12, 2)), columns=["tv", "search"])
    weeks["date"] = pd.date_range("2025-01-06", periods=12, freq="W-MON")
    mix = mmm.MMM(
        date_column="date",
        channel_columns=["tv", "search"],
        adstock=mmm.GeometricAdstock(l_max=3),
        saturation=mmm.LogisticSaturation(),
        yearly_seasonality=1,
    )
    mix.build_model(weeks, pd.Series(rng.uniform(100, 200, 12), name="y"))
    study = rough_planner(mix.model, ip.Rows("y", again=True))
    theirs = pm.compute_deterministics(
        study.to_arviz().posterior, var_names=["mu"], model=mix.model, progressbar=False
    )
    mean = theirs["mu"].sel(date="2025-02-03").to_numpy().ravel()
    expected = stats.norm.logpdf(0.7, mean, draws(study, "y_sigma"))
    np.testing.assert_allclose(run_density(study, {"row": "2025-02-03"}, 0.7), expected)
