"""A run id names one real run, among studies, copies, sheets and releases."""

import copy
import inspect
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pymc_infoplan as ip
from tests.helpers import planner
from tests.study.problems import fresh, parts

SAVED = Path(__file__).parent / "saved"
DESIGN = {"x": [1.0, 1.0]}


def ids(plan):
    return plan.actions["run_id"].tolist()


def load(path, **options):
    return ip.Planner.load(path, parts("line")[0], **options)


def filled(sheet, y=0.5):
    pd.read_csv(sheet).assign(y=y).to_csv(sheet, index=False)
    return sheet


def seeded_alike():
    return planner(parts("line")[0], DESIGN, draws=100, chains=2)


def new_ids(study):
    """Add a run in each way that names one."""
    study.tell({"x": 1.0}, 0.5)
    study.tell(pd.DataFrame({"x": [0.5], "y": [0.25]}))
    study.fail({"x": 3.0})
    study.run(lambda x: x / 2, 1)
    study.commit(study.ask())
    return {*study.history["run_id"], *study.failed["run_id"], *study.pending["run_id"]}


def test_studies_with_one_seed_differ_only_in_their_ids(tmp_path):
    sites, pooled = [seeded_alike(), seeded_alike()], fresh("line")
    assert len(new_ids(sites[0]) | new_ids(sites[1])) == 10
    assert sites[0].posterior("b").equals(sites[1].posterior("b"))
    assert sites[0].history[["x", "y"]].equals(sites[1].history[["x", "y"]])
    for site in sites * 2:
        site.history.to_csv(tmp_path / "site.csv", index=False)
        pooled.tell(tmp_path / "site.csv")
    assert len(pooled.history) == 6


@pytest.mark.parametrize(
    "duplicate",
    [
        ip.Planner.copy,
        lambda study: study.copy(random_seed=1),
        copy.copy,
        copy.deepcopy,
        lambda study: pickle.loads(pickle.dumps(study)),
    ],
)
def test_a_copy_keeps_the_old_ids_and_makes_its_own(duplicate):
    study = fresh("line")
    study.tell({"x": -1.0}, 0.1)
    old = set(study.history["run_id"])
    one, other = duplicate(study), duplicate(study)
    made = [new_ids(x) for x in (study, one, other)]
    assert set.intersection(*made) == old
    assert len(set.union(*made)) == 1 + 3 * 5


@pytest.mark.parametrize("rebuild", [False, True])
def test_load_keeps_the_identity(tmp_path, rebuild):
    study = fresh("line")
    study.tell({"x": 1.0}, 0.5)
    study.save(tmp_path / "study.nc")
    resumed = load(tmp_path / "study.nc", rebuild=rebuild)
    assert ids(resumed.ask({"x": [2.0]})) == ids(study.ask({"x": [2.0]}))
    assert not set(ids(resumed.evaluate(DESIGN))) & set(ids(study.evaluate(DESIGN)))


def test_a_plan_is_repeated_whole_or_not_at_all():
    study = fresh("line")
    plan = study.ask({"x": [1.0]}, batch=2)
    study.evaluate(DESIGN)
    assert ids(study.ask({"x": [1.0]}, batch=2)) == ids(plan)
    assert not set(ids(study.ask({"x": [1.0]}, batch=3))) & set(ids(plan))


def test_each_evaluated_table_is_new_runs_and_counts_once(tmp_path):
    study = fresh("line")
    first = study.evaluate(DESIGN)
    for day, plan in enumerate([first, study.evaluate(DESIGN), study.evaluate(first.actions)]):
        plan.to_csv(tmp_path / f"{day}.csv")
    for day in [0, 1, 2, 1]:
        study.tell(filled(tmp_path / f"{day}.csv"))
    with pytest.warns(ip.InfoplanWarning, match="told already"):
        study.tell(first, [0.5, 0.5])
    assert len(study.history) == 6


def test_a_plan_that_is_scored_again_keeps_its_ids_while_it_is_the_same_runs():
    study = fresh("line")
    plan = study.ask()
    study.tell({"x": 0.0}, 0.1)
    assert ids(study.evaluate(plan)) == ids(plan)
    assert ids(study.copy().evaluate(plan)) != ids(plan)
    study.commit(plan)
    assert ids(study.evaluate(plan)) != ids(plan)


def test_uncommitted_runs_on_a_second_sheet_warn(tmp_path):
    study, monday, tuesday = fresh("line"), tmp_path / "monday.csv", tmp_path / "tuesday.csv"
    plan = study.ask()
    plan.to_csv(monday)
    plan.to_csv(monday)
    for same in (plan, study.ask(), study.evaluate(plan), pickle.loads(pickle.dumps(plan))):
        with pytest.raises(ip.InfoplanWarning, match=r"monday\.csv already.*tuesday\.csv"):
            same.to_csv(tuesday)
    assert not tuesday.exists()
    study.commit(plan)
    plan.to_csv(tuesday)
    assert tuesday.read_text() == monday.read_text()


@pytest.mark.parametrize("saved_first", [True, False])
def test_the_first_sheet_is_remembered_after_a_load(tmp_path, saved_first):
    study, folder = fresh("line"), tmp_path / "lab"
    folder.mkdir()
    steps = [lambda: study.save(folder / "study.nc"), lambda: study.ask().to_csv(folder / "a.csv")]
    for step in steps if saved_first else reversed(steps):
        step()
    moved = folder.rename(tmp_path / "moved")
    plan = load(moved / "study.nc").ask()
    plan.to_csv(moved / "a.csv")
    with pytest.warns(ip.InfoplanWarning, match=r"a\.csv already"):
        plan.to_csv(moved / "b.csv")


@pytest.mark.parametrize(
    ("name", "sheet"),
    [
        ("format1-sheet", "format1-sheet"),
        ("format2-sheet", "format2-sheet"),
        ("format3-sheet", "format3-sheet"),
        ("format3-upgraded", "format2-sheet"),
    ],
)
def test_a_sheet_from_an_earlier_release_is_recognised(tmp_path, name, sheet):
    """The sheet has a committed run and two that are not. Never write these files again."""
    assert xr.load_dataset(SAVED / f"{name}.nc", group="study").format_version == int(name[6])
    sheet = filled(shutil.copy(SAVED / f"{sheet}.csv", tmp_path))
    written = pd.read_csv(sheet)["run_id"].tolist()
    load(SAVED / f"{name}.nc", autosave=False).save(tmp_path / "study.nc")
    study = load(tmp_path / "study.nc")
    plan = study.ask({"x": [1 / 3]}, batch=2)
    assert [*study.pending["run_id"], *ids(plan)] == written
    assert not set(ids(study.copy().ask({"x": [1 / 3]}, batch=2))) & set(written)
    for _ in range(2):
        study.tell(sheet)
    assert study.history["run_id"].tolist()[1:] == written
    assert study.pending.empty


def test_old_studies_with_one_seed_part_ways():
    sites = [load(SAVED / "format2-sheet.nc", autosave=False) for _ in range(2)]
    old = {*sites[0].history["run_id"], *sites[0].failed["run_id"], *sites[0].pending["run_id"]}
    assert new_ids(sites[0]) & new_ids(sites[1]) == old


def test_the_ids_of_a_rehearsal_come_from_its_seed():
    def by_table(study, rng):
        return study.copy().evaluate(DESIGN)

    def rehearsed(seed):
        study = seeded_alike()
        study.tell({"x": 1.0}, 0.5)
        options = {"policies": ["adaptive", by_table], "truth": {"a": 0, "b": 1}}
        return ip.simulate(study, steps=2, repeats=2, random_seed=seed, **options).histories

    first = rehearsed(1)
    pd.testing.assert_frame_equal(first, rehearsed(1))
    assert pd.concat([first, rehearsed(2)])["run_id"].is_unique


def test_what_a_planner_or_a_plan_lacks_is_no_attribute():
    study = fresh("line")
    lacking = {
        study: ["decision", "model_probabilities", "model_probabilities_se"],
        study.ask(batch=2): ["action", "label", "value", "value_se", "ahead"],
    }
    for owner, names in lacking.items():
        members = dict(inspect.getmembers(owner))
        for name in names:
            assert name not in members
            with pytest.raises(ip.OptionError):
                getattr(owner, name)


def test_run_ids_in_the_index_of_a_table_count():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") * pm.Data("x", np.zeros(0)), observed=np.zeros(0))
    study = ip.Planner(model, {"x": [1.0]}, random_seed=1, progressbar=False)
    study.tell({"x": 1.0}, 0.5)
    with pytest.warns(ip.InfoplanWarning, match="told already"):
        study.tell(study.history.set_index("run_id"))
    assert len(study.history) == 1
