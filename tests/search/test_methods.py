"""The Gaussian approximation is used where it is sound, and says so; particles serve elsewhere."""

import itertools

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

import pymc_infoplan as ip
from tests.helpers import normal_nodes, planner, table_mi

NODES, WEIGHTS = normal_nodes(801)


def binary_table(p):
    """The probabilities (outcome, node) of binary runs with the chances p (run, node)."""
    outcomes = np.array(list(itertools.product([0, 1], repeat=len(p))))[..., None]
    return np.where(outcomes, p, 1 - p).prod(axis=1)


@pytest.fixture(scope="module")
def threshold():
    with pm.Model() as model:
        logit = 20 * (pm.Data("x", np.zeros(0)) - pm.Normal("threshold"))
        pm.Bernoulli("y", logit_p=logit, observed=np.zeros(0))
    return planner(model, {"x": np.linspace(-2, 2, 17)})


def test_a_few_sharp_binary_runs_are_scored_on_particles(threshold):
    def table(x):
        return binary_table(special.expit(20 * (np.array(x)[:, None] - NODES)))

    plan = threshold.ask(batch=3)
    found = table(plan.actions["x"])
    assert plan.method == "particles"
    assert plan.mi == pytest.approx(table_mi(found, WEIGHTS), abs=3 * plan.se + 0.01)
    designs = itertools.combinations(np.linspace(-2, 2, 17), 3)
    assert table_mi(found, WEIGHTS) > 0.97 * max(table_mi(table(x), WEIGHTS) for x in designs)
    joint = found * WEIGHTS
    spread = np.sqrt(np.maximum(joint.sum(axis=1) * (joint @ NODES**2) - (joint @ NODES) ** 2, 0))
    assert plan.expected_sd["threshold"] == pytest.approx(spread.sum(), rel=0.06)


def test_a_forced_approximation_that_is_wrong_says_so(threshold):
    with pytest.warns(ip.InfoplanWarning, match="differs from the particles"):
        plan = threshold.evaluate({"x": [0.0, 0.0]}, method="gaussian")
    exact = table_mi(binary_table(special.expit(-20 * np.array([NODES, NODES]))), WEIGHTS)
    assert "Gaussian approximation" in repr(plan)
    assert abs(plan.mi - exact) < 2 * plan.se


def test_the_choice_between_two_modes_is_not_overlooked():
    """A slope cannot show which mode is right, and one reading settles it."""
    with pm.Model() as model:
        theta = pm.NormalMixture("theta", [0.5, 0.5], [-3, 3], 0.1)
        sign = pm.Data("sign", np.zeros(0))
        mean = sign * pm.math.tanh(3 * theta) + (1 - sign) * 0.1 * abs(theta)
        pm.Normal("y", mean, 0.05, observed=np.zeros(0))
    plan = planner(model, {"sign": [0.0, 1.0]}).ask(batch=2)
    assert plan.actions["sign"].max() == 1
    assert plan.mi == pytest.approx(np.log(2) + 0.01, abs=0.06)


def test_discrete_latents_keep_to_particles():
    with pm.Model() as model:
        x = pm.Data("x", np.zeros(0))
        pm.Normal("y", pm.Bernoulli("on", 0.5) * x, observed=np.zeros(0))
    study = planner(model, {"x": [0.5, 1.0]})
    plan, y = study.ask(batch=4), np.linspace(-8, 10, 1801)[:, None]
    assert plan.method == "particles"
    exact = table_mi(stats.norm.pdf(y, [0, 2]) * 0.01, np.full(2, 0.5))
    assert plan.mi == pytest.approx(exact, abs=4 * plan.se + 0.02)
    with pytest.raises(ip.InfoplanError, match="discrete latents"):
        study.ask(batch=4, method="gaussian")


@pytest.mark.parametrize("centred", [False, True])
def test_a_target_of_many_numbers_in_a_hierarchy(centred):
    size, seen = 12, np.repeat(np.arange(6), 3)
    with pm.Model() as model:
        mu, group = pm.Normal("mu", 0, 2), pm.Data("group", np.zeros(0, int))
        if centred:
            a = pm.Normal("a", mu, 0.7, shape=size)
        else:
            a = pm.Deterministic("a", mu + 0.7 * pm.Normal("z", shape=size))
        pm.Normal("y", a[group] + pm.Normal("bias", 0, 0.5), 0.5, observed=np.zeros(0))
    study = planner(model, {"group": np.arange(size)}, target="a")
    study.tell(pd.DataFrame({"group": seen, "y": np.sin(seen)}))
    rows, prior = np.c_[np.eye(size), np.ones(size)], np.diag([0.49] * size + [0.25])
    prior[:size, :size] += 4
    now = np.linalg.inv(prior) + 4 * rows[seen].T @ rows[seen]

    def exact(groups):
        both = np.linalg.inv([now, now + 4 * rows[groups].T @ rows[groups]])[:, :size, :size]
        return -np.diff(np.linalg.slogdet(both)[1])[0] / 2

    single, batch = study.ask(), study.ask(batch=12)
    assert single.method == batch.method == "gaussian"
    np.testing.assert_allclose(single.scores["mi"], [exact([i]) for i in range(size)], atol=0.005)
    assert batch.mi == pytest.approx(exact(batch.actions["group"]), abs=3 * batch.se)
    assert batch.actions["group"].value_counts().to_dict() == dict.fromkeys(range(6, 12), 2)
    with pytest.raises(ip.InfoplanError, match="method='particles'"):
        single.deviation_bound(0.05)


def test_a_large_design_for_a_curve_agrees_with_quadrature():
    with pm.Model() as model:
        mean = 20 * pm.math.exp(-pm.LogNormal("rate", 0, 0.7) * pm.Data("t", np.zeros(0)))
        pm.Poisson("count", mean, observed=np.zeros(0))
    plan = planner(model, {"t": np.linspace(0, 6, 13)}).ask(batch=40)
    rng, rates = np.random.default_rng(0), np.exp(0.7 * NODES)
    means = 20 * np.exp(-rates[:, None] * plan.actions["t"].to_numpy())
    truths = rng.choice(len(NODES), 4000, p=WEIGHTS)
    logp = rng.poisson(means[truths]) @ np.log(means + 1e-300).T - means.sum(axis=1)
    after = special.softmax(logp + np.log(WEIGHTS), axis=1)
    exact = special.rel_entr(after, WEIGHTS).sum(axis=1).mean()
    assert plan.mi == pytest.approx(exact, abs=3 * plan.se + 0.03)
    assert plan.se < 0.15
    sd = np.sqrt(after @ rates**2 - (after @ rates) ** 2).mean()
    assert plan.expected_sd["rate"] == pytest.approx(sd, rel=0.1)


@pytest.mark.parametrize(("centred", "noise"), [(True, 0.3), (False, 2.0)])
def test_a_spread_is_learnt_from_groups_that_are_measured_well(centred, noise):
    with pm.Model() as model:
        tau, group = pm.LogNormal("tau", 0, 0.3), pm.Data("group", np.zeros(0, int))
        a = pm.Normal("a", 0, tau, shape=30) if centred else tau * pm.Normal("z", shape=30)
        pm.Normal("y", a[group], noise, observed=np.zeros(0))
    grid = stats.lognorm(0.3).ppf((np.arange(200) + 0.5) / 200)

    def exact(counts):
        variances = grid[:, None] ** 2 + noise**2 / counts
        y = np.random.default_rng(0).normal(0, np.sqrt(np.tile(variances, (50, 1))))
        after = special.softmax(-(y**2 @ (1 / variances).T + np.log(variances).sum(1)) / 2, axis=1)
        sds = np.sqrt(after @ grid**2 - (after @ grid) ** 2)
        return special.rel_entr(after, 1 / 200).sum(axis=1).mean(), sds.mean()

    plan = planner(model, {"group": np.arange(30)}, target="tau").ask(batch=30, method="gaussian")
    mi, sd = exact(plan.actions["group"].value_counts().to_numpy())
    assert plan.mi == pytest.approx(mi, rel=0.1)
    assert plan.expected_sd["tau"] == pytest.approx(sd, rel=0.04)
    assert mi > 0.93 * max(exact(np.full(count, 30 // count))[0] for count in (5, 10, 15, 30))
    assert plan.scores["mi"].mean() == pytest.approx(exact(np.ones(1))[0], rel=0.25)


@pytest.mark.parametrize("runs", [1, 20])
def test_a_target_that_folds_a_linear_model(runs):
    with pm.Model() as model:
        a = pm.Normal("a", shape=2)
        pm.Deterministic("best", a.max())
        pm.Normal("y", a[pm.Data("arm", np.zeros(0, int))], observed=np.zeros(0))
    plan = planner(model, {"arm": [0, 1]}, target="best").evaluate({"arm": [0, 1] * runs})

    def entropy(first, second):
        t = np.linspace(-7, 7, 1401)[:, None]
        density = first.pdf(t) * second.cdf(t) + first.cdf(t) * second.pdf(t)
        return special.entr(density).sum(axis=0) * 0.01

    nodes, weights = normal_nodes(201)
    gaps, sd = nodes * np.sqrt(runs / (runs + 1) / 2), (runs + 1) ** -0.5
    after = weights @ entropy(stats.norm(gaps, sd), stats.norm(-gaps, sd))
    exact = entropy(stats.norm(), stats.norm())[0] - after
    assert abs(plan.mi - exact) < min(3 * plan.se + 0.01, 0.08)


def test_new_groups_add_to_what_well_measured_ones_taught_about_the_spread():
    with pm.Model() as model:
        effects = pm.HalfNormal("tau") * pm.Normal("z", shape=20)
        pm.Normal("y", effects[pm.Data("group", np.zeros(0, int))], 0.1, observed=np.zeros(0))
    study, y = planner(model, {"group": range(20)}, target="tau"), np.linspace(-1, 1, 10)
    study.tell(pd.DataFrame({"group": range(10), "y": y}))
    plan = study.evaluate({"group": range(10, 20)}, method="gaussian")

    tau, squares = np.linspace(0.01, 3, 600), np.linspace(0.01, 60, 3000)[:, None]
    variance = tau**2 + 0.01
    now = special.softmax(-(tau**2) / 2 - 5 * np.log(variance) - y @ y / variance / 2)
    exact = table_mi(stats.chi2.pdf(squares, 10, scale=variance) * 0.02, now)
    assert plan.mi == pytest.approx(exact, rel=0.2)


def test_runs_that_must_find_their_own_means_teach_nothing_about_the_noise():
    with pm.Model() as model:
        level = pm.Normal("level", 0, 100, shape=3)[pm.Data("specimen", np.zeros(0, int))]
        pm.Normal("y", level, pm.LogNormal("sd", 0, 1), observed=np.zeros(0))
    study = planner(model, {"specimen": [0, 1, 2]}, target="sd", draws=250)
    assert study.evaluate({"specimen": [0, 1, 2]}, method="gaussian").mi < 0.01
    assert study.ask(batch=4).actions["specimen"].nunique() == 1
    assert study.evaluate({"specimen": [0] * 40}, method="gaussian").mi == pytest.approx(
        2.2, abs=0.1
    )
