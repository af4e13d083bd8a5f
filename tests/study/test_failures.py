"""Runs that were tried and gave nothing."""

from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_infoplan as ip
from tests.helpers import draws, planner

X, COST = [0.5, 1.0, 2.0, 3.0], [1.0, 1.01, 1.02, 1.03]


def slope_model():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b") * pm.Data("x", np.zeros(0)), observed=np.zeros(0))
    return model


@pytest.fixture(scope="module")
def start():
    return planner(slope_model(), {"x": X}, cost=COST, draws=250)


@pytest.fixture
def study(start):
    return start.copy()


def test_a_failed_run_is_paid_for_listed_and_not_offered_again(study):
    before, plan = draws(study, "b"), study.ask()
    study.fail(plan, "overheats")
    row = {
        "run_id": plan.actions["run_id"].iloc[0],
        "x": 3.0,
        "reason": "overheats",
        "retry": False,
    }
    assert study.failed.to_dict("records") == [row]
    assert study.spent == 1.03 and study.history.empty
    np.testing.assert_array_equal(draws(study, "b"), before)
    assert set(study.ask(batch=5).actions["x"]) == {2.0}
    assert study.ask({"x": [3.0, 0.1]}, cost=1).action == {"x": 0.1}
    with pytest.warns(ip.InfoplanWarning, match="failed already"):
        study.fail(plan)
    study.cancel(row["run_id"])
    assert study.spent == 0 and study.ask().action == {"x": 3.0}


def test_a_retry_is_offered_again_as_a_new_run(study):
    for _ in range(2):
        study.fail(study.ask(), retry=True)
    study.tell(study.ask(), 1.0)
    assert study.failed["x"].tolist() == [3.0, 3.0] and study.spent == pytest.approx(3.09)


def test_a_pending_run_fails_by_its_id_or_its_action_and_a_late_outcome_counts(study):
    study.commit(study.evaluate({"x": X[1:]}))
    first, second, third = study.pending["run_id"]
    study.fail(first)
    study.fail({"x": 2})
    assert study.pending["run_id"].tolist() == [third]
    assert study.failed["run_id"].tolist() == [first, second]
    with pytest.warns(ip.InfoplanWarning, match="had failed"):
        study.tell({"x": 1.0}, 0.3, run_id=first)
    assert len(study.failed) == 1 and study.spent == pytest.approx(3.06)
    study.undo()
    assert len(study.failed) == 2 and study.spent == pytest.approx(3.06)


def test_bad_input_changes_nothing(study):
    study.tell(plan := study.ask(), 1.0)
    for run, message in [
        ("nope", "no run 'nope'"),
        (study.history["run_id"][0], "outcome was told"),
        (plan, "outcome was told"),
        ({"z": 1}, "unknown 'z'"),
        ([1], "expected a Plan"),
    ]:
        with pytest.raises(ip.InfoplanError, match=message):
            study.fail(run)
    assert study.failed.empty and list(study.failed) == ["run_id", "x", "reason", "retry"]


def breaks_above(limit):
    def experiment(x):
        if x > limit:
            raise ip.RunFailed("too hot")
        return 0.5 * x

    return experiment


def test_run_goes_on_until_nothing_is_left(study):
    assert study.run(breaks_above(1.5), 4) == ip.RunRecord(4, "steps")
    assert study.failed["x"].tolist() == [3.0, 2.0] and study.history["x"].tolist() == [1.0, 1.0]
    assert study.run(breaks_above(0), 9) == ip.RunRecord(2, "no action left")
    with pytest.raises(ip.NoActionLeft, match="4 have failed"):
        study.ask()


def test_a_box_leaves_a_bad_region_in_a_few_tries():
    study = planner(slope_model(), ip.Box(x=(0, 10)), draws=250)
    study.run(breaks_above(7), 6)
    assert study.failed["x"][0] == pytest.approx(10) and -np.diff(study.failed["x"]).min() > 0.49
    assert len(study.failed) <= 5 and 5 < study.history["x"].min() <= 7
    assert (study.ask(batch=3).actions["x"] < study.failed["x"].min() - 0.1).all()


def test_a_rehearsal_pays_for_failures(study):
    def experiment(action, truth, rng):
        return breaks_above(2.5)(**action)

    options = {"policies": "adaptive", "truth": {"b": 0.5}, "experiment": experiment}
    last = ip.simulate(study, steps=2, repeats=1, **options).summary().iloc[-1]
    assert (last["runs"], last["cost"]) == (1, pytest.approx(2.05))


@pytest.mark.parametrize("word", ["failed", " FAILED ", "Failed: clogged", "failed (clogged)"])
@pytest.mark.parametrize("kind", ["file", "table", "list"])
def test_a_cell_may_say_so(study, tmp_path, word, kind):
    study.commit(plan := study.evaluate({"x": X[1:]}))
    table = study.pending.assign(y=[0.4, word, 1.1])
    table.to_csv(path := tmp_path / "sheet.csv", index=False)
    study.tell(
        *{"file": [path], "table": [pd.read_csv(path)], "list": [plan, [0.4, word, 1.1]]}[kind]
    )
    study.tell(path)
    study.ask().to_csv(path)  # the study holds all that the sheet says
    assert study.history["y"].tolist() == [0.4, 1.1] and study.pending.empty
    assert study.failed["x"].tolist() == [2.0] and study.spent == pytest.approx(3.06)
    assert (study.failed["reason"][0] == "clogged") == ("clogged" in word)


def test_a_failure_from_a_sheet_can_be_amended_and_struck(study, tmp_path):
    study.tell({"x": 1.0}, 0.4)
    (path := tmp_path / "sheet.csv").write_text("run_id,x,y\na,3,failed\n")
    study.tell(path)
    with pytest.warns(ip.InfoplanWarning, match="'a' failed after the last outcome"):
        study.copy().undo()
    study.fail("a", retry=True)
    study.tell(path)
    assert study.ask().action == {"x": 3.0} and len(study.failed) == 1
    with pytest.warns(ip.InfoplanWarning, match="paid for twice"):
        study.copy().tell(pd.DataFrame({"x": [3], "y": "failed"}))
    path.write_text("run_id,x,y\na,2,failed\n")
    with pytest.raises(ip.FileError, match="cancel it first"):
        study.tell(path)
    study.cancel("a")
    path.write_text("run_id,x,y\na,3,failed\n")
    with pytest.warns(ip.InfoplanWarning, match="stays out"):
        study.tell(path)
    path.write_text("run_id,x,y\nb,3,fail\n")  # which may be a result
    with pytest.raises(ip.FileError, match="write 'failed'"):
        study.tell(path)
    assert study.failed.empty


def test_a_sheet_cannot_fail_a_told_run(study, tmp_path):
    study.tell({"x": 1.0}, 0.4, run_id="a")
    pd.DataFrame({"run_id": ["a"], "x": 1, "y": "failed"}).to_csv(path := tmp_path / "s.csv")
    with pytest.raises(ip.FileError, match="retract it first"):
        study.tell(path)


def test_failures_are_saved(study, tmp_path):
    """The second file has the same failures, and must never be written again."""
    study.fail({"x": 3, "run_id": "a"}, "=overheats")
    study.fail({"x": 2, "run_id": "b"}, retry=True)
    study.save(tmp_path / "study.nc")
    for path in (tmp_path / "study.nc", Path(__file__).parent / "saved" / "format2-failures.nc"):
        for rebuild in (False, True):
            again = ip.Planner.load(path, slope_model(), rebuild=rebuild, autosave=False)
            pd.testing.assert_frame_equal(again.failed, study.failed)
            assert again.spent == study.spent and again.ask().action == {"x": 2.0}
