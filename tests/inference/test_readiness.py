"""After its first plan a loop compiles nothing, and no one else pays for that."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pymc_infoplan as ip
from pymc_infoplan.inference.readiness import on_demand
from pymc_infoplan.model.problem import ModelProblem
from tests.helpers import draws, line_model, planner
from tests.inference.compiling import STUDIES, X


def test_nothing_is_compiled_after_the_first_plan():
    command = [sys.executable, "-m", "tests.inference.compiling"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    assert {name: report[name]["compiled"] for name in STUDIES} == {name: [] for name in STUDIES}
    assert all(report[name]["moves"] for name in STUDIES), report
    # Both kinds of compilation are seen where they do happen, and one plan loads no moves.
    assert report["on demand"]["compiled"]
    assert {"_gains", "_precise_gains", "_fit", "_run"} & set(report["one plan"]) == {"_gains"}


@pytest.fixture
def prepared(monkeypatch):
    calls, prepare = [], ModelProblem.prepare
    monkeypatch.setattr(ModelProblem, "prepare", lambda *x: calls.append(x) or prepare(*x))
    return calls


def test_it_is_done_once_for_a_planner_and_its_copies(prepared):
    ip.plan_next_action(line_model(), X, draws=100, progressbar=False)
    study = planner(line_model(), X, draws=100)
    ip.simulate(study, steps=1, repeats=2)
    assert not prepared
    study.copy().run(lambda x: x, 2)
    study.run(lambda x: x, 2)
    assert len(prepared) == 1


def test_it_changes_no_result(prepared):
    def course():
        study = planner(line_model(0.3), X, draws=200, target="b")
        study.run(lambda x: 1 + x / 2, 4)
        return study.ask().scores, draws(study, "a"), study.log_evidence

    with on_demand():
        scores, values, evidence = course()
    assert not prepared
    ready = course()
    assert prepared
    pd.testing.assert_frame_equal(ready[0], scores, check_exact=True)
    np.testing.assert_array_equal(ready[1], values)
    assert ready[2] == evidence


def test_a_move_of_the_users_sees_no_imagined_run(prepared):
    seen = []
    planner(
        line_model(), X, draws=100, move=lambda points, **_: seen.append(points) or points
    ).ask()
    assert prepared and not seen
