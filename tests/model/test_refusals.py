"""A refusal names its cause, and offers only what has not been tried."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py
from scipy import stats

import pymc_infoplan as ip
from tests.helpers import draws, planner, rough_planner, run_density

X, M, Y = np.array([[-1.0, 0.0, 0.5, 2.0], [0.3, 0.1, 0.9, 1.4], [0.2, -0.4, 1.0, 2.5]])


def refusal(model, actions, **options):
    with pytest.raises(ip.InfoplanError) as caught:
        planner(model, actions, **options)
    return str(caught.value)


def test_an_outcome_that_depends_on_another_observed_variable_names_it():
    with pm.Model() as model:
        m = pm.Normal("m", pm.Normal("a"), observed=M)
        pm.Normal("y", pm.Normal("b") * m + pm.Data("x", X), observed=Y)
    assert "observed variable 'm'" in (message := refusal(model, {"x": [1.0]}))
    assert "outcomes=['m', 'y']" in message
    study = rough_planner(model, {"x": [1.0]}, outcomes=["m", "y"])
    a, b = draws(study, "a"), draws(study, "b")
    expected = stats.norm.logpdf(0.5, a) + stats.norm.logpdf(2, 0.5 * b + 1)
    np.testing.assert_allclose(run_density(study, {"x": 1}, {"m": 0.5, "y": 2}), expected)


def test_a_column_that_is_also_observed_is_pointed_out():
    with pm.Model() as model:
        pm.Normal("mediator", pm.Normal("a") * X, observed=M)
        pm.Normal("y", pm.Normal("b") * M + X, observed=Y)
    message = refusal(model, {"x": [1.0]}, data={"x": X, "m": M})
    assert "also depends on 'm'" in message and "observed variable 'mediator'" in message


def test_only_untried_routes_are_offered():
    with pm.Model() as model:
        pm.Normal("y", pt.cumsum(pm.Normal("b") * X), observed=Y)
    routes = ("data=table", "likelihood=", "ip.Rows")
    for options, offered in [({}, routes), ({"data": pd.DataFrame({"x": X})}, routes[1:])]:
        message = refusal(model, {"x": [1.0]}, **options)
        assert tuple(route for route in routes if route in message) == offered


def test_a_model_that_pymc_cannot_evaluate_is_not_blamed_on_its_pattern():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b", shape=2)[pm.Data("i", [0, 1, 5, 0])], observed=Y)
    message = refusal(model, {"i": [0]})
    assert "model.debug()" in message and "Error" not in message


def test_a_black_box_that_is_made_inside_a_function_is_copied():
    @wrap_py([pt.dscalar], [pt.dvector])
    def curve(b):
        return b * X

    with pm.Model() as model:
        pm.Normal("y", curve(pm.Normal("b")), observed=Y)
    study = rough_planner(model, ip.Rows("y", again=True))
    expected = stats.norm.logpdf(1, 2 * draws(study, "b"))
    np.testing.assert_allclose(run_density(study, {"row": 3}, 1), expected)


def test_outcomes_without_rows_are_chosen_by_name():
    with pm.Model() as model:
        for name, hits in {"a": 3, "b": 9}.items():
            pm.Binomial(name, 20, pm.Beta(f"rate_{name}", 1, 1), observed=hits)
    assert "'measure'" in refusal(model, ip.Rows("a", again=True))
    study = rough_planner(model, {"measure": ["a", "b"]})
    expected = stats.binom.logpmf(7, 20, draws(study, "rate_b"))
    np.testing.assert_allclose(run_density(study, {"measure": "b"}, 7), expected)
