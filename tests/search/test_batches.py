"""Whole designs against enumeration: targets, quotas, shared inputs and rules."""

import itertools

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_infoplan as ip
from tests.helpers import planner

PRIOR = np.array([1.0, 2.0, 0.5, 1.5, 0.7])
TARGETS = {None: [0, 1, 2, 3, 4], "beta[1]": [1], ("beta[1]", "beta[4]"): [1, 4]}
TABLE = ip.grid(group=["a", "b", "c"], x=[-1.0, 0.2, 1.0], heat=[0.3, 1.0])


def features(group, x, heat, one=1):
    return [one, x * heat, (group - 1) * x, heat * (group - 0.5), x * x * (1.3 - heat)]


@pytest.fixture(scope="module")
def model():
    with pm.Model(coords={"groups": ["a", "b", "c"]}) as model:
        beta, group = pm.Normal("beta", 0, PRIOR), pm.Data("group", np.zeros(0, int))
        number = pm.Data("number", np.arange(3.0), dims="groups")[group]
        terms = features(number, *(pm.Data(name, np.zeros(0)) for name in ("x", "heat")))
        pm.Normal("y", sum(beta[i] * x for i, x in enumerate(terms)), 0.5, observed=np.zeros(0))
    return model


@pytest.fixture(scope="module")
def studies(model):
    return {x: planner(model, TABLE, target=list(x) if type(x) is tuple else x) for x in TARGETS}


def rows_of(table):
    group = table["group"].map({"a": 0, "b": 1, "c": 2})
    return np.transpose(features(group, table["x"], table["heat"], np.ones(len(table))))


def covariance(rows):
    return np.linalg.inv(np.diag(PRIOR**-2) + rows.mT @ rows / 0.25)


def information(rows, target=None):
    index = TARGETS[target]
    after = covariance(rows)[..., index, :][..., index]
    return np.log(PRIOR[index]).sum() - np.linalg.slogdet(after)[1] / 2


def best(size, target, keep=lambda designs: slice(None), table=TABLE):
    designs = np.array(list(itertools.combinations_with_replacement(range(len(table)), size)))
    return information(rows_of(table)[designs[keep(designs)]], target).max()


def most_alike(name, designs):
    values = TABLE[name].to_numpy()[designs]
    return (values[:, :, None] == values[:, None]).sum(axis=2).max(axis=1)


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("per", [None, {"group": 2}, {"group": 2, "x": 2}], ids=str)
@pytest.mark.parametrize("shared", [None, ["heat"]], ids=str)
def test_a_batch_is_within_one_per_cent_of_the_best(studies, target, per, shared):
    def keep(designs):
        fits = [most_alike(name, designs) <= most for name, most in (per or {}).items()]
        return np.all([*fits, most_alike("heat", designs) >= (5 if shared else 0)], axis=0)

    plan = studies[target].ask(batch=5, per=per, shared=shared)
    assert keep(plan.actions.index.to_numpy()[None]).all()
    exact = information(rows_of(plan.actions), target)
    assert exact > 0.99 * best(5, target, keep)
    assert abs(plan.mi - exact) <= 3 * plan.se < 0.01
    sds = np.sqrt(np.diag(covariance(rows_of(plan.actions))))
    np.testing.assert_allclose(plan.expected_sd, sds[TARGETS[target]], rtol=1e-3)
    assert plan.expected_sd.index.tolist() == [f"beta[{i}]" for i in TARGETS[target]]


def test_particles_obey_the_same_rules(studies):
    plan = studies[None].ask(batch=3, per={"group": 1}, shared="heat", method="particles")
    assert plan.method == "particles"
    assert sorted(plan.actions["group"]) == ["a", "b", "c"]
    assert plan.actions["heat"].nunique() == 1
    assert plan.mi == pytest.approx(information(rows_of(plan.actions)), abs=4 * plan.se + 0.05)


def test_quotas_may_be_by_value_and_for_pairs(studies):
    per = {"group": {"a": 0, "b": 1}, ("x", "heat"): 1}
    runs = studies[None].ask(batch=6, per=per).actions
    assert runs["group"].value_counts().to_dict() == {"c": 5, "b": 1}
    assert not runs.duplicated(["x", "heat"]).any()


def test_crossed_quotas_leave_a_way_to_finish(model):
    table = pd.DataFrame({"group": ["a", "a", "b"], "x": [1.0, 0.1, 1.0], "heat": [1.0, 0.1, 0.1]})
    for method in ("gaussian", "particles"):
        plan = planner(model, table).ask(batch=2, per={"group": 1, "x": 1}, method=method)
        assert sorted(plan.actions.index) == [1, 2]


@pytest.mark.parametrize("method", ["gaussian", "particles"])
def test_functions_see_the_earlier_picks(studies, method):
    def cost(candidates, planner):
        return np.where(candidates["group"].isin(planner.pending["group"]), 1.0, 4.0)

    def allowed(candidates, planner):
        return ~candidates["x"].isin(planner.pending["x"])

    study = studies[None]
    plan = study.ask(batch=3, cost=cost, allowed=allowed, method=method)
    assert plan.actions["x"].nunique() == 3
    assert plan.cost == 3 + 3 * plan.actions["group"].nunique() == 6
    assert study.pending.empty
    with pytest.raises(ip.NoActionLeft, match="After 3 picks"):
        study.ask(batch=4, allowed=allowed, method=method)


@pytest.mark.parametrize("name", ["x", "heat"])
def test_a_rule_that_only_goes_up_costs_nothing(studies, name):
    def upwards(candidates, planner):
        return candidates[name] >= max(planner.pending[name], default=-1)

    plan = studies[None].ask(batch=6, allowed=upwards)
    assert plan.actions[name].is_monotonic_increasing
    assert information(rows_of(plan.actions)) > 0.99 * best(6, None)


def test_a_running_total_is_no_dead_end(studies):
    def within(candidates, planner):
        return candidates["heat"] + planner.pending["heat"].sum() <= 2.3

    plan = studies[None].ask(batch=5, allowed=within)
    most = best(5, None, lambda designs: TABLE["heat"].to_numpy()[designs].sum(axis=1) <= 2.3)
    assert plan.actions["heat"].sum() <= 2.3
    assert information(rows_of(plan.actions)) > 0.95 * most


def test_quotas_are_read_as_they_were_meant(studies):
    plan = studies[None].ask(batch=12 / 3, per={"heat": {3 * 0.1: 8 / 2, 1: 0}})
    assert plan.actions["heat"].tolist() == [0.3] * 4


def test_a_batch_adds_to_the_pending_runs(model):
    study = planner(model, TABLE)
    first = study.evaluate(TABLE[:8])
    study.commit(first)
    plan, before = study.ask(batch=2), rows_of(TABLE[:8])
    pairs = itertools.combinations_with_replacement(rows_of(TABLE), 2)
    top = max(information(np.r_[before, pair]) for pair in pairs) - information(before)
    assert plan.mi == pytest.approx(top, rel=0.01)
    sds = np.sqrt(np.diag(covariance(np.r_[before, rows_of(plan.actions)])))
    np.testing.assert_allclose(plan.expected_sd, sds, rtol=1e-3)


def test_a_box_shares_a_continuous_input(model):
    box = ip.Box(group=["a", "b", "c"], x=(-1, 1), heat=(0.3, 1))
    plan = planner(model, box, target="beta[1]").ask(batch=3, per={"group": 1}, shared="heat")
    assert sorted(plan.actions["group"]) == ["a", "b", "c"]
    assert plan.actions["heat"].nunique() == 1
    grid = itertools.product(itertools.product(np.linspace(-1, 1, 9), repeat=3), [0.3, 0.6, 1])
    rows = np.array([features(np.arange(3), np.array(x), heat, np.ones(3)) for x, heat in grid])
    assert (
        information(rows_of(plan.actions), "beta[1]") > 0.99 * information(rows.mT, "beta[1]").max()
    )


def test_a_long_table_gives_as_good_a_design_as_its_best_rows(model):
    table = ip.grid(group=["a", "b", "c"], x=np.linspace(-1, 1, 101), heat=np.linspace(0.3, 1, 15))
    assert planner(model, table).ask(batch=5).mi > 0.99 * best(5, None)


def test_an_evaluated_design_is_a_plan_like_any_other(model, tmp_path):
    study = planner(model, TABLE, cost=lambda candidates, planner: 1 + candidates["heat"])
    design = pd.DataFrame({"group": ["c", "a", "a"], "x": [0.5, -2, -2], "heat": [1, 0.5, 0.5]})
    plan = study.evaluate(design)
    assert plan.mi == pytest.approx(information(rows_of(design)), abs=3 * plan.se)
    assert plan.cost == 5
    assert study.evaluate(plan).mi == plan.mi
    study.commit(plan)
    plan.to_csv(tmp_path / "sheet.csv")
    pd.read_csv(tmp_path / "sheet.csv").assign(y=[1, 0, 0.2]).to_csv(
        tmp_path / "back.csv", index=False
    )
    study.tell(tmp_path / "back.csv")
    assert study.pending.empty
    assert study.history["x"].tolist() == [0.5, -2, -2]
    assert study.spent == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 7, "per": {"group": 2}}, "at most 2 for each group, which leaves 6"),
        ({"batch": 3, "per": {"group": 2}, "shared": "group"}, "share one 'group'"),
        ({"per": {"compound": 2}}, "per names 'compound', which is no input"),
        ({"shared": ["temperature"]}, "shared names 'temperature'"),
        ({"per": {"group": 0}}, r"per\['group'\]"),
        ({"per": {"group": {"d": 1}}}, "limit for 'd'"),
        ({"per": 3}, "per must map"),
        ({"method": "laplace"}, "method must be"),
        ({"actions": ip.Box(group=["a"], x=(0, 1), heat=(0, 1)), "per": {"x": 1}}, "continuous"),
    ],
)
def test_rules_that_cannot_hold_are_refused(studies, options, message):
    with pytest.raises(ip.InfoplanError, match=message):
        studies[None].ask(**options)


@pytest.mark.parametrize(
    ("design", "message"),
    [
        (ip.Box(group=["a"], x=(0, 1), heat=(0, 1)), "expected a table"),
        (TABLE.assign(x=np.nan), "nan"),
        (TABLE.drop(columns="heat"), "heat"),
        (TABLE[:0], "no "),
    ],
)
def test_bad_designs_are_refused(studies, design, message):
    with pytest.raises(ip.InfoplanError, match=message):
        studies[None].evaluate(design)
