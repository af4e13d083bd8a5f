"""Labelled values are never read by position against their labels."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pymc_infoplan as ip
from tests.helpers import draws, line_model, planner

KINDS = [pd.Series, lambda values: xr.DataArray(pd.Series(values))]


@pytest.fixture(scope="module")
def line():
    return planner(line_model(), pd.DataFrame({"x": [-1.0, 0.0, 2.0]}, index=list("abc")))


def channels(order=("u", "v")):
    with pm.Model(coords={"channel": list(order)}) as model:
        gain = pm.Data("gain", np.ones(2), dims="channel")
        pm.Normal("y", gain * pm.Normal("level", 0, 5, dims="channel"), 0.1, dims="channel")
    return model


@pytest.fixture(scope="module")
def vector():
    return planner(channels(), {"gain": [[1.0, 1.0], [1.0, 0.0]]}, outcomes="y")


@pytest.mark.parametrize("kind", [*KINDS, lambda values: pd.DataFrame({"y": values})])
def test_a_batch_is_matched_by_run_id(line, kind):
    study = line.copy()
    plan = study.ask(batch=2)
    results = dict(zip(plan.actions["run_id"][::-1], plan.actions["x"][::-1], strict=True))
    study.tell(plan, kind(results))
    assert study.history["y"].tolist() == study.history["x"].tolist() == [2.0, -1.0]


def test_a_batch_in_doubtful_order_is_refused(line):
    study = line.copy()
    plan = study.ask(batch=2)
    mistyped = pd.Series([1.0, 2.0], index=[plan.actions["run_id"].iloc[1], "run-typo"])
    for outcomes in (plan.actions["x"].sort_values(), mistyped):
        with pytest.raises(ip.InfoplanError, match="Label them by run id"):
            study.tell(plan, outcomes)
    assert study.history.empty
    study.tell(plan, plan.actions["x"])
    assert study.history["y"].tolist() == [2.0, -1.0]


@pytest.mark.parametrize("kind", KINDS)
def test_costs_are_matched_by_label(line, kind):
    assert line.ask(cost=kind({"c": 100.0, "b": 1.0, "a": 1.0})).label == "a"
    with pytest.raises(ip.InfoplanError, match="cost is labelled 'c', 'b', 'A'"):
        line.ask(cost=kind({"c": 100.0, "b": 1.0, "A": 1.0}))


def test_a_column_of_a_filtered_table_is_in_order(line):
    cost = pd.Series([1.0, 1.0, 100.0], index=[2, 5, 7])
    assert line.ask({"x": [-1.0, 0.0, 2.0]}, cost=cost).action == {"x": -1.0}


def test_columns_of_actions_are_matched_with_each_other():
    with pm.Model() as model:
        pm.Normal("b")
    actions = {"x": pd.Series({"u": 1.0, "v": 2.0}), "noise": pd.Series({"v": 1.0, "u": 10.0})}
    study = planner(
        model, actions, likelihood=lambda m, x, noise: pm.Normal.dist(m["b"] * x, noise)
    )
    assert study.ask().action == {"x": 2.0, "noise": 1.0}


def test_a_prior_over_models_is_matched_by_name():
    models = {"a": line_model(), "b": line_model(2.0)}
    rivals = ip.compare_models(models, prior=pd.Series({"b": 0.9, "a": 0.1}))
    found = planner(rivals, {"x": [0.0]}, draws=50).model_probabilities
    assert found.to_dict() == pytest.approx({"a": 0.1, "b": 0.9})


def test_rivals_must_order_their_labels_alike():
    rivals = ip.compare_models({"a": channels(), "b": channels(("v", "u"))})
    with pytest.raises(ip.InfoplanError, match="'b' has the labels of 'channel' in the order"):
        planner(rivals, {"gain": [[1.0, 1.0]]}, outcomes="y", draws=50)


@pytest.mark.parametrize("kind", KINDS)
def test_a_vector_must_follow_the_coords(vector, kind):
    study, swapped = vector.copy(), kind({"v": 3.0, "u": -3.0})
    for what, attempt in {
        "outcome 'y'": lambda: study.tell({"gain": [1, 1]}, swapped),
        "action 'gain'": lambda: study.tell({"gain": swapped}, [1, 1]),
        "true 'level'": lambda: ip.simulate(study, steps=1, repeats=2, truth={"level": swapped}),
    }.items():
        with pytest.raises(ip.InfoplanError, match=f"{what} is labelled 'v', 'u'.*'channel'"):
            attempt()
    study.tell({"gain": pd.Series([1, 1])}, kind({"u": -3.0, "v": 3.0}))
    assert draws(study, "level").mean(axis=0) == pytest.approx([-3, 3], abs=0.02)


@pytest.mark.parametrize(
    "actions",
    [
        lambda table: {"gain": table},
        lambda table: {"gain": [table.iloc[0]]},
        lambda table: ip.grid(gain=table),
        lambda table: ip.Box(gain=table),
        lambda table: ip.Box(gain=(table.iloc[0], table.iloc[0])),
    ],
)
def test_candidate_vectors_must_follow_the_coords(vector, actions):
    table = pd.DataFrame({"v": [0.0], "u": [1.0]})
    with pytest.raises(ip.InfoplanError, match="'gain' is labelled 'v', 'u'"):
        vector.ask(actions(table))
    assert vector.ask(actions(table[["u", "v"]])).action["gain"].tolist() == [1.0, 0.0]


def test_bounds_must_be_in_one_order():
    with pytest.raises(ip.InfoplanError, match="'gain' is labelled 'u', 'v', and another 'v', 'u'"):
        ip.Box(gain=(pd.Series({"u": 0, "v": 0}), pd.Series({"v": 1, "u": 9})))


def test_a_grid_of_labelled_arrays_holds_their_values():
    arrays = xr.DataArray(np.arange(8.0).reshape(2, 2, 2), [[0, 1], ["u", "v"], ["a", "b"]])
    table = ip.grid(n=[1, 2], matrix=arrays)
    assert [cell.loc["v", "a"].item() for cell in table["matrix"]] == [2, 6, 2, 6]


def test_a_transposed_batch_is_refused(vector):
    study = vector.copy()
    study.tell({"gain": [1, 1]}, [1.05, 3.05])
    plan = study.ask(batch=2)
    outcomes = xr.DataArray([[1.0, 1.1], [3.0, 3.1]], {"channel": ["u", "v"]}, ["channel", "run"])
    with pytest.raises(ip.InfoplanError, match="'channel'; expected the plan's runs"):
        study.tell(plan, outcomes)
    study.tell(plan, outcomes.T)
    assert draws(study, "level").mean(axis=0) == pytest.approx([1.05, 3.05], abs=0.02)


def test_a_rehearsed_design_must_follow_the_coords(vector):
    design = ip.grid(gain=pd.DataFrame({"v": [0.0], "u": [1.0]}))
    for policy in (design, lambda planner, rng: design):
        with pytest.raises(ip.InfoplanError, match="'gain' is labelled 'v', 'u'"):
            ip.simulate(vector, steps=1, repeats=2, policies={"mine": policy})


TABLE = pd.DataFrame(
    {"x": [9.0, 1.0, 3.0, 2.0], "price": [2.0, 5.0, 7.0, 3.0], "safe": [False, True, True, True]}
)
TABLES = {
    "sorted": TABLE.sort_values("x"),
    "filtered": TABLE.set_axis([8, 3, 6, 1]),
    "named": TABLE.set_axis(list("dbca")),
    "dated": TABLE.set_axis(pd.date_range("2020-01-01", periods=4)[[2, 0, 3, 1]]),
    "nested": TABLE.set_axis(pd.MultiIndex.from_product([["v", "u"], [1, 0]])),
}
FORMS = {
    "frame": lambda table: table[["x"]],
    "mapping": lambda table: {"x": table["x"]},
    "grid": lambda table: ip.grid(x=table["x"]),
    "function": lambda table: lambda planner: {"x": table["x"]},
}


def priced_line(actions, **rules):
    return planner(line_model(), actions, draws=100, **rules)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_rules_follow_the_labels_of_the_candidates(line, table, form):
    for order in (table, table.iloc[::-1], table.sort_index()):
        for cost in (order["price"], lambda rows, _, order=order: order["price"].loc[rows.index]):
            plan = line.ask(form(table), cost=cost, allowed=order["safe"])
            assert (plan.action, plan.cost) == ({"x": 2.0}, 3)
            assert table.loc[plan.label, "x"] == 2
            assert plan.scores.index.equals(table.index)


def test_repeated_labels_go_by_position_or_are_refused(line):
    table = TABLE.set_axis([0, 1, 0, 1])
    plan = line.ask({"x": table["x"]}, cost=table["price"], allowed=table["safe"])
    assert (plan.action, plan.cost) == ({"x": 2.0}, 3)
    with pytest.raises(ip.InfoplanError, match="cannot be matched one to one"):
        line.ask({"x": table["x"]}, cost=table["price"].iloc[::-1])


def test_columns_of_two_selections_are_refused(line):
    with pytest.raises(ip.InfoplanError, match="cost is labelled 2, 3, which cannot be matched"):
        line.ask({"x": TABLE["x"][[1, 2]]}, cost=TABLE["price"][[2, 3]])


def test_the_index_of_a_sorted_table_may_be_the_action(line):
    table = TABLE.sort_values("x")
    assert line.ask({"x": table.index}, allowed=table["x"] == 3).action == {"x": 2}


def test_costs_may_be_labelled_by_the_values_of_a_column(line):
    plan = line.ask({"x": [0.5, 1.5, 2.5]}, cost=pd.Series({2.5: 90.0, 1.5: 80.0, 0.5: 1.0}))
    assert (plan.action, plan.cost) == ({"x": 0.5}, 1)


def test_a_function_may_return_a_series_that_counts_from_zero(line):
    for cost in (lambda rows, _: rows.merge(TABLE)["price"], lambda rows, _: TABLE["price"]):
        plan = line.ask(TABLES["sorted"][["x"]], cost=cost)
        np.testing.assert_allclose(plan.scores["mi"] / plan.scores["utility"], [5, 3, 7, 2])


def test_rows_of_vectors_are_matched_with_the_other_columns():
    with pm.Model() as model:
        pm.Normal("b", shape=2)
    vectors = pd.DataFrame([[1.0, 0.0], [0.0, 2.0]], index=["u", "v"])
    actions = {"noise": pd.Series({"v": 1.0, "u": 10.0}), "x": vectors}
    plan = planner(
        model, actions, likelihood=lambda m, x, noise: pm.Normal.dist(m["b"] @ x, noise), draws=100
    ).ask()
    assert (plan.label, plan.action["x"].tolist(), plan.action["noise"]) == ("v", [0, 2], 1)


@pytest.mark.parametrize("form", ["mapping", "function"])
@pytest.mark.parametrize("name", ["sorted", "named"])
def test_a_told_candidate_costs_what_its_label_says(name, form, tmp_path):
    table = TABLES[name]
    study = priced_line(FORMS[form](table), cost=lambda rows, _: table["price"].loc[rows.index])
    study.tell({"x": 3.0}, 0.5)
    study.tell(pd.DataFrame({"x": [2.0, 1.0], "y": [0.1, 0.2]}))
    assert study.spent == 7 + 3 + 5
    sheet = tmp_path / "sheet.csv"
    study.ask(allowed=table["x"] == 9).to_csv(sheet)
    pd.read_csv(sheet).assign(y=1.0).to_csv(sheet, index=False)
    study.tell(sheet)
    assert study.spent == 7 + 3 + 5 + 2


def test_an_action_off_the_list_borrows_no_label():
    study = priced_line({"x": TABLE["x"]}, cost=lambda rows, _: TABLE["price"][rows.index])
    with pytest.warns(ip.InfoplanWarning, match="x=4 is not among the candidates"):
        study.tell({"x": 4.0}, 0.5)
    assert len(study.history) == 1 and np.isnan(study.spent)
    study = priced_line({"x": TABLE["x"]}, cost=lambda rows, _: 2 * rows["x"])
    study.tell({"x": 4.0}, 0.5)
    assert study.spent == 8


def test_equal_candidates_are_used_up_by_label():
    table = pd.DataFrame({"x": 1.0, "price": [1, 9, 2, 4]}, index=list("abcd"))
    study = priced_line(table[["x"]], cost=table["price"], allowed=table.index != "a", repeat=False)
    study.tell({"x": 1.0}, 0.5)
    assert study.spent == 2
    plan = study.ask(allowed=table.index == "b")
    study.commit(plan)
    assert (plan.label, study.ask().label) == ("b", "d")
    study.tell({"x": 1.0}, 0.5)
    assert study.spent == 2 + 9 + 4


def test_some_rows_keep_their_labels():
    with pm.Model(coords={"site": [10, 20, 30]}) as model:
        pm.Normal("y", pm.Normal("level", dims="site"), 1, dims="site")
    price = pd.Series({10: 5.0, 20: 1.0, 30: 3.0})
    study = planner(model, ip.Rows("y"), cost=lambda rows, _: price[rows.index], draws=100)
    assert study.ask({"row": [10, 30]}).label == 30
    study.tell({"row": 30}, 0.5)
    assert study.spent == 3


@pytest.mark.parametrize("kind", KINDS)
def test_labels_are_saved_with_the_study(kind, tmp_path):
    table = TABLES["named"]
    rules = {"cost": kind(table["price"].sort_index()), "allowed": kind(table["safe"][::-1])}
    priced_line({"x": table["x"]}, **rules).save(tmp_path / "study.nc")
    study = ip.Planner.load(tmp_path / "study.nc", line_model())
    assert (study.ask().label, study.ask().cost) == ("a", 3)
    study.tell({"x": 3.0}, 0.5)
    assert study.spent == 7


def test_a_run_is_told_after_the_candidates_have_run_out():
    days = [{"x": [1.0, 2.0]}]
    study = priced_line(lambda planner: days[len(planner.history)], cost=lambda rows, _: rows["x"])
    study.tell({"x": 2.0}, 0.5)
    study.tell({"x": 3.0}, 0.5)
    assert study.spent == 5
