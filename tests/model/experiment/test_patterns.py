"""Ways in which real models are written: each gives the right answer, or says what to change."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph import Op
from scipy import special, stats

import pymc_infoplan as ip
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
NEW = np.array([-2.0, 0.5, 3.0])


def line_fit(x=X, y=Y):
    """Exact posterior draws of y ~ Normal(a + b x, 1), and the posterior covariance."""
    mean, covariance = conjugate(np.eye(2), np.c_[np.ones(len(x)), x], y)
    a, b = np.random.default_rng(0).multivariate_normal(mean, covariance, 4000).T
    return fit(a=a, b=b), covariance


def assert_line_scores(study, covariance, new=NEW):
    assert_scores(study.ask(), linear_mi(covariance, np.c_[np.ones(len(new)), new]))


def baked():
    with pm.Model() as model:
        a, b = pm.Normal("a"), pm.Normal("b")
        pm.Normal("y", a + b * X, 1, observed=Y)
    return model, a, b


def test_baked_in_covariates_work_through_likelihood():
    (model, a, b), (idata, covariance) = baked(), line_fit()
    for likelihood in (
        lambda m, x: pm.Normal.dist(m["a"] + m["b"] * x, 1),
        lambda m, x: pm.Normal.dist(a + b * x, 1),
    ):
        study = planner(model, {"x": [-2, 1, 3]}, likelihood=likelihood, idata=idata)
        assert_line_scores(study, covariance, [-2, 1, 3])
    study.tell({"x": 0.5}, 1.0)
    assert told_logp(study, a=0.1, b=0.2) == pytest.approx(stats.norm.logpdf(1.0, 0.2))


def test_baked_in_covariates_are_otherwise_refused_with_both_ways_out():
    with pytest.raises(ip.InfoplanError, match=r"(?s)likelihood=.*ip\.Rows"):
        planner(baked()[0], {"x": NEW})


@pytest.mark.parametrize("value", [1.0, np.ones(4)], ids=["scalar", "per row"])
@pytest.mark.parametrize(
    "old",
    [
        lambda b: b * X,
        lambda b: pt.dot(np.c_[X, X], pt.stack([b, b])),
        lambda b: pt.stack([b, -b])[np.array([0, 1, 1, 0])],
    ],
    ids=["product", "dot", "index"],
)
def test_old_rows_are_never_paired_with_a_new_value(value, old):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") * pm.Data("t", value) + old(pm.Normal("b")), 1, observed=Y)
    with pytest.raises(ip.InfoplanError, match=r"(?s)built into the model.*likelihood=.*ip\.Rows"):
        planner(model, {"t": NEW})


@pytest.mark.parametrize("sized", [False, True])
def test_unused_data_is_named(sized):
    with pm.Model() as model:
        x = pm.Data("x", X)
        pm.Normal("y", pm.Normal("b"), 1, observed=Y, shape=x.shape if sized else None)
    with pytest.raises(ip.InfoplanError, match=r"depends? on.* 'x'"):
        planner(model, {"x": NEW})


@pytest.mark.parametrize("rows", [0, 1, 4])
@pytest.mark.parametrize("place", ["mean", "noise", "stack"])
def test_a_missing_per_row_input_is_named(rows, place):
    with pm.Model() as model:
        x, z, b = pm.Data("x", X[:rows]), pm.Data("z", np.ones(rows)), pm.Normal("b")
        mean = {"mean": b * x + z, "noise": b * x, "stack": pt.stack([b * x, z]).sum(0)}[place]
        pm.Normal("y", mean, z if place == "noise" else 1, observed=Y[:rows])
    with pytest.raises(ip.InfoplanError, match="'z', which has a value for each row"):
        planner(model, {"x": NEW})


@pytest.mark.parametrize("style", ["array", "series", "data", "dims", "shape", "ones", "column"])
def test_ways_to_declare_the_observed_rows(style):
    with pm.Model(coords={"obs": list("pqrs")}) as model:
        x = pm.Data("x", X, dims="obs" if style == "dims" else None)
        mean = pm.Normal("a") * (pt.ones(x.shape[0]) if style == "ones" else 1) + pm.Normal("b") * x
        observed = {"series": pd.Series(Y), "column": Y[:, None]}.get(style, Y)
        pm.Normal(
            "y",
            mean[:, None] if style == "column" else mean,
            np.ones(4) if style == "array" else 1,
            observed=pm.Data("seen", Y) if style == "data" else observed,
            dims="obs" if style == "dims" else None,
            shape=x.shape if style == "shape" else None,
        )
    idata, covariance = line_fit()
    study = planner(model, {"x": NEW}, idata=idata)
    assert_line_scores(study, covariance)
    study.tell({"x": 3.0}, 2.0)
    assert told_logp(study, a=0.1, b=0.2) == pytest.approx(stats.norm.logpdf(2.0, 0.1 + 0.2 * 3))


def test_a_scalar_input_means_one_measurement():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") + pm.Normal("b") * pm.Data("x", 2), 1, observed=Y)
    idata, covariance = line_fit(np.full(4, 2.0))
    assert_line_scores(planner(model, {"x": NEW}, idata=idata), covariance)


def test_a_schedule_of_several_rows_is_scored_jointly():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") + pm.Normal("b") * pm.Data("x", X), 1, observed=Y)
    idata, covariance = line_fit()
    schedules = np.array([[0, 0, 0], [-3, 0, 5], [5, 5, 5]])
    study = planner(model, {"x": schedules}, idata=idata)
    designs = [np.c_[np.ones(3), x] for x in schedules]
    assert_scores(
        study.ask(), [np.linalg.slogdet(np.eye(3) + d @ covariance @ d.T)[1] / 2 for d in designs]
    )
    study.tell({"x": [0, 1, 2]}, [1.0, 1.0, 2.0])
    study.tell({"x": 3.0}, 2.0)
    exact = stats.norm.logpdf([1, 1, 2, 2], 0.1 + 0.2 * np.arange(4)).sum()
    assert told_logp(study, a=0.1, b=0.2) == pytest.approx(exact)
    assert study.to_arviz().observed_data["y_told"].shape == (2, 3)


def test_a_vector_input_as_long_as_the_data_is_not_taken_for_rows():
    with pm.Model() as model:
        theta = pm.Normal("theta", shape=2)
        pm.Normal("y", (theta * pm.Data("x", [1.0, 0.0])).sum(), 1, observed=[0.0, 0.0])
    covariance, designs = np.diag([1 / 3, 1]), np.array([[1.0, 0], [1, 2]])
    idata = fit(theta=np.random.default_rng(0).multivariate_normal([0, 0], covariance, 4000))
    assert_scores(planner(model, {"x": designs}, idata=idata).ask(), linear_mi(covariance, designs))


STATISTICS = {
    "centred": lambda x: x - x.mean(),
    "standardised": lambda x: (x - x.mean()) / x.std(),
    "range": lambda x: (x - x.min()) / (x.max() - x.min()),
    "by hand": lambda x: x - x.sum() / x.shape[0],
    "first": lambda x: x - x[0],
}


@pytest.mark.parametrize("name", STATISTICS)
def test_a_statistic_of_an_input_keeps_its_value(name):
    def model_with(x, y):
        with pm.Model() as model:
            mean = pm.Normal("a") + pm.Normal("b") * STATISTICS[name](pm.Data("x", x))
            pm.Normal("y", mean, 1, observed=y)
        return model

    old = STATISTICS[name](X)
    idata, covariance = line_fit(old)
    study = planner(model_with(X, Y), {"x": NEW}, idata=idata)
    assert_line_scores(study, covariance, np.polyval(np.polyfit(X, old, 1), NEW))
    with pytest.raises(ip.InfoplanError, match="statistic over the rows of 'x'"):
        planner(model_with(X[:0], Y[:0]), {"x": NEW})


@pytest.mark.parametrize("rows", [0, 4])
@pytest.mark.parametrize(
    "coupled",
    [pt.cumsum, lambda x: x[::-1], lambda x: x + pt.arange(x.shape[0])],
    ids=["cumsum", "reversed", "counter"],
)
def test_rows_that_depend_on_each_other_are_refused(coupled, rows):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b") * coupled(pm.Data("x", X[:rows])), 1, observed=Y[:rows])
    with pytest.raises(ip.InfoplanError, match="depend on each other or on their position"):
        planner(model, {"x": NEW})


@pytest.mark.parametrize("change", ["prior", "shape"])
def test_an_action_that_changes_a_latent_is_refused(change):
    with pm.Model() as model:
        k = pm.Data("k", 2.0)
        theta = (
            pm.Normal("theta", 0, k)
            if change == "prior"
            else pm.Normal("theta", shape=k.astype(int))
        )
        pm.Normal("y", theta.sum() * k, 1, observed=Y)
    with pytest.raises(ip.InfoplanError, match="changes the prior or the shape of 'theta'"):
        planner(model, {"k": [1, 2]})


def grouped(labels, offset=0):
    with pm.Model(coords={"group": labels}) as model:
        effect = np.array([0.5, 1, 2]) * pm.Normal("z", dims="group")
        g = pm.Data("g", np.zeros(0, int))
        pm.Normal("y", effect[g - offset if offset else g], 1, observed=np.zeros(0))
    return model


def test_index_inputs_take_labels_or_positions():
    exact = 0.5 * np.log1p([4, 0.25])
    study = planner(grouped(["north", "south", "east"]), {"g": ["east", "north"]})
    assert_scores(study.ask(), exact)
    assert_scores(study.ask({"g": [2, 0]}), exact)
    study.tell({"g": 1}, 1.0)
    assert study.history["g"].tolist() == ["south"]
    assert study.posterior("z").sel(group="south").mean() == pytest.approx(0.5, abs=0.06)
    for wrong in ("west", -1, 3, 0.5):
        with pytest.raises(ip.InfoplanError, match=f"'g' has the value '?{wrong}"):
            study.tell({"g": wrong}, 1.0)


def test_numbers_as_labels_are_never_guessed_at():
    exact = 0.5 * np.log1p([4, 0.25])
    assert_scores(planner(grouped([2001, 2002, 2003]), {"g": [2003, 2001]}).ask(), exact)
    assert_scores(planner(grouped([1, 2, 3]), {"g": ["3", "1"]}).ask(), exact)
    with pytest.raises(ip.InfoplanError, match="could be a position or one of the labels"):
        planner(grouped([1, 2, 3]), {"g": [1, 2]})


def test_a_computed_index_is_checked_too():
    study = planner(grouped(list("abc"), offset=1), {"g": [3, 1]})
    assert_scores(study.ask(), 0.5 * np.log1p([4, 0.25]))
    for wrong in (0, 4):
        with pytest.raises(ip.InfoplanError, match="index outside 0 to 2"):
            study.tell({"g": wrong}, 1.0)


def two_outcomes(chained=False):
    with pm.Model() as model:
        x, theta = pm.Data("x", np.zeros(0)), pm.Normal("theta")
        first = pm.Normal("first", theta * x, 1, observed=np.zeros(0))
        pm.Normal("second", 2 * theta * x + (first if chained else 0), 1, observed=np.zeros(0))
    return model


@pytest.mark.parametrize("chained", [False, True])
def test_several_outcomes_are_scored_jointly(chained):
    study = planner(two_outcomes(chained), {"x": [0.5, 1.0]})
    assert_scores(study.ask(), 0.5 * np.log1p(5 * np.array([0.25, 1])))
    study.tell(pd.DataFrame({"x": [1.0, 1.0], "first": [1.0, 0.5], "second": [2.0, np.nan]}))
    second = 2.0 - chained
    assert draws(study, "theta").mean() == pytest.approx((1.5 + 2 * second) / 7, abs=0.03)
    exact = stats.norm.logpdf([1, 0.5, second], [0.3, 0.3, 0.6]).sum()
    assert told_logp(study, theta=0.3) == pytest.approx(exact)
    with pytest.raises(ip.InfoplanError, match="several outcomes"):
        study.tell({"x": 1.0}, 1.0)
    if chained:
        with pytest.raises(ip.InfoplanError, match="depends on 'first'"):
            study.tell({"x": 1.0}, {"second": 1.0})


def test_the_measure_column_chooses_the_outcome():
    study = planner(two_outcomes(), ip.grid(x=[0.5, 1.0], measure=["first", "second"]))
    plan = study.ask()
    assert_scores(plan, 0.5 * np.log1p([0.25, 1, 1, 4]))
    study.tell(plan, 1.0)
    assert study.history[["first", "second"]].isna().to_numpy().tolist() == [[True, False]]
    with pytest.raises(ip.InfoplanError, match="measures 'first'"):
        study.tell({"x": 1.0, "measure": "first"}, {"second": 1.0})


def test_an_unobserved_outcome_is_no_latent():
    with pm.Model() as model:
        y = pm.Normal("y", pm.Normal("theta") * pm.Data("x", 1.0), 1)
        pm.Deterministic("twice", 2 * y)
    study = planner(model, {"x": NEW}, outcomes="y")
    assert_scores(study.ask(), 0.5 * np.log1p(NEW**2))
    assert list(study.to_arviz().posterior.data_vars) == ["theta"]
    with model:
        pm.Normal("later", y, 1, observed=0.0)
    with pytest.raises(ip.InfoplanError, match="'later' depends on the outcome 'y'"):
        planner(model, {"x": NEW}, outcomes="y")


def test_particles_follow_potentials_and_ordering():
    with pm.Model() as model:
        pair = pm.Normal(
            "pair", shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1]
        )
        tilted = pm.Normal("tilted")
        pm.Potential("tilt", 1.0 * tilted)
        pm.Normal("y", tilted * pm.Data("x", np.zeros(0)) + 0 * pair.sum(), 1, observed=np.zeros(0))
    study = planner(model, {"x": NEW})
    study.tell({"x": 3.0}, 0.0)
    assert study.diagnostics["resampled"][0]
    assert draws(study, "tilted").mean() == pytest.approx(0.1, abs=0.03)
    np.testing.assert_allclose(
        draws(study, "pair").mean(0), np.array([-1, 1]) / np.sqrt(np.pi), atol=0.08
    )


def test_a_potential_on_the_action_is_refused():
    with pm.Model() as model:
        mean = pm.Normal("b") * pm.Data("x", X)
        pm.Normal("y", mean, 1, observed=Y)
        pm.Potential("truncation", -pm.logcdf(pm.Normal.dist(), mean))
    with pytest.raises(ip.InfoplanError, match="'truncation' depends on the action 'x'"):
        planner(model, {"x": NEW})


def test_a_model_of_the_input_is_no_outcome():
    with pm.Model() as model:
        x = pm.Data("x", np.zeros(0))
        pm.Normal("spread of x", pm.Normal("centre"), 1, observed=x)
        pm.Normal("y", pm.Normal("b") * x, 1, observed=np.zeros(0))
    prior = fit(
        **dict(zip(("centre", "b"), np.random.default_rng(0).normal(size=(2, 4000)), strict=True))
    )
    assert_scores(planner(model, {"x": NEW}, idata=prior).ask(), 0.5 * np.log1p(NEW**2))


def test_a_flat_prior_needs_data():
    def model_with(x, y):
        with pm.Model() as model:
            pm.Normal("y", pm.Flat("b") * pm.Data("x", x), 1, observed=y)
        return model

    b = np.random.default_rng(0).normal(X @ Y / (X @ X), (X @ X) ** -0.5, 4000)
    study = planner(model_with(X, Y), {"x": NEW}, idata=fit(b=b))
    assert_scores(study.ask(), 0.5 * np.log1p(NEW**2 / (X @ X)))
    with pytest.raises(ip.InfoplanError, match="'b' has a flat prior and no data"):
        planner(model_with(X[:0], Y[:0]), {"x": NEW})


def custom(**parts):
    with pm.Model() as model:
        mean = pm.Normal("b") * pm.Data("x", np.zeros(0))
        pm.CustomDist("y", mean, observed=np.zeros(0), **parts)
    return model


def test_a_custom_distribution_needs_logp_and_random():
    def logp(value, mean):
        return pm.logp(pm.Normal.dist(mean), value)

    def random(mean, rng=None, size=None):
        return rng.normal(mean, size=size)

    def dist(mean, size):
        return pt.exp(pm.Normal.dist(mean, size=size))

    for parts in ({"logp": logp, "random": random}, {"dist": dist}):
        assert_scores(planner(custom(**parts), {"x": NEW}).ask(), 0.5 * np.log1p(NEW**2))
    with pytest.raises(ip.InfoplanError, match="no `random`"):
        planner(custom(logp=logp), {"x": NEW})
    with pytest.raises(ip.InfoplanError, match="no `logp`"):
        planner(custom(random=random), {"x": NEW})


class Solver(Op):
    """A black box with no gradient, which fails for part of the prior."""

    itypes, otypes = (pt.dscalar, pt.dvector), (pt.dvector,)

    def make_node(self, b, x):
        return super().make_node(b, pt.dvector.filter_variable(x))

    def perform(self, node, inputs, outputs):
        b, x = inputs
        outputs[0][0] = b * x if b > -1 else np.full(x.shape, np.nan)


def test_a_black_box_that_fails_in_part():
    with pm.Model() as model:
        pm.Normal("y", Solver()(pm.Normal("b"), pm.Data("x", np.zeros(0))), 1, observed=np.zeros(0))
    study = planner(model, {"x": [2.0]}, draws=500)
    failing = np.sum(draws(study, "b") <= -1)
    with pytest.warns(ip.InfoplanWarning, match=f"{failing} of 2000 particles predict NaN"):
        plan = study.ask()
    b, weights = normal_nodes(1201)
    b, weights, y = b[b > -1], weights[b > -1] / weights[b > -1].sum(), np.arange(-9, 18, 0.2)
    assert_scores(plan, table_mi(0.2 * stats.norm.pdf(y[:, None], 2 * b), weights))
    with pytest.warns(ip.InfoplanWarning, match=f"{failing} of 2000 particles gave a NaN"):
        study.tell(plan, -1.5)
    weights = weights * stats.norm.pdf(-1.5, 2 * b)
    assert draws(study, "b").min() > -1
    assert draws(study, "b").mean() == pytest.approx(b @ weights / weights.sum(), abs=0.04)


def test_an_ode_solved_by_scan():
    with pm.Model() as model:
        rate, t = pm.Normal("rate", 1, 0.2), pm.Data("t", np.zeros(0))
        path = pytensor.scan(
            lambda y, rate, t: y - t / 8 * rate * y,
            outputs_info=pt.ones_like(t),
            non_sequences=[rate, t],
            n_steps=8,
            return_updates=False,
        )
        pm.Normal("y", path[-1], 0.05, observed=np.zeros(0))
    z, weights = normal_nodes()
    y, times = np.arange(-0.4, 1.5, 0.01)[:, None], [0.2, 1.0, 3.0]
    means = [(1 - t / 8 * (1 + 0.2 * z)) ** 8 for t in times]
    exact = [table_mi(0.01 * stats.norm.pdf(y, mean, 0.05), weights) for mean in means]
    assert_scores(planner(model, {"t": times}, draws=500).ask(), exact)


@pytest.mark.parametrize("spelling", ["added", "scaled", "centred"])
@pytest.mark.parametrize("rows", [0, 4])
def test_a_latent_per_observation_is_integrated_out(spelling, rows):
    with pm.Model() as model:
        x, b = pm.Data("x", X[:rows]), pm.Normal("b")
        if spelling == "centred":
            mean = pm.Normal("eps", b * x, 2, shape=x.shape)
        else:
            scale = 2 if spelling == "scaled" else 1
            mean = b * x + scale * pm.Normal("eps", 0, 2 / scale, shape=rows)
        pm.Normal("y", mean, 1, observed=Y[:rows])
    rng, precision = np.random.default_rng(0), 1 + X[:rows] @ X[:rows] / 5
    b = rng.normal(X[:rows] @ Y[:rows] / 5 / precision, precision**-0.5, 1000)
    noise = 0.8 * (Y[:rows] - np.outer(b, X[:rows])) + 0.8**0.5 * rng.normal(size=(1000, rows))
    eps = {"added": noise, "scaled": noise / 2, "centred": noise + np.outer(b, X[:rows])}[spelling]
    study = planner(model, {"x": NEW}, idata=fit(b=b, eps=eps) if rows else None, draws=250)
    assert_scores(study.ask(), 0.5 * np.log1p(NEW**2 / 5 / precision))
    study.tell({"x": 6.0}, 3.0)
    assert draws(study, "b").std() == pytest.approx((precision + 36 / 5) ** -0.5, rel=0.1)
    assert "eps_told" in study.to_model().named_vars


def test_an_outcome_too_sharp_for_the_integral_warns():
    with pm.Model() as model:
        noise = pm.Data("noise", np.zeros(0))
        own = pm.Normal("own", pm.Normal("b"), 1, shape=noise.shape)
        pm.Normal("y", own, noise, observed=np.zeros(0))
    study = planner(model, {"noise": [1.0]}, draws=100)
    with pytest.warns(ip.InfoplanWarning, match="too sharp for the integral"):
        study.tell({"noise": 0.05}, 0.3)


def test_a_discrete_latent_per_observation_is_summed_out():
    with pm.Model() as model:
        x, b = pm.Data("x", np.zeros(0)), pm.Normal("b")
        lapse = pm.Bernoulli("lapse", 0.3, shape=x.shape)
        pm.Bernoulli("y", pt.switch(lapse, 0.5, pm.math.sigmoid(b * x)), observed=np.zeros(0))
    b, weights = normal_nodes()
    chances = 0.15 + 0.7 * special.expit(np.outer(NEW, b))
    assert_scores(
        planner(model, {"x": NEW}).ask(),
        [table_mi(np.array([p, 1 - p]), weights) for p in chances],
        0.002,
    )


def test_imputed_outcomes_are_refused_clearly():
    with pm.Model() as model, pytest.warns(pm.exceptions.ImputationWarning):
        pm.Normal("y", pm.Normal("b") * pm.Data("x", X), 1, observed=[1, np.nan, 2, 3])
    with pytest.raises(ip.InfoplanError, match="'y' has missing values"):
        planner(model, {"x": NEW})
