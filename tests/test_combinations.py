"""Features that do not combine are refused early and by name, and the manual lists them."""

import re
from pathlib import Path

import numpy as np
import pymc as pm
import pytest

import pymc_infoplan as ip
from pymc_infoplan.core.combinations import REFUSED, Feature

PAGE = Path(__file__).parents[1] / "docs" / "combinations.md"
QUIET = {"progressbar": False, "random_seed": 1, "chains": 2, "draws": 64}
TABLE = {"x": [0.0, 1.0, 2.0]}


def manuals_table():
    def names(features):
        code = r"ip\.\w+|gp\.\w+|az\.\w+|pm\.\w+|\w+=[\w']*|\w+\(\)|\b(?:Carry|Box|next)\b"
        return re.sub(code, r"`\g<0>`", features)

    rows = ["| These | Cannot be used with | Why, or what to do |", "|---|---|---|"]
    for *sides, advice in REFUSED:
        cells = ["; ".join(feature.value for feature in side) for side in sides]
        rows.append("| " + " | ".join(map(names, [*cells, advice])) + " |")
    return "\n".join(rows) + "\n"


def test_the_manual_has_the_table():
    assert PAGE.read_text().endswith(manuals_table()), f"It should end:\n{manuals_table()}"


def test_every_feature_is_in_the_table():
    assert {x for some, others, _ in REFUSED for x in some + others} == set(Feature)


def line(power=1):
    with pm.Model() as model:
        x, level = pm.Data("x", np.zeros(0)), pm.Data("level", np.zeros(0))
        mean = pm.Normal("a") * level + pm.Normal("b") * x**power
        pm.Deterministic("utility", pm.math.stack([0, model["b"]]))
        pm.Normal("y", mean, 1, observed=np.zeros(0))
    return model


def rivals():
    return ip.compare_models({"line": line(), "square": line(2)})


def network():
    return ip.GeneNetwork(["a", "b"], prior=ip.NetworkPrior(centre=0, scale=1))


PLAIN = ip.grid(**TABLE, level=[1.0])
CARRIED = TABLE | {"level": ip.Carry(1.0, "x")}
KNOCKOUTS = {"knockout": ["a", "b"]}


def never(*args, **kwargs):
    raise AssertionError("The refusal must come before any sampling.")


@pytest.mark.parametrize(
    ("model", "actions", "options", "message"),
    [
        (network, KNOCKOUTS, {"target": ip.Variance()}, "target= .* a gene network"),
        (network, KNOCKOUTS, {"discrepancy": True}, "discrepancy= .* a gene network"),
        (rivals, PLAIN, {"target": ip.Variance()}, "ip.Variance without a target .* rival models"),
        (rivals, PLAIN, {"target": ["a", "b"]}, "one scalar"),
        (rivals, PLAIN, {"target": ip.Variance(["a", "b"])}, "one scalar"),
        (rivals, PLAIN, {"estimator": ip.NestedEstimator()}, "NestedEstimator .* rival models"),
        (
            line,
            PLAIN,
            {"target": ip.Variance(ip.Predictions(threshold=0)), "sampler": never},
            "ip.Variance of predictions .* a threshold",
        ),
        (
            line,
            CARRIED,
            {"target": ip.Predictions(), "sampler": never},
            "without inputs .* a Carry",
        ),
        (line, CARRIED, {"discrepancy": True, "sampler": never}, "discrepancy= .* a Carry"),
    ],
)
def test_options_are_refused_when_the_planner_is_made(model, actions, options, message):
    with pytest.raises(ip.OptionError, match=message):
        ip.Planner(model(), actions, **options, **QUIET)


def test_the_arguments_of_a_call_are_refused_with_the_planners_options():
    planner = ip.Planner(line(), PLAIN, estimator=ip.NestedEstimator(), **QUIET)
    with pytest.raises(ip.OptionError, match="NestedEstimator cannot be used with target="):
        planner.ask(target="a")
    with pytest.raises(ip.OptionError, match="per= cannot be used with a horizon beyond"):
        planner.ask(batch=2, horizon=3, per={"x": 1})
    planner = ip.Planner(line(), PLAIN, target=ip.Decision("utility"), **QUIET)
    with pytest.raises(ip.OptionError, match=r"'gaussian' cannot be used with ip\.Decision"):
        planner.evaluate(PLAIN, method="gaussian")
