"""Boxes, batches, costs, rules and stopping, against enumeration and closed forms."""

import itertools

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_infoplan as ip
from tests.helpers import line_model, planner


def quadratic(noise):
    with pm.Model() as model:
        x, c = pm.Data("x", np.zeros(0)), pm.Normal("c", shape=3)
        pm.Normal("y", c[0] + c[1] * x + c[2] * x**2, noise, observed=np.zeros(0))
    return model


def joint_mi(x, noise):
    design = np.vander(np.asarray(x, float), 3)
    return np.linalg.slogdet(np.eye(3) + design.T @ design / noise**2)[1] / 2


@pytest.fixture(scope="module")
def line():
    return planner(line_model(), {"x": [0.0, 1.0, 2.0, 3.0]})


def line_with(**options):
    return planner(line_model(), {"x": [0.0, 1.0, 2.0, 3.0]}, draws=250, **options)


@pytest.fixture(scope="module")
def peak():
    """The gain is greatest, 3, at x = (0.3, -0.6) in the second arm."""
    with pm.Model(coords={"arms": ["weak", "strong"]}) as model:
        x, arm = pm.Data("x", np.zeros((0, 2))), pm.Data("arm", np.zeros(0, int))
        gain = np.array([2, 3]) * pm.Normal("theta", dims="arms")
        bump = pm.math.exp(-8 * ((x - np.array([0.3, -0.6])) ** 2).sum(axis=1))
        pm.Normal("y", gain[arm] * bump, 1, observed=np.zeros(0))
    return planner(model, ip.Box(x=([-2, -2], [2, 2]), arm=["weak", "strong"]))


@pytest.mark.parametrize("seed", range(3))
def test_a_box_finds_the_optimum(peak, seed):
    plan = peak.copy(seed).ask()
    distance = np.sum((plan.action["x"] - [0.3, -0.6]) ** 2)
    assert plan.action["arm"] == "strong"
    assert np.log1p(9 * np.exp(-16 * distance)) > 0.99 * np.log(10)
    assert plan.mi == pytest.approx(np.log(10) / 2, abs=4 * plan.se)
    assert plan.scores["utility"].idxmax() == plan.label
    assert len(plan.candidates) == len(plan.scores)


def test_a_box_obeys_costs_and_rules(peak):
    plan = peak.ask(
        allowed=lambda candidates, planner: np.stack(candidates["x"])[:, 0] < 0,
        cost=lambda candidates, planner: np.where(candidates["arm"] == "strong", 5, 1),
    )
    assert plan.action["arm"] == "weak"
    np.testing.assert_allclose(plan.action["x"], [0, -0.6], atol=0.05)
    with pytest.raises(ip.NoActionLeft):
        peak.ask(allowed=lambda candidates, planner: False)


def test_a_batch_of_five_is_near_the_best_by_enumeration():
    levels = np.linspace(-1, 1, 11)
    plan = planner(quadratic(1.0), {"x": levels}).ask(batch=5)
    best = max(joint_mi(x, 1.0) for x in itertools.combinations_with_replacement(levels, 5))
    assert joint_mi(plan.actions["x"], 1.0) > 0.97 * best
    assert plan.mi == pytest.approx(joint_mi(plan.actions["x"], 1.0), abs=0.02 + 4 * plan.se)
    assert plan.actions["run_id"].is_unique and not plan.saturated
    with pytest.raises(ip.InfoplanError, match="batch of 5"):
        _ = plan.action


@pytest.mark.parametrize("noise", [1.0, 0.1])
def test_a_plate_of_96_is_d_efficient(noise):
    plan = planner(quadratic(noise), {"x": np.linspace(-1, 1, 21)}).ask(batch=96)
    designs = [np.vander(x, 3) for x in (plan.actions["x"], np.repeat([-1.0, 0, 1], 32))]
    ours, best = (np.linalg.det(design.T @ design) for design in designs)
    assert (ours / best) ** (1 / 3) > 0.95
    assert plan.mi == pytest.approx(joint_mi(plan.actions["x"], noise), rel=0.05)


def test_a_batch_is_told_whole_or_not_at_all(line):
    study = line.copy()
    plan = study.ask(batch=3)
    for outcomes in ([1.0, 2.0], [1.0, np.nan, 2.0], 1.0):
        with pytest.raises(ip.InfoplanError):
            study.tell(plan, outcomes)
    assert study.history.empty
    study.tell(plan, {"y": [1.0, 1.5, 0.5]})
    assert study.history["run_id"].tolist() == plan.actions["run_id"].tolist()


def test_cost_divides_the_information(line):
    plan = line.ask(cost=[1, 1, 4, 4])
    assert (plan.action, plan.cost) == ({"x": 1.0}, 1)
    np.testing.assert_allclose(plan.scores["utility"], plan.scores["mi"] / [1, 1, 4, 4])
    assert line.ask(cost=pd.Series([1, 1, 9, 9], index=[3, 2, 1, 0])).action == {"x": 3.0}


def test_rules_see_the_history():
    def no_skipping(candidates, planner):
        return candidates["x"] <= max(planner.history["x"], default=-1) + 1

    study = line_with(allowed=no_skipping)
    study.run(lambda x: x, 4)
    assert study.history["x"].tolist() == [0, 1, 2, 3]


def test_without_repeats_each_candidate_is_used_once():
    study = line_with(repeat=False)
    assert study.ask(batch=4).actions["x"].sort_values().tolist() == [0, 1, 2, 3]
    study.tell({"x": 3}, 1.0)
    with pytest.raises(ip.InfoplanError, match="too few for a batch of 4"):
        study.ask(batch=4)
    record = study.run(lambda x: x, 10)
    assert (record.steps, record.reason) == (3, "no action left")
    with pytest.raises(ip.NoActionLeft):
        study.ask()


def test_exploring_picks_allowed_actions_at_random():
    study = line_with(explore=0.6, allowed=[False, True, True, True])
    plans = [study.copy(seed).ask() for seed in range(300)]
    shares = np.bincount([plan.label for plan in plans]) / 300
    np.testing.assert_allclose(shares, [0, 0.2, 0.2, 0.6], atol=0.08)
    assert all(plan.explored or plan.label == 3 for plan in plans)


def test_actions_may_follow_the_posterior():
    def around(planner):
        centre = float(planner.posterior("a").mean())
        return {"x": [centre - 1, centre + 1 + len(planner.history["x"])]}

    study = planner(line_model(), around, draws=250)
    study.tell({"x": 0.0}, 2.0)
    assert study.ask().action["x"] == pytest.approx(3, abs=0.15)


def test_many_candidates_race_and_keep_honest_scores(line):
    x = np.linspace(-3, 2, 2000)
    plan = line.ask({"x": x})
    assert plan.action["x"] < -2.98
    assert np.all(np.abs(plan.scores["mi"] - np.log(2 + x**2) / 2) < 4 * plan.scores["se"])
    assert plan.scores["se"][0] < plan.scores["se"].max() / 2


@pytest.mark.parametrize(
    ("rule", "steps", "reason"),
    [
        (ip.stop.budget(7), 3, "budget"),
        (ip.stop.precision("theta", sd=0.42), 5, "precision"),
        (ip.stop.precision("theta", width=3.29 * 0.42), 5, "precision"),
        (ip.stop.information(0.051), 4, "information"),
        (ip.stop.budget(100) | ip.stop.information(0.051), 4, "information"),
        (ip.stop.budget(7) & ip.stop.precision("theta", sd=0.42), 5, "budget and precision"),
        (ip.stop.budget(100), 8, "steps"),
    ],
)
def test_stopping_rules(rule, steps, reason):
    # After n runs the sd is (1 + n)**-0.5, and a run offers log(1 + 1 / (1 + n)) / 2 at cost 2.
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("theta") * pm.Data("x", np.zeros(0)), 1, observed=np.zeros(0))
    record = planner(model, {"x": [1.0]}, cost=[2]).run(lambda x: 0.0, 8, stop=rule)
    assert (record.steps, record.reason) == (steps, reason)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda study: ip.Box(x=(1, 0)), "reversed"),
        (lambda study: ip.Box(x=(0, np.inf)), "finite"),
        (lambda study: ip.Box(x=(0, 1, 2)), r"expected \(low, high\)"),
        (lambda study: ip.Box(x=[]), "empty"),
        (lambda study: study.ask(cost=[1, 0, 1, 1]), "cost of x=1 is 0"),
        (lambda study: study.ask(cost=[1, -1, 1, 1]), "is -1"),
        (lambda study: study.ask(cost=lambda c, p: c["x"] * np.nan), "is nan"),
        (lambda study: study.ask(allowed=[True]), "each of the 4 candidates"),
        (lambda study: study.ask(allowed=[0, 1, 2, 3]), "booleans"),
        (lambda study: study.ask(ip.Box(x=(0, 1)), cost=[1, 2]), "function"),
        (lambda study: study.ask(batch=0), "batch"),
        (lambda study: study.ask(batch=10**6), "batch"),
        (lambda study: ip.stop.budget(1) or ip.stop.budget(2), r"with \| and &"),
        (lambda study: study.run(lambda x: x, 1, stop=ip.stop.model_probability(0.9)), "compare_m"),
    ],
)
def test_bad_choices(line, call, message):
    with pytest.raises(ip.InfoplanError, match=message):
        call(line)
