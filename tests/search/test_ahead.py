"""Sequences, against enumeration with the closed form of a linear model or with exact sums."""

import itertools

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_infoplan as ip
from tests.helpers import normal_nodes, planner, table_mi

CENTRES, TIMES = np.array([1.0, 3.0, 5.0, 7.0]), np.arange(1.0, 9.0)
HEIGHTS = np.array([2.0, 2.5, 3.0, 4.0])


def bumps(t):
    return HEIGHTS * np.exp(-((np.asarray(t)[..., None] - CENTRES) ** 2))


def covariance_after(times):
    rows = bumps(np.array(times, dtype=float))
    return np.linalg.inv(np.eye(4) + rows.T @ rows)


def information(times, about=slice(None)):
    return -np.linalg.slogdet(covariance_after(times)[about][:, about])[1] / 2


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        theta = pm.Normal("theta", shape=4)
        pm.Deterministic("gain", pt.stack([0, theta[0] + theta[1]]))
        rows = HEIGHTS * pt.exp(-((pm.Data("t", np.zeros(0))[:, None] - CENTRES) ** 2))
        pm.Normal("y", rows @ theta, observed=np.zeros(0))
    return model


@pytest.fixture(scope="module")
def forward(model):
    return planner(model, {"t": TIMES}, ordered="t", horizon=3)


@pytest.fixture(scope="module")
def free(model):
    return planner(model, {"t": TIMES})


def best_rising(size, score=information, times=TIMES):
    return max(itertools.combinations(times, size), key=score)


def test_the_best_rising_sequence_and_its_information(forward):
    plan, best = forward.ask(), best_rising(3)
    assert plan.ahead["t"].tolist() == list(best)
    exact = [information(best[:n]) for n in (1, 2, 3)]
    np.testing.assert_allclose(plan.ahead["mi"], exact, atol=0.03)
    assert plan.action == {"t": best[0]} and plan.mi == plan.ahead["mi"].iloc[0]
    assert plan.scores.loc[plan.label, "mi"] == plan.mi
    assert plan.ahead["cost"].tolist() == [1, 2, 3]
    pd.testing.assert_frame_equal(plan.ahead, forward.ask().ahead)
    assert "Ahead" in plan._repr_html_() and "step" in repr(plan)


def test_run_shortens_the_horizon_and_greedy_choice_warns(forward, model):
    ahead = forward.copy()
    assert ahead.run(lambda t: 0.0, steps=4).steps == 4
    assert information(ahead.history["t"]) > 0.75 * information(best_rising(4))
    ahead = forward.copy()
    ahead.run(lambda t: 0.0, steps=2)
    assert ahead.history["t"].tolist() == list(best_rising(2))
    greedy = planner(model, {"t": TIMES}, ordered="t")
    with pytest.warns(ip.InfoplanWarning, match="use up the range"):
        assert greedy.run(lambda t: 0.0, steps=3).reason == "no action left"
    assert information(greedy.history["t"]) < 0.8 * information(best_rising(3))


def test_a_sequence_ends_where_the_range_does(forward):
    late = forward.copy()
    late.tell({"t": 6.0}, 0.0)
    assert late.ask(horizon=5).ahead["t"].tolist() == [7, 8]
    with pytest.raises(ip.NoActionLeft, match="too few for a batch of 3"):
        late.ask(batch=3)


def test_an_ordered_batch_rises_and_follows_the_pending_runs(forward):
    own = forward.copy()
    own.commit(own.evaluate({"t": [2.0]}))
    plan = own.ask(batch=2, horizon=1)
    best = best_rising(2, lambda x: information([2, *x]), TIMES[2:])
    assert plan.actions["t"].tolist() == list(best)
    assert plan.mi == pytest.approx(information([2, *best]) - information([2]), abs=0.08)


def test_a_box_is_searched_as_finely_as_a_grid(forward):
    ahead = forward.ask(ip.Box(t=(0, 8)), horizon=4).ahead
    assert ahead["t"].is_monotonic_increasing
    best = best_rising(4, times=np.arange(0.5, 8, 0.5))
    assert information(ahead["t"]) > 0.995 * information(best)


def test_a_long_table_is_searched(forward):
    ahead = forward.ask({"t": np.linspace(0, 8, 2001)}).ahead
    assert information(ahead["t"]) > 0.995 * information(best_rising(3))


def test_a_target(forward):
    plan = forward.ask(target=["theta[0]", "theta[1]"], horizon=2)
    assert plan.ahead["t"].tolist() == [1, 3]
    assert plan.ahead["mi"].iloc[-1] == pytest.approx(information([1, 3], slice(2)), abs=0.05)


def test_predictions(forward):
    wanted = bumps([1.0, 7.0])

    def gain(times):
        now, later = (
            np.einsum("ad,de,ae->a", wanted, covariance_after(x), wanted) for x in ([], times)
        )
        return np.mean(np.log1p(now) - np.log1p(later)) / 2

    plan = forward.ask(target=ip.Predictions({"t": [1.0, 7.0]}), horizon=2)
    assert plan.ahead["t"].tolist() == list(best_rising(2, gain))
    assert plan.ahead["mi"].iloc[-1] == pytest.approx(gain([1, 7]), abs=0.02)


def test_a_decision_stops_where_no_run_pays(forward):
    def value(times):
        sum_of_two = np.array([1, 1, 0, 0])
        return np.sqrt((2 - sum_of_two @ covariance_after(times) @ sum_of_two) / (2 * np.pi))

    plan = forward.ask({"t": [1.0, 3.0, 5.0]}, target=ip.Decision("gain"), cost=0.05)
    assert plan.ahead["t"].tolist() == [1, 3]
    np.testing.assert_allclose(plan.ahead["value"], [value([1]), value([1, 3])], atol=0.03)


def fare(start, end):
    """A ferry joins the near bank, below 4, to the far one, where measuring is cheap."""
    return np.where((np.asarray(end) > 4) == (start > 4), 0, 1.5) + np.where(
        np.asarray(end) > 4, 0.1, 1
    )


def travel(candidates, planner):
    return fare([1.0, *planner.history["t"], *planner.pending["t"]][-1], candidates["t"])


def test_a_dear_move_wins_if_it_opens_cheap_runs(free):
    def rate(times):
        return information(times) / sum(map(fare, (1.0, *times), times))

    assert free.ask(cost=travel).action["t"] < 4
    plan, best = free.ask(cost=travel, horizon=3), max(itertools.product(TIMES, repeat=3), key=rate)
    assert rate(plan.ahead["t"].tolist()) == pytest.approx(rate(best))
    assert (plan.cost, plan.ahead["cost"].iloc[-1]) == pytest.approx((1.6, 1.8))
    assert not ip.stop.information(1.01 * plan.scores["utility"].max())(free, plan)


@pytest.mark.parametrize("form", ["allowed", "actions", "box"])
def test_rules_see_the_imagined_steps(free, form):
    def near(t, planner):
        return np.abs(t - [0.0, *planner.pending["t"]][-1]) <= 2

    options = {"allowed": lambda candidates, planner: near(candidates["t"], planner)}
    if form == "actions":
        options = {"actions": lambda planner: {"t": TIMES[near(TIMES, planner)]}}
    elif form == "box":
        options["actions"] = ip.Box(t=(0, 8))
    times = free.ask(horizon=4, **options).ahead["t"].to_numpy()
    walks = (x for x in itertools.product(TIMES, repeat=4) if max(np.abs(np.diff([0, *x]))) <= 2)
    assert np.abs(np.diff([0, *times])).max() <= 2
    assert information(times) > 0.98 * max(map(information, walks))


def test_under_a_budget_the_most_informative_sequence_wins(free):
    prices = {t: 3.0 if t in (5, 7) else 1.0 for t in TIMES}

    def affordable(candidates, planner):
        return planner.spent + candidates["t"].map(prices) <= 3

    plan = free.ask(cost=list(prices.values()), allowed=affordable, horizon=5)
    options = (x for n in (1, 2, 3) for x in itertools.product(TIMES, repeat=n))
    best = max(information(x) for x in options if sum(map(prices.get, x)) <= 3)
    assert information(plan.ahead["t"]) == pytest.approx(best)


def test_unlinked_steps_are_a_batch_that_starts_with_its_best(free):
    assert free.ask(horizon=3).ahead["t"].tolist() == [7, 5, 3]
    assert free.ask().ahead["t"].tolist() == [7]


@pytest.mark.parametrize("method", [None, "particles"])
def test_binary_outcomes_under_a_wide_prior(method):
    times, slopes = np.arange(5.0), np.array([0.2, 3, 1, 6, 0.5])
    with pm.Model() as model:
        slope = pt.as_tensor(slopes)[pm.Data("t", np.zeros(0, int))]
        pm.Bernoulli("y", logit_p=slope * pm.Normal("theta", 0, 2), observed=np.zeros(0))
    nodes, weights = normal_nodes(801)

    def exact(index):
        p = special.expit(slopes[np.array(index, int), None] * 2 * nodes)
        outcomes = np.array(list(itertools.product([0, 1], repeat=len(p))))
        return table_mi(stats.bernoulli.pmf(outcomes[..., None], p).prod(axis=1), weights)

    ahead = planner(model, {"t": times}, ordered="t", horizon=3).ask(method=method).ahead
    assert exact(ahead["t"]) > 0.98 * exact(best_rising(3, exact, times))
    assert ahead["mi"].iloc[-1] == pytest.approx(exact(ahead["t"]), abs=0.06)


def test_rival_models():
    gaps = np.array([0.0, 1.5, 0.3, 2.0])

    def rival(sign):
        with pm.Model() as model:
            gap = pt.as_tensor(gaps)[pm.Data("t", np.zeros(0, int))]
            pm.Normal("y", pm.Normal("level", 0, 0.1) + sign * gap / 2, observed=np.zeros(0))
        return model

    rivals = ip.compare_models({"up": rival(1), "down": rival(-1)})
    study = planner(rivals, {"t": range(4)}, ordered="t", horizon=2, target="model", draws=250)
    ahead, (nodes, weights) = study.ask().ahead, normal_nodes()
    distance = np.hypot(1.5, 2)
    exact = np.log(2) - weights @ np.logaddexp(0, -distance * (nodes + distance / 2))
    assert ahead["t"].tolist() == [1, 3]
    assert abs(ahead["mi"].iloc[-1] - exact) < 3 * ahead["se"].iloc[-1] + 0.01


def test_bad_options(forward, model):
    for options, message in [
        ({"horizon": 101}, "horizon"),
        ({"horizon": 0}, "horizon"),
        ({"batch": 101}, "limit"),
        ({"per": {"t": 1}}, "cannot be used with a horizon beyond"),
        ({"carried": {"t": 1}}, "No input is an ip.Carry"),
    ]:
        with pytest.raises(ip.OptionError, match=message):
            forward.ask(**options)
    with pytest.raises(ip.OptionError, match="ordered is 'hour'; expected one of"):
        planner(model, {"t": TIMES}, ordered="hour")
