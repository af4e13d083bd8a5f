"""Events that are too rare for the particles, in decisions and in scores."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_infoplan as ip
from tests.helpers import planner

EMPTY = np.zeros(0)
LOSSES = {
    "above": stats.norm.sf(3.9),
    "below": stats.norm.cdf(-4.3),
    "oblique": stats.norm.sf(4),
    "skewed": stats.gamma(2).sf(13),
    "accident": 2e-5,
    "middle": 1e-5,
    "count": stats.poisson(3).sf(11),
}


@pytest.fixture(scope="module")
def risky():
    """Going on gains 1, but in a rare event loses so much that it is worth -2 on average."""
    with pm.Model() as model:
        a, b = pm.Normal("a"), pm.Normal("b")
        events = {
            "above": a > 3.9,
            "below": b < -4.3,
            "oblique": a - b > 4 * 2**0.5,
            "skewed": pm.Gamma("g", 2, 1) > 13,
            "accident": pm.Bernoulli("struck", 2e-5),
            "middle": pm.math.eq(pm.Categorical("kind", [0.6, 1e-5, 0.4 - 1e-5]), 1),
            "count": pm.Poisson("n", 3) > 11,
        }
        for name, event in events.items():
            pm.Deterministic(name, pm.math.stack([0, 1 - 3 / LOSSES[name] * event]))
        pm.Deterministic("mild", pm.math.stack([0, 1 - 0.5 / LOSSES["above"] * events["above"]]))
        pm.Deterministic("logged", pm.math.stack([0, pm.math.log(5 + a)]))
        pm.Normal("y", a, pm.Data("sd", EMPTY), observed=EMPTY)
    return model


def deciding(model, utility):
    return planner(model, {"sd": [0.3, 1.0]}, target=ip.Decision(utility))


@pytest.mark.parametrize("name", LOSSES)
def test_a_rare_loss_counts(risky, name):
    table = deciding(risky, name).decision
    assert table["expected_utility"].idxmax() == 0
    assert 1 - table["expected_utility"][1] == pytest.approx(3, rel=0.4)


def test_a_rare_loss_after_data():
    with pm.Model() as model:
        t = pm.Normal("t", 0, 10)
        pm.Deterministic("u", pm.math.stack([0, 1 - 1e5 * (t > 2.9)]))
        pm.Normal("y", t, pm.Data("sd", EMPTY), observed=EMPTY)
    study = deciding(model, "u")
    study.tell({"sd": 0.5}, 1.0)
    variance = 1 / (4 + 0.01)
    loss = 1e5 * stats.norm(4 * variance, variance**0.5).sf(2.9)
    assert 1 - study.decision["expected_utility"][1] == pytest.approx(loss, rel=0.4)


def test_the_value_of_a_warning_of_a_rare_loss(risky):
    scores = deciding(risky, "mild").ask().scores
    y = np.linspace(-8, 9, 3401)
    for sd, (value, se) in zip([0.3, 1], scores[["value", "value_se"]].values, strict=True):
        share = 1 / (1 + sd**2)
        loss = 0.5 / LOSSES["above"] * stats.norm.sf(3.9, share * y, (1 - share) ** 0.5)
        exact = np.trapezoid(stats.norm.pdf(y, 0, share**-0.5) * np.maximum(loss - 1, 0), y)
        assert abs(value - exact) < 3 * se < 1.5


def test_a_utility_need_not_be_defined_far_beyond_the_particles(risky):
    table = deciding(risky, "logged").decision
    exact = stats.norm.expect(lambda a: np.log(5 + a), lb=-4.99)
    assert table["expected_utility"][1] == pytest.approx(exact, abs=0.01)


@pytest.mark.parametrize("target", [None, "t"])
def test_a_score_that_comes_from_a_far_tail(target):
    with pm.Model() as model:
        t, other = pm.Normal("t"), pm.Normal("other")
        rare, usual = pm.Data("rare", EMPTY), pm.Data("usual", EMPTY)
        pm.Poisson("y", 2 + 200 * rare * (t < -4.1) + usual * other**2, observed=EMPTY)
    actions = {"rare": [1.0, 0, 0], "usual": [0.0, 1, 0]}
    scores = planner(model, actions, target=target).ask().scores
    exact = special.entr([stats.norm.cdf(-4.1), stats.norm.sf(-4.1)]).sum()
    assert abs(scores["mi"][0] - exact) < 4 * scores["se"][0] < 5 * exact
    assert scores["mi"][2] + scores["se"][2] < 1e-10


@pytest.mark.parametrize(
    ("prior", "event", "chance"),
    [
        (lambda: pm.Bernoulli("t", 0.01, shape=3), lambda t: t.prod(), 1e-6),
        (lambda: pm.StudentT("t", nu=3, shape=1), lambda t: t[0] > 100, stats.t(3).sf(100)),
        (lambda: pm.Normal("t", shape=20), lambda t: t.sum() > 20, stats.norm.sf(20**0.5)),
    ],
    ids=["three failures at once", "a heavy tail", "a sum of many"],
)
def test_a_loss_far_beyond_the_particles_settles_the_decision(prior, event, chance):
    with pm.Model() as model:
        latent = prior()
        pm.Deterministic("utility", pm.math.stack([0.0, 1 - 2 * event(latent) / chance]))
        pm.Normal("y", latent[0], pm.Data("sd", np.zeros(0)), observed=np.zeros(0))
    options = {"target": ip.Decision("utility"), "random_seed": 1, "progressbar": False}
    decision = ip.Planner(model, {"sd": [1.0]}, **options).decision
    assert decision["expected_utility"].iloc[1] == pytest.approx(-1, abs=0.3)
