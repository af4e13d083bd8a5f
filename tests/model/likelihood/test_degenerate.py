"""Actions at which an outcome is a point mass, or has no distribution at all."""

import functools

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_infoplan as ip
from tests.helpers import assert_scores, planner

NONE = np.zeros(0)
NOISE = 0.4
EXACT = 0.5 * np.log1p(0.3**2 / NOISE**2)


def log_normal(level, size):
    return pm.LogNormal.dist(pm.math.log(level), NOISE, size=size)


def with_row_effect(level):
    effect = pm.Normal("effect", 0, 0.1, shape=level.shape)
    pm.LogNormal("y", pm.math.log(level) + effect, NOISE, observed=NONE)


OUTCOMES = {
    "LogNormal": lambda level: pm.LogNormal("y", pm.math.log(level), NOISE, observed=NONE),
    "Normal": lambda level: pm.Normal("y", level, NOISE * level, observed=NONE),
    "Gamma": lambda level: pm.Gamma("y", 4, 4 / level, observed=NONE),
    "Uniform": lambda level: pm.Uniform("y", 0, level, observed=NONE),
    "Laplace": lambda level: pm.Laplace("y", pm.math.log(level), NOISE, observed=NONE),
    "CustomDist": lambda level: pm.CustomDist("y", level, dist=log_normal, observed=NONE),
    "row effect": with_row_effect,
}


def growth(outcome, lag=0.0):
    """The yield is zero until the end of the lag, and then in proportion to time."""
    with pm.Model(coords={"choice": ["drop", "go"]}) as model:
        rate = pm.LogNormal("rate", 0, 0.3)
        pm.Normal("unrelated")
        pm.Deterministic("gain", pm.math.stack([0 * rate, rate - 1]), dims="choice")
        outcome(rate * pm.math.maximum(pm.Data("day", NONE) - lag, 0))
    return model


@functools.cache
def from_zero(kind):
    return planner(growth(OUTCOMES[kind]), ip.Box(day=(0, 5)), draws=250)


@pytest.mark.parametrize("kind", OUTCOMES)
def test_a_table_names_the_candidate_and_a_box_leaves_it_out(kind):
    with pytest.raises(ip.ActionError, match="At day=0 "):
        from_zero(kind).ask({"day": [0.0, 2.0]})
    plan = from_zero(kind).ask()
    assert plan.action["day"] > 0
    assert plan.mi == pytest.approx(from_zero(kind).ask({"day": [2.0]}).mi, abs=0.06)


def test_the_score_in_a_box_is_exact():
    assert from_zero("LogNormal").ask().mi == pytest.approx(EXACT, abs=0.03)


@pytest.mark.parametrize(
    "options",
    [
        {"batch": 2, "method": "particles"},
        {"batch": 6, "method": "gaussian"},
        {"horizon": 2},
        {"target": "rate"},
        {"target": ip.Decision("gain")},
        {"target": ip.Predictions({"day": [1.0]})},
    ],
    ids=str,
)
def test_every_search_keeps_off_the_edge(options):
    plan = from_zero("Normal").ask(cost=lambda x, _: 0.01 + 0.001 * x["day"], **options)
    assert (plan.actions["day"] > 0).all()
    assert plan.mi > 0.05


def test_a_row_effect_is_set_up_at_the_other_candidates():
    study = planner(growth(with_row_effect), {"day": [0.0, 1.0, 2.0]}, draws=500)
    assert_scores(study.ask({"day": [1.0]}), 0.5 * np.log1p(0.3**2 / (NOISE**2 + 0.1**2)))


def test_a_gap_inside_a_box_is_reported():
    study = planner(growth(OUTCOMES["LogNormal"], lag=2), ip.Box(day=(0, 5)), draws=250)
    with pytest.warns(ip.InfoplanWarning, match=r"about [34]\d\.\d% of the Box"):
        assert study.ask().action["day"] > 2
    with pytest.raises(ip.ActionError, match="invalid or NaN"):
        study.ask(ip.Box(day=(0, 1)))


def test_a_reading_below_the_detection_limit_is_no_fault():
    def censored(level):
        pm.Censored("y", log_normal(level, None), lower=0.01, observed=NONE)

    study = planner(growth(censored), {"day": [0.0, 3.0]}, draws=500)
    assert_scores(study.ask(), [0, EXACT])


def test_a_parameter_may_be_zero():
    study = planner(growth(lambda x: pm.Laplace("y", x, 1, observed=NONE)), {"day": [0.0]})
    assert_scores(study.ask(), 0)
    study.tell({"day": 0.0}, 0.7)
    assert study.log_evidence == pytest.approx(stats.laplace.logpdf(0.7))
