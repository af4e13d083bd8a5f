"""A category of a Bambi response is recorded as the code that Bambi gave it."""

import functools

import numpy as np
import pandas as pd
import pytest

import pymc_infoplan as ip
from pymc_infoplan.planner import study_of
from pymc_infoplan.study.changes.tell import checked_run
from tests.helpers import rough_planner

bmb = pytest.importorskip("bambi")
pytestmark = pytest.mark.filterwarnings("ignore::pymc_infoplan.InfoplanWarning")  # rough particles

N = 18
DATA = pd.DataFrame(
    {
        "x": np.linspace(-1, 1, N),
        "boxed": pd.Series(np.resize([True, False], N), dtype=object),
        "truth": np.resize([True, False], N),
        "answer": np.resize(["yes", "no"], N),
        "result": np.resize(["passed", "failed", "pending"], N),
        "kids": np.resize(["1", "2", "3+"], N),
        "bit": pd.Categorical(np.resize([0, 1], N)),
        "sex": np.resize([1, 2], N),
        "grade": pd.Categorical(np.resize([0.5, 1, 2], N), ordered=True),
        "stars": pd.Categorical(np.resize([1, 2, 5], N)),
    }
)
RESPONSES = {
    "boxed": ("bernoulli", "boxed"),
    "truth": ("bernoulli", "truth"),
    "answer": ("bernoulli", "answer"),
    "answer['yes']": ("bernoulli", "answer"),
    "T(answer, 'yes')": ("bernoulli", "answer"),
    "result['passed']": ("bernoulli", "result"),
    "B(answer, 'yes')": ("bernoulli", "answer"),
    "I(answer == 'no')": ("bernoulli", "answer"),
    "B(sex, 1)": ("bernoulli", "sex"),
    "bit": ("bernoulli", "bit"),
    "kids": ("categorical", "kids"),
    "result": ("categorical", "result"),
    "grade": ("cumulative", "grade"),
    "stars": ("categorical", "stars"),
}


def model_of(response):
    return bmb.Model(f"{response} ~ x", DATA.copy(), RESPONSES[response][0])


@functools.cache
def study_for(response):
    return rough_planner(model_of(response), {"x": [0.0, 1.0]})


def recorded(response, outcome):
    run = checked_run(study_of(study_for(response)).problem.schema, {"x": 0.0}, outcome, None)
    [code] = run.outcome.values()
    return code


@pytest.mark.parametrize("response", RESPONSES)
def test_each_label_gets_the_code_that_bambi_gave_its_rows(response):
    column = RESPONSES[response][1]
    codes = DATA.stars if response == "stars" else model_of(response).response_term.data
    for label, code in zip(DATA[column].tolist()[:3], codes, strict=False):
        assert recorded(response, str(label)) == code
        assert recorded(response, {column: str(label)}) == code
        if isinstance(label, bool):
            assert recorded(response, label) == recorded(response, np.array([label])) == code


@pytest.mark.parametrize(
    ("response", "number", "code"),
    [
        ("answer", 1, 1),
        ("answer['yes']", True, 1),
        ("truth", 1, 1),
        ("kids", 0, 0),
        ("grade", 0.5, 0),
        ("grade", 2, 2),
        ("B(sex, 1)", 2, 0),
        ("stars", 2, 2),
    ],
)
def test_a_number_with_one_meaning_is_taken(response, number, code):
    assert recorded(response, number) == code


@pytest.mark.parametrize(
    ("response", "told", "message"),
    [
        ("boxed", 1, "the label 'True' or the code of 'False'"),
        ("boxed", 0.0, "the label 'False' or the code of 'True'"),
        ("kids", 1, "the label '1' or the code of '2'"),
        ("kids", np.array(2), "the label '2' or the code of '3\\+'"),
        ("bit", 1, "the label '1' or the code of '0'"),
        ("bit", True, "expected one of"),
        ("answer", True, "expected one of 'yes', 'no'"),
        ("answer", "maybe", "expected one of"),
        ("stars", 0, "expected one of '1', '2', '5'"),
    ],
)
def test_what_could_mean_two_categories_or_none_is_refused(response, told, message):
    with pytest.raises(ip.OutcomeError, match=message):
        recorded(response, told)


@pytest.mark.parametrize(
    ("response", "labels", "codes"),
    [("boxed", [True, False], [0, 1]), ("kids", ["2", "3+"], [1, 2])],
)
def test_a_history_holds_codes_and_is_told_back_as_the_same_runs(response, labels, codes, tmp_path):
    study = study_for(response).copy()
    study.tell(pd.DataFrame({"x": [0.0, 1.0], response: labels}))
    assert study.history[response].tolist() == codes
    study.save(tmp_path / "study.nc")
    resumed = ip.Planner.load(tmp_path / "study.nc", model_of(response), sampler=None)
    other = study_for(response).copy()
    other.tell(resumed.history)
    other.tell(other.undo())
    pd.testing.assert_frame_equal(other.history, study.history)
    with pytest.raises(ip.OutcomeError, match="could be the label"):
        other.tell(other.ask().actions.assign(**{response: 1}))


def test_an_action_of_several_rows_takes_a_label_for_each():
    schema = study_of(rough_planner(model_of("boxed"), {"x": [[0.0, 1.0]]})).problem.schema
    run = checked_run(schema, {"x": [0.0, 1.0]}, np.array([True, False]), None)
    assert run.outcome["boxed"].tolist() == [0, 1]


def test_an_outcome_that_no_row_has_had_can_be_told():
    model = bmb.Model("hit ~ x", DATA.assign(hit=0), "bernoulli")
    schema = study_of(rough_planner(model, {"x": [0.0]})).problem.schema
    assert [checked_run(schema, {"x": 0}, x, None).outcome["hit"] for x in (1, True)] == [1, 1]


def test_a_table_may_name_the_response_by_its_column():
    study = study_for("B(answer, 'yes')").copy()
    study.tell(DATA.iloc[:2])
    assert study.history["B(answer, 'yes')"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("response", "cells", "codes"),
    [
        ("boxed", ["TRUE", "false"], [0, 1]),
        ("kids", ["'2", '"""1"""', "3+", "0"], [1, 0, 2, 0]),
        ("result", ["failed", "pending", " Passed"], [0, 2, 1]),
    ],
)
def test_a_sheet_takes_labels(response, cells, codes, tmp_path):
    study = study_for(response).copy()
    (tmp_path / "runs.csv").write_text(f"x,{response}\n" + "".join(f"0,{x}\n" for x in cells))
    study.tell(tmp_path / "runs.csv")
    assert study.history[response].tolist() == codes


def test_a_sheet_refuses_a_bare_number_with_two_meanings(tmp_path):
    (tmp_path / "runs.csv").write_text("x,kids\n0,2\n")
    with pytest.raises(ip.InfoplanError, match=r"row 2.*could be the label '2'"):
        study_for("kids").copy().tell(tmp_path / "runs.csv")


def test_a_rehearsal_tells_its_simulated_codes():
    truth = {"Intercept_centered": 30.0, "x": 0.0}  # always code 1, which is False
    options = {"steps": 2, "repeats": 2, "random_seed": 1}
    result = ip.simulate(study_for("boxed"), truth=truth, **options)
    assert (result.histories["boxed"] == 1).all()


def test_rivals_must_code_their_categories_alike():
    rivals = ip.compare_models({x: model_of(x) for x in ("answer", "answer['yes']")}, [0.5, 0.5])
    with pytest.raises(ip.ModelError, match="different codes"):
        rough_planner(rivals, {"x": [0.0]})
