"""Measurements and edits that could be dropped, and rows that could count twice."""

import ast
import copy
import os
import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_infoplan as ip
from tests.helpers import planner
from tests.study.problems import fresh, parts

pytestmark = pytest.mark.filterwarnings("ignore:The inplace keyword")


def quoted(error):
    """The action and the outcome in an error's text."""
    text = "\n".join([str(error), *getattr(error, "__notes__", [])])
    return ast.literal_eval(text.splitlines()[-1].strip().removeprefix("tell"))


@pytest.mark.parametrize(
    ("kind", "outcome"),
    [
        ("line", 98765.43210987654),
        ("line", np.arange(2000) / 7),
        ("line", {"z": 1 / 3}),
        ("line", 25.123456789012345),
        ("schedule", pd.Series({"y": "off scale"})),
        ("likelihood", -3),
    ],
)
def test_run_hands_back_what_it_could_not_tell(kind, outcome):
    study = fresh(kind)
    action = study.ask().action
    with pytest.raises((ip.InfoplanError, ip.InfoplanWarning)) as caught:
        study.run(lambda **_: outcome, 1)
    assert caught.value.outcome is outcome and study.history.empty
    np.testing.assert_equal(caught.value.action, action)
    expected = dict(outcome) if isinstance(outcome, pd.Series) else outcome
    np.testing.assert_equal(quoted(caught.value), (action, expected))


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError, OSError])
def test_run_hands_back_what_it_could_not_save(tmp_path, monkeypatch, failure):
    def fail(*_):
        raise failure

    fresh("line").save(tmp_path / "study.nc")
    study = ip.Planner.load(tmp_path / "study.nc", parts("line")[0], autosave=True)
    with monkeypatch.context() as patch, pytest.raises(failure) as caught:
        patch.setattr(os, "replace", fail)
        study.run(lambda x: x / 7, 1)
    study.tell(*quoted(caught.value))
    assert study.history[["x", "y"]].to_numpy().tolist() == [[4 / 3, 4 / 3 / 7]]


def set_cell(plan):
    plan.actions.iloc[0, 1] = 0.5


def set_in_cell(plan):
    plan.actions["x"].iloc[0][1] = 0.5


@pytest.mark.parametrize(
    ("kind", "batch", "edit"),
    [
        ("line", 1, lambda plan: plan.action.update(x=0.5)),
        ("line", 1, lambda plan: plan.action.update(x=None)),
        ("labels", 1, lambda plan: plan.action.update(arm="another")),
        ("schedule", 1, lambda plan: plan.action["x"].fill(0.5)),
        ("schedule", 2, set_in_cell),
        ("line", 1, set_cell),
        ("line", 2, set_cell),
        ("line", 2, lambda plan: plan.actions.drop(index=plan.actions.index[0], inplace=True)),
        ("line", 2, lambda plan: plan.actions.__setitem__("run_id", ["a", "b"])),
    ],
)
def test_an_edited_plan_is_refused(kind, batch, edit):
    study = fresh(kind)
    plan = study.ask(batch=batch)
    planned = plan.to_csv()
    edit(plan)
    outcome = np.zeros((batch, 2) if kind == "schedule" else batch)
    for use in (lambda x: study.tell(x, outcome), study.commit, ip.Plan.to_csv):
        for each in (plan, copy.deepcopy(plan)):
            with pytest.raises(ip.InfoplanError, match="was edited"):
                use(each)
    assert study.spent == 0 and study.ask(batch=batch).to_csv() == planned


def test_an_edit_is_noticed_when_the_action_is_read_again():
    study = fresh("line")
    plan = study.ask()
    plan.action["x"] = 0.5
    with pytest.raises(ip.InfoplanError, match=r"from x=1\.33333 to x=0\.5"):
        study.tell(plan.action, 0.1)
    with pytest.warns(ip.InfoplanWarning, match="was edited"):
        study.tell(plan.actions.assign(y=0.1))
    with pytest.warns(ip.InfoplanWarning, match="was edited"):
        study.run(lambda x: 0.1, 1, stop=lambda _, plan: plan.action.update(x=0.5))


def test_a_sorted_batch_takes_outcomes_only_by_run_id():
    study = fresh("line")
    plan = study.ask(batch=2)
    table = plan.actions
    table.sort_values("x", inplace=True)
    study.commit(plan)
    with pytest.raises(ip.InfoplanError, match="another order"):
        study.tell(plan, table["x"].tolist())
    study.tell(plan, table.set_index("run_id")["x"])
    assert study.history["y"].tolist() == study.history["x"].tolist()


@pytest.mark.parametrize("kind", ["table", "labels", "schedule", "measure", "rows"])
def test_copies_may_be_taken_apart_and_added_to(kind):
    study = fresh(kind)
    plan = study.ask()
    action, emptied, table = plan.action, plan.action, plan.actions
    outcome = parts(kind)[2](**action)
    action.update({name: np.asarray(x).tolist() for name, x in action.items()}, note=outcome)
    emptied.clear()
    table["operator"] = "me"
    table.set_index("run_id", inplace=True)
    study.tell(plan, outcome)
    assert study.history["run_id"].tolist() == table.index.tolist()


def test_an_edit_that_is_told_counts():
    study = fresh("line")
    plan = study.ask()
    action = plan.action
    action["x"] = 0.5
    study.tell(action, 0.1)
    study.tell(plan, 0.2)
    assert study.history["x"].tolist() == [0.5, 4 / 3]
    plan = study.ask(batch=3)
    table = plan.actions
    table["y"] = 0.3
    table.iloc[2, 1] = 0.25
    study.tell(table.iloc[:1])
    table.query("run_id not in @study.history.run_id", inplace=True)
    study.tell(table)
    assert study.history["x"].tolist()[2:] == [*plan.actions["x"][:2], 0.25]


def log(y):
    return pd.DataFrame({"time": 1, "y": y} if isinstance(y[0], int) else {"x": 1.0, "y": y})


@pytest.mark.parametrize(
    ("earlier", "again", "warns"),
    [
        ([[0.3]], [0.3], True),
        ([[0.3, 0.7], [0.2]], [0.3, 0.7, 0.9], True),
        ([[0.3, 0.7]], [0.9, 0.3, 0.7], True),
        ([[0.3, 0.7, 0.1]], [0.1, 0.3, 0.5, 0.7], True),
        ([[0.1, 0.3141592, 0.2]], [0.3141592, 0.5], True),
        ([[1, 0, 2]], [1, 0, 2, 1], True),
        ([[1], [0], [2]], [1, 0, 2], True),
        ([[1]], [1], False),
        ([[0.3], [0.7]], [0.3], False),
        ([[1, 0], [2, 1]], [1, 0], False),
        ([[1, 0, 2]], [2, 1, 0], False),
        ([[0.3, 0.7, 0.1]], [0.3, 0.2, 0.1], False),
    ],
)
def test_rows_without_run_ids_that_come_again(earlier, again, warns):
    study = fresh("likelihood" if isinstance(again[0], int) else "line")
    for y in earlier:
        study.tell(log(y))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        study.tell(log(again))
    assert any("count twice" in str(x.message) for x in caught) == warns
    assert len(study.history) == sum(map(len, earlier)) + len(again)


def test_a_log_file_that_grows_warns_after_a_restart(tmp_path):
    study, (model, functions, _) = fresh("likelihood"), parts("likelihood")
    log([1]).to_csv(tmp_path / "log.csv", index=False)
    study.tell(tmp_path / "log.csv")
    study.save(tmp_path / "study.nc")
    study = ip.Planner.load(tmp_path / "study.nc", model, **functions)
    log([1, 2]).to_csv(tmp_path / "log.csv", index=False)
    with pytest.warns(ip.InfoplanWarning, match="no run ids"):
        study.tell(tmp_path / "log.csv")
    study.undo()
    study.tell(log([1, 2]).assign(run_id=["a", "b"]))
    assert study.history["y"].tolist() == [1, 1, 2]


@pytest.mark.filterwarnings("ignore:.*very surprising")
def test_an_unexpected_yes_may_come_twice():
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("a", -9) * pm.Data("x", np.zeros(0)), observed=[])
    study = planner(model, {"x": [1.0]}, draws=200)
    for _ in range(2):
        study.tell(pd.DataFrame({"x": [1.0], "y": [1]}))
    assert len(study.history) == 2
