"""The candidates that a planner gains with new levels."""

import numpy as np
import pandas as pd
import pytest

import pymc_infoplan as ip
from pymc_infoplan.space.constraints import Constraints
from pymc_infoplan.space.levels import table_with
from pymc_infoplan.space.tables import read_table
from tests.helpers import planner
from tests.study.problems import plates_model


def with_new(actions, **rules):
    table, constraints = table_with(read_table(actions), Constraints(**rules), "g", ["new"])
    return table.frame(), constraints


def test_a_new_level_has_the_replicates_costs_and_mask_of_the_others():
    actions = ip.grid(x=[1.0, 1.0, 2.0], g=["a", "b"])
    cost = pd.Series([3, 3, 3, 3, 5, 5]).iloc[::-1]
    table, rules = with_new(actions, cost=cost, allowed=actions["x"] < 2)
    assert table.loc[6:].to_dict("list") == {"x": [1, 1, 2], "g": ["new"] * 3}
    assert rules.cost.tolist() == [3, 3, 3, 3, 5, 5, 3, 3, 5]
    assert rules.allowed.tolist()[6:] == [True, True, False]


@pytest.mark.parametrize(
    ("actions", "cost", "gained"),
    [
        ({"g": list("aabb"), "x": [1, 2, 2, 3]}, None, [2]),
        ({"g": list("ab"), "x": [70, 80]}, None, []),
        ({"g": list("aabb"), "x": [1, 2, 1, 2]}, [1, 1, 1, 9], [1]),
        ({"g": [list("ab"), list("ba")], "x": [1, 1]}, None, []),
    ],
)
def test_nothing_is_made_up_where_the_old_levels_differ(actions, cost, gained):
    with pytest.warns(ip.InfoplanWarning, match=f"'new' gained only the {len(gained)} that"):
        table, _ = with_new(actions, cost=cost)
    assert table["x"].tolist() == actions["x"] + gained


def test_a_schedule_for_one_level_is_copied_whole():
    table, _ = with_new({"g": [["a", "a"], ["b", "b"]], "x": [[1, 6], [1, 6]]})
    assert [x.tolist() for x in table.loc[2]] == [["new", "new"], [1, 6]]


@pytest.mark.parametrize(
    ("index", "label"),
    [
        ([10, 4], 11),
        (["a", "b"], "new"),
        (["A1", "A2"], "A1 (new)"),
        (pd.MultiIndex.from_tuples([("a", 7), ("b", 7)]), ("new", 7)),
    ],
)
def test_new_candidates_have_labels_of_their_own(index, label):
    table, _ = with_new(pd.DataFrame({"g": ["a", "b"]}, index=index))
    assert table.index.tolist() == [*index, label]


@pytest.mark.parametrize(
    ("actions", "expected"),
    [
        ({"plate": [0, 1], "x": 1.0}, {0, 1, 2}),
        (ip.Box(plate=["P2"], x=(0, 1)), {"P2", "P3"}),
        (lambda study: {"plate": ["P1"], "x": 1.0}, {"P1"}),
    ],
)
def test_each_kind_of_actions_is_resumed_as_it_became(actions, expected, tmp_path):
    study = planner(plates_model(), actions, draws=100, path=tmp_path / "study.nc")
    study.add_levels(plate=["P3"])
    functions = {"actions": actions} if callable(actions) else {}
    resumed = ip.Planner.load(tmp_path / "study.nc", plates_model(), **functions)
    one, other = study.ask(), resumed.ask()
    assert set(one.candidates["plate"]) == expected
    np.testing.assert_array_equal(one.scores, other.scores)
