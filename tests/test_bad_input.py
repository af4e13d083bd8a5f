"""Bad input names its cause, and leaves the planner exactly as it was."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_infoplan as ip
from pymc_infoplan.smc import tempering
from tests.helpers import fit, line_model, planner


def assay():
    with pm.Model() as model:
        dose, n = pm.Data("dose", np.zeros(0, int)), pm.Data("n", np.zeros(0, int))
        pm.Binomial("dead", n, logit_p=pm.Normal("a") + dose, observed=np.zeros(0, int))
    return model


@pytest.fixture(scope="module")
def start():
    study = planner(assay(), {"dose": [-1, 0, 1], "n": 5}, draws=200)
    study.tell({"dose": 0, "n": 5}, 2, run_id="first")
    return study


def snapshot(study):
    return study.history.to_csv(), study.posterior("a").to_numpy().tobytes(), repr(study.ask())


GOOD = {"dose": 0.5, "n": 5}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"dos": 1, "n": 5}, 1), "unknown 'dos'"),
        (({"dose": 1}, 1), "lacks 'n'"),
        (({"dose": np.nan, "n": 5}, 1), "'dose' has the value nan"),
        (({"dose": np.inf, "n": 5}, 1), "finite"),
        (({"dose": "high", "n": 5}, 1), "'high'; expected a number"),
        (({"dose": None, "n": 5}, 1), "None; expected a number"),
        (({"dose": 1, "n": 2.5}, 1), "whole number"),
        (({"dose": [[1, 2]], "n": 5}, 1), "shape"),
        (({"dose": [1, 2], "n": 5}, [1, 1]), "shapes"),
        ((GOOD, 6), "dead=6 .* impossible"),
        ((GOOD, -1), "impossible"),
        ((GOOD, 0.7), "0.7; expected whole numbers"),
        ((GOOD, np.nan), "finite"),
        ((GOOD, np.inf), "finite"),
        ((GOOD, "3"), "expected numbers"),
        ((GOOD, None), "no value"),
        ((GOOD, [1, 2]), r"shape \(2,\); expected one number"),
        ((GOOD, {"alive": 1}), "no outcome 'alive'"),
        ((GOOD,), "needs the outcome"),
        ((0.5, 1), "expected a Plan"),
        (({**GOOD, "run_id": "first"}, 1), "first was told as"),
        ((pd.DataFrame({"dose": [0, 1], "n": 5, "dead": [1, np.nan]}),), "Row 1 .* no value"),
        ((pd.DataFrame({"dose": [0, 1], "n": 5, "dead": [1, 9]}),), "dead=9"),
        ((pd.DataFrame({"dose": [0], "n": 5}),), "no column for 'dead'"),
    ],
)
def test_bad_tell(start, arguments, message):
    study = start.copy()
    with pytest.raises(ip.InfoplanError, match=message):
        study.tell(*arguments)
    assert snapshot(study) == snapshot(start)


@pytest.mark.parametrize(
    "misuse", [lambda x: x.ask(), lambda x: x.tell({"x": 1.0}, 0.5), lambda x: x.save("study.nc")]
)
def test_an_actions_function_cannot_use_the_planner_that_waits_for_it(
    misuse, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b") * pm.Data("x", np.zeros(0)), observed=np.zeros(0))
    with pytest.raises(ip.InfoplanError, match="action"):
        ip.Planner(model, misuse)
    assert not list(tmp_path.iterdir())


def test_an_interrupt_in_tell_changes_nothing(start, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    study = start.copy()
    with monkeypatch.context() as patch:
        patch.setattr(tempering, "_replace_lost", interrupt)  # after the weights and the moves
        with pytest.raises(KeyboardInterrupt):
            study.tell({"dose": 0, "n": 500}, 300)
    assert snapshot(study) == snapshot(start)


def test_earlier_steps_stay_when_an_experiment_fails(start):
    study, results = start.copy(), iter([2, 3])
    with pytest.raises(StopIteration):
        study.run(lambda dose, n: next(results), 5)
    assert study.history["dead"].tolist() == [2, 2, 3]


def test_a_cell_that_runs_twice_counts_once(start):
    study = start.copy()
    plan = study.ask()
    study.tell(plan, 3)
    with pytest.warns(ip.InfoplanWarning, match="counts once"):
        study.tell(plan, 3)
    with pytest.raises(ip.InfoplanError, match="was told as"):
        study.tell(plan, 4)
    study.tell(plan.action, 3)
    study.tell(plan.action, 3)
    assert len(study.history) == study.history["run_id"].nunique() == 4


def test_a_history_can_be_told_to_another_planner(start):
    study, other = start.copy(), planner(assay(), {"dose": [0.0], "n": 1}, draws=200)
    study.tell({"dose": 0.25, "n": 3}, True)
    other.tell(study.history)
    pd.testing.assert_frame_equal(other.history, study.history)


@pytest.mark.parametrize(
    ("actions", "options", "message"),
    [
        ([1, 2], {}, "expected a mapping"),
        ({}, {}, "no columns"),
        ({"x": []}, {}, "no candidates"),
        ({"z": [1]}, {}, "'z' is not a pm.Data"),
        ({"x": [1, np.nan]}, {}, "nan"),
        ({"x": [1, "a"]}, {}, "'a'"),
        ({"x": [[1], [1, 2]]}, {}, "differ in shape"),
        ({"x": np.zeros((2, 2, 2))}, {}, "shape"),
        ({"x": [1, 2], "z": [1, 2, 3]}, {}, "differ in length"),
        ({"run_id": [1]}, {}, "reserved"),
        ({"x": range(10**10)}, {}, "limit"),
        ({"x": [1]}, {"draws": 0}, "draws"),
        ({"x": [1]}, {"draws": 10**6, "chains": 4}, "limit"),
        ({"x": [1]}, {"resample_below": 2}, "resample_below"),
        ({"x": [1]}, {"random_seed": "a"}, "random_seed"),
        ({"x": [1]}, {"estimator": "nested"}, "estimator"),
        ({"x": [1]}, {"estimator": ip.NestedEstimator(), "chains": 3}, "even"),
        ({"x": [1]}, {"move": "nuts"}, "move"),
        ({"x": [1]}, {"outcomes": "w"}, "'w' is not a random variable"),
        ({"x": [1]}, {"target": "w"}, "'w' is not a free variable"),
        ({"x": [1]}, {"idata": 3}, "no posterior"),
        ({"x": [1]}, {"likelihood": lambda model, x: x}, "must return an unnamed distribution"),
        ({"x": [1]}, {"likelihood": lambda model, z: z}, "unexpected keyword"),
    ],
)
def test_bad_planner(actions, options, message):
    with pytest.raises(ip.InfoplanError, match=message):
        planner(line_model(), actions, **options)


def test_a_huge_grid_is_refused_before_it_is_made():
    with pytest.raises(ip.InfoplanError, match="10,000,000,000 candidates"):
        ip.grid(a=range(10**5), b=range(10**5))


@pytest.mark.parametrize("noise", [1.0, 1e-3])
def test_a_surprising_outcome_warns_and_counts(noise):
    study = planner(line_model(noise), {"x": [1.0]}, draws=500)
    with pytest.warns(ip.InfoplanWarning, match="y=15 at x=1 .* very surprising.*Check its value"):
        study.tell({"x": 1.0}, 15.0)
    assert study.posterior("a").mean() == pytest.approx(15 / (2 + noise**2), abs=0.15)


def test_the_surprising_row_of_a_table_is_named():
    table = pd.DataFrame({"run_id": range(30), "x": 1.0, "y": np.where(np.arange(30) == 7, 12, 0)})
    with pytest.warns(ip.InfoplanWarning, match=r"\(run 7\) is very surprising"):
        planner(line_model(), {"x": [1.0]}, draws=500).tell(table)


def test_draws_of_a_likelihood_outside_the_model_are_refused():
    idata = fit(a=np.zeros(4000), b=np.zeros(4000))
    idata.posterior.attrs["extra_log_likelihood"] = 1
    for options in ({"idata": idata}, {"sampler": lambda **_: idata}):
        with pytest.raises(ip.InfoplanError, match="a planner cannot see"):
            planner(line_model(), {"x": [1.0]}, **options)


def test_chains_that_disagree_warn():
    a, b = np.random.default_rng(0).normal(size=(2, 4000))
    with pytest.warns(ip.InfoplanWarning, match=r"disagree about 'b'.*refresh\(\)"):
        planner(line_model(), {"x": [1.0]}, idata=fit(a=a, b=b + 3 * (np.arange(4000) < 1000)))


def test_a_chain_that_cannot_explain_an_outcome_is_refilled():
    with pm.Model() as model:
        top = pm.Uniform("top", 0, 1)
        pm.Uniform("y", 0, top * pm.Data("x", np.zeros(0)), observed=np.zeros(0))
    tops = np.random.default_rng(0).uniform(size=4000) * np.where(np.arange(4000) < 1000, 0.9, 1)
    study = planner(model, {"x": [1.0]}, idata=fit(top=tops))
    with pytest.warns(ip.InfoplanWarning, match="1 chain"):
        study.tell({"x": 1.0}, 0.92)
    assert study.posterior("top").min() >= 0.92
    with pytest.raises(ip.InfoplanError, match="impossible under every particle"):
        study.tell({"x": 1.0}, 1.5)
