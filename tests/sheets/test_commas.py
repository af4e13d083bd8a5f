"""A comma inside a number, in a row that still fits its header."""

import pytest

import pymc_infoplan as ip
from tests.helpers import planner
from tests.study.problems import fresh, two_outcomes_model

pytestmark = pytest.mark.filterwarnings("ignore:.*(surprising|disagree)")


def told(tmp_path, text, kind="line"):
    study, path = fresh(kind), tmp_path / "sheet.csv"
    path.write_text(text)
    study.tell(path)
    return study.history


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y,notes\n1,2,5\n", r"row 2, column 'y': '2,5' is ambiguous.*write 2\.5\."),
        ("x,y,Bemerkung\n1,-0,25\n2,1,5\n", r"(?s)'-0,25' is ambiguous.*'1,5' is ambiguous"),
        ("x,y,notes,by\n1,0.5,,Ann\n1,2,5\n", "row 3, column 'y'"),
        ("x,y,notes\n1,0.5,7\n1,0.7,\n1,2,5\n", "row 4, column 'y'"),
        ("x,y,notes\n1,1,234\n", r"write 1\.234 or 1234"),
        ("x,y,notes\n1,1,5E-3\n", "'1,5E-3' is ambiguous"),
        ("x,y,notes\n1,5,0.25\n", "column 'x': '1,5' is ambiguous"),
        ("y,x,notes\n2,5,0.25\n", "column 'y': '2,5' is ambiguous"),
    ],
)
def test_a_row_with_two_readings_is_refused(tmp_path, text, message):
    with pytest.raises(ip.FileError, match=message):
        told(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("x,y,notes\n1,2,cloudy\n", [2]),
        ("x,y,notes\n1,2.5,5\n", [2.5]),
        ('x,y,notes\n1,"2,5",5\n', [2.5]),
        ("x,y,heat\n0.5,0.25,21\n", [0.25]),
        ("x;y;notes\n1;2;5\n", [2]),
        ("x,y,heat\n1,2,21\n1,0.5,22\n", [2, 0.5]),
        ("x,y,heat\n1,2,21\n1,,22\n", [2]),
        ("x,y,heat number\n1,2,21\n", [2]),
        ("x,y,Plate\n1,2,21\n", [2]),
        ("heat,x,y\n21,1,2\n", [2]),
    ],
)
def test_a_row_with_one_reading_is_told(tmp_path, text, values):
    assert told(tmp_path, text)["y"].tolist() == values


def test_a_count_has_no_decimals_but_may_have_thousands(tmp_path):
    header = "x,measure,count,notes\n"
    assert told(tmp_path, header + "1,count,2,5\n", "measure")["count"].tolist() == [2]
    with pytest.raises(ip.FileError, match="1200"):
        told(tmp_path, header + "1,count,1,200\n", "measure")


def test_an_input_that_is_as_ordered_is_not_in_doubt(tmp_path):
    study, path = fresh("measure"), tmp_path / "sheet.csv"
    with pytest.raises(ip.FileError, match="'0,5' is ambiguous"):
        told(tmp_path, "measure,x,count,notes\ncount,0,5,2\n", "measure")
    study.commit(study.evaluate({"x": [1.0], "measure": ["count"]}))
    path.write_text(f"run_id,measure,x,count,notes\n{study.pending['run_id'][0]},count,1,2,5\n")
    study.tell(path)
    assert study.history[["x", "count"]].to_numpy().tolist() == [[1, 2]]


def test_a_whole_candidate_is_in_doubt_only_beside_a_fractional_one(tmp_path):
    study, path = (
        planner(two_outcomes_model(), {"x": [1.0, 1.5, 2.0]}, draws=50),
        tmp_path / "a.csv",
    )
    path.write_text("x,count,heat\n1,5,2\n")
    with pytest.raises(ip.FileError, match="'1,5' is ambiguous"):
        study.tell(path)
    path.write_text("x,count,heat\n2,5,2\n")
    study.tell(path)
    assert study.history[["x", "count"]].to_numpy().tolist() == [[2, 5]]
