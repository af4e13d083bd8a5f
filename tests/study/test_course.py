"""Carried and ordered inputs, through every change that a study can undergo."""

import itertools
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_infoplan as ip
from tests.helpers import line_model, planner, table_mi


def moved(action, outcome):
    return action["at"] + action["step"]


@pytest.fixture(scope="module")
def track():
    with pm.Model() as model:
        at, step = pm.Data("at", np.zeros(0)), pm.Data("step", np.zeros(0))
        pm.Normal("y", pm.Normal("a") + pm.Normal("b") * (at + step), observed=np.zeros(0))
    return model


WALK = {"step": [-1.0, 0.5], "at": ip.Carry(0.7, moved)}


@pytest.fixture(scope="module")
def _walker(track):
    return planner(track, WALK, horizon=4)


@pytest.fixture
def walker(_walker):
    return _walker.copy()


@pytest.fixture(scope="module")
def plant():
    with pm.Model() as model:
        state, u = pm.Data("state", np.zeros((0, 2))), pm.Data("u", np.zeros(0))
        rate = 0.9 * state[:, 1] - pm.Normal("k", 1, 0.1) * state[:, 0] + u
        mean = pt.stack([state[:, 0] + 0.5 * rate, rate], axis=1)
        pm.Normal("next", mean, 0.3, observed=np.zeros((0, 2)))
    return model


@pytest.fixture(scope="module")
def _machine(plant):
    return planner(plant, ip.Box(u=(-1, 1), state=ip.Carry(np.zeros(2), "next")), horizon=6)


@pytest.fixture
def machine(_machine):
    return _machine.copy()


@pytest.fixture(scope="module")
def _clock():
    return planner(line_model(), {"x": [1.0, 2.0, 3.0, 4.0]}, ordered="x", horizon=2)


@pytest.fixture
def clock(_clock):
    return _clock.copy()


def walk_information(steps):
    rows = np.c_[np.ones(len(steps)), 0.7 + np.cumsum(steps)]
    return np.linalg.slogdet(np.eye(2) + rows.T @ rows)[1] / 2


def test_a_walk_is_the_best_one(walker):
    ahead = walker.ask().ahead
    best = max(map(walk_information, itertools.product(WALK["step"], repeat=4)))
    assert walk_information(ahead["step"]) == pytest.approx(best)
    assert ahead["mi"].iloc[-1] == pytest.approx(best, abs=0.01)
    np.testing.assert_allclose(ahead["at"], 0.7 + np.cumsum([0, *ahead["step"][:-1]]))


def test_a_machine_is_driven_as_well_as_by_any_extreme_forces(machine):
    def information(forces):
        position = rate = total = 0.0
        for force in forces:
            total += 1.25 * position**2 / 0.3**2
            rate = 0.9 * rate - position + force
            position += 0.5 * rate
        return np.log1p(0.01 * total) / 2

    plan, best = machine.ask(), max(map(information, itertools.product([-1, 1], repeat=6)))
    assert information(plan.ahead["u"]) > 0.98 * best
    assert plan.mi < 0.001 and plan.ahead["mi"].iloc[-1] == pytest.approx(best, rel=0.15)
    assert plan.action["state"].tolist() == [0, 0] and plan.label in plan.scores.index
    assert not ip.stop.information(0.01)(machine, plan)


def test_undo_restores_the_state_and_retract_leaves_it(machine):
    machine.tell({"u": 1.0}, [0.5, 1.0], run_id="first")
    machine.tell({"u": 1.0}, [1.2, 1.4], run_id="second")
    assert np.stack(machine.history["state"]).tolist() == [[0, 0], [0.5, 1]]
    other = machine.copy()
    other.undo()
    assert other.ask().action["state"].tolist() == [0.5, 1]
    machine.retract("second")
    assert machine.carried["state"].tolist() == [1.2, 1.4]
    machine.tell({"u": 0.0}, [1.2, 0.1])
    machine.undo()
    assert machine.carried["state"].tolist() == [1.2, 1.4]


def test_a_correction_takes_the_place_of_the_retracted_run(walker):
    walker.tell(pd.DataFrame({"step": [0.5, 0.5, 0.5], "y": 0.1}))
    assert walker.history["at"].tolist() == [0.7, 1.2, 1.7]
    row = walker.retract(walker.history["run_id"][0])
    walker.tell(row.drop(columns="run_id").assign(y=0.3))
    assert walker.carried == {"at": pytest.approx(2.2)}


def test_a_run_that_could_come_next_is_no_correction(walker):
    for step in (0.5, 0.5, -1.0):
        walker.tell({"step": step}, 0.1)
    walker.retract(walker.history["run_id"][0])
    walker.tell(walker.ask({"step": [0.5]}), 0.1)
    assert walker.carried == {"at": pytest.approx(1.2)}
    walker.retract(run_id := walker.history["run_id"].iloc[-1])
    with pytest.warns(ip.InfoplanWarning, match=f"counts as a new run.*{run_id}"):
        walker.copy().tell({"step": 0.5}, 0.2)
    walker.tell({"step": 0.5}, 0.2, run_id=run_id)
    assert walker.carried == {"at": pytest.approx(1.2)}


def test_a_departure_from_the_plan_reaches_the_later_states(walker):
    stale = walker.ask()
    walker.commit(walker.evaluate({"step": [0.5, 0.5, 0.5]}))
    first, second, _ = walker.pending["run_id"]
    other = walker.copy()
    walker.tell({"step": 0.1}, 0.0, run_id=first)
    assert [*walker.pending["at"], walker.carried["at"]] == pytest.approx([0.8, 1.3, 1.8])
    other.tell({"step": 0.5}, 0.0, run_id=second)
    with pytest.warns(ip.InfoplanWarning, match=f"{second}.* no longer follows"):
        other.tell({"step": 0.1}, 0.0, run_id=first)
    with pytest.raises(ip.ActionError, match="moved on"):
        walker.tell(stale, 0.0)


def test_a_state_that_only_noise_moves():
    with pm.Model() as model:
        x = pm.Data("x", np.zeros(0))
        mean = pm.Normal("rho", 0, 0.5) * x + pm.Data("u", np.zeros(0))
        pm.Normal("y", mean, observed=np.zeros(0))
    ahead = planner(model, {"u": [0.0], "x": ip.Carry(0.0, "y")}, horizon=4).ask().ahead
    rng, x, squares = np.random.default_rng(0), 0, 0
    rho = rng.normal(0, 0.5, 50_000)
    for _ in range(3):
        x = rng.normal(rho * x)
        squares = squares + x**2
    exact, (mi, se) = np.log1p(squares / 4).mean() / 2, ahead[["mi", "se"]].iloc[-1]
    assert abs(mi - exact) < 2.5 * se < exact


def test_another_state_can_be_told_and_asked_for(walker):
    assert walker.ask(carried={"at": 5.0}).ahead["at"].tolist() == [5, 5.5, 6, 6.5]
    walker.tell({"step": 0.5, "at": -3.0}, 0.0)
    assert walker.carried == {"at": -2.5}
    assert walker.ask({"step": [2.0]}).ahead["at"].tolist() == [-2.5, -0.5, 1.5, 3.5]


def test_pending_failed_and_cancelled_runs(walker):
    plan = walker.ask(batch=2)
    assert plan.mi == pytest.approx(walk_information(plan.actions["step"]), abs=0.05)
    walker.commit(plan)
    end = 0.7 + plan.actions["step"].sum()
    assert walker.ask().action["at"] == pytest.approx(end)
    first, second = walker.pending["run_id"]
    other = walker.copy()
    other.cancel(first)
    assert other.pending["at"].tolist() == [0.7]
    walker.tell({"step": plan.actions["step"].iloc[1]}, 0.0, run_id=second)
    walker.fail(first, retry=True)
    assert walker.carried["at"] == pytest.approx(end)
    walker.fail({"step": 0.5})
    assert walker.carried["at"] == pytest.approx(end + 0.5)
    assert set(walker.ask().ahead["step"]) == {-1}


def test_evaluate_rolls_the_state_forward(walker):
    plan = walker.evaluate({"step": [0.5, 0.5]})
    assert plan.actions["at"].tolist() == [0.7, 1.2]
    assert plan.mi == pytest.approx(walk_information([0.5, 0.5]), abs=0.05)


def test_a_state_that_needs_an_outcome_waits_for_it(machine):
    with pytest.raises(ip.OptionError, match="batch= cannot be used with a Carry"):
        machine.ask(batch=2)
    machine.commit(plan := machine.ask())
    with pytest.raises(ip.OptionError, match="not told yet"):
        machine.ask()
    with pytest.warns(ip.InfoplanWarning, match="stays as it was"):
        machine.fail(plan)
    assert machine.carried["state"].tolist() == [0, 0]


def test_a_discrete_outcome_is_followed_down_each_path():
    """Pushing opens a gate one time in three, and only an open gate shows much."""
    chances = np.array([[[0.02, 0.03], [0.33, 0.33]], [[0.05, 0.95], [0.05, 0.95]]])
    with pm.Model() as model:
        gate, push = pm.Data("gate", np.zeros(0, int)), pm.Data("push", np.zeros(0, int))
        p = pt.as_tensor(chances)[gate, push, pm.Bernoulli("kind", 0.5)]
        pm.Bernoulli("open", p, observed=np.zeros(0))
    study = planner(model, {"push": [0, 1], "gate": ip.Carry(0, "open")}, draws=250)
    assert study.ask().action["push"] == 0
    plan = study.ask(horizon=2)
    exact = table_mi(np.array([[0.05, 0.95], [0.95, 0.05]]), np.full(2, 0.5)) / 3
    assert plan.action["push"] == 1
    assert plan.ahead["mi"].iloc[-1] == pytest.approx(exact, abs=0.07)


def test_an_input_may_be_carried_for_the_cost_alone():
    def cost(candidates, planner):
        return 1 + np.abs(candidates["x"] - candidates["last"])

    actions = ip.grid(x=[1.0, 2.0, 6.0], last=ip.Carry(0.0, "x"))
    study = planner(line_model(), actions, cost=cost, repeat=False, horizon=3)
    study.tell({"x": 2.0}, 0.0)
    assert study.ask().ahead[["x", "last", "cost"]].values.tolist() == [[1, 2, 2], [6, 1, 8]]
    assert study.run(lambda x, last: 0.0, 3).reason == "no action left"
    assert study.spent == 3 + 2 + 6


def test_saving_keeps_the_state_and_the_choice(machine, plant, walker, track, tmp_path):
    for study, outcome in ((machine, [0.1, 0.2]), (walker, 0.2)):
        study.tell(study.ask(), outcome)
        study.retract(study.history["run_id"][0])
    machine.save(tmp_path / "machine.nc")
    walker.save(tmp_path / "walker.nc")
    with pytest.raises(ip.OptionError, match="actions"):
        ip.Planner.load(tmp_path / "walker.nc", track)
    with pytest.raises(ip.OptionError, match="needs its"):
        ip.Planner.load(tmp_path / "walker.nc", track, actions={"step": [1.0], "at": [0.0]})
    for study, other in [
        (machine, ip.Planner.load(tmp_path / "machine.nc", plant)),
        (walker, ip.Planner.load(tmp_path / "walker.nc", track, actions=WALK)),
        (walker, pickle.loads(pickle.dumps(walker))),
    ]:
        pd.testing.assert_frame_equal(study.ask().ahead, other.ask().ahead)


def test_a_sheet_holds_the_state(machine, tmp_path):
    machine.tell({"u": 1.0}, [0.5, 1.0])
    header, row = machine.ask().to_csv().splitlines()
    (tmp_path / "runs.csv").write_text(f"{header}\n{row.rstrip(',')},1.0,0.9\n")
    machine.tell(tmp_path / "runs.csv")
    assert machine.history["state"][1].tolist() == [0.5, 1]
    assert machine.carried["state"].tolist() == [1, 0.9]
    (tmp_path / "log.csv").write_text("u,next[0],next[1]\n0,0.9,-0.2\n0,0.4,-1.0\n")
    machine.tell(tmp_path / "log.csv")
    assert np.stack(machine.history["state"][2:]).tolist() == [[1, 0.9], [0.9, -0.2]]


def test_a_study_from_an_earlier_release_goes_on(plant):
    """Two runs were told, and the second retracted. The file must never be written again."""
    path = Path(__file__).parent / "saved" / "format2-carry.nc"
    study = ip.Planner.load(path, plant, autosave=False)
    ahead = study.ask().ahead
    assert (len(study.history), len(ahead), ahead["state"][1].tolist()) == (1, 6, [1.2, 1.4])


def test_rehearsal(walker):
    policies = {"ahead": "adaptive", "random": "random", "mine": {"step": [0.5]}}
    result = ip.simulate(walker, steps=2, repeats=3, policies=policies, random_seed=1)
    runs = result.histories.reset_index()
    for (policy, _), study in runs.groupby(["policy", "repeat"]):
        np.testing.assert_allclose(study["at"], [0.7, 0.7 + study["step_own"].iloc[0]])
        assert policy != "ahead" or study["step_own"].tolist() == [0.5, 0.5]


def test_bad_carries(machine, track):
    for actions, message in [
        (WALK | {"at": ip.Carry(0.0, "z")}, "no outcome or input"),
        (WALK | {"at": ip.Carry(0.0, lambda action, outcome: 0.0)}, r"shape \(\); expected"),
        ({"step": ip.Carry(0.0, "y"), "at": ip.Carry(0.0, "y")}, "nothing to choose"),
    ]:
        with pytest.raises(ip.ActionError, match=message):
            planner(track, actions)
    with pytest.raises(ip.ActionError, match="finite"):
        ip.Carry([0, np.nan], "y")
    for state in ([0.0, np.nan], [0.0, 0.0, 0.0]):
        with pytest.raises(ip.InfoplanError, match="state"):
            machine.tell({"u": 0.0, "state": state}, [0.0, 0.0])
        with pytest.raises(ip.ActionError, match="state"):
            machine.ask(carried={"state": state})
    with pytest.raises(ip.OptionError, match="Predictions without inputs"):
        machine.ask(target=ip.Predictions())
    rooted = planner(track, WALK | {"at": ip.Carry(0.0, lambda a, y: np.sqrt(y["y"]))}, draws=100)
    with pytest.raises(ip.ActionError, match="next value of 'at'"):
        rooted.tell({"step": 0.5}, -1.0)
    assert rooted.history.empty and machine.history.empty


def test_time_cannot_be_told_backwards(clock):
    clock.tell({"x": 2.0}, 0.0)
    for x in (1.0, 2.0):
        with pytest.raises(ip.ActionError, match="must rise"):
            clock.tell({"x": x}, 0.0)
    with pytest.raises(ip.ActionError, match="must rise"):
        clock.commit(clock.evaluate({"x": [4.0, 3.0]}))
    assert len(clock.history) == 1 and clock.pending.empty


def test_ordered_results_may_come_back_in_any_order(clock):
    clock.commit(clock.evaluate({"x": [1.0, 2.0]}))
    for run_id, x in clock.pending.values[::-1]:
        clock.tell({"x": x + 0.1}, 0.0, run_id=run_id)
    clock.fail({"x": 3.0})
    assert clock.ask().ahead["x"].tolist() == [4]


def test_labels_rise_in_the_order_of_their_dimension():
    with pm.Model(coords={"day": ["Mon", "Tue", "Wed"]}) as model:
        effect = pm.Normal("effect", 0, [1, 3, 2], dims="day")
        pm.Normal("y", effect[pm.Data("when", np.zeros(0, int))], observed=np.zeros(0))
    study = planner(model, {"when": ["Wed", "Mon", "Tue"]}, ordered="when", horizon=2)
    assert study.ask().ahead["when"].tolist() == ["Tue", "Wed"]


def test_plain_policies_spread_ordered_runs_over_the_range(clock):
    result = ip.simulate(clock, steps=2, repeats=4, policies=["adaptive", "fixed", "random"])
    times = result.histories.reset_index().groupby(["policy", "repeat"])["x"].agg(tuple)
    assert set(times["fixed"]) == {(2, 4)} and set(times["adaptive"]) <= {(1, 4), (3, 4)}
    assert all(len(x) == 2 and x[0] < x[1] for x in times["random"])
