"""Scenarios, stopping, metrics and histories, against a rule whose operation is known exactly."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_infoplan as ip
from tests.helpers import line_model, planner


@pytest.fixture(scope="module")
def coin():
    with pm.Model() as model:
        fair = pm.Bernoulli("fair", 0.5)
        chance = pm.Deterministic("chance", 0.9 - 0.4 * fair)
        pm.Bernoulli("y", chance ** pm.Data("x", np.zeros(0)), observed=np.zeros(0))
    return planner(model, {"x": [1.0]}, draws=200, chains=2, cost=2.0)


def until_tails(study, rng):
    return None if (study.history["y"] == 0).any() else {"x": 1.0}


@pytest.fixture(scope="module")
def result(coin):
    return ip.simulate(
        coin,
        steps=3,
        repeats=60,
        policies=[until_tails, "random"],
        scenarios={"fair": {"fair": 1}, "bent": {"fair": 0}},
        metrics={
            "tails": lambda study, truth: (study.history["y"] == 0).any(),
            "p": lambda study, truth: truth["chance"],
        },
        checkpoints=[],
        random_seed=1,
    )


@pytest.mark.parametrize(("scenario", "p"), [("fair", 0.5), ("bent", 0.9)])
def test_a_policy_that_ends_its_study_has_its_exact_characteristics(result, scenario, p):
    found = result.metrics.loc[scenario, "until_tails"]
    exact = pd.Series(
        {"tails": 1 - p**3, "runs": 1 + p + p**2, "cost": 2 + 2 * p + 2 * p**2, "p": p}
    )
    assert ((found["mean"] - exact).abs() <= 3 * found["se"] + 1e-6).all()
    assert result.failures.empty and set(found["repeats"]) == {60}
    lengths = result.histories.groupby(["scenario", "policy", "repeat"])["step"].max()
    assert lengths[scenario, "until_tails"].mean() == pytest.approx(found.loc["runs", "mean"])
    # Any tail makes the fair coin the likelier one.
    right = result.summary().loc[scenario, "until_tails", "fair", 3]["correct"]
    assert right == pytest.approx(abs(found.loc["tails", "mean"] - (scenario == "bent")))


def test_tables_and_pictures_go_by_scenario(result):
    assert result.compare("random").index.names == ["scenario", "policy", "variable", "step"]
    assert len(result.runs_needed("chance", rmse=1)) == 4
    assert [ax.get_xlabel() for ax in result.plot_metrics()] == ["p", "tails", "cost", "runs"]
    assert len(result.plot("chance", scenario="bent")) == 2
    plt.close("all")
    with pytest.raises(ip.OptionError, match="Name one scenario"):
        result.plot()


def test_it_is_saved_whole(result, tmp_path):
    result.save(path := tmp_path / "result.json")
    again = ip.Rehearsal.load(path)
    for name in ("records", "metrics", "histories", "seconds"):
        pd.testing.assert_frame_equal(getattr(again, name), getattr(result, name), check_exact=True)
    assert repr(again) == repr(result)
    with pytest.raises(ip.FileError, match="overwrite=True"):
        result.save(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ip.FileError, match="damaged"):
        ip.Rehearsal.load(path)


def test_a_stopping_rule_holds_for_every_policy():
    study = planner(line_model(), {"x": [0.0, 1.0]}, draws=200, target="a")
    policies = {"adaptive": "adaptive", "table": {"x": [0.0]}}
    rule = ip.stop.precision("a", sd=0.64)  # its sd is 1 / sqrt(1 + runs)
    found = ip.simulate(study, steps=9, repeats=2, policies=policies, stop=rule, random_seed=1)
    assert found.metrics.xs("runs", level="metric")["mean"].tolist() == [2, 2]


def test_a_metric_that_fails_is_listed_and_spoils_nothing_else(coin):
    metrics = {"nan": lambda *_: np.nan, "raises": lambda *_: 1 / 0, "fine": lambda _, x: x["own"]}
    options = {"truth": {"own": 7}, "experiment": lambda *_: 1, "policies": "random"}
    with pytest.warns(ip.InfoplanWarning, match="metric gave no number 4 times"):
        found = ip.simulate(coin, steps=1, repeats=2, metrics=metrics, **options)
    assert found.metrics.loc["default", "random"]["mean"].to_dict() == {
        "cost": 2,
        "fine": 7,
        "runs": 1,
    }
    assert "'raises': ZeroDivisionError" in found.failures["error"][1]
    assert len(found.histories) == 2 and "fine" in repr(found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scenarios": {}}, "one or more names"),
        ({"scenarios": {"a": None}, "truth": {"fair": 1}}, "not both"),
        ({"metrics": {"a": 1}}, "map names to functions"),
        ({"metrics": {"runs": len}}, "always reported"),
        ({"stop": 3}, "stop must be a function"),
    ],
)
def test_bad_options_are_refused(coin, options, message):
    with pytest.raises(ip.OptionError, match=message):
        ip.simulate(coin, steps=1, repeats=1, **options)
